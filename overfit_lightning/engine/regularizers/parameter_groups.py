"""Chooses the optimisers' parameter groups that a weight decay acts on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.optim import Optimizer

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.layers import biases_and_norms
from overfit_lightning.engine.patterns import listed
from overfit_lightning.engine.regularizers.regularizer import Regularizer
from overfit_lightning.engine.weights import shards

Group = dict[str, Any]


@dataclass(frozen=True)
class GroupChoice:
    """Positions of optimisers, and positions or ``"name"`` entries of groups. ``None`` is all."""

    optimizers: tuple[int, ...] | None = None
    groups: tuple[int | str, ...] | None = None


class ChosenGroup(NamedTuple):
    """``is_among_decayed`` says that some group of its optimiser was built with decay."""

    optimizer: Optimizer
    group: Group
    is_among_decayed: bool


class GroupRegularizer(Regularizer):
    """Holds groups by name. One built without decay beside one with it is meant to stay exempt."""

    name = "weight_decay"

    def __init__(self, choice: GroupChoice) -> None:
        super().__init__()
        self._choice = choice
        self._groups: dict[str, ChosenGroup] = {}
        self._spared: set[int] = set()
        self._is_sparing = False
        self._layout: list[tuple[Optimizer, list[Group], int]] = []

    def attach(self, host: Host, own: dict[str, float]) -> None:
        self._require_choice_exists(host.optimizers)
        shards.reshard(host.model)
        self._spared = biases_and_norms(host.model)
        self._layout = [(x, x.param_groups, len(x.param_groups)) for x in host.optimizers]
        choice, self._groups = self._choice, {}
        for position, optimizer in enumerate(host.optimizers):
            if choice.optimizers is not None and position not in choice.optimizers:
                continue
            groups = {
                f"optimiser {position} group {index}": (index, group)
                for index, group in enumerate(optimizer.param_groups)
            }
            for name, (_, group) in groups.items():
                self.own[name] = own.setdefault(name, float(group.get("weight_decay") or 0))
            decays = any(own[name] for name in groups)
            for name, (index, group) in groups.items():
                is_named = choice.groups is None or _labels(index, group) & set(choice.groups)
                if is_named and (own[name] or not decays):
                    self._groups[name] = ChosenGroup(optimizer, group, decays)

    def detach(self) -> None:
        super().detach()
        self._groups, self._layout = {}, []

    def is_stale(self, host: Host) -> bool:
        """Fine-tuning callbacks add groups, and some modules rebuild their optimisers."""
        optimizers = host.optimizers
        if len(optimizers) != len(self._layout):
            return True
        for now, (optimizer, groups, length) in zip(optimizers, self._layout, strict=True):
            if now is not optimizer or now.param_groups is not groups or len(groups) != length:
                return True
        return False

    def claims(self) -> set[str]:
        return set(self._groups)

    def describe(self) -> str:
        return listed(self._groups) + " (sparing biases and norms)" * self._is_sparing

    def _require_choice_exists(self, optimizers: list[Optimizer]) -> None:
        if unknown := [at for at in self._choice.optimizers or () if at >= len(optimizers)]:
            raise ValueError(
                f"WeightDecayScheduler: there is no optimiser {unknown[0]}; "
                f"the module has {len(optimizers)}, counted from 0."
            )
        labels = {x for o in optimizers for p in enumerate(o.param_groups) for x in _labels(*p)}
        if unmatched := [group for group in self._choice.groups or () if group not in labels]:
            raise ValueError(
                f"WeightDecayScheduler: no group is {unmatched[0]!r}. "
                f"Found {describe_groups(optimizers)}."
            )


def describe_groups(optimizers: list[Optimizer]) -> str:
    def describe(index: int, group: Group) -> str:
        return f"{group.get('name', index)!r} (decay {group.get('weight_decay', 'not supported')})"

    return "; ".join(
        f"{type(optimizer).__name__} {position} with groups "
        + ", ".join(describe(*pair) for pair in enumerate(optimizer.param_groups))
        for position, optimizer in enumerate(optimizers)
    )


def _labels(index: int, group: Group) -> set[int | str]:
    return {index, group.get("name", index)}
