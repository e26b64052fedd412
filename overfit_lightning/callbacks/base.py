"""What every callback shares: both namespaces, a fresh start per fit, and versioned state."""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from overfit_lightning.callbacks import ranks
from overfit_lightning.callbacks.interrupts import uninterrupted
from overfit_lightning.curves.arguments import OverfitWarning

if TYPE_CHECKING:
    # The hooks are typed for one namespace; the other's have the same shape.
    class _OtherCallback: ...

else:
    from pytorch_lightning import Callback as _OtherCallback

Kind = TypeVar("Kind")

FORMAT_VERSION = 1
_STEP_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_batch_start", "on_validation_batch_end"),
)


class OverfitCallback(Callback, _OtherCallback, ABC):
    """Keeps a callback's settings apart from the state of its current fit."""

    # Attributes that point into a running fit. They are None outside one, and in copies.
    _LIVE: ClassVar[tuple[str, ...]] = ()
    _patches: ExitStack | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        callback = super().__new__(cls)
        # A saved study compares these, to tell whether its callbacks are the same.
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        vars(callback)["_arguments"] = dict(zip(names, args, strict=False)) | kwargs
        return callback

    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self._stage: str | None = None
        self._address = ranks.register(self)
        self._start_afresh()

    @abstractmethod
    def _reset(self) -> None:
        """Set the state of a fit that has not begun."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """The settings that tell two instances in one Trainer apart."""

    @abstractmethod
    def _save(self) -> dict[str, Any]:
        """The state, as plain values and tensors."""

    @abstractmethod
    def _load(self, state: dict[str, Any]) -> None: ...

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Called once when the fit ends, whether or not by an exception."""

    def _join(self, trainer: Trainer) -> None:
        """Find the other callbacks of a fit that is being set up."""

    def _is_idle(self, hook: str) -> bool:
        return getattr(type(self), hook) is getattr(Callback, hook)

    def _ready_weights(self, trainer: Trainer, module: LightningModule) -> None:
        """Finish the weights that this validation scores. Called before each extra pass."""

    def _on_best_weights(self, restored: bool) -> None:
        """The stopper has kept the weights just validated, or has put those back in the model."""

    def _results(self) -> dict[str, Any]:
        """The state that a spawned fit hands back to its parent process."""
        return self.state_dict()

    def _for_checkpoint(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
        """The entries of the state that a checkpoint holds in another form. Called on all ranks."""
        return {}

    # Lightning reads this for every hook of every step.
    @cached_property
    def state_key(self) -> str:
        return self._generate_state_key(**self._identity())

    def state_dict(self) -> dict[str, Any]:
        state = self._save()
        return state and {"format_version": FORMAT_VERSION, **state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not wind back the results of the fit.
        if self._stage not in (None, "fit") or not state_dict:
            return
        if (version := state_dict.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"{type(self).__name__} reads state of format {FORMAT_VERSION}, and this "
                f"checkpoint has format {version!r}. Upgrade overfit-lightning."
            )
        self._load(state_dict)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if state := checkpoint["callbacks"].get(self.state_key):
            state |= self._for_checkpoint(state, trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stage = "fit" if stage == "fit" else "other"
        if stage != "fit":
            return
        # Checkpoint state is loaded after this hook, so a resume loses nothing.
        self._start_afresh()
        if [other.state_key for other in self._peers(trainer)].count(self.state_key) > 1:
            raise ValueError(f"The Trainer has {self.state_key} twice. Remove one.")
        ranks.return_to_parent(trainer, self._address, self._results)
        self._join(trainer)
        # Calling empty hooks would be half of what the callbacks cost. Lightning skips None.
        for hook in _STEP_HOOKS:
            if self._is_idle(hook):
                vars(self).setdefault(hook, None)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with uninterrupted():
            self._finish(trainer, pl_module)
            self._release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        with uninterrupted():
            try:
                if self._stage == "fit":
                    self._finish(trainer, pl_module)
            except Exception as error:  # it must not hide the first, or skip the other callbacks
                self._warn(trainer, f"could not finish after the fit had failed: {error}")
            self._release()

    def __getstate__(self) -> dict[str, Any]:
        # Lightning attaches the module's logging methods, which would drag the module along.
        state = {key: value for key, value in vars(self).items() if key not in ("log", "log_dict")}
        return state | dict.fromkeys((*self._LIVE, "_stage", "_patches"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._address = ranks.register(self, self._address)
        vars(self).pop("state_key", None)

    def _start_afresh(self) -> None:
        vars(self).update(dict.fromkeys(self._LIVE))
        self._reset()

    @uninterrupted()
    def _patch(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        """Replace one object's method until the fit ends."""
        self._patches = self._patches or ExitStack()
        if name in vars(owner):
            self._patches.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._patches.callback(delattr, owner, name)
        setattr(owner, name, method)

    def _release(self) -> None:
        if self._patches is not None:
            self._patches.close()
        vars(self).update(dict.fromkeys((*self._LIVE, "_stage", "_patches")))
        for hook in _STEP_HOOKS:
            if vars(self).get(hook, True) is None:
                delattr(self, hook)

    def _peers(self, trainer: Trainer) -> list[Self]:
        """The Trainer's callbacks of this class, this one included."""
        return callbacks_like(trainer, type(self))

    def _say(self, trainer: Trainer, message: str) -> None:
        if self.verbose and trainer.is_global_zero:
            # Unlike print, this does not tear a progress bar.
            tqdm.write(f"{type(self).__name__}: {message}")

    def _warn(self, trainer: Trainer, message: str) -> None:
        if trainer.is_global_zero:
            warnings.warn(f"{type(self).__name__}: {message}", OverfitWarning, stacklevel=2)


class StatelessCallback(OverfitCallback):
    """A callback whose settings and the Trainer's counters say all, so that it saves nothing."""

    def _reset(self) -> None: ...

    def _identity(self) -> dict[str, Any]:
        return {"instance": self._address}

    def _save(self) -> dict[str, Any]:
        return {}

    def _load(self, state: dict[str, Any]) -> None: ...


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def callbacks_like(trainer: Trainer, kind: Callable[..., Kind]) -> list[Kind]:
    """The Trainer's instances of a class. It is typed as a callable so that it may be abstract."""
    cls: Any = kind
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, cls)]


def skip_once(callback: object, hook: str) -> None:
    """Have Lightning's next call of this hook do nothing."""
    vars(callback)[hook] = lambda *_: vars(callback).pop(hook)


def hides_weights(trainer: Trainer) -> bool:
    """Whether the strategy keeps the weights in flat shards of its own, out of the module."""
    return is_a(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy")


def refuse_sharding(trainer: Trainer, who: str, advice: str) -> None:
    if hides_weights(trainer):
        raise ValueError(
            f"{who} cannot work on the weights that {type(trainer.strategy).__name__} shards. "
            f"{advice} Or shard with FSDP2, through ModelParallelStrategy."
        )


def is_a(instance: object, *class_names: str) -> bool:
    """``isinstance`` by name, since each Lightning namespace has its own classes."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)
