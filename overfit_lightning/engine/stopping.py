"""The part that decides when to stop, and which weights to hand back."""

import copy
from dataclasses import asdict, dataclass
from typing import Any

from overfit_lightning.curves.forecast import Forecast
from overfit_lightning.curves.history import History
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.rule_runner import RuleLike, RuleRunner, describe_rule
from overfit_lightning.engine import ranks
from overfit_lightning.engine.closing import Ending
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.measure.metric_choice import MetricChoice
from overfit_lightning.engine.measure.watch import MetricWatch, Reading
from overfit_lightning.engine.part import WatchingPart
from overfit_lightning.engine.patterns import listed
from overfit_lightning.engine.stored_state import packed_columns
from overfit_lightning.engine.weights import shards, sparsity
from overfit_lightning.engine.weights.best import BestWeights
from overfit_lightning.engine.weights.copies import WeightsDoNotFitError
from overfit_lightning.engine.weights.folding import Folding
from overfit_lightning.engine.weights.shards import Weights

# A steered run goes on gaining slowly, for longer than those the forecast was fitted to.
STEERED_TOLERANCE = 0.001
# Pruning that goes on after the last check adds less than this in one round.
_UNSCORED_PRUNING = 0.1


@dataclass(frozen=True)
class StopSettings:
    """As the arguments of ``DivergenceEarlyStopping``."""

    rule: RuleLike | None
    restore_best_weights: bool
    warmup: int
    check_finite: bool


