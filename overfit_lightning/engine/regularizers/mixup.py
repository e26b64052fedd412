"""Mixes each training row with another, and leaves its label as it is."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Beta

from overfit_lightning.engine.regularizers.batch_edit import (
    BatchEdit,
    Key,
    items_of,
    rows_chosen,
    with_items,
)


class Mixing(BatchEdit):
    """A row keeps a share of its input drawn from ``Beta(alpha + 1, alpha)``."""

    def __init__(
        self, label: str, alpha: float, mode: Literal["mixup", "cutmix"], key: Key | None
    ) -> None:
        super().__init__(label, key)
        self._alpha, self._mode = alpha, mode

    def edited(self, batch: Any, p: float) -> Any:
        key, inputs = self._inputs(batch)
        self._require_mixable(inputs)
        rows, device = len(inputs), inputs.device
        # Before torch 2.14, MPS cannot draw from this distribution.
        alphas = torch.full([rows], float(self._alpha), device="cpu" if inputs.is_mps else device)
        own = Beta(alphas + 1, alphas, validate_args=False).sample().to(device)
        if p < 1:
            own = torch.where(rows_chosen(own, p), own, 1.0)
        # One cycle through all rows, so that none is its own partner.
        order = torch.randperm(rows, device=device)
        partners = torch.empty_like(order).scatter_(0, order, order.roll(1))
        if self._mode == "mixup":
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
        if self._mode == "mixup" and not inputs.is_floating_point():
            raise ValueError(
                f"Mixup blends floating-point inputs, and these are {inputs.dtype}. Token ids "
                "cannot be blended; name another tensor with key=."
            )
        if self._mode == "cutmix" and inputs.ndim < 3:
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
