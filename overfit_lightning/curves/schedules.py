"""Schedules: maps from a count of steps or epochs to a value."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from overfit_lightning.curves.arguments import require_count, require_number


class Schedule(ABC):
    """Gives a value for each count of steps or epochs, in the unit of the scheduler."""

    @abstractmethod
    def __call__(self, count: int, total: int | None = None) -> float | None:
        """The value after ``count`` of ``total`` planned units; ``total`` may be unknown.

        ``None`` leaves the model's own setting in place.
        """

    def landmarks(self) -> list[float]:
        """The values that bound the schedule, so that bad ones are refused before training."""
        return []

    def preview(self, total: int) -> list[float | None]:
        """The values over a run of ``total`` units."""
        return [self(count, total) for count in range(total)]


@dataclass
class Constant(Schedule):
    """``value`` throughout."""

    value: float

    def __post_init__(self) -> None:
        require_number("value", self.value)

    def __call__(self, count: int, total: int | None = None) -> float:
        return self.value

    def landmarks(self) -> list[float]:
        return [self.value]


@dataclass
class _Ramp(Schedule):
    start: float
    end: float
    _: KW_ONLY
    over: int | float = 1.0

    def __post_init__(self) -> None:
        require_number("start", self.start)
        require_number("end", self.end)
        _require_span("over", self.over)

    def __call__(self, count: int, total: int | None = None) -> float:
        last = _span_in_units(self, "over", total) - 1 or 1
        share = self._share(count / last if count < last else 1.0)
        return self.end if share == 1 else self.start + share * (self.end - self.start)

    def landmarks(self) -> list[float]:
        return [self.start, self.end]

    @abstractmethod
    def _share(self, progress: float) -> float: ...


class Linear(_Ramp):
    """A straight line from ``start`` in the first unit to ``end`` in the last.

    ``over`` shortens the ramp, after which ``end`` holds: an int is a number of units, and a
    float a share of the planned run.

    Example:
        >>> Linear(0.0, 0.5, over=3).preview(4)
        [0.0, 0.25, 0.5, 0.5]
    """

    def _share(self, progress: float) -> float:
        return progress


class Cosine(_Ramp):
    """Half a cosine wave from ``start`` to ``end``. ``over`` works as in :class:`Linear`."""

    def _share(self, progress: float) -> float:
        return (1 - math.cos(math.pi * progress)) / 2


@dataclass
class Exponential(_Ramp):
    """Curriculum dropout (Morerio et al. 2017): a quick rise that levels off.

    The value is ``end + (start - end) * exp(-rate * progress)``, with progress from 0 to 1.
    ``over`` works as in :class:`Linear`.
    """

    _: KW_ONLY
    rate: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("rate", self.rate, low=1e-6)

    def _share(self, progress: float) -> float:
        return -math.expm1(-self.rate * progress)


@dataclass
class Piecewise(Schedule):
    """Each value holds from its count on, or with ``interpolate`` leads straight to the next.

    Before the first count the model keeps its own setting.

    Example:
        >>> Piecewise({1: 0.1, 3: 0.4}).preview(4)
        [None, 0.1, 0.1, 0.4]
    """

    points: Mapping[int, float]
    _: KW_ONLY
    interpolate: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.points, Mapping) or not self.points:
            raise ValueError(f"`points` must be a dict of count: value, got {self.points!r}.")
        for count, value in self.points.items():
            require_count("a count in points", count, minimum=0)
            require_number(f"points[{count}]", value)
        self.points = dict(sorted(self.points.items()))
        self._counts = list(self.points)

    def __call__(self, count: int, total: int | None = None) -> float | None:
        passed = bisect_right(self._counts, count)
        if passed == 0:
            return None
        left = self._counts[passed - 1]
        if not self.interpolate or passed == len(self._counts):
            return self.points[left]
        right = self._counts[passed]
        share = (count - left) / (right - left)
        return self.points[left] + share * (self.points[right] - self.points[left])

    def landmarks(self) -> list[float]:
        return list(self.points.values())


@dataclass
class _Switch(Schedule):
    value: float
    cutoff: int | float = 0.2

    def __post_init__(self) -> None:
        require_number("value", self.value)
        _require_span("cutoff", self.cutoff)

    def landmarks(self) -> list[float]:
        return [self.value]


class EarlyDropout(_Switch):
    """``value`` until ``cutoff`` and then 0, for models that underfit (Liu et al. 2023).

    An int ``cutoff`` is a number of units, and a float a share of the planned run.
    """

    def __call__(self, count: int, total: int | None = None) -> float:
        return self.value if count < _span_in_units(self, "cutoff", total) else 0.0


class LateDropout(_Switch):
    """0 until ``cutoff`` and then ``value``, for models that overfit (Liu et al. 2023).

    An int ``cutoff`` is a number of units, and a float a share of the planned run.
    """

    def __call__(self, count: int, total: int | None = None) -> float:
        return 0.0 if count < _span_in_units(self, "cutoff", total) else self.value


@dataclass
class _Function(Schedule):
    function: Callable[[int], float]

    def __call__(self, count: int, total: int | None = None) -> float | None:
        value = self.function(count)
        return None if value is None else float(value)


ScheduleLike = Schedule | float | dict[int, float] | Callable[[int], float]


def as_schedule(schedule: ScheduleLike, name: str = "schedule") -> Schedule:
    if isinstance(schedule, Schedule):
        return schedule
    if isinstance(schedule, Real):
        require_number(name, schedule)
        return Constant(schedule)
    if isinstance(schedule, Mapping):
        return Piecewise(schedule)
    if callable(schedule) and not isinstance(schedule, type):
        return _Function(schedule)
    raise TypeError(
        f"`{name}` must be a schedule such as Linear(0.0, 0.5), a number, a {{count: value}} "
        f"dict or a function of the count, got {schedule!r}."
    )


def _require_span(name: str, span: int | float) -> None:
    if not isinstance(span, float):
        require_count(name, span)
    elif not 0 < span <= 1:
        raise ValueError(
            f"`{name}` must be a share of the run in (0, 1] or a whole count, got {span!r}."
        )


def _span_in_units(schedule: Schedule, name: str, total: int | None) -> int:
    span = getattr(schedule, name)
    if not isinstance(span, float):
        return int(span)
    if total is None:
        raise ValueError(
            f"{schedule!r} spans a share of the run, but the run's length is unknown. Give it "
            f"`{name}=` as a whole count, or limit the run with max_epochs or max_steps."
        )
    return round(span * total) or 1
