"""How far a fit has come and how far it is planned to go, in steps, epochs and checks."""

import math
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

Interval = Literal["epoch", "step"]


def steps_done(trainer: Trainer, module: LightningModule) -> int:
    """Optimiser steps so far; under manual optimisation, batches."""
    loop: Any = trainer.fit_loop.epoch_loop
    if module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer_steps
    # There, global_step counts the steps of every optimiser.
    return loop.batch_progress.total.processed


def count(trainer: Trainer, module: LightningModule, interval: Interval) -> int:
    return steps_done(trainer, module) if interval == "step" else trainer.current_epoch


def planned(trainer: Trainer, interval: Interval) -> int | None:
    return planned_steps(trainer) if interval == "step" else planned_epochs(trainer)


def steps_per_pass(trainer: Trainer) -> float:
    """Steps in an epoch. A stream's is taken as a fiftieth of the run, or else as 100."""
    steps = _steps_per_epoch(trainer)
    return steps if math.isfinite(steps) else max((planned_steps(trainer) or 5000) / 50, 1)


def steps_per_decision(trainer: Trainer) -> float:
    """An epoch, or a tenth of the run if that is shorter; on a stream at most 100 steps."""
    longest = 100 if math.isinf(trainer.num_training_batches) else math.inf
    return min(longest, steps_per_pass(trainer), max((planned_steps(trainer) or math.inf) / 10, 1))


def logger_step(trainer: Trainer) -> int:
    """The step that Lightning files its own values under, so that charts line up."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def planned_steps(trainer: Trainer) -> int | None:
    return _known(min(_step_limit(trainer), _epoch_limit(trainer) * _steps_per_epoch(trainer)))


def planned_epochs(trainer: Trainer) -> int | None:
    epochs, per_epoch = _epoch_limit(trainer), _steps_per_epoch(trainer)
    if math.isfinite(per_epoch):
        epochs = min(epochs, _step_limit(trainer) / per_epoch)
    return _known(epochs)


def batches_per_check(trainer: Trainer) -> float:
    """Training batches from one validation to the next; infinite if that is unknown."""
    interval = trainer.val_check_batch
    if interval is None:  # validation by the clock
        return math.inf
    every = trainer.check_val_every_n_epoch
    if every is None or math.isinf(trainer.num_training_batches):
        return interval
    return every * trainer.num_training_batches / max(trainer.num_training_batches // interval, 1)


def planned_checks(trainer: Trainer) -> int | None:
    batches = min(
        _epoch_limit(trainer) * trainer.num_training_batches,
        _step_limit(trainer) * trainer.accumulate_grad_batches,
    )
    per_check = batches_per_check(trainer)
    if math.isinf(batches) or math.isinf(per_check):
        return None
    return math.floor(batches / per_check + 1e-9)


def may_stop(trainer: Trainer, *, at_epoch_end: bool) -> bool:
    """Whether the Trainer would act on a stop now. One that it holds back cannot be undone."""
    progress: Any = trainer.fit_loop.epoch_progress
    epochs_done = progress.current.processed + at_epoch_end
    min_epochs, min_steps = trainer.min_epochs or 0, trainer.min_steps or 0
    return epochs_done >= min_epochs and trainer.global_step >= min_steps


def _epoch_limit(trainer: Trainer) -> float:
    return math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0


def _step_limit(trainer: Trainer) -> float:
    if trainer.max_steps == -1:
        return math.inf
    return trainer.max_steps / max(len(trainer.optimizers), 1)


def _steps_per_epoch(trainer: Trainer) -> float:
    return _known(trainer.num_training_batches / trainer.accumulate_grad_batches) or math.inf


def _known(amount: float) -> int | None:
    return math.ceil(amount) if math.isfinite(amount) else None
