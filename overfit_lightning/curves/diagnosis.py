"""Names the state of a run from its history, and says what to try next."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from overfit_lightning.curves.advice import Advice, Adviser, Circumstances
from overfit_lightning.curves.arguments import require_number
from overfit_lightning.curves.history import History, require_history
from overfit_lightning.curves.trend import (
    MIN_CHECKS,
    MIN_RISE,
    Movement,
    Trend,
    gap_width,
    has_jumped,
    is_judged_by_errors,
    is_near_perfect,
    measure_trend,
)

# Smaller shares than these are not worth a user's attention, however clear of noise.
_STILL, _TRAIN_MOVE = 0.02, 0.05
_WIDE_GAP = 0.4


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
    advice: Advice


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
        code: A line of code for that.
        best_index: The best check, counted from 0; ``None`` if no check was finite.
        best_epoch: Its epoch, if the history has epochs.
        best_value: Its validation value.
        gap: The gap at the last check; NaN without a training value.
        summary: All of this as a few readable lines, which ``str`` gives too.
    """

    verdict: Verdict
    evidence: str
    advice: str
    code: str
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
    return diagnose_fit(history, target, baseline, Circumstances())


def diagnose_fit(
    history: History, target: float | None, baseline: float | None, known: Circumstances
) -> Diagnosis:
    """The same verdict, with advice that knows how the run was made."""
    verdict, evidence, advice = _Judge(history, target, baseline, Adviser(history, known)).finding()
    return Diagnosis(
        verdict=verdict,
        evidence=evidence,
        advice=advice.text,
        code=advice.code,
        best_index=history.best_index,
        best_epoch=history.best_epoch,
        best_value=history.best_value,
        gap=history.gap_at(-1) if history else math.nan,
        summary=as_block(summary_lines(history, verdict, evidence, advice).items()),
    )


def summary_lines(history: History, verdict: str, evidence: str, advice: Advice) -> dict[str, str]:
    lines = {"Verdict": f"{verdict}. {evidence}"}
    if (best := history.best_index) is not None:
        lines["Best"] = f"{history.name} {history.val[best]:.4g} at {history.locate(best)}."
        if math.isfinite(history.gap_at(best)):
            lines["Gap"] = (
                f"{history.gap_at(best):+.3g} at the best and {history.gap_at(-1):+.3g} at the "
                f"end, against {_TRAIN_SIDES[history.train_source]}."
            )
    return lines | {"Next": advice.text, "": advice.code}


def as_block(lines: Iterable[tuple[str, str]]) -> str:
    labelled = [(label and f"{label}:", text) for label, text in lines]
    width = max(len(label) for label, _ in labelled)
    return "\n".join(f"{label:<{width}} {text}" for label, text in labelled)


def require_references(target: float | None, baseline: float | None) -> None:
    for name, score in (("target", target), ("baseline", baseline)):
        if score is not None:
            require_number(name, score, low=-math.inf)


