"""Drives the engine from a Trainer's hooks."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from overfit_lightning.curves import names
from overfit_lightning.engine.guarded_fit import GuardedFit
from overfit_lightning.engine.interrupts import uninterrupted
from overfit_lightning.engine.measure.extra_pass import Batch
from overfit_lightning.engine.measure.step_values import as_scalar, returned_loss, rows_in
from overfit_lightning.engine.part import Part
from overfit_lightning.engine.patches import Patches
from overfit_lightning.engine.stopping import Stopping
from overfit_lightning.engine.weights import shards
from overfit_lightning.hosts import best_checkpoint, conflicts, internals, patches
from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.hosts.trainer_host import TrainerHost


class TrainerFit:
    """One fit of a Trainer. All of this package's callbacks in it share this one engine."""

    def __init__(self, trainer: Trainer, parts: list[Part]) -> None:
        self._trainer = trainer
        self.host = TrainerHost(trainer)
        self.engine = GuardedFit(self.host, parts)
        self.patches = Patches()
        self.patches.callback(self.engine.release)
        # The logged values from before this validation; None unless one is under way.
        self._stale: dict[str, Tensor] | None = None
        self._is_at_first_batch = self._has_started = self._has_ended = False
        conflicts.check_callbacks(trainer, self.engine)

    def start_training(self) -> None:
        trainer, engine = self._trainer, self.engine
        conflicts.check_loops(trainer, engine)
        engine.start()
        self._has_started = True
        if engine.regularizers.edits:
            patches.edit_training_batches(self.patches, trainer, engine.regularizers.edited)
        if engine.averaging:
            patches.around_validation(self.patches, trainer, engine.averaged)
            if self.host.has_own_saving():
                patches.around_saving(self.patches, trainer, engine.averaging.lent)
        if engine.averaging or engine.restoring:
            patches.choose_saved_weights(self.patches, trainer, engine.weights_to_save)
        best_checkpoint.protect_earlier(trainer)
        self._obey()

    def end_batch(self, output: Any, batch: Any) -> None:
        # Lightning has divided a returned loss by this, even in a short last window.
        loss, factor = returned_loss(output), self._trainer.accumulate_grad_batches
        if loss is None and self.engine.watching:
            loss, factor = self._logged_in_this_step("loss"), 1
        self.engine.end_batch(loss, rows_in(batch), factor, self._logged_in_this_step)
        self._obey()

    def start_validation(self) -> None:
        if self._has_started:
            self._stale = dict(self._trainer.callback_metrics)
            self._is_at_first_batch = True
            self.engine.start_validation()

    def start_validation_batch(self, batch: Any, loader: int) -> None:
        # Only batch hooks are sure to see Lightning's averaged weights swapped in.
        if self._is_at_first_batch:
            self.engine.before_first_batch(Batch(batch, loader, is_prepared=True))

    def end_validation_batch(self, output: Any, batch: Any, loader: int) -> None:
        if self._is_at_first_batch:
            self._is_at_first_batch = False
            self.engine.after_first_batch()
        self.engine.after_validation_batch(loader, rows_in(batch), output)

    def end_validation_batches(self) -> None:
        # This rank's share of a stream was empty, and the others are waiting for it.
        if self._is_at_first_batch and self._trainer.world_size > 1:
            self.engine.before_first_batch(None)
            self.engine.after_first_batch()
        self._is_at_first_batch = False

    def end_validation(self) -> None:
        stale, self._stale = self._stale, None
        if stale is None:
            return
        # Lightning keeps old values for ever, but makes a new tensor whenever one is logged.
        logged = {
            key: float(scalar)
            for key, value in self._trainer.callback_metrics.items()
            if value is not stale.get(key) and (scalar := as_scalar(value)) is not None
        }
        unsettled = [x for x in self.engine.stoppings if x.watch.choice is None]
        self.engine.end_validation(_without_epoch_twins(logged))
        for stopping in unsettled:
            if stopping.watch.choice is not None:
                conflicts.check_monitors(self._trainer, stopping)
        self._obey()

    def end(self) -> None:
        """Not in ``on_train_end``: stock averaging writes there, and a finished run skips it."""
        if self._has_ended:
            return
        trainer, engine = self._trainer, self.engine
        callbacks = internals.callbacks_of(trainer)
        # Each step is taken even if one before it fails, as printing does on a full disk.
        with uninterrupted(), ExitStack() as later:
            self._has_ended = True
            later.callback(self.patches.close)
            is_averaged = any(is_lightnings(x, "WeightAveraging") for x in callbacks)
            is_restored = engine.restore(is_averaged=is_averaged)
            # After an exception the other ranks may be gone, and checking and saving wait for them.
            is_complete = trainer.world_size == 1 or not trainer.interrupted
            if restored := engine.restoring if is_restored and is_complete else None:
                later.callback(self._save_best, restored)
            later.callback(engine.finish)
            if is_restored:
                internals.drop_stock_averages(trainer)
            if restored:
                self._verify_and_calibrate(restored)

    def end_after(self, exception: BaseException, later_callbacks: list[Any]) -> None:
        """Checkpoints taken on exception are for resuming, so they go before the restore."""
        trainer, restoring = self._trainer, self.engine.restoring
        first = later_callbacks if restoring and restoring.has_weights else []
        with uninterrupted():
            try:
                for other in first:
                    other.on_exception(trainer, trainer.lightning_module, exception)
            finally:
                try:
                    self.end()
                except Exception as error:  # it must not hide the first
                    self.host.output.warn(f"The callbacks could not finish the failed fit: {error}")
            for other in first:
                patches.skip_once(other, "on_exception")

    def _obey(self) -> None:
        if self.engine.should_stop:
            self._trainer.should_stop = True

    def _logged_in_this_step(self, like: str) -> Tensor | None:
        logged = internals.logged_in_this_step(self._trainer)
        twin = names.training_twin(like, logged)
        return None if twin is None else as_scalar(logged[twin])

    def _verify_and_calibrate(self, stopping: Stopping) -> None:
        # The Trainer has moved the module to the CPU by now.
        module = self._trainer.lightning_module
        home = module.device
        with ExitStack() as stack:
            if home != self.host.device and not shards.is_spread(module):
                stack.callback(module.to, home)
                module.to(self.host.device)
            stopping.verify()
            self.engine.calibrate()

    def _save_best(self, stopping: Stopping) -> None:
        if self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        try:
            best_checkpoint.save(self._trainer)
        except OSError as error:
            if self._trainer.world_size > 1:  # the other ranks are waiting for this one to save
                raise
            stopping.warn(
                f"the model holds the best weights, but they could not be saved ({error}). Pass "
                "the model to trainer.test(), and give trainer.save_checkpoint() another place."
            )


def _without_epoch_twins(values: dict[str, float]) -> dict[str, float]:
    """Lightning also files a value logged per step under ``name_epoch``."""

    def is_twin(key: str) -> bool:
        name = names.split_loader(key)[0]
        return name.endswith("_epoch") and name.removesuffix("_epoch") + key[len(name) :] in values

    return {key: value for key, value in values.items() if not is_twin(key)}
