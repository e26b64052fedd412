"""What the policy's settings have been on average, and the words for that and for its trials."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from overfit_lightning.curves.advice import joined
from overfit_lightning.curves.easing import Easing
from overfit_lightning.curves.strengths import Strengths
from overfit_lightning.engine.calibration import Calibration
from overfit_lightning.engine.patterns import Selection
from overfit_lightning.engine.regularizers.toolkit import Places
from overfit_lightning.engine.run_length import RunLength
from overfit_lightning.engine.survey.survey import Findings

# The dropout rate and the weight decay in force, with the model's own. The rest are strengths.
RATE, WEIGHT_DECAY = "rate", "weight_decay"
NAMES = {
    "sparsity": "first-layer sparsity",
    "embedding_decay": "embedding decay",
    "noise": "input noise",
    "shifts": "shifts",
    "flips": "flips",
}
_NEGLIGIBLE = 0.005


@dataclass
class Tally:
    """Sums of settings over time. ``best`` has their means up to the best check, if one is kept."""

    periods: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    highest: dict[str, float] = field(default_factory=dict)
    best: dict[str, float] | None = None

    def add(self, settings: dict[str, float], periods: float) -> None:
        self.periods += periods
        self.sums = {name: self.sums.get(name, 0.0) + x * periods for name, x in settings.items()}
        self.highest = {name: max(self.highest.get(name, x), x) for name, x in settings.items()}

    def keep(self) -> None:
        self.best = self._means()

    def settled(self) -> dict[str, float]:
        return self._means() if self.best is None else self.best

    def _means(self) -> dict[str, float]:
        return {name: total / self.periods for name, total in self.sums.items()}


def in_words(means: dict[str, float], weights: str) -> str:
    if not means:
        return f"the model's own settings, since {weights} came before any change."
    words = {RATE: "dropout", WEIGHT_DECAY: "weight decay"} | NAMES
    levels = [
        f"{text} on {means[x]:.0%} of rows"
        if x in ("shifts", "flips")
        else f"{text} {means[x]:.2g}"
        for x, text in words.items()
        if means.get(x, 0) >= _NEGLIGIBLE
    ]
    if not levels:
        return f"no regularisation for {weights}."
    return f"{joined(levels)}, on average, which trained {weights}."


def trials(found: Findings, easing: Easing, calibration: Calibration | None) -> str:
    sentences = []
    for reason in dict.fromkeys(found.dropped.values()):
        edits = [NAMES[name] for name, x in found.dropped.items() if x == reason]
        sentences.append(f"Dropped {joined(edits)}, because {reason}.")
    if easing.tried:
        sentences.append(
            f"Less regularisation did better in {easing.kept} of {easing.tried} trials."
        )
    if calibration and calibration.is_kept:
        factor, gain, _ = calibration
        sentences.append(
            f"Kept calibration: logits times {factor:.2f} took {gain:.1%} off the loss."
        )
    elif calibration:
        sentences.append("Dropped calibration, which did not pay.")
    return " ".join(sentences)


def as_code(arguments: dict[str, Any], length: RunLength, step: int) -> str:
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    epochs = step / length.steps_per_pass
    is_whole = math.isfinite(length.batches) and epochs.is_integer()
    limit = f"max_epochs={epochs:.0f}" if is_whole else f"max_steps={step}"
    return f"L.Trainer({limit}, callbacks=[ol.FixedRegularizer({listed}), ol.WeightAverager()])"


def as_arguments(means: dict[str, float], places: Places, selection: Selection) -> dict[str, Any]:
    """Those of a ``FixedRegularizer`` that would do the same."""
    usual = asdict(Strengths())
    arguments: dict[str, Any] = {
        name: float(f"{means[name]:.2g}")
        for name in usual
        if abs(means.get(name, usual[name]) - usual[name]) >= _NEGLIGIBLE
    }
    is_needed = {
        "dropout_before": "dropout" in arguments,
        "first_layer": "sparsity" in arguments,
        "key": bool({"noise", "shifts", "flips"} & arguments.keys()),
        "grid": bool({"shifts", "flips"} & arguments.keys()),
    }
    if {"dropout", "own_dropout"} & arguments.keys() and not selection.is_default:
        arguments |= asdict(selection)
    return arguments | {name: x for name, x in vars(places).items() if x and is_needed[name]}
