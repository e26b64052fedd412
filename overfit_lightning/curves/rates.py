"""The shape of a run's learning rates: its warm-up, drops and restarts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

# From one check to the next. Gradual schedules fall by less, but for their very end.
SHARP_DROP = 0.7
# The checks in which a lowered learning rate can show its effect.
TIME_TO_ACT = 4
_LEVEL, _RESTART, _SLACK = 0.95, 1.5, 1.05


class RateTable:
    """The learning rates that lead up to some checks, by default to each in turn."""

    def __init__(self, rates: Sequence[float], checks: Sequence[int] = ()) -> None:
        values = np.asarray(rates, dtype=float)
        known = np.isfinite(values)
        self.rates = values[known]
        self.checks = np.asarray(checks)[known] if len(checks) else np.flatnonzero(known)

    def __len__(self) -> int:
        return len(self.rates)

    def row_of(self, checks: np.ndarray | int) -> np.ndarray:
        return np.maximum(np.searchsorted(self.checks, checks, side="right") - 1, 0)

    def allows(self, check: int, rate: float) -> bool:
        """Whether a run with this rate is following the table, give or take a check."""
        if not len(self) or not self.checks[0] <= check <= self.checks[-1] or np.isnan(rate):
            return True
        row = int(self.row_of(check))
        if self.checks[row] != check:
            return True
        near = self.rates[max(row - 1, 0) : row + 2]
        lowest = near.min() if row else 0.0  # a warm-up may be a check behind
        return bool(lowest / _SLACK <= rate <= near.max() * _SLACK)

    @cached_property
    def first_peak(self) -> int:
        falls = np.flatnonzero(np.diff(self.rates) < 0)
        rising = self.rates[: falls[0] + 1] if len(falls) else self.rates
        return int(self.checks[rising.argmax()]) if len(rising) else 0

    @cached_property
    def drops(self) -> np.ndarray:
        """The checks that follow a sharp drop."""
        rates = self.rates
        sharp = rates[1:] < SHARP_DROP * rates[:-1]
        # A step has a level stretch before it, which the tail of a cosine has not.
        sharp[1:] &= rates[1:-1] > _LEVEL * rates[:-2]
        return self.checks[1:][sharp]

    @cached_property
    def troughs(self) -> np.ndarray:
        """The checks that end a cycle: the rate has fallen, and is about to climb again."""
        moves = np.flatnonzero(np.diff(self.rates))
        is_rising = np.diff(self.rates)[moves] > 0
        turns = np.flatnonzero(is_rising[1:] & ~is_rising[:-1])
        rows = moves[turns + 1]
        peaks = np.maximum.reduceat(self.rates, rows) if len(rows) else rows
        return self.checks[rows[peaks > _RESTART * self.rates[rows]]]

    @cached_property
    def chances(self) -> tuple[np.ndarray, np.ndarray]:
        """For each drop and restart, its first check and the one by which its effect shows."""
        ends = np.append(self.troughs[1:], self.checks[-1:])[: len(self.troughs)]
        starts = np.append(self.drops, self.troughs + 1)
        order = starts.argsort()
        return starts[order], np.append(self.drops + TIME_TO_ACT, ends)[order]

    @cached_property
    def ahead(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the lowest and the mean rate from there on."""
        backwards, widths = self.rates[::-1], np.diff(self.checks, append=self.checks[-1] + 1)[::-1]
        means = np.cumsum(backwards * widths) / np.cumsum(widths)
        return np.minimum.accumulate(backwards)[::-1], means[::-1]
