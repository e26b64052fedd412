"""The default stopping rule: stop when little improvement is still to be expected."""

from dataclasses import dataclass

import numpy as np

from overfit_lightning.curves.arguments import require_number
from overfit_lightning.curves.divergence import describe_divergence
from overfit_lightning.curves.forecast_features import Progress, horizon, plan_features
from overfit_lightning.curves.forecast_weights import FORECAST_WEIGHTS
from overfit_lightning.curves.history import History
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.rules import Rule

DEFAULT_TOLERANCE = 0.002
MIN_CHECKS = 5
_WEIGHTS = np.array(list(FORECAST_WEIGHTS.values()))
# Validation checks in which a lowered learning rate can show its effect.
_TIME_TO_ACT = 4


@dataclass
class Forecast(Rule):
    """Stop when the improvement still to be expected is smaller than ``tolerance``.

    The forecast is a sum of exponentials of scale-free features of both curves and of the
    budget left, fitted to recorded runs. Whatever it says, the rule waits out a learning-rate
    warm-up, a plateau before learning starts, and a drop in the learning rate that is due.

    Args:
        tolerance: The improvement in the best value that you would give up to stop now, as a
            share of it: 0.002 is 0.2%.
    """

    tolerance: float = DEFAULT_TOLERANCE

    def __post_init__(self) -> None:
        require_number("tolerance", self.tolerance, low=1e-6, high=0.5)

    def start(self) -> None:
        self._progress = Progress()

    def recall(self, history: History, plan: Plan) -> None:
        self._progress.add(history)

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        progress = self._progress
        progress.add(history)
        features = progress.features() | plan_features(len(history), plan)
        terms = np.array([features[name] for name in FORECAST_WEIGHTS]) @ _WEIGHTS
        gain = float(np.exp(np.minimum(terms, 0)).sum())
        is_small = gain < self.tolerance
        if not (is_small or is_hopeless(history, progress)) or must_wait(history, progress, plan):
            return None
        state = describe_divergence(history) or f"{history.name} has stopped improving"
        forecast = f"{gain:.3%}" if gain >= 1e-5 else "under 0.001%"
        below = f"below the tolerance of {100 * self.tolerance:g}%"
        verdict = below if is_small else "which so large a rise or so long a wait belies"
        return (
            f"{state}; {progress.since_best} validation checks after its best, the forecast of "
            f"further gain is {forecast}, {verdict}"
        )


def is_hopeless(history: History, progress: Progress) -> bool:
    """Whether to stop whatever the forecast, which is unreliable far from the fitted runs."""
    since = progress.since_best
    if since > 4 * progress.best_index + 500:
        return True
    if since < 5 or progress.rise() <= (1.0 if since < 10 else 0.4):
        return False
    # If training has risen too, it may be a passing upset, and gets longer to recover.
    return describe_divergence(history) is not None or (since >= 20 and progress.rise() > 1)


def must_wait(history: History, progress: Progress, plan: Plan) -> bool:
    """Whether it is too soon to stop, whatever the forecast."""
    count = len(history)
    # A stop at the last check saves nothing, and would bind a run resumed for longer.
    if count < MIN_CHECKS or count == plan.budget or plan.is_warming_up(count - 1 - _TIME_TO_ACT):
        return True
    if progress.since_best == 0 and progress.gain_since(len(progress.val) - 4) > 0.01:
        return True
    if plan.plateau_wait and progress.since_best < plan.plateau_wait + _TIME_TO_ACT:
        return True
    end = horizon(count, plan)
    longest_plateau = min(end // 2, 300) if end == plan.budget else 100
    if count < longest_plateau and not progress.has_started():
        return True
    if (latest := plan.next_drop(count - 1 - _TIME_TO_ACT)) is not None and latest < count:
        return True
    # A lower rate rescues a level run, and hardly ever one that is overfitting.
    drop = plan.next_drop(count - 1 - progress.since_best)
    return drop is not None and count <= drop < end and describe_divergence(history) is None
