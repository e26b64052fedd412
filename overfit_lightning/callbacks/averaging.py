"""The callback that validates, and hands back, a moving average of the weights."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import get_ema_multi_avg_fn

from overfit_lightning.callbacks import run_length
from overfit_lightning.callbacks.base import OverfitCallback, callbacks_of, is_a, refuse_sharding
from overfit_lightning.callbacks.clean_pass import CleanPass
from overfit_lightning.callbacks.isolation import NotIsolatedError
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

    _LIVE: ClassVar[tuple[str, ...]] = ("_live", "_average", "_norms", "_pass", "_unpatch")
    _live: dict[str, Tensor] | None
    _average: dict[str, Tensor] | None
    _norms: dict[str, _BatchNorm] | None
    _pass: CleanPass | None
    _unpatch: Callable[[], Any] | None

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
        # No callback hook reaches a weights-only checkpoint, and this reaches every kind.
        strategy = trainer.strategy
        state_of_model = strategy.lightning_module_state_dict
        vars(strategy)["lightning_module_state_dict"] = lambda: self._averaged(
            state_of_model(), pl_module
        )
        self._unpatch = lambda: vars(strategy).pop("lightning_module_state_dict")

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
        if self._stage == "fit" and not trainer.sanity_checking and self._live and not self._raw:
            self._hand_over(trainer, pl_module)
            self._norms_are_fresh = False

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._ready_weights(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._live is not None and self._raw is not None:
            self._swap_out()
            self._norms = None  # layers may be frozen or thawed before the next check

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._hand_over(trainer, pl_module)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._raw is not None:
            self._raw = {name: tensor.cpu() for name, tensor in self._raw.items()}

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._stage == "fit":
            self._hand_over(trainer, pl_module)
        super().on_exception(trainer, pl_module, exception)

    def _release(self) -> None:
        if self._unpatch is not None:
            self._unpatch()
        super()._release()

    def _hand_over(self, trainer: Trainer, module: LightningModule) -> None:
        if self._live and self._raw is None:
            self._update(run_length.steps_done(trainer, module))
            self._swap_in()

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
        if self._raw is not None and self._live is None:
            tensors = _tensors_of(module)
            self._raw = {name: raw for name, raw in self._raw.items() if name in tensors}
            self._follow({name: tensors[name] for name in self._raw})
            self._swap_out()

    def _update(self, steps: int) -> None:
        assert self._live is not None
        assert self._average is not None
        weight = min((steps - self._updated_at) / (self._span(steps) + 1), 1.0)
        self._updated_at = steps
        if weight > 0 and self._live:
            averages = list(self._average.values())
            pairs = zip(self._live.values(), averages, strict=True)
            current = [
                x if x.dtype == average.dtype else x.to(average.dtype) for x, average in pairs
            ]
            get_ema_multi_avg_fn(1 - weight)(averages, current, None)

    @torch.no_grad()
    def _swap_in(self) -> None:
        assert self._live is not None
        assert self._average is not None
        self._raw = {name: tensor.detach().clone() for name, tensor in self._live.items()}
        for name, tensor in self._live.items():
            tensor.copy_(self._average[name])

    @torch.no_grad()
    def _swap_out(self) -> None:
        assert self._live is not None
        for name, raw in (self._raw or {}).items():
            self._live[name].copy_(raw)
        self._raw = None

    def _averaged(self, state: dict[str, Any], module: LightningModule) -> dict[str, Any]:
        if self._raw is None and self._live and self._average:
            averages = {id(tensor): self._average[name] for name, tensor in self._live.items()}
            # By identity, since tied weights appear under several names.
            for name, tensor in module.state_dict(keep_vars=True).items():
                if id(tensor) in averages and name in state:
                    state[name] = averages[id(tensor)].to(tensor.dtype, copy=True)
        return state

    def _ready_weights(self, trainer: Trainer, module: LightningModule) -> None:
        if self._norms_are_fresh:
            return
        self._norms_are_fresh = True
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
        except NotIsolatedError as error:
            self._pass = None
            self._say(trainer, f"averaging BatchNorm statistics too, because {error}.")
            return
        for name, statistic in measured.items():
            live[name].copy_(statistic)
            average[name].copy_(statistic)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: x for name, x in tensors.items() if not nn.parameter.is_lazy(x)}
