"""How much the rows can tell: the score of knowing nothing, and the rows for each parameter."""

import math
from typing import Any

import numpy as np
from scipy import stats
from sklearn.base import is_classifier
from torch import nn

from overfit_lightning.curves import names
from overfit_lightning.runners.job import Job
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.losses import task_by_loss, uses_squared_error


class Information:
    """Of a study's data, for the model of ``job``.

    Attributes:
        shares: The share of the rows in each class; empty if the targets are not classes.
    """

    def __init__(self, runner: JobRunner, job: Job) -> None:
        self._data, self._model = runner.data, runner.build(job)
        has_classes = self._data.strata is not None and _predicts_classes(self._model)
        strata = self._data.strata if has_classes else None
        self.shares = np.array([]) if strata is None else np.bincount(strata) / len(strata)

    @property
    def no_information_rate(self) -> float | None:
        """The accuracy of always naming the commonest class."""
        return float(self.shares.max()) if len(self.shares) else None

    def baseline(self, metric: str) -> float | None:
        """The metric's value for the best constant prediction, where its meaning is clear."""
        words, model = set(names.stem(metric).split("_")), self._model
        is_network = isinstance(model, nn.Module)
        if not len(self.shares):
            is_squared = names.is_whole_loss(metric) and (
                not is_network or uses_squared_error(model)
            )
            targets = self._data.numeric_targets
            if targets is not None and (is_squared or words == {"mse"}):
                return float(targets.var(0).mean())
            return 0.0 if words == {"r2"} else None
        if words in ({"acc"}, {"accuracy"}):
            return self.no_information_rate
        if words == {"balanced", "accuracy"}:
            return 1 / len(self.shares)
        if words <= {"roc", "auc", "auroc"}:
            return 0.5
        is_entropy = names.is_whole_loss(metric) and (not is_network or task_by_loss(model))
        return float(stats.entropy(self.shares)) if is_entropy else None

    def ratios(self, parameters: float, rows: float) -> dict[str, float]:
        parameters = parameters or math.nan
        rarest = rows * self.shares.min() if len(self.shares) else math.nan
        return {
            "parameters": parameters,
            "parameters_per_row": parameters / rows,
            "parameters_per_rarest": parameters / rarest,
        }


def describe_ratios(row: Any) -> list[str]:
    if math.isnan(row["parameters"]):
        return []
    line = f"{row['parameters']:,.0f} parameters: {row['parameters_per_row']:.3g} per training row"
    if not math.isnan(per_rarest := row["parameters_per_rarest"]):
        line += f", and {per_rarest:.3g} per case of the rarest class"
    return [f"{line}."]


def _predicts_classes(model: Any) -> bool:
    if isinstance(model, nn.Module):
        return task_by_loss(model) != "regression"
    return bool(is_classifier(model))
