"""L1, L2 and group-lasso penalties, added to the gradient so that the loss stays as it is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.layers import biases_and_norms
from overfit_lightning.engine.patterns import Selection, listed, plain_name
from overfit_lightning.engine.regularizers.regularizer import Regularizer
from overfit_lightning.engine.weights import shards

_HAS_KNOWN_STEP = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


@dataclass(frozen=True)
class PenaltyTarget:
    selection: Selection
    spare_biases_and_norms: bool


class Penalty(Regularizer, ABC):
    """With ``exact_zeros`` it is a proximal step after the optimiser's, and not a gradient."""

    def __init__(self, target: PenaltyTarget, exact_zeros: bool = False) -> None:
        super().__init__()
        self._target, self.makes_zeros = target, exact_zeros
        self._names: list[str] = []
        self._penalised: set[int] | None = None
        self._hooked: set[int] = set()

    @abstractmethod
    def _gradient(self, weight: Tensor, strength: float) -> Tensor: ...

    def _shrink(self, weight: Tensor, pull: Tensor | float) -> None:
        raise NotImplementedError

    def attach(self, host: Host, own: dict[str, float]) -> None:
        for optimizer in host.optimizers:
            kind = type(optimizer).__name__
            if optimizer.param_groups[0].get("line_search_fn"):
                raise ValueError(f"{kind}'s line search needs the penalty in the loss itself.")
            if self.makes_zeros and not isinstance(optimizer, _HAS_KNOWN_STEP):
                raise ValueError(f"exact_zeros=True works with SGD, Adam and AdamW, not {kind}.")
        self._choose(host.model)

    def describe(self) -> str:
        return listed(self._names)

    @torch.no_grad()
    def before_step(self, host: Host, optimizer: Optimizer) -> None:
        if self._penalised is None:  # lazy layers have taken shape by now
            self._choose(host.model)
        if self.makes_zeros:
            if id(optimizer) not in self._hooked:
                self._hooked.add(id(optimizer))
                self.patches.enter_context(optimizer.register_step_post_hook(self._after_step))
            return
        # A fused optimiser unscales the gradients itself, after this.
        scaler = host.scaler if getattr(optimizer, "_step_supports_amp_scaling", False) else None
        for _, weight in self._weights_of(optimizer):
            gradient = self._gradient(weight, self.strength or 0.0)
            _add_gradient(weight, scaler.scale(gradient) if scaler else gradient)

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        # A fused optimiser is called even for a step that the scaler has it skip.
        overflow = getattr(optimizer, "found_inf", None)
        for group, weight in self._weights_of(optimizer):
            if (step := _step_per_gradient(optimizer, group, weight)) is None:
                continue
            before = weight.clone() if isinstance(overflow, Tensor) else None
            self._shrink(weight, self.strength * step)
            if before is not None and overflow is not None:
                weight.copy_(torch.where(overflow.to(weight.device) > 0, before, weight))

    def _choose(self, model: nn.Module) -> None:
        shards.reshard(model)
        named = {plain_name(name): weight for name, weight in model.named_parameters()}
        chosen = self._target.selection.choose(list(named), "parameter")
        spared = biases_and_norms(model) if self._target.spare_biases_and_norms else set()
        self._names = [name for name in named if name in chosen and id(named[name]) not in spared]
        if not self._names:
            raise ValueError(
                f"WeightPenalty matches only biases and norms ({listed(sorted(chosen))}). "
                "Pass spare_biases_and_norms=False to penalise them."
            )
        if not any(map(nn.parameter.is_lazy, named.values())):
            self._penalised = {id(named[name]) for name in self._names}

    def _weights_of(self, optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
        penalised = self._penalised if self.strength and self._penalised else set()
        pairs = ((group, weight) for group in optimizer.param_groups for weight in group["params"])
        return [pair for pair in pairs if id(pair[1]) in penalised and pair[1].requires_grad]


class L1(Penalty):
    name = "l1"

    def _gradient(self, weight: Tensor, strength: float) -> Tensor:
        return weight.sign().mul_(strength)

    def _shrink(self, weight: Tensor, pull: Any) -> None:
        weight.sub_(weight.clamp(-pull, pull))


class L2(Penalty):
    name = "l2"

    def _gradient(self, weight: Tensor, strength: float) -> Tensor:
        return weight * (2 * strength)


class GroupLasso(Penalty):
    """A group is one index along the dimension ``group_dim`` of a weight."""

    name = "group_lasso"

    def __init__(self, target: PenaltyTarget, exact_zeros: bool, group_dim: int) -> None:
        super().__init__(target, exact_zeros)
        self._group_dim = group_dim

    def _gradient(self, weight: Tensor, strength: float) -> Tensor:
        return weight * (strength / self._group_norms(weight))

    def _shrink(self, weight: Tensor, pull: Tensor | float) -> None:
        norms = self._group_norms(weight)
        if not isinstance(pull, Tensor) or not pull.ndim:
            weight.mul_((1 - pull / norms).clamp_(min=0))
            return
        # Adam gives each weight its own step, and then the new norm has no closed form.
        survives = self._group_norms(weight / pull) > 1
        for _ in range(2):
            norms = self._group_norms(weight / (1 + pull / norms))
        weight.mul_(survives / (1 + pull / norms))

    def _other_dims(self, weight: Tensor) -> list[int]:
        if self._group_dim >= weight.ndim or weight.ndim < 2:
            raise ValueError(
                f"group_dim={self._group_dim} makes no groups of a weight of shape "
                f"{tuple(weight.shape)}. Leave it out with exclude=."
            )
        return [dim for dim in range(weight.ndim) if dim != self._group_dim]

    def _group_norms(self, weight: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(weight, dim=self._other_dims(weight), keepdim=True)
        return norms.clamp(min=torch.finfo(norms.dtype).tiny ** 0.5)


def _add_gradient(weight: Tensor, gradient: Tensor) -> None:
    if weight.grad is None:
        weight.grad = gradient
    elif weight.grad.is_sparse:  # only the rows in use, as sparse optimisers require
        sparse = weight.grad.coalesce()
        weight.grad = sparse + gradient.sparse_mask(sparse)
    else:
        weight.grad.add_(gradient)


def _step_per_gradient(optimizer: Optimizer, group: dict[str, Any], weight: Tensor) -> Any:
    """How far a steady gradient of 1 moves each weight in a step; ``None`` before the first."""
    if isinstance(optimizer, torch.optim.SGD):
        momentum, dampening = group["momentum"], group["dampening"]
        return group["lr"] * ((1 - dampening) / (1 - momentum) if momentum else 1)
    if not (state := optimizer.state.get(weight)):
        return None
    squares = state.get("max_exp_avg_sq", state["exp_avg_sq"])
    correction = 1 - group["betas"][1] ** state["step"].clamp(min=1)
    return group["lr"] / ((squares / correction).sqrt_() + group["eps"])
