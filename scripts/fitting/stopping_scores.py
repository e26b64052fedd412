"""Cost, regret and the patience frontier, as docs/benchmarks.md defines them."""

import numpy as np

from overfit_lightning.rules import Plan

MAX_REGRET = 0.25
PATIENCES, DELTAS = np.arange(1, 201), (0, 0.001, 0.003, 0.01)
# Authors of these often stopped early, so their length would give the answer away.
UNKNOWN_BUDGET = {"github"}


def oriented(curve):
    return np.array(curve.val) * (1 if curve.mode == "min" else -1)


def regrets(curve):
    """The regret of stopping after each check."""
    bests = np.minimum.accumulate(oriented(curve))
    return np.minimum((bests - bests[-1]) / max(abs(bests[-1]), 1e-12), MAX_REGRET)


def score(curves, stops):
    """Mean cost and regret. ``stops`` has a check, or a row of them, for each curve."""
    pairs = [
        ((stop + 1) / len(c.val), regrets(c)[stop]) for c, stop in zip(curves, stops, strict=True)
    ]
    return np.mean(pairs, axis=0)


def plans(curve):
    """What a rule is told, by setting. ``trainer`` is all that a live Trainer would know."""
    if curve.family in UNKNOWN_BUDGET:
        return dict.fromkeys(("trainer", "budget", "nothing"), Plan())
    budget = len(curve.val)
    known = Plan(budget, curve.rates or (), plateau_wait=curve.plateau_wait)
    return {"trainer": known, "budget": Plan(budget), "nothing": Plan()}


def patience_stops(curve):
    """Where each patience stops, for each relative delta in turn. One pass serves them all."""
    values, stops = oriented(curve).tolist(), []
    for delta in DELTAS:
        to_beat, waited, first_reached = values[0], 0, {}
        for index, value in enumerate(values[1:], start=1):
            improves = value < to_beat - delta * abs(to_beat)
            to_beat, waited = (value, 0) if improves else (to_beat, waited + 1)
            first_reached.setdefault(waited, index)
        stops += [first_reached.get(patience, len(values) - 1) for patience in PATIENCES]
    return np.array(stops)


class Frontier:
    """Patience tuned with hindsight: the lower convex hull of every setting's cost and regret."""

    def __init__(self, curves):
        self.settings = score(curves, [patience_stops(curve) for curve in curves]).T
        hull = []
        for cost, regret in sorted({*map(tuple, self.settings), (1.0, 0.0)}):
            if hull and regret >= hull[-1][1]:
                continue
            while len(hull) > 1 and _slope(*hull[-2:]) >= _slope(hull[-1], (cost, regret)):
                hull.pop()
            hull.append((cost, regret))
        self.costs, self.regrets = np.array(hull).T

    def patience(self, checks):
        return self.settings[checks - 1]

    def regret_at(self, cost):
        return float(np.interp(cost, self.costs, self.regrets))


def _slope(left, right):
    return (right[1] - left[1]) / (right[0] - left[0])


def by_family(curves):
    families = {}
    for curve in curves:
        families.setdefault(curve.family, []).append(curve)
    return families
