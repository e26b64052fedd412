"""Sets the rates of a model's own dropout layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.layers import has_compiled_layers
from overfit_lightning.engine.patterns import Selection, listed
from overfit_lightning.engine.regularizers import dropout_sites
from overfit_lightning.engine.regularizers.dropout_layers import CpuDropout, TensorRateDropout
from overfit_lightning.engine.regularizers.dropout_sites import (
    DropoutSite,
    RateReads,
)
from overfit_lightning.engine.regularizers.regularizer import Regularizer

COMPILED_LEVELS = 4


class Dropout(Regularizer):
    """Its strength is each layer's rate, a factor on its own rate, or the least rate for it.

    Args:
        compiled: Whether the layers run compiled. By default this is read off the model.
        is_optional: A model without dropout is no error.

    Attributes:
        own_share: As the least rate, the share of each layer's own rate that it keeps.
        records: The names of numbers that looked like rates, and that the model does not read.
    """

    name = "dropout"

    def __init__(
        self,
        selection: Selection,
        meaning: Literal["rate", "factor", "least"],
        compiled: bool | None = None,
        *,
        is_optional: bool = False,
    ) -> None:
        super().__init__()
        self._selection, self._meaning = selection, meaning
        self._compiled, self._is_optional = compiled, is_optional
        self.highest = self.highest if meaning == "factor" else 1.0
        self.own_share = 1.0
        self.records: set[str] = set()
        self._sites: dict[str, DropoutSite] = {}
        self._proportions: dict[str, float] = {}
        self._plain_layers: set[str] = set()
        self._levels: list[float] = []
        self._reads: RateReads | None = None

    @property
    def typical_rate(self) -> float:
        """Rates that rise with depth count as the last of them."""
        shares = self._proportions
        rates = [site.rate / shares[name] for name, site in self._sites.items() if shares[name]]
        return dropout_sites.mean_in_use(rates)

    def attach(self, host: Host, own: dict[str, float]) -> None:
        model = host.model
        if self._is_optional and not dropout_sites.find_dropout_sites(model):
            return
        sites = dropout_sites.select_dropout_sites(model, self._selection)
        if self._compiled is not None:
            sites = [replace(site, compiled=self._compiled) for site in sites]
        self._sites = {site.name: site for site in sites}
        self.own = {site.name: own.setdefault(site.name, site.rate) for site in sites}
        self._proportions = dropout_sites.depth_proportions(self.own)
        if self._meaning == "factor" and not any(self.own.values()):
            raise ValueError("relative=True multiplies the model's dropout rates, and all are 0.")
        for site in sites:
            if site.compiled and type(site.layer) is nn.Dropout:
                self._read_rate_from_tensor(site.layer, host.device)
            elif self._meaning == "least" and type(site.layer) is nn.Dropout:
                self.patches.callback(setattr, site.layer, "__class__", nn.Dropout)
                self._plain_layers.add(site.name)
        doubtful = [site for site in sites if site.may_be_a_record]
        if doubtful and not (self._compiled or has_compiled_layers(model)):
            self._reads = self.patches.enter_context(RateReads(doubtful))

    def expect(self, levels: Callable[[], list[float]]) -> None:
        if any(site.compiled for site in self._sites.values()):
            # Even an nn.Dropout's `p` may be compiled in, where attention reads it as a number.
            self._levels = levels()
            config: Any = torch._dynamo.config
            limit = config.cache_size_limit * (len(self._levels) + 1)
            self.patches.enter_context(config.patch(cache_size_limit=limit))

    def detach(self) -> None:
        super().detach()
        if self._meaning == "factor":  # or a second fit would multiply the rates again
            self._put_back(list(self._sites.values()))
        self._sites, self._plain_layers, self._reads = {}, set(), None

    def claims(self) -> set[str]:
        return set(self._sites)

    def describe(self) -> str:
        return listed(self._sites)

    def set_strength(self, strength: float | None) -> None:
        self.strength = level = strength
        if strength is not None and self._levels:
            level = min(self._levels, key=lambda level: abs(level - strength))
        for name, site in self._sites.items():
            rate, layer = self._rate(name, strength), site.layer
            if rate > 1:
                raise ValueError(f"The schedule would raise {name} to {rate:g}, which is over 1.")
            if site.compiled:
                if isinstance(layer, TensorRateDropout):
                    layer.rate = rate
                    layer.rate_tensor.fill_(rate)
                rate = min(self._rate(name, level), 1.0)
            elif name in self._plain_layers:
                # At its own rate it draws the very masks that it would without us.
                layer.__class__ = nn.Dropout if rate == self.own[name] else CpuDropout
            # Past nn.Module.__setattr__, which costs more than the rest of this step.
            vars(layer)[site.attribute] = rate

    def after_first_batch(self) -> list[str]:
        if self._reads is not None:
            self._reads.close()
            records, self._reads = self._reads.records(), None
            self._put_back(records)
            self.records = {site.name for site in records}
            self._sites = {name: x for name, x in self._sites.items() if name not in self.records}
            if not (self._sites or self._is_optional):
                raise ValueError(dropout_sites.NO_DROPOUT)
        if self._sites and not any(site.layer.training for site in self._sites.values()):
            return [
                "its dropout layers are in eval mode, as from_pretrained leaves them, so their "
                "rates have no effect. Call .train() on the model before the fit."
            ]
        return []

    def switch_on(self, model: nn.Module) -> None:
        """Make these rates act in a model that is otherwise in eval mode."""
        for site in self._sites.values():
            site.layer.training = True
        for layer in model.modules():
            # In eval mode these take a fused path that skips their dropout.
            if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerEncoder):
                layer.training = True

    def _rate(self, name: str, strength: float | None) -> float:
        own = self.own[name]
        if strength is None:
            return own
        if self._meaning == "least":
            # In quarters, since each distinct rate may cost a compilation.
            share = round(4 * self.own_share) / 4 if self._levels else self.own_share
            return max(share * own, strength * self._proportions[name])
        return strength * own if self._meaning == "factor" else strength

    def _put_back(self, sites: list[DropoutSite]) -> None:
        for site in sites:
            vars(site.layer)[site.attribute] = self.own[site.name]

    def _read_rate_from_tensor(self, layer: Any, device: torch.device) -> None:
        self.patches.replace_class(layer, TensorRateDropout)
        self.patches.replace(layer, "rate", layer.p)
        self.patches.replace(layer, "rate_tensor", torch.tensor(layer.p * 1.0, device=device))
        self.patches.callback(lambda: setattr(layer, "p", layer.rate))
