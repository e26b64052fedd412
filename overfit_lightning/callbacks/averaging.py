"""The callback that validates, and hands back, a moving average of the weights."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import get_ema_multi_avg_fn

from overfit_lightning.callbacks import run_length, shards
from overfit_lightning.callbacks.base import OverfitCallback, callbacks_of, is_a, refuse_sharding
from overfit_lightning.callbacks.clean_pass import CleanPass
from overfit_lightning.callbacks.interrupts import uninterrupted
from overfit_lightning.callbacks.isolation import NotIsolatedError
from overfit_lightning.callbacks.shards import Weights
from overfit_lightning.curves.arguments import require_number

_UPDATES_PER_WINDOW, _MAX_STRIDE = 16, 8
_NORM_ROWS = 512


class WeightAverager(OverfitCallback):
    """Keeps a moving average of the weights, which validation, checkpoints and the model get.

    The average looks back over a share of the steps taken so far, so it needs no tuning to the
    run's length and never holds untrained weights. Towards the planned end the window narrows,
    so that a model which is still improving is not left behind. BatchNorm statistics are
    measured anew for the averaged weights, on a sample of training data.

    Args:
        window: That share.
        verbose: Say if BatchNorm statistics have to be averaged instead.
    """

    _LIVE: ClassVar[tuple[str, ...]] = ("_live", "_average", "_norms", "_pass")
    _live: dict[str, Tensor] | None
    _average: dict[str, Tensor] | None
    _norms: dict[str, _BatchNorm] | None
    _pass: CleanPass | None

    def __init__(self, window: float = 0.2, *, verbose: bool = True) -> None:
        require_number("window", window, low=1e-6, high=1)
        self.window = window
        super().__init__(verbose)

    def _identity(self) -> dict[str, Any]:
        return {}

    def _reset(self) -> None:
        self._updated_at = 0
        self._total: int | None = None
        # The weights in training, while the model holds the average instead.
        self._raw: dict[str, Tensor] | None = None
        self._norms_are_fresh = True

    def _save(self) -> dict[str, Any]:
        live = {name: tensor.detach() for name, tensor in (self._live or {}).items()}
        return {"updated_at": self._updated_at, "raw": self._raw or live or None}

    def _results(self) -> dict[str, Any]:
        return self.state_dict() | {"raw": None}

    def _for_checkpoint(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
        return {"raw": shards.gathered(state["raw"], trainer)}

    def _load(self, state: dict[str, Any]) -> None:
        self._updated_at, self._raw = state["updated_at"], state["raw"]
        self._live = self._average = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        refuse_sharding(trainer, "WeightAverager", "Leave it out, as in guard(averaging=False).")
        for other in callbacks_of(trainer):
            if is_a(other, "WeightAveraging", "StochasticWeightAveraging"):
                raise ValueError(
                    f"WeightAverager and {type(other).__name__} would both average the weights. "
                    "Remove one, as in guard(averaging=False)."
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._total = run_length.planned_steps(trainer)
        self._pass = CleanPass(rows=_NORM_ROWS, like_training=True)
        strategy, validation = trainer.strategy, trainer.fit_loop.epoch_loop.val_loop
        # No callback hook reaches a weights-only checkpoint, and this reaches every kind.
        averaged = partial(self._averaged, strategy.lightning_module_state_dict, pl_module)
        self._patch(strategy, "lightning_module_state_dict", averaged)
        # Around all of validation's hooks, since some of them swap or save weights too.
        self._patch(validation, "run", partial(self._validate, validation.run, trainer, pl_module))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume(pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._resume(pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        steps = run_length.steps_done(trainer, pl_module)
        if self._norms is None:
            self._track(pl_module)
        stride = min(self._span(steps) / _UPDATES_PER_WINDOW, _MAX_STRIDE)
        if steps - self._updated_at >= max(stride, 1):
            self._update(steps)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The step may need what the module's own hooks set up, and then has to wait for them.
        with suppress(NotIsolatedError):
            self._measure_norms(trainer, pl_module)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._ready_weights(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._hand_over(trainer, pl_module)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.interrupted:
            self._hand_over(trainer, pl_module)
        if self._raw is not None:
            self._raw = {name: tensor.cpu() for name, tensor in self._raw.items()}

    def _validate(self, run: Callable[[], Any], trainer: Trainer, module: LightningModule) -> Any:
        if not self._live or self._raw is not None:
            return run()
        self._hand_over(trainer, module)
        self._norms_are_fresh = False
        outputs = run()
        self._swap_out(module)
        self._norms = None  # layers may be frozen or thawed before the next check
        return outputs

    def _hand_over(self, trainer: Trainer, module: LightningModule) -> None:
        if self._live and self._raw is None:
            self._update(run_length.steps_done(trainer, module))
            self._swap_in(module)

    def _span(self, steps: int) -> float:
        span = self.window * steps
        if self._total is None:
            return span
        return min(span, 0.01 * self._total + 0.5 * max(self._total - steps, 0))

    def _track(self, module: LightningModule) -> None:
        """Note what is in training now. A frozen layer keeps its weights and statistics."""
        self._norms = {
            name: layer
            for name, layer in module.named_modules()
            if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
        }
        tensors = _tensors_of(module)
        moving = [name for name, x in tensors.items() if x.requires_grad]
        moving += [f"{name}.running_{kind}" for name in self._norms for kind in ("mean", "var")]
        self._follow({name: tensors[name] for name in moving if name in tensors})

    def _follow(self, tensors: dict[str, Tensor]) -> None:
        self._live, self._average = self._live or {}, self._average or {}
        for name, tensor in tensors.items():
            if self._live.get(name) is not tensor:
                # In half precision most updates to an average would round away.
                dtype = torch.promote_types(tensor.dtype, torch.float32)
                self._live[name], self._average[name] = tensor, tensor.detach().to(dtype, copy=True)

    def _resume(self, module: LightningModule) -> None:
        """A checkpoint has put the average in the model. Not earlier: the stopper does so too."""
        if self._raw is None or self._live is not None:
            return
        with uninterrupted():
            raw, tensors = shards.spread_like(self._raw, module), _tensors_of(module)
            self._raw = {name: tensor for name, tensor in raw.items() if name in tensors}
            self._follow({name: tensors[name] for name in self._raw})
            self._swap_out(module)

    def _update(self, steps: int) -> None:
        assert self._live is not None
        assert self._average is not None
        weight = min((steps - self._updated_at) / (self._span(steps) + 1), 1.0)
        self._updated_at = steps
        if weight > 0 and self._live:
            averages = list(map(shards.local, self._average.values()))
            pairs = zip(map(shards.local, self._live.values()), averages, strict=True)
            current = [
                x if x.dtype == average.dtype else x.to(average.dtype) for x, average in pairs
            ]
            get_ema_multi_avg_fn(1 - weight)(averages, current, None)

    @uninterrupted()
    def _swap_in(self, module: LightningModule) -> None:
        assert self._live is not None
        assert self._average is not None
        self._raw = {name: tensor.detach().clone() for name, tensor in self._live.items()}
        self._write(self._average, module)

    @uninterrupted()
    def _swap_out(self, module: LightningModule) -> None:
        self._write(self._raw or {}, module)
        self._raw = None

    @torch.no_grad()
    def _write(self, values: dict[str, Tensor], module: LightningModule) -> None:
        assert self._live is not None
        shards.reshard(module)  # or the next forward would use the copies gathered before
        for name, value in values.items():
            self._live[name].copy_(value)

    def _averaged(self, get_state: Callable[[], Weights], module: LightningModule) -> Weights:
        if self._raw is not None or not self._live or not self._average:
            return get_state()
        if any(map(shards.is_sharded, self._live.values())):
            # Only the strategy knows the form in which it saves them.
            self._swap_in(module)
            state = copy.deepcopy(get_state())
            self._swap_out(module)
            return state
        state = get_state()
        averages = {id(tensor): self._average[name] for name, tensor in self._live.items()}
        # By identity, since tied weights appear under several names.
        for name, tensor in module.state_dict(keep_vars=True).items():
            if id(tensor) in averages and name in state:
                state[name] = averages[id(tensor)].to(tensor.dtype, copy=True)
        return state

    def _ready_weights(self, trainer: Trainer, module: LightningModule) -> None:
        try:
            self._measure_norms(trainer, module)
        except NotIsolatedError as error:
            self._pass = None
            self._say(trainer, f"averaging BatchNorm statistics too, because {error}.")

    def _measure_norms(self, trainer: Trainer, module: LightningModule) -> None:
        if self._norms_are_fresh:
            return
        self._norms_are_fresh = True  # already, since the pass asks for finished weights too
        norms, live, average = self._norms, self._live, self._average
        if not norms or self._pass is None or live is None or average is None:
            return
        measured: dict[str, Tensor] = {}

        def start(_: nn.Module) -> None:
            for layer in norms.values():
                layer.reset_running_stats()
                layer.training, layer.momentum = True, None

        def collect(_: nn.Module) -> None:
            for name, layer in norms.items():
                if layer.num_batches_tracked:  # validation may not reach every layer
                    for kind in ("running_mean", "running_var"):
                        measured[f"{name}.{kind}"] = getattr(layer, kind).clone()

        try:
            self._pass.run(trainer, module, 0, before=start, after=collect)
        except NotIsolatedError:
            self._norms_are_fresh = False
            raise
        for name, statistic in measured.items():
            live[name].copy_(statistic)
            average[name].copy_(statistic)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    shards.reshard(module)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: x for name, x in tensors.items() if not nn.parameter.is_lazy(x)}
