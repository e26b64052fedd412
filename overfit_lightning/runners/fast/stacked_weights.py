"""The weights of a stack, and the members' own optimisers put to work on slices of them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.utils._pytree import tree_map_only

from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.python_state import NotStackable
from overfit_lightning.runners.fast.steps import clip, fuse
from overfit_lightning.runners.job import settings_key

# These treat each weight by itself, so one of them can update many members at once.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adamax, optim.NAdam, optim.RAdam),
    optim.Adadelta,
)


@dataclass
class _Cohort:
    """Neighbours with one optimiser setting. ``slices`` are theirs of each optimised stack."""

    leader: Member
    members: list[Member]
    slots: list[list[int]]
    start: int = 0
    slices: dict[int, Tensor] | None = None


class StackedWeights:
    """Each member's parameters and buffers become views of stacks.

    Attributes:
        members: In the order of the stacks, which puts like optimisers side by side.
    """

    def __init__(self, members: Sequence[Member], names: list[str]) -> None:
        self._tensors = {member: _tensors_of(member.model, names) for member in members}
        first = members[0]
        self._trained = [n for n, x in enumerate(self._tensors[first]) if x.requires_grad]
        cohorts: dict[Hashable, _Cohort] = {}
        for member in members:
            if type(member.optimizer) not in _ELEMENTWISE:
                raise NotStackable(f"{type(member.optimizer).__name__} cannot serve a stack")
            if (
                member.optimizer._optimizer_step_pre_hooks
                or member.optimizer._optimizer_step_post_hooks
            ):
                raise NotStackable("the optimiser has hooks")
            slots = self._slots(member)
            key = repr(slots), _optimization_key(member)
            cohorts.setdefault(key, _Cohort(member, [], slots)).members.append(member)
        self._cohorts = list(cohorts.values())
        for cohort in self._cohorts:
            fuse(cohort.leader.optimizer)
        self.members: list[Member] = []
        self.keep([member for cohort in self._cohorts for member in cohort.members])

    @property
    def leaders(self) -> list[Member]:
        return [cohort.leader for cohort in self._cohorts]

    def keep(self, members: list[Member]) -> None:
        """Stack these members. Optimiser state follows them, and the others leave."""
        for member in set(self.members) - set(members):
            for tensor in self._tensors[member]:
                tensor.data = tensor.data.clone()
        self.members, self._stacks = members, []
        columns = zip(*(self._tensors[member] for member in members), strict=True)
        for column in columns:
            stack = torch.stack([tensor.data for tensor in column])
            for tensor, part in zip(column, stack, strict=True):
                tensor.data = part
            self._stacks.append(stack)
        self._cohorts = [x for x in self._cohorts if not set(x.members).isdisjoint(members)]
        for cohort in self._cohorts:
            self._rebind(cohort)

    def stop_training(self) -> None:
        self._cohorts = []

    def taken(self, positions: list[int]) -> list[Tensor]:
        """The stacks, or copies of a part of them, as leaves that can take gradients."""
        if len(positions) == len(self.members):
            leaves = [stack.detach() for stack in self._stacks]
        else:
            leaves = [stack[positions] for stack in self._stacks]
        for slot in self._trained:
            leaves[slot].requires_grad_()
        return leaves

    def gradients(
        self, loss: Tensor, leaves: list[Tensor], unreachable: Sequence[Tensor] = ()
    ) -> dict[int, Tensor]:
        trained = [leaves[slot] for slot in self._trained]
        others = [tensor for tensor in unreachable if tensor.requires_grad]
        found = torch.autograd.grad(loss.sum(), trained + others, allow_unused=True)
        if any(gradient is not None for gradient in found[len(trained) :]):
            raise NotStackable("a step reaches a parameter through a reference of its own")
        pairs = zip(self._trained, found, strict=False)
        return {slot: gradient.contiguous() for slot, gradient in pairs if gradient is not None}

    def join(
        self, parts: list[tuple[list[int], list[Tensor], dict[int, Tensor]]]
    ) -> dict[int, Tensor]:
        """The gradients of a step taken in parts. The parts' buffers are written back."""
        if len(parts) == 1:
            return parts[0][2]
        if len({tuple(gradients) for _, _, gradients in parts}) > 1:
            raise NotStackable("the members use different parameters in one step")
        joined = {slot: torch.empty_like(self._stacks[slot]) for slot in parts[0][2]}
        for positions, leaves, gradients in parts:
            for slot, leaf in enumerate(leaves):
                if leaf._version or not leaf.requires_grad:
                    self._stacks[slot][positions] = leaf.detach()
                if slot in joined:
                    joined[slot][positions] = gradients[slot]
        return joined

    def step(self, gradients: dict[int, Tensor]) -> None:
        for cohort in self._cohorts:
            assert cohort.slices is not None
            own = slice(cohort.start, cohort.start + len(cohort.members))
            for slot, weights in cohort.slices.items():
                weights.grad = gradients[slot][own] if slot in gradients else None
            clip(
                [x.grad for x in cohort.slices.values() if x.grad is not None],
                cohort.leader.options,
            )
            _step(cohort.leader.optimizer)
            for weights in cohort.slices.values():
                weights.grad = None

    def _slots(self, member: Member) -> list[list[int]]:
        slot_of = {id(tensor): slot for slot, tensor in enumerate(self._tensors[member])}
        groups = member.optimizer.param_groups
        return [[slot_of[id(parameter)] for parameter in group["params"]] for group in groups]

    def _rebind(self, cohort: _Cohort) -> None:
        staying = [n for n, member in enumerate(cohort.members) if member in self.members]
        cohort.members = [cohort.members[n] for n in staying]
        cohort.start = self.members.index(cohort.members[0])
        optimizer, previous = cohort.leader.optimizer, cohort.slices or {}
        cohort.slices = {}
        for group, slots in zip(optimizer.param_groups, cohort.slots, strict=True):
            for slot in slots:
                cohort.slices[slot] = self._stacks[slot].narrow(0, cohort.start, len(staying))
                if state := optimizer.state.pop(previous.get(slot), None):
                    optimizer.state[cohort.slices[slot]] = {
                        name: x[staying] if isinstance(x, Tensor) and x.ndim else x
                        for name, x in state.items()
                    }
            group["params"] = [cohort.slices[slot] for slot in slots]


