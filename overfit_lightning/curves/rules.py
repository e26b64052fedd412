"""The contract of a stopping rule, and the classic rules."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

import numpy as np

from overfit_lightning.curves.arguments import require_count, require_number
from overfit_lightning.curves.history import History
from overfit_lightning.curves.plan import Plan


class Rule(ABC):
    """Decides after each validation check whether to stop.

    Every run works on its own copy of the rule. A rule may keep state between checks, and
    need not save it: on resume it is shown the recorded checks again.
    """

    def start(self) -> None:  # noqa: B027
        """Set up the state of a new run."""

    @abstractmethod
    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        """Called once for each finite check, in order; ``history`` ends with that check."""

    def recall(self, history: History, plan: Plan) -> None:
        """Called instead of ``reason_to_stop`` for each recorded check of a resumed run."""
        self.reason_to_stop(history, plan)


@dataclass
class Patience(Rule):
    """Stop after ``patience`` validation checks in a row without improvement.

    With an absolute ``min_delta`` and no smoothing this is Lightning's ``EarlyStopping``.

    Args:
        patience: In validation checks, not epochs.
        min_delta: A check improves if it beats the last improvement by more than this.
        relative: Take ``min_delta`` as a share of that value's magnitude.
        smoothing: The weight of the past, from 0 to below 1, in a moving average of the metric.
    """

    patience: int = 10
    min_delta: float = 0.0
    _: KW_ONLY
    relative: bool = False
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        require_count("patience", self.patience, minimum=0)
        require_number("min_delta", self.min_delta)
        require_number("smoothing", self.smoothing, high=0.9999)

    def start(self) -> None:
        self._smoothed: float | None = None
        self._to_beat = math.inf
        self._waited = 0

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        value = history.sign * history.val[-1]
        if self._smoothed is not None:
            value = self.smoothing * self._smoothed + (1 - self.smoothing) * value
        self._smoothed = value
        if self._improves(value):
            self._to_beat, self._waited = value, 0
            return None
        self._waited += 1
        if self._waited < self.patience:
            return None
        least = f"{100 * self.min_delta:g}%" if self.relative else f"{self.min_delta:g}"
        margin = f" by more than {least}" if self.min_delta else ""
        return f"{history.name} has not improved{margin} for {self._waited} validation checks"

    def _improves(self, value: float) -> bool:
        if self._to_beat == math.inf or not self.min_delta:
            return value < self._to_beat
        if self.relative:
            return value < self._to_beat - self.min_delta * abs(self._to_beat)
        # Lightning compares in single precision, which settles steps of exactly min_delta.
        return bool(np.float32(value) + np.float32(self.min_delta) < np.float32(self._to_beat))


@dataclass
class GL(Rule):
    """Prechelt's (1998) generalisation loss: stop when ``100 * (val / best - 1) > threshold``.

    For negative values and ``mode="max"`` it is the distance from the best, in percent of
    the best's magnitude.
    """

    threshold: float = 5.0

    def __post_init__(self) -> None:
        require_number("threshold", self.threshold)

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        loss = _generalisation_loss(history)
        if loss > self.threshold:
            return f"{history.name} is {loss:.3g}% worse than its best (GL > {self.threshold:g})"
        return None


@dataclass
class PQ(Rule):
    """Prechelt's progress quotient: stop at the end of a strip when ``GL / P > threshold``.

    ``P = 1000 * (mean / min - 1)`` over the training losses of the last ``strip`` checks.
    """

    threshold: float = 1.0
    strip: int = 5

    def __post_init__(self) -> None:
        require_number("threshold", self.threshold)
        require_count("strip", self.strip, minimum=2)

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        if len(history) % self.strip:
            return None
        losses = [loss for loss in history.running[-self.strip :] if math.isfinite(loss)]
        if not losses and len(history) == self.strip:
            raise ValueError("PQ needs a training loss. Return it from training_step.")
        if len(losses) < 2:
            return None
        progress = 1000 * _excess(math.fsum(losses) / len(losses), min(losses))
        loss = _generalisation_loss(history)
        if loss > self.threshold * progress:
            return (
                f"{history.name} is {loss:.3g}% worse than its best while training progress is "
                f"{progress:.3g} per mille (PQ > {self.threshold:g})"
            )
        return None


@dataclass
class UP(Rule):
    """Prechelt's UP: stop when validation got worse over ``strips`` strips in a row.

    A strip is ``strip`` checks, and only the checks that end strips are compared.
    """

    strips: int = 3
    strip: int = 5

    def __post_init__(self) -> None:
        require_count("strips", self.strips)
        require_count("strip", self.strip)

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        span = self.strips * self.strip
        if len(history) % self.strip or len(history) <= span:
            return None
        ends = history.val[-span - 1 :: self.strip]
        if all(history.sign * np.diff(ends) > 0):
            return (
                f"{history.name} got worse over {self.strips} successive strips "
                f"of {self.strip} validation checks"
            )
        return None


@dataclass
class GapLimit(Rule):
    """Stop when the gap has exceeded ``limit`` for ``patience`` validation checks in a row.

    With a ``GapMonitor`` in the Trainer this is its true gap, and otherwise the gap to the
    running training value. ``relative`` limits the relative gap instead.
    """

    limit: float
    _: KW_ONLY
    relative: bool = False
    patience: int = 1

    def __post_init__(self) -> None:
        require_number("limit", self.limit)
        require_count("patience", self.patience)

    def start(self) -> None:
        self._exceeded = 0
        self._has_seen_gap = False

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        gap = history.relative_gap_at(-1) if self.relative else history.gap_at(-1)
        if math.isnan(gap):
            if not self._has_seen_gap and len(history) > 1:
                raise ValueError(
                    f"GapLimit has no training value for {history.name}. Add a GapMonitor."
                )
            return None
        self._has_seen_gap = True
        self._exceeded = self._exceeded + 1 if gap > self.limit else 0
        if self._exceeded < self.patience:
            return None
        kind = "relative gap" if self.relative else "gap"
        return f"the {kind} in {history.name} is {gap:.3g}, over the limit of {self.limit:g}"


def _generalisation_loss(history: History) -> float:
    assert history.best_value is not None
    return 100 * _excess(history.sign * history.val[-1], history.sign * history.best_value)


def _excess(value: float, lowest: float) -> float:
    if value <= lowest:
        return 0.0
    return (value - lowest) / abs(lowest) if lowest else math.inf
