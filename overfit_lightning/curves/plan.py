"""What a stopping rule may know of a run before it has happened."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from overfit_lightning.curves.arguments import require_count, require_number
from overfit_lightning.curves.rates import RateTable


@dataclass(frozen=True)
class Plan:
    """The planned length and learning rates of a run. Checks are counted from 0.

    Attributes:
        budget: The validation checks planned in all, or ``None`` if that is unknown.
        rates: The learning rate that leads up to each of ``rate_checks``; empty if unknown.
        rate_checks: Increasing; by default every check.
        plateau_wait: The checks without improvement after which a scheduler such as
            ``ReduceLROnPlateau`` lowers the rate; 0 if there is none.
        steps_per_check: The optimiser steps from one check to the next; 0 if unknown.
        norm_memory: The checks over which BatchNorm's running statistics look back; 0 if the
            model has none.
    """

    budget: int | None = None
    rates: Sequence[float] = ()
    rate_checks: Sequence[int] = ()
    plateau_wait: int = 0
    steps_per_check: float = 0.0
    norm_memory: float = 0.0

    def __post_init__(self) -> None:
        if self.budget is not None:
            require_count("budget", self.budget)
        require_count("plateau_wait", self.plateau_wait, minimum=0)
        require_number("steps_per_check", self.steps_per_check)
        require_number("norm_memory", self.norm_memory)
        if len(self.rate_checks) not in (0, len(self.rates)):
            raise ValueError("`rate_checks` must name one check for each of `rates`.")

    @cached_property
    def table(self) -> RateTable:
        return RateTable(self.rates, self.rate_checks)

    def is_warming_up(self, check: int) -> bool:
        """Whether the learning rate has yet to reach its first peak."""
        return max(check, 0) < self.table.first_peak

    def next_drop(self, after: int) -> int | None:
        """The first check after this one that follows a sharp drop in the learning rate."""
        drops = self.table.drops
        at = np.searchsorted(drops, after, side="right")
        return int(drops[at]) if at < len(drops) else None

    def after(self, start: int) -> "Plan":
        """The rest of the plan, with the check ``start`` counted as 0."""
        checks, rates = self.table.checks, self.table.rates
        later = checks >= start
        return replace(
            self,
            budget=self.budget and max(self.budget - start, 1),
            rates=rates[later].tolist(),
            rate_checks=(checks[later] - start).tolist(),
        )

    def continuing(self, earlier: "Plan") -> "Plan":
        """With the earlier plan's rates for the checks before this one's first."""
        if not len(self.rates):
            return self
        own, past = self.table, earlier.table
        count = np.searchsorted(past.checks, own.checks[0])
        return replace(
            self,
            rates=[*past.rates[:count].tolist(), *self.rates],
            rate_checks=[*past.checks[:count].tolist(), *own.checks.tolist()],
        )
