"""The callback that moves weight decay along a schedule."""

from collections.abc import Sequence
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from overfit_lightning.callbacks.decay_exemption import DecayExemption, biases_and_norms
from overfit_lightning.callbacks.scheduler import Interval, Scheduler
from overfit_lightning.curves.arguments import require_count
from overfit_lightning.curves.schedules import ScheduleLike


class WeightDecayScheduler(Scheduler):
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

    _SETTING = "weight_decay"
    _LIVE: ClassVar[tuple[str, ...]] = ("_steered", "_exemptions", "_layout")
    _steered: list[tuple[str, dict[str, Any]]] | None
    _exemptions: list[DecayExemption] | None
    _layout: list[tuple[Optimizer, list[Any], int]] | None

    def __init__(
        self,
        schedule: ScheduleLike,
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

    def _attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizers = trainer.optimizers
        if unknown := [at for at in self.optimizers or () if at >= len(optimizers)]:
            raise ValueError(
                f"WeightDecayScheduler: there is no optimiser {unknown[0]}; "
                f"the module has {len(optimizers)}, counted from 0."
            )
        self._find_groups(trainer)
        found = "; ".join(
            f"{type(optimizer).__name__} {position} with groups "
            + ", ".join(_describe(*pair) for pair in enumerate(optimizer.param_groups))
            for position, optimizer in enumerate(optimizers)
        )
        labels = {x for o in optimizers for p in enumerate(o.param_groups) for x in _labels(*p)}
        if unmatched := [group for group in self.groups or () if group not in labels]:
            raise ValueError(f"WeightDecayScheduler: no group is {unmatched[0]!r}. Found {found}.")
        if not self._steered:
            hint = " relative=True needs a decay to multiply." if self.relative else ""
            raise ValueError(f"WeightDecayScheduler has nothing to decay. Found {found}.{hint}")
        for position, optimizer in self._chosen(trainer):
            if "weight_decay" not in optimizer.param_groups[0]:
                name = type(optimizer).__name__
                self._warn(trainer, f"optimiser {position} ({name}) has no weight decay to set.")
        sparing = ", sparing biases and norms" if self._exemptions else ""
        self._say(trainer, f"scheduling {', '.join(name for name, _ in self._steered)}{sparing}.")

    def _chosen(self, trainer: Trainer) -> list[tuple[int, Optimizer]]:
        everyone = enumerate(trainer.optimizers)
        return [pair for pair in everyone if self.optimizers is None or pair[0] in self.optimizers]

    def _find_groups(self, trainer: Trainer) -> None:
        self._remove_exemptions()
        self._steered, self._exemptions = [], []
        self._layout = [(o, o.param_groups, len(o.param_groups)) for o in trainer.optimizers]
        spared = biases_and_norms(trainer.lightning_module)
        for position, optimizer in self._chosen(trainer):
            groups = {
                f"optimiser {position} group {index}": (index, group)
                for index, group in enumerate(optimizer.param_groups)
                if "weight_decay" in group
            }
            # What another scheduler has already changed is not how the group was built.
            built = {name: float(group["weight_decay"]) for name, (_, group) in groups.items()}
            for peer in self._peers(trainer):
                built |= {name: base for name, base in peer._bases.items() if name in built}
            decays = any(built.values())
            mixed = []
            for name, (index, group) in groups.items():
                if self.groups is not None and not _labels(index, group) & set(self.groups):
                    continue
                kinds = {id(parameter) in spared for parameter in group["params"]}
                if built[name] or not (decays or self.relative or kinds <= {True}):
                    self._claim(trainer, {name: built[name]})
                    self._steered.append((name, group))
                    if not decays and True in kinds:
                        mixed.append(group)
            if mixed:
                self._exemptions.append(DecayExemption(optimizer, mixed, spared))

    def _advance(self, trainer: Trainer, module: LightningModule) -> None:
        # Fine-tuning callbacks add groups, and some modules rebuild their optimisers.
        if self._layout is not None and not self._has_same_layout(trainer, self._layout):
            self._find_groups(trainer)
            self._apply(trainer)
        super()._advance(trainer, module)

    @staticmethod
    def _has_same_layout(trainer: Trainer, layout: list[tuple[Optimizer, list[Any], int]]) -> bool:
        optimizers = trainer.optimizers
        if len(optimizers) != len(layout):
            return False
        for now, (optimizer, groups, length) in zip(optimizers, layout, strict=True):
            if now is not optimizer or now.param_groups is not groups or len(groups) != length:
                return False
        return True

    def _apply(self, trainer: Trainer) -> None:
        for name, group in self._steered or ():
            group["weight_decay"] = self._target(name, self.value)

    def _remove_exemptions(self) -> None:
        for exemption in self._exemptions or ():
            exemption.remove()

    def _release(self) -> None:
        self._remove_exemptions()
        super()._release()


def _as_tuple(selection: Any) -> tuple[Any, ...] | None:
    if selection is None:
        return None
    return (selection,) if isinstance(selection, int | str) else tuple(selection)


def _labels(index: int, group: dict[str, Any]) -> set[int | str]:
    return {index, group.get("name", index)}


def _describe(index: int, group: dict[str, Any]) -> str:
    return f"{group.get('name', index)!r} (decay {group.get('weight_decay', 'not supported')})"