def _step(optimizer: Any) -> None:
    """Adam's own function, once it has state: its method takes longer than a small update."""
    groups, state = optimizer.param_groups, optimizer.state
    is_adam = type(optimizer) in (optim.Adam, optim.AdamW)
    is_plain = is_adam and all(group["fused"] and not group["amsgrad"] for group in groups)
    if not (
        is_plain and all(x.grad is not None and x in state for g in groups for x in g["params"])
    ):
        optimizer.step()
        return
    for group in groups:
        weights, (beta1, beta2) = group["params"], group["betas"]
        first, second, steps = (
            [state[x][k] for x in weights] for k in ("exp_avg", "exp_avg_sq", "step")
        )
        options = {
            name: group[name]
            for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad", "fused")
        }
        is_decoupled = type(optimizer) is optim.AdamW or group.get("decoupled_weight_decay")
        update: Any = adamw if is_decoupled else adam
        update(
            weights,
            [x.grad for x in weights],
            first,
            second,
            [],
            steps,
            beta1=beta1,
            beta2=beta2,
            **options,
        )


def _tensors_of(model: nn.Module, names: list[str]) -> list[Tensor]:
    tensors: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    return [tensors[name] for name in names]


def _optimization_key(member: Member) -> Hashable:
    """Equal for members whose optimisers will have the same settings at every step."""
    if any(config.reduce_on_plateau for config in member.schedulers):
        return member
    groups = [_without(group, "params") for group in member.optimizer.param_groups]
    clipping = [member.options.get(f"gradient_clip_{name}") for name in ("val", "algorithm")]
    key: list[Any] = [type(member.optimizer), groups, clipping]
    if member.schedulers:
        # A schedule's function cannot be compared, but the settings that made it can.
        key += [
            settings_key(member.job.params),
            [x.scheduler.state_dict() for x in member.schedulers],
        ]
        key += [len(member.train_rows)]
    # A tensor prints only four decimals.
    return repr(tree_map_only(Tensor, Tensor.tolist, key))


def _without(group: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != name}
