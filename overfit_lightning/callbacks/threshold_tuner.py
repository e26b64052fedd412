"""The callback that tunes a threshold and a temperature for the weights that are kept."""

from functools import partial
from os import PathLike
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from numpy.typing import NDArray

from overfit_lightning.callbacks import ranks
from overfit_lightning.callbacks.base import OverfitCallback, callbacks_like, callbacks_of, is_a
from overfit_lightning.callbacks.batch_editor import Key
from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
from overfit_lightning.callbacks.isolation import NotIsolatedError
from overfit_lightning.callbacks.tuning import Tuning
from overfit_lightning.callbacks.validation_outputs import Predict, ValidationOutputs
from overfit_lightning.curves.arguments import require_choice, require_count
from overfit_lightning.scoring.cross_fit import require_folds
from overfit_lightning.scoring.objectives import objective_of
from overfit_lightning.scoring.score_layout import Kind, Task
from overfit_lightning.scoring.temperature import TemperatureResult
from overfit_lightning.scoring.threshold_result import ThresholdResult

_AVERAGERS = ("WeightAverager", "WeightAveraging", "StochasticWeightAveraging")


class ThresholdTuner(OverfitCallback):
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

    _LIVE: ClassVar[tuple[str, ...]] = (*OverfitCallback._LIVE, "_outputs")
    _outputs: ValidationOutputs | None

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
        tuner._forget_if_trained_since(checkpoint["global_step"])
        tuner._required()
        return tuner

    @property
    def result(self) -> ThresholdResult | None:
        """The decision rule with its cross-fitted score, or ``None`` if there is none yet."""
        return self._current.result

    @property
    def calibration(self) -> TemperatureResult | None:
        return self._current.calibration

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
    def _current(self) -> Tuning:
        return self._best if self._model_holds_best else self._latest

    def _required(self, calibration: bool = False) -> Any:
        if (found := self.calibration if calibration else self.result) is None:
            raise ValueError(f"ThresholdTuner has nothing tuned. {self._current.problem}")
        return found

    def _identity(self) -> dict[str, Any]:
        costs = self._objective.costs
        return {
            "metric": self._objective.name if costs is None else costs.tolist(),
            "pos_label": self._options["pos_label"],
            "dataloader_idx": self.dataloader_idx,
        }

    def _reset(self) -> None:
        self._latest = self._best = Tuning.missing()
        self._model_holds_best = self._saw_logits = False
        self._was_fitted = self._has_tuned = self._has_finished = False

    def _save(self) -> dict[str, Any]:
        return {
            "latest": self._latest.to_dict(),
            "best": self._best.to_dict(),
            "model_holds_best": self._model_holds_best,
            "saw_logits": self._saw_logits,
        }

    def _load(self, state: dict[str, Any]) -> None:
        self._latest, self._best = (Tuning.from_dict(state[name]) for name in ("latest", "best"))
        self._model_holds_best, self._was_fitted = state["model_holds_best"], True
        self._saw_logits = state["saw_logits"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._was_fitted |= stage == "fit"
        if stage == "validate":
            ranks.return_to_parent(trainer, self._address, self._results)
        # No hook reaches a weights-only checkpoint. This stays, for those saved after the fit.
        vars(trainer.strategy)["save_checkpoint"] = partial(_save_with_results, trainer.strategy)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """``trainer.test()`` loads other weights into the model, so the results follow."""
        if self._stage == "fit":
            return
        stage, self._stage = self._stage, None
        self._latest, self._model_holds_best = Tuning.missing(), False
        self.load_state_dict(checkpoint["callbacks"].get(self.state_key, {}))
        self._forget_if_trained_since(checkpoint["global_step"])
        self._stage = stage

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            raise ValueError("ThresholdTuner tunes on validation outputs, and this fit has none.")
        self._model_holds_best = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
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
        if self._outputs is not None and dataloader_idx == self.dataloader_idx:
            # Other callbacks run the module in the batch hooks too, as on training rows.
            count: Any = trainer._evaluation_loop.batch_progress.total
            in_step = (count.started + 1, count.processed)
            self._outputs.listen(pl_module, lambda: (count.started, count.processed) == in_step)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._outputs is not None and dataloader_idx == self.dataloader_idx:
            self._outputs.add(trainer, pl_module, batch, outputs)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Before on_validation_end, where the stopper and the checkpoints act.
        if self._outputs is not None and not trainer.sanity_checking:
            self._conclude(trainer)
            if self._stage != "fit":
                self._report(trainer)
        self._outputs = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Validate the last weights, if they are the ones kept and no validation has seen them."""
        stoppers = callbacks_like(trainer, DivergenceEarlyStopping)
        if any(stopper.restore_best_weights and stopper.history for stopper in stoppers):
            return
        averagers = [other for other in callbacks_of(trainer) if is_a(other, *_AVERAGERS)]
        is_replaced = any(is_a(other, "StochasticWeightAveraging") for other in averagers)
        if self._latest.step == trainer.global_step and not is_replaced:
            return
        for averager in averagers:  # they hand over their average here, perhaps after this hook
            averager.on_train_end(trainer, pl_module)
        try:
            self._outputs = self._new_outputs()
            self._outputs.validate(trainer, pl_module)
        except NotIsolatedError as error:
            self._latest = Tuning.missing(f"The last weights could not be validated: {error}.")
        else:
            self._conclude(trainer)

    def _on_best_weights(self, restored: bool) -> None:
        if restored:
            self._model_holds_best = True
        else:
            self._best = self._latest

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Only now has the stopper surely restored its weights.
        if stage == "fit" and self._has_finished:
            self._report(trainer)
        super().teardown(trainer, pl_module, stage)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_finished = True
        self._forget_if_trained_since(trainer.global_step)

    def _release(self) -> None:
        if self._outputs is not None:
            self._outputs.stop_listening()
        super()._release()

    def _forget_if_trained_since(self, step: int) -> None:
        if self._latest.step not in (step, None):
            self._latest = Tuning.missing()

    def _new_outputs(self) -> ValidationOutputs:
        return ValidationOutputs(self.dataloader_idx, self._predict, self._keys)

    def _conclude(self, trainer: Trainer) -> None:
        assert self._outputs is not None
        if (rows := self._outputs.gather(trainer)) is None:
            return
        # A hesitant model's logits can all lie between 0 and 1, but seldom at every validation.
        self._saw_logits |= bool(((rows["y_score"] < 0) | (rows["y_score"] > 1)).any())
        kind = self._options["kind"] or ("logits" if self._saw_logits else None)
        arguments = rows | self._options | {"kind": kind}
        self._latest = Tuning(trainer.global_step, arguments, self._goal)
        self._model_holds_best = False
        # Later ones are tuned only if asked for. The first shows whether the settings fit.
        self._has_tuned = self._has_tuned or self._latest.result is not None

    def _report(self, trainer: Trainer) -> None:
        if self.result is not None:
            self._say(trainer, f"{self.result}\n{self.calibration}")
            cases = self.result.by_class["cases"]
            if 2 * cases.count(0) > len(cases):
                self._warn(
                    trainer,
                    f"{cases.count(0)} of the module's {len(cases)} outputs are the label of no "
                    "validation row. If they are features and not class scores, pass predict=.",
                )
        elif not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._warn(trainer, f"nothing was tuned. {self._current.problem}")


def _save_with_results(
    strategy: Any, checkpoint: dict[str, Any], *args: Any, **options: Any
) -> None:
    trainer = strategy.lightning_module.trainer
    # Lightning's averaging leaves the raw weights in such a file, and those were not validated.
    is_raw = any(getattr(x, "_average_model", None) is not None for x in callbacks_of(trainer))
    if "callbacks" not in checkpoint and not is_raw:
        tuners = callbacks_like(trainer, ThresholdTuner)
        checkpoint["callbacks"] = {tuner.state_key: tuner.state_dict() for tuner in tuners}
    type(strategy).save_checkpoint(strategy, checkpoint, *args, **options)
