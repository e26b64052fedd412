"""Tells a curve's movement from its noise, at a cost that does not grow with its length."""

import math
from dataclasses import dataclass

import numpy as np

from overfit_lightning.curves.history import History, as_loss
from overfit_lightning.curves.rates import RateTable
from overfit_lightning.curves.rise import MIN_RISE, Rise, median, weigh_rise, white_noise

MAX_POINTS = 256
MIN_CHECKS = 5
# Smaller gains are not worth a user's attention: between two stretches, and by the last checks
# over all before them.
_GAIN, _GAIN_AT_THE_END = 0.01, 0.003
_SHORTEST_STRETCH = 8
# A score moves by about a third of the share that its loss does.
_SCORE_TO_LOSS = 3


@dataclass(frozen=True)
class Movement:
    """How a curve has fallen between two stretches, as a share, and whether noise explains it."""

    fall: float
    is_clear: bool

    def fell(self, share: float) -> bool:
        return self.is_clear and self.fall > share

    def rose(self, share: float) -> bool:
        return self.is_clear and self.fall < -share


@dataclass(frozen=True)
class Trend:
    """Where a run stands, with lower taken as better.

    Attributes:
        rise: Over the whole run or, if only that one is real, since the last drop.
        late_index: The check from which the movements of late are measured.
        val_lately: The last quarter of the run against the quarter before; after a late drop,
            the last third of the time since against the third before.
        recent_gain: What validation has gained of late, or 0 if that is too little or unclear.
        val_overall: The end against the start.
        train_lately: As for validation. The training movements are ``None`` without a loss.
        train_overall: Likewise.
        train_since_floor: The end against the checks around the floor.
    """

    rise: Rise
    late_index: int
    val_lately: Movement
    recent_gain: float
    val_overall: Movement
    train_lately: Movement | None
    train_overall: Movement | None
    train_since_floor: Movement | None


def is_judged_by_errors(history: History) -> bool:
    """From 95% to 90% is a small change in an accuracy, and a doubling of its errors."""
    best = history.best_value or 0.0
    return history.mode == "max" and (0.5 <= best <= 1 or 50 <= best <= 100)


def is_near_perfect(history: History, margin: float) -> bool:
    best = history.best_value or 0.0
    if history.mode == "min":
        return best == 0
    return any((1 - margin) * top <= best <= top for top in (1, 100))


def as_losses(history: History, values: list[float]) -> np.ndarray:
    """Values of the metric, lower being better."""
    if is_judged_by_errors(history):
        best = history.best_value or 0.0
        # With a margin, so that a few rows of a nearly perfect score do not count for much.
        return as_loss(np.array(values), "max", best) + 0.02 * best
    return history.sign * np.array(values)


def gap_width(history: History) -> float:
    """The gap at the end as a share of the validation loss, or NaN without a training value."""
    checks = [x for x in range(len(history))[-3:] if math.isfinite(history.gap_at(x))]
    if not checks:
        return math.nan
    relative = median(np.array([history.relative_gap_at(x) for x in checks]))
    if not is_judged_by_errors(history):
        return relative * (_SCORE_TO_LOSS if history.mode == "max" else 1)
    trains, vals = (
        as_losses(history, [y[x] for x in checks]) for y in (history.train, history.val)
    )
    # A few rows decide the errors of a nearly perfect score.
    return max(0.8 * (1 - median(trains / vals)), _SCORE_TO_LOSS * relative)


def has_jumped(history: History, values: list[float]) -> bool:
    """Whether one side of a history ends far worse than it has lately been."""
    recent = as_losses(history, values[-12:])
    if len(recent) < MIN_CHECKS or not np.isfinite(recent).all():
        return False
    level = median(recent[-7:])
    return bool(recent[-1] - level > max(0.5 * abs(level), 6 * white_noise(recent[:-3])))


