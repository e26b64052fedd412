"""Cost, regret, ruin and the patience frontier, as docs/benchmarks.md defines them."""

from dataclasses import replace

import numpy as np

from overfit_lightning.rules import Plan

MAX_REGRET, RUIN = 0.25, 0.5
PATIENCES, DELTAS = np.arange(1, 201), (0, 0.001, 0.003, 0.01)


def oriented(curve):
    return np.array(curve.val) * (1 if curve.mode == "min" else -1)


def shortfalls(curve):
    """For each check, how far the best so far is from the whole curve's, as a share of that."""
    bests = np.minimum.accumulate(oriented(curve))
    return (bests - bests[-1]) / max(abs(bests[-1]), 1e-12)


def score(curves, stops):
    """Mean cost, regret and ruin. ``stops`` has a check, or a row of them, for each curve."""
    lost = np.array([shortfalls(c)[stop] for c, stop in zip(curves, stops, strict=True)])
    costs = [(stop + 1) / len(c.val) for c, stop in zip(curves, stops, strict=True)]
    return np.mean([costs, np.minimum(lost, MAX_REGRET), lost > RUIN], axis=1)


def plans(curve):
    """What a rule is told, by setting. ``trainer`` is all that a live Trainer would know."""
    budget = Plan(len(curve.val))
    return {"trainer": curve.plan or Plan(), "budget": budget, "nothing": Plan()}


def seen_in(curve, setting):
    """A log is taken to lack the learning rates."""
    return curve if setting == "trainer" else replace(curve, rates=None)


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
        for cost, regret in sorted({*map(tuple, self.settings[:, :2]), (1.0, 0.0)}):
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
