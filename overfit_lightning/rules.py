"""Stopping rules for ``DivergenceEarlyStopping`` and ``replay``."""

from overfit_lightning.curves.divergence import Divergence
from overfit_lightning.curves.rules import GL, PQ, UP, GapLimit, Patience, Plan, Rule

__all__ = ["GL", "PQ", "UP", "Divergence", "GapLimit", "Patience", "Plan", "Rule"]
