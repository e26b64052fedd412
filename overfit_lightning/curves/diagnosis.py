"""Names the state of a run from its history, and says what to try next."""

import math
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from overfit_lightning.curves.arguments import require_number
from overfit_lightning.curves.history import History, require_history
from overfit_lightning.curves.trend import (
    MIN_CHECKS,
    MIN_RISE,
    Movement,
    Trend,
    as_losses,
    is_judged_by_errors,
    measure_trend,
)

# Smaller shares than these are not worth a user's attention, however clear of noise.
_GAIN, _STILL, _TRAIN_MOVE = 0.01, 0.02, 0.05
# At this share of the validation loss, the training loss has little left to lose.
_COLLAPSED = 0.2


class Verdict(StrEnum):
    """The state of a run. Each compares equal to its lower-case name."""

    TOO_SHORT = "too_short"
    IMPROVING = "improving"
    UNDERFITTING = "underfitting"
    GOOD_FIT = "good_fit"
    MEMORIZING = "memorizing"
    OVERFITTING = "overfitting"
    DIVERGED = "diverged"


class _Finding(NamedTuple):
    verdict: Verdict
    evidence: str
    advice: str


_REGULARISE = (
    "Use the weights from the best check. Try more dropout or weight decay, augmentation, or "
    "more data."
)
_FIT_HARDER = "Try less regularisation, a larger model, better features or another learning rate."
_NOT_LEARNING = "Check the learning rate, the labels, and that gradients reach the weights."
_NOT_FINITE = "Lower the learning rate, clip gradients, and check the inputs for NaN."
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


def diagnose(
    history: History, *, target: float | None = None, baseline: float | None = None
) -> Diagnosis:
    """Judge a run by its history.

    Args:
        history: The run.
        target: A score that would count as good. A run that levels off short of it, on
            training data too, is underfitting.
        baseline: The score of a trivial model. A run that hardly beats it is underfitting.

    Example:
        >>> run = History(train=[9, 7, 5, 4, 3, 2, 1, 0], val=[9, 7, 6, 6.5, 7, 7.5, 8, 8.5])
        >>> print(diagnose(run).verdict)
        overfitting
    """
    require_history(history)
    require_references(target, baseline)
    verdict, evidence, advice = _judge(history, target, baseline)
    lines = [f"Verdict: {verdict}. {evidence}"]
    best = history.best_index
    if best is not None:
        lines.append(f"Best:    {history.name} {history.val[best]:.4g} at {history.locate(best)}.")
        if math.isfinite(history.gap_at(best)):
            lines.append(
                f"Gap:     {history.gap_at(best):+.3g} there and {history.gap_at(-1):+.3g} at "
                f"the end, against {_TRAIN_SIDES[history.train_source]}."
            )
    lines.append(f"Next:    {advice}")
    return Diagnosis(
        verdict=verdict,
        evidence=evidence,
        advice=advice,
        best_index=best,
        best_epoch=history.best_epoch,
        best_value=history.best_value,
        gap=history.gap_at(-1) if history else math.nan,
        summary="\n".join(lines),
    )


def require_references(target: float | None, baseline: float | None) -> None:
    for name, score in (("target", target), ("baseline", baseline)):
        if score is not None:
            require_number(name, score, low=-math.inf)


def _judge(history: History, target: float | None, baseline: float | None) -> _Finding:
    if history and not history.is_finite_at(-1):
        where = history.locate(len(history) - 1)
        return _Finding(Verdict.DIVERGED, f"The loss is not finite at {where}.", _NOT_FINITE)
    if (trend := measure_trend(history, by_metric=True)) is None:
        return _Finding(
            Verdict.TOO_SHORT,
            f"A verdict takes {MIN_CHECKS} finite validation checks; there are {len(history)}.",
            "Train longer, or validate more often.",
        )
    if trend.has_turned:
        return _judge_rise(history, trend)
    if trend.val_lately.fell(_GAIN) and trend.rise <= max(MIN_RISE, 2 * trend.noise):
        return _Finding(
            Verdict.IMPROVING,
            f"{_subject(history)} {_moved(trend.val_lately)} over the last quarter of the run.",
            "Train longer: validation has not levelled off.",
        )
    return _find_underfitting(history, trend, target, baseline) or _judge_level(
        history, trend, target
    )


