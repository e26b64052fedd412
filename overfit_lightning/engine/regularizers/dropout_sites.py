"""Finds the places in a model where a dropout rate takes effect."""

import re
import sys
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_pre_hook

from overfit_lightning.engine.layers import is_compiled
from overfit_lightning.engine.patches import Patches
from overfit_lightning.engine.patterns import Selection, plain_name
from overfit_lightning.engine.regularizers.dropout_layers import TensorRateDropout

# Plain numbers that attention blocks, Hugging Face models and timm read as they run.
_RATE_ATTRIBUTES = (
    *("dropout", "dropout_p", "dropout_prob", "dropout_rate", "drop_prob", "drop_rate"),
    *("attention_dropout", "attn_dropout", "attention_probs_dropout_prob"),
    *("activation_dropout", "hidden_dropout"),
)
_MISSING = object()
NO_DROPOUT = (
    "There is no dropout in the model to set. Add nn.Dropout layers; p=0 will do. "
    "F.dropout with a constant, scripted layers and one-layer RNNs cannot change."
)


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
    def may_be_a_record(self) -> bool:
        """A number on the user's own layer may only note how it was built."""
        return not isinstance(self.layer, (_DropoutNd, nn.RNNBase, nn.MultiheadAttention))

    @property
    def rate(self) -> float:
        if isinstance(self.layer, TensorRateDropout):
            return self.layer.rate
        return float(vars(self.layer)[self.attribute])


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
        raise ValueError(NO_DROPOUT)
    chosen = selection.choose([site.name for site in found], "dropout")
    return [site for site in found if site.name in chosen]


def depth_proportions(own: dict[str, float]) -> dict[str, float]:
    """For rates that rise from block to block, each as a share of the last; otherwise 1."""
    series: dict[str, list[str]] = {}
    for name in own:
        series.setdefault(re.sub(r"\d+", "", name), []).append(name)
    proportions = dict.fromkeys(own, 1.0)
    for names in series.values():
        rates = [own[name] for name in names]
        # A lone rate after zeros is more likely a layer after placeholders.
        if rates == sorted(rates) and len(set(rates) - {0}) > 1:
            proportions |= {name: own[name] / rates[-1] for name in names}
    return proportions


def mean_in_use(settings: list[float]) -> float:
    """The mean without the zeros, since placeholder layers and exempt groups would dilute it."""
    return fmean([value for value in settings if value] or [0.0])


def _rate_attributes(layer: nn.Module) -> list[str]:
    stochastic_depth = getattr(sys.modules.get("torchvision.ops"), "StochasticDepth", ())
    if isinstance(layer, (_DropoutNd, stochastic_depth)):
        return ["p"]
    if isinstance(layer, nn.RNNBase):
        return ["dropout"] if layer.num_layers > 1 else []  # it acts between layers only
    numbers = {name: vars(layer).get(name) for name in _RATE_ATTRIBUTES}
    return [name for name, x in numbers.items() if type(x) in (int, float) and 0 <= x <= 1]  # type: ignore[operator]


class RateReads(Patches):
    """Notes which rates the model reads as it runs, until it is closed."""

    def __init__(self, sites: list[DropoutSite]) -> None:
        super().__init__()
        self._sites = sites
        self._read: set[tuple[int, str]] = set()
        self._ran: set[int] = set()
        for cls, attribute in {(type(site.layer), site.attribute) for site in sites}:
            self.replace(cls, attribute, self._spy(attribute, getattr(cls, attribute, _MISSING)))
        self.enter_context(register_module_forward_pre_hook(lambda x, _: self._ran.add(id(x))))

    def records(self) -> list[DropoutSite]:
        """Those whose layer has run in training mode without a look at them."""
        return [
            site
            for site in self._sites
            if (id(site.layer), site.attribute) not in self._read
            and site.layer.training
            and not self._ran.isdisjoint(map(id, site.layer.modules()))
        ]

    def _spy(self, attribute: str, default: Any) -> property:
        def read(layer: nn.Module) -> Any:
            self._read.add((id(layer), attribute))
            if (value := vars(layer).get(attribute, default)) is _MISSING:
                raise AttributeError(attribute)  # a layer of that name is looked up next
            return value

        return property(read, lambda layer, value: vars(layer).update({attribute: value}))
