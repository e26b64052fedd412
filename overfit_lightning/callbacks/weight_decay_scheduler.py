"""The callback that moves weight decay along a schedule."""

from collections.abc import Sequence
from typing import Any

from overfit_lightning.callbacks.scheduler import Scheduler
from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.arguments import require_count
from overfit_lightning.curves.schedules import ScheduleLike
from overfit_lightning.engine.adaptation import Adaptation
from overfit_lightning.engine.measure.watch import MetricWatch
from overfit_lightning.engine.regularizers.decay import Decay
from overfit_lightning.engine.regularizers.optimizer_decay import OptimizerDecay
from overfit_lightning.engine.regularizers.parameter_groups import GroupChoice
from overfit_lightning.engine.regularizers.toolkit import Toolkit
from overfit_lightning.engine.run_length import Interval
from overfit_lightning.engine.scheduling import SettingSchedule


class WeightDecayScheduler(Scheduler):
    """Sets the weight decay of the optimisers' parameter groups from a schedule.

    In an optimiser where some group decays, the groups built with none stay exempt. In one
    built with no decay at all, everything decays but biases and normalisation layers.
    ``Adaptive()`` leaves the groups alone, and adds decay as ``AutoRegularizer`` does.

    Args:
        schedule: One of ``ol.schedules``, a number, a ``{count: value}`` dict, or a function
            of the count.
        interval: The unit of the count: ``"epoch"``, or optimiser ``"step"``.
        optimizers: The positions of the optimisers to steer. By default, all.
        groups: The positions or ``"name"`` entries of the groups to steer. By default, all.
        relative: Multiply each group's own decay by the schedule instead of replacing it.
        verbose: Print which groups were found.
    """

    def __init__(
        self,
        schedule: ScheduleLike | Adaptive,
        interval: Interval = "epoch",
        *,
        optimizers: int | Sequence[int] | None = None,
        groups: int | str | Sequence[int | str] | None = None,
        relative: bool = False,
        verbose: bool = True,
    ) -> None:
        self.optimizers, self.groups = _as_tuple(optimizers), _as_tuple(groups)
        for position in self.optimizers or ():
            require_count("optimizers", position, minimum=0)
        super().__init__(schedule, interval, relative, verbose)

    def _identity(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "groups": self.groups}

    def _new_part(self) -> Adaptation | SettingSchedule:
        choice = GroupChoice(self.optimizers, self.groups)
        if isinstance(policy := self.schedule, Adaptive):
            watch = MetricWatch(policy.monitor, policy.mode)
            return Adaptation(policy, watch, Toolkit(decay=Decay(choice)), "weight_decay")
        return SettingSchedule(OptimizerDecay(choice, self.relative), policy, self.interval)


def _as_tuple(selection: Any) -> tuple[Any, ...] | None:
    if selection is None:
        return None
    return (selection,) if isinstance(selection, int | str) else tuple(selection)
