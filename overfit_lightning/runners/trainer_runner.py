"""The reference: a real Trainer for each job."""

import copy
import logging
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torchmetrics import Metric

from overfit_lightning.curves.names import Mode, infer_mode, split_loader
from overfit_lightning.engine.measure.metric_choice import RETURNED_LOSS, name_returned_loss
from overfit_lightning.engine.measure.step_values import (
    BatchMean,
    as_scalar,
    returned_loss,
    rows_in,
)
from overfit_lightning.hosts.callback import HostedCallback
from overfit_lightning.hosts.internals import callbacks_of
from overfit_lightning.hosts.namespaces import Callback, is_lightnings, namespace_of
from overfit_lightning.hosts.trainer_host import logged_modes
from overfit_lightning.runners.job import Job, Outcome, Rows, Scores
from overfit_lightning.runners.log_names import name_logs
from overfit_lightning.runners.setup import Setup

QUIET = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
# Advice that follows from choices made here, which the user cannot act on.
_NOISE = (
    ".*does not have many workers",
    ".*You defined a `validation_step` but have no `val_dataloader`",
    ".*number of training batches .* is smaller than the logging interval",
    ".*`max_epochs` was not set",
    ".*LeafSpec",
)


def run_with_trainer(setup: Setup, job: Job, reason: str) -> Outcome:
    model, options, validates = setup.build(job), setup.trainer_options(job), job.validates
    train, stop = setup.fit_rows(job, validates)
    listener = _Listener()
    with quiet_lightning():
        trainer = make_trainer(model, options, setup.device)
        name_logs(trainer.loggers, job)
        if not validates:
            trainer.limit_val_batches = 0
        if setup.data.factory is not None:
            trainer.fit(model, datamodule=setup.datamodule(job, model, train, stop))
        else:
            validation = None if stop is None else setup.score_loader(job, stop)
            trainer.fit(model, setup.train_loader(job, train, model), validation)
        epochs = trainer.current_epoch
        # The scores that follow would read as further checks of the fit.
        trainer.loggers = [DummyLogger() for _ in trainer.loggers]
        # A limit on the fit's validation must not leave rows out of a score.
        trainer.limit_val_batches = 1.0
        callbacks_of(trainer).append(listener)
        scores = {}
        for part, rows in job.scored.items():
            rows = train if rows is job.train else rows
            _validate(trainer, model, setup, job, train, rows, part)
            scores[part] = listener.scores
    model.trainer = None
    return Outcome(
        "trainer", reason, scores, listener.modes, listener.returned, validates, epochs, model=model
    )


def _validate(
    trainer: Trainer, model: Any, setup: Setup, job: Job, train: Rows, rows: Rows, part: str
) -> None:
    reset_metrics(model)
    setup.seed(job)
    if setup.data.factory is None:
        trainer.validate(model, setup.score_loader(job, rows, part), verbose=False)
        return
    datamodule = setup.datamodule(job, model, train, rows)
    build_splits = datamodule.setup
    # Many data modules build their validation set for the stage "fit" alone.
    datamodule.setup = lambda stage: build_splits("fit")
    trainer.validate(model, datamodule=datamodule, verbose=False)


def make_trainer(model: Any, options: Mapping[str, Any], device: torch.device | None) -> Trainer:
    """A Trainer with its own copies of the callbacks, plugins and loggers."""
    options = copy.deepcopy(dict(options))
    callbacks = options.pop("callbacks")
    for callback in callbacks:
        if isinstance(callback, HostedCallback):
            callback.verbose = False
    defaults = QUIET | {
        "enable_checkpointing": any(is_lightnings(x, "Checkpoint") for x in callbacks),
        "enable_progress_bar": any(is_lightnings(x, "ProgressBar") for x in callbacks),
    }
    if device is not None:
        options["devices"] = [device.index] if device.type == "cuda" else 1
    return namespace_of(model).Trainer(callbacks=callbacks, **defaults | options)


def reset_metrics(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, Metric):
            layer.reset()


def with_returned_loss(logged: Scores, returned: BatchMean) -> tuple[Scores, str | None]:
    """The scores with the loss that the step returned, if that is not logged; and its name."""
    means = [returned.mean(), returned.unweighted_mean()] if returned else []
    name = name_returned_loss(logged, means)
    is_new = name == RETURNED_LOSS and name not in logged
    return ({name: means[0]} | logged if name and is_new else logged), name


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """No banners; and Ctrl-C stays a ``KeyboardInterrupt``, which Lightning makes an exit."""
    with ExitStack() as stack:
        for name in list(logging.root.manager.loggerDict):
            if name.startswith(_LOGGERS):
                logger = logging.getLogger(name)
                if logger.level == logging.INFO:
                    stack.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.WARNING)
        stack.enter_context(warnings.catch_warnings())
        for message in _NOISE:
            warnings.filterwarnings("ignore", message)
        handler = signal.getsignal(signal.SIGINT)
        try:
            yield
        except SystemExit as exit:
            if not isinstance(exit.__context__, KeyboardInterrupt):
                raise
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, handler)
            raise KeyboardInterrupt from None


class _Listener(Callback):
    """Notes what ``trainer.validate`` logged and returned."""

    def __init__(self) -> None:
        self.scores: Scores = {}
        self.modes: dict[str, Mode | None] = {}
        self.returned: str | None = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._losses = BatchMean()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == 0 and (loss := returned_loss(outputs)) is not None:
            self._losses.add(loss.clone(), rows_in(batch))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values = trainer.callback_metrics
        # A value logged both per step and per epoch is filed under three names.
        twins = {f"{name}_{unit}" for name in values for unit in ("step", "epoch")}
        logged = {
            name: float(scalar)
            for name, value in values.items()
            if name not in twins and (scalar := as_scalar(value)) is not None
        }
        known = logged_modes(trainer)
        self.modes = {x: known.get(split_loader(x)[0]) or infer_mode(x) for x in logged}
        self.scores, self.returned = with_returned_loss(logged, self._losses)
