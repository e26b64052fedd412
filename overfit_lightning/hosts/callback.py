"""The bases of the public callbacks: settings, a part for each fit, and versioned state."""

import inspect
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from overfit_lightning.engine.part import Part, WatchingPart
from overfit_lightning.engine.stored_state import sharing_with, states_in, upgraded, versioned
from overfit_lightning.hosts import patches, spawn
from overfit_lightning.hosts.internals import callbacks_of
from overfit_lightning.hosts.namespaces import Callback
from overfit_lightning.hosts.trainer_fit import TrainerFit

P = TypeVar("P", bound=Part)

_UNUSED_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
_BATCH_HOOKS = (
    *("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_batch_start", "on_validation_batch_end"),
)


class HostedCallback(Callback, ABC):
    """The first of these in a Trainer starts the engine for all, and passes the hooks on to it."""

    # The running fit, and the same again in the callback that drives it.
    _fit: TrainerFit | None = None
    _driven: TrainerFit | None = None
    _stage: str | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        callback = super().__new__(cls)
        # A saved study compares these, to tell whether its callbacks are the same.
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        vars(callback)["_arguments"] = dict(zip(names, args, strict=False)) | kwargs
        return callback

    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self._address = spawn.register(self)

    @property
    @abstractmethod
    def members(self) -> "list[PartCallback[Any]]":
        """The callbacks that this one stands for: itself, unless it is a set."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """The settings that tell two instances in one Trainer apart."""

    @abstractmethod
    def _load(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def _results(self) -> dict[str, Any]:
        """The state that a spawned fit hands back to its parent process."""

    @property
    def reads_validation(self) -> bool:
        """Whether it needs the fit to have validation data."""
        return any(member.reads_validation for member in self.members)

    # Lightning reads this for every hook of every step.
    @cached_property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{self._identity()!r}"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not wind back the results of the fit.
        if self._stage in (None, "fit") and state_dict:
            self._load(upgraded(state_dict, type(self).__name__))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states = states_in(checkpoint["callbacks"])
        for member in self.members:
            if state := states.get(member.state_key):
                state |= member.part.for_checkpoint(state, trainer.is_global_zero)
                if weights := state.get("weights"):
                    state["weights"] = sharing_with(checkpoint.get("state_dict", {}), weights)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take over state that was saved under another key, as by a set or a single callback."""
        saved = checkpoint["callbacks"]
        own = states_in({self.state_key: saved[self.state_key]} if self.state_key in saved else {})
        claimed = {member.state_key for x in _hosted(trainer) for member in x.members}
        for member in self.members if self._stage == "fit" else ():
            for key, state in states_in(saved).items() if member.state_key not in own else ():
                if key == member.state_key or (key not in claimed and member.succeeds(key, state)):
                    member.load_state_dict(state)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stage = "fit" if stage == "fit" else "other"
        if stage != "fit":
            return
        spawn.return_to_parent(trainer, self._address, self._results)
        # Checkpoint state is loaded after this hook, so a resume loses nothing.
        if (hosted := _hosted(trainer))[0] is self:
            self._driven = _start_fit(trainer, hosted)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driven:
            self._driven.start_training()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driven:
            self._driven.engine.start_epoch()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._driven:
            self._driven.engine.start_batch()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._driven:
            self._driven.engine.before_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._driven:
            self._driven.end_batch(outputs, batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driven:
            self._driven.start_validation()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._driven:
            self._driven.start_validation_batch(batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._driven:
            self._driven.end_validation_batch(outputs, batch, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driven:
            self._driven.end_validation_batches()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driven:
            self._driven.end_validation()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driven:
            self._driven.engine.end_training()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driven:
            self._driven.end()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        callbacks = callbacks_of(trainer)
        try:
            if self._driven:
                self._driven.end_after(exception, callbacks[callbacks.index(self) + 1 :])
        finally:
            self._leave()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave()

    def __getstate__(self) -> dict[str, Any]:
        # Lightning attaches the module's logging methods, which would drag the module along.
        of_the_fit = {"log", "log_dict", "_fit", "_driven", "_stage", "state_key"}
        return {
            name: value
            for name, value in vars(self).items()
            if name not in of_the_fit and not (name.startswith("on_") and value is None)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._address = spawn.register(self, self._address)

    def _leave(self) -> None:
        if self._driven:
            self._driven.patches.close()
        self._fit = self._driven = self._stage = None


class PartCallback(HostedCallback, Generic[P]):
    """Holds settings, and gives each fit a new part that is made from them."""

    def __init__(self, verbose: bool) -> None:
        super().__init__(verbose)
        self.start_afresh()

    @abstractmethod
    def _new_part(self) -> P: ...

    @property
    def members(self) -> "list[PartCallback[Any]]":
        return [self]

    @property
    def reads_validation(self) -> bool:
        return isinstance(self.part, WatchingPart)

    def start_afresh(self) -> None:
        self.part = self._new_part()
        self.part.label, self.part.verbose = type(self).__name__, bool(self.verbose)

    def succeeds(self, key: str, state: dict[str, Any]) -> bool:
        """Whether it can go on from this state of a callback with other settings."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return versioned(self.part.state_dict())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"part": self.part.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.start_afresh()
        self.part.load_state_dict(state["part"])

    def _identity(self) -> dict[str, Any]:
        """One that saves nothing may be there any number of times."""
        return {"instance": self._address}

    def _load(self, state: dict[str, Any]) -> None:
        self.part.load_state_dict(state)

    def _results(self) -> dict[str, Any]:
        return versioned(self.part.results())


def _hosted(trainer: Trainer) -> list[HostedCallback]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, HostedCallback)]


def _start_fit(trainer: Trainer, hosted: list[HostedCallback]) -> TrainerFit:
    keys = [member.state_key for callback in hosted for member in callback.members]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"The Trainer has {twice[0]} twice. Remove one.")
    for callback in hosted:
        for member in callback.members:
            member.start_afresh()
            member.part.verbose &= bool(callback.verbose)
    fit = TrainerFit(trainer, [member.part for callback in hosted for member in callback.members])
    for callback in hosted:
        callback._fit = fit
        for hook in _UNUSED_HOOKS + _BATCH_HOOKS * (callback is not hosted[0]):
            if getattr(getattr(callback, hook), "__func__", None) is getattr(HostedCallback, hook):
                patches.skip_until_closed(fit.patches, callback, hook)
    return fit
