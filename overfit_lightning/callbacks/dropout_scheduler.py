"""The callback that moves dropout rates along a schedule."""

from dataclasses import asdict
from typing import Any

from overfit_lightning.callbacks.scheduler import Scheduler
from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.curves.schedules import ScheduleLike
from overfit_lightning.engine.adaptation import Adaptation
from overfit_lightning.engine.measure.watch import MetricWatch
from overfit_lightning.engine.patterns import Patterns, Selection
from overfit_lightning.engine.regularizers.dropout import Dropout
from overfit_lightning.engine.regularizers.toolkit import Toolkit
from overfit_lightning.engine.run_length import Interval
from overfit_lightning.engine.scheduling import SettingSchedule


class DropoutScheduler(Scheduler):
    """Sets the model's dropout rates from a schedule.

    It reaches every ``nn.Dropout*`` kind, the rates of attention blocks and stacked RNNs, and
    DropPath. Under ``torch.compile`` an ``nn.Dropout`` follows the schedule exactly with one
    compilation; other rates are compiled in as constants, so they follow it in four levels.

    Args:
        schedule: One of ``ol.schedules``, a number, a ``{count: value}`` dict, or a function
            of the count.
        interval: The unit of the count: ``"epoch"``, or optimiser ``"step"``.
        include: Glob patterns on module names, such as ``"encoder.*"``. A match takes in
            everything inside that module. By default, all.
        exclude: Patterns to leave alone.
        relative: Multiply each layer's own rate by the schedule instead of replacing it.
        compiled: Whether the layers run compiled. By default this is read off the module.
        verbose: Print which layers were found.
    """

    def __init__(
        self,
        schedule: ScheduleLike | Adaptive,
        interval: Interval = "epoch",
        *,
        include: Patterns = "*",
        exclude: Patterns = (),
        relative: bool = False,
        compiled: bool | None = None,
        verbose: bool = True,
    ) -> None:
        require_choice("compiled", compiled, True, False, None)
        self.selection, self.compiled = Selection.of(include, exclude), compiled
        super().__init__(schedule, interval, relative, verbose)

    def _identity(self) -> dict[str, Any]:
        return asdict(self.selection)

    def _new_part(self) -> Adaptation | SettingSchedule:
        if isinstance(policy := self.schedule, Adaptive):
            dropout = Dropout(self.selection, "least", self.compiled)
            watch = MetricWatch(policy.monitor, policy.mode)
            return Adaptation(policy, watch, Toolkit(dropout=dropout), "dropout")
        dropout = Dropout(self.selection, "factor" if self.relative else "rate", self.compiled)
        return SettingSchedule(dropout, policy, self.interval)
