"""More curves to fit the forecast on: real ones as they might have been, and textbook shapes."""

from dataclasses import replace

import numpy as np

from overfit_lightning.rules import Plan
from scripts.fitting.curve_sets import Curve


def varied(curve, random):
    """The run with a shorter budget, rarer checks, another loss or another validation set."""
    plan, count = curve.plan, len(curve.val)
    may_cut = not (plan and len(plan.rates)) and count >= 40 and random.random() < 0.4
    end = int(count * random.uniform(0.25, 1)) if may_cut else count
    stride = int(random.choice([1, 1, 2, 3, 5]))
    stride = stride if end // stride >= 15 else 1
    train, val, running, rates = (
        x and np.array(x[stride - 1 : end : stride])
        for x in (curve.train, curve.val, curve.running, curve.rates)
    )
    if curve.mode == "min" and val.min() > 0:
        power = np.exp(random.uniform(-0.7, 0.7))
        floor = random.choice([0, 0, 0.05, 0.3]) * val[0] ** power
        train, val, running = (
            x if x is None else np.abs(x) ** power + floor for x in (train, val, running)
        )
        val = val * np.exp(random.choice([0, 0, 0, 0.003, 0.02]) * random.normal(size=len(val)))
        if train is not None:  # as under augmentation or a penalty
            train = train + random.choice([0, 0, 0.1, 0.5]) * val.min()
    if plan:
        plan = Plan(
            len(val),
            list(plan.rates[stride - 1 : end : stride]),
            plateau_wait=-(-plan.plateau_wait // stride),
            steps_per_check=plan.steps_per_check * stride,
            norm_memory=plan.norm_memory / stride,
        )
    sides = {"train": train, "val": val, "running": running, "rates": rates}
    return replace(curve, plan=plan, **{k: x if x is None else list(x) for k, x in sides.items()})


def textbook_curves(count=300):
    """Decays with and without a turn, down to no noise at all, which real runs never show."""
    random = np.random.default_rng(0)
    for number in range(count):
        checks = int(random.choice([10, 15, 30, 60, 100, 100, 200, 200, 500, 1000]))
        time = np.arange(checks) / (checks * np.exp(random.uniform(np.log(0.005), np.log(0.3))))
        decay = np.exp(-time) if number % 3 else 1 / (1 + time) ** 2
        progress = np.linspace(0, 1, checks) ** random.uniform(1, 2)
        turn = random.choice([0, 0, 0.1, 0.4, 1.5, 4]) * progress
        noise = random.normal(0, random.choice([0, 0, 0.001, 0.005, 0.02]), (2, checks))
        height = random.uniform(0.3, 6)
        train = random.uniform(0.05, 1) + height * decay ** random.uniform(0.3, 1)
        if number % 15 == 0:  # it diverges
            height, turn = height * random.choice([0, 1]), random.uniform(3, 30) * progress
            train = 1 + height * decay + turn
        val = (1 + height * decay + turn) * (1 + noise[0])
        plan = Plan(checks, steps_per_check=float(random.choice([0, 4, 20, 200])))
        train = list(train * (1 + noise[1] / 3))
        yield Curve("textbook", f"textbook-{number}", train, list(val), plan=plan)
