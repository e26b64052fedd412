"""The callbacks that transform training batches on the device."""

from collections.abc import Callable
from typing import Any

from torch import nn

from overfit_lightning.callbacks.batch_editor import BatchEditor
from overfit_lightning.curves.arguments import require_number, require_switches
from overfit_lightning.curves.schedules import ScheduleLike
from overfit_lightning.engine.regularizers.augment import Transform
from overfit_lightning.engine.regularizers.batch_edit import Key
from overfit_lightning.engine.regularizers.noise import Noise
from overfit_lightning.engine.run_length import Interval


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
        require_switches(whole_batch=whole_batch)
        if whole_batch and key is not None:
            raise ValueError("Pass `key` or whole_batch=True, not both.")
        self.transform, self.whole_batch = transform, whole_batch
        super().__init__(p, key, interval)

    def _new_edit(self) -> Transform:
        return Transform(type(self).__name__, self.transform, self.key, self.whole_batch)


class InputNoise(BatchEditor):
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
        super().__init__(p, key, interval)

    def _new_edit(self) -> Noise:
        return Noise(type(self).__name__, self.std, self.key)
