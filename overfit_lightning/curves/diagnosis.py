"""Names the state of a run from its history, and says what to try next."""

import math
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from overfit_lightning.curves.history import History, require_history
from overfit_lightning.curves.trend import measure_trend

MIN_CHECKS = 5
# Smaller shares than these are not worth a user's attention, however clear of noise.
_RISE, _GAIN, _TRAIN_FALL = 0.03, 0.005, 0.05


class Verdict(StrEnum):
    """The state of a run. Each compares equal to its lower-case name."""

    TOO_SHORT = "too_short"
    IMPROVING = "improving"
    UNDERFITTING = "underfitting"
    GOOD_FIT = "good_fit"
    MEMORIZING = "memorizing"
    OVERFITTING = "overfitting"
    DIVERGED = "diverged"


_ADVICE = {
    Verdict.TOO_SHORT: "Train longer, or validate more often.",
    Verdict.IMPROVING: "Train longer: validation has not levelled off.",
    Verdict.UNDERFITTING: (
        "Check the learning rate and the labels, then try less regularisation or a larger model."
    ),
    Verdict.GOOD_FIT: "For more, try a lower learning rate at the end, or a larger model.",
    Verdict.MEMORIZING: (
        "More epochs will not help. Try more data, augmentation, dropout or weight decay."
    ),
    Verdict.OVERFITTING: (
        "Use the weights from the best check. Try more dropout or weight decay, augmentation, "
        "or more data."
    ),
    Verdict.DIVERGED: "Lower the learning rate, clip gradients, and check the inputs for NaN.",
}
_TRAIN_SIDES = {
    "clean": "training data in eval mode",
    "running": "the running training value",
    "recorded": "the training value",
}


@dataclass(frozen=True)
class Diagnosis:
    """A verdict with its evidence.

    Attributes:
        verdict: The state of the run at its last check.
        evidence: Why, in numbers.
        advice: What to try next.
        best_index: The best check, counted from 0; ``None`` if no check was finite.
        best_epoch: Its epoch, if the history has epochs.
        best_value: Its validation value.
        gap: The gap at the last check; NaN without a training value.
        summary: All of this as a few readable lines, which ``str`` gives too.
    """

    verdict: Verdict
    evidence: str
    advice: str
    best_index: int | None
    best_epoch: int | None
    best_value: float | None
    gap: float
    summary: str

    def __str__(self) -> str:
        return self.summary

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict.value}


def diagnose(history: History) -> Diagnosis:
    """Judge a run by its history.

    Example:
        >>> run = History(train=[9, 7, 5, 4, 3, 2, 1, 0], val=[9, 7, 6, 6.5, 7, 7.5, 8, 8.5])
        >>> print(diagnose(run).verdict)
        overfitting
    """
    require_history(history)
    verdict, evidence = _judge(history)
    lines = [f"Verdict: {verdict}. {evidence}"]
    best = history.best_index
    if best is not None:
        lines.append(f"Best:    {history.name} {history.val[best]:.4g} at {history.locate(best)}.")
        if math.isfinite(history.gap_at(best)):
            lines.append(
                f"Gap:     {history.gap_at(best):+.3g} there and {history.gap_at(-1):+.3g} at "
                f"the end, against {_TRAIN_SIDES[history.train_source]}."
            )
    lines.append(f"Next:    {_ADVICE[verdict]}")
    return Diagnosis(
        verdict=verdict,
        evidence=evidence,
        advice=_ADVICE[verdict],
        best_index=best,
        best_epoch=history.best_epoch,
        best_value=history.best_value,
        gap=history.gap_at(-1) if history else math.nan,
        summary="\n".join(lines),
    )


def _judge(history: History) -> tuple[Verdict, str]:
    if history and not history.is_finite_at(-1):
        return Verdict.DIVERGED, f"The loss is not finite at {history.locate(len(history) - 1)}."
    if len(history) < MIN_CHECKS:
        return Verdict.TOO_SHORT, f"It takes {MIN_CHECKS} checks to judge, not {len(history)}."
    trend = measure_trend(history)
    if trend.has_turned(_RISE):
        rise = (
            f"Validation is {trend.share(trend.rise):.1%} worse than around "
            f"{history.locate(trend.floor_index)}"
        )
        if trend.train_fall < -_TRAIN_FALL:
            return Verdict.DIVERGED, f"{rise}, and the training loss has risen too."
        return Verdict.OVERFITTING, f"{rise}, and the training loss has not risen."
    gain = trend.earlier_level - trend.level
    if trend.share(gain) > _GAIN and gain > 2 * trend.noise:
        return Verdict.IMPROVING, f"Validation gained {trend.share(gain):.1%} in the latest checks."
    if trend.recent_train_fall > _TRAIN_FALL:
        return Verdict.MEMORIZING, (
            f"Validation is flat while the training loss fell {trend.recent_train_fall:.1%}."
        )
    learnt = trend.share(trend.first - trend.level)
    if learnt < _RISE:
        return Verdict.UNDERFITTING, "Validation is flat, and no better than at the first check."
    return Verdict.GOOD_FIT, "Validation and training have both levelled off."
