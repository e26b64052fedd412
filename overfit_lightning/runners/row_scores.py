"""Labels, votes and losses for each row, from probabilities or values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from overfit_lightning.runners.outputs import TaskKind


def hard_labels(predictions: Tensor, task: TaskKind) -> Tensor:
    return predictions.argmax(1) if task == "multiclass" else (predictions > 0.5).long()


def as_votes(probabilities: Tensor, task: TaskKind) -> Tensor:
    """A missing probability casts no vote, and stays NaN."""
    labels = hard_labels(probabilities, task)
    if task == "multiclass":
        labels = torch.zeros_like(probabilities).scatter_(1, labels.unsqueeze(1), 1)
    return labels + 0 * probabilities


def row_losses(predictions: Any, targets: Any, task: TaskKind) -> Tensor:
    """Cross-entropy, or for values the squared error."""
    predictions, targets = _aligned(predictions, targets, task)
    if task == "regression":
        return mean_of_each_row((predictions - targets).square())
    if task == "multiclass":
        right = predictions.gather(1, targets.long().unsqueeze(1))
    else:
        right = torch.where(targets > 0.5, predictions, 1 - predictions)
    return mean_of_each_row(-right.clamp(min=torch.finfo(predictions.dtype).eps).log())


def row_errors(predictions: Any, targets: Any, task: TaskKind) -> Tensor:
    """The share of wrong labels, or for values the squared error."""
    if task == "regression":
        return row_losses(predictions, targets, task)
    predictions, targets = _aligned(predictions, targets, task)
    wrong = mean_of_each_row((hard_labels(predictions, task) != targets).to(predictions.dtype))
    return wrong + 0 * mean_of_each_row(predictions)


def class_indices(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    if not (is_known := np.isin(labels, classes)).all():
        raise ValueError(
            f"The label {labels[~is_known][0]} is none of the model's {len(classes)} classes. "
            "Pass labels= that count from 0 in the order of its outputs."
        )
    return (order := np.argsort(classes))[np.searchsorted(classes, labels, sorter=order)]


def mean_of_each_row(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).mean(1)


def _aligned(predictions: Any, targets: Any, task: TaskKind) -> tuple[Tensor, Tensor]:
    predictions = torch.as_tensor(predictions)
    targets = targets if isinstance(targets, Tensor) else torch.tensor(targets)
    targets = targets.to(predictions.device)
    if task != "multiclass":
        return predictions, targets.reshape(predictions.shape)
    if targets.shape == predictions.shape:
        return predictions, targets.argmax(1)
    return predictions, targets.reshape(len(predictions), *predictions.shape[2:])
