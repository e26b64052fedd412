"""The threshold and temperature of one validation, worked out when first asked for."""

from typing import Any, Self

import numpy as np

from overfit_lightning.engine.closing import Ending
from overfit_lightning.engine.part import Part
from overfit_lightning.scoring.score_layout import CannotTuneError
from overfit_lightning.scoring.temperature import TemperatureResult, fit_temperature
from overfit_lightning.scoring.threshold_result import ThresholdResult
from overfit_lightning.scoring.thresholds import tune_threshold

_NOT_VALIDATED = "No validation has seen these weights. Run trainer.validate with the callback."


class Tuning:
    """Most validations are neither the best nor saved, and never need tuning.

    Args:
        step: The optimiser steps behind the weights that were validated.
        arguments: For both :func:`tune_threshold` and :func:`fit_temperature`.
        goal: For the first alone.
    """

    def __init__(self, step: int | None, arguments: dict[str, Any], goal: dict[str, Any]) -> None:
        self.step, self._arguments, self._goal = step, arguments, goal
        self._result: ThresholdResult | None = None
        self._calibration: TemperatureResult | None = None
        self._problem: str | None = None

    @classmethod
    def missing(cls, problem: str | None = _NOT_VALIDATED) -> Self:
        tuning = cls(None, {}, {})
        tuning._problem = problem
        return tuning

    @property
    def result(self) -> ThresholdResult | None:
        return self._settled()._result

    @property
    def calibration(self) -> TemperatureResult | None:
        return self._settled()._calibration

    @property
    def problem(self) -> str | None:
        """Why there is no result."""
        return self._settled()._problem

    def to_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "result": self.result and self.result.to_dict(),
            "calibration": self.calibration and self.calibration.to_dict(),
            "problem": self.problem,
        }

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        tuning = cls.missing(state["problem"])
        tuning.step = state["step"]
        tuning._result = state["result"] and ThresholdResult.from_dict(state["result"])
        tuning._calibration = state["calibration"] and TemperatureResult.from_dict(
            state["calibration"]
        )
        return tuning

    def _settled(self) -> Self:
        if arguments := self._arguments:
            try:
                if not np.isfinite(arguments["y_score"]).all():
                    raise CannotTuneError("The model's outputs are not finite.")
                self._calibration = fit_temperature(**arguments)
                self._result = tune_threshold(**arguments, **self._goal)
            except CannotTuneError as error:
                self._problem = str(error)
            self._arguments = {}
        return self


class Tunings(Part):
    """The tuning of the latest validation and of the best, and which of them fits the model."""

    needs_validated_weights = True

    def __init__(self) -> None:
        self.latest = self.best = Tuning.missing()
        self.model_holds_best = self.saw_logits = False

    @property
    def current(self) -> Tuning:
        return self.best if self.model_holds_best else self.latest

    def start(self) -> None:
        self.model_holds_best = False

    def add(self, tuning: Tuning) -> None:
        self.latest, self.model_holds_best = tuning, False

    def forget_if_trained_since(self, step: int) -> None:
        if self.latest.step not in (step, None):
            self.latest = Tuning.missing()

    def on_best_kept(self) -> None:
        self.best = self.latest

    def on_best_restored(self) -> None:
        self.model_holds_best = True

    def finish(self, ending: Ending) -> dict[str, str]:
        self.forget_if_trained_since(self.host.global_step)
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "latest": self.latest.to_dict(),
            "best": self.best.to_dict(),
            "model_holds_best": self.model_holds_best,
            "saw_logits": self.saw_logits,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest, self.best = (Tuning.from_dict(state[name]) for name in ("latest", "best"))
        self.model_holds_best, self.saw_logits = state["model_holds_best"], state["saw_logits"]
