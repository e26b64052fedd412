"""The dropout rates and weight decays that one callback holds during a fit."""

from dataclasses import dataclass
from typing import Any

from overfit_lightning.callbacks.decay_knob import DecayKnob
from overfit_lightning.callbacks.dropout_knob import DropoutKnob
from overfit_lightning.callbacks.dropout_sites import mean_in_use
from overfit_lightning.callbacks.patterns import listed


@dataclass
class Knobs:
    """Either knob may be missing. ``bases`` has the model's own settings, by name."""

    bases: dict[str, float]
    dropout: DropoutKnob | None = None
    decay: DecayKnob | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy made during a fit must not drag the model along.
        return Knobs, (dict(self.bases),)

    def held(self) -> set[str]:
        return {*getattr(self.dropout, "sites", ()), *getattr(self.decay, "groups", ())}

    def typical_rate(self) -> float:
        rates = [site.rate for site in self.dropout.sites.values()] if self.dropout else []
        return mean_in_use(rates)

    def settings(self) -> dict[str, float]:
        settings = {"dropout": self.typical_rate()} if self.dropout else {}
        if self.decay is not None and self.decay.groups:
            decays = (group["weight_decay"] for _, group in self.decay.groups.values())
            settings["weight_decay"] = float(max(decays))
        return settings

    def describe(self) -> str:
        parts = [listed(self.dropout.sites)] if self.dropout else []
        if self.decay is not None and self.decay.groups:
            sparing = " (sparing biases and norms)" * self.decay.spares
            parts.append(listed(self.decay.groups) + sparing)
        return "; ".join(parts)

    def release(self, *, put_back_rates: bool) -> None:
        if self.dropout is not None:
            self.dropout.release(self.bases if put_back_rates else {})
        if self.decay is not None:
            self.decay.release()
        self.dropout = self.decay = None
