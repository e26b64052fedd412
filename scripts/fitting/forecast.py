"""Fit the default stopping rule's forecast, and write its weights as source.

    python -m scripts.fitting.forecast [CURVES.jsonl ...]

The forecast is first regressed on the improvement that each run went on to make. It is then
tuned for the stops that it leads to: on every family, little regret against the patience
frontier and against patience 20, at little cost.
"""

import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import logsigmoid, softplus

from overfit_lightning.curves import forecast_weights
from overfit_lightning.curves.forecast import DEFAULT_TOLERANCE, is_hopeless, must_wait
from overfit_lightning.curves.forecast_features import Progress, plan_features
from overfit_lightning.rules import Plan
from scripts.fitting.curve_sets import Curve, read_curves
from scripts.fitting.stopping_scores import UNKNOWN_BUDGET, Frontier, by_family, plans, regrets

TERMS, ROUNDS = 6, 500
FAMILY_WEIGHTS = {
    "recorded": 3,
    "github": 2,
    "long_smooth": 2,
    "fine_tuning": 1.5,
    "double_descent": 2,
}
SETTING_WEIGHTS = {"budget": 1, "nothing": 0.4, "generous": 0.1}
WANTED_SHARE_OF_FRONTIER = {"recorded": 0.4, "github": 0.5}
COST_WEIGHT, LIMIT_WEIGHT, REGRESSION_WEIGHT, NEGLIGIBLE = 2.6, 2.0, 0.07, 2e-4


@dataclass
class Described:
    """A curve under one plan: its features at each check, and where it may stop."""

    curve: Curve
    setting: str
    features: np.ndarray
    may_stop: np.ndarray
    hopeless: np.ndarray


def describe(curve, settings):
    whole = curve.history()
    history, progress, rows, hopeless = whole.emptied(), Progress(), [], []
    extra = {setting: [] for setting in settings}
    for index in range(len(whole)):
        history.append(whole.check_at(index))
        progress.add(history)
        rows.append(list(progress.features().values()))
        hopeless.append(is_hopeless(history, progress))
        for setting, plan in settings.items():
            waits = must_wait(history, progress, plan)
            extra[setting].append([*plan_features(index + 1, plan).values(), waits])
    rows = np.array(rows, dtype=np.float32)
    for setting, columns in extra.items():
        columns = np.array(columns, dtype=np.float32)
        features = np.hstack([rows, columns[:, :-1]])
        yield Described(curve, setting, features, columns[:, -1] == 0, np.array(hopeless))


def fitting_settings(curve):
    if curve.family in UNKNOWN_BUDGET:
        return {"budget": Plan()}
    settings = {name: plans(curve)[name] for name in ("budget", "nothing")}
    if len(curve.val) <= 100 and zlib.crc32(repr(curve.val[:3]).encode()) % 3 == 0:
        settings["generous"] = Plan(1000)
    return settings


def textbook_curves(count=240):
    """Decays with and without a turn, down to no noise at all, which real runs never show."""
    random = np.random.default_rng(0)
    for number in range(count):
        checks = int(random.choice([15, 30, 60, 100, 100, 200, 200, 500]))
        time = np.arange(checks) / (checks * np.exp(random.uniform(np.log(0.015), np.log(0.3))))
        decay = np.exp(-time) if number % 3 else 1 / (1 + time) ** 2
        turn = random.choice([0, 0, 0.1, 0.4, 1.5]) * np.linspace(0, 1, checks) ** random.uniform(
            1, 2
        )
        noise = random.normal(0, random.choice([0, 0, 0.001, 0.005, 0.02]), (2, checks))
        height = random.uniform(0.3, 6)
        val = (1 + height * decay + turn) * (1 + noise[0])
        train = (random.uniform(0.05, 1) + height * decay ** random.uniform(0.3, 1)) * (
            1 + noise[1] / 3
        )
        yield Curve("textbook", f"textbook-{number}", list(train), list(val))


