"""Refuses a Trainer that the parts cannot work in, and warns of one that works against them."""

import math

import torch.distributed
from lightning.pytorch import Trainer

from overfit_lightning.engine.guarded_fit import GuardedFit
from overfit_lightning.engine.part import Part
from overfit_lightning.engine.regularizers.batch_edit import BatchEdit
from overfit_lightning.engine.stopping import Stopping
from overfit_lightning.hosts.internals import callbacks_of
from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.hosts.steps import fetches_its_batches


def check_callbacks(trainer: Trainer, fit: GuardedFit) -> None:
    for other in callbacks_of(trainer):
        if fit.averaging and is_lightnings(other, "WeightAveraging", "StochasticWeightAveraging"):
            raise ValueError(
                f"WeightAverager and {type(other).__name__} would both average the weights. "
                "Remove one, as in guard(averaging=False)."
            )
        if fit.restoring and is_lightnings(other, "StochasticWeightAveraging"):
            fit.restoring.warn(
                "StochasticWeightAveraging does not validate its average as it goes, so the best "
                "validated weights will replace it. Use WeightAverager to have the average "
                "scored, or pass restore_best_weights=False."
            )


def check_loops(trainer: Trainer, fit: GuardedFit) -> None:
    """Call it when training starts, and the Trainer knows its data."""
    for part in fit.parts:
        edits = any(isinstance(regularizer, BatchEdit) for regularizer in part.regularizers)
        if (
            edits
            and part not in fit.watching
            and fetches_its_batches(trainer.lightning_module.training_step)
        ):
            raise ValueError(f"{part.label} cannot reach batches that the step fetches.")
    if fit.watching:
        _check_validation(trainer, fit.watching[0])


def check_monitors(trainer: Trainer, stopping: Stopping) -> None:
    """Warn of each stock callback that ranks weights by something other than its metric."""
    key, mode = stopping.history.name, stopping.history.mode
    for other in callbacks_of(trainer):
        if not is_lightnings(other, "ModelCheckpoint", "EarlyStopping") or other.monitor is None:
            continue
        if other.monitor not in (key, stopping.watch.monitor) or other.mode != mode:
            effect = (
                "trainer.test() without a model loads that callback's best"
                if is_lightnings(other, "ModelCheckpoint")
                else "whichever stops first ends the fit"
            )
            stopping.warn(
                f"this callback watches {key} ({mode}) and {type(other).__name__} watches "
                f"{other.monitor} ({other.mode}); {effect}."
            )


def _check_validation(trainer: Trainer, part: Part) -> None:
    if trainer.world_size > 1 and not torch.distributed.is_initialized():
        raise ValueError(
            f"{part.label} agrees with the other ranks through torch.distributed, which "
            f"{type(trainer.strategy).__name__} does not use. Train on one device, or with DDP."
        )
    if not trainer.enable_validation:
        raise ValueError(
            f"{part.label} needs validation, and this fit has none. Give the module a "
            "validation_step and the fit a validation loader, with limit_val_batches > 0."
        )
    length = part.host.run_length()
    if length.planned_checks == 0:
        part.warn(
            "the fit ends before its first validation. Lower val_check_interval or "
            "check_val_every_n_epoch."
        )
    elif trainer.val_check_batch == math.inf:
        # A run that is limited by epochs alone presumably has a stream that ends.
        by_epochs = trainer.max_steps == -1 and length.planned("epoch")
        (part.say if by_epochs else part.warn)(
            "validation runs only when the training stream ends. If it is endless, set "
            "val_check_interval to a number of batches."
        )
