"""The callback that stops the fit and hands back the best weights."""

from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks import best_weights, conflicts, run_length, shards
from overfit_lightning.callbacks.base import (
    callbacks_like,
    callbacks_of,
    is_a,
    refuse_sharding,
    skip_once,
)
from overfit_lightning.callbacks.best_weights import Weights
from overfit_lightning.callbacks.gap_monitor import GapMonitor
from overfit_lightning.callbacks.interrupts import uninterrupted
from overfit_lightning.callbacks.rate_plan import plan_of
from overfit_lightning.callbacks.steerer import Steerer
from overfit_lightning.callbacks.stored import packed_columns
from overfit_lightning.callbacks.watcher import Reading, Watcher
from overfit_lightning.curves.arguments import require_count
from overfit_lightning.curves.forecast import Forecast
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import Mode
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.referee import Referee, RuleLike, describe_rule, require_rule

# A steered run goes on gaining slowly, for longer than those the forecast was fitted to.
STEERED_TOLERANCE = 0.001


class DivergenceEarlyStopping(Watcher):
    """Stops when more training will not help, and leaves the best weights in the model.

    Args:
        monitor: The validation metric to watch. By default, the loss.
        mode: ``"min"`` or ``"max"``; inferred where the name or the metric leaves no doubt.
        rule: One of ``ol.rules``, or a function that takes the :class:`History` and returns
            true, or a reason, to stop. By default ``Forecast()``, with half its tolerance
            beside an ``AutoRegularizer``.
        restore_best_weights: Keep a copy of the best weights on the CPU, and load it when the
            fit ends, for whatever reason.
        warmup: The first validation checks, during which the rule cannot stop the run.
        check_finite: Stop when the metric or the loss is not finite, even in the warm-up.
        verbose: Print which metric was chosen, why the run stopped and what was restored.

    Attributes:
        reason: Why this callback stopped the fit, or ``None`` if it did not.
        stopped_epoch: The epoch in which it did, counted from 0, or ``None``.
        plan: What the rule was told of the run's length and learning rates.
    """

    _LIVE: ClassVar[tuple[str, ...]] = (*Watcher._LIVE, "_candidate")
    _candidate: Weights | None

    def __init__(
        self,
        monitor: str | None = None,
        mode: Mode | None = None,
        rule: RuleLike | None = None,
        restore_best_weights: bool = True,
        *,
        warmup: int = 0,
        check_finite: bool = True,
        verbose: bool = True,
    ) -> None:
        require_rule(rule)
        require_count("warmup", warmup, minimum=0)
        self.rule, self.restore_best_weights = rule, restore_best_weights
        self.warmup, self.check_finite = warmup, check_finite
        super().__init__(monitor, mode, verbose)

    @property
    def history(self) -> History:
        """The checks that the rule has seen."""
        return self._referee.history

    @property
    def best_score(self) -> float | None:
        return self.history.best_value

    @property
    def best_epoch(self) -> int | None:
        return self.history.best_epoch

    def _identity(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "mode": self.mode, "rule": describe_rule(self.rule)}

    def _reset(self) -> None:
        super()._reset()
        self.reason: str | None = None
        self.stopped_epoch: int | None = None
        self._is_steered = False
        self._referee = self._new_referee(History())
        self.plan = Plan()
        self._restores = self.restore_best_weights
        self._may_swap = True
        # The best weights or, once the model holds those, the last: a checkpoint saved after
        # the fit can then still resume it exactly.
        self._weights: Weights | None = None
        self._model_holds_best = False

    def _save(self) -> dict[str, Any]:
        return super()._save() | {
            "settings": self._identity(),
            "history": self.history.to_dict(),
            "plan": asdict(self.plan),
            "reason": self.reason,
            "stopped_epoch": self.stopped_epoch,
            "weights": self._weights,
            "model_holds_best": self._model_holds_best,
        }

    def _results(self) -> dict[str, Any]:
        return self.state_dict() | {"weights": None, "model_holds_best": False}

    def _for_checkpoint(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
        weights = shards.gathered(state["weights"], trainer)
        return {"weights": weights, "history": packed_columns(state["history"])}

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        history = History.from_dict(state["history"])
        self.plan, self._referee = Plan(**state["plan"]), self._new_referee(history)
        self._referee.catch_up(history, self.plan)
        # A stop binds only the rule that made it, so a more patient one can go on.
        binds = state["settings"] == self._identity()
        self.reason = state["reason"] if binds else None
        self.stopped_epoch = state["stopped_epoch"] if binds else None
        self._weights, self._model_holds_best = state["weights"], state["model_holds_best"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._is_steered = any(
                other._is_watching() for other in callbacks_like(trainer, Steerer)
            )
        if stage != "fit" or not self._restores:
            return
        advice = "Pass restore_best_weights=False, and use ModelCheckpoint(monitor=...)."
        refuse_sharding(trainer, "DivergenceEarlyStopping", advice)
        first = next(peer for peer in self._peers(trainer) if peer.restore_best_weights)
        if first is not self:
            self._restores = False
            self._warn(
                trainer,
                f"only the first stopper, on {first.monitor or 'the loss'}, restores its best "
                "weights. Pass restore_best_weights=False to the others.",
            )
        elif conflict := conflicts.unscored_average(trainer):
            self._warn(trainer, conflict)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take over the best weights of a run that was stopping by another rule."""
        states = checkpoint["callbacks"]
        claimed = {peer.state_key for peer in self._peers(trainer)}
        for key, state in states.items() if self.state_key not in states else ():
            if str(key).startswith(f"{type(self).__qualname__}{{") and key not in claimed:
                same_metric = self.monitor in (
                    state["settings"]["monitor"],
                    state["history"]["name"],
                )
                if same_metric and self.mode in (None, state["history"]["mode"]):
                    self.load_state_dict(state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.plan = plan_of(trainer)
        self._weights = self._weights and shards.spread_like(self._weights, pl_module)
        self._may_swap = best_weights.may_swap_after_scoring(trainer, pl_module)
        if self._model_holds_best:
            self._exchange(pl_module)
        if not self._restores:
            self._weights = None
        if self.reason and run_length.may_stop(trainer, at_epoch_end=False):
            self._say(trainer, "this run had stopped already. To go on, resume with another rule.")
            trainer.should_stop = True
        else:
            self.reason = self.stopped_epoch = None

    def _after_first_batch(self, pl_module: LightningModule) -> None:
        # Lightning's averaged weights are swapped out again before their score is known.
        if self._restores and self._may_swap:
            self._candidate = best_weights.copy_weights(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Whatever their order in the Trainer, these go first; each check counts only once.
        for other in (*callbacks_like(trainer, GapMonitor), *callbacks_like(trainer, Steerer)):
            other._end_check(trainer, pl_module)
        super().on_validation_end(trainer, pl_module)
        self._candidate = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        finish = partial(super().on_exception, trainer, pl_module, exception)
        if self._stage != "fit" or self._weights is None:
            finish()
            return
        # Checkpoints taken on exception are for resuming and need the latest state, so they go
        # first. One may fail, as on a full disk.
        later = callbacks_of(trainer)[callbacks_of(trainer).index(self) + 1 :]
        try:
            for other in later:
                other.on_exception(trainer, pl_module, exception)
        finally:
            finish()
        for other in later:
            skip_once(other, "on_exception")

    def _on_first_check(self, trainer: Trainer, key: str, mode: Mode) -> None:
        self._referee = self._new_referee(History(mode=mode, name=key, train_source="running"))
        for conflict in conflicts.other_metrics(trainer, key, mode, (key, self.monitor)):
            self._warn(trainer, conflict)

    def _on_check(self, trainer: Trainer, pl_module: LightningModule, reading: Reading) -> None:
        check, history = reading.check, self.history
        for monitor in callbacks_like(trainer, GapMonitor):
            measured = monitor.histories.get(history.name)
            if measured and measured.steps[-1] == check.step:
                check = check._replace(train=measured.train[-1])
                history.train_source = measured.train_source
                break
        reason = self._referee.add(check, self.plan)
        if history.is_finite_at(-1) and any(
            other.is_rescuing for other in callbacks_like(trainer, Steerer)
        ):
            reason = None
        # A user's rule might consult a clock or a random number.
        reason = trainer.strategy.broadcast(reason)
        if self._restores and history.best_index == len(history) - 1:
            self._weights = None  # freed before the next copy is made
            self._weights = self._candidate or best_weights.copy_weights(pl_module)
            best_weights.announce(trainer, restored=False)
        acts = run_length.may_stop(trainer, at_epoch_end=trainer.is_last_batch)
        if reason and acts and not self.reason:
            self.reason, self.stopped_epoch = reason, trainer.current_epoch
            trainer.should_stop = True

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in on_train_end: averaging writes there, and a finished run resumed skips it.
        # And before any message, since printing fails too on a full disk.
        restored = self._restores and self._restore(trainer, pl_module)
        if self.reason:
            self._say(trainer, f"stopped in epoch {self.stopped_epoch}: {self.reason}.")
        if not restored:
            return
        averaged = any(is_a(x, "WeightAveraging", "WeightAverager") for x in callbacks_of(trainer))
        self._say(
            trainer,
            f"restored the {'averaged ' * averaged}weights from {self._best_place()} "
            f"({self.history.name} {self.best_score:.4g}).",
        )
        # After an exception the other ranks may be gone, and saving waits for them.
        ranks_alive = trainer.world_size == 1 or not trainer.interrupted
        if ranks_alive and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._save_best(trainer)

    def _restore(self, trainer: Trainer, module: LightningModule) -> bool:
        if self._weights is None:
            if self.history and not trainer.interrupted:
                self._warn(trainer, "no best weights were kept, so the model has its last ones.")
            return False
        try:
            if not self._model_holds_best:
                self._exchange(module)
        except best_weights.WeightsDoNotFitError as error:
            self._warn(
                trainer,
                f"the model keeps its last weights, because {error}. Those from "
                f"{self._best_place()} are in this callback's state_dict()['weights'].",
            )
            return False
        best_weights.drop_running_averages(trainer)
        best_weights.announce(trainer, restored=True)
        return True

    def _save_best(self, trainer: Trainer) -> None:
        try:
            best_weights.save_as_best_checkpoint(trainer)
        except OSError as error:
            if trainer.world_size > 1:  # the other ranks are waiting for this one to save
                raise
            self._warn(
                trainer,
                f"the model holds the best weights, but they could not be saved ({error}). Pass "
                "the model to trainer.test(), and give trainer.save_checkpoint() another place.",
            )

    def _best_place(self) -> str:
        assert self.history.best_index is not None
        return self.history.locate(self.history.best_index)

    @uninterrupted()
    def _exchange(self, module: LightningModule) -> None:
        assert self._weights is not None
        self._weights = best_weights.exchange_weights(module, self._weights)
        self._model_holds_best = not self._model_holds_best

    def _new_referee(self, like: History) -> Referee:
        rule = Forecast(STEERED_TOLERANCE) if self.rule is None and self._is_steered else self.rule
        return Referee(rule, like, warmup=self.warmup, check_finite=self.check_finite)
