"""Sets the weight decay of optimisers' parameter groups for the length of a fit."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import optim

from overfit_lightning.callbacks import shards
from overfit_lightning.callbacks.decay_exemption import DecayExemption, Group, biases_and_norms

# Ceilings on the coefficient, which keep a low learning rate from being swamped.
_MAX_DECOUPLED, _MAX_L2 = 3.0, 0.03
_DIVIDE_THE_DECAY = (optim.Adam, optim.NAdam, optim.RAdam, optim.Adamax, optim.RMSprop)
_UNKNOWN_SHRINKAGE = (optim.Adagrad, optim.Adadelta, optim.ASGD)


@dataclass(frozen=True)
class GroupChoice:
    """Which groups to steer, and how.

    Attributes:
        needs_base: Leave out those built without decay, since a multiple of it is wanted.
        always_spare: Keep biases and norms apart even in groups built with decay.
    """

    optimizers: tuple[int, ...] | None = None
    groups: tuple[int | str, ...] | None = None
    needs_base: bool = False
    always_spare: bool = False


class DecayKnob:
    """Holds some groups. ``known`` has the first decay of those whose decay has moved since."""

    def __init__(self, trainer: Trainer, choice: GroupChoice, known: dict[str, float]) -> None:
        self.choice = choice
        self.groups: dict[str, tuple[optim.Optimizer, Group]] = {}
        self.bases: dict[str, float] = {}
        self.unsupported: list[str] = []
        self._exemptions: list[DecayExemption] = []
        self._layout = [(o, o.param_groups, len(o.param_groups)) for o in trainer.optimizers]
        shards.reshard(trainer.lightning_module)
        spared = biases_and_norms(trainer.lightning_module)
        for position, optimizer in enumerate(trainer.optimizers):
            if choice.optimizers is None or position in choice.optimizers:
                self._add(position, optimizer, choice, known, spared)

    @property
    def spares(self) -> bool:
        return bool(self._exemptions)

    def is_stale(self, trainer: Trainer) -> bool:
        """Fine-tuning callbacks add groups, and some modules rebuild their optimisers."""
        optimizers = trainer.optimizers
        if len(optimizers) != len(self._layout):
            return True
        for now, (optimizer, groups, length) in zip(optimizers, self._layout, strict=True):
            if now is not optimizer or now.param_groups is not groups or len(groups) != length:
                return True
        return False

    def set_spared(self, share: float) -> None:
        """Leave the spared parameters this share of the decay that their group was built with."""
        for exemption in self._exemptions:
            exemption.share = share

    def coefficient(self, name: str, shrink: float, peak_rate: float) -> float:
        """The decay that takes about ``shrink`` off the weights in a step at the peak rate."""
        optimizer, group = self.groups[name]
        if not shrink or not peak_rate or isinstance(optimizer, _UNKNOWN_SHRINKAGE):
            return 0.0
        if isinstance(optimizer, optim.SGD):
            momentum = group.get("max_momentum") or group["momentum"]
            return min(shrink * (1 - min(momentum, 0.99)) / peak_rate, _MAX_L2)
        if group.get("decoupled_weight_decay") is False and not self.bases[name]:
            group["decoupled_weight_decay"] = True  # with no decay so far, nothing else changes
        decoupled = min(shrink / peak_rate, _MAX_DECOUPLED)
        is_adamw = isinstance(optimizer, optim.AdamW) or group.get("decoupled_weight_decay")
        if is_adamw or not isinstance(optimizer, _DIVIDE_THE_DECAY):
            return decoupled
        return min(decoupled * _gradient_size(optimizer, group), _MAX_L2)

    def release(self) -> None:
        for exemption in self._exemptions:
            exemption.remove()

    def _add(
        self,
        position: int,
        optimizer: optim.Optimizer,
        choice: GroupChoice,
        known: dict[str, float],
        spared: set[int],
    ) -> None:
        if "weight_decay" not in optimizer.param_groups[0]:
            self.unsupported.append(f"optimiser {position} ({type(optimizer).__name__})")
            return
        groups = {
            f"optimiser {position} group {index}": (index, group)
            for index, group in enumerate(optimizer.param_groups)
        }
        built = {n: known.get(n, float(group["weight_decay"])) for n, (_, group) in groups.items()}
        decays, mixed = any(built.values()), []
        for name, (index, group) in groups.items():
            if choice.groups is not None and not labels_of(index, group) & set(choice.groups):
                continue
            sparing = choice.always_spare or not decays
            kinds = {sparing and id(parameter) in spared for parameter in group["params"]}
            if kinds == {True} or not (built[name] or not (decays or choice.needs_base)):
                continue
            self.groups[name], self.bases[name] = (optimizer, group), built[name]
            if True in kinds:
                mixed.append((group, built[name]))
        if mixed:
            self._exemptions.append(DecayExemption(optimizer, mixed, spared))


def labels_of(index: int, group: Group) -> set[int | str]:
    return {index, group.get("name", index)}


def peak_rate(optimizer: optim.Optimizer) -> float:
    """The highest learning rate of any group. Slower groups then shrink more slowly too."""
    keys = ("lr", "initial_lr", "max_lr")
    return max(float(group.get(key) or 0) for group in optimizer.param_groups for key in keys)


def _gradient_size(optimizer: optim.Optimizer, group: Group) -> float:
    """What an adaptive optimiser divides an L2 term by, on average."""
    sizes = []
    for parameter in group["params"]:
        state: dict[str, Any] = optimizer.state.get(parameter, {})
        if (squares := state.get("exp_avg_sq", state.get("square_avg"))) is not None:
            sizes.append(shards.whole(squares).float().sqrt().mean())
        elif "exp_inf" in state:
            sizes.append(shards.whole(state["exp_inf"]).float().mean())
    return float(torch.stack(sizes).median()) if sizes else 0.0
