"""The callback that stops the fit and hands back the best weights."""

from typing import Any

from overfit_lightning.callbacks.watching import WatchingCallback
from overfit_lightning.curves.arguments import require_count, require_switches
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import Mode
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.rule_runner import RuleLike, require_rule
from overfit_lightning.engine.stopping import Stopping, StopSettings


class DivergenceEarlyStopping(WatchingCallback[Stopping]):
    """Stops when more training will not help, and leaves the best weights in the model.

    Args:
        monitor: The validation metric to watch. By default, the loss.
        mode: ``"min"`` or ``"max"``; inferred where the name or the metric leaves no doubt.
        rule: One of ``ol.rules``, or a function that takes the :class:`History` and returns
            true, or a reason, to stop. By default ``Forecast()``, with half its tolerance
            beside an ``AutoRegularizer``.
        restore_best_weights: Keep a copy of the best weights on the CPU, and load it when the
            fit ends, for whatever reason.
        warmup: The first validation checks, during which the rule cannot stop the run. None of
            them is the best once there is a later one.
        check_finite: Stop when the metric or the loss is not finite, even in the warm-up.
        verbose: Print which metric was chosen, why the run stopped and what was restored.
    """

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
        require_switches(restore_best_weights=restore_best_weights, check_finite=check_finite)
        self.rule, self.restore_best_weights = rule, restore_best_weights
        self.warmup, self.check_finite = warmup, check_finite
        super().__init__(monitor, mode, verbose)

    @property
    def history(self) -> History:
        """The checks that the rule has seen."""
        return self.part.history

    @property
    def best_score(self) -> float | None:
        """The score of the best weights, after any calibration by ``AutoRegularizer``."""
        return self.part.best_score

    @property
    def best_epoch(self) -> int | None:
        return self.history.best_epoch

    @property
    def reason(self) -> str | None:
        """Why this callback stopped the fit, or ``None`` if it did not."""
        return self.part.reason

    @property
    def stopped_epoch(self) -> int | None:
        """The epoch in which it did, counted from 0."""
        return self.part.stopped_epoch

    @property
    def plan(self) -> Plan:
        """What the rule was told of the run's length and learning rates."""
        return self.part.plan

    def succeeds(self, key: str, state: dict[str, Any]) -> bool:
        """It takes over the best weights of a run that was stopping by another rule."""
        if not str(key).startswith(f"{type(self).__qualname__}{{"):
            return False
        is_same_metric = self.monitor in (state["settings"]["monitor"], state["history"]["name"])
        return is_same_metric and self.mode in (None, state["history"]["mode"])

    def _identity(self) -> dict[str, Any]:
        return self._new_part().identity

    def _new_part(self) -> Stopping:
        settings = StopSettings(
            self.rule, self.restore_best_weights, self.warmup, self.check_finite
        )
        return Stopping(self._new_watch(), settings)
