"""Holds a stack's steps to plain ones: every member's first, and one in every epoch."""

import torch

from overfit_lightning.runners.fast.plain_step import StepResult
from overfit_lightning.runners.fast.python_state import NotStackable

# A GPU may multiply in a shorter format than it stores.
_ROUNDING = {"cpu": 2e-4, "cuda": 5e-3}
# Rounding can tip a ReLU over, which moves a gradient this far once in a while.
_KINK = 0.05
_DIFFERS = "a stacked step did not match a plain one"


class StepChecks:
    def __init__(self, device: torch.device) -> None:
        self._rounding = _ROUNDING[device.type]
        self._least_gradient = 0.0
        self._turn, self._is_in_doubt = 0, False

    def whose_turn(
        self, members: int, index: int, epoch: int, epochs: int, batches: int
    ) -> int | None:
        """The position of the member to check at this step, if any."""
        # An epoch's last step shows the most, and the others take turns with it.
        is_last = epoch % 2 == 0 or epoch == epochs - 1
        if not (self._is_in_doubt or index == (batches - 1 if is_last else epoch // 2 % batches)):
            return None
        self._turn += not self._is_in_doubt
        return 7 * self._turn % members if members % 7 else self._turn % members

    def compare_first(self, plain: StepResult, stacked: StepResult) -> None:
        # Late gradients can be tiny differences of large terms.
        self._least_gradient = max(self._least_gradient, 0.01 * plain.largest_gradient)
        self._is_in_doubt |= self._are_apart(plain, stacked)

    def compare(self, plain: StepResult, stacked: StepResult) -> None:
        """A small difference in the gradients counts if the next step has one too."""
        was_in_doubt, self._is_in_doubt = self._is_in_doubt, self._are_apart(plain, stacked)
        if was_in_doubt and self._is_in_doubt:
            raise NotStackable(_DIFFERS)

    def _are_apart(self, plain: StepResult, stacked: StepResult) -> bool:
        values, gradients = plain.distances(stacked, self._least_gradient)
        if values > self._rounding or gradients > _KINK:
            raise NotStackable(_DIFFERS)
        return gradients > self._rounding
