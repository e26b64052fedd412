"""Short trials of less regularisation, which show what the policy could not otherwise know."""

from dataclasses import dataclass, field

EASED = 0.4
# In periods: a trial's length, and the waits for one while validation improves or has stalled.
_LENGTH, _WAIT, _WAIT_IF_STALLED, _STALL = 4, 10, 8, 5
_CLEAR_GAIN = 0.005


@dataclass
class Easing:
    """Eases everything for a few periods. Less is better if validation then beats its own trend.

    Attributes:
        recent: The time and the validation loss of the latest decisions.
        expected: While a trial runs, the loss at its start and that loss's fall in a period.
        follows_stall: Validation had stalled before the latest trial.
        tried, kept: How many trials have ended, and how many of them found less to be better.
    """

    recent: list[list[float]] = field(default_factory=list)
    expected: list[float] | None = None
    follows_stall: bool = False
    changed_at: float = 0.0
    lowest: float = float("inf")
    lowest_at: float = 0.0
    tried: int = 0
    kept: int = 0

    @property
    def is_on(self) -> bool:
        return self.expected is not None

    def update(self, time: float, val: float, moved_at: float, may_start: bool) -> bool:
        """Add a decision, and tell whether it ends a trial that found less to be better."""
        if val < self.lowest:
            self.lowest, self.lowest_at = val, time
        self.recent.append([time, val])
        while self.recent[1:] and time - self.recent[1][0] >= _LENGTH:
            del self.recent[0]
        waited = time - self.changed_at
        if self.expected is None:
            has_stalled = time - max(self.lowest_at, moved_at) >= _STALL
            is_due = min(waited, time - moved_at) >= _WAIT
            is_due |= has_stalled and waited >= _WAIT_IF_STALLED
            then, earlier = self.recent[0]
            if may_start and then < time and is_due:
                self.expected, self.changed_at = [val, max(earlier - val, 0) / (time - then)], time
                self.follows_stall = has_stalled
            return False
        if waited < _LENGTH:
            return False
        start, fall = self.expected
        is_better = val < start - fall * waited - _CLEAR_GAIN * abs(start)
        self.expected, self.changed_at = None, time
        self.tried, self.kept = self.tried + 1, self.kept + is_better
        return is_better
