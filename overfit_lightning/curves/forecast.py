"""The default stopping rule: stop when little improvement is still to be expected."""

from dataclasses import dataclass

import numpy as np

from overfit_lightning.curves.arguments import require_number
from overfit_lightning.curves.divergence import describe_divergence
from overfit_lightning.curves.forecast_features import feature_matrix
from overfit_lightning.curves.history import History
from overfit_lightning.curves.networks import Network, output_of, shipped
from overfit_lightning.curves.outlook import Outlook
from overfit_lightning.curves.overrides import is_hopeless, must_wait
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.progress import Progress
from overfit_lightning.curves.rules import Rule
from overfit_lightning.curves.trend import measure_trend

DEFAULT_TOLERANCE = 0.002
_CHECKS_AT_ONCE = 256


@dataclass
class Forecast(Rule):
    """Stop when the improvement still to be expected is smaller than ``tolerance``.

    The forecast is a small network's reading of scale-free features of both curves and of the
    plan, fitted to recorded runs. Whatever it says, the rule waits out a learning-rate warm-up,
    a plateau before learning starts, BatchNorm's lag, and a drop or restart that is due.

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
        self._progress.add(history, -1)

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        progress = self._progress
        progress.add(history, -1)
        outlook = Outlook(progress, plan, np.array([len(progress) - 1]))
        if not self._stops(outlook)[0] or (pace := _recent_gain(history)) > self.tolerance:
            return None
        gain, since = forecast(outlook, self.network()).item(), outlook.since_best.item()
        state = (
            describe_divergence(history)
            or f"{history.name} has {'slowed' if pace else 'levelled off'}"
        )
        waited = f"{since} validation check{'s' * (since != 1)} after its best"
        if gain >= self.tolerance:
            return f"{state}, {waited}"
        amount = f"{gain:.3%}" if gain >= 1e-5 else "under 0.001%"
        return f"{state}; {f'{waited}, ' * bool(since)}the forecast of further gain is {amount}"

    def first_stop(self, history: History, plan: Plan) -> int | None:
        """Where ``reason_to_stop`` would first give a reason, in a history that is all finite."""
        progress = Progress()
        for start in range(0, len(history), _CHECKS_AT_ONCE):
            checks = np.arange(start, min(start + _CHECKS_AT_ONCE, len(history)))
            for index in checks.tolist():
                progress.add(history, index)
            for index in checks[self._stops(Outlook(progress, plan, checks))].tolist():
                if _recent_gain(history.until(index)) <= self.tolerance:
                    return int(index)
        return None

    def network(self) -> Network:
        return shipped("forecast")

    def _stops(self, outlook: Outlook) -> np.ndarray:
        may_stop = ~must_wait(outlook)
        if not may_stop.any():
            return may_stop
        is_small = forecast(outlook, self.network()) < self.tolerance
        return may_stop & (is_small | is_hopeless(outlook))


def _recent_gain(history: History) -> float:
    """A run that would be called improving goes on, unless the tolerance is above its gain."""
    trend = measure_trend(history)
    return trend.recent_gain if trend else 0.0


def forecast(outlook: Outlook, network: Network) -> np.ndarray:
    """The gain to be expected after each check, as a share of the best value."""
    return np.exp(output_of(network, feature_matrix(outlook)))
