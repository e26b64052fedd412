"""Fit the default stopping rule's forecast, and write its weights into the package.

    python -m scripts.fitting.forecast [CURVES.jsonl ...]

The forecast is first regressed on the improvement that each run went on to make. It is then
tuned for the stops that it leads to, at a price for each check, for regret and for ruin.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch.nn.functional import logsigmoid

from overfit_lightning.curves.forecast import DEFAULT_TOLERANCE
from overfit_lightning.curves.forecast_features import feature_matrix
from overfit_lightning.curves.outlook import Outlook
from overfit_lightning.curves.overrides import must_wait
from overfit_lightning.curves.progress import Progress
from scripts.fitting.curve_sets import Curve, read_curves
from scripts.fitting.networks import merged, new_network, write
from scripts.fitting.stopping_scores import MAX_REGRET, RUIN, by_family, plans, seen_in, shortfalls
from scripts.fitting.variations import textbook_curves, varied


@dataclass(frozen=True)
class Settings:
    """Prices are in regret. That of the whole budget is ``cost_price`` tolerances."""

    hidden: int = 24
    members: int = 3
    rounds: int = 2000
    curves_per_round: int = 256
    cost_price: float = 45.0
    ruin_price: float = 3.0
    small_regret_price: float = 0.003
    regression: float = 0.005
    decay: float = 0.3
    input_noise: float = 0.07
    rate: float = 0.01


VARIATIONS, PUBLIC_VARIATIONS = 3, 8
PUBLIC_WEIGHT = 3
GENEROUS_BUDGET = 1000


@dataclass
class Example:
    """A curve under one plan, at the checks where the rule may stop."""

    source: Curve
    features: np.ndarray
    lost: np.ndarray
    cost: np.ndarray


def example_of(source, curve, plan):
    history, progress = curve.history(), Progress()
    for index in range(len(history)):
        progress.add(history, index)
    checks = np.arange(len(history))
    # Late in a long run, neighbouring checks say the same.
    checks = np.append(checks[:-1][checks[:-1] % (checks[:-1] // 40 + 1) == 0], checks[-1])
    outlook = Outlook(progress, plan, checks)
    kept = ~must_wait(outlook)
    kept[-1] = True
    features = feature_matrix(outlook)[kept].astype(np.float32)
    return Example(
        source,
        features,
        shortfalls(curve)[checks[kept]],
        (checks[kept] + 1) / len(history),
    )


def examples_of(curves):
    random, examples = np.random.default_rng(0), []
    for source in [*curves, *textbook_curves()]:
        examples.append(example_of(source, source, plans(source)["trainer"]))
        for _ in range(VARIATIONS if source.plan else PUBLIC_VARIATIONS):
            curve = varied(source, random)
            setting = random.choice(["trainer", "budget", "nothing"], p=[0.35, 0.4, 0.25])
            plan = plans(curve)[setting]
            if plan.budget and not len(plan.rates) and random.random() < 0.1:
                plan = replace(plan, budget=max(plan.budget, GENEROUS_BUDGET))
            examples.append(example_of(source, seen_in(curve, setting), plan))
    return examples


class Table:
    """The examples end to end, from which each round draws families about equally."""

    def __init__(self, examples):
        self.features, self.lost, self.cost = (
            torch.tensor(np.concatenate([getattr(x, name) for x in examples])).float()
            for name in ("features", "lost", "cost")
        )
        self.mean, self.spread = self.features.mean(0), self.features.std(0) + 0.05
        self.features = (self.features - self.mean) / self.spread
        self.lengths = torch.tensor([len(x.cost) for x in examples])
        self.starts = self.lengths.cumsum(0) - self.lengths
        sizes = {name: len(x) for name, x in by_family([x.source for x in examples]).items()}
        self.weights = torch.tensor(
            [
                (1 if x.source.plan else PUBLIC_WEIGHT) / sizes[x.source.family] ** 0.7
                for x in examples
            ]
        )

    def draw(self, count):
        """Rows of some examples, the example of each row, and its example's first row."""
        chosen = torch.multinomial(self.weights, count, replacement=True)
        lengths = self.lengths[chosen]
        owner = torch.repeat_interleave(lengths)
        first = (lengths.cumsum(0) - lengths)[owner]
        return self.starts[chosen][owner] + torch.arange(len(owner)) - first, owner, first


def chance_of_stopping(odds_of_going_on, first):
    """Where runs stop if they do so by chance, which makes the price differentiable."""
    is_last = (first == torch.arange(len(first))).roll(-1)
    goes_on = logsigmoid(odds_of_going_on).masked_fill(is_last, 0)
    before = goes_on.double().cumsum(0) - goes_on
    reaches = (before - before[first]).float().exp()
    return reaches * torch.where(is_last, 1, torch.sigmoid(-odds_of_going_on))


def fit_member(table, settings, seed):
    """A network for the log of the gain, in tolerances."""
    network = new_network(table.features.shape[1], settings.hidden, seed)
    count = settings.curves_per_round
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=settings.decay)
    for progress in np.arange(settings.rounds) / settings.rounds:
        rows, owner, first = table.draw(count)
        features, lost = table.features[rows], table.lost[rows]
        # Each run is shifted as a whole, as the runs of an unseen family would be.
        features += settings.input_noise * torch.randn(count, features.shape[1])[owner]
        log_gain = network(features)[:, 0].clamp(-10, 8)
        regret = lost.clamp(max=MAX_REGRET)
        target = regret / DEFAULT_TOLERANCE
        tweedie = 2 * torch.exp(log_gain / 2) + 2 * target * torch.exp(-log_gain / 2)
        loss = (tweedie / owner.bincount()[owner]).sum() / count
        if progress >= 0.1:
            log_tolerance = (0.7 * torch.randn(count))[owner]
            stops = chance_of_stopping((log_gain - log_tolerance) / (0.6 - 0.4 * progress), first)
            harm = regret + settings.ruin_price * torch.sigmoid((lost - RUIN) / 0.07)
            harm += settings.small_regret_price * torch.log1p(target)
            price = (
                harm / DEFAULT_TOLERANCE / log_tolerance.exp()
                + settings.cost_price * table.cost[rows]
            )
            loss = settings.regression * loss + stops @ price / count
        optimizer.param_groups[0]["lr"] = settings.rate * (1 - progress)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimizer.step()
    return network


def fit(examples, settings=Settings()):
    table = Table(examples)
    members = [fit_member(table, settings, seed) for seed in range(settings.members)]
    return merged(members, table.mean, table.spread, np.log(DEFAULT_TOLERANCE))


if __name__ == "__main__":
    write("forecast", fit(examples_of(read_curves(sys.argv[1:]))))
