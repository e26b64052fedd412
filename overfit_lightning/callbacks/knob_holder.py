"""The base of callbacks that hold a model's dropout rates or its optimisers' weight decay."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from lightning.pytorch import Trainer

from overfit_lightning.callbacks.base import callbacks_like
from overfit_lightning.callbacks.decay_knob import DecayKnob, GroupChoice
from overfit_lightning.callbacks.dropout_knob import DropoutKnob
from overfit_lightning.callbacks.dropout_sites import DropoutSite, mean_in_use
from overfit_lightning.callbacks.patterns import listed
from overfit_lightning.callbacks.watcher import Watcher


class KnobHolder(Watcher):
    """Notes the model's own settings, and sees that no two callbacks hold the same one."""

    _LIVE: ClassVar[tuple[str, ...]] = (*Watcher._LIVE, "_dropout", "_decay")
    _dropout: DropoutKnob | None
    _decay: DecayKnob | None
    relative: bool

    @abstractmethod
    def _choose_levels(self) -> list[float]:
        """The few values that a rate compiled in as a constant may take."""

    def _reset(self) -> None:
        super()._reset()
        # The model's own settings. A resumed optimiser holds steered ones, so these are saved.
        self._bases: dict[str, float] = {}

    def _release(self) -> None:
        if self._dropout is not None:
            # Multiplied rates are put back, or a second fit would multiply them again.
            self._dropout.release(self._bases if self.relative else {})
        if self._decay is not None:
            self._decay.release()
        super()._release()

    def _take_dropout(
        self, trainer: Trainer, sites: list[DropoutSite], compiled: bool | None
    ) -> None:
        if compiled is not None:
            sites = [replace(site, compiled=compiled) for site in sites]
        self._claim(trainer, {site.name: site.rate for site in sites})
        self._dropout = DropoutKnob(sites, trainer.lightning_module.device, self._choose_levels)

    def _take_decay(self, trainer: Trainer, choice: GroupChoice) -> DecayKnob:
        if self._decay is not None:
            self._decay.release()
        self._group_choice = replace(choice, always_spare=self._is_watching())
        # What another callback has already changed is not how the group was built.
        known = {
            name: x
            for other in callbacks_like(trainer, KnobHolder)
            for name, x in other._bases.items()
        }
        self._decay = DecayKnob(trainer, self._group_choice, known)
        self._claim(trainer, self._decay.bases)
        return self._decay

    def _claim(self, trainer: Trainer, settings: dict[str, float]) -> None:
        for other in callbacks_like(trainer, KnobHolder):
            if other is not self and (shared := sorted(other._held() & settings.keys())):
                raise ValueError(
                    f"{type(other).__name__} and {type(self).__name__} would both set "
                    f"{listed(shared)}. Remove one, or give each its own part of the model."
                )
        self._bases = settings | self._bases

    def _held(self) -> set[str]:
        return {*getattr(self._dropout, "sites", ()), *getattr(self._decay, "groups", ())}

    def _typical_rate(self) -> float:
        rates = [site.rate for site in self._dropout.sites.values()] if self._dropout else []
        return mean_in_use(rates)

    def _settings(self) -> dict[str, float]:
        settings = {"dropout": self._typical_rate()} if self._dropout else {}
        if self._decay is not None and self._decay.groups:
            decays = (group["weight_decay"] for _, group in self._decay.groups.values())
            settings["weight_decay"] = float(max(decays))
        return settings

    def _describe(self) -> str:
        parts = [listed(self._dropout.sites)] if self._dropout else []
        if self._decay is not None and self._decay.groups:
            sparing = " (sparing biases and norms)" * self._decay.spares
            parts.append(listed(self._decay.groups) + sparing)
        return "; ".join(parts)
