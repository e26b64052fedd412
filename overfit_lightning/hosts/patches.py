"""Every method of Lightning's that is replaced, each because no hook serves."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from overfit_lightning.engine.isolation import fence
from overfit_lightning.engine.patches import Patches
from overfit_lightning.hosts.namespaces import PACKAGES

Context = Callable[[], AbstractContextManager[None]]


def around_validation(patches: Patches, trainer: Trainer, context: Context) -> None:
    """The first hook comes after ``eval()``, and other hooks swap or save weights too."""
    _enclose(patches, trainer.fit_loop.epoch_loop.val_loop, "run", context)


def around_saving(patches: Patches, trainer: Trainer, context: Context) -> None:
    """The file is written after the last hook."""
    _enclose(patches, trainer, "save_checkpoint", context)


def _enclose(patches: Patches, owner: Any, name: str, context: Context) -> None:
    method = getattr(owner, name)

    def enclosed(*arguments: Any, **options: Any) -> Any:
        with context():
            return method(*arguments, **options)

    patches.replace(owner, name, enclosed)


def edit_training_batches(patches: Patches, trainer: Trainer, edit: Callable[[Any], Any]) -> None:
    """Lightning ignores what its batch hooks return."""
    step = trainer.strategy.training_step

    def edited_step(batch: Any, *arguments: Any, **options: Any) -> Any:
        return step(edit(batch), *arguments, **options)

    patches.replace(trainer.strategy, "training_step", edited_step)


def choose_saved_weights(patches: Patches, trainer: Trainer, choose: Callable[..., Any]) -> None:
    """No callback hook reaches a weights-only checkpoint, and this reaches every kind."""
    get_state = trainer.strategy.lightning_module_state_dict
    patches.replace(trainer.strategy, "lightning_module_state_dict", partial(choose, get_state))


def add_to_every_checkpoint(
    trainer: Trainer, add: Callable[[Trainer, dict[str, Any]], None]
) -> None:
    """Likewise. This one stays, for the checkpoints that are saved after the fit."""
    vars(trainer.strategy)["save_checkpoint"] = partial(_save_checkpoint, trainer.strategy, add)


def _save_checkpoint(
    strategy: Any, add: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **options: Any
) -> None:
    add(strategy.lightning_module.trainer, checkpoint)
    type(strategy).save_checkpoint(strategy, checkpoint, *args, **options)


def redirect_an_extra_pass(patches: Patches, trainer: Trainer, log: Callable[..., None]) -> None:
    """What the module logs goes to ``log``, and it can save no checkpoint."""
    patches.replace(trainer.lightning_module, "log", log)
    patches.replace(trainer.lightning_module, "_current_fx_name", "validation_step")
    patches.replace(
        trainer, "save_checkpoint", lambda *_, **__: fence.block("it saves a checkpoint")
    )


def send_to_parent(trainer: Trainer, extra: Callable[[], dict[str, Any]]) -> None:
    """No hook runs in the parent of a spawned fit. This stays, and ends with the child."""
    launcher: Any = trainer.strategy.launcher
    if collect := getattr(launcher, "get_extra_results", None):
        launcher.get_extra_results = lambda trainer: collect(trainer) | extra()


def notice_reads_of_validation(trainer: Trainer, notice: Callable[[], None]) -> None:
    """For a Trainer that is thrown away afterwards. Only reads by the user's code count."""
    cls: Any = type(trainer)

    def spy(name: str) -> property:
        def read(trainer: Trainer) -> Any:
            package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if package not in (*PACKAGES, "overfit_lightning"):
                notice()
            return getattr(cls, name).fget(trainer)

        return property(read)

    names = ("callback_metrics", "logged_metrics", "progress_bar_metrics", "val_dataloaders")
    trainer.__class__ = type(cls.__name__, (cls,), {name: spy(name) for name in names})


def skip_once(callback: object, hook: str) -> None:
    """Have Lightning's next call of this hook do nothing."""
    vars(callback)[hook] = lambda *_: vars(callback).pop(hook)


def skip_until_closed(patches: Patches, callback: object, hook: str) -> None:
    """Calling empty hooks would be half of what the callbacks cost. Lightning skips ``None``."""
    patches.replace(callback, hook, None)
