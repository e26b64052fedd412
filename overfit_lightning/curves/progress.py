"""Follows a history check by check, and gives windows on it at a cost that does not grow."""

import math
from typing import NamedTuple

import numpy as np

from overfit_lightning.curves.history import History

# The windows, and the points in each.
LATEST, RECENT, FAR, SINCE_BEST = range(4)
POINTS, HALF = 12, 6
_SPACING = np.linspace(1, 0, POINTS)


class Columns(NamedTuple):
    """What is noted of each check, with lower being better.

    Attributes:
        train: The running training loss, or 0 until there is one. Not a monitor's clean one,
            since adding a monitor must not move the stop.
        peak: The worst value since the best.
        bend: The second difference, as a share of the values; a measure of noise.
        direction: The sign of the latest change.
    """

    val: np.ndarray
    train: np.ndarray
    best: np.ndarray
    best_index: np.ndarray
    peak: np.ndarray
    bend: np.ndarray
    train_bend: np.ndarray
    direction: np.ndarray
    rate: np.ndarray


class Progress:
    def __init__(self) -> None:
        self.is_score = False
        self._table = np.empty((len(Columns._fields), 64))
        self._count = self._best_index = 0
        self._best, self._peak = math.inf, -math.inf
        self._vals: list[float] = []
        self._trains: list[float] = []

    def __len__(self) -> int:
        return self._count

    def add(self, history: History, index: int) -> None:
        """Take in a finite check."""
        check, self.is_score = history.check_at(index), history.mode == "max"
        val = -check.val if self.is_score else check.val
        if val < self._best:
            self._best, self._best_index, self._peak = val, self._count, val
        self._peak = max(self._peak, val)
        vals = self._vals = [*self._vals[-2:], val]
        if not math.isnan(check.running):
            self._trains = [*self._trains[-2:], check.running]
        if self._count == self._table.shape[1]:
            self._table = np.hstack([self._table, np.empty_like(self._table)])
        self._table[:, self._count] = (
            *(val, self._trains[-1] if self._trains else 0.0),
            *(self._best, self._best_index, self._peak, _bend(vals), _bend(self._trains)),
            (val > vals[-2]) - (val < vals[-2]) if self._count else 0,
            check.rate,
        )
        self._count += 1

    def at(self, checks: np.ndarray) -> Columns:
        return Columns(*self._table[:, checks])

    def windows(self, checks: np.ndarray) -> Columns:
        """Evenly spaced points up to each check, shaped checks by windows by points.

        The windows are the last 16th, fifth and half of the run, and the time since its best.
        """
        spans = np.maximum(checks[:, None] // (16, 5, 2, 1), (2, 7, 11, 0))
        spans[:, SINCE_BEST] = checks - self.at(checks).best_index
        spans = np.minimum(spans, checks[:, None])
        return self.at(checks[:, None, None] - np.rint(spans[..., None] * _SPACING).astype(int))


def _bend(values: list[float]) -> float:
    if len(values) < 3:
        return 0.0
    first, middle, last = (value / 4 for value in values)
    return 4 * abs(first - 2 * middle + last) / (abs(first) + 2 * abs(middle) + abs(last) or 1.0)
