"""Runs parts of a module without a Trainer."""

import warnings
from typing import Any

from overfit_lightning.hosts.internals import attached, configure_optimization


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
        self._settable = {*vars(self), "_settable"}

    @property
    def validating(self) -> bool:
        return not self.training

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_settable", [name]):
            raise NotServed(f"the module sets trainer.{name}")
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotServed(f"the module reads trainer.{name}")


def trial_optimization(module: Any) -> tuple[list[Any], list[Any]] | None:
    """``None`` if it cannot be known before the fit, as when ``setup`` builds the layers."""
    try:
        with attached(module, StandIn(100, 100)), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return configure_optimization(module)
    except (Exception, NotServed):
        return None
