"""Schedules for ``DropoutScheduler`` and ``WeightDecayScheduler``."""

from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.schedules import (
    Constant,
    Cosine,
    EarlyDropout,
    Exponential,
    LateDropout,
    Linear,
    Piecewise,
    Schedule,
)

__all__ = [
    "Adaptive",
    "Constant",
    "Cosine",
    "EarlyDropout",
    "Exponential",
    "LateDropout",
    "Linear",
    "Piecewise",
    "Schedule",
]
