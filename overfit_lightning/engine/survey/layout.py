"""Tells images and signals from tables, by whether neighbouring values are alike."""

import math

from torch import Tensor

from overfit_lightning.engine.regularizers.grid import Grid

_LEAST_SIDE, _LEAST_LENGTH, _MAX_POSITIONS = 8, 16, 2**18
_ALIKE, _LOCAL, _MAX_VALUES = 0.3, 0.3, 2**19


def grid_of(inputs: Tensor) -> Grid | None:
    """A guess, which is good only for proposing moves that are then put to the test."""
    if inputs.is_complex() or not (inputs.is_floating_point() or inputs.element_size() == 1):
        return None  # wider whole numbers are ids
    rows = inputs[:: max(min(inputs.numel() // _MAX_VALUES, len(inputs) // 16), 1)]
    rows = rows.float().nan_to_num(0, 0, 0)
    rows = rows - rows.mean(0)
    likeness = {grid: _likeness(rows, grid) for grid in _candidates(tuple(inputs.shape[1:]))}
    fitting = [grid for grid, x in likeness.items() if x > _ALIKE]
    return max(fitting, key=lambda grid: (grid.is_image, likeness[grid]), default=None)


def _candidates(shape: tuple[int, ...]) -> list[Grid]:
    grids = []
    for axis, size in enumerate(shape):
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if size >= _LEAST_LENGTH:
            grids.append(Grid(before, 1, size, after))
        width = shape[axis + 1] if axis + 1 < len(shape) else 0
        is_squarish = min(size, width) >= _LEAST_SIDE and max(size, width) <= 2 * min(size, width)
        # Steps by features would pass too, so without channels it has to be square.
        if is_squarish and len(shape) <= 3 and (len(shape) == 3 or size == width):
            grids.append(Grid(before, size, width, after // width))
    for channels in (1, 3) if len(shape) == 1 else ():
        side = math.isqrt(shape[0] // channels)
        if side >= _LEAST_SIDE and channels * side**2 == shape[0]:
            grids += [Grid(channels, side, side, 1), Grid(1, side, side, channels)]
    return [grid for grid in grids if grid.height * grid.width <= _MAX_POSITIONS]


def _likeness(rows: Tensor, grid: Grid) -> float:
    values = rows.reshape(len(rows), *grid)
    across = _correlation(values, 3, 1)
    # A table's columns may all be alike, however far apart.
    far = _correlation(values, 3, grid.width // (2 if grid.is_image else 4))
    if not grid.is_image:
        return across if across - far > _LOCAL else 0.0
    # In a folded signal, the value below is further away than one half a row along.
    least = min(across, _correlation(values, 2, 1))
    return least if least - far > _LOCAL / 3 else 0.0


def _correlation(values: Tensor, axis: int, lag: int) -> float:
    length = values.shape[axis] - lag
    one, other = values.narrow(axis, 0, length), values.narrow(axis, lag, length)
    return float(((one * other).sum() / (one.norm() * other.norm())).nan_to_num(0))
