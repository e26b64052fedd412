"""A real fit of a few batches, which shows what a module does without running a job."""

import copy
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn

from overfit_lightning.engine.isolation.randomness import private_randomness, seed_streams
from overfit_lightning.engine.layers import tensors_of
from overfit_lightning.engine.measure.step_values import as_scalar, returned_loss
from overfit_lightning.engine.measure.train_sample import bytes_in, copied
from overfit_lightning.engine.weights.samples import sample_of
from overfit_lightning.hosts.namespaces import Callback
from overfit_lightning.hosts.patches import notice_reads_of_validation
from overfit_lightning.runners.data.factories import opened
from overfit_lightning.runners.job import Job
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.trainer_runner import make_trainer, quiet_lightning
from overfit_lightning.runners.trial import FAILURES, ignore, undone

# The Trainer's other options say how long a fit is, or what it writes.
_KEPT_OPTIONS = (
    *("max_epochs", "max_steps", "accelerator", "precision", "plugins", "inference_mode"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
)
_WORKER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
_LATER_STEPS, _LATER_STRIDE, _MOST_BYTES = 5000, 100, 2**26


@dataclass(frozen=True)
class Batches:
    """A few batches to train on, one to validate, and the data module that they came from."""

    train: list[Any]
    validation: Any
    datamodule: Any = None

    @classmethod
    def of(cls, setup: Setup, job: Job, model: nn.Module, most: int = 1) -> "Batches":
        """All are from the job's training rows."""
        job, rows = replace(job, columns=None, targets=None), job.train
        with private_randomness(setup.device):
            if setup.data.factory is not None:
                datamodule, train, scored = opened(setup, job, model, rows, rows[len(rows) // 2 :])
                return cls(_first(train, most), _first(scored, 1)[0], datamodule)
            options = {k: x for k, x in setup.loader.items() if k not in _WORKER_OPTIONS}
            setup = replace(setup, loader=options)
            scored = setup.score_loader(job, rows[-setup.batch_size_of(job) :])
            return cls(_first(setup.train_loader(job, rows, model), most), _first(scored, 1)[0])


@dataclass
class Course:
    """What happened in a short fit.

    Attributes:
        numbers: Losses, norms, settings and scores, by kind and in the order in which they came.
        attributes: The module's plain numbers and long lists at the end.
        reads_validation: Whether the user's code looked at the Trainer's metrics or loaders.
        error: The type of the exception that ended it, if one did.
    """

    numbers: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    attributes: dict[str, float] = field(default_factory=dict)
    reads_validation: bool = False
    error: str | None = None


def short_fit(
    setup: Setup,
    job: Job,
    batches: Batches,
    epochs: int,
    *,
    validates: bool,
    callbacks: list[Any] | None = None,
    rewinds_every: int | None = None,
) -> Course:
    """``rewinds_every`` so many steps to the first weights, which keeps rounding from growing."""
    course, given = Course(), setup.trainer_options(job)
    options = {name: given[name] for name in _KEPT_OPTIONS if name in given}
    options |= {"callbacks": callbacks or [], "logger": bool(given.get("logger")) and DummyLogger()}
    train, validation = _Loader(batches.train), _Loader([batches.validation])
    try:
        with private_randomness(setup.device), quiet_lightning():
            model = setup.build(job)
            trainer: Any = make_trainer(model, options, setup.device)
            trainer.limit_val_batches = 1.0 if validates else 0
            trainer.callbacks.append(_Observer(course, epochs, rewinds_every))
            notice_reads_of_validation(trainer, lambda: setattr(course, "reads_validation", True))
            data = {"train_dataloaders": train, "val_dataloaders": validation}
            if batches.datamodule is not None:
                data = {"datamodule": (datamodule := copy.copy(batches.datamodule))}
                vars(datamodule).update(setup=ignore, prepare_data=ignore, teardown=ignore)
                datamodule.train_dataloader = lambda: train
                datamodule.val_dataloader = lambda: validation
            model.configure_callbacks = lambda: []
            with undone(model, setup.make_model, batches.datamodule, device=setup.device):
                trainer.fit(model, **data)
    except FAILURES as error:
        course.error = type(error).__name__
    return course


def _first(loader: Any, most: int) -> list[Any]:
    batches: list[Any] = []
    for batch in islice(loader[0] if isinstance(loader, list) else loader, most):
        batches.append(batch)
        if bytes_in(batches) > _MOST_BYTES:
            break
    return batches


class _Loader:
    """Serves copies, since a step may edit its batch."""

    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Any:
        return map(copied, self._batches)


class _Observer(Callback):
    def __init__(self, course: Course, epochs: int, rewinds_every: int | None) -> None:
        self._course, self._numbers = course, course.numbers
        self._epochs, self._rewinds_every = epochs, rewinds_every
        self._first: list[tuple[Tensor, Tensor]] = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._numbers["first weights"] += _sizes(module)
        for config in trainer.lr_scheduler_configs:
            self._note_numbers(vars(config.scheduler) | {"frequency": config.frequency})
        if self._rewinds_every:
            trained = (x for x in module.parameters() if not nn.parameter.is_lazy(x))
            self._first = [(x, x.detach().clone()) for x in trained if x.requires_grad]

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # Validation may have drawn numbers, which is no way of acting on training.
        seed_streams(module.device, trainer.current_epoch)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        gradients = (x.grad for x in module.parameters() if x.grad is not None)
        self._numbers["gradients"].append(
            float(sum(x.float().norm() ** 2 for x in gradients) ** 0.5)
        )

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if (loss := returned_loss(outputs)) is not None:
            self._numbers["losses"].append(float(loss))
        self._note_settings(trainer)
        if self._first:
            moves = sum(float((x.detach() - first).norm()) ** 2 for x, first in self._first)
            self._numbers["updates"].append(moves**0.5)
            if len(self._numbers["updates"]) % (self._rewinds_every or 1) == 0:
                for weight, first in self._first:
                    weight.data.copy_(first)

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if (loss := returned_loss(outputs)) is not None:
            self._numbers["score: returned"].append(float(loss))

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        for name, value in trainer.callback_metrics.items():
            if (scalar := as_scalar(value)) is not None:
                self._numbers[f"score: {name}"].append(float(scalar))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        done = trainer.current_epoch + 1
        self._numbers["epochs"] = [done]
        trainer.should_stop |= done >= self._epochs

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._numbers["last weights"] += [] if self._rewinds_every else _sizes(module)
        for name, value in vars(module).items():
            if isinstance(value, float) or (isinstance(value, Tensor) and not value.ndim):
                self._course.attributes[name] = float(value)
            elif isinstance(value, list) and len(value) > 1:
                self._course.attributes[name] = len(value)
        by_step = [x.scheduler for x in trainer.lr_scheduler_configs if x.interval == "step"]
        with suppress(Exception):  # some refuse to go past their end
            for step in range(_LATER_STEPS if by_step and self._rewinds_every else 0):
                for scheduler in by_step:
                    scheduler.step()
                if step % _LATER_STRIDE == 0:
                    self._note_settings(trainer)

    def _note_settings(self, trainer: Any) -> None:
        for group in (x for optimizer in trainer.optimizers for x in optimizer.param_groups):
            self._note_numbers(group)

    def _note_numbers(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            values = value if isinstance(value, tuple | list) else [value]
            if (
                name[0] != "_"
                and values
                and all(type(x) in (int, float, bool) or _is_scalar(x) for x in values)
            ):
                self._numbers[f"setting: {name}"] += map(float, values)


def _is_scalar(value: Any) -> bool:
    return type(value) is Tensor and not value.ndim


@torch.no_grad()
def _sizes(module: nn.Module) -> list[float]:
    """Two numbers for each tensor, of which the second changes with the order of its values."""
    samples = (sample_of(x).double() for x in tensors_of(module).values() if not x.is_complex())
    return [float(y.norm()) for x in samples for y in (x, x.cumsum(0))]
