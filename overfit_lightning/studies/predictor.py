"""Predictions of a study's models, and what they mean."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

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
    require_clear_class_axis,
    task_by_loss,
    task_by_targets,
    without_logits,
    without_lone_column,
)
from overfit_lightning.runners.predict import Predict, predict_rows
from overfit_lightning.studies import judging
from overfit_lightning.studies.ensemble import Combine, Ensemble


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
        outputs = without_lone_column(outputs)
        self._is_network, self._row_shape = isinstance(model, nn.Module), outputs.shape[1:]
        if not hasattr(self, "task"):
            self.task = self._given_task or self._find_task(model, outputs)
        self.kind = output_kind(np.nan_to_num(outputs), self.task, is_linear)
        return outputs

    def calibrated(self, job: Job, outcome: Outcome, rows: Rows, part: str = "") -> np.ndarray:
        """Probabilities or values."""
        return self.without_logits(self.outputs(job, outcome, rows, part))

    def without_logits(self, outputs: np.ndarray) -> np.ndarray:
        require_clear_class_axis(outputs.shape, self.task, self._given_task is not None)
        return without_logits(torch.from_numpy(outputs).double(), self.task, self.kind).numpy()

    def targets(self, part: str = "") -> np.ndarray:
        """Numbers to set against the predictions: class indices, zeros and ones, or values."""
        data = self.runner.setup.data_of(part)
        if data.targets is None or data.target_is_in_doubt:
            raise ValueError("It is not clear what each row's target is. Pass them as `labels=`.")
        targets = without_lone_column(data.targets)
        if len(self.classes):
            return judging.class_indices(targets, self.classes)
        targets, shape = data.as_numbers(targets), self._row_shape
        if self.task == "multiclass" and targets.shape[1:] == shape:
            return targets.argmax(1)
        if targets.shape[1:] != (shape[1:] if self.task == "multiclass" else shape):
            raise ValueError(
                f"A row's output has shape {shape} and its target {targets.shape[1:]}, which do "
                f"not match in a {self.task} task. Pass predict=, labels= or task=."
            )
        if self.task != "regression":
            count = shape[0] if self.task == "multiclass" else 2
            return judging.class_indices(targets, np.arange(count))
        return targets

    @cached_property
    def classes(self) -> np.ndarray:
        """The label that each class index stands for; empty where it is the index itself."""
        data, shape = self.runner.data, self._row_shape
        if self.task == "regression" or data.targets is None or data.targets.size != data.count:
            return np.array([])
        labels, count = np.unique(data.targets), shape[0] if self.task == "multiclass" else 2
        is_index = labels.dtype.kind in "biuf" and np.isin(labels, np.arange(count)).all()
        # Labels such as 1 and 2, or -1 and 1, which the module's step must map in their order.
        is_mapped = labels.dtype.kind not in "biuf" or (not is_index and len(labels) == count)
        return labels if is_mapped or not self._is_network else np.array([])

    def require_one_scaling(self, what: str) -> None:
        if self.runner.data.factory is not None:
            raise ValueError(
                f"{what} needs a dataset or (X, y). With a data module for each member, each "
                "could expect inputs that are scaled in another way."
            )

    def ensemble(
        self, jobs: Sequence[Job], outcomes: Sequence[Outcome], combine: Combine, **options: Any
    ) -> Ensemble:
        """Of models at hand, once one has predicted."""
        require_clear_class_axis((0, *self._row_shape), self.task, self._given_task is not None)
        known: dict[str, Any] = {
            "task": self.task,
            "classes": self.classes,
            "predict": self.predict,
        }
        ensemble = Ensemble([outcome.model for outcome in outcomes], combine, **known | options)
        ensemble.member_params = [self.runner.setup.model_params(job) for job in jobs]
        ensemble.member_kinds = [self.kind] * len(jobs)
        return ensemble

    def _find_task(self, model: object, outputs: np.ndarray) -> TaskKind:
        targets = self.runner.data.numeric_targets
        if not isinstance(model, nn.Module):
            if not is_classifier(model):
                return "regression"
            is_single = targets is not None and targets.size == len(targets)
            return "multiclass" if is_single and outputs.ndim == 2 else "binary"
        task = task_by_loss(model)
        return task or ("regression" if targets is None else task_by_targets(outputs, targets))


class RowMeans:
    """The mean of the predictions that each row has had so far."""

    def __init__(self, count: int) -> None:
        self._times = np.zeros(count, int)
        self._total: Any = None

    @property
    def rows(self) -> Rows:
        return np.flatnonzero(self._times)

    def add(self, rows: Rows, predictions: np.ndarray) -> None:
        if self._total is None:
            shape = len(self._times), *predictions.shape[1:]
            self._total = np.zeros(shape, np.result_type(predictions, np.float32))
        self._total[rows] += predictions
        self._times[rows] += 1

    def result(self) -> np.ndarray:
        """In the order of the rows; NaN for those that have had none."""
        times = np.where(self._times, self._times, np.nan).astype(self._total.dtype)
        return (self._total.T / times).T
