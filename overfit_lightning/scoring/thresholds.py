"""Tunes a classifier's decision rule, and scores it on rows that did not tune it."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from overfit_lightning.curves.arguments import OverfitWarning
from overfit_lightning.scoring import sweeps
from overfit_lightning.scoring.arrays import Floats, Integers
from overfit_lightning.scoring.cross_fit import CrossFit, Mask
from overfit_lightning.scoring.objectives import Counts, Objective, objective_of
from overfit_lightning.scoring.score_layout import (
    CannotTuneError,
    Kind,
    ScoreLayout,
    Task,
    read_labelled,
)
from overfit_lightning.scoring.threshold_result import ThresholdResult

_CURVE_POINTS = 100


class _Tuned(NamedTuple):
    """A value for each class, and counts of decisions as fields by blocks by classes."""

    values: Floats
    in_sample: Floats
    cross_fitted: Floats
    untuned: Floats


def tune_threshold(
    y_true: Any,
    y_score: Any,
    metric: str | None = None,
    *,
    beta: float | None = None,
    costs: Any = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    pos_label: Any = None,
    classes: Any = None,
    task: Task | None = None,
    kind: Kind | None = None,
    cv: Any = 5,
    groups: Any = None,
    times: Any = None,
    confidence: float = 0.95,
    seed: int = 0,
) -> ThresholdResult:
    """The best threshold over all distinct scores, and its cross-fitted score.

    A multilabel task gets a threshold for each label, and a multiclass task an offset for each
    class. Use scores of rows that the model was not trained on.

    Args:
        y_true: A label for each row, or rows by labels of 0 and 1.
        y_score: Probabilities or logits: one for each row, or rows by classes. For two columns
            the threshold is on the positive class's probability, or its logit minus the other's.
        metric: ``"f1"`` (or ``"f2"``, ``"f0.5"``, ...), ``"fbeta"``, ``"balanced_accuracy"``,
            ``"accuracy"``, ``"cost"``, ``"recall"`` or ``"precision"``. By default it is the one
            whose setting is given, or else ``"f1"``.
        beta: For ``"fbeta"``: how many times as much recall matters as precision.
        costs: For ``"cost"``: ``costs[true][predicted]``, with the negative class first.
        min_precision: For ``"recall"``: the precision to keep.
        min_recall: For ``"precision"``: the recall to keep.
        pos_label: The positive one of two classes. By default, the second.
        classes: The label of each column of scores. By default, the labels in sorted order.
        task: Needed only to have labels with a single 1 in every row read as ``"multilabel"``.
        kind: ``"probabilities"`` or ``"logits"``. By default, scores that could be probabilities
            are taken as such.
        cv: The number of stratified folds, or a scikit-learn splitter.
        groups: A group for each row. No group is on both sides of a fold.
        times: A time for each row. Each fold is then tuned on earlier rows only.
        confidence: The level of the interval.
        seed: For the folds. The threshold itself does not depend on them.

    Example:
        >>> tune_threshold([0, 0, 1, 0, 1], [0.0, 0.125, 0.25, 0.5, 0.75]).threshold
        0.1875
    """
    objective = objective_of(
        metric, beta=beta, costs=costs, min_precision=min_precision, min_recall=min_recall
    )
    layout, targets, scores = read_labelled(
        y_true, y_score, pos_label=pos_label, classes=classes, task=task, kind=kind
    )
    objective = replace(objective, exclusive=layout.task == "multiclass")
    objective.require_classes(layout.columns if objective.exclusive else 2)
    cross_fit = CrossFit(len(scores), cv, groups, times, confidence, seed)
    if objective.exclusive:
        tuned = _tune_offsets(targets[:, 0], scores, objective, cross_fit)
    else:
        default, resolution = layout.default_threshold, sweeps.resolution_of(y_score)
        labels = [
            _tune_label(*pair, objective, cross_fit, default, resolution)
            for pair in zip(targets.T, scores.T, strict=True)
        ]
        tuned = _Tuned(*(np.stack(parts, -1) for parts in zip(*labels, strict=True)))
        _report_unreachable(tuned, layout, objective)
    is_binary = layout.task == "binary"
    curve = _curve(targets[:, 0], scores[:, 0], tuned.values, objective) if is_binary else {}
    return _result(tuned, layout, objective, cross_fit, confidence, curve)


def _tune_label(
    targets: Integers,
    scores: Floats,
    objective: Objective,
    cross_fit: CrossFit,
    default: float,
    resolution: float,
) -> _Tuned:
    order = np.argsort(-scores)  # once, for all folds
    ranked_targets, ranked = targets[order], scores[order]

    def tune(rows: Any) -> float:
        best = sweeps.best_threshold(ranked_targets[rows], ranked[rows], objective, resolution)
        return default if best is None else best

    def count(rows: Any, threshold: float) -> Floats:
        cell = 4 * cross_fit.blocks[rows] + 2 * targets[rows] + (scores[rows] >= threshold)
        cells = np.bincount(cell, minlength=4 * cross_fit.size).reshape(-1, 4).T
        _, false_alarms, misses, hits = cells
        return np.array([hits, hits + false_alarms, hits + misses, cells.sum(0), 0.0 * hits])

    threshold = tune(slice(None))
    held_out = np.zeros((2, len(Counts._fields), cross_fit.size))
    for tuning, scoring in cross_fit.folds(targets):
        rows = np.flatnonzero(scoring)
        held_out += count(rows, tune(tuning[order])), count(rows, default)
    return _Tuned(np.array(threshold), count(slice(None), threshold), *held_out)


def _tune_offsets(
    labels: Integers, scores: Floats, objective: Objective, cross_fit: CrossFit
) -> _Tuned:
    classes = scores.shape[1]

    def count(rows: Mask | slice, offsets: Floats | float) -> Floats:
        chosen, blocks = (scores[rows] + offsets).argmax(1), cross_fit.blocks[rows]
        return np.array(
            sweeps.class_counts(labels[rows], chosen, classes, objective, blocks, cross_fit.size)
        )

    offsets = sweeps.best_offsets(labels, scores, objective)
    held_out = np.zeros((2, len(Counts._fields), cross_fit.size, classes))
    for tuning, scoring in cross_fit.folds(labels):
        without = sweeps.best_offsets(labels[tuning], scores[tuning], objective)
        held_out += count(scoring, without), count(scoring, 0.0)
    return _Tuned(offsets, count(slice(None), offsets), *held_out)


def _report_unreachable(tuned: _Tuned, layout: ScoreLayout, objective: Objective) -> None:
    if not objective.min_precision or not (unreachable := np.isinf(tuned.values)).any():
        return
    problem = f"No threshold reaches a precision of {objective.min_precision:g}"
    if unreachable.all():
        raise CannotTuneError(f"{problem} on these scores. Lower `min_precision`.")
    names = [layout.classes[at] for at in np.flatnonzero(unreachable)]
    warnings.warn(f"{problem} for {names}, which are never flagged.", OverfitWarning, stacklevel=3)


def _curve(
    targets: Integers, scores: Floats, chosen: Floats, objective: Objective
) -> dict[str, list[float]]:
    """Thresholds spread evenly and at the cases' quantiles, where the score moves most."""
    cases, everything = np.sort(scores[targets == 1]), np.sort(scores)
    even = np.linspace(everything[0], everything[-1], _CURVE_POINTS)
    quantiles = cases[np.linspace(0, len(cases) - 1, _CURVE_POINTS).astype(int)]
    thresholds = np.unique([*even, *quantiles, *chosen[np.isfinite(chosen)]])
    hits, flagged = (len(x) - np.searchsorted(x, thresholds) for x in (cases, everything))
    counts = Counts(hits, flagged, len(cases), len(scores))
    curve = {"threshold": thresholds, "score": objective.by_class(counts)}
    if objective.constraint:
        curve[objective.constraint] = getattr(counts, objective.constraint)
    return {name: values.tolist() for name, values in curve.items()}