def measure_trend(history: History, *, by_metric: bool = False) -> Trend | None:
    """The trend of a history, or ``None`` if it has too few finite checks to have one.

    Training is read from the running loss, which is there with or without a monitor, or with
    ``by_metric`` from the metric's own training values where it has any.
    """
    indices = _without_open_cycle(history, _finite_checks(history, 0, len(history)))
    if len(indices) < MIN_CHECKS:
        return None
    val = as_losses(history, [history.val[index] for index in indices])
    losses = as_losses(history, [history.train[index] for index in indices])
    if not (by_metric and np.isfinite(losses).any()):
        losses = np.array([history.running[index] for index in indices])
    known = np.isfinite(losses)
    train = losses[known] if known.sum() >= 3 else None
    rise, count = weigh_rise(indices, val), len(indices)
    width = max(count // 4, 1 if count < 8 else 2)
    drop = _last_drop([history.rates[index] for index in indices], losses if known.all() else val)
    if drop is not None:
        width = min(width, (count - drop) // 3)
        later = _finite_checks(history, indices[drop], indices[-1] + 1)
        if not rise.is_real and len(later) >= MIN_CHECKS:
            since = weigh_rise(later, as_losses(history, [history.val[x] for x in later]))
            rise = since if since.is_real else rise
    lately = _lately(val, width)
    # A gain that was over early in the last stretch is no sign of more to come.
    is_near_floor = rise.size <= max(MIN_RISE, 2 * rise.noise)
    is_near_floor &= rise.floor_index >= indices[-max(width // 2, 2) - 1]
    gain = lately.fall if lately.fell(_GAIN) and is_near_floor else _gain_at_the_end(val, width)
    since_floor = losses[known & (np.array(indices) >= rise.floor_index)]
    return Trend(
        rise=rise,
        late_index=indices[-width - 1],
        val_lately=lately,
        recent_gain=0.0 if rise.is_real else gain,
        val_overall=_overall(val),
        train_lately=None if train is None else _lately(train, max(width * len(train) // count, 1)),
        train_overall=None if train is None else _overall(train),
        train_since_floor=_overall(since_floor) if len(since_floor) >= 2 else None,
    )


def _finite_checks(history: History, start: int, end: int) -> list[int]:
    return list(filter(history.is_finite_at, (start + x for x in thinned(end - start))))


def _without_open_cycle(history: History, indices: list[int]) -> list[int]:
    """After a restart both curves are worse for a while, which says nothing of the run."""
    table = RateTable([history.rates[index] for index in indices])
    if not len(table.troughs) or (trough := table.troughs[-1]) < MIN_CHECKS:
        return indices
    is_hot = table.rates[-1] > table.rates[table.row_of(trough)] + 0.1 * table.rates.max()
    return indices[: trough + 1] if is_hot else indices


def _last_drop(rates: list[float], losses: np.ndarray) -> int | None:
    """One that the run has outlived for a while. Without rates, a step down is taken for one."""
    table = RateTable(rates)
    drops = table.drops if len(table) else _steps_down(losses)
    return max((int(x) for x in drops if len(rates) - x >= _SHORTEST_STRETCH), default=None)


def _steps_down(values: np.ndarray) -> np.ndarray:
    """The points at which a curve that had slowed falls at once, and stays down."""
    if len(values) < 2 * _SHORTEST_STRETCH:
        return np.empty(0)
    windows = np.lib.stride_tricks.sliding_window_view(values, 2 * _SHORTEST_STRETCH)
    before, after = windows[:, :_SHORTEST_STRETCH], windows[:, _SHORTEST_STRETCH:]
    fall = before.min(1) - after[:, 1:].max(1)
    is_step = (fall > 1.5 * np.ptp(before, axis=1)) & (fall > _GAIN * np.abs(before[:, -1]))
    return _SHORTEST_STRETCH + np.flatnonzero(is_step)


def _gain_at_the_end(val: np.ndarray, width: int) -> float:
    """How far the last checks are below all before the late ones, if that is worth saying."""
    ends = min(width, 3)
    before, now = float(val[:-width].min()), median(val[-ends:])
    gain = (before - now) / (max(abs(before), abs(now)) or 1.0)
    is_best = val[-ends:].min() == val.min()
    return gain if is_best and gain > _GAIN_AT_THE_END else 0.0


def thinned(length: int) -> list[int]:
    if length <= MAX_POINTS:
        return list(range(length))
    # Denser at the start, where a long run may already have passed its best.
    spaced = np.linspace(0, 1, MAX_POINTS) ** 2 * (length - 1)
    return np.unique(np.rint(spaced)).astype(int).tolist()


def _lately(values: np.ndarray, width: int) -> Movement:
    return _movement(values[-2 * width : -width], values[-width:], values[-max(2 * width, 5) :])


def _overall(values: np.ndarray) -> Movement:
    width = max(len(values) // 10, 1)
    return _movement(values[: min(width, 2)], values[-width:], values[len(values) // 2 :])


def _movement(before: np.ndarray, after: np.ndarray, around: np.ndarray) -> Movement:
    start, end = median(before), median(after)
    error = 1.25 * white_noise(around) * math.sqrt(1 / len(before) + 1 / len(after))
    return Movement(
        (start - end) / (max(abs(start), abs(end)) or 1.0), abs(start - end) > 3 * error
    )
