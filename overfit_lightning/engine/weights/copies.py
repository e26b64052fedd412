"""Copies a model's state out, and loads such a copy back."""

import copy
from collections.abc import Container

import torch
from torch import Tensor, nn

from overfit_lightning.engine.patterns import listed
from overfit_lightning.engine.weights import shards
from overfit_lightning.engine.weights.shards import Weights


class WeightsDoNotFitError(Exception):
    """The model's structure has changed since the weights were copied."""


def copy_weights(model: nn.Module, frozen: Container[str] = ()) -> Weights:
    """The model's state but for ``frozen``, copied to the CPU. Tied weights are copied once."""
    copies: dict[int, Tensor] = {}
    weights = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            weights[name] = copy.deepcopy(value)
        elif name not in frozen and not nn.parameter.is_lazy(value):
            if id(value) not in copies:
                copies[id(value)] = value.detach().to("cpu", copy=True)
            weights[name] = copies[id(value)]
    return weights


def exchange_weights(model: nn.Module, weights: Weights, frozen: Container[str] = ()) -> Weights:
    """Load ``weights`` into the model, all or none, and return those that it held."""
    previous = copy_weights(model, frozen)
    weights = _pruned_like(previous, shards.spread_like(weights, model))
    shapes = [{(k, getattr(x, "shape", None)) for k, x in w.items()} for w in (previous, weights)]
    if changed := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise WeightsDoNotFitError(f"the model has changed since, in {listed(changed)}")
    # Starting from the model's own state keeps the layer versions that loading consults.
    state = model.state_dict()
    state.update(weights)
    model.load_state_dict(state, strict=False)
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
