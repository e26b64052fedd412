"""The callback that moves dropout rates along a schedule."""

from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from overfit_lightning.callbacks.dropout_sites import (
    DropoutSite,
    TensorRateDropout,
    find_dropout_sites,
)
from overfit_lightning.callbacks.scheduler import Interval, Scheduler
from overfit_lightning.curves.schedules import ScheduleLike

COMPILED_LEVELS = 4
_PREVIEW_POINTS = 257


class DropoutScheduler(Scheduler):
    """Sets the model's dropout rates from a schedule.

    It reaches every ``nn.Dropout*`` kind, the rates of attention blocks and stacked RNNs, and
    DropPath. Under ``torch.compile`` an ``nn.Dropout`` follows the schedule exactly with one
    compilation; other rates are compiled in as constants, so they follow it in four levels.

    Args:
        schedule: One of ``ol.schedules``, a number, a ``{count: value}`` dict, or a function
            of the count.
        interval: The unit of the count: ``"epoch"``, or optimiser ``"step"``.
        include: Glob patterns on module names, such as ``"encoder.*"``. A match takes in
            everything inside that module. By default, all.
        exclude: Patterns to leave alone.
        relative: Multiply each layer's own rate by the schedule instead of replacing it.
        compiled: Whether the layers run compiled. By default this is read off the module.
        verbose: Print which layers were found.
    """

    _SETTING, _HIGHEST = "dropout", 1.0
    _LIVE: ClassVar[tuple[str, ...]] = ("_sites", "_cleanup")
    # Each site, with its name and whether it runs compiled.
    _sites: list[tuple[DropoutSite, str, bool]] | None
    _cleanup: ExitStack | None

    def __init__(
        self,
        schedule: ScheduleLike,
        interval: Interval = "epoch",
        *,
        include: str | Sequence[str] = "*",
        exclude: str | Sequence[str] = (),
        relative: bool = False,
        compiled: bool | None = None,
        verbose: bool = True,
    ) -> None:
        self.include, self.exclude = _patterns("include", include), _patterns("exclude", exclude)
        self.compiled = compiled
        super().__init__(schedule, interval, relative, verbose)

    def _identity(self) -> dict[str, Any]:
        return {"include": self.include, "exclude": self.exclude}

    def _reset(self) -> None:
        super()._reset()
        self._levels: list[float] = []

    def _attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sites = self._select(find_dropout_sites(pl_module))
        self._claim(trainer, {site.name: site.rate for site in sites})
        if self.relative and not any(self._bases[site.name] for site in sites):
            raise ValueError("relative=True multiplies the model's dropout rates, and all are 0.")
        self._sites = [
            (site, site.name, site.compiled if self.compiled is None else self.compiled)
            for site in sites
        ]
        self._cleanup = ExitStack()
        if self.relative:  # or a second fit would multiply them again
            for site in sites:
                self._cleanup.callback(setattr, site.layer, site.attribute, self._bases[site.name])
        if compiled := [site for site, _, is_compiled in self._sites if is_compiled]:
            self._prepare_compiled(compiled, pl_module.device, self._cleanup)
        self._say(trainer, f"scheduling {_listed(sites)}.")

    def _select(self, found: list[DropoutSite]) -> list[DropoutSite]:
        if not found:
            raise ValueError(
                "DropoutScheduler found no dropout in the model. Add nn.Dropout layers; p=0 will "
                "do. F.dropout with a constant, scripted layers and one-layer RNNs cannot change."
            )
        for pattern in (*self.include, *self.exclude):
            if not any(_matches(site, [pattern]) for site in found):
                raise ValueError(
                    f"DropoutScheduler: the pattern {pattern!r} matches no dropout. "
                    f"The model has {_listed(found, most=20)}."
                )
        sites = [s for s in found if _matches(s, self.include) and not _matches(s, self.exclude)]
        if not sites:
            raise ValueError(f"DropoutScheduler: exclude={self.exclude} leaves no dropout.")
        return sites

    def _prepare_compiled(
        self, sites: list[DropoutSite], device: torch.device, cleanup: ExitStack
    ) -> None:
        for site in sites:
            if type(site.layer) is nn.Dropout:
                layer: Any = site.layer
                layer.__class__ = TensorRateDropout
                layer.rate, layer.rate_tensor = layer.p, torch.tensor(layer.p * 1.0, device=device)
                cleanup.callback(_make_plain, layer)
        # Even an nn.Dropout's `p` may be compiled in, where attention reads it as a number.
        self._levels = self._choose_levels()
        config: Any = torch._dynamo.config
        limit = config.cache_size_limit * (len(self._levels) + 1)
        cleanup.enter_context(config.patch(cache_size_limit=limit))

    def _choose_levels(self) -> list[float]:
        horizon = self._total or 1
        counts = np.unique(np.linspace(0, horizon - 1, _PREVIEW_POINTS).round()).astype(int)
        preview = (self.schedule(int(count), self._total) for count in counts)
        values = sorted({*(x for x in preview if x is not None), *self.schedule.landmarks()})
        if self._total is None:
            # The schedule's path is unknown, so cover all that it might reach.
            span = self.schedule.landmarks() or [0.0, 1.0]
            return np.linspace(min(span), max(span), 11).tolist()
        if len(values) <= COMPILED_LEVELS:
            return values
        return np.linspace(values[0], values[-1], COMPILED_LEVELS).tolist()

    def _apply(self, trainer: Trainer) -> None:
        value = level = self.value
        if value is not None and self._levels:
            level = min(self._levels, key=lambda level: abs(level - value))
        for site, name, compiled in self._sites or ():
            rate = self._target(name, value)
            if rate > 1:
                raise ValueError(f"The schedule would raise {name} to {rate:g}, which is over 1.")
            layer = site.layer
            if compiled and isinstance(layer, TensorRateDropout):
                layer.rate = rate
                layer.rate_tensor.fill_(rate)
            # Past nn.Module.__setattr__, which costs more than the rest of this step.
            vars(layer)[site.attribute] = min(self._target(name, level), 1.0) if compiled else rate

    def _release(self) -> None:
        if self._cleanup is not None:
            self._cleanup.close()
        super()._release()


def _make_plain(layer: Any) -> None:
    layer.__class__, layer.p = nn.Dropout, layer.rate
    del layer.rate, layer.rate_tensor


def _patterns(name: str, patterns: str | Sequence[str]) -> tuple[str, ...]:
    listed = (patterns,) if isinstance(patterns, str) else patterns
    if not isinstance(listed, Sequence) or not all(isinstance(item, str) for item in listed):
        raise TypeError(f"`{name}` must be a glob pattern or a list of them, got {patterns!r}.")
    return tuple(listed)


def _matches(site: DropoutSite, patterns: Sequence[str]) -> bool:
    parts = site.name.split(".")
    paths = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return any(fnmatchcase(path, pattern) for path in paths for pattern in patterns)


def _listed(sites: list[DropoutSite], most: int = 4) -> str:
    names = ", ".join(site.name for site in sites[:most])
    return names + (f" and {len(sites) - most} more" if len(sites) > most else "")
