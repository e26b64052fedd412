"""Tells whether anything in a fit acts on validation data, and so needs rows of its own."""

from collections.abc import Sequence
from typing import Any

from overfit_lightning.curves import names
from overfit_lightning.hosts.callback import HostedCallback
from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.hosts.stand_in import trial_optimization
from overfit_lightning.runners.inspection import mentioned_by

_IGNORE_VALIDATION = (
    *("ProgressBar", "ModelSummary", "Timer", "LearningRateMonitor", "DeviceStatsMonitor"),
    *("GradientAccumulationScheduler", "StochasticWeightAveraging", "WeightAveraging"),
    "BackboneFinetuning",
)
_READS_METRICS = {"callback_metrics", "logged_metrics", "progress_bar_metrics", "val_dataloaders"}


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
    if is_lightnings(callback, "ModelCheckpoint", "EarlyStopping"):
        return callback.monitor is not None and not names.is_training(callback.monitor)
    if isinstance(callback, HostedCallback):
        return callback.reads_validation
    return not is_lightnings(callback, *_IGNORE_VALIDATION)
