"""Fit the network that tells a real rise in validation from noise, and write it into the package.

python -m scripts.fitting.verdicts [CURVES.jsonl ...]

Real curves come from two thirds of the groups; the benchmark scores the other third.
"""

import sys
from dataclasses import replace

import numpy as np
import torch
from scipy.signal import lfilter
from torch.nn.functional import softplus

from overfit_lightning.curves.rise import MIN_RISE, weigh_rise
from overfit_lightning.curves.trend import MIN_CHECKS, thinned
from scripts.fitting.curve_sets import has_overfitted, read_curves, rising_curves
from scripts.fitting.networks import merged, new_network, write
from scripts.fitting.stopping_scores import seen_in

CORRELATIONS = (0, 0.5, 0.8, 0.9)
LOOKS, HIDDEN, MEMBERS, ROUNDS = 56, 12, 3, 1500
FALSE_ALARM_COST = 1.0


def evidence(values):
    checks = thinned(len(values))
    rise = weigh_rise(checks, np.asarray(values)[checks])
    return [*rise.evidence.values(), rise.size > MIN_RISE]


def level_runs(count, correlation):
    """Runs in stationary noise that may fall first, or drop once, but never rise."""
    random = np.random.default_rng(int(100 * correlation))
    for _ in range(count):
        time = np.arange(random.choice([60, 60, 60, 200, 200, 600]))
        shocks = random.normal(
            0, random.choice([0.01, 0.02, 0.04, 0.04, 0.06, 0.1]), len(time) + 100
        )
        noise = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], shocks)[100:]
        pace = random.choice([3, 3, len(time) / 10])
        descent = random.choice([0, 0, 0.5, 2]) * np.exp(-time / pace)
        drop = random.choice([0, 0, 0, 0.3]) * (time < random.uniform(0.3, 0.8) * len(time))
        yield np.exp(noise) + descent + drop


def turns_after_a_drop(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        time, drop = np.linspace(0, 1, random.choice([60, 100, 200, 400])), random.uniform(0.5, 0.8)
        rise = random.uniform(0.1, 0.3) * np.clip((time - drop) / (1 - drop), 0, None)
        before = random.uniform(0.1, 0.5) * (time < drop) + np.exp(-20 * time)
        yield 1 + before + rise + random.normal(0, random.uniform(0.003, 0.02), len(time))


def real_turns(paths):
    """Also as they stood earlier in the run."""
    for curve in (seen_in(x, "budget") for x in read_curves(paths) if x.fold(3) and x.train):
        for share in (0.4, 0.7, 1):
            end = round(share * len(curve.val))
            part = replace(curve, train=curve.train[:end], val=curve.val[:end])
            if has_overfitted(part, 3) and has_overfitted(part, 3, slowly=True):
                yield part.val


def plain_turns(count):
    """Runs of any length that fall, and then rise by far more than their white noise."""
    random = np.random.default_rng(0)
    for _ in range(count):
        checks = int(random.choice([5, 6, 7, 8, 10, 12, 15, 20, 30, 60, 120]))
        time, best = np.linspace(0, 1, checks), random.uniform(0.05, 0.55)
        rise = float(np.exp(random.uniform(np.log(0.1), np.log(1.0)))) * (1 + 5 / checks)
        down = random.uniform(0.1, 2) * np.clip(1 - time / best, 0, None) ** random.uniform(1, 3)
        up = rise * np.clip((time - best) / (1 - best), 0, None) ** random.uniform(0.7, 1.6)
        noise = random.normal(0, rise / random.uniform(4 + 100 / checks, 30), checks)
        noise, down = noise * random.choice([0, 1, 1, 1, 1]), down * random.choice([0, 1, 1, 1])
        yield 1 + down + up + noise


def examples(paths):
    """Level runs as they look at many checks, by correlation, and turns as they end, by kind."""

    def looks(run):
        ends = np.linspace(MIN_CHECKS, len(run), LOOKS).round().astype(int)
        return [evidence(run[:end]) for end in ends]

    levels = [torch.tensor([looks(run) for run in level_runs(1200, x)]) for x in CORRELATIONS]
    rising = (curve.val for curve in rising_curves(600, 60, seed=1))
    kinds = real_turns(paths), plain_turns(2000), [*rising, *turns_after_a_drop(600)]
    return torch.stack(levels).float(), [torch.tensor([*map(evidence, x)]).float() for x in kinds]


def fit(levels, turns, false_alarm_cost=FALSE_ALARM_COST):
    mean, spread = turns[0][:, :-1].mean(0), torch.cat(turns)[:, :-1].std(0)
    members = [new_network(len(mean), HIDDEN, seed) for seed in range(MEMBERS)]
    for network in members:

        def odds(rows, network=network):
            return network((rows[..., :-1] - mean) / spread)[..., 0]

        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
        for progress in np.arange(ROUNDS) / ROUNDS:
            # First the logistic loss, which is easy to minimise, then a smooth count of errors.
            penalty = (
                softplus if progress < 0.4 else lambda x: torch.sigmoid(2 * x) + 0.05 * softplus(x)
            )
            drawn = levels[:, torch.randint(levels.shape[1], [64])]
            # A level run is asked after every check, so its worst moment counts.
            worst = odds(drawn).masked_fill(drawn[..., -1] == 0, -30).amax(-1)
            alarms = penalty(worst).mean(1).square().mean().sqrt()
            misses = [penalty(-odds(kind)).mean() for kind in turns]
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - progress)
            optimizer.zero_grad()
            (misses[0] + 0.5 * sum(misses[1:]) + false_alarm_cost * alarms).backward()
            optimizer.step()
    return merged(members, mean, spread)


if __name__ == "__main__":
    write("verdicts", fit(*examples(sys.argv[1:])))