@dataclass
class _Judge:
    history: History
    target: float | None
    baseline: float | None
    adviser: Adviser

    def finding(self) -> _Finding:
        history, adviser = self.history, self.adviser
        if history and not history.is_finite_at(-1):
            evidence = f"The loss is not finite at {history.locate(len(history) - 1)}."
            return _Finding(Verdict.DIVERGED, evidence, adviser.calm_down())
        if (trend := measure_trend(history, by_metric=True)) is None:
            evidence = (
                f"A verdict takes {MIN_CHECKS} finite validation checks; there are {len(history)}."
            )
            return _Finding(Verdict.TOO_SHORT, evidence, adviser.validate_more())
        if trend.rise.is_real:
            return self._of_a_rise(trend)
        if has_jumped(history, history.val) and has_jumped(history, history.train):
            evidence = f"Both sides have jumped, and validation ends at {history.val[-1]:.4g}."
            return _Finding(Verdict.DIVERGED, evidence, adviser.calm_down())
        if trend.recent_gain:
            since = history.locate(trend.late_index)
            evidence = f"{_subject(history)} has improved by {trend.recent_gain:.1%} since {since}."
            return _Finding(Verdict.IMPROVING, evidence, adviser.go_on())
        return self._of_underfitting(trend) or self._of_a_level(trend)

    def _of_a_rise(self, trend: Trend) -> _Finding:
        history, adviser, rise = self.history, self.adviser, trend.rise
        # In a short run the descent itself passes for noise, and the figure would mislead.
        noise = f", against noise of {rise.noise:.1%}" * (rise.size > 2 * rise.noise)
        risen, train = _risen(history, trend) + noise, trend.train_since_floor
        if train is None or not train.rose(_TRAIN_MOVE):
            rest = f", while training {_moved(train)}." if train else ". Training is unknown."
            return _Finding(Verdict.OVERFITTING, risen + rest, adviser.regularise(has_turned=True))
        evidence = f"{risen}, and training is worse too, by {-train.fall:.1%}"
        by_steps = measure_trend(history) if history.train_source == "clean" else None
        if by_steps and (running := by_steps.train_since_floor) and running.fell(_TRAIN_MOVE):
            evidence += f", though the loss of the training steps {_moved(running)}."
            return _Finding(Verdict.DIVERGED, evidence, adviser.mend_eval_mode())
        return _Finding(Verdict.DIVERGED, f"{evidence}.", adviser.calm_down())

    def _of_underfitting(self, trend: Trend) -> _Finding | None:
        """A level curve looks the same at any height, so this takes evidence."""
        history, target, baseline = self.history, self.target, self.baseline
        if _meets(history, history.best_value, target):
            return None
        train = history.train[-1]
        if math.isnan(train):
            train = history.val[-1]
        still_learning = trend.train_lately is not None and trend.train_lately.fell(_TRAIN_MOVE)
        if target is not None and not _meets(history, train, target) and not still_learning:
            evidence = f"The run has levelled off at {train:.4g}, short of the target {target:.4g}."
            return _Finding(Verdict.UNDERFITTING, evidence, self.adviser.fit_harder())
        if baseline is not None:
            if _meets(history, train, baseline - history.sign * _TRAIN_MOVE * abs(baseline)):
                return None
            evidence = f"The run is at {train:.4g}, hardly better than the baseline {baseline:.4g}."
            return _Finding(Verdict.UNDERFITTING, evidence, self.adviser.find_the_fault())
        overall = trend.train_overall
        if (
            not overall
            or is_near_perfect(history, 0.05)
            or overall.fell(_STILL)
            or trend.val_overall.fell(_STILL)
        ):
            return None
        evidence = f"Since the first check training {_moved(overall)}, and validation is flat."
        return _Finding(Verdict.UNDERFITTING, evidence, self.adviser.find_the_fault())

    def _of_a_level(self, trend: Trend) -> _Finding:
        history, adviser, target = self.history, self.adviser, self.target
        state, training, since = _level_state(history, trend), trend.train_lately, trend.late_index
        if is_unsure := trend.rise.size > max(MIN_RISE, 4 * trend.rise.noise):
            state = f"{_risen(history, trend)}, which may yet be noise"
            training, since = trend.train_since_floor, trend.rise.floor_index
        train = history.train[-1]
        misses = target is not None and not _meets(history, history.best_value, target)
        is_wide = gap_width(history) > _WIDE_GAP
        if (is_wide or (misses and _meets(history, train, target))) and math.isfinite(train):
            evidence = f"{state}; it ends at {history.val[-1]:.3g} and training at {train:.3g}."
            return _Finding(Verdict.MEMORIZING, evidence, adviser.regularise(has_turned=is_unsure))
        if training and training.fell(_TRAIN_MOVE):
            evidence = f"{state}, while training {_moved(training)} since {history.locate(since)}."
            return _Finding(Verdict.MEMORIZING, evidence, adviser.regularise(has_turned=is_unsure))
        gap = f" and training at {train:.4g}" * math.isfinite(train)
        evidence = f"{state}; it ends at {history.val[-1]:.4g}{gap}."
        return _Finding(Verdict.GOOD_FIT, evidence, adviser.polish(trend))


def _level_state(history: History, trend: Trend) -> str:
    if trend.rise.noise > 1:
        return "Validation jumps by more than its own size from check to check"
    if has_jumped(history, history.val):
        return "Validation was level until a jump at the end, which may yet be noise"
    if (history.best_index or 0) >= len(history) - 3:
        gain, since = max(trend.val_lately.fall, 0), history.locate(trend.late_index)
        amount = f"only {gain:.2%}" if trend.val_lately.is_clear else "no more than its noise"
        return f"Validation is at its best, but has gained {amount} since {since}"
    return f"Validation is flat within noise of {trend.rise.noise:.1%}"


def _meets(history: History, value: float | None, bar: float | None) -> bool:
    return value is not None and bar is not None and history.sign * value <= history.sign * bar


def _subject(history: History) -> str:
    return "Validation error" if is_judged_by_errors(history) else "Validation"


def _risen(history: History, trend: Trend) -> str:
    where = history.locate(trend.rise.floor_index)
    return f"{_subject(history)} is {trend.rise.size:.1%} worse than around {where}"


def _moved(movement: Movement) -> str:
    return f"{'improved' if movement.fall >= 0 else 'worsened'} by {abs(movement.fall):.1%}"
