"""Keeps the weights that scored best, and makes them the ones that the Trainer hands out."""

import copy
from itertools import count
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from overfit_lightning.callbacks import shards
from overfit_lightning.callbacks.base import OverfitCallback, callbacks_like, callbacks_of, is_a
from overfit_lightning.callbacks.patterns import listed
from overfit_lightning.callbacks.shards import Weights

_NEVER_SWAP = ("OverfitCallback", "ProgressBar", "Checkpoint", "EarlyStopping")


def copy_weights(module: LightningModule) -> Weights:
    """The module's state, copied to the CPU. Tied weights are copied once."""
    copies: dict[int, Tensor] = {}
    weights = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            weights[name] = copy.deepcopy(value)
        elif not torch.nn.parameter.is_lazy(value):
            if id(value) not in copies:
                copies[id(value)] = value.detach().to("cpu", copy=True)
            weights[name] = copies[id(value)]
    return weights


class WeightsDoNotFitError(Exception):
    """The module's structure has changed since the weights were copied."""


def exchange_weights(module: LightningModule, weights: Weights) -> Weights:
    """Load ``weights`` into the module, all or none, and return those that it held."""
    previous = copy_weights(module)
    weights = _pruned_like(previous, shards.spread_like(weights, module))
    shapes = [{(k, getattr(x, "shape", None)) for k, x in w.items()} for w in (previous, weights)]
    if changed := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise WeightsDoNotFitError(f"the model has changed since, in {listed(changed)}")
    # Starting from the module's own state keeps the layer versions that loading consults.
    state = module.state_dict()
    state.update(weights)
    module.load_state_dict(state, strict=False)
    return previous


def _pruned_like(current: Weights, weights: Weights) -> Weights:
    """Pruning splits a weight into ``_orig`` and ``_mask``, and may join them again later."""
    weights = dict(weights)
    for name in current.keys() - weights.keys():
        if f"{name}_orig" in weights and f"{name}_mask" in weights:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
        elif (plain := name.removesuffix("_orig")) in weights and f"{plain}_mask" in current:
            weights[name] = weights.pop(plain)
            weights[f"{plain}_mask"] = torch.ones_like(current[f"{plain}_mask"])
    return weights


def may_swap_after_scoring(trainer: Trainer, module: LightningModule) -> bool:
    """Whether any hook could change the weights between the last batch and the score."""

    def overrides(owner: object, hook: str) -> bool:
        function = getattr(getattr(owner, hook), "__qualname__", "")
        return function not in (f"Callback.{hook}", f"ModelHooks.{hook}")

    hooks = ("on_validation_epoch_end", "on_validation_end")
    others = [other for other in callbacks_of(trainer) if not is_a(other, *_NEVER_SWAP)]
    return overrides(module, hooks[0]) or any(overrides(o, hook) for o in others for hook in hooks)


def announce(trainer: Trainer, *, restored: bool) -> None:
    for callback in callbacks_like(trainer, OverfitCallback):
        callback._on_best_weights(restored)


def drop_running_averages(trainer: Trainer) -> None:
    """Otherwise ``validate`` and ``save_checkpoint`` would put the final average back."""
    for callback in callbacks_of(trainer):
        if is_a(callback, "WeightAveraging"):
            callback._average_model = None


def save_as_best_checkpoint(trainer: Trainer) -> None:
    """Point a bare ``trainer.test()`` at the module's weights, not at the last epoch's.

    A ``ModelCheckpoint`` that ranks its files by a metric keeps its own idea of the best.
    """
    saver: Any = trainer.checkpoint_callback
    if not is_a(saver, "ModelCheckpoint") or saver.monitor or saver.save_top_k == 0:
        return
    versions = (f"-v{number}" if number else "" for number in count())
    paths = (f"{saver.dirpath}/best{version}{saver.FILE_EXTENSION}" for version in versions)
    unused = next(path for path in paths if not get_filesystem(path).exists(path))
    # Set first, because loading the file restores this attribute from it.
    saver.best_model_path = path = trainer.strategy.broadcast(unused)
    try:
        trainer.save_checkpoint(path, weights_only=saver.save_weights_only)
    except BaseException:
        # No path is better than the last epoch's, which would be tested as if it were the best.
        saver.best_model_path = ""
        if trainer.is_global_zero and get_filesystem(path).isfile(path):
            get_filesystem(path).rm(path)
        raise
