"""What the fast path accepts. Each function gives the reason for a refusal, or ``None``."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from lightning.pytorch import Trainer

from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
from overfit_lightning.hosts.namespaces import namespace_of, overrides
from overfit_lightning.hosts.steps import fetches_its_batches
from overfit_lightning.runners.trainer_runner import QUIET

# Options that the loop carries out, or that concern only files and logs that it does not write.
_ANY_VALUE = {
    *("max_epochs", "min_epochs", "gradient_clip_val", "gradient_clip_algorithm", "callbacks"),
    *("accelerator", "devices", "default_root_dir", "log_every_n_steps", "inference_mode"),
}
_PLAIN_VALUES = {
    **{name: option.default for name, option in inspect.signature(Trainer).parameters.items()},
    **QUIET,
    "enable_checkpointing": False,
}
# Methods that the loop calls, or that a Trainer would not call in a fit or a validation.
_MAY_OVERRIDE = (
    *("forward", "training_step", "validation_step", "configure_optimizers", "test_", "predict_"),
    *("on_test_", "on_predict_", "train_dataloader", "val_dataloader", "on_save_checkpoint"),
    *("on_load_checkpoint", "freeze", "unfreeze", "to_"),
)


def refuse_options(options: Mapping[str, Any]) -> str | None:
    for name, value in options.items():
        is_full_precision = name == "precision" and value in (32, "32", "32-true")
        if name not in _ANY_VALUE and value != _PLAIN_VALUES.get(name) and not is_full_precision:
            return f"the fast path does not carry out the Trainer option {name}={value!r}"
    for position, callback in enumerate(options["callbacks"]):
        if position or type(callback) is not DivergenceEarlyStopping:
            return f"the callback {type(callback).__name__} needs a Trainer"
    if options.get("max_epochs") is None or options["max_epochs"] < 1:
        return "the fast path needs max_epochs"
    return None


def refuse_module(module: Any) -> str | None:
    for hook in _hooks_of(namespace_of(module).LightningModule):
        if overrides(module, hook):
            return f"the module's {hook} needs a Trainer"
    if not module.automatic_optimization:
        return "the module optimises manually"
    for step in (module.training_step, module.validation_step):
        if fetches_its_batches(step):
            return "a step fetches its own batches"
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        return "the module has lazy layers"
    return None


def refuse_optimization(optimizers: list[Any], schedulers: list[Any]) -> str | None:
    if len(optimizers) != 1:
        return f"the module has {len(optimizers)} optimisers"
    if isinstance(optimizers[0], torch.optim.LBFGS):
        return "LBFGS repeats the step"
    for part in (optimizers[0], *(config.scheduler for config in schedulers)):
        if not type(part).__module__.startswith("torch.optim"):
            return f"{type(part).__name__} is not one of torch's own"
    if any(config.reduce_on_plateau and config.interval != "epoch" for config in schedulers):
        return "ReduceLROnPlateau acts on every step"
    return None


@cache
def _hooks_of(base: type) -> list[str]:
    own = (cls for cls in base.__mro__ if cls not in torch.nn.Module.__mro__)
    methods = (name for cls in own for name, x in vars(cls).items() if inspect.isfunction(x))
    return [name for name in methods if not name.startswith(("_", *_MAY_OVERRIDE))]
