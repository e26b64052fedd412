"""The callback that moves weight decay along a schedule."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks.decay_knob import GroupChoice, labels_of
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.callbacks.steerer import Steerer
from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.arguments import require_count
from overfit_lightning.curves.schedules import ScheduleLike


class WeightDecayScheduler(Steerer):
    """Sets the weight decay of the optimisers' parameter groups from a schedule.

    In an optimiser where some group decays, the groups built with none stay exempt. In one
    built with no decay at all, everything decays but biases and normalisation layers.

    Args:
        schedule: One of ``ol.schedules``, a number, a ``{count: value}`` dict, or a function
            of the count.
        interval: The unit of the count: ``"epoch"``, or optimiser ``"step"``.
        optimizers: The positions of the optimisers to steer. By default, all.
        groups: The positions or ``"name"`` entries of the groups to steer. By default, all.
        relative: Multiply each group's own decay by the schedule instead of replacing it.
        verbose: Print which groups were found.
    """

    _NAME = "weight_decay"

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

    def _attach(self, trainer: Trainer, module: LightningModule) -> None:
        optimizers = trainer.optimizers
        if unknown := [at for at in self.optimizers or () if at >= len(optimizers)]:
            raise ValueError(
                f"WeightDecayScheduler: there is no optimiser {unknown[0]}; "
                f"the module has {len(optimizers)}, counted from 0."
            )
        found = "; ".join(
            f"{type(optimizer).__name__} {position} with groups "
            + ", ".join(_describe(*pair) for pair in enumerate(optimizer.param_groups))
            for position, optimizer in enumerate(optimizers)
        )
        labels = {x for o in optimizers for p in enumerate(o.param_groups) for x in labels_of(*p)}
        if unmatched := [group for group in self.groups or () if group not in labels]:
            raise ValueError(f"WeightDecayScheduler: no group is {unmatched[0]!r}. Found {found}.")
        knob = self._take_decay(trainer, GroupChoice(self.optimizers, self.groups, self.relative))
        if not knob.groups:
            hint = " relative=True needs a decay to multiply." if self.relative else ""
            raise ValueError(f"WeightDecayScheduler has nothing to decay. Found {found}.{hint}")
        for name in knob.unsupported:
            self._warn(trainer, f"{name} has no weight decay to set.")


def _as_tuple(selection: Any) -> tuple[Any, ...] | None:
    if selection is None:
        return None
    return (selection,) if isinstance(selection, int | str) else tuple(selection)


def _describe(index: int, group: dict[str, Any]) -> str:
    return f"{group.get('name', index)!r} (decay {group.get('weight_decay', 'not supported')})"