def _judge_rise(history: History, trend: Trend) -> _Finding:
    # In a short run the descent itself passes for noise, and the figure would mislead.
    noise = f", against noise of {trend.noise:.1%}" * (trend.rise > 2 * trend.noise)
    rise = _risen(history, trend) + noise
    train = trend.train_since_floor
    if train is None:
        return _Finding(Verdict.OVERFITTING, f"{rise}. Training is unknown.", _REGULARISE)
    if train.rose(_TRAIN_MOVE):
        return _Finding(
            Verdict.DIVERGED,
            f"{rise}, and training is worse too, by {-train.fall:.1%}.",
            "Lower the learning rate or clip gradients. If regularisation was rising, ease it.",
        )
    return _Finding(Verdict.OVERFITTING, f"{rise}, while training {_moved(train)}.", _REGULARISE)


def _find_underfitting(
    history: History, trend: Trend, target: float | None, baseline: float | None
) -> _Finding | None:
    """A level curve looks the same at any height, so this takes evidence."""
    if _meets(history, history.best_value, target):
        return None
    train = history.train[-1]
    if math.isnan(train):
        train = history.val[-1]
    still_learning = trend.train_lately is not None and trend.train_lately.fell(_TRAIN_MOVE)
    if target is not None and not _meets(history, train, target) and not still_learning:
        evidence = f"The run has levelled off at {train:.4g}, short of the target {target:.4g}."
        return _Finding(Verdict.UNDERFITTING, evidence, _FIT_HARDER)
    if baseline is not None:
        if _meets(history, train, baseline - history.sign * _TRAIN_MOVE * abs(baseline)):
            return None
        evidence = f"The run is at {train:.4g}, hardly better than the baseline {baseline:.4g}."
        return _Finding(Verdict.UNDERFITTING, evidence, _NOT_LEARNING)
    overall = trend.train_overall
    best = history.best_value or 0.0
    is_perfect = best == 0 if history.mode == "min" else 0.95 <= best <= 1 or 95 <= best <= 100
    if (
        overall
        and not is_perfect
        and not overall.fell(_STILL)
        and not trend.val_overall.fell(_STILL)
    ):
        evidence = f"Since the first check training {_moved(overall)}, and validation is flat."
        return _Finding(Verdict.UNDERFITTING, evidence, _NOT_LEARNING)
    return None


def _judge_level(history: History, trend: Trend, target: float | None) -> _Finding:
    flat = f"Validation is flat within noise of {trend.noise:.1%}"
    if trend.noise > 1:
        flat = "Validation jumps by more than its own size from check to check"
    more_data = "More epochs will not help. Try more data, augmentation, dropout or weight decay."
    training, span = trend.train_lately, "over the last quarter"
    is_unsure = trend.rise > max(MIN_RISE, 4 * trend.noise)
    if is_unsure:
        flat = f"{_risen(history, trend)}, which may yet be noise"
        training, span = trend.train_since_floor, "since"
    if training and training.fell(_TRAIN_MOVE):
        evidence = f"{flat}, while training {_moved(training)} {span}."
        return _Finding(Verdict.MEMORIZING, evidence, more_data)
    train = history.train[-1]
    misses = target is not None and not _meets(history, history.best_value, target)
    trains, vals = (as_losses(history, side[-2:]) for side in (history.train, history.val))
    has_collapsed = all((trains >= 0) & (trains < _COLLAPSED * vals))
    if has_collapsed or (misses and _meets(history, train, target)):
        evidence = f"{flat}; it is at {history.val[-1]:.3g} and training at {train:.3g}."
        return _Finding(Verdict.MEMORIZING, evidence, more_data)
    if is_unsure:
        advice = "Use the weights from the best check. More validation data would settle it."
        return _Finding(Verdict.GOOD_FIT, f"{flat}.", advice)
    advice = "For more, try a lower learning rate at the end, or a larger model."
    if target is None:
        advice += " Curves cannot show whether this level is good: pass target= to check it."
    level = ", and so is training" if trend.train_lately else ""
    return _Finding(Verdict.GOOD_FIT, f"{flat} at {history.val[-1]:.4g}{level}.", advice)


def _meets(history: History, value: float | None, bar: float | None) -> bool:
    return value is not None and bar is not None and history.sign * value <= history.sign * bar


def _subject(history: History) -> str:
    return "Validation error" if is_judged_by_errors(history) else "Validation"


def _risen(history: History, trend: Trend) -> str:
    where = history.locate(trend.floor_index)
    return f"{_subject(history)} is {trend.rise:.1%} worse than around {where}"


def _moved(movement: Movement) -> str:
    return f"{'improved' if movement.fall >= 0 else 'worsened'} by {abs(movement.fall):.1%}"
