"""Finds the places in a model where a dropout rate takes effect."""

import inspect
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from overfit_lightning.callbacks.base import is_a
from overfit_lightning.callbacks.patterns import Selection, plain_name

# Plain numbers that attention blocks, Hugging Face models and timm read as they run.
_RATE_ATTRIBUTES = (
    *("dropout", "dropout_p", "dropout_prob", "dropout_rate", "drop_prob", "drop_rate"),
    *("attention_dropout", "attn_dropout", "attention_probs_dropout_prob"),
    *("activation_dropout", "hidden_dropout"),
)


class TensorRateDropout(nn.Dropout):
    """``nn.Dropout`` that reads its rate from a tensor, so that compiled code need not change."""

    rate: float
    rate_tensor: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        kept = torch.rand_like(input, dtype=torch.float32) >= self.rate_tensor
        scale = 1 / (1 - self.rate_tensor).clamp(min=1e-12)
        output = (input * (kept * scale)).to(input.dtype)
        return input.copy_(output) if self.inplace else output


@dataclass(frozen=True)
class DropoutSite:
    """One rate: the attribute ``attribute`` of the layer at ``path``."""

    path: str
    layer: nn.Module
    attribute: str
    compiled: bool

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")

    @property
    def rate(self) -> float:
        if isinstance(self.layer, TensorRateDropout):
            return self.layer.rate
        return float(getattr(self.layer, self.attribute))


def find_dropout_sites(model: nn.Module) -> list[DropoutSite]:
    """Every rate in the model, named as if nothing were compiled."""
    sites = []
    compiled: dict[str, bool] = {}
    for path, layer in model.named_modules():
        compiled[path] = compiled.get(path.rpartition(".")[0], False) or is_compiled(layer)
        for attribute in _rate_attributes(layer):
            sites.append(DropoutSite(plain_name(path), layer, attribute, compiled[path]))
    return sites


def select_dropout_sites(model: nn.Module, selection: Selection) -> list[DropoutSite]:
    if not (found := find_dropout_sites(model)):
        raise ValueError(
            "There is no dropout in the model to set. Add nn.Dropout layers; p=0 will do. "
            "F.dropout with a constant, scripted layers and one-layer RNNs cannot change."
        )
    chosen = selection.choose([site.name for site in found], "dropout")
    return [site for site in found if site.name in chosen]


def mean_in_use(settings: list[float]) -> float:
    """The mean without the zeros, since placeholder layers and exempt groups would dilute it."""
    return fmean([value for value in settings if value] or [0.0])


def _rate_attributes(layer: nn.Module) -> list[str]:
    if isinstance(layer, _DropoutNd) or is_a(layer, "StochasticDepth"):
        return ["p"]
    if isinstance(layer, nn.RNNBase):
        return ["dropout"] if layer.num_layers > 1 else []  # it acts between layers only
    numbers = [name for name in _RATE_ATTRIBUTES if type(vars(layer).get(name)) in (int, float)]
    # A number that only the constructor reads is a record of a setting, not the setting.
    cls: type = type(layer)
    return [name for name in numbers if name in _names_read_after_init(cls)]


@lru_cache(maxsize=1024)
def _names_read_after_init(cls: type) -> frozenset[str]:
    builders = ("__init__", "extra_repr", "__repr__", "setup", "configure_model")
    methods = (m for base in cls.__mro__ for n, m in vars(base).items() if n not in builders)
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    codes = (getattr(function, "__code__", None) for function in functions)
    return frozenset(name for code in codes if code for name in code.co_names)


def is_compiled(layer: nn.Module) -> bool:
    """By ``torch.compile(layer)``, by ``layer.compile()``, or through a compiled method."""
    if is_a(layer, "OptimizedModule"):
        return True
    members = [*vars(layer).values(), *vars(type(layer)).values()]
    return any(
        hasattr(member, "_torchdynamo_orig_callable")
        and not getattr(member, "_torchdynamo_disable", False)
        for member in members
        if inspect.isfunction(member)
    )
