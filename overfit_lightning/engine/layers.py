"""Questions about a model's layers, and their modes."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.modules.batchnorm import _NormBase

from overfit_lightning.engine.patterns import plain_name


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its own mode again, so that a frozen BatchNorm stays frozen."""
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with modes_kept(model):
        model.eval()
        yield


def tensors_of(model: nn.Module, *, recurse: bool = True) -> dict[str, Tensor]:
    """The parameters and buffers that have taken shape."""
    tensors = dict(model.named_parameters(recurse=recurse))
    named = tensors | dict(model.named_buffers(recurse=recurse))
    return {name: x for name, x in named.items() if not nn.parameter.is_lazy(x)}


def layers_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Named as if nothing were compiled."""
    return {plain_name(path): layer for path, layer in model.named_modules()}


def biases_and_norms(model: nn.Module) -> set[int]:
    """The ids of the parameters that decay usually leaves alone."""
    return {
        id(parameter)
        for layer in model.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if "bias" in name
        or isinstance(layer, _NormBase)
        or type(layer).__name__.endswith("Norm")
        or (not nn.parameter.is_lazy(parameter) and parameter.ndim < 2)
    }


def has_compiled_layers(model: nn.Module) -> bool:
    return any(map(is_compiled, model.modules()))


def is_compiled(layer: nn.Module) -> bool:
    """By ``torch.compile(layer)``, by ``layer.compile()``, or through a compiled method."""
    if isinstance(layer, OptimizedModule):
        return True
    members = [*vars(layer).values(), *vars(type(layer)).values()]
    return any(
        hasattr(member, "_torchdynamo_orig_callable")
        and not getattr(member, "_torchdynamo_disable", False)
        for member in members
        if inspect.isfunction(member)
    )
