"""Tells whether anything in a fit acts on validation data, and so needs rows of its own."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.core.optimizer import (
    _configure_optimizers,
    _configure_schedulers_automatic_opt,
)

from overfit_lightning.callbacks.base import is_a
from overfit_lightning.curves import names

_IGNORE_VALIDATION = (
    *("ProgressBar", "ModelSummary", "Timer", "LearningRateMonitor", "DeviceStatsMonitor"),
    *("GradientAccumulationScheduler", "StochasticWeightAveraging", "WeightAveraging"),
    *("BackboneFinetuning", "WeightAverager", "WeightPenalty", "Augment", "InputNoise", "Mixup"),
)
_READS_METRICS = {"callback_metrics", "logged_metrics", "progress_bar_metrics", "val_dataloaders"}


class NotServed(BaseException):
    """The fast path cannot do this as a Trainer would. No ``except Exception`` can hide it."""


class StandIn:
    """Answers a module's questions about the run where there is no Trainer, or refuses."""

    def __init__(self, max_epochs: int, batches: int) -> None:
        self.max_epochs, self.max_steps, self.accumulate_grad_batches = max_epochs, -1, 1
        self.num_training_batches, self.estimated_stepping_batches = batches, max_epochs * batches
        self.current_epoch = self.global_step = self.global_rank = self.local_rank = 0
        self.world_size = self.num_devices = 1
        self.training, self.is_global_zero = True, True
        self.sanity_checking = self.testing = self.predicting = self.fast_dev_run = False
        self.logger, self.loggers = None, ()

    @property
    def validating(self) -> bool:
        return not self.training

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotServed(f"the module reads trainer.{name}")


def namespace_of(module: Any) -> Any:
    is_other = isinstance(module, pytorch_lightning.LightningModule)
    return pytorch_lightning if is_other else lightning.pytorch


def overrides(module: Any, method: str) -> bool:
    inherited = getattr(namespace_of(module).LightningModule, method)
    return method in vars(module) or getattr(type(module), method) is not inherited


@contextmanager
def attached(module: Any, trainer: Any) -> Iterator[None]:
    previous, module.trainer = module._trainer, trainer
    try:
        yield
    finally:
        module.trainer = previous


def configure_optimization(module: Any) -> tuple[list[Any], list[Any]]:
    """The optimisers and scheduler configurations, read as a Trainer reads them."""
    optimizers, schedulers, monitor = _configure_optimizers(module.configure_optimizers())
    return optimizers, _configure_schedulers_automatic_opt(schedulers, monitor)


def needs_validation(module: Any, callbacks: Sequence[Any], size: float | None) -> bool:
    """``size`` is the user's ``validation_size``. Where there is doubt, the answer is yes."""
    if size is not None:
        return size > 0
    own = module.configure_callbacks()
    if any(map(_may_act, [*callbacks, *(own if isinstance(own, list | tuple) else [own])])):
        return True
    mentioned = mentioned_by(module)
    if mentioned & _READS_METRICS:
        return True
    if not (module.automatic_optimization and (found := trial_optimization(module))):
        return "ReduceLROnPlateau" in mentioned or "monitor" in mentioned
    return any(x.reduce_on_plateau and not names.is_training(x.monitor) for x in found[1])


def _may_act(callback: Any) -> bool:
    if is_a(callback, "ModelCheckpoint", "EarlyStopping"):
        return callback.monitor is not None and not names.is_training(callback.monitor)
    if is_a(callback, "DropoutScheduler", "WeightDecayScheduler"):
        return callback._is_watching()
    return not is_a(callback, *_IGNORE_VALIDATION)


def trial_optimization(module: Any) -> tuple[list[Any], list[Any]] | None:
    """``None`` if it cannot be known before the fit, as when ``setup`` builds the layers."""
    try:
        with attached(module, StandIn(100, 100)), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return configure_optimization(module)
    except (Exception, NotServed):
        return None


def mentioned_by(module: Any) -> set[Any]:
    """The names and constants in the user's own methods, and in the functions that they name."""
    library = namespace_of(module).LightningModule.__mro__
    functions = [value for value in vars(module).values() if inspect.isfunction(value)]
    replaced: set[str] = set()
    for cls in (cls for cls in type(module).__mro__ if cls not in library):
        for name, method in vars(cls).items():
            if name not in replaced and inspect.isfunction(method := inspect.unwrap(method)):
                functions.append(method)
                # An overridden method counts only if the one that overrides it calls it.
                replaced |= {name} - set(method.__code__.co_names)
    for function in list(functions):
        named = map(function.__globals__.get, function.__code__.co_names)
        functions += [
            x for x in named if inspect.isfunction(x) and x.__module__ == function.__module__
        ]
    codes = [function.__code__ for function in functions]
    words = {word for code in codes for word in (*code.co_names, *code.co_consts)}
    return words | {key for word in words if isinstance(word, tuple) for key in word}
