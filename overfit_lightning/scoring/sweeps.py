"""Finds the best cut by one pass over sorted scores, with running counts."""

from typing import Any

import numpy as np

from overfit_lightning.scoring.arrays import Floats, Integers
from overfit_lightning.scoring.objectives import Counts, Objective

_MAX_ROUNDS = 20
_ROUNDING = 1e-10


def _sweep(targets: Integers, scores: Floats) -> Counts:
    """The counts at every distinct cut of scores that are sorted from highest to lowest."""
    flagged = _cuts(scores)
    hits = _running(targets)[flagged]
    return Counts(hits, flagged, hits[-1], len(scores))


def best_threshold(
    targets: Integers, scores: Floats, objective: Objective, resolution: float
) -> float | None:
    """For sorted scores. ``None`` if the rows are all of one class.

    The threshold lies midway between two scores, where it is safest for new rows. If the scores'
    own number type, of this ``resolution``, could round that down, it is the upper score.
    """
    counts = _sweep(targets, scores)
    if not 0 < counts.cases < counts.rows:
        return None
    merit = objective.merit(counts)
    # Of equal precisions the last has the best recall; of equal recalls the first is most precise.
    best = len(merit) - 1 - merit[::-1].argmax() if objective.min_recall else merit.argmax()
    if not (flagged := counts.flagged[best]):
        return np.inf
    upper, lower = scores[flagged - 1], scores[min(flagged, len(scores) - 1)]
    has_room = upper - lower > resolution * max(abs(upper), abs(lower), 2**-14)
    return float(upper / 2 + lower / 2 if has_room else upper)


def resolution_of(y_score: Any) -> float:
    """The relative spacing of neighbouring numbers in the scores' own type."""
    dtype = str(getattr(y_score, "dtype", getattr(y_score, "dtypes", ""))).lower()
    bits = {"bfloat16": 7, "float16": 10, "float32": 23}
    return 2.0 ** -next((count for name, count in bits.items() if name in dtype), 52)


def class_counts(
    labels: Integers,
    chosen: Integers,
    classes: int,
    objective: Objective,
    blocks: Any = 0,
    size: int = 1,
) -> Counts:
    """Multiclass counts in each of ``size`` blocks of rows, as blocks by classes."""

    def total(index: Integers, weights: Any = None) -> Any:
        return np.bincount(blocks * classes + index, weights, size * classes).reshape(size, -1)

    cases = total(labels)
    rows = np.broadcast_to(cases.sum(1, keepdims=True), cases.shape)
    cost = 0 * cases if objective.costs is None else total(labels, objective.costs[labels, chosen])
    return Counts(total(labels, labels == chosen), total(chosen), cases, rows, cost)


def best_offsets(labels: Integers, scores: Floats, objective: Objective) -> Floats:
    """What to add to each class's score before taking the highest.

    Each class in turn gets its best offset given the others, until none can gain. That may be a
    local optimum, so it starts from the better of no offsets and those that balance the classes.
    """
    classes = scores.shape[1]
    cases = np.bincount(labels, minlength=classes)
    present = np.flatnonzero(cases)
    balancing = np.zeros(classes)
    balancing[present] = np.log(cases.max() / cases[present])

    def merit(offsets: Floats) -> float:
        counts = class_counts(labels, (scores + offsets).argmax(1), classes, objective)
        return objective.sign * objective.overall(counts)[0]

    offsets = max(np.zeros(classes), balancing, key=merit)
    chosen = (scores + offsets).argmax(1)
    top = (scores + offsets).max(1)
    settled = 0
    for moving in np.tile(present, _MAX_ROUNDS):
        # Each row's best other class. Only the rows that this class holds need a search.
        held = np.flatnonzero(chosen == moving)
        others = scores[held] + offsets
        others[:, moving] = -np.inf
        chosen[held], top[held] = others.argmax(1), others.max(1)
        leads = scores[:, moving] + offsets[moving] - top
        shift = _best_shift(labels, chosen, leads, moving, classes, objective)
        offsets[moving] += shift
        won = leads + shift > 0
        won[held] |= leads[held] + shift == 0
        chosen[won], top[won] = moving, scores[won, moving] + offsets[moving]
        settled = 1 if shift else settled + 1
        if settled == len(present):
            break
    return offsets


def _best_shift(
    labels: Integers,
    rivals: Integers,
    leads: Floats,
    moving: int,
    classes: int,
    objective: Objective,
) -> float:
    """The change in one class's offset, or 0. A row goes to it if its lead is then positive."""
    order = np.argsort(-leads)
    leads = leads[order]
    gains = _running(_gain_by_row(labels[order], rivals[order], moving, classes, objective))
    # Equal probabilities give leads that differ only by rounding, and must stay together.
    cuts = _cuts(leads, _ROUNDING)
    best = cuts[gains[cuts].argmax()]
    now = np.count_nonzero(leads > _ROUNDING)
    is_clear = now == np.count_nonzero(leads > -_ROUNDING)
    if is_clear and gains[best] <= gains[now] + _ROUNDING:
        return 0.0
    edges = np.concatenate([[leads[0] + 1], leads, [leads[-1] - 1]])
    return float(-(edges[best] + edges[best + 1]) / 2)


def _gain_by_row(
    labels: Integers, rivals: Integers, moving: int, classes: int, objective: Objective
) -> Floats:
    """What the score gains as each row in turn passes from its rival to the moving class."""
    if objective.costs is not None:
        return (objective.costs[labels, rivals] - objective.costs[labels, moving]) / len(labels)
    start = Counts(*(field[0] for field in class_counts(labels, rivals, classes, objective)))
    weights = objective.weights(start)
    taken = Counts(_running(labels == moving), np.arange(len(labels) + 1), start.cases[moving], 0)
    gains = weights[moving] * np.diff(objective.by_class(taken))
    # Within each rival's rows, count down what it has left. Narrow integers sort by radix.
    order = np.argsort(rivals.astype(np.min_scalar_type(classes)), kind="stable")
    rival = rivals[order]
    was_right = labels[order] == rival
    hits = np.cumsum(start.hits)[rival] - np.cumsum(was_right)
    flagged = np.cumsum(start.flagged)[rival] - np.arange(1, len(labels) + 1)
    after = objective.by_class(Counts(hits, flagged, start.cases[rival], 0))
    before = objective.by_class(Counts(hits + was_right, flagged + 1, start.cases[rival], 0))
    gains[order] += weights[rival] * (after - before)
    return gains


def _cuts(descending: Floats, tolerance: float = 0.0) -> Integers:
    """Every number of leading rows that a threshold can flag, from none to all."""
    drops = descending[:-1] - descending[1:] > tolerance
    return np.flatnonzero(np.concatenate([[True], drops, [True]]))


def _running(values: Any) -> Any:
    return np.concatenate([[0], np.cumsum(values)])
