"""Everything that is read from, or written to, Lightning's private attributes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import (
    _configure_optimizers,
    _configure_schedulers_automatic_opt,
)
from torch import Tensor

from overfit_lightning.hosts.namespaces import is_lightnings


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def steps_done(trainer: Trainer) -> int:
    loop: Any = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer_steps
    # There, global_step counts the steps of every optimiser.
    return loop.batch_progress.total.processed


@contextmanager
def movable_clock(trainer: Trainer) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that sets ``current_epoch`` and ``global_step``, until this ends."""
    loop: Any = trainer.fit_loop
    epochs, steps = (
        loop.epoch_progress.current,
        loop.epoch_loop.manual_optimization.optim_step_progress.total,
    )
    if trainer.lightning_module.automatic_optimization:
        steps = loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total

    def move(epoch: int, step: int) -> None:
        # Versions of Lightning differ in which of the two counts they read.
        epochs.processed, epochs.completed, steps.completed = epoch, epoch, step

    before = epochs.processed, epochs.completed, steps.completed
    try:
        yield move
    finally:
        epochs.processed, epochs.completed, steps.completed = before


def epochs_done(trainer: Trainer) -> int:
    progress: Any = trainer.fit_loop.epoch_progress
    return progress.current.processed


def logger_step(trainer: Trainer) -> int:
    """The step that Lightning files its own values under, so that charts line up."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_validation_due(trainer: Trainer) -> bool:
    fetcher: Any = trainer.fit_loop._data_fetcher
    return trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def validation_loaders(trainer: Trainer) -> list[Any]:
    loop = trainer._evaluation_loop
    if loop._combined_loader is None:  # the fit ended before its first validation
        loop.setup_data()
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def passes_loader_index(trainer: Trainer) -> bool:
    return len(validation_loaders(trainer)) > 1 and trainer._evaluation_loop._is_sequential


def validation_step_detector(trainer: Trainer) -> Callable[[], bool]:
    """Made in a batch's opening hook, it tells when the step runs, and not some other hook."""
    count: Any = trainer._evaluation_loop.batch_progress.total
    in_step = (count.started + 1, count.processed)
    return lambda: (count.started, count.processed) == in_step


def unsharded_sampler(sampler: Any) -> Any:
    is_wrapped = is_lightnings(sampler, "DistributedSamplerWrapper")
    return sampler.dataset._sampler if is_wrapped else sampler


def logged_in_this_step(trainer: Trainer) -> dict[str, Any]:
    # callback_metrics would also offer the mean of the epoch before, and Lightning's own
    # summary of the step waits for the GPU to fetch the progress bar's values.
    results: Any = trainer._results
    return {x.meta.name: x._forward_cache for _, x in results.valid_items() if x.meta.on_step}


def logged_metric_objects(trainer: Trainer) -> dict[str, Any]:
    results = (trainer._results or {}).values()
    return {result.meta.name: result.value for result in results if not result.is_tensor}


def prepared_batch(trainer: Trainer, batch: Any, loader: int = 0) -> Any:
    """Converted and moved as for a step, through the module's or data module's hooks."""
    module = trainer.lightning_module
    batch = trainer.precision_plugin.convert_input(batch)
    batch = module._on_before_batch_transfer(batch, dataloader_idx=loader)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader)


@contextmanager
def offering_metrics(trainer: Trainer, offered: dict[str, Tensor]) -> Iterator[None]:
    """``callback_metrics`` is ``offered`` for a while, filled with what it held."""
    connector = trainer._logger_connector
    own = connector._callback_metrics
    offered.update(own)
    connector._callback_metrics = offered
    try:
        yield
    finally:
        connector._callback_metrics = own


def attach_data(trainer: Trainer, module: LightningModule, loader: Any, datamodule: Any) -> None:
    trainer._data_connector.attach_data(module, val_dataloaders=loader, datamodule=datamodule)


@contextmanager
def attached(module: Any, trainer: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(setattr, module, "trainer", module._trainer)
        module.trainer = trainer
        yield


def configure_optimization(module: Any) -> tuple[list[Any], list[Any]]:
    """The optimisers and scheduler configurations, read as a Trainer reads them."""
    optimizers, schedulers, monitor = _configure_optimizers(module.configure_optimizers())
    return optimizers, _configure_schedulers_automatic_opt(schedulers, monitor)


def holds_stock_average(trainer: Trainer) -> bool:
    return any(getattr(x, "_average_model", None) is not None for x in callbacks_of(trainer))


def drop_stock_averages(trainer: Trainer) -> None:
    """Otherwise ``validate`` and ``save_checkpoint`` would put the final average back."""
    for callback in callbacks_of(trainer):
        if is_lightnings(callback, "WeightAveraging"):
            callback._average_model = None


def set_logger_version(logger: Any, version: str) -> None:
    logger._version, logger._experiment = version, None
