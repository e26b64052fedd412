"""Inputs whose values lie on a line or in a plane, and ways to move them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# As shares of the grid's size; the slant turns and shears it.
_SHIFT, _STRETCH, _SLANT = 0.08, 0.12, 0.16
_MAX_MAPS, _MIN_MAPS, _MAP_VALUES = 1024, 16, 2**20


class Grid(NamedTuple):
    """The shape of a row. A signal has a height of 1, and channels can be on either side."""

    channels_first: int
    height: int
    width: int
    channels_last: int

    @property
    def is_image(self) -> bool:
        return self.height > 1

    def holds(self, inputs: Tensor) -> bool:
        return inputs.ndim > 1 and math.prod(inputs.shape[1:]) == math.prod(self)

    def maps(self, *, only_shifts: bool = False) -> Tensor:
        """Random moves, always the same: for each, the position that every position reads.

        They go to the nearest position, since blurring can change a label.
        """
        count = min(max(_MAP_VALUES // (self.height * self.width), _MIN_MAPS), _MAX_MAPS)
        generator = torch.Generator().manual_seed(0)
        draws = 2 * torch.rand(2, 3, count, 1, 1, generator=generator, device="cpu").float() - 1
        down, across = (
            (torch.arange(size, device="cpu") + 0.5) / size - 0.5
            for size in (self.height, self.width)
        )
        reach = (1.25 * _SHIFT, 0, 0) if only_shifts else (_SHIFT, _STRETCH, _SLANT)

        def read(own: Tensor, other: Tensor, draw: Tensor, size: int) -> Tensor:
            shift, stretch, slant = (limit * x for limit, x in zip(reach, draw, strict=True))
            moved = own * (1 + stretch) + shift + other * slant
            return ((moved + 0.5) * size).clamp_(0, size - 1).long()

        rows = read(down[:, None], across, draws[0], self.height)
        return (rows * self.width + read(across, down[:, None], draws[1], self.width)).flatten(1)

    def mirror(self) -> Tensor:
        """The one map that swaps left and right."""
        positions = torch.arange(self.height * self.width, device="cpu").view(self.height, -1)
        return positions.flip(1).view(1, -1)

    def moved(self, inputs: Tensor, maps: Tensor) -> Tensor:
        """By one map for each row, or one for all."""
        values = inputs.reshape(len(inputs), self.channels_first, -1, self.channels_last)
        # Gathering along the last axis is four times as fast.
        values = values.mT.flatten(1, 2)
        moved = values.gather(2, maps[:, None].expand_as(values))
        return moved.unflatten(1, (self.channels_first, -1)).mT.reshape(inputs.shape)
