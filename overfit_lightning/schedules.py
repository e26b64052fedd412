"""Schedules for ``DropoutScheduler`` and ``WeightDecayScheduler``."""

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
    "Constant",
    "Cosine",
    "EarlyDropout",
    "Exponential",
    "LateDropout",
    "Linear",
    "Piecewise",
    "Schedule",
]