def _interval(
    tuned: _Tuned, score: float, optimism: float, objective: Objective, cross_fit: CrossFit
) -> tuple[float, float]:
    everything = Counts(*tuned.in_sample.sum(1))
    blocks = tuned.cross_fitted[:, Counts(*tuned.cross_fitted).rows.any(1)]
    left_out = objective.overall(Counts(*(blocks.sum(1, keepdims=True) - blocks)))
    rarest = np.minimum(everything.cases, everything.rows - everything.cases)[everything.cases > 0]
    rows = min(Counts(*blocks).rows[:, 0].sum(), everything.rows[0])
    low, high = cross_fit.bounded_interval(score, left_out, objective.bounds, rows, rarest.min())
    if not objective.is_per_row:
        return low, high
    # Stratified folds share this sample's class counts, and these metrics gain by leaning on
    # them. That gain is part of the optimism, so the worse end of the interval allows for it.
    least, most = map(float, objective.bounds)
    return max(low - max(optimism, 0), least), min(high - min(optimism, 0), most)


def _result(
    tuned: _Tuned,
    layout: ScoreLayout,
    objective: Objective,
    cross_fit: CrossFit,
    confidence: float,
    curve: dict[str, list[float]],
) -> ThresholdResult:
    in_sample, held_out, untuned = (Counts(*blocks.sum(1)) for blocks in tuned[1:])
    if not (present := held_out.cases > 0).any():
        raise CannotTuneError("The rows that the folds score have no positive case.")
    score, tuned_score, default_score = (
        float(objective.overall(counts)) for counts in (held_out, in_sample, untuned)
    )
    scores = {
        "precision": held_out.precision,
        "recall": held_out.recall,
        "score": objective.by_class(held_out),
        "default_score": objective.by_class(untuned),
    }
    return ThresholdResult(
        metric=objective.name,
        score=score,
        interval=_interval(tuned, score, tuned_score - score, objective, cross_fit),
        tuned_score=tuned_score,
        default_score=default_score,
        helps=None if objective.constraint else objective.sign * (score - default_score) > 0,
        chance=objective.chance(held_out),
        confidence=float(confidence),
        layout=layout,
        by_class={
            "offset" if objective.exclusive else "threshold": tuned.values.tolist(),
            "cases": in_sample.cases.astype(int).tolist(),
            **{name: np.where(present, x, np.nan).tolist() for name, x in scores.items()},
        },
        curve=curve,
    )
