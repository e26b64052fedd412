"""The policy that sets regularisation from how validation and training respond to it."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from overfit_lightning.curves.arguments import require_choice, require_metric_name, require_number
from overfit_lightning.curves.names import Mode

# Gaps, changes and noise are shares of the validation loss. Time is in periods, usually epochs.
_HARMLESS_GAP, _GAP_PER_LEVEL, _UNDERFIT_GAP, _MAX_OFFSET = 0.1, 0.25, 0.04, 0.1
# Validation should gain at least this share of what training gains.
_TRANSFER = 0.3
_PRESSURE_GAIN, _MAX_PUSH = 8.0, 0.03
_HARM, _BACK_OFF, _RECOVERY = 0.01, 0.75, 1.03
_SHRINK_PER_EPOCH, _MAX_SHRINK_PER_STEP = 0.035, 6e-3
# Dropout may add this share of the gap to the training loss.
_NOISE_ALLOWED, _NOISE_EXCESSIVE = 0.6, 2.5
_FIRST_DROPOUT, _MAX_DROPOUT_MOVE, _BLIND_DROPOUT = 0.03, 0.15, 0.3
# Measuring that costs a pass, so it is done again only when the run or the odds of a drop have
# grown by these factors, or so many periods have passed.
_NOISE_AGE, _NOISE_ODDS, _NOISE_PERIODS = 1.5, 3.0, 10
_GENTLE_SHRINK, _GENTLE_DROPOUT = 0.25, 0.3
_NOTABLE_MOVE, _PERIODS_TO_ACT, _FIRST_PERIODS = 0.2, 8, 3


@dataclass
class Adaptive:
    """A schedule that follows validation, for either scheduler. ``AutoRegularizer`` uses it too.

    Args:
        monitor: The validation loss to steer by. By default it is found by name.
        mode: ``"max"`` to steer by a score instead; inferred where the name leaves no doubt.
        max_dropout: The highest rate that it sets.
        strength: Scales the weight decay that it adds.
        pretrained: Go gently. By default this is read off the weights.
    """

    monitor: str | None = None
    mode: Mode | None = None
    _: KW_ONLY
    max_dropout: float = 0.5
    strength: float = 1.0
    pretrained: bool | None = None

    def __post_init__(self) -> None:
        require_metric_name(self.monitor)
        require_choice("mode", self.mode, "min", "max", None)
        require_number("max_dropout", self.max_dropout, high=0.95)
        require_number("strength", self.strength, high=10)
        require_choice("pretrained", self.pretrained, True, False, None)


class Feedback(NamedTuple):
    """One measurement, with lower being better.

    Attributes:
        periods: The time since the one before.
        val: The validation loss.
        train: The same loss on training data in eval mode, or ``None`` if it cannot be had.
        noisy: That again with dropout on, or ``None`` if that was not measured.
        running: The running training loss. It may be another loss, so only its direction is used.
        rate: The typical dropout rate now in force.
        is_confirmed: ``train`` is known to be of the rows that train, and of their labels.
    """

    periods: float
    val: float
    train: float | None
    noisy: float | None
    running: float
    rate: float
    is_confirmed: bool = True


@dataclass
class Controller:
    """The state of the policy in one run, as plain numbers.

    A ``level`` from 0 to 2 adds up the gap and the pressure, which grows while training gains
    and validation does not follow. Weight decay is proportional to it. Dropout is as high as it
    can be while the noise that it adds stays small beside the gap.

    Attributes:
        dropout: The least rate for every layer.
        own_dropout: The share of the model's own rates to keep.
        noise: What dropout added to the training loss when that was last measured.
    """

    gentle: bool = False
    level: float = 0.0
    dropout: float = 0.0
    own_dropout: float = 1.0
    time: float = 0.0
    pressure: float = 0.0
    trust: float = 1.0
    offset: float = 0.0
    first_val: float | None = None
    val: float = 0.0
    train: float | None = None
    running: float = math.nan
    lowest_val: float = math.inf
    val_before: float = math.inf
    train_before: float | None = None
    highest_level: float = 0.0
    lowest_own: float = 1.0
    moved_at: float = -math.inf
    noise: float | None = None
    noise_odds: float = 0.0
    noise_time: float = 0.0

    @property
    def is_settling(self) -> bool:
        """Whether a large move is too recent for its effect to show, or none could yet be made."""
        return self.time < _FIRST_PERIODS or self.time - self.moved_at < _PERIODS_TO_ACT

    def wants_noise(self, rate: float, periods: float) -> bool:
        """Whether the next feedback, so many periods on, should have ``noisy`` at this rate."""
        if self.first_val is None or not rate:  # the first decision adds nothing
            return False
        if self.noise is None or not 1 / _NOISE_ODDS < _odds(rate) / self.noise_odds < _NOISE_ODDS:
            return True
        due = min(_NOISE_AGE * self.noise_time, self.noise_time + _NOISE_PERIODS)
        return self.time + periods >= due

    def shrink(self, policy: Adaptive, steps_per_epoch: float) -> float:
        """The share that weight decay should take off the weights in one step."""
        per_epoch = _SHRINK_PER_EPOCH * self.level * (_GENTLE_SHRINK if self.gentle else 1)
        return policy.strength * min(per_epoch / steps_per_epoch, _MAX_SHRINK_PER_STEP)

    def dropout_cap(self, policy: Adaptive) -> float:
        return min(policy.max_dropout, _GENTLE_DROPOUT if self.gentle else 1.0)

    def update(self, policy: Adaptive, feedback: Feedback) -> None:
        sides = (feedback.val, feedback.train, feedback.noisy)
        if not all(math.isfinite(side) for side in sides if side is not None):
            return
        periods = feedback.periods
        self.time += periods
        is_first, last_val, last_train = self.first_val is None, self.val, self.train
        running_falls, self.running = not feedback.running >= self.running, feedback.running
        self._smooth(feedback)
        assert self.first_val is not None
        # A loss that passes through zero has no size of its own there.
        least = 0.1 * abs(self.first_val - self.val) if self.val <= 0 else 0.0
        size = max(abs(self.val), least) or 1.0

        gap = 0.0 if self.train is None else (self.val - self.train) / size
        if is_first:
            # What is there before the model can have overfitted comes from the data.
            self.offset = min(gap, _MAX_OFFSET) if self.time > 2 else gap
        excess = max(gap - self.offset, 0.0)
        val_change = 0.0 if is_first else (self.val - last_val) / size
        if self.train is not None and last_train is not None:
            push = val_change - _TRANSFER * (self.train - last_train) / size
        else:
            push = val_change if running_falls else -abs(val_change)
        self._integrate(
            push, periods, harmed=val_change > 0 and self._is_harmed(size, running_falls)
        )
        from_gap = min(max(excess - _HARMLESS_GAP, 0) / _GAP_PER_LEVEL, 1.0)
        self.level = self.trust * (from_gap + self.pressure)

        noise = self._noise_now(feedback, size)
        self._set_dropout(policy, feedback, excess, noise)
        if self.train is not None and feedback.is_confirmed and self.time > 2:
            self._ease_own(max(gap, excess), noise, val_change / periods, periods)
        self._note_move()

    def _smooth(self, feedback: Feedback) -> None:
        # At first the curves move so fast that smoothing would only lag.
        weight = 1.0 if self.time <= 3 or self.first_val is None else 1 - 0.5**feedback.periods
        if self.first_val is None:
            self.first_val = feedback.val
        self.val += weight * (feedback.val - self.val)
        if feedback.train is None or self.train is None:
            self.train = feedback.train
        else:
            self.train += weight * (feedback.train - self.train)
        # Harm is measured from the last check at which either side was at its best.
        self.lowest_val = min(self.lowest_val, self.val)
        is_lowest = self.train is not None and self.train <= (self.train_before or math.inf)
        if is_lowest or self.val == self.lowest_val:
            self.val_before, self.train_before = self.val, self.train

    def _is_harmed(self, size: float, running_falls: bool) -> bool:
        """Overfitting raises validation alone. Too much regularisation raises both sides."""
        if self.val - self.val_before <= _HARM * size:
            return False
        if self.train is None or self.train_before is None:
            return not running_falls
        return self.train - self.train_before > _HARM * size

    def _integrate(self, push: float, periods: float, harmed: bool) -> None:
        if harmed:
            self.trust = max(self.trust * _BACK_OFF**periods, 0.01)
            self.pressure *= _BACK_OFF**periods
            return
        self.trust = min(self.trust * _RECOVERY**periods, 1.0)
        limit = _MAX_PUSH * periods
        self.pressure = _clip(self.pressure + _PRESSURE_GAIN * _clip(push, -limit, limit), 0, 1)

    def _noise_now(self, feedback: Feedback, size: float) -> float | None:
        if feedback.train is None or not feedback.rate:
            return None
        if feedback.noisy is not None:
            self.noise, self.noise_time = feedback.noisy - feedback.train, self.time
            self.noise_odds = _odds(feedback.rate)
        return self.noise and self.noise * _odds(feedback.rate) / self.noise_odds / size

    def _set_dropout(
        self, policy: Adaptive, feedback: Feedback, excess: float, noise: float | None
    ) -> None:
        periods, level = feedback.periods, min(self.level, 1.0)
        rate = min(feedback.rate or self.dropout, 0.95)  # a compiled rate may have rounded to 0
        odds = _odds(rate)
        if feedback.train is None or (noise is None and rate > 0):
            odds = _BLIND_DROPOUT * level / (1 - _BLIND_DROPOUT * level)
        elif noise is not None and noise > 0:
            room = _NOISE_ALLOWED * excess * level / noise
            odds *= min(room, 3 ** min(periods, 2)) ** (1 - 0.3**periods)
        else:
            odds = max(2 * odds, _FIRST_DROPOUT * min(periods, 3)) if level > 0.1 else 0.0
        dropout = min(
            odds / (1 + odds), self.dropout_cap(policy), rate + _MAX_DROPOUT_MOVE * periods
        )
        self.dropout = dropout if dropout >= 0.003 else 0.0

    def _ease_own(self, gap: float, noise: float | None, pace: float, periods: float) -> None:
        """Lower the user's own dropout while the model underfits, and restore it after."""
        has_slowed = pace > -0.03
        underfits = gap < _UNDERFIT_GAP and has_slowed and self.level == 0
        drowns = noise is not None and noise > _NOISE_EXCESSIVE * max(gap, _UNDERFIT_GAP)
        if underfits or (drowns and has_slowed):
            self.own_dropout *= 0.8**periods if self.own_dropout > 0.02 else 0.0
        elif self.level > 0.2 and (noise is None or noise < gap):
            self.own_dropout = min(self.own_dropout + 0.1 * periods, 1.0)

    def _note_move(self) -> None:
        # Only new extremes count, so that swings cannot put off a stop for ever.
        if self.level > self.highest_level + _NOTABLE_MOVE:
            self.highest_level, self.moved_at = self.level, self.time
        if self.own_dropout < self.lowest_own - _NOTABLE_MOVE:
            self.lowest_own, self.moved_at = self.own_dropout, self.time


def _odds(rate: float) -> float:
    """The noise that dropout adds is about proportional to this."""
    return rate / max(1 - rate, 0.05)


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
