"""Stopping rules for ``DivergenceEarlyStopping`` and ``replay``."""

from overfit_lightning.curves.divergence import Divergence
from overfit_lightning.curves.forecast import Forecast
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.rules import GL, PQ, UP, GapLimit, Patience, Rule

__all__ = ["GL", "PQ", "UP", "Divergence", "Forecast", "GapLimit", "Patience", "Plan", "Rule"]
