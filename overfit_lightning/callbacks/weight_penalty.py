"""The callback that adds L1, L2 and group-lasso penalties without a change to the loss."""

from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from overfit_lightning.callbacks import board, run_length, shards
from overfit_lightning.callbacks.base import StatelessCallback, refuse_sharding
from overfit_lightning.callbacks.decay_exemption import biases_and_norms
from overfit_lightning.callbacks.patterns import Patterns, Selection, listed, plain_name
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.curves.arguments import require_choice, require_count, require_number
from overfit_lightning.curves.schedules import Constant, ScheduleLike, as_schedule

_HAS_KNOWN_STEP = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class WeightPenalty(StatelessCallback):
    """Trains as if the loss included ``l1 * sum|w| + l2 * sum(w**2) + group_lasso * sum|group|``.

    The penalty's gradient is added before each optimiser step, so logged losses stay free of it.
    ``l1`` and ``l2`` together make the elastic net. Each strength may be a schedule.

    Args:
        l1: Pulls single weights to zero.
        l2: Shrinks weights in proportion to their size.
        group_lasso: Pulls whole groups to zero, by their Euclidean norms.
        group_dim: A group is one index along this dimension of a weight. For linear and
            convolution layers 1 is an input feature, and 0 an output unit.
        exact_zeros: Apply ``l1`` and ``group_lasso`` as a proximal step, which sets weights to
            exactly zero. For SGD, Adam and AdamW.
        include: Glob patterns on parameter names. By default, all.
        exclude: Patterns to leave alone.
        spare_biases_and_norms: Leave those out, even where a pattern matches them.
        interval: The unit of the schedules: ``"epoch"``, or optimiser ``"step"``.
        verbose: Print which parameters were found.
    """

    _LIVE: ClassVar[tuple[str, ...]] = ("_penalised", "_hooks")
    _penalised: dict[int, nn.Parameter] | None
    _hooks: dict[int, RemovableHandle] | None

    def __init__(
        self,
        l1: ScheduleLike = 0.0,
        l2: ScheduleLike = 0.0,
        group_lasso: ScheduleLike = 0.0,
        *,
        group_dim: int = 1,
        exact_zeros: bool = False,
        include: Patterns = "*",
        exclude: Patterns = (),
        spare_biases_and_norms: bool = True,
        interval: Interval = "epoch",
        verbose: bool = True,
    ) -> None:
        require_choice("interval", interval, "epoch", "step")
        require_count("group_dim", group_dim, minimum=0)
        given = {"l1": l1, "l2": l2, "group_lasso": group_lasso}
        self.strengths = {name: as_schedule(strength, name) for name, strength in given.items()}
        unused = [name for name, strength in self.strengths.items() if strength == Constant(0.0)]
        if len(unused) == 3:
            raise ValueError("WeightPenalty would do nothing. Give l1, l2 or group_lasso a value.")
        if exact_zeros and {"l1", "group_lasso"} <= set(unused):
            raise ValueError("exact_zeros=True needs l1 or group_lasso; L2 makes no zeros.")
        self.group_dim, self.exact_zeros, self.interval = group_dim, exact_zeros, interval
        self.selection = Selection.of(include, exclude)
        self.spare_biases_and_norms = spare_biases_and_norms
        self._total: int | None = None
        self._now = dict.fromkeys(given, 0.0)
        super().__init__(verbose)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_sharding(trainer, "WeightPenalty", "Add the penalty to the loss instead.")
        for optimizer in trainer.optimizers:
            kind = type(optimizer).__name__
            if optimizer.defaults.get("line_search_fn"):
                raise ValueError(f"{kind}'s line search needs the penalty in the loss itself.")
            if self.exact_zeros and not isinstance(optimizer, _HAS_KNOWN_STEP):
                raise ValueError(f"exact_zeros=True works with SGD, Adam and AdamW, not {kind}.")
        self._total, self._hooks = run_length.planned(trainer, self.interval), {}
        self._read_strengths(trainer, pl_module)
        self._say(trainer, f"penalising {listed(self._choose(pl_module))}.")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._read_strengths(trainer, pl_module)
        used = (name for name, strength in self.strengths.items() if strength != Constant(0.0))
        board.write_schedule(trainer, self, {name: self._now[name] for name in used})

    @torch.no_grad()
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._hooks is None:
            return
        if self._penalised is None:  # lazy layers have taken shape by now
            self._choose(pl_module)
        self._read_strengths(trainer, pl_module)
        if self.exact_zeros and id(optimizer) not in self._hooks:
            self._hooks[id(optimizer)] = optimizer.register_step_post_hook(self._shrink)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # A fused optimiser unscales the gradients itself, after this hook.
        is_scaled = scaler and getattr(optimizer, "_step_supports_amp_scaling", False)
        for _, weight in self._weights_of(optimizer):
            if (gradient := self._gradient(weight)) is not None:
                _add_gradient(weight, scaler.scale(gradient) if scaler and is_scaled else gradient)

    def _release(self) -> None:
        for hook in (self._hooks or {}).values():
            hook.remove()
        super()._release()

    def _choose(self, module: LightningModule) -> list[str]:
        shards.reshard(module)
        named = {plain_name(name): weight for name, weight in module.named_parameters()}
        chosen = self.selection.choose(list(named), "parameter")
        spared = biases_and_norms(module) if self.spare_biases_and_norms else set()
        names = [name for name in named if name in chosen and id(named[name]) not in spared]
        if not names:
            raise ValueError(
                f"WeightPenalty matches only biases and norms ({listed(sorted(chosen))}). "
                "Pass spare_biases_and_norms=False to penalise them."
            )
        if not any(map(nn.parameter.is_lazy, named.values())):
            self._penalised = {id(named[name]): named[name] for name in names}
        return names

    def _read_strengths(self, trainer: Trainer, module: LightningModule) -> None:
        count = run_length.count(trainer, module, self.interval)
        for name, schedule in self.strengths.items():
            value = schedule(count, self._total) or 0.0
            if value != self._now[name]:
                require_number(name, value)
                self._now[name] = value

    def _weights_of(self, optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
        penalised = self._penalised or {}
        pairs = ((group, weight) for group in optimizer.param_groups for weight in group["params"])
        return [pair for pair in pairs if id(pair[1]) in penalised and pair[1].requires_grad]

    def _gradient(self, weight: Tensor) -> Tensor | None:
        l1, l2, group_lasso = self._now.values()
        terms = [weight * (2 * l2)] if l2 else []
        if l1 and not self.exact_zeros:
            terms.append(weight.sign().mul_(l1))
        if group_lasso and not self.exact_zeros:
            terms.append(weight * (group_lasso / self._group_norms(weight)))
        return sum(terms[1:], terms[0]) if terms else None

    @torch.no_grad()
    def _shrink(self, optimizer: Optimizer, *_: Any) -> None:
        l1, _l2, group_lasso = self._now.values()
        for group, weight in self._weights_of(optimizer):
            if (step := _step_per_gradient(optimizer, group, weight)) is None:
                continue
            if l1:
                weight.sub_(weight.clamp(-l1 * step, l1 * step))
            if group_lasso:
                self._shrink_groups(weight, group_lasso * step)

    def _shrink_groups(self, weight: Tensor, pull: Tensor | float) -> None:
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
        if self.group_dim >= weight.ndim or weight.ndim < 2:
            raise ValueError(
                f"group_dim={self.group_dim} makes no groups of a weight of shape "
                f"{tuple(weight.shape)}. Leave it out with exclude=."
            )
        return [dim for dim in range(weight.ndim) if dim != self.group_dim]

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
