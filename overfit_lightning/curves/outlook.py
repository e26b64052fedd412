"""A run as it looked at some of its checks: scale-free features, and reasons not to stop yet.

Everything here has a row for each check asked about, so that a live run, a replay and the fit of
the forecast share one definition.
"""

import numpy as np

from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.progress import POINTS, WINDOWS, Progress
from overfit_lightning.curves.rates import SHARP_DROP, TIME_TO_ACT

MIN_CHECKS = 5
# Relative changes below this are all the same to the forecast.
_TINY = 3e-4
# The runs that the forecast was fitted on go no further than these.
_LONGEST, _MANY_STEPS, _HIGHEST = 2000, 1000, 4.0
# BatchNorm's statistics have caught up after so many times their memory.
_NORM_MEMORIES, _SHORT_MEMORY = 6, 5
_FIRST_STEPS = 200
_COOL, _DRIFT, _SMALL_GAP = 0.2, 0.01, 0.2
_WILD_SWING, _WILD_NOISE = 1.0, 0.1
_HALF, _THIRD = POINTS // 2, POINTS // 3
_LATEST, _RECENT, _FAR, _SINCE_BEST = range(len(WINDOWS))


class Outlook:
    """Heights are logs of a value's ratio to the best so far.

    Attributes:
        end: The check up to which the forecast looks: the budget, unless that is very far off.
    """

    def __init__(self, progress: Progress, plan: Plan, checks: np.ndarray) -> None:
        self._plan, self._checks, self._is_score = plan, checks, progress.is_score
        self._now, self._windows = now, windows = progress.at(checks), progress.windows(checks)
        self._best_index = now.best_index.astype(int)
        self._at_best = progress.at(self._best_index)
        self._start = progress.at(np.minimum(np.arange(4), checks[:, None]))
        self.count, self.since_best = checks + 1, checks - self._best_index
        farthest = 20 * self.count + 1500
        self.end = np.minimum(plan.budget or farthest, farthest)
        self._knows_end = self.end == (plan.budget or 0)

        # A loss that passes through zero has no size of its own there.
        least = np.where(now.best <= 0, 0.1 * (self._start.val[:, 0] - now.best), 0)
        self._scale = _or_one(np.maximum(np.abs(now.best), least))
        heights = self._height(windows.val.T).T
        ordered = np.sort([heights, windows.bend, windows.train_bend])
        self._lowest, self._highest = ordered[0, ..., 0], ordered[0, ..., -1]
        # The median bend of white noise is 1.65 times its deviation.
        self._typical, self._noise, self._train_noise = (
            ordered[..., _HALF] / np.array([1, 1.65, 1.65])[:, None, None]
        )
        self._slope = (heights[..., _HALF:] - heights[..., :_HALF]).sum(-1) / _HALF
        self._gain = self._height(windows.best[..., 0].T).T

    def features(self) -> dict[str, np.ndarray]:
        """Each is a column, or a column for each window."""
        now, windows, first = self._now, self._windows, self._start
        noise, knows_train = self._noise[:, _RECENT, None] + _TINY, now.train != 0
        early, late = windows.train[..., :_THIRD].sum(-1), windows.train[..., -_THIRD:].sum(-1)
        has_gap = knows_train & (not self._is_score)
        return {
            "lowest": _size(self._lowest[:, :_SINCE_BEST]),
            "typical": _size(self._typical),
            "highest": _size(self._highest),
            "slope": _size(self._slope),
            "noise": _size(self._noise),
            "gain": _size(self._gain[:, :_SINCE_BEST]),
            "direction": windows.direction.sum(-1) / POINTS,
            "lowest_in_noise": np.arcsinh(self._lowest[:, :_SINCE_BEST] / noise),
            "slope_in_noise": np.arcsinh(self._slope / noise),
            "train_fall": np.arcsinh(_fall(early, late) / 0.02),
            "train_noise": _size(self._train_noise[:, _RECENT]),
            "height": _size(self._height(now.val)),
            "peak": self._height(now.peak),
            "below_peak": self._height(now.peak) - self._typical[:, _LATEST],
            "gain_total": _size(self._height(first.val[:, 0])),
            "against_start": np.tanh(self._height(first.val[:, 0]) - self._typical[:, _LATEST]),
            "train_fall_to_best": _fall(first.train[:, 0], self._at_best.train),
            "train_fall_total": _fall(first.train[:, 0], now.train),
            "gap": has_gap * _fall(now.val, now.train),
            "gap_at_best": has_gap * _fall(now.best, self._at_best.train),
            "checks": np.log(np.minimum(self.count, _LONGEST)),
            "checks_since_best": np.log1p(np.minimum(self.since_best, _LONGEST)),
            "share_since_best": self.since_best / self.count,
            "knows_train": knows_train,
            "is_score": np.full(len(noise), self._is_score),
        } | self._plan_features()

    def matrix(self) -> np.ndarray:
        return np.column_stack(list(self.features().values()))

    def must_wait(self) -> np.ndarray:
        """Whether it is too soon to stop, whatever the forecast."""
        plan, count, since_best = self._plan, self.count, self.since_best
        longest_plateau = np.where(self._knows_end, 300, 100)
        # A best from before the statistics meant anything says little of the weights.
        memories = _NORM_MEMORIES * np.where(self._best_index < 2 * plan.norm_memory, 2, 1)
        steps = plan.steps_per_check * count
        return np.logical_or.reduce(
            [
                count < MIN_CHECKS,
                # A stop at the last check saves nothing, and would bind a run resumed for longer.
                count == (plan.budget or 0),
                np.maximum(self._checks - TIME_TO_ACT, 0) < plan.table.first_peak,
                # A warm-up or restart that no scheduler has announced.
                (self._now.rate > self._windows.rate[:, _LATEST, 0]) & (not len(plan.table)),
                (since_best == 0) & (self._gain[:, _LATEST] > 0.01),
                since_best < (plan.plateau_wait and plan.plateau_wait + TIME_TO_ACT),
                (count < longest_plateau) & ~self._has_started(),
                count < memories * plan.norm_memory,
                (steps > 0) & (steps < _FIRST_STEPS) & (count < self.end // 4),
                self._awaits_a_rate(),
                self._is_erratic() & ~self.is_hopeless(),
            ]
        )

    def is_hopeless(self) -> np.ndarray:
        """Whether to stop whatever the forecast, which is unreliable far from the fitted runs."""
        plan, windows, since_best = self._plan, self._windows, self.since_best
        has_doubled = (since_best >= 20) & (self._lowest[:, _LATEST] > np.log(2))
        train, train_at_best = windows.train[:, _LATEST], self._at_best.train
        is_running_away = (windows.direction[:, _SINCE_BEST].mean(-1) > 0.5) & (
            _fall(train.min(-1), train_at_best) > 0.5
        )
        # Only a live run can rule out that this is the hump of lagging statistics.
        has_overfitted = (
            (plan.steps_per_check > 0 and plan.norm_memory < _SHORT_MEMORY)
            & (since_best >= self._best_index)
            & (self._slope[:, _FAR] > 0)
            & (self._noise[:, _FAR] < _WILD_NOISE / 2)
            & (_fall(train_at_best, train.max(-1)) > 0.5)
        )
        is_long_past = ~self._knows_end & (since_best > 4 * self._best_index + 500)
        return (has_doubled & (is_running_away | has_overfitted)) | is_long_past

    def _plan_features(self) -> dict[str, np.ndarray]:
        plan, count, table = self._plan, self.count, self._plan.table
        ratios = np.ones((4, len(count)))
        if len(table):
            row = table.row_of(self._checks)
            others = table.rates[
                table.row_of(np.array([np.full_like(row, table.first_peak), self._best_index]))
            ]
            floor = 1e-3 * others[0] + 1e-30
            ratios = (np.vstack([others, *(x[row] for x in table.ahead)]) + floor) / (
                table.rates[row] + floor
            )
        steps = plan.steps_per_check * count
        return {
            "knows_end": self._knows_end,
            "budget_left": self._knows_end * np.log((np.abs(self.end - count) + 0.5) / count),
            "budget_used": self._knows_end * count / self.end,
            "rates": np.arcsinh(np.log(ratios.T)),
            "reacts": np.full(len(count), plan.plateau_wait > 0),
            "knows_steps": steps > 0,
            "few_steps": (steps > 0) * np.log(_MANY_STEPS / np.clip(steps, 1, _MANY_STEPS)),
            "norm_lag": np.log1p(_NORM_MEMORIES * plan.norm_memory / count),
        }

    def _awaits_a_rate(self) -> np.ndarray:
        """Whether a drop or restart has yet to show its effect."""
        table, checks = self._plan.table, self._checks
        starts, dues = (np.append(x, -1) for x in table.chances)
        first = np.searchsorted(starts[:-1], self._best_index, side="right")
        is_ahead = (checks < dues[first]) & (starts[first] < self.end)
        recent = np.searchsorted(table.drops, [checks - TIME_TO_ACT, checks], side="right")
        val, train = self._windows.val[:, _FAR].sum(-1), self._windows.train[:, _FAR].sum(-1)
        has_no_gap = (_fall(val, train) < _SMALL_GAP) & (not self._is_score)
        # Another rate rescues a level run, and seldom one that is overfitting.
        is_overfitting = (
            (self._lowest[:, _LATEST] > np.maximum(0.1, 4 * self._noise[:, _RECENT]))
            & (self._slope[:, _FAR] > np.where(has_no_gap, 4, 1) * self._noise[:, _FAR])
            & (_fall(self._at_best.train, self._windows.train[:, _LATEST].max(-1)) > 0.1)
        )
        is_ahead |= self._gains_by_cooling(has_no_gap)
        return (recent[1] > recent[0]) | (is_ahead & ~is_overfitting)

    def _gains_by_cooling(self, has_no_gap: np.ndarray) -> np.ndarray:
        """Whether a decay is still to come, and validation drifts down or has no gap."""
        if not len(table := self._plan.table):
            return np.zeros(len(self.count), bool)
        row = table.row_of(self._checks)
        rate, lowest = table.rates[row], table.ahead[0][row]
        is_hot = (rate > _COOL * table.rates.max()) & (lowest < _COOL * rate)
        # A run that is still noisy gains until the very end of the decay.
        is_noisy = (self._noise[:, _RECENT] > 2 * _DRIFT) & (lowest < SHARP_DROP * rate)
        may_gain = (self._slope[:, _FAR] < -_DRIFT) | has_no_gap
        return self._knows_end & may_gain & (is_hot | is_noisy)

    def _is_erratic(self) -> np.ndarray:
        """Whether validation swings so far, and down again, that any check may be a new best."""
        swing = self._highest[:, _FAR] - self._lowest[:, _RECENT]
        return (swing > _WILD_SWING) & (self._noise[:, _FAR] > _WILD_NOISE)

    def _has_started(self) -> np.ndarray:
        """Whether either curve has left the level at which the run began."""
        windows, first = self._windows, self._start
        starts = np.array([first.val, first.train])
        # The first check is left out: a network learns its biases at once, and may then stall.
        level = np.sort(starts[..., 1:])[..., 1]
        now = np.sort([windows.val[:, _LATEST], windows.train[:, _LATEST]])[..., _HALF]
        noise = np.array([self._noise[:, _FAR], self._train_noise[:, _FAR]])
        has_leapt = np.abs(_fall(starts[..., 0], now)) > np.maximum(0.25, 8 * noise)
        has_moved = np.abs(_fall(level, now)) > np.maximum([[0.03], [0.05]], 5 * noise)
        return (has_leapt | has_moved).any(0)

    def _height(self, values: np.ndarray) -> np.ndarray:
        """The last axis of ``values`` is the checks."""
        return np.minimum(np.log1p((values - self._now.best) / self._scale), _HIGHEST)


def _fall(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    return (before - now) / _or_one(np.maximum(np.abs(before), np.abs(now)))


def _or_one(sizes: np.ndarray) -> np.ndarray:
    return sizes + (sizes == 0)


def _size(change: np.ndarray) -> np.ndarray:
    return np.arcsinh(change / _TINY)
