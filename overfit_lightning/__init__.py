"""Lightning callbacks that measure overfitting, steer regularisation and stop in time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from overfit_lightning import rules, schedules
from overfit_lightning.curves.arguments import OverfitWarning
from overfit_lightning.curves.diagnosis import Diagnosis, Verdict, diagnose
from overfit_lightning.curves.history import History
from overfit_lightning.curves.rule_runner import replay

if TYPE_CHECKING:
    from overfit_lightning.callbacks.augment import Augment, InputNoise
    from overfit_lightning.callbacks.auto_regularizer import AutoRegularizer
    from overfit_lightning.callbacks.averaging import WeightAverager
    from overfit_lightning.callbacks.dropout_scheduler import DropoutScheduler
    from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
    from overfit_lightning.callbacks.fixed_regularizer import FixedRegularizer
    from overfit_lightning.callbacks.gap_monitor import GapMonitor
    from overfit_lightning.callbacks.guard import Guard, guard
    from overfit_lightning.callbacks.mixup import Mixup
    from overfit_lightning.callbacks.threshold_tuner import ThresholdTuner
    from overfit_lightning.callbacks.weight_decay_scheduler import WeightDecayScheduler
    from overfit_lightning.callbacks.weight_penalty import WeightPenalty
    from overfit_lightning.logs.reading import read_log, read_runs
    from overfit_lightning.report.figure import plot_history
    from overfit_lightning.scoring.temperature import TemperatureResult, fit_temperature
    from overfit_lightning.scoring.threshold_result import ThresholdResult
    from overfit_lightning.scoring.thresholds import tune_threshold
    from overfit_lightning.studies.boundary import plot_decision_boundary
    from overfit_lightning.studies.ensembles.bagging import Bagging, bagging
    from overfit_lightning.studies.ensembles.boosting import Boosting, boosting
    from overfit_lightning.studies.ensembles.ensemble import Ensemble
    from overfit_lightning.studies.features.selection import FeatureSelection, select_features
    from overfit_lightning.studies.search.result import Search
    from overfit_lightning.studies.search.searching import search
    from overfit_lightning.studies.validation.complexity import ValidationCurve, validation_curve
    from overfit_lightning.studies.validation.cross_validation import (
        CrossValidation,
        cross_validate,
    )
    from overfit_lightning.studies.validation.learning import LearningCurve, learning_curve
    from overfit_lightning.studies.validation.suspects import SuspectRows, suspect_rows
    from overfit_lightning.studies.validation.variance import BiasVariance, bias_variance

__all__ = [
    "Augment",
    "AutoRegularizer",
    "Bagging",
    "BiasVariance",
    "Boosting",
    "CrossValidation",
    "Diagnosis",
    "DivergenceEarlyStopping",
    "DropoutScheduler",
    "Ensemble",
    "FeatureSelection",
    "FixedRegularizer",
    "GapMonitor",
    "Guard",
    "History",
    "InputNoise",
    "LearningCurve",
    "Mixup",
    "OverfitWarning",
    "Search",
    "SuspectRows",
    "TemperatureResult",
    "ThresholdResult",
    "ThresholdTuner",
    "ValidationCurve",
    "Verdict",
    "WeightAverager",
    "WeightDecayScheduler",
    "WeightPenalty",
    "bagging",
    "bias_variance",
    "boosting",
    "cross_validate",
    "diagnose",
    "fit_temperature",
    "guard",
    "learning_curve",
    "plot_decision_boundary",
    "plot_history",
    "read_log",
    "read_runs",
    "replay",
    "rules",
    "schedules",
    "search",
    "select_features",
    "suspect_rows",
    "tune_threshold",
    "validation_curve",
]

# These take seconds to import, which work on recorded curves should not pay.
_LAZY = {
    "Bagging": "studies.ensembles.bagging",
    "bagging": "studies.ensembles.bagging",
    "Boosting": "studies.ensembles.boosting",
    "boosting": "studies.ensembles.boosting",
    "BiasVariance": "studies.validation.variance",
    "bias_variance": "studies.validation.variance",
    "ValidationCurve": "studies.validation.complexity",
    "validation_curve": "studies.validation.complexity",
    "LearningCurve": "studies.validation.learning",
    "learning_curve": "studies.validation.learning",
    "FeatureSelection": "studies.features.selection",
    "select_features": "studies.features.selection",
    "SuspectRows": "studies.validation.suspects",
    "suspect_rows": "studies.validation.suspects",
    "Ensemble": "studies.ensembles.ensemble",
    "CrossValidation": "studies.validation.cross_validation",
    "cross_validate": "studies.validation.cross_validation",
    "Search": "studies.search.result",
    "search": "studies.search.searching",
    "Augment": "callbacks.augment",
    "AutoRegularizer": "callbacks.auto_regularizer",
    "InputNoise": "callbacks.augment",
    "Mixup": "callbacks.mixup",
    "WeightAverager": "callbacks.averaging",
    "WeightPenalty": "callbacks.weight_penalty",
    "guard": "callbacks.guard",
    "Guard": "callbacks.guard",
    "DivergenceEarlyStopping": "callbacks.early_stopping",
    "DropoutScheduler": "callbacks.dropout_scheduler",
    "FixedRegularizer": "callbacks.fixed_regularizer",
    "GapMonitor": "callbacks.gap_monitor",
    "WeightDecayScheduler": "callbacks.weight_decay_scheduler",
    "plot_history": "report.figure",
    "ThresholdTuner": "callbacks.threshold_tuner",
    "tune_threshold": "scoring.thresholds",
    "fit_temperature": "scoring.temperature",
    "ThresholdResult": "scoring.threshold_result",
    "TemperatureResult": "scoring.temperature",
    "plot_decision_boundary": "studies.boundary",
    "read_log": "logs.reading",
    "read_runs": "logs.reading",
}


def __getattr__(name: str) -> Any:
    if name == "demo":
        return import_module(f"{__name__}.demo")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
