"""The callbacks that transform training batches on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from overfit_lightning.callbacks.batch_editor import BatchEditor, Key, rows_chosen, with_items
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.curves.arguments import require_number
from overfit_lightning.curves.schedules import ScheduleLike


class Augment(BatchEditor):
    """Applies a transform to the inputs of training batches, after they reach the device.

    Args:
        transform: Takes a batch of inputs and returns one. It gets a copy, and may edit it.
        p: The probability that a row is transformed: a number or a schedule.
        key: Where the inputs are in a batch. By default its first item, or in a dict the entry
            with a usual name such as ``"image"``, or else its only floating-point tensor.
        whole_batch: Hand the transform the whole batch, so that it can move masks or boxes with
            their images. ``p`` then applies to batches, not rows.
        interval: The unit of the schedule: ``"epoch"``, or optimiser ``"step"``.
    """

    def __init__(
        self,
        transform: nn.Module | Callable[[Any], Any],
        p: ScheduleLike = 1.0,
        *,
        key: Key | None = None,
        whole_batch: bool = False,
        interval: Interval = "epoch",
    ) -> None:
        if not callable(transform) or isinstance(transform, type):
            raise TypeError(f"`transform` must be a function or an nn.Module, got {transform!r}.")
        if whole_batch and key is not None:
            raise ValueError("Pass `key` or whole_batch=True, not both.")
        self.transform, self.whole_batch = transform, whole_batch
        super().__init__(p, key, interval)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if isinstance(self.transform, nn.Module):
            self.transform.to(pl_module.device)

    def _edit(self, batch: Any, p: float) -> Any:
        if self.whole_batch:
            if p < 1 and torch.rand(()) >= p:
                return batch
            edited = self.transform(apply_to_collection(batch, Tensor, Tensor.clone))
            if edited is None:
                raise ValueError("Augment's transform returned None. Return the batch.")
            return edited
        key, inputs = self._inputs(batch)
        edited = self.transform(inputs.clone())
        if not isinstance(edited, Tensor) or edited.shape[:1] != inputs.shape[:1]:
            got = tuple(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            raise ValueError(f"Augment's transform must return {len(inputs)} rows, got {got}.")
        if p < 1:
            if edited.shape != inputs.shape:
                raise ValueError(
                    f"With p < 1 Augment mixes rows of both kinds, but the transform turned "
                    f"{tuple(inputs.shape)} into {tuple(edited.shape)}."
                )
            edited = torch.where(rows_chosen(inputs, p), edited, inputs)
        return with_items(batch, {key: edited})


class InputNoise(Augment):
    """Adds Gaussian noise of deviation ``std``, in the inputs' own units, to training inputs.

    The other arguments are those of :class:`Augment`.
    """

    def __init__(
        self,
        std: float = 0.1,
        p: ScheduleLike = 1.0,
        *,
        key: Key | None = None,
        interval: Interval = "epoch",
    ) -> None:
        require_number("std", std, low=1e-12)
        self.std = std
        super().__init__(partial(_add_noise, std=std), p, key=key, interval=interval)


def _add_noise(inputs: Tensor, std: float) -> Tensor:
    if not inputs.is_floating_point():
        raise ValueError(f"InputNoise needs floating-point inputs, got {inputs.dtype}.")
    return inputs.add_(torch.randn_like(inputs), alpha=std)
