"""Tells a curve's movement from its noise, at a cost that does not grow with its length."""

import math
from dataclasses import dataclass

import numpy as np

from overfit_lightning.curves.history import History, as_loss
from overfit_lightning.curves.turn_weights import TURN_WEIGHTS

MAX_POINTS = 256
MIN_CHECKS = 5
# A smaller rise is not worth a user's attention, however smooth the curve.
MIN_RISE = 0.03
_NOISE_WINDOW, _LEAST_NOISE = 30, 1e-3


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
        floor_index: The check at which smoothed validation was lowest.
        rise: How far it has risen since, as a share of its size there.
        noise: The deviation of one check from its neighbours, as the same share.
        turn_evidence: Scale-free measures of whether that rise is real.
        val_lately: The last quarter of the run against the quarter before.
        val_overall: The end against the start.
        train_lately: As for validation. The training movements are ``None`` without a loss.
        train_overall: Likewise.
        train_since_floor: The end against the checks around the floor.
    """

    floor_index: int
    rise: float
    noise: float
    turn_evidence: dict[str, float]
    val_lately: Movement
    val_overall: Movement
    train_lately: Movement | None
    train_overall: Movement | None
    train_since_floor: Movement | None

    @property
    def has_turned(self) -> bool:
        """Whether validation has risen by more than even correlated noise would carry it."""
        evidence = self.turn_evidence
        odds = sum(weight * evidence[name] for name, weight in TURN_WEIGHTS.items())
        # The weights know little of runs that are smooth, or that rise from their first check.
        needed = 6 if self.rise > 0.3 else 14 if self.rise > 0.15 else 22
        is_plain = (
            evidence["checks_since"] > 2 and math.expm1(evidence["rise_in_slow_noise"]) > needed
        )
        return self.rise > MIN_RISE and (odds > 0 or is_plain)


def is_judged_by_errors(history: History) -> bool:
    """From 95% to 90% is a small change in an accuracy, and a doubling of its errors."""
    best = history.best_value or 0.0
    return history.mode == "max" and (0.5 <= best <= 1 or 50 <= best <= 100)


def as_losses(history: History, values: list[float]) -> np.ndarray:
    """Values of the metric, lower being better."""
    if is_judged_by_errors(history):
        best = history.best_value or 0.0
        # With a margin, so that a few rows of a nearly perfect score do not count for much.
        return as_loss(np.array(values), "max", best) + 0.02 * best
    return history.sign * np.array(values)


def measure_trend(history: History, *, by_metric: bool = False) -> Trend | None:
    """The trend of a history, or ``None`` if it has too few finite checks to have one.

    Training is read from the running loss, which is there with or without a monitor, or with
    ``by_metric`` from the metric's own training values where it has any.
    """
    indices = [index for index in _thinned(len(history)) if history.is_finite_at(index)]
    if len(indices) < MIN_CHECKS:
        return None
    val = as_losses(history, [history.val[index] for index in indices])
    losses = as_losses(history, [history.train[index] for index in indices])
    if not (by_metric and np.isfinite(losses).any()):
        losses = np.array([history.running[index] for index in indices])
    known = np.isfinite(losses)
    floor, rise, noise, evidence = _weigh_rise(val)
    train = losses[known] if known.sum() >= 3 else None
    since_floor = losses[floor:][known[floor:]]
    return Trend(
        floor_index=indices[floor],
        rise=rise,
        noise=noise,
        turn_evidence=evidence,
        val_lately=_lately(val),
        val_overall=_overall(val),
        train_lately=None if train is None else _lately(train),
        train_overall=None if train is None else _overall(train),
        train_since_floor=_overall(since_floor) if len(since_floor) >= 2 else None,
    )


def _thinned(length: int) -> list[int]:
    if length <= MAX_POINTS:
        return list(range(length))
    # Denser at the start, where a long run may already have passed its best.
    spaced = np.linspace(0, 1, MAX_POINTS) ** 2 * (length - 1)
    return np.unique(np.rint(spaced)).astype(int).tolist()


def _weigh_rise(val: np.ndarray) -> tuple[int, float, float, dict[str, float]]:
    count, width = len(val), max(len(val) // 20, 1)
    # A median of three removes single spikes. It would also blunt a short run's only dip.
    medians = np.sort([val[:-2], val[1:-1], val[2:]], axis=0)[1]
    steady = np.concatenate([[(val[0] + medians[0]) / 2], medians, medians[-1:]])
    smooth = np.convolve(steady, np.full(width, 1 / width), "valid")
    lowest = int(smooth.argmin())
    floor, bottom = lowest + width // 2, float(smooth[lowest])
    size = abs(bottom) or float(np.abs(val).max()) or 1.0
    rise, since = (float(smooth[-1]) - bottom) / size, count - 1 - floor

    stretch = val[max(min(floor, count - _NOISE_WINDOW), 0) :]
    noise = max(white_noise(stretch, 1) / size, _LEAST_NOISE)
    # Correlated noise looks small from one check to the next, and shows over a longer lag.
    slow_noise = max(white_noise(stretch, 3) / size, _LEAST_NOISE) if count >= 16 else 1.5 * noise
    before = smooth[: lowest + 1]
    recovered = float((before - np.minimum.accumulate(before)).max()) / size
    descent = max(float(val[0]) - bottom, 0) / size
    held = (median(val[-max(since // 3, 3) :]) - bottom) / size
    steps = np.diff(val[floor:])
    explained, persistence = _fit_line(steady[floor:], val[floor:])
    late_noise = max(white_noise(val[-max(since // 2, 8) :]) / size, _LEAST_NOISE)
    evidence = {
        "constant": 1.0,
        "rise": math.log(min(rise, 0.5) + 0.01),
        "rise_in_noise": math.log1p(rise / noise),
        "rise_in_slow_noise": math.log1p(rise / slow_noise),
        "rise_held_in_noise": math.log1p(max(held, 0) / noise),
        "earlier_rise_that_passed": math.log1p(recovered / noise),
        "steadiness": float(steps.sum() / (np.abs(steps).sum() or 1.0)),
        "rise_in_late_noise": math.log1p(rise / late_noise),
        "rise_along_a_line": explained,
        "persistence_around_it": persistence,
        "checks_since": math.log1p(since),
        "checks": math.log(count),
        "few_checks": 5 / count,
        "descent": math.log1p(min(descent, 1.0)),
        "descent_beyond_rise": math.tanh(descent / (rise + 3 * slow_noise)),
    }
    return floor, rise, noise, evidence


def _fit_line(steady: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """A straight line's rise against the scatter around it, and that scatter's correlation."""
    if len(values) < 4:
        return 0.0, 0.0
    time = np.linspace(-0.5, 0.5, len(values))
    slope = float(time @ steady / (time @ time))
    scatter, raw = (x - steady.mean() - slope * time for x in (steady, values))
    least = _LEAST_NOISE * abs(float(steady.mean())) or 1.0
    explained = math.log1p(max(slope, 0) / max(float(scatter.std()), least))
    # A short stretch says little either way.
    trust = len(values) / (len(values) + 20)
    return trust * explained, trust * float(raw[1:] @ raw[:-1] / (raw @ raw + least**2))


def white_noise(values: np.ndarray, lag: int = 1) -> float:
    """The deviation of white noise that would bend the curve this much; spikes are capped."""
    bends = np.abs(values[2 * lag :] - 2 * values[lag:-lag] + values[: -2 * lag])
    if not len(bends) or not (typical := median(bends)):
        return 0.0
    capped = np.minimum(bends / typical, 4.5)
    return typical * math.sqrt(float(capped @ capped) / len(capped) / 6)


def median(values: np.ndarray) -> float:
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _lately(values: np.ndarray) -> Movement:
    width = max(len(values) // 4, 1 if len(values) < 8 else 2)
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