class Stopping(WatchingPart):
    """Runs the rule, and keeps the weights of its best check.

    Attributes:
        reason: Why it stopped the fit, if it did.
        held_reason: Why it would have, had the run reached its least length.
        is_steered: Whether the adaptive policy runs beside it.
        restores: False for all but one of a fit's.
        best: There only while the fit runs, and only if it restores.
    """

    def __init__(self, watch: MetricWatch, settings: StopSettings) -> None:
        self.watch, self._settings = watch, settings
        self.reason: str | None = None
        self.held_reason: str | None = None
        self.stopped_epoch: int | None = None
        self.is_steered, self.restores = False, settings.restore_best_weights
        self.plan = Plan()
        self._other_plans: list[Plan] = []
        self.best: BestWeights | None = None
        self._runner = self._new_runner(History())
        self._sparsity: float | None = None
        self._weights: Weights | None = None
        self._model_holds_best = self._is_averaged = False
        self._problem: str | None = None
        # The step of a best check whose weights were then calibrated, and their score since.
        self._calibrated: list[float] | None = None

    @property
    def history(self) -> History:
        return self._runner.history

    @property
    def is_calibrated(self) -> bool:
        history, best = self.history, self.history.best_index
        return bool(
            self._calibrated and best is not None and history.steps[best] == self._calibrated[0]
        )

    @property
    def best_score(self) -> float | None:
        """That of the weights that are handed back."""
        return (
            self._calibrated[1]
            if self._calibrated and self.is_calibrated
            else self.history.best_value
        )

    @property
    def identity(self) -> dict[str, Any]:
        watch = self.watch
        return {
            "monitor": watch.monitor,
            "mode": watch.mode,
            "rule": describe_rule(self._settings.rule),
        }

    @property
    def has_weights(self) -> bool:
        return (self.best.weights if self.best else self._weights) is not None

    def check_host(self) -> None:
        if self.restores:
            advice = "Pass restore_best_weights=False, and use ModelCheckpoint(monitor=...)."
            self.refuse_hidden_weights(advice)

    def start_with(self, folding: Folding) -> None:
        self.plan, *self._other_plans = (x.continuing(self.plan) for x in self.host.plans())
        if self.restores or self._model_holds_best:
            best = self._take_up(folding)
            if best.model_holds_best:
                best.exchange()
        if not self.restores:
            self.best = None
        self._weights, self._model_holds_best = None, False
        if self.reason and self.host.may_stop(is_at_start=True):
            self.say("this run had stopped already. To go on, resume with another rule.")
        else:
            self.reason = self.stopped_epoch = None

    def start_watching(self, choice: MetricChoice) -> None:
        like = History(mode=choice.mode, name=choice.key, train_source="running")
        self._runner = self._new_runner(like)

    def decide(self, reading: Reading, gap: History | None, pruned: float, must_wait: bool) -> bool:
        """Add a check, and tell whether it is the best.

        Args:
            gap: The same metric with a true training side, if a monitor has that.
            pruned: The sparsity of the weights that were scored.
            must_wait: Something else may yet rescue the run.
        """
        check, history = reading.check, self.history
        if gap and gap.steps[-1] == check.step:
            check = check._replace(train=gap.train[-1])
            history.train_source = gap.train_source
        if history and check.is_finite and any(ranks.gather(self.host, self._is_outdated(pruned))):
            self._runner.forget_earlier()
        while self._other_plans and not self.plan.table.allows(len(history), check.rate):
            self.plan = self._other_plans.pop(0)
        reason = self._runner.add(check, self.plan, must_wait)
        # A user's rule might consult a clock or a random number.
        reason = ranks.of_first_rank(self.host, reason)
        if is_best := history.best_index == len(history) - 1:
            self._sparsity = pruned
        self.held_reason = reason
        if self.host.may_stop():
            self.stop()
        self._publish()
        return is_best

    def stop(self) -> None:
        if self.held_reason and not self.reason:
            self.reason, self.stopped_epoch = self.held_reason, self.host.epoch
        self.held_reason = None

    def restore(self, folding: Folding, pruned: float, is_averaged: bool) -> bool:
        """Put the best weights in the model, and tell whether that was done.

        It prints nothing, since printing fails too on a full disk.
        """
        self._is_averaged = is_averaged
        self._problem = self._put_in_model(folding)
        if self.best is None or not self.best.model_holds_best:
            return False
        if self._sparsity is not None and pruned > self._sparsity + _UNSCORED_PRUNING:
            self._problem = (
                f"the model was pruned to {pruned:.0%} after its last validation, and the best "
                f"weights only to {self._sparsity:.0%}. Prune it again, or validate after pruning."
            )
        return True

    def note_calibration(self, score: float) -> None:
        assert self.history.best_index is not None
        self._calibrated = [self.history.steps[self.history.best_index], score]

    def finish(self, ending: Ending) -> dict[str, str]:
        self._publish()
        lines = {}
        if self.reason:
            lines["Stopped"] = f"in epoch {self.stopped_epoch}, because {self.reason}."
        if self.best is not None and self.best.model_holds_best:
            score = f"{self.history.name} {self.best_score:.4g}"
            kind = "averaged " * self._is_averaged
            kind = f"{kind}and calibrated ".removeprefix("and ") if self.is_calibrated else kind
            lines["Restored"] = f"the {kind}weights from {self._place()} ({score})."
        if self._problem:
            self.warn(self._problem)
        return lines

    def ending(self) -> Ending | None:
        """Which weights the model holds, if they are this part's best."""
        history = self.history
        if self.best is None or not self.best.model_holds_best or history.best_index is None:
            return None
        return Ending(history.steps[history.best_index], history.name)

    def verify(self) -> None:
        """Check that the restored model predicts what it did. Call it on every rank."""
        assert self.best is not None
        history, best = self.history, self.best_score
        # After a Ctrl-C nobody wants to wait for a validation.
        score = None if best is None or self.host.interrupted else (history.name, best)
        try:
            put_back = self.best.reproduce(score)
        except NotIsolatedError as error:
            self.say(f"the restored weights were not checked, because {error}.")
            return
        if put_back is None:
            self.warn(
                f"the restored model does not predict what it did in {self._place()}, so it may "
                "not give that score. It depends on something outside its state_dict(). "
                "Keep that in a buffer, or in get_extra_state()."
            )
        elif put_back:
            self.warn(
                f"also put back {listed(put_back)}, which the best score needs and checkpoints "
                "lack. Keep such values in buffers."
            )

    def release(self) -> None:
        if self.best is not None:
            self.best.stop_recording()
            self._weights, self._model_holds_best = self.best.weights, self.best.model_holds_best
        self.best = None
        super().release()

    def state_dict(self) -> dict[str, Any]:
        weights, model_holds_best = self._weights, self._model_holds_best
        if self.best is not None:
            self.best.account_for_changes()
            weights, model_holds_best = self.best.weights, self.best.model_holds_best
        return super().state_dict() | {
            "settings": self.identity,
            "history": self.history.to_dict(),
            "comparable_from": self._runner.comparable_from,
            "sparsity": self._sparsity,
            "calibrated": self._calibrated,
            "plan": asdict(self.plan),
            "reason": self.reason,
            "held_reason": self.held_reason,
            "stopped_epoch": self.stopped_epoch,
            "weights": weights,
            "model_holds_best": model_holds_best,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        history = History.from_dict(state["history"])
        self.plan, self._runner = Plan(**state["plan"]), self._new_runner(history)
        self._runner.catch_up(history, self.plan, state["comparable_from"])
        # A stop binds only the rule that made it, so a more patient one can go on.
        binds = state["settings"] == self.identity
        self.reason, self.held_reason, self.stopped_epoch = (
            state[name] if binds else None for name in ("reason", "held_reason", "stopped_epoch")
        )
        # A copy, since a module may take over the checkpoint's tensors, which these can share.
        self._weights = copy.deepcopy(state["weights"])
        self._model_holds_best = state["model_holds_best"]
        self._sparsity, self._calibrated = state["sparsity"], state["calibrated"]

    def for_checkpoint(self, state: dict[str, Any], is_first_rank: bool) -> dict[str, Any]:
        weights = shards.gathered(state["weights"], is_first_rank)
        return {"weights": weights, "history": packed_columns(state["history"])}

    def results(self) -> dict[str, Any]:
        return self.state_dict() | {"weights": None, "model_holds_best": False}

    def _take_up(self, folding: Folding) -> BestWeights:
        self.best = self.best or BestWeights(
            self.host, folding, self._weights, self._model_holds_best
        )
        return self.best

    def _is_outdated(self, pruned: float) -> bool:
        """Whether the best check is one that the model can or should not return to."""
        is_lost = self.best is not None and self.best.weights is None
        return is_lost or (
            self._sparsity is not None and pruned > self._sparsity + sparsity.NOTABLE
        )

    def _put_in_model(self, folding: Folding) -> str | None:
        if self.best is not None:
            self.best.account_for_changes()
        if not self.has_weights:
            is_expected = not self.history or self.host.interrupted
            return (
                None
                if is_expected
                else "no best weights were kept, so the model has its last ones."
            )
        try:
            # A finished run that is resumed ends without having started.
            if not (best := self._take_up(folding)).model_holds_best:
                best.exchange()
        except WeightsDoNotFitError as error:
            return (
                f"the model keeps its last weights, because {error}. Those from {self._place()} "
                "are in this callback's state_dict()['weights']."
            )
        return None

    def _publish(self) -> None:
        if (score := self.best_score) is not None:
            self.host.output.publish({f"best/{self.history.name}": score})

    def _place(self) -> str:
        assert self.history.best_index is not None
        return self.history.locate(self.history.best_index)

    def _new_runner(self, like: History) -> RuleRunner:
        settings = self._settings
        is_default = settings.rule is None and self.is_steered
        rule = Forecast(STEERED_TOLERANCE) if is_default else settings.rule
        return RuleRunner(rule, like, warmup=settings.warmup, check_finite=settings.check_finite)
