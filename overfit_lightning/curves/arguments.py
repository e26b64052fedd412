"""How the package objects: argument checks, and the class of its warnings."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


class OverfitWarning(UserWarning):
    """A callback goes on, but not in the way that its settings suggest."""


def require_count(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, got {value!r}.")


def require_number(name: str, value: Any, low: float = 0, high: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high):
        span = f"from {low:g} to {high:g}" if math.isfinite(high) else f"of at least {low:g}"
        span = f" {span}" if math.isfinite(low) else ""
        raise ValueError(f"`{name}` must be a finite number{span}, got {value!r}.")


def require_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        allowed = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` must be one of {allowed}, got {value!r}.")


def require_switches(**switches: Any) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"`{name}` must be True or False, got {value!r}.")


def require_metric_name(monitor: Any) -> None:
    if monitor is not None and not (isinstance(monitor, str) and monitor):
        raise ValueError(f"`monitor` must be the name of a logged metric, got {monitor!r}.")
