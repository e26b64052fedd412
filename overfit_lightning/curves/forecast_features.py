"""The scale-free description of a run from which its further improvement is forecast."""

import math

import numpy as np

from overfit_lightning.curves.history import History
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.trend import median, white_noise

# Relative changes below this are all the same to the forecast.
_TINY = 3e-4
_MAX_WINDOW = 48
# No curve that the forecast was fitted on is much longer.
_LONGEST = 3000


class Progress:
    """Follows a history check by check. Describing it costs the same at any length.

    Values are oriented so that lower is better, and checks that are not finite are left out.
    """

    def __init__(self) -> None:
        self.val: list[float] = []
        self.train: list[float] = []
        self.bests: list[float] = []
        self.best_index = 0
        self._is_score = False

    def add(self, history: History) -> None:
        """Take in the history's last check."""
        value, loss = history.sign * history.val[-1], history.running[-1]
        if self.bests and value < self.bests[-1]:
            self.best_index = len(self.val)
        self.val.append(value)
        self.bests.append(self.val[self.best_index])
        if not math.isnan(loss):
            self.train += [loss] * (len(self.val) - len(self.train))
        elif self.train:
            self.train.append(self.train[-1])
        self._is_score = history.mode == "max"

    @property
    def since_best(self) -> int:
        return len(self.val) - 1 - self.best_index

    def gain_since(self, index: int) -> float:
        """How far the best has improved since that check, as a share."""
        return (self.bests[max(index, 0)] - self.bests[-1]) / self._scale()

    def rise(self) -> float:
        """How far even the best of the last three checks is from the best, as a share."""
        return (min(self.val[-3:]) - self.bests[-1]) / self._scale()

    def has_started(self) -> bool:
        """Whether either curve has left the level at which the run began."""
        return _has_moved(self.val, 0.03) or (bool(self.train) and _has_moved(self.train, 0.05))

    def features(self) -> dict[str, float]:
        """Windows are the last 16th (latest), fifth (recent) and half (far) of the run."""
        count, best, scale = len(self.val), self.bests[-1], self._scale()
        lengths = max(count // 16, 3), max(count // 5, 8), max(count // 2, 12)
        latest, recent, far = (np.log1p((_last(self.val, n) - best) / scale) for n in lengths)
        bends = np.abs(recent[2:] - 2 * recent[1:-1] + recent[:-2])
        noise = median(bends) / 1.65 if len(bends) else 0.0
        rise, slope = float(latest.sum()) / len(latest), _change(recent)
        train = self.train or [0.0] * count
        return {
            "constant": 1.0,
            "checks": math.log(min(count, _LONGEST)),
            "few_checks": 1 / count,
            "since_best": math.log1p(min(self.since_best, _LONGEST)),
            "noise": _size(noise),
            "rise": _size(rise),
            "rise_in_noise": math.asinh(rise / (noise + _TINY)),
            "nearest_in_noise": math.asinh(float(latest.min()) / (noise + _TINY)),
            "gain_recent": _size(self.gain_since(count - 1 - lengths[1])),
            "gain_far": _size(self.gain_since(count // 2)),
            "gain_total": _size(self.gain_since(0)),
            "slope_latest": _signed(_change(latest)),
            "slope_recent": _signed(slope),
            "slope_far": _signed(_change(far)),
            "slope_in_noise": math.asinh(slope / (noise + _TINY)),
            "is_score": float(self._is_score),
            "train_known": float(bool(self.train)),
            "train_fall_far": math.asinh(_fall(train[count // 2], train[-1]) / 0.02),
            "train_fall_since_best": math.asinh(_fall(train[self.best_index], train[-1]) / 0.02),
            "gap": _fall(self.val[-1], train[-1]) if self.train and not self._is_score else 0.0,
        }

    def _scale(self) -> float:
        best = self.bests[-1]
        # A loss that passes through zero has no size of its own there.
        least = 0.1 * (self.val[0] - best) if best <= 0 else 0.0
        return max(abs(best), least) or abs(self.val[-1]) or 1.0


def horizon(count: int, plan: Plan) -> int:
    """The check up to which the forecast looks: the budget, unless that is very far off."""
    farthest = 20 * count + 1500
    return min(plan.budget or farthest, farthest)


def plan_features(count: int, plan: Plan) -> dict[str, float]:
    end = horizon(count, plan)
    if end != plan.budget:
        return {"budget_left": 0.0, "budget_used": 0.0}
    return {
        "budget_left": math.log((max(end - count, 0) + 0.5) / count),
        "budget_used": count / end,
    }


def _has_moved(values: list[float], share: float) -> bool:
    if len(values) < 5:
        return False
    # The first check is left out: a network learns its biases at once, and may then stall.
    start, now = median(np.array(values[1:4])), median(_last(values, max(len(values) // 8, 3)))
    noise = white_noise(_last(values, max(len(values) // 2, 12)))
    leapt = abs(_fall(values[0], now)) > 0.25 and abs(values[0] - now) > 8 * noise
    return leapt or (abs(_fall(start, now)) > share and abs(start - now) > 5 * noise)


def _last(values: list[float], count: int) -> np.ndarray:
    stride = -(-count // _MAX_WINDOW)
    return np.array(values[: -count - 1 : -stride][::-1])


def _change(window: np.ndarray) -> float:
    """The mean of the later half, less that of the earlier."""
    half = len(window) // 2
    return float((window[-half:] - window[:half]).sum()) / half if half else 0.0


def _fall(before: float, now: float) -> float:
    return (before - now) / (max(abs(before), abs(now)) or 1.0)


def _size(share: float) -> float:
    return math.log1p(min(share, 2.0) / _TINY)


def _signed(change: float) -> float:
    return math.copysign(_size(abs(change)), change)
