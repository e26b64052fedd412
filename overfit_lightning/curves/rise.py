"""Tells a real rise in validation from noise."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from overfit_lightning.curves.networks import output_of, shipped

# A smaller rise is not worth a user's attention, however smooth the curve.
MIN_RISE = 0.03
_NOISE_WINDOW, _LEAST_NOISE = 30, 1e-3


@dataclass(frozen=True)
class Rise:
    """How validation stands against its lowest point in some stretch of the run.

    Attributes:
        floor_index: The check at which smoothed validation was lowest.
        size: How far it has risen since, as a share of its size there.
        noise: The deviation of one check from its neighbours, as the same share.
        evidence: Scale-free measures of whether that rise is real.
    """

    floor_index: int
    size: float
    noise: float
    evidence: dict[str, float]

    @cached_property
    def is_real(self) -> bool:
        """Whether it is more than even correlated noise would bring about."""
        features = np.array(list(self.evidence.values()))
        return self.size > MIN_RISE and bool(output_of(shipped("verdicts"), features) > 0)


def weigh_rise(indices: list[int], val: np.ndarray) -> Rise:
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
        "rise_at_the_end": math.asinh((float(medians[-1]) - bottom) / size / slow_noise),
        "rise_over_a_dip": math.asinh(
            (float(smooth[-1]) - float(steady.min())) / size / slow_noise
        ),
        "share_since": since / count,
        "share_below_the_end": float(np.mean(smooth[lowest // 2 :] < smooth[-1])),
    }
    for name, start in (("third", 2 * count // 3), ("most", count // 3)):
        line = _fit_line(steady[start:], val[start:])
        evidence |= {f"line_in_last_{name}": line[0], f"persistence_in_last_{name}": line[1]}
    return Rise(indices[floor], rise, noise, evidence)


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
