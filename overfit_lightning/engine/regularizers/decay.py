"""Decoupled weight decay, applied beside the optimiser, so that it means the same for all."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overfit_lightning.curves.strengths import MAX_COEFFICIENT
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.regularizers.optimizer_contents import OptimizerCopies
from overfit_lightning.engine.regularizers.parameter_groups import GroupChoice, GroupRegularizer
from overfit_lightning.engine.weights import shards

# Smaller shares are saved up: that costs less, and in half precision they would round away.
_LEAST_SHARE, _LEAST_ROUNDINGS = 0.004, 4


class Decay(GroupRegularizer):
    """Its strength is the share that a step at the peak learning rate takes off the weights.

    Biases and norms are spared, and the optimiser's own decay goes on as it was built.
    """

    def __init__(self, choice: GroupChoice) -> None:
        super().__init__(choice)
        self._peaks: dict[str, float] = {}
        # By group, the share that is owed, and what of it belongs to steps that were skipped.
        self._pending: dict[str, float] = defaultdict(float)
        self._skipped: dict[str, Tensor] = {}
        self._put_back: dict[str, float] = {}
        self._weights: dict[str, list[Tensor]] = {}
        self._copies: OptimizerCopies | None = None
        self._copy_keys: set[str] = set()
        self._steps: dict[str, _Step] = {}

    @property
    def has_weights(self) -> bool:
        return bool(self._groups)

    @property
    def peak_rate(self) -> float:
        """The highest learning rate so far, or 1 where the optimiser chooses its own."""
        return max(self._peaks.values(), default=0.0) or 1.0

    @property
    def greatest_share(self) -> float:
        return MAX_COEFFICIENT * self.peak_rate

    @property
    def added(self) -> float:
        """The ``weight_decay`` that would have AdamW do the same."""
        return max(map(self._coefficient, self._groups), default=0.0)

    @property
    def total(self) -> float:
        return max((self.own[x] + self._coefficient(x) for x in self._groups), default=0.0)

    def attach(self, host: Host, own: dict[str, float]) -> None:
        own |= self._put_back
        super().attach(host, own)
        in_model = set(map(id, host.model.parameters()))
        for name, (_, group, _) in list(self._groups.items()):
            if name in self._put_back:
                group["weight_decay"] = self._put_back[name]
            self._weights[name] = [x for x in group["params"] if self._takes(x, in_model)]
            self._is_sparing |= len(self._weights[name]) < len(group["params"])
            if not self._weights[name]:
                del self._groups[name]
        self._put_back = {}

    def detach(self) -> None:
        super().detach()
        self._weights, self._copies, self._steps = {}, None, {}

    def set_strength(self, strength: float | None) -> None:
        self.strength = strength
        for name, (optimizer, _, _) in self._groups.items():
            # Of all its groups, so that slower ones shrink more slowly too.
            keys = ("lr", "initial_lr", "max_lr")
            rates = (float(x.get(key) or 0) for x in optimizer.param_groups for key in keys)
            self._peaks[name] = max(self._peaks.get(name, 0.0), *rates)

    def start_epoch(self, host: Host) -> None:
        # Here, since the search waits for the device.
        if self._copies and self._copies.is_stale:
            self._copies = self._find_copies(host)

    def before_step(self, host: Host, optimizer: Optimizer) -> None:
        if not self.strength:
            return
        scale = _scale_of(host)
        for step in self._steps.values():
            step.close(scale)
        for name, chosen in self._groups.items():
            if chosen.optimizer is optimizer:
                # An optimiser passes over the weights that got no gradient.
                weights = [x for x in self._weights[name] if x.grad is not None]
                self._steps[name] = _Step(self._share(name), weights, scale)

    def after_batch(self, host: Host) -> None:
        if not self._groups:
            return
        copies = self.copies(host)
        if self.strength and not host.global_step and not host.steps.has_pure_training_step:
            # The user's code steps its optimisers where the loop cannot see it.
            for name in self._groups:
                weights = [x for x in self._weights[name] if x.requires_grad]
                self._steps[name] = _Step(self._share(name), weights, None)
        for name, step in self._steps.items():
            if not step.weights:
                continue
            self._pending[name] += step.share
            if step.scale is not None:
                step.close(_scale_of(host))
                self._skipped[name] = self._skipped.get(name, 0) + step.share * step.was_skipped
            rounding = torch.finfo(step.weights[0].dtype).eps
            if self._pending[name] >= max(_LEAST_SHARE, _LEAST_ROUNDINGS * rounding):
                self._shrink(name, [*step.weights, *copies.of(step.weights)])
        self._steps.clear()

    def copies(self, host: Host) -> OptimizerCopies:
        """First asked for after the first step, while any copy is still close to its weight."""
        self._copies = self._copies or self._find_copies(host)
        return self._copies

    def state_dict(self) -> dict[str, Any]:
        skipped = self._skipped
        pending = {name: x - float(skipped.get(name, 0)) for name, x in self._pending.items()}
        return {
            "peaks": dict(self._peaks),
            "pending": pending,
            "put_back": dict(self._put_back),
            "copy_keys": sorted(self._copy_keys),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._peaks, self._put_back = dict(state["peaks"]), dict(state["put_back"])
        self._pending, self._copy_keys = (
            defaultdict(float, state["pending"]),
            set(state["copy_keys"]),
        )

    def _coefficient(self, name: str) -> float:
        peak = self._peaks.get(name) or 1.0
        return min((self.strength or 0.0) / peak, MAX_COEFFICIENT)

    def _share(self, name: str) -> float:
        rate, peak = self._groups[name].group.get("lr"), self._peaks[name]
        if rate is None or not peak:  # the optimiser chooses its own
            return self._coefficient(name)
        # Reading a rate that is kept on the device would wait for it.
        is_on_device = isinstance(rate, Tensor) and not rate.is_cpu
        return self._coefficient(name) * (peak if is_on_device else min(float(rate), peak))

    @torch.no_grad()
    def _shrink(self, name: str, tensors: list[Tensor]) -> None:
        share = self._pending.pop(name) - self._skipped.pop(name, 0)
        for tensor in tensors:
            self._take_off(tensor, share)

    def _takes(self, weight: Tensor, in_model: set[int]) -> bool:
        return id(weight) not in self._spared if id(weight) in in_model else weight.ndim > 1

    def _take_off(self, weight: Tensor, share: Any) -> None:
        shards.local(weight).mul_(1 - share)

    def _find_copies(self, host: Host) -> OptimizerCopies:
        optimizers = {id(x.optimizer): x.optimizer for x in self._groups.values()}.values()
        decayed = [x for group in self._groups for x in self._weights[group]]
        return OptimizerCopies(host.model, optimizers, decayed, self._copy_keys)


class _Step:
    """One group's step. A gradient scaler that skips it lowers its scale."""

    def __init__(self, share: float, weights: list[Tensor], scale: Tensor | None) -> None:
        self.share, self.weights, self.scale = share, weights, scale
        self.was_skipped: Any = None

    def close(self, scale: Tensor | None) -> None:
        if self.was_skipped is None and scale is not None and self.scale is not None:
            self.was_skipped = scale < self.scale


def _scale_of(host: Host) -> Tensor | None:
    """As a tensor, since ``get_scale`` would wait for the device."""
    scale = getattr(host.scaler, "_scale", None)
    return None if scale is None else scale.clone()
