"""Tests whether a move keeps the label, with a learner that needs no training.

Each validation row is predicted by the most similar other row, and then again with moved copies
of the others to choose from. A network cannot tell this: one that has not seen a move does badly
under it either way, and one that has been trained on it has learnt to ignore it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from overfit_lightning.engine.regularizers.grid import Grid

_MAX_FEATURES, _MAX_ROWS, _COPIES = 1024, 512, 6
# In standard errors, and as a share of what the neighbours gain over chance.
_INFORMATIVE, _CLEAR, _TOLERATED = 4.0, 2.0, 0.1


class Outcome(NamedTuple):
    """Errors of prediction: what neighbours gain over chance, and what the copies add."""

    gain: float
    gain_error: float
    added: float
    added_error: float

    @property
    def is_informative(self) -> bool:
        return self.gain > _INFORMATIVE * self.gain_error

    @property
    def is_harmless(self) -> bool:
        return self.is_informative and self.added + self.added_error < _TOLERATED * self.gain

    @property
    def helps(self) -> bool:
        return self.added < -_CLEAR * self.added_error

    @property
    def hurts(self) -> bool:
        return self.added > _CLEAR * self.added_error


def outcome(inputs: Tensor, target: Tensor, grid: Grid, *, mirrors: bool) -> Outcome:
    """With a mirrored copy of the rows, or else with several shifted ones."""
    maps = [grid.mirror()] if mirrors else _shifts(grid, len(inputs))
    inputs = inputs[:_MAX_ROWS].float().nan_to_num(0, 0, 0)
    rows = _features(inputs, grid)
    nearest = [_nearest(rows, rows)]
    nearest += [_nearest(rows, _features(grid.moved(inputs, x[: len(inputs)]), grid)) for x in maps]
    distances, places = map(torch.stack, zip(*nearest, strict=True))
    with_copies = places.gather(0, distances.argmin(0, keepdim=True))[0]
    at_random = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    target = target[:_MAX_ROWS]
    chance, plain, moved = (_errors(target, x) for x in (at_random, places[0], with_copies))
    return Outcome(*_mean_and_error(chance - plain), *_mean_and_error(moved - plain))


def _shifts(grid: Grid, rows: int) -> Iterator[Tensor]:
    maps = grid.maps(only_shifts=True)
    for copy in range(_COPIES):
        yield maps[(_COPIES * torch.arange(rows, device="cpu") + copy) % len(maps)]


def _features(inputs: Tensor, grid: Grid) -> Tensor:
    values = inputs.reshape(len(inputs), *grid).movedim(4, 2).flatten(1, 2)
    factor = math.ceil((math.prod(grid) / _MAX_FEATURES) ** (0.5 if grid.is_image else 1))
    window = (min(factor, grid.height), min(factor, grid.width))
    return (F.avg_pool2d(values, window) if factor > 1 else values).flatten(1)


def _nearest(rows: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    centre = rows.mean(0)
    distances = torch.cdist(rows - centre, candidates - centre).fill_diagonal_(math.inf)
    nearest = distances.min(1)
    return nearest.values, nearest.indices


def _errors(target: Tensor, places: Tensor) -> Tensor:
    target = target.reshape(len(target), -1)
    if target.is_floating_point():
        return (target[places].double() - target).square().nan_to_num(0).mean(1)
    return (target[places] != target).double().mean(1)


def _mean_and_error(values: Tensor) -> tuple[float, float]:
    return float(values.mean()), float(values.std()) / math.sqrt(len(values))
