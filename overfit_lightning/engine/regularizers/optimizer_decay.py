"""Sets the optimisers' own ``weight_decay``, which each then applies in its own way."""

from typing import Any

from torch.optim import Optimizer

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.patches import Patches
from overfit_lightning.engine.regularizers.optimizer_contents import held_by
from overfit_lightning.engine.regularizers.parameter_groups import (
    Group,
    GroupChoice,
    GroupRegularizer,
    describe_groups,
)


class OptimizerDecay(GroupRegularizer):
    """Its strength is each group's decay or, if ``relative``, a factor on its own."""

    def __init__(self, choice: GroupChoice, relative: bool) -> None:
        super().__init__(choice)
        self._relative = relative
        self._unsupported: list[str] = []

    def attach(self, host: Host, own: dict[str, float]) -> None:
        super().attach(host, own)
        unsupported = {
            id(x.optimizer) for x in self._groups.values() if "weight_decay" not in x.group
        }
        self._unsupported = [
            f"optimiser {position} ({type(optimizer).__name__}) has no weight decay to set."
            for position, optimizer in enumerate(host.optimizers)
            if id(optimizer) in unsupported
        ]
        mixed: dict[int, tuple[Optimizer, set[int]]] = {}
        for name, (optimizer, group, is_among_decayed) in list(self._groups.items()):
            spared = set() if is_among_decayed else self._spared & set(map(id, group["params"]))
            is_useless = len(spared) == len(group["params"]) or (self._relative and not own[name])
            if is_useless or id(optimizer) in unsupported:
                del self._groups[name]
            elif spared:
                mixed.setdefault(id(optimizer), (optimizer, set()))[1].update(spared)
        if not self._groups:
            hint = " relative=True needs a decay to multiply." if self._relative else ""
            found = describe_groups(host.optimizers)
            raise ValueError(f"WeightDecayScheduler has nothing to decay. Found {found}.{hint}")
        self._is_sparing = bool(mixed)
        for optimizer, spared in mixed.values():
            # A wrapper may count its groups, and leaves the update to the optimiser inside it.
            inside = [x for x in held_by(optimizer) if isinstance(x, Optimizer)]
            for updating in inside[1:] or inside:
                self.patches.enter_context(_GroupSplit(updating, spared))

    def set_strength(self, strength: float | None) -> None:
        self.strength = strength
        for name, chosen in self._groups.items():
            own = self.own[name]
            decay = own if strength is None else strength * own if self._relative else strength
            chosen.group["weight_decay"] = decay

    def after_first_batch(self) -> list[str]:
        return self._unsupported


class _GroupSplit(Patches):
    """Puts the spared parameters in groups without decay, for the length of each update.

    A lasting split would break learning-rate schedulers and checkpoints, which count groups.
    """

    def __init__(self, optimizer: Optimizer, spared: set[int]) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._parts = [
            (group, group["params"], [x for x in group["params"] if id(x) not in spared], apart)
            for group in optimizer.param_groups
            if (apart := [x for x in group["params"] if id(x) in spared])
        ]
        self._added: list[Group] = []
        self._is_updating = False
        self.callback(self._join)
        self.enter_context(optimizer.register_step_pre_hook(self._before_step))
        self.enter_context(optimizer.register_step_post_hook(self._after_step))
        # A cluster's signal can have a checkpoint saved in the middle of an update.
        self.enter_context(optimizer.register_state_dict_pre_hook(self._join))
        self.enter_context(optimizer.register_state_dict_post_hook(self._after_saving))

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._split()
            return None

        # The closure holds the user's training step, which should see the groups it built.
        def closure_then_split() -> Any:
            self._after_step()
            loss = closure()
            self._split()
            return loss

        return args[:1], kwargs | {"closure": closure_then_split}

    def _after_step(self, *_: Any) -> None:
        self._is_updating = False
        self._join()

    def _after_saving(self, *_: Any) -> None:
        if self._is_updating:
            self._split()

    def _split(self) -> None:
        self._is_updating = True
        if self._added:
            return
        for group, _, decayed, spared in self._parts:
            self._added.append(group | {"params": spared, "weight_decay": 0.0})
            group["params"] = decayed
        self._optimizer.param_groups.extend(self._added)

    def _join(self, *_: Any) -> None:
        if not self._added:
            return
        added = set(map(id, self._added))
        groups = self._optimizer.param_groups
        groups[:] = [group for group in groups if id(group) not in added]
        for group, whole, _decayed, _spared in self._parts:
            group["params"] = whole
        self._added = []
