"""scikit-learn's scorers, for estimators and for the predictions of any other model."""

from typing import Any, TypeGuard

import numpy as np
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from overfit_lightning.runners import row_scores
from overfit_lightning.runners.outputs import TaskKind

# scikit-learn's own fails on rows that lack a class.
LOG_LOSS = "neg_log_loss"


def is_scorer(monitor: str | None) -> TypeGuard[str]:
    return monitor in metrics.get_scorer_names()


def score_estimator(name: str, estimator: Any, inputs: Any, targets: np.ndarray) -> float:
    """NaN where the score is not defined, because the rows lack a class or have a new one."""
    try:
        return float(metrics.get_scorer(name)(estimator, inputs, targets))
    except ValueError:
        classes = getattr(estimator, "classes_", None)
        is_single = isinstance(classes, np.ndarray) and targets.ndim == 1
        if is_single and not np.array_equal(classes, np.unique(targets)):  # type: ignore[arg-type]
            return np.nan
        raise


def score_predictions(
    name: str, predictions: np.ndarray, targets: np.ndarray, task: TaskKind
) -> float:
    """Of probabilities and class indices, or of values."""
    if not np.isfinite(predictions).all():
        return np.nan
    if task == "regression":
        return score_estimator(name, _Values(), predictions, targets)
    if name == LOG_LOSS:
        return -float(row_scores.row_losses(predictions, targets, task).mean())
    if predictions.ndim == 1:
        predictions, task = np.stack([1 - predictions, predictions], 1), "multiclass"
    return score_estimator(name, _Classes(task, predictions.shape[1]), predictions, targets)


class _Values(RegressorMixin, BaseEstimator):
    """Its inputs are the predictions."""

    def predict(self, values: np.ndarray) -> np.ndarray:
        return values


class _Classes(ClassifierMixin, BaseEstimator):
    def __init__(self, task: TaskKind, columns: int) -> None:
        self.task, self.columns = task, columns
        self.classes_ = np.arange(columns) if task == "multiclass" else [np.arange(2)] * columns

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(1) if self.task == "multiclass" else 1 * (probabilities > 0.5)
