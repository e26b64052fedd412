"""Tells whether anything in a fit acts on validation data, and so needs rows of its own."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from overfit_lightning.curves import names
from overfit_lightning.engine.measure.train_sample import copied
from overfit_lightning.hosts.callback import HostedCallback
from overfit_lightning.hosts.namespaces import is_lightnings, overrides
from overfit_lightning.hosts.stand_in import trial_optimization
from overfit_lightning.runners.fast.allow_list import refuse_module
from overfit_lightning.runners.fast.python_state import python_state_of
from overfit_lightning.runners.job import Job
from overfit_lightning.runners.setup import Setup, as_callbacks
from overfit_lightning.runners.short_fit import Batches, short_fit
from overfit_lightning.runners.trial import FAILURES, step_of, undone, without_a_trainer

_IGNORE_VALIDATION = (
    *("ProgressBar", "ModelSummary", "Timer", "LearningRateMonitor", "DeviceStatsMonitor"),
    *("GradientAccumulationScheduler", "StochasticWeightAveraging", "WeightAveraging"),
    "BackboneFinetuning",
)
_TRIAL_EPOCHS = 30


class ValidationUse:
    """Where there is doubt, the answer is yes."""

    def __init__(self) -> None:
        self._harmless: set[Any] = set()

    def is_needed(self, setup: Setup, job: Job, model: Any, batches: Callable[[], Batches]) -> bool:
        """``model`` is a fresh one, which is of no use afterwards."""
        if setup.validation_size is not None:
            return setup.validation_size > 0
        own = as_callbacks(model.configure_callbacks())
        if any(map(_may_act, [*setup.trainer_options(job)["callbacks"], *own])):
            return True
        if not overrides(model, "validation_step"):
            return False
        schedulers = (trial_optimization(model) or ([], []))[1] * model.automatic_optimization
        if any(x.reduce_on_plateau and not names.is_training(x.monitor) for x in schedulers):
            return True
        try:
            has_hooks = bool(refuse_module(model))
            # A number such as a rate does not decide what the steps touch.
            kind = type(model), repr([x for x in job.params.values() if not isinstance(x, float)])
            if not has_hooks and (kind in self._harmless or _steps_touch_nothing(model, batches())):
                self._harmless.add(kind)
                return False
            return _validation_matters(setup, job, batches(), has_hooks)
        except FAILURES:  # the data cannot be read, which the job will report
            return False


def _may_act(callback: Any) -> bool:
    if is_lightnings(callback, "ModelCheckpoint", "EarlyStopping"):
        return callback.monitor is not None and not names.is_training(callback.monitor)
    if isinstance(callback, HostedCallback):
        return callback.reads_validation
    return not is_lightnings(callback, *_IGNORE_VALIDATION)


def _steps_touch_nothing(model: Any, batches: Batches) -> bool:
    """Neither asks for the Trainer, and validation leaves the module as it was."""
    is_untouched = False
    with suppress(*FAILURES), undone(model), without_a_trainer(model), torch.no_grad():
        step_of(model, "training_step")(copied(batches.train[0]), 0)
        before = python_state_of(model.eval()), [x.clone() for x in model.buffers()]
        step_of(model, "validation_step")(copied(batches.validation), 0)
        is_same = python_state_of(model) == before[0]
        is_untouched = is_same and all(map(torch.equal, model.buffers(), before[1]))
    return is_untouched


def _validation_matters(setup: Setup, job: Job, batches: Batches, has_hooks: bool) -> bool:
    """Overfits one batch with and without validation, and compares the two fits."""
    watched = short_fit(setup, job, batches, _TRIAL_EPOCHS, validates=True)
    if watched.reads_validation:
        return True
    alone = short_fit(setup, job, batches, _TRIAL_EPOCHS, validates=False)
    if watched.error or alone.error:
        return has_hooks or watched.error is None
    # A hook that remembers scores may act on them later than this trial can show.
    if has_hooks and repr(watched.attributes) != repr(alone.attributes):
        return True
    tolerance = 1e-6 if setup.device.type == "cpu" else 1e-3
    pairs = ((numbers, watched.numbers[kind]) for kind, numbers in alone.numbers.items())
    return not all(
        len(one) == len(other)
        and torch.tensor(one).allclose(torch.tensor(other), rtol=tolerance, equal_nan=True)
        for one, other in pairs
    )
