"""Predictions of a study's models, and what they mean."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import nn

from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.runners.job import Job, Outcome, Rows
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.outputs import (
    TASKS,
    OutputKind,
    TaskKind,
    output_kind,
    task_by_loss,
    task_by_targets,
    without_logits,
)
from overfit_lightning.runners.predict import Predict, predict_rows


class Predictor:
    """``task`` and ``kind`` are known once it has predicted."""

    task: TaskKind
    kind: OutputKind

    def __init__(self, runner: JobRunner, predict: Predict | None, task: TaskKind | None) -> None:
        require_choice("task", task, *TASKS, None)
        self.runner, self.predict, self._given_task = runner, predict, task
        self._is_network = True

    def outputs(self, job: Job, outcome: Outcome, rows: Rows, part: str = "") -> np.ndarray:
        """As the model gives them. A lone output for a lone target loses its dimension."""
        runner, model = self.runner, outcome.model
        outputs, is_linear = predict_rows(
            runner.setup, job, outcome, rows, runner.device, self.predict, part
        )
        outputs = _without_lone_column(outputs)
        self._is_network = isinstance(model, nn.Module)
        if not hasattr(self, "task"):
            self.task = self._given_task or self._find_task(model, outputs)
        self.kind = output_kind(np.nan_to_num(outputs), self.task, is_linear)
        return outputs

    def calibrated(self, job: Job, outcome: Outcome, rows: Rows, part: str = "") -> np.ndarray:
        """Probabilities or values."""
        return self.without_logits(self.outputs(job, outcome, rows, part))

    def without_logits(self, outputs: np.ndarray) -> np.ndarray:
        return without_logits(torch.from_numpy(outputs).double(), self.task, self.kind).numpy()

    def targets(self, part: str = "") -> np.ndarray:
        """Numbers to set against the predictions: class indices, zeros and ones, or values."""
        data = self.runner.setup.data_of(part)
        if (targets := data.network_targets) is None:
            raise ValueError("This needs each row's target. Pass them as `labels=`.")
        if not self._is_network and self.task != "regression":
            return np.searchsorted(self.classes, data.arrays[1].ravel())
        targets = _without_lone_column(targets)
        if self.task == "multiclass":
            return targets.argmax(1) if targets.ndim == 2 else targets.astype(np.int64)
        return targets

    @cached_property
    def classes(self) -> np.ndarray:
        """The label that each class index stands for; empty where it is the index itself."""
        data = self.runner.data
        if not self._is_network and self.task != "regression":
            return np.unique(data.arrays[1])
        is_encoded = data.classes is not None and data.classes.dtype.kind not in "iuf"
        return data.classes if is_encoded else np.array([])  # type: ignore[return-value]

    def _find_task(self, model: object, outputs: np.ndarray) -> TaskKind:
        if not isinstance(model, nn.Module):
            if not is_classifier(model):
                return "regression"
            return "multiclass" if outputs.ndim == 2 else "binary"
        if (targets := self.runner.data.network_targets) is None:
            return task_by_loss(model) or "regression"
        return task_by_targets(model, outputs, targets)


def mean_by_row(parts: Sequence[tuple[Rows, np.ndarray]], count: int) -> np.ndarray:
    """Predictions for some rows each, as one array in the order of the rows; NaN where none."""
    like = parts[0][1]
    total = np.zeros((count, *like.shape[1:]), np.result_type(like, np.float32))
    times = np.zeros((count, *[1] * (like.ndim - 1)), total.dtype)
    for rows, predictions in parts:
        total[rows] += predictions
        times[rows] += 1
    return np.divide(total, times, out=np.full_like(total, np.nan), where=times != 0)


def _without_lone_column(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1:] == (1,) else values
