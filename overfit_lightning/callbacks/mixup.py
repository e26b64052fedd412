"""The callback that mixes training rows with each other."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Beta

from overfit_lightning.callbacks.batch_editor import (
    BatchEditor,
    Key,
    items_of,
    rows_chosen,
    with_items,
)
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.curves.arguments import require_choice, require_number
from overfit_lightning.curves.schedules import ScheduleLike


class Mixup(BatchEditor):
    """Mixup (Zhang et al. 2018) or CutMix (Yun et al. 2019), with the labels left as they are.

    Each row keeps its own label, and a share of its own input drawn from
    ``Beta(alpha + 1, alpha)``; the rest comes from another row. The expected gradient is that of
    mixing the labels with ``Beta(alpha, alpha)``, so ``training_step`` needs no soft labels.

    Args:
        alpha: Larger values mix more.
        mode: ``"mixup"`` blends whole inputs. ``"cutmix"`` pastes a box, in inputs of shape
            ``(rows, channels, ...)``, and in any mask of the same extent in the batch.
        p: The probability that a row is mixed: a number or a schedule.
        key: Where the inputs are in a batch, as for :class:`Augment`.
        interval: The unit of the schedule: ``"epoch"``, or optimiser ``"step"``.
    """

    def __init__(
        self,
        alpha: float = 0.2,
        mode: Literal["mixup", "cutmix"] = "mixup",
        p: ScheduleLike = 1.0,
        *,
        key: Key | None = None,
        interval: Interval = "epoch",
    ) -> None:
        require_number("alpha", alpha, low=1e-3)
        require_choice("mode", mode, "mixup", "cutmix")
        self.alpha, self.mode = alpha, mode
        super().__init__(p, key, interval)

    def _edit(self, batch: Any, p: float) -> Any:
        key, inputs = self._inputs(batch)
        self._require_mixable(inputs)
        rows, device = len(inputs), inputs.device
        alphas = torch.full([rows], float(self.alpha), device=device)
        own = Beta(alphas + 1, alphas, validate_args=False).sample()
        if p < 1:
            own = torch.where(rows_chosen(own, p), own, 1.0)
        # One cycle through all rows, so that none is its own partner.
        order = torch.randperm(rows, device=device)
        partners = torch.empty_like(order).scatter_(0, order, order.roll(1))
        if self.mode == "mixup":
            other = (1 - own).view(rows, *[1] * (inputs.ndim - 1)).to(inputs.dtype)
            return with_items(batch, {key: inputs.lerp(inputs[partners], other)})

        extent = inputs.shape[2:]
        box = _boxes(1 - own, extent)
        changes = {}
        for name, item in (items_of(batch) | {key: inputs}).items():
            # In one dimension, a vector of labels could have that length by chance.
            is_map = isinstance(item, Tensor) and item.ndim > max(len(extent), 2)
            if is_map and len(item) == rows and item.shape[-len(extent) :] == extent:
                mask = box.view(rows, *[1] * (item.ndim - box.ndim), *extent)
                changes[name] = torch.where(mask, item[partners], item)
        return with_items(batch, changes)

    def _require_mixable(self, inputs: Tensor) -> None:
        if self.mode == "mixup" and not inputs.is_floating_point():
            raise ValueError(
                f"Mixup blends floating-point inputs, and these are {inputs.dtype}. Token ids "
                "cannot be blended; name another tensor with key=."
            )
        if self.mode == "cutmix" and inputs.ndim < 3:
            raise ValueError(
                "CutMix needs inputs of shape (rows, channels, ...), got "
                f"{tuple(inputs.shape)}. Use mode='mixup'."
            )


def _boxes(shares: Tensor, extent: torch.Size) -> Tensor:
    """For each row, a mask of a box that covers that share of the extent, on average."""
    rows, device = len(shares), shares.device
    mask = torch.ones(rows, *[1] * len(extent), dtype=torch.bool, device=device)
    for axis, size in enumerate(extent):
        rounding, place = torch.rand(2, rows, 1, device=device)
        side = (shares[:, None] ** (1 / len(extent)) * size + rounding).floor().clamp(max=size)
        start = (place * (size - side + 1)).floor()
        position = torch.arange(size, device=device)
        shape = [size if other == axis else 1 for other in range(len(extent))]
        mask = mask & ((position >= start) & (position < start + side)).view(rows, *shape)
    return mask
