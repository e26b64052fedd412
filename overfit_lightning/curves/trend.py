"""Tells a curve's movement from its noise, at a cost that does not grow with its length."""

import math
from dataclasses import dataclass

import numpy as np

from overfit_lightning.curves.history import History

MAX_POINTS = 256
# Rises in units of the white noise that second differences show. Correlated noise wanders
# several times further than that estimate, hence so high a figure.
CLEAR_OF_NOISE = 8.0


@dataclass(frozen=True)
class Trend:
    """Where a run stands. Values are oriented so that lower is better.

    Attributes:
        first: The first validation value.
        floor: The lowest smoothed validation value.
        floor_index: The check at which it lies.
        level: The latest smoothed validation value.
        earlier_level: The same, a quarter of the run ago.
        noise: The standard deviation of a single check around the trend.
        train_fall: How far the training loss has fallen since the floor, as a share.
        recent_train_fall: The same over the last quarter of the run. Both are NaN if unknown.
    """

    first: float
    floor: float
    floor_index: int
    level: float
    earlier_level: float
    noise: float
    train_fall: float
    recent_train_fall: float

    @property
    def rise(self) -> float:
        return self.level - self.floor

    def share(self, difference: float) -> float:
        """A difference in validation values, relative to the floor's magnitude."""
        return difference / (abs(self.floor) or abs(self.level) or 1.0)

    def has_turned(self, share: float) -> bool:
        """Whether validation has risen by this share, and by more than noise explains."""
        return self.share(self.rise) > share and self.rise > CLEAR_OF_NOISE * self.noise


def measure_trend(history: History) -> Trend:
    """The trend of a history that has at least one finite check."""
    indices = [index for index in _thinned(len(history)) if history.is_finite_at(index)]
    indices = indices or [history.best_index or 0]
    val = history.sign * np.array([history.val[index] for index in indices])
    train = np.array([history.running[index] for index in indices])
    smooth = _smoothed(val)
    floor = int(smooth.argmin())
    earlier = max(len(val) - 1 - max(len(val) // 4, 3), 0)
    return Trend(
        first=float(val[0]),
        floor=float(smooth[floor]),
        floor_index=indices[floor],
        level=float(smooth[-1]),
        earlier_level=float(smooth[earlier]),
        noise=_noise(val[max(floor - 5, 0) :]),
        train_fall=_fall(train[floor:]),
        recent_train_fall=_fall(train[earlier:]),
    )


def _thinned(length: int) -> list[int]:
    if length <= MAX_POINTS:
        return list(range(length))
    # Denser at the start, where a long run may already have passed its best.
    return (
        np.unique(np.rint(np.linspace(0, 1, MAX_POINTS) ** 2 * (length - 1))).astype(int).tolist()
    )


def _smoothed(values: np.ndarray) -> np.ndarray:
    """The median of each value and its neighbours, so that no single spike counts."""
    if len(values) < 3:
        return values
    medians = np.sort([values[:-2], values[1:-1], values[2:]], axis=0)[1]
    return np.concatenate([medians[:1], medians, medians[-1:]])


def _noise(values: np.ndarray) -> float:
    if len(values) < 3:
        return math.inf
    # For normal noise the median |second difference| is 0.6745 * sqrt(6) deviations.
    return float(np.median(np.abs(np.diff(values, 2)))) / (0.6745 * math.sqrt(6))


def _fall(losses: np.ndarray) -> float:
    known = _smoothed(losses[np.isfinite(losses)])
    if len(known) < 2:
        return math.nan
    return float((known[0] - known[-1]) / (max(abs(known[0]), abs(known[-1])) or 1.0))
