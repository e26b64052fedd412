"""Values that steps produce batch by batch, and their means."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from overfit_lightning.curves.names import validation_losses

_MAX_PENDING = 4096
# A gradient scaler survives a stray overflow. This many in a row mean broken weights.
_BROKEN_STREAK = 3


class BatchMean:
    """A mean weighted by rows. GPU values are fetched in bulk, so that steps need not wait."""

    def __init__(self) -> None:
        self._pending: list[tuple[Any, int, float]] = []
        self._sums = dict.fromkeys(("weighted", "rows", "plain", "batches", "bad", "streak"), 0.0)

    def __bool__(self) -> bool:
        return bool(self._pending or self._sums["batches"] or self._sums["bad"])

    def add(self, value: Tensor, rows: int, factor: float = 1.0) -> None:
        self._pending.append((value.item() if value.is_cpu else value, rows, factor))
        if len(self._pending) == _MAX_PENDING:
            self._settle()

    def mean(self) -> float:
        """NaN if there is no value, or if any was not finite."""
        sums = self._settle()
        return math.nan if sums["bad"] or not sums["rows"] else sums["weighted"] / sums["rows"]

    def unweighted_mean(self) -> float:
        sums = self._settle()
        return sums["plain"] / sums["batches"] if sums["batches"] else math.nan

    def training_mean(self) -> float:
        """The mean of the finite values; infinite if they have ceased, and NaN if none came."""
        sums = self._settle()
        if sums["streak"] >= _BROKEN_STREAK or (sums["bad"] and not sums["batches"]):
            return math.inf
        return sums["weighted"] / sums["rows"] if sums["rows"] else math.nan

    def to_dict(self) -> dict[str, float]:
        return dict(self._settle())

    @classmethod
    def from_dict(cls, sums: dict[str, float]) -> "BatchMean":
        mean = cls()
        mean._sums.update(sums)
        return mean

    def _settle(self) -> dict[str, float]:
        sums = self._sums
        waiting = [value for value, _, _ in self._pending if isinstance(value, Tensor)]
        fetched = iter(torch.stack(waiting).tolist() if waiting else [])
        for pending, rows, factor in self._pending:
            value = next(fetched) if isinstance(pending, Tensor) else pending
            if math.isfinite(value):
                sums["weighted"] += value * factor * rows
                sums["rows"] += rows
                sums["plain"] += value * factor
                sums["batches"] += 1
                sums["streak"] = 0
            else:
                sums["bad"] += 1
                sums["streak"] += 1
        self._pending = []
        return sums


def as_scalar(value: Any) -> Tensor | None:
    """A number or one-element tensor as a detached scalar tensor; ``None`` for anything else."""
    if isinstance(value, Tensor):
        if not (value.ndim or value.requires_grad):
            return value
        return value.detach().reshape(()) if value.numel() == 1 else None
    if isinstance(value, int | float) or getattr(value, "shape", None) == ():
        return torch.tensor(float(value))
    return None


def returned_loss(output: Any) -> Tensor | None:
    """The loss in what a step returned: a lone scalar, or a dict's entry named as a loss."""
    if type(output) is dict and "loss" in output:
        return as_scalar(output["loss"])
    if not isinstance(output, Mapping):
        loss = as_scalar(output)
        return loss if loss is not None and loss.is_floating_point() else None
    if output.keys() == {"x"}:  # as Lightning's BoringModel returns its loss
        return returned_loss(output["x"])
    names = validation_losses(key for key in output if isinstance(key, str))
    return as_scalar(output[names[0]]) if len(names) == 1 else None


def are_classes(values: Tensor) -> bool:
    return not values.is_floating_point() or bool(((values == 0) | (values == 1)).all())


def rows_in(batch: Any) -> int:
    """The length of the batch's first tensor, as Lightning takes it, or 1 if it has none."""
    return _first_length(batch) or 1


def _first_length(batch: Any) -> int | None:
    if isinstance(batch, Tensor):
        return batch.shape[0] if batch.ndim else 1
    if not isinstance(batch, (list, tuple)):
        if isinstance(batch, Mapping):
            batch = batch.values()
        elif is_dataclass(batch):
            batch = getattr(batch, "__dict__", {}).values()
        else:
            return None
    for item in batch:
        if length := _first_length(item):
            return length
    return None