class Table:
    """All the checks at which a fit may stop, end to end, for sums over curves and families."""

    def __init__(self, described):
        self.cells, parts, cell_of_curve = {}, [], []
        for number, item in enumerate(described):
            index = np.arange(len(item.may_stop))
            # Late in a long run, neighbouring checks say the same.
            kept = item.may_stop & (index % np.maximum(index // 50, 1) == 0)
            kept[-1] = True
            cost = (index[kept] + 1) / len(index)
            parts.append(
                (item.features[kept], regrets(item.curve)[kept], cost, [number] * len(cost))
            )
            cell = (item.curve.family, item.setting)
            cell_of_curve.append(self.cells.setdefault(cell, len(self.cells)))
        *columns, curve = (torch.tensor(np.concatenate(part)) for part in zip(*parts, strict=True))
        self.features, self.regret, self.cost = (column.float() for column in columns)
        self.is_last = torch.cat([curve[1:] != curve[:-1], torch.tensor([True])])
        self.first = self.is_last.roll(1).nonzero()[:, 0][curve]
        self.cell = torch.tensor(cell_of_curve)[curve]
        self.curves_in_cell = torch.bincount(torch.tensor(cell_of_curve))
        weights = [FAMILY_WEIGHTS.get(f, 1) * SETTING_WEIGHTS[s] for f, s in self.cells]
        self.cell_weight = torch.tensor(weights) / sum(weights)
        self.row_weight = (self.cell_weight / self.curves_in_cell)[self.cell] / curve.bincount()[
            curve
        ]

    def expected_scores(self, odds_of_going_on):
        """Each cell's cost and regret if runs stop by chance, which makes them differentiable."""
        goes_on = logsigmoid(odds_of_going_on).masked_fill(self.is_last, 0)
        before = goes_on.double().cumsum(0) - goes_on
        reaches = (before - before[self.first]).float().exp()
        stops = reaches * torch.where(self.is_last, 1, torch.sigmoid(-odds_of_going_on))
        empty = torch.zeros(len(self.cells))
        return [
            empty.index_add(0, self.cell, stops * x) / self.curves_in_cell
            for x in (self.cost, self.regret)
        ]


def shortfall(family, frontier, cost, regret):
    def excess(bar, steepness):
        return (
            softplus(steepness * torch.log((regret + NEGLIGIBLE) / (bar + NEGLIGIBLE))) / steepness
        )

    at = cost.item()
    slope = (frontier.regret_at(at + 0.005) - frontier.regret_at(at - 0.005)) / 0.01
    at_same_cost = frontier.regret_at(at) + slope * (cost - at)
    safe = 0.75 * max(frontier.patience(20)[1], 0.003)
    wanted = WANTED_SHARE_OF_FRONTIER.get(family, 0.6) * at_same_cost
    limits = excess(safe, 8) + excess(0.9 * at_same_cost, 8)
    return excess(wanted, 2) + LIMIT_WEIGHT * limits + COST_WEIGHT * cost


def fit(described):
    """The weights, a row for each feature and a column for each term."""
    curves = [item.curve for item in described if item.setting == "budget"]
    frontiers = {name: Frontier(family) for name, family in by_family(curves).items()}
    table = Table(described)
    mean, spread = table.features.mean(0), table.features.std(0)
    mean[0], spread[0] = 0, 1  # the constant
    features = (table.features - mean) / spread
    target = (table.regret / DEFAULT_TOLERANCE).clamp(max=25)
    torch.manual_seed(0)
    weights = (0.1 * torch.randn(features.shape[1], TERMS)).requires_grad_()
    optimizer = torch.optim.Adam([weights])
    for progress in np.arange(ROUNDS) / ROUNDS:
        log_gain = torch.logsumexp(features @ weights, 1).clamp(-12, 8)  # in tolerances
        tweedie = 2 * torch.exp(log_gain / 2) + 2 * target * torch.exp(-log_gain / 2)
        loss = table.row_weight @ tweedie
        if progress >= 0.2:
            costs, losses = table.expected_scores(log_gain / (0.5 - 0.3 * progress))
            loss = REGRESSION_WEIGHT * loss + sum(
                table.cell_weight[at] * shortfall(family, frontiers[family], costs[at], losses[at])
                for (family, _), at in table.cells.items()
            )
        loss = loss + 1e-3 * weights[1:].square().sum() + 6e-3 * weights[1:].norm(dim=1).sum()
        optimizer.param_groups[0]["lr"] = 0.06 * (1 - progress) + 0.002
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    plain = weights.detach() / spread[:, None]
    plain[0] += np.log(DEFAULT_TOLERANCE) - mean @ plain
    return plain.double().numpy().round(3)


def describe_for_fitting(curves):
    everything = [*curves, *textbook_curves()]
    return [item for curve in everything for item in describe(curve, fitting_settings(curve))]


def main():
    curves = read_curves(sys.argv[1:])
    progress = Progress()
    progress.add(curves[0].history(1))
    names = progress.features() | plan_features(1, Plan())
    rows = ""
    for name, row in zip(names, fit(describe_for_fitting(curves)), strict=True):
        label, numbers = f'"{name}":', ", ".join(f"{weight:7.3f}" for weight in row)
        rows += f"    {label:<25}({numbers}),\n"
    Path(forecast_weights.__file__).write_text(
        '"""The forecast is the sum, over the columns, of exp(features @ column).\n\n'
        'Written by scripts/fitting/forecast.py.\n"""\n\n'
        f"FORECAST_WEIGHTS = {{\n{rows}}}  # fmt: skip\n"
    )


if __name__ == "__main__":
    main()
