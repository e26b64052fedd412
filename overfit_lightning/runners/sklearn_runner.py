"""Fits and scores a scikit-learn estimator."""

from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, get_tags

from overfit_lightning.curves.names import Mode
from overfit_lightning.runners.data.source import Data
from overfit_lightning.runners.job import Job, Outcome, Rows, Scores
from overfit_lightning.runners.scorers import LOG_LOSS, is_scorer, score_estimator
from overfit_lightning.runners.setup import Setup

ACCURACY, LOSS, R2 = "val_acc", "val_loss", "val_r2"


def run_estimator(setup: Setup, job: Job) -> Outcome:
    estimator = setup.build(job)
    weights = {} if job.weights is None else {"sample_weight": job.weights}
    estimator.fit(*estimator_rows(setup.data, job, estimator, job.train), **weights)
    scores = {}
    for part, rows in job.scored.items():
        scored = estimator_rows(setup.data_of(part), job, estimator, rows, scoring=True)
        scores[part] = _score(estimator, *scored, setup)
    # scikit-learn's scorers are all written so that higher is better.
    modes: dict[str, Mode | None] = {setup.monitor: "max"} if is_scorer(setup.monitor) else {}
    return Outcome("sklearn", "the model is an estimator", scores, modes, model=estimator)


def estimator_rows(
    data: Data, job: Job, estimator: Any, rows: Rows, *, scoring: bool = False
) -> tuple[Any, np.ndarray]:
    inputs, targets = (data.view if scoring and data.view else data).arrays
    inputs = _safe_indexing(inputs, rows)
    if (columns := columns_taken(estimator, job)) is not None:
        inputs = _safe_indexing(inputs, columns, axis=1)
    return inputs, (targets if job.targets is None else job.targets)[rows]


def columns_taken(estimator: Any, job: Job) -> np.ndarray | None:
    """A precomputed kernel has a column for each row, and only those of training rows count."""
    is_kernel = hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.pairwise
    return job.train if is_kernel else job.columns


def class_probabilities(estimator: Any, inputs: Any, classes: np.ndarray) -> np.ndarray:
    """A column for each of ``classes``, also for one that the training rows lacked."""
    seen = np.searchsorted(classes, estimator.classes_)
    if not hasattr(estimator, "predict_proba"):
        return (estimator.predict(inputs)[:, None] == classes).astype(float)
    probabilities = np.zeros((inputs.shape[0], len(classes)))
    probabilities[:, seen] = estimator.predict_proba(inputs)
    return probabilities


def estimator_size(estimator: Any) -> int:
    if hasattr(estimator, "steps"):
        return estimator_size(estimator[-1])
    if hasattr(estimator, "tree_"):
        return int(estimator.tree_.n_leaves)
    if hasattr(estimator, "estimators_"):
        parts = estimator.estimators_
        return sum(map(estimator_size, parts.ravel() if isinstance(parts, np.ndarray) else parts))
    parts = (getattr(estimator, f"{x}_", []) for x in ("coef", "intercept", "coefs", "intercepts"))
    return sum(np.size(x) for part in parts for x in (part if isinstance(part, list) else [part]))


def _score(estimator: Any, inputs: Any, targets: np.ndarray, setup: Setup) -> Scores:
    predicted = estimator.predict(inputs)
    if not is_classifier(estimator):
        scores = {LOSS: metrics.mean_squared_error(targets, predicted)}
        scores[R2] = metrics.r2_score(targets, predicted) if len(targets) > 1 else np.nan
    else:
        scores = {ACCURACY: metrics.accuracy_score(targets, predicted)}
        if hasattr(estimator, "predict_proba") and targets.ndim == 1:
            classes = np.union1d(estimator.classes_, targets)
            chances = class_probabilities(estimator, inputs, classes)
            right = chances[np.arange(len(targets)), np.searchsorted(classes, targets)]
            scores[LOSS] = -np.log(right.clip(np.finfo(float).eps)).mean()
    if setup.monitor == LOG_LOSS and LOSS in scores and is_classifier(estimator):
        scores[LOG_LOSS] = -scores[LOSS]
    elif is_scorer(setup.monitor):
        scores[setup.monitor] = score_estimator(setup.monitor, estimator, inputs, targets)
    return {name: float(value) for name, value in scores.items()}
