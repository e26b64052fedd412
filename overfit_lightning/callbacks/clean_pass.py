"""Runs the module's own ``validation_step`` on training data, and leaves no trace of it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from overfit_lightning.callbacks import ranks, shards
from overfit_lightning.callbacks.base import OverfitCallback, callbacks_like, hides_weights
from overfit_lightning.callbacks.interrupts import uninterrupted
from overfit_lightning.callbacks.isolation import (
    NotIsolatedError,
    Snapshot,
    private_randomness,
    tensor_restorer,
)
from overfit_lightning.callbacks.log_recorder import LogRecorder
from overfit_lightning.callbacks.step_values import rows_in
from overfit_lightning.callbacks.train_sample import TrainSample, sample_of_fit, sample_of_loader
from overfit_lightning.callbacks.watcher import Reading
from overfit_lightning.curves.names import split_loader

_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


@dataclass(frozen=True)
class CleanScores:
    """What the step logged and returned on the sample, the same on every rank.

    Attributes:
        loader: The validation loader that the pass stood in for.
        logged: By name. Those in ``summed`` are sums per row, to be scaled to validation's size.
    """

    loader: int
    logged: dict[str, float]
    summed: frozenset[str]
    returned: float | None

    def is_of(self, key: str) -> bool:
        """Whether the pass stood in for the loader that logs this validation metric."""
        return split_loader(key)[1] == self.loader

    def matching(self, reading: Reading) -> dict[str, float]:
        """The training value of each metric of that validation that has one."""
        values = {}
        for key in filter(lambda key: self.is_of(key) or key in self.logged, reading.values):
            if (name := split_loader(key)[0]) in self.logged:
                values[key] = self.logged[name] * (reading.rows[key] if name in self.summed else 1)
        returned_key = reading.choice.returned_key or ""
        if (
            returned_key in reading.values
            and self.returned is not None
            and self.is_of(returned_key)
        ):
            values.setdefault(returned_key, self.returned)
        return values


class CleanPass:
    """Scores a fixed training sample. Call it inside validation, on every rank."""

    def __init__(
        self,
        loader: Iterable[Any] | None = None,
        rows: int | None = None,
        like_training: bool = False,
    ) -> None:
        self._loader, self._rows, self._like_training = loader, rows, like_training
        self._latest: tuple[tuple[int, int], CleanScores] | None = None
        self._sample: TrainSample | None = None
        self._drawn_from: tuple[Any, int] | None = None
        self._batches = 0
        self._recorder = LogRecorder()
        # The same object every time, or a compiled step would be compiled again.
        self._log = torch.compiler.disable(self._recorder.log)
        self._step_edits_parameters: bool | None = None

    def scores(self, trainer: Trainer, module: LightningModule, loader_index: int) -> CleanScores:
        """The plain pass, made once for each validation however many callbacks ask."""
        moment = (trainer.fit_loop.total_batch_idx, loader_index)
        if self._latest is None or self._latest[0] != moment:
            self._latest = moment, self.run(trainer, module, loader_index)
        return self._latest[1]

    @uninterrupted()
    def run(
        self,
        trainer: Trainer,
        module: LightningModule,
        loader_index: int,
        *,
        before: Callable[[LightningModule], None] | None = None,
        after: Callable[[LightningModule], None] | None = None,
    ) -> CleanScores:
        """Make the pass. What ``before`` and ``after`` change in the module is undone with it.

        Raises ``NotIsolatedError``, on all ranks at once, if the pass cannot be made.
        """
        for callback in callbacks_like(trainer, OverfitCallback):
            callback._ready_weights(trainer, module)
        if is_param_in_hook_signature(module.validation_step, "dataloader_iter", explicit=True):
            raise NotIsolatedError("validation_step fetches its own batches")
        if hides_weights(trainer):
            raise NotIsolatedError(f"{type(trainer.strategy).__name__} holds the weights")
        self._draw_sample(trainer, loader_index)
        with ExitStack() as stack:
            stack.enter_context(private_randomness(trainer.strategy.root_device))
            _on_all_ranks(
                trainer,
                "the module could not be isolated",
                lambda: stack.enter_context(self._isolated(trainer, module)),
            )
            if before is not None:
                before(module)
            _on_all_ranks(
                trainer,
                "validation_step could not score training batches",
                lambda: self._step_through(trainer, module, loader_index),
            )
            if after is not None:
                after(module)
            # Only now, since computing a metric waits for every other rank.
            reports = _on_all_ranks(
                trainer, "a metric could not be computed", self._recorder.report, share=True
            )
        returned = ranks.pooled([(report.returned, report.rows) for report in reports])
        logged = ranks.pooled([(report.logged, report.rows) for report in reports])
        return CleanScores(loader_index, logged, reports[0].summed, returned.get("loss"))

    def _draw_sample(self, trainer: Trainer, loader_index: int) -> None:
        source = self._loader if self._loader is not None else trainer.train_dataloader
        drawn_from = self._drawn_from
        if drawn_from and drawn_from[0] is source and drawn_from[1] == loader_index:
            return

        def draw() -> int:
            if self._loader is not None:
                self._sample = sample_of_loader(self._loader)
            else:
                self._sample = sample_of_fit(trainer, loader_index, self._rows, self._like_training)
            return self._sample.length

        # A step may talk to the other ranks, so all take the same number.
        failure = "the training sample could not be loaded"
        with private_randomness(trainer.strategy.root_device):
            self._batches = min(_on_all_ranks(trainer, failure, draw, share=True))
        self._drawn_from = (source, loader_index)

    def _step_through(self, trainer: Trainer, module: LightningModule, loader_index: int) -> None:
        assert self._sample is not None
        strategy, recorder = trainer.strategy, self._recorder
        val_loop = trainer.fit_loop.epoch_loop.val_loop
        which = (loader_index,) if val_loop._is_sequential and val_loop.num_dataloaders > 1 else ()
        takes_index = is_param_in_hook_signature(module.validation_step, "batch_idx", min_args=2)
        recorder.start()
        with closing(iter(self._sample)) as batches:  # type: ignore[type-var]
            for index, batch in enumerate(islice(batches, self._batches)):
                batch = trainer.precision_plugin.convert_input(batch)
                batch = module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
                batch = strategy.batch_to_device(batch, dataloader_idx=loader_index)
                recorder.start_batch(rows_in(batch))
                module.on_validation_batch_start(batch, index, *which)
                position = (index, *which) if takes_index else which
                recorder.add_output(strategy.validation_step(batch, *position))

    @contextmanager
    def _isolated(self, trainer: Trainer, module: LightningModule) -> Iterator[None]:
        with ExitStack() as stack:
            shards.reshard(module)
            snapshot = stack.enter_context(Snapshot([module, *_class_level_state(module)]))
            datamodule = getattr(trainer, "datamodule", None)
            if datamodule is not None and _user_defines(datamodule, _TRANSFER_HOOKS):
                stack.enter_context(Snapshot([datamodule], data=True))
            stack.enter_context(self._parameters_kept(module))
            stack.callback(shards.reshard, module)
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            # DDP shares rank 0's buffers in the first forward after training. That is undone
            # with the rest, so validation has to do it again.
            wrapper: Any = trainer.strategy.model
            if (syncs := getattr(wrapper, "require_forward_param_sync", None)) is not None:
                stack.callback(setattr, wrapper, "require_forward_param_sync", syncs)
            for metric in snapshot.metrics:
                metric.reset()
            vars(module).update(log=self._log, _current_fx_name="validation_step")
            yield

    @contextmanager
    def _parameters_kept(self, module: LightningModule) -> Iterator[None]:
        """Few steps edit parameters, so they are copied only until the first pass has shown."""
        parameters = list(module.parameters())
        versions = [parameter._version for parameter in parameters]
        gradients = [parameter.grad for parameter in parameters]
        copied = parameters if self._step_edits_parameters in (None, True) else []
        restorers = [tensor_restorer(parameter) for parameter in copied]
        for parameter in parameters:
            parameter.grad = None
        try:
            yield
        finally:
            edited = versions != [parameter._version for parameter in parameters]
            restored = [restore() for restore in restorers]
            self._step_edits_parameters = self._step_edits_parameters or edited or any(restored)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient


def _on_all_ranks(
    trainer: Trainer, failure: str, work: Callable[[], Any], *, share: bool = False
) -> list[Any]:
    """Do the work here, and fail on every rank if it failed on any."""
    result, problem = None, None
    try:
        result = work()
    except NotIsolatedError as error:
        problem = f"{failure}: {error}"
    except Exception as error:
        problem = f"{failure} ({type(error).__name__}: {error})"
    outcomes = ranks.gather(trainer, (result if share else None, problem))
    for _, problem in outcomes:
        if problem:
            raise NotIsolatedError(problem)
    return [result for result, _ in outcomes]


def _user_classes(instance: object) -> list[type]:
    libraries = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "builtins")
    classes = type(instance).__mro__
    return [cls for cls in classes if cls.__module__.partition(".")[0] not in libraries]


def _user_defines(instance: object, hooks: Iterable[str]) -> bool:
    return any(hook in vars(cls) for cls in _user_classes(instance) for hook in hooks)


def _class_level_state(module: LightningModule) -> list[Any]:
    members = (member for cls in _user_classes(module) for member in vars(cls).values())
    return [member for member in members if isinstance(member, list | dict | set)]
