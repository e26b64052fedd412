"""The policy that sets regularisation from how validation and training respond to it."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from overfit_lightning.curves.arguments import require_choice, require_metric_name, require_number
from overfit_lightning.curves.easing import EASED, Easing
from overfit_lightning.curves.names import Mode
from overfit_lightning.curves.strengths import MAX_COEFFICIENT, Strengths

# Gaps, changes and noise are shares of the validation loss. Time is in periods, usually epochs.
_HARMLESS_GAP, _GAP_PER_LEVEL, _UNDERFIT_GAP, _MAX_OFFSET = 0.03, 0.1, 0.04, 0.1
# Validation should gain at least this share of what training gains.
_TRANSFER = 0.3
_PRESSURE_GAIN, _MAX_PUSH, _RELIEF = 12.0, 0.03, 0.75
# Below this share of the first loss, what is left is mostly a lack of confidence.
_SOLVED = 0.05
_HARM, _BACK_OFF, _RECOVERY = 0.01, 0.85, 1.03
_DECAY, _SPARSITY, _SPARSITY_ON_A_GRID, _EMBEDDING_DECAY = 0.3, 0.1, 0.03, 0.15
_SHIFTS, _FLIPS, _BESIDE_AUGMENTATION = 1.0, 0.5, 0.25
# Dropout and input noise may add these shares of the gap to the loss.
_DROPOUT_ALLOWED, _NOISE_ALLOWED, _DROPOUT_EXCESSIVE, _LEAST_RISE = 0.3, 0.1, 2.5, 0.01
# In a classifier, dropout may always add this share of the first loss.
_FOR_MARGINS = 0.03
_LEAST_DROPOUT, _MAX_DROPOUT_MOVE, _BLIND_DROPOUT = 0.01, 0.2, 0.3
_LEAST_NOISE, _MAX_NOISE = 0.1, 0.6
# Measuring a rise costs a pass, so it is done again only when the run has grown by this factor,
# or so many periods have passed. Weaker settings than these would be lost in its noise.
_RISE_AGE, _RISE_PERIODS, _PROBE_DROPOUT, _PROBE_NOISE = 1.5, 10, 0.17, 0.25
_GENTLE_DECAY, _GENTLE_DROPOUT = 0.25, 0.3
_NOTABLE_MOVE, _PERIODS_TO_ACT, _FIRST_PERIODS = 0.2, 12, 3
# Over this last share of a planned run, all that was added fades out.
_FADE = 0.2
# Moves slow learning down. They get their full share if the time left is this many times the
# time in which the gap opened, and are dropped once their trust is this low.
_TIME_FOR_MOVES, _LEAST_TRUST, _LEAST_MOVES = 8, 0.3, 0.05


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
        noisy_rate: The one that ``noisy`` was measured at.
        is_confirmed: ``train`` is known to be of the rows that train, and of their labels.
        left: The share of the planned run that is still to come, or 1 if that is not known.
        is_classifier: The model is known to be one.
        moves_help: Shifts or flips are known not only to keep the label, but to help predict it.
    """

    periods: float
    val: float
    train: float | None
    noisy: float | None
    running: float
    rate: float
    noisy_rate: float = 0.0
    is_confirmed: bool = True
    left: float = 1.0
    is_classifier: bool = False
    moves_help: bool = False


