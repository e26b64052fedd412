"""The policy's edits of training inputs. A batch of an unexpected form passes unchanged."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from overfit_lightning.engine.regularizers.batch_edit import BatchEdit, Key, items_of, with_items
from overfit_lightning.engine.regularizers.dropout_layers import is_plain
from overfit_lightning.engine.regularizers.grid import Grid

# A feature is taken for a code or a mask if it has so few values, or up to so many that recur.
_FEW_VALUES, _MOST_CODES, _RECURRENCE = 10, 100, 3
_ROWS_TO_JUDGE, _VALUES_TO_JUDGE = 256, 2**21


class InputEdit(BatchEdit):
    def __init__(self) -> None:
        super().__init__("", None)
        self.key: Key = 0
        self.has_found_inputs = False

    def edited(self, batch: Any, p: float) -> Any:
        inputs = items_of(batch).get(self.key)
        if not (isinstance(inputs, Tensor) and is_plain(inputs) and self._suits(inputs)):
            return batch
        self.has_found_inputs = True
        return with_items(batch, {self.key: self._changed(inputs, p)})

    @abstractmethod
    def _suits(self, inputs: Tensor) -> bool: ...

    @abstractmethod
    def _changed(self, inputs: Tensor, strength: float) -> Tensor: ...


class Moves(InputEdit):
    """Its strength is the share of the rows that it moves."""

    def __init__(self, name: str, *, mirrors: bool) -> None:
        super().__init__()
        self.name, self._mirrors = name, mirrors
        self.grid: Grid | None = None
        self._maps: Tensor | None = None

    def detach(self) -> None:
        self._maps = None

    def _suits(self, inputs: Tensor) -> bool:
        return self.grid is not None and self.grid.holds(inputs)

    def _changed(self, inputs: Tensor, strength: float) -> Tensor:
        grid = self.grid
        assert grid is not None
        if self._maps is None or self._maps.device != inputs.device:
            self._maps = (grid.mirror() if self._mirrors else grid.maps()).to(inputs.device)
        rows, edited = len(inputs), inputs.clone()
        maps = self._maps.expand(rows, -1) if self._mirrors else self._maps
        # A run of rows gets a run of maps. Picking each at random would cost more than the move.
        draws = torch.rand(3, dtype=torch.float64, device="cpu").tolist()
        row, first = int(draws[0] * rows), int(draws[1] * len(maps))
        left = int(strength * rows + draws[2])
        while count := min(left, rows - row, len(maps) - first):
            run = slice(row, row + count)
            edited[run] = grid.moved(inputs[run], maps[first : first + count])
            row, first, left = run.stop % rows, (first + count) % len(maps), left - count
        return edited


class ScaledNoise(InputEdit):
    """Its strength is a share of each input's own deviation. Zeros, often padding, stay.

    Attributes:
        spared: For each axis of a row, the positions that hold codes, masks or lengths. Until it
            is known, the edit only collects rows to judge that by.
    """

    name = "noise"

    def __init__(self) -> None:
        super().__init__()
        self.spared: list[list[int]] | None = None
        self._seen: list[Tensor] = []
        self._mask: Tensor | None = None

    def judge(self, inputs: Tensor) -> bool:
        """Find what to spare, and tell whether anything is left."""
        inputs = inputs[: max(_VALUES_TO_JUDGE // inputs[0].numel(), _FEW_VALUES + 1)].cpu()
        self.spared, self._mask = [_codes_along(inputs, x) for x in range(1, inputs.ndim)], None
        return bool(self._mask_for(inputs).any())

    def detach(self) -> None:
        self._mask, self._seen = None, []

    def _suits(self, inputs: Tensor) -> bool:
        has_rank = self.spared is None or len(self.spared) == inputs.ndim - 1
        return inputs.is_floating_point() and inputs.ndim > 1 and has_rank

    def _collect(self, inputs: Tensor) -> None:
        self._seen = [x for x in self._seen if x.shape[1:] == inputs.shape[1:]]
        self._seen.append(inputs.to("cpu", copy=True))
        if sum(map(len, self._seen)) >= _ROWS_TO_JUDGE:
            self.judge(torch.cat(self._seen))
            self._seen = []

    def _changed(self, inputs: Tensor, strength: float) -> Tensor:
        values = inputs.detach()
        if self.spared is None:
            self._collect(values)
            return inputs
        deviation = (values - values.mean(0)).square_().mean(0).sqrt_().nan_to_num_(0, 0, 0)
        noise = torch.randn_like(values).mul_(deviation.mul_(self._mask_for(inputs)))
        return inputs.addcmul(noise, values.bool(), value=strength)

    def _mask_for(self, inputs: Tensor) -> Tensor:
        mask = self._mask
        if mask is None or mask.shape != inputs.shape[1:] or mask.device != inputs.device:
            mask = self._mask = torch.ones_like(inputs[0], requires_grad=False)
            for axis, positions in enumerate(self.spared or ()):
                mask.movedim(axis, 0)[[x for x in positions if x < mask.shape[axis]]] = 0
        return mask


def _codes_along(inputs: Tensor, axis: int) -> list[int]:
    values = inputs.movedim(axis, 0).flatten(1).float().nan_to_num(0).sort().values
    are_whole = (values == values.round()).all(1)
    most = min(max(values.shape[1] // _RECURRENCE, _FEW_VALUES), _MOST_CODES)
    are_few = (values.diff() != 0).sum(1) < most
    return (are_whole | are_few).nonzero().flatten().tolist()
