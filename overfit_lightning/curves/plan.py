"""What a stopping rule may know of a run's future."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from overfit_lightning.curves.arguments import require_count

# From one check to the next. Gradual schedules fall by less, but for their very end.
_SHARP_DROP = 0.7


@dataclass(frozen=True)
class Plan:
    """The planned length and learning rates of a run. Checks are counted from 0.

    Attributes:
        budget: The validation checks planned in all, or ``None`` if that is unknown.
        rates: The learning rate that leads up to each of ``rate_checks``; empty if unknown.
        rate_checks: Increasing; by default every check.
        plateau_wait: The checks without improvement after which a scheduler such as
            ``ReduceLROnPlateau`` lowers the rate; 0 if there is none.
    """

    budget: int | None = None
    rates: Sequence[float] = ()
    rate_checks: Sequence[int] = ()
    plateau_wait: int = 0

    def __post_init__(self) -> None:
        if self.budget is not None:
            require_count("budget", self.budget)
        require_count("plateau_wait", self.plateau_wait, minimum=0)
        if len(self.rate_checks) not in (0, len(self.rates)):
            raise ValueError("`rate_checks` must name one check for each of `rates`.")

    def is_warming_up(self, check: int) -> bool:
        """Whether the learning rate has yet to reach its first peak."""
        return max(check, 0) < self._first_peak

    def next_drop(self, after: int) -> int | None:
        """The first check after this one that follows a sharp drop in the learning rate."""
        at = np.searchsorted(self._drops, after, side="right")
        return int(self._drops[at]) if at < len(self._drops) else None

    def after(self, start: int) -> "Plan":
        """The rest of the plan, with the check ``start`` counted as 0."""
        checks, rates = self._table
        later = checks >= start
        budget = self.budget and max(self.budget - start, 1)
        return Plan(
            budget, rates[later].tolist(), (checks[later] - start).tolist(), self.plateau_wait
        )

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        rates = np.asarray(self.rates, dtype=float)
        checks = np.asarray(self.rate_checks) if len(self.rate_checks) else np.arange(len(rates))
        return checks, rates

    @cached_property
    def _first_peak(self) -> int:
        checks, rates = self._table
        falls = np.flatnonzero(np.diff(rates) < 0)
        rising = rates[: falls[0] + 1] if len(falls) else rates
        return int(checks[rising.argmax()]) if len(rising) else 0

    @cached_property
    def _drops(self) -> np.ndarray:
        checks, rates = self._table
        if len(rates) < 2:
            return checks[:0]
        sharp = rates[1:] < _SHARP_DROP * rates[:-1]
        # A step has a level stretch before it, which the tail of a cosine has not.
        sharp[1:] &= rates[1:-1] > 0.95 * rates[:-2]
        return checks[1:][sharp]
