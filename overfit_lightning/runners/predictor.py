"""Predictions of a study's models, and what they mean."""

from functools import cached_property

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import nn

from overfit_lightning.runners import row_scores
from overfit_lightning.runners.job import Job, Outcome, Rows
from overfit_lightning.runners.losses import task_by_loss
from overfit_lightning.runners.outputs import (
    OutputKind,
    TaskKind,
    output_kind,
    require_clear_class_axis,
    task_by_targets,
    without_logits,
    without_lone_column,
)
from overfit_lightning.runners.predict import predict_rows
from overfit_lightning.runners.setup import Setup


class Predictor:
    """``task`` and ``kind`` are known once it has predicted."""

    task: TaskKind
    kind: OutputKind

    def __init__(self, setup: Setup) -> None:
        self._setup, self._is_network = setup, True

    @property
    def setup(self) -> Setup:
        return self._setup

    def outputs(self, job: Job, outcome: Outcome, rows: Rows, part: str = "") -> np.ndarray:
        """As the model gives them. A lone output for a lone target loses its dimension."""
        model = outcome.model
        outputs, is_linear = predict_rows(self.setup, job, outcome, rows, part)
        outputs = without_lone_column(outputs)
        self._is_network, self.row_shape = isinstance(model, nn.Module), outputs.shape[1:]
        if not hasattr(self, "task"):
            self.task = self.setup.task or self._find_task(model, outputs)
        self.kind = output_kind(np.nan_to_num(outputs), self.task, is_linear)
        return outputs

    def calibrated(self, job: Job, outcome: Outcome, rows: Rows, part: str = "") -> np.ndarray:
        """Probabilities or values."""
        return self.without_logits(self.outputs(job, outcome, rows, part))

    def without_logits(self, outputs: np.ndarray) -> np.ndarray:
        require_clear_class_axis(outputs.shape, self.task, self.setup.task is not None)
        return without_logits(torch.from_numpy(outputs).double(), self.task, self.kind).numpy()

    def targets(self, part: str = "") -> np.ndarray:
        """Numbers to set against the predictions: class indices, zeros and ones, or values."""
        data = self.setup.data_of(part)
        if data.targets is None or data.target_is_in_doubt:
            raise ValueError("It is not clear what each row's target is. Pass them as `labels=`.")
        targets = without_lone_column(data.targets)
        if len(self.classes):
            return row_scores.class_indices(targets, self.classes)
        targets, shape = data.as_numbers(targets), self.row_shape
        if self.task == "multiclass" and targets.shape[1:] == shape:
            return targets.argmax(1)
        if targets.shape[1:] != (shape[1:] if self.task == "multiclass" else shape):
            raise ValueError(
                f"A row's output has shape {shape} and its target {targets.shape[1:]}, which do "
                f"not match in a {self.task} task. Pass predict=, labels= or task=."
            )
        if self.task != "regression":
            count = shape[0] if self.task == "multiclass" else 2
            return row_scores.class_indices(targets, np.arange(count))
        return targets

    @cached_property
    def classes(self) -> np.ndarray:
        """The label that each class index stands for; empty where it is the index itself."""
        data, shape = self.setup.data, self.row_shape
        if self.task == "regression" or data.targets is None or data.targets.size != data.count:
            return np.array([])
        labels, count = np.unique(data.targets), shape[0] if self.task == "multiclass" else 2
        is_index = labels.dtype.kind in "biuf" and np.isin(labels, np.arange(count)).all()
        # Labels such as 1 and 2, or -1 and 1, which the module's step must map in their order.
        is_mapped = labels.dtype.kind not in "biuf" or (not is_index and len(labels) == count)
        return labels if is_mapped or not self._is_network else np.array([])

    def _find_task(self, model: object, outputs: np.ndarray) -> TaskKind:
        targets = self.setup.data.numeric_targets
        if not isinstance(model, nn.Module):
            if not is_classifier(model):
                return "regression"
            is_single = targets is not None and targets.size == len(targets)
            return "multiclass" if is_single and outputs.ndim == 2 else "binary"
        task = task_by_loss(model)
        return task or ("regression" if targets is None else task_by_targets(outputs, targets))
