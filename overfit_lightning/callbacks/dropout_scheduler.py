"""The callback that moves dropout rates along a schedule."""

from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks.dropout_sites import select_dropout_sites
from overfit_lightning.callbacks.patterns import Patterns, Selection
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.callbacks.steerer import Steerer
from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.schedules import ScheduleLike


class DropoutScheduler(Steerer):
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

    _NAME, _HIGHEST = "dropout", 1.0

    def __init__(
        self,
        schedule: ScheduleLike | Adaptive,
        interval: Interval = "epoch",
        *,
        include: Patterns = "*",
        exclude: Patterns = (),
        relative: bool = False,
        compiled: bool | None = None,
        verbose: bool = True,
    ) -> None:
        self.selection, self.compiled = Selection.of(include, exclude), compiled
        super().__init__(schedule, interval, relative, verbose)

    def _identity(self) -> dict[str, Any]:
        return asdict(self.selection)

    def _attach(self, trainer: Trainer, module: LightningModule) -> None:
        sites = select_dropout_sites(module, self.selection)
        self._take_dropout(trainer, sites, self.compiled)
        if self.relative and not any(self._knobs.bases[site.name] for site in sites):
            raise ValueError("relative=True multiplies the model's dropout rates, and all are 0.")
