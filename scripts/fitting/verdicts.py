"""Fit the weights that tell a real rise in validation from noise, and write them as source.

python -m scripts.fitting.verdicts [CURVES.jsonl ...]

Real curves come from two thirds of the groups; the benchmark scores the other third.
"""

import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import softplus

from overfit_lightning.curves import turn_weights
from overfit_lightning.curves.trend import MIN_CHECKS, MIN_RISE, measure_trend
from scripts.fitting.curve_sets import Curve, flat_curves, has_overfitted, read_curves

# For runs that are flat throughout, and for those that fall first.
FALSE_ALARM_COSTS = (0.9, 0.95)


def evidence(curve, checks=None):
    trend = measure_trend(curve.history(checks))
    return [*trend.turn_evidence.values(), trend.rise > MIN_RISE]


def plain_turns(count):
    """Runs of any length that fall, and then rise by far more than their white noise."""
    random = np.random.default_rng(0)
    for number in range(count):
        checks = int(random.choice([5, 6, 7, 8, 10, 12, 15, 20, 30, 60, 120]))
        time, best = np.linspace(0, 1, checks), random.uniform(0.05, 0.55)
        rise = float(np.exp(random.uniform(np.log(0.1), np.log(1.0)))) * (1 + 5 / checks)
        down = random.uniform(0.1, 2) * np.clip(1 - time / best, 0, None) ** random.uniform(1, 3)
        up = rise * np.clip((time - best) / (1 - best), 0, None) ** random.uniform(0.7, 1.6)
        noise = random.normal(0, rise / random.uniform(4 + 100 / checks, 30), checks)
        yield Curve("plain", str(number), None, list(1 + down + up + noise))


def main():
    flats = []
    for seed, (correlation, checks, descent) in enumerate(
        product((0, 0.5, 0.8, 0.9), (60, 200), (0, 1))
    ):
        curves = flat_curves(
            18000 // checks, checks, correlation, seed, (0.01, 0.02, 0.02, 0.03), descent
        )
        asked = range(MIN_CHECKS, checks + 1, checks // 60)
        flats.append(torch.tensor([[evidence(curve, n) for n in asked] for curve in curves]))
    real = [c for c in read_curves(sys.argv[1:]) if c.fold(3) and has_overfitted(c, 3)]
    turns = [
        torch.tensor([evidence(curve) for curve in kind]) for kind in (real, plain_turns(1500))
    ]

    names = list(measure_trend(real[0].history()).turn_evidence)
    weights = torch.zeros(len(names), requires_grad=True)

    def loss(penalty):
        weights.grad = None
        # A flat run is asked after every check, so its worst moment counts.
        worst = [(x[..., :-1] @ weights).masked_fill(x[..., -1] == 0, -30).amax(1) for x in flats]
        alarms = torch.stack([penalty(odds).mean() for odds in worst])
        alarms = alarms * torch.tensor(FALSE_ALARM_COSTS).repeat(len(flats) // 2)
        misses = [penalty(-x[:, :-1] @ weights).mean() for x in turns]
        total = misses[0] + 0.5 * misses[1] + alarms.square().mean().sqrt()
        total = total + 2e-4 * weights[1:].square().sum()
        total.backward()
        return total

    # First the logistic loss, which is easy to minimise, and then a smooth count of the errors.
    for penalty in (softplus, lambda odds: torch.sigmoid(2 * odds)):
        optimizer = torch.optim.LBFGS([weights], max_iter=300, line_search_fn="strong_wolfe")
        optimizer.step(partial(loss, penalty))
    rows = "".join(f'    "{n}": {w:.2f},\n' for n, w in zip(names, weights.tolist(), strict=True))
    Path(turn_weights.__file__).write_text(
        '"""Log odds that a rise in validation is real. From scripts/fitting/verdicts.py."""\n\n'
        f"TURN_WEIGHTS = {{\n{rows}}}\n"
    )


if __name__ == "__main__":
    main()
