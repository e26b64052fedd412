"""The callback that tunes a threshold and a temperature for the weights that are kept."""

from os import PathLike
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from numpy.typing import NDArray

from overfit_lightning.curves.arguments import require_choice, require_count
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.regularizers.batch_edit import Key
from overfit_lightning.engine.tuning import Tuning, Tunings
from overfit_lightning.hosts import internals, patches, spawn
from overfit_lightning.hosts.callback import PartCallback
from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.hosts.output import TrainerOutput
from overfit_lightning.hosts.validation_outputs import Predict, ValidationOutputs
from overfit_lightning.scoring.cross_fit import require_folds
from overfit_lightning.scoring.objectives import objective_of
from overfit_lightning.scoring.score_layout import Kind, Task
from overfit_lightning.scoring.temperature import TemperatureResult
from overfit_lightning.scoring.threshold_result import ThresholdResult


class ThresholdTuner(PartCallback[Tunings]):
    """Tunes the decision threshold and the temperature on validation outputs.

    Its results are always those of the weights in the model, and each checkpoint stores those of
    its own weights. They apply to what the module's ``forward`` returns. Arguments not listed
    here are those of :func:`tune_threshold`.

    Args:
        predict: A function of the module and a batch that returns scores, or (scores, labels).
            By default the scores are what ``validation_step`` gets from ``forward``, and the
            labels are the batch's second item, or its entry named as a label or target.
        groups: The index or key of the batch's item that holds each row's group.
        times: Likewise, for each row's time.
        dataloader_idx: Which validation loader to tune on.
        verbose: Print the results when the fit ends.
    """

    _outputs: ValidationOutputs | None = None
    _was_fitted = _has_tuned = _has_finished = False

    def __init__(
        self,
        metric: str | None = None,
        *,
        beta: float | None = None,
        costs: Any = None,
        min_precision: float | None = None,
        min_recall: float | None = None,
        pos_label: int | None = None,
        task: Task | None = None,
        kind: Kind | None = None,
        predict: Predict | None = None,
        groups: Key | None = None,
        times: Key | None = None,
        cv: Any = 5,
        confidence: float = 0.95,
        dataloader_idx: int = 0,
        verbose: bool = True,
    ) -> None:
        goal = {
            "beta": beta,
            "costs": costs,
            "min_precision": min_precision,
            "min_recall": min_recall,
        }
        self._objective = objective_of(metric, **goal)
        require_choice("kind", kind, "probabilities", "logits", None)
        require_folds(cv, confidence, seed=0)
        require_count("dataloader_idx", dataloader_idx, minimum=0)
        self._keys = {
            name: x for name, x in (("groups", groups), ("times", times)) if x is not None
        }
        for name, key in self._keys.items():
            if not isinstance(key, int | str):
                raise ValueError(f"`{name}` must be the index or key of an item in the batch.")
        self._goal = {"metric": metric, **goal}
        self._options = {
            "pos_label": pos_label,
            "task": task,
            "kind": kind,
            "cv": cv,
            "confidence": confidence,
        }
        self._predict, self.dataloader_idx = predict, dataloader_idx
        super().__init__(verbose)

    @classmethod
    def from_checkpoint(cls, path: str | PathLike[str], *, index: int = 0) -> Self:
        """The results stored with a checkpoint's weights, by its first tuner unless ``index``."""
        checkpoint = torch.load(path, map_location="meta", weights_only=True)
        saved = checkpoint.get("callbacks", {})
        states = [state for key, state in saved.items() if f"{key}".startswith(cls.__qualname__)]
        if not 0 <= index < len(states):
            raise ValueError(f"{path} has the results of {len(states)} ThresholdTuners.")
        tuner = cls()
        tuner.load_state_dict(states[index])
        tuner.part.forget_if_trained_since(checkpoint["global_step"])
        tuner._required()
        return tuner

    @property
    def result(self) -> ThresholdResult | None:
        """The decision rule with its cross-fitted score, or ``None`` if there is none yet."""
        return self.part.current.result

    @property
    def calibration(self) -> TemperatureResult | None:
        return self.part.current.calibration

    @property
    def threshold(self) -> Any:
        return self.result and self.result.threshold

    @property
    def temperature(self) -> float | None:
        return self.calibration.temperature if self.calibration else None

    def predict(self, y_score: Any) -> NDArray[Any]:
        """The labels for new outputs of the model. The temperature plays no part."""
        return self._required().predict(y_score)

    def probabilities(self, y_score: Any) -> NDArray[Any]:
        """Calibrated probabilities for new outputs of the model."""
        return self._required(calibration=True).probabilities(y_score)

    @property
    def reads_validation(self) -> bool:
        return True

    def _required(self, calibration: bool = False) -> Any:
        if (found := self.calibration if calibration else self.result) is None:
            raise ValueError(f"ThresholdTuner has nothing tuned. {self.part.current.problem}")
        return found

    def _identity(self) -> dict[str, Any]:
        costs = self._objective.costs
        return {
            "metric": self._objective.name if costs is None else costs.tolist(),
            "pos_label": self._options["pos_label"],
            "dataloader_idx": self.dataloader_idx,
        }

    def _new_part(self) -> Tunings:
        return Tunings()

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        self._was_fitted = True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_outputs": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._was_fitted, self._has_tuned, self._has_finished = True, False, False
        elif stage == "validate":
            spawn.return_to_parent(trainer, self._address, self._results)
        patches.add_to_every_checkpoint(trainer, _add_results)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """``trainer.test()`` loads other weights into the model, so the results follow."""
        if self._stage == "fit":
            return
        stage, self._stage = self._stage, None
        self.part.add(Tuning.missing())
        self.load_state_dict(checkpoint["callbacks"].get(self.state_key, {}))
        self.part.forget_if_trained_since(checkpoint["global_step"])
        self._stage = stage

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            raise ValueError("ThresholdTuner tunes on validation outputs, and this fit has none.")
        super().on_train_start(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        if self._stage == "fit" or not self._was_fitted or self.result is None:
            self._outputs = self._new_outputs()
            self._outputs.loader(trainer)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        super().on_validation_batch_start(trainer, pl_module, batch, batch_idx, dataloader_idx)
        if self._outputs is not None and dataloader_idx == self.dataloader_idx:
            self._outputs.listen(pl_module, internals.validation_step_detector(trainer))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        super().on_validation_batch_end(
            trainer, pl_module, outputs, batch, batch_idx, dataloader_idx
        )
        if self._outputs is not None and dataloader_idx == self.dataloader_idx:
            self._outputs.add(trainer, pl_module, batch, outputs)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)
        # Before on_validation_end, where the stopper and the checkpoints act.
        if self._outputs is not None and not trainer.sanity_checking:
            self._conclude(trainer)
            if self._stage != "fit":
                self._report(trainer)
        self._outputs = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Validate the last weights, if they are the ones kept and no validation has seen them."""
        super().on_train_end(trainer, pl_module)
        if self._fit and (restoring := self._fit.engine.restoring) and restoring.history:
            return
        stock = ("WeightAveraging", "StochasticWeightAveraging")
        averagers = [x for x in internals.callbacks_of(trainer) if is_lightnings(x, *stock)]
        is_replaced = any(is_lightnings(other, stock[1]) for other in averagers)
        if self.part.latest.step == trainer.global_step and not is_replaced:
            return
        for averager in averagers:  # they hand over their average here, perhaps after this hook
            averager.on_train_end(trainer, pl_module)
        try:
            self._outputs = self._new_outputs()
            self._outputs.validate(trainer, pl_module)
        except NotIsolatedError as error:
            self.part.add(Tuning.missing(f"The last weights could not be validated: {error}."))
        else:
            self._conclude(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        self._has_finished = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Only now has the stopper surely restored its weights.
        if stage == "fit" and self._has_finished:
            self._report(trainer)
        super().teardown(trainer, pl_module, stage)

    def _leave(self) -> None:
        if self._outputs is not None:
            self._outputs.stop_listening()
        self._outputs = None
        super()._leave()

    def _new_outputs(self) -> ValidationOutputs:
        return ValidationOutputs(self.dataloader_idx, self._predict, self._keys)

    def _conclude(self, trainer: Trainer) -> None:
        assert self._outputs is not None
        if (rows := self._outputs.gather(trainer)) is None:
            return
        # A hesitant model's logits can all lie between 0 and 1, but seldom at every validation.
        self.part.saw_logits |= bool(((rows["y_score"] < 0) | (rows["y_score"] > 1)).any())
        kind = self._options["kind"] or ("logits" if self.part.saw_logits else None)
        arguments = rows | self._options | {"kind": kind}
        self.part.add(Tuning(trainer.global_step, arguments, self._goal))
        # Later ones are tuned only if asked for. The first shows whether the settings fit.
        self._has_tuned = self._has_tuned or self.part.latest.result is not None

    def _report(self, trainer: Trainer) -> None:
        output, name = TrainerOutput(trainer), type(self).__name__
        if self.result is not None:
            if self.verbose:
                output.say(f"{name}: {self.result}\n{self.calibration}")
            cases = self.result.by_class["cases"]
            if 2 * cases.count(0) > len(cases):
                output.warn(
                    f"{name}: {cases.count(0)} of the module's {len(cases)} outputs are the label "
                    "of no validation row. If they are features and not class scores, pass "
                    "predict=."
                )
        elif not trainer.fast_dev_run:  # type: ignore[attr-defined]
            output.warn(f"{name}: nothing was tuned. {self.part.current.problem}")


def _add_results(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """To a weights-only checkpoint."""
    # Lightning's averaging leaves the raw weights in such a file, and those were not validated.
    if "callbacks" not in checkpoint and not internals.holds_stock_average(trainer):
        tuners = [x for x in internals.callbacks_of(trainer) if isinstance(x, ThresholdTuner)]
        checkpoint["callbacks"] = {tuner.state_key: tuner.state_dict() for tuner in tuners}
