"""One step of a member's own module, to which the quicker ways are held."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from overfit_lightning.engine.layers import tensors_of
from overfit_lightning.engine.measure.train_sample import copied
from overfit_lightning.engine.patches import Patches
from overfit_lightning.runners.fast.python_state import NotStackable
from overfit_lightning.runners.fast.steps import loss_of
from overfit_lightning.runners.trainer_runner import reset_metrics
from overfit_lightning.runners.trial import ignore, step_of

# Takes the place of the dropout layer at a path.
Dropout = Callable[[str, Tensor], Tensor]


@dataclass(frozen=True)
class StepResult:
    """``tensors`` are the parameters and buffers afterwards. Both dicts are by name."""

    loss: Tensor
    gradients: dict[str, Tensor]
    tensors: dict[str, Tensor]

    @property
    def largest_gradient(self) -> float:
        return max((float(x.norm()) for x in self.gradients.values()), default=0.0)

    def distances(self, other: "StepResult", least: float) -> tuple[float, float]:
        """How far the other's loss and tensors are from these, and how far its gradients.

        Both are relative. A gradient counts as no smaller than ``least``.
        """
        if self.gradients.keys() != other.gradients.keys():
            return math.inf, math.inf
        if not math.isfinite(self.largest_gradient + float(self.loss)):
            return 0.0, 0.0  # it has diverged, and no digit means anything
        floor = max(0.1 * self.largest_gradient, least)
        values = [
            _distance(x, other.tensors[k], 1e-3)
            for k, x in self.tensors.items()
            if k in other.tensors
        ]
        gradients = [_distance(x, other.gradients[k], floor) for k, x in self.gradients.items()]
        return max([_distance(self.loss, other.loss, 1e-2), *values]), max(gradients, default=0.0)


def plain_step(
    model: nn.Module,
    batch: Any,
    index: int,
    dropout: Dropout = lambda _, inputs: inputs,
    start: dict[str, Tensor] | None = None,
) -> StepResult:
    """From the values in ``start``, if given. The model's tensors stay as they are."""
    tensors = tensors_of(model)
    own = {name: x.detach().clone() for name, x in tensors.items()}
    _write(tensors, start or {})
    try:
        with _with_dropout(model, dropout):
            loss = loss_of(step_of(model, "training_step")(copied(batch), index))
            if loss is None:
                raise NotStackable("training_step returns no loss")
            trained = {name: x for name, x in tensors.items() if x.requires_grad}
            found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        gradients = {name: x for name, x in zip(trained, found, strict=True) if x is not None}
        after = {name: x.detach().clone() for name, x in tensors.items()} if start else {}
        return StepResult(loss.detach().reshape(()), gradients, after)
    finally:
        _write(tensors, own)
        reset_metrics(model)


@contextmanager
def _with_dropout(model: nn.Module, dropout: Dropout) -> Iterator[None]:
    """And with nothing logged."""
    with Patches() as patches:
        patches.replace(model, "log", ignore)
        for path, layer in model.named_modules():
            if type(layer) is nn.Dropout:
                patches.replace(layer, "forward", partial(dropout, path))
        yield


def _write(tensors: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        tensors[name].data.copy_(value)


def _distance(one: Tensor, other: Tensor, floor: float) -> float:
    if one.shape != other.shape:
        return math.inf
    if torch.equal(one, other):
        return 0.0
    one, other = (
        x if x.is_floating_point() or x.is_complex() else x.double() for x in (one, other)
    )
    distance = float((one - other).norm()) / (float(one.norm()) + floor + 1e-30)
    return distance if math.isfinite(distance) else math.inf
