"""A Trainer's data and steps, for the passes that the engine makes beside its loops."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from overfit_lightning.engine.patches import Patches
from overfit_lightning.hosts import internals, patches
from overfit_lightning.hosts.namespaces import overrides

_FLAT_SHARDING = ("FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy")


class TrainerSteps:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._is_distributed = True

    @property
    def train_loader(self) -> Any:
        return self._trainer.train_dataloader

    @property
    def validation_loaders(self) -> list[Any]:
        return internals.validation_loaders(self._trainer)

    @property
    def validation_batches(self) -> list[float]:
        return list(self._trainer.num_val_batches)

    @property
    def has_pure_training_step(self) -> bool:
        module = self._module
        return module.automatic_optimization and not fetches_its_batches(module.training_step)

    @property
    def has_validation_end(self) -> bool:
        hooks = ("on_validation_batch_end", "on_validation_epoch_end")
        return any(overrides(self._module, hook) for hook in hooks)

    def obstacle(self) -> str | None:
        if fetches_its_batches(self._module.validation_step):
            return "validation_step fetches its own batches"
        strategy = flat_sharding_of(self._trainer)
        return strategy and f"{strategy} holds the weights"

    def reachable(self) -> list[Any]:
        trainer = self._trainer
        datamodule = getattr(trainer, "datamodule", None)
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        roots = [vars(trainer), *groups, *schedulers, *filter(None, [datamodule])]
        return [*roots, *internals.callbacks_of(trainer), self._module]

    @contextmanager
    def redirected(self, log: Callable[..., None], offered: dict[str, Tensor]) -> Iterator[None]:
        trainer = self._trainer
        with Patches() as stack:
            patches.redirect_an_extra_pass(stack, trainer, log)
            stack.enter_context(internals.offering_metrics(trainer, offered))
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
            trainer.validating = True
            # DDP shares rank 0's buffers in the first forward after training. That is undone
            # with the rest, so validation has to do it again.
            wrapper: Any = trainer.strategy.model
            if (syncs := getattr(wrapper, "require_forward_param_sync", None)) is not None:
                stack.callback(setattr, wrapper, "require_forward_param_sync", syncs)
            yield

    @contextmanager
    def undistributed(self) -> Iterator[None]:
        self._is_distributed = False
        try:
            yield
        finally:
            self._is_distributed = True

    def precision(self) -> AbstractContextManager[None]:
        return self._trainer.precision_plugin.val_step_context()

    def row_sampler(self, sampler: Any) -> Any:
        return internals.unsharded_sampler(sampler)

    def prepare(self, batch: Any, loader: int) -> Any:
        return internals.prepared_batch(self._trainer, batch, loader)

    def pretend_to_train(self) -> None:
        self._trainer.training = True
        self._module.train()

    def start_validation(self) -> None:
        self._module.on_validation_model_eval()
        self._module.on_validation_start()
        self._module.on_validation_epoch_start()

    def validation_step(self, batch: Any, index: int, loader: int) -> Any:
        module, which = self._module, self._which(loader)
        module.on_validation_batch_start(batch, index, *which)
        arguments = (batch, *_index_for(module.validation_step, index), *which)
        if self._is_distributed:
            return self._trainer.strategy.validation_step(*arguments)
        with self.precision():
            return module.validation_step(*arguments)

    def end_validation_batch(self, output: Any, batch: Any, index: int, loader: int) -> None:
        self._module.on_validation_batch_end(output, batch, index, *self._which(loader))

    def end_validation(self) -> None:
        self._module.on_validation_epoch_end()

    def training_step(self, batch: Any, index: int, loader: int) -> Any:
        step = self._module.training_step
        with self.precision():
            return step(batch, *_index_for(step, index))

    def _which(self, loader: int) -> tuple[int, ...]:
        return (loader,) if internals.passes_loader_index(self._trainer) else ()


def fetches_its_batches(step: Callable[..., Any]) -> bool:
    return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def takes_index(step: Callable[..., Any]) -> bool:
    return is_param_in_hook_signature(step, "batch_idx", min_args=2)


def flat_sharding_of(trainer: Trainer) -> str | None:
    """The strategy's name, if it keeps the weights in flat shards of its own."""
    # By name, so that other packages' versions of these strategies count too.
    is_flat = any(cls.__name__ in _FLAT_SHARDING for cls in type(trainer.strategy).__mro__)
    return type(trainer.strategy).__name__ if is_flat else None


def _index_for(step: Callable[..., Any], index: int) -> tuple[int, ...]:
    return (index,) if takes_index(step) else ()