@dataclass
class Controller:
    """The state of the policy in one run, as plain numbers.

    Remedies that seldom hurt follow the ``level``, which rises to 1 as a gap opens. Harsher ones
    follow the ``pressure``, which grows while training gains and validation does not follow.

    Attributes:
        dropout: The least rate for every layer.
        own_dropout: The share of the model's own rates to keep.
        noise: What dropout added to the training loss when that was last measured.
        trust: The share of every remedy that harm and trials of less have left.
        share: That, in view of any trial under way and of the run's end.
        opened: The level that the widest gap so far calls for.
        opened_for_moves: The share of shifts and flips that it calls for.
        trust_in_moves, share_of_moves: As ``trust`` and ``share``, for those.
        excess: The gap beyond the first check's, in the units of the loss.
        input_rise: What input noise of variance 1 would add to the validation loss.
    """

    gentle: bool = False
    level: float = 0.0
    dropout: float = 0.0
    own_dropout: float = 1.0
    time: float = 0.0
    pressure: float = 0.0
    trust: float = 1.0
    share: float = 1.0
    trust_in_moves: float = 1.0
    share_of_moves: float = 0.0
    opened: float = 0.0
    opened_for_moves: float = 0.0
    offset: float = 0.0
    excess: float = 0.0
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
    input_rise: float | None = None
    input_rise_time: float = 0.0
    easing: Easing = field(default_factory=Easing)

    @property
    def is_settling(self) -> bool:
        """Whether a large move is too recent for its effect to show, or none could yet be made."""
        is_recent = self.time - self.moved_at < _PERIODS_TO_ACT
        return self.time < _FIRST_PERIODS or is_recent or self.easing.is_on

    @property
    def has_dropped_moves(self) -> bool:
        return self.trust_in_moves < _LEAST_TRUST

    def dropout_to_measure(self, policy: Adaptive, rate: float, periods: float) -> float | None:
        """The rate at which the next feedback, so many periods on, should have ``noisy``."""
        if self.first_val is None:  # the first decision adds nothing
            return None
        is_stale = (rate or self.level) and _is_due(self.noise_time, self.time + periods)
        if self.noise is not None and not is_stale:
            return None
        return max(rate, min(_PROBE_DROPOUT, policy.max_dropout)) or None

    def noise_to_measure(self) -> float | None:
        """The input noise whose effect on validation should now be given to ``note_noise``."""
        is_due = self.input_rise is None or _is_due(self.input_rise_time, self.time)
        is_wanted = self.input_rise != math.inf and self._noise_for(0.1 * self._size) > 0
        return max(self._noise_for(self.input_rise), _PROBE_NOISE) if is_due and is_wanted else None

    def note_noise(self, noise: float, rise: float | None) -> None:
        """``None`` says that it could not be measured, and so no noise is used."""
        if rise is None:
            self.input_rise, self.input_rise_time = math.inf, self.time
            return
        rise = max(rise / noise**2, _LEAST_RISE * self._size)
        self.input_rise = rise if self.input_rise is None else (rise + self.input_rise) / 2
        self.input_rise_time = self.time

    def strengths(
        self, policy: Adaptive, pace: float, *, is_grid: bool, is_augmented: bool
    ) -> Strengths:
        """``pace`` is the peak learning rate times the steps in an epoch.

        ``is_grid`` says that the inputs are images or signals.
        """

        def share(per_epoch: float, level: float) -> float:
            most = min(per_epoch * policy.strength, MAX_COEFFICIENT * pace)
            return min(most * level * self.share, 1.0)

        layers = 0.0 if self.gentle else self.level
        sparsity = _SPARSITY_ON_A_GRID if is_grid else _SPARSITY
        edits = _BESIDE_AUGMENTATION if is_augmented else 1.0
        moves = edits * self.share_of_moves
        return Strengths(
            dropout=self.dropout,
            own_dropout=self.own_dropout,
            decay=share(_DECAY, self.pressure * (_GENTLE_DECAY if self.gentle else 1)),
            sparsity=share(sparsity, layers * (1 + self.pressure)),
            embedding_decay=share(_EMBEDDING_DECAY, layers),
            noise=self._noise_for(self.input_rise and self.input_rise / edits),
            shifts=_SHIFTS * moves,
            flips=_FLIPS * moves,
        )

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
        size = self._size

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
        self.opened = max(self.opened, _level_for(excess))
        time_left = min(feedback.left / max(1 - feedback.left, 1e-9) / _TIME_FOR_MOVES, 1.0)
        for_moves = _level_for(min(excess, gap)) * (1.0 if feedback.moves_help else time_left)
        if for_moves >= _LEAST_MOVES:
            self.opened_for_moves = max(self.opened_for_moves, for_moves)
        self.level, self.excess = max(self.opened, self.pressure), excess * size
        self._note_move()
        self._try_less(feedback)

        rise = self._dropout_rise(feedback, size)
        self._set_dropout(policy, feedback, excess, rise)
        if self.train is not None and feedback.is_confirmed and self.time > 2:
            noise = rise and rise * _odds(feedback.rate)
            self._ease_own(max(gap, excess), noise, val_change / periods, periods)

    @property
    def _size(self) -> float:
        """A loss that passes through zero has no size of its own there."""
        least = 0.1 * abs((self.first_val or 0.0) - self.val) if self.val <= 0 else 0.0
        return max(abs(self.val), least) or 1.0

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
            self.trust_in_moves *= _BACK_OFF ** (periods * bool(self.share_of_moves))
            self.pressure *= _RELIEF**periods
            return
        self.trust = min(self.trust * _RECOVERY**periods, 1.0)
        limit = _MAX_PUSH * periods
        self.pressure = _clip(self.pressure + _PRESSURE_GAIN * _clip(push, -limit, limit), 0, 1)
        if 0 <= self.val < _SOLVED * (self.first_val or 0.0):
            self.pressure = 0.0

    def _try_less(self, feedback: Feedback) -> None:
        easing, may_start = self.easing, self.level > 0 and feedback.left >= _FADE
        # The last decision trains nothing, unless the run is taken further after all.
        fade = min(feedback.left / _FADE, 1) if feedback.left > 0 else 1
        if easing.update(self.time, feedback.val, self.moved_at, may_start):
            self.trust *= EASED
            self.trust_in_moves *= EASED if easing.follows_stall and self.share_of_moves else 1
        self.share = self.trust * fade * (EASED if easing.is_on else 1)
        # A pause in augmentation always helps for a while, so only a stall puts it on trial.
        moves = self.opened_for_moves * self.trust_in_moves * (not self.has_dropped_moves)
        self.share_of_moves = moves * fade * (EASED if easing.is_on and easing.follows_stall else 1)

    def _dropout_rise(self, feedback: Feedback, size: float) -> float | None:
        """What dropout at odds of 1 would add to the loss."""
        if feedback.train is None:
            return None
        if feedback.noisy is not None:
            odds = _odds(feedback.noisy_rate)
            noise = max(feedback.noisy - feedback.train, _LEAST_RISE * size * odds)
            if self.noise is not None:
                noise = (noise + max(self.noise, 0) * odds / self.noise_odds) / 2
            self.noise, self.noise_odds, self.noise_time = noise, odds, self.time
        return None if self.noise is None else max(self.noise / self.noise_odds / size, _LEAST_RISE)

    def _set_dropout(
        self, policy: Adaptive, feedback: Feedback, excess: float, rise: float | None
    ) -> None:
        level = self.level * self.share
        if rise is None:
            dropout = _BLIND_DROPOUT * level
        else:
            # Under dropout a classifier widens its margins, however low its loss already is.
            margin = _FOR_MARGINS * feedback.is_classifier * abs(self.first_val or 0) / self._size
            odds = max(_DROPOUT_ALLOWED * excess, margin) * level / rise
            dropout = odds / (1 + odds)
        highest = max(feedback.rate, self.dropout) + _MAX_DROPOUT_MOVE * feedback.periods
        dropout = min(dropout, self.dropout_cap(policy), highest)
        self.dropout = dropout if dropout >= _LEAST_DROPOUT else 0.0

    def _noise_for(self, rise: float | None) -> float:
        allowed = _NOISE_ALLOWED * self.excess * self.pressure * self.share
        noise = min(math.sqrt(allowed / rise), _MAX_NOISE) if rise else 0.0
        return noise if noise >= _LEAST_NOISE else 0.0

    def _ease_own(self, gap: float, noise: float | None, pace: float, periods: float) -> None:
        """Lower the user's own dropout while the model underfits, and restore it after."""
        has_slowed = pace > -0.03
        underfits = gap < _UNDERFIT_GAP and has_slowed and self.pressure == 0
        drowns = noise is not None and noise > _DROPOUT_EXCESSIVE * max(gap, _UNDERFIT_GAP)
        if underfits or (drowns and has_slowed):
            self.own_dropout *= 0.8**periods if self.own_dropout > 0.02 else 0.0
        elif (gap > 0.15 or self.pressure > 0.2) and (noise is None or noise < gap):
            self.own_dropout = min(self.own_dropout + 0.1 * periods, 1.0)

    def _note_move(self) -> None:
        # Only new extremes count, so that swings cannot put off a stop for ever.
        if self.level + self.pressure > self.highest_level + _NOTABLE_MOVE:
            self.highest_level, self.moved_at = self.level + self.pressure, self.time
        if self.own_dropout < self.lowest_own - _NOTABLE_MOVE:
            self.lowest_own, self.moved_at = self.own_dropout, self.time


def _level_for(gap: float) -> float:
    return _clip((gap - _HARMLESS_GAP) / _GAP_PER_LEVEL, 0, 1)


def _is_due(measured_at: float, time: float) -> bool:
    return time >= min(_RISE_AGE * measured_at, measured_at + _RISE_PERIODS)


def _odds(rate: float) -> float:
    """The noise that dropout adds is about proportional to this."""
    return rate / max(1 - rate, 0.05)


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
