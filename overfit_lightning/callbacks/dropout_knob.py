"""Sets the dropout rates of a model for the length of a fit."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from overfit_lightning.callbacks.dropout_sites import DropoutSite, TensorRateDropout


class DropoutKnob:
    """Holds some of a model's rates.

    Args:
        sites: The rates to set.
        levels: Gives the few values that a rate compiled in as a constant may take.
    """

    def __init__(
        self, sites: list[DropoutSite], device: torch.device, levels: Callable[[], list[float]]
    ) -> None:
        self.sites = {site.name: site for site in sites}
        self._cleanup = ExitStack()
        self._levels: list[float] = []
        if compiled := [site for site in sites if site.compiled]:
            # Even an nn.Dropout's `p` may be compiled in, where attention reads it as a number.
            self._levels = levels()
            config: Any = torch._dynamo.config
            limit = config.cache_size_limit * (len(self._levels) + 1)
            self._cleanup.enter_context(config.patch(cache_size_limit=limit))
        for site in compiled:
            if type(site.layer) is nn.Dropout:
                layer: Any = site.layer
                layer.__class__ = TensorRateDropout
                layer.rate, layer.rate_tensor = layer.p, torch.tensor(layer.p * 1.0, device=device)
                self._cleanup.callback(_make_plain, layer)

    def set(self, value: float | None, rate_of: Callable[[str, float | None], float]) -> None:
        """Set each site to ``rate_of(its name, value)``, or of the level nearest the value."""
        level = value
        if value is not None and self._levels:
            level = min(self._levels, key=lambda level: abs(level - value))
        for name, site in self.sites.items():
            rate, layer = rate_of(name, value), site.layer
            if rate > 1:
                raise ValueError(f"The schedule would raise {name} to {rate:g}, which is over 1.")
            if site.compiled:
                if isinstance(layer, TensorRateDropout):
                    layer.rate = rate
                    layer.rate_tensor.fill_(rate)
                rate = min(rate_of(name, level), 1.0)
            # Past nn.Module.__setattr__, which costs more than the rest of this step.
            vars(layer)[site.attribute] = rate

    def switch_on(self, model: nn.Module) -> None:
        """Make these rates act in a model that is otherwise in eval mode."""
        for site in self.sites.values():
            site.layer.training = True
        for layer in model.modules():
            # In eval mode these take a fused path that skips their dropout.
            if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerEncoder):
                layer.training = True

    def release(self, rates: dict[str, float]) -> None:
        """Undo the preparations for compiled code, and put ``rates`` back."""
        self._cleanup.close()
        for name in self.sites.keys() & rates.keys():
            setattr(self.sites[name].layer, self.sites[name].attribute, rates[name])


def _make_plain(layer: Any) -> None:
    layer.__class__, layer.p = nn.Dropout, layer.rate
    del layer.rate, layer.rate_tensor
