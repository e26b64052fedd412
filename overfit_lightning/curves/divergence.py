"""A stopping rule that forecasts nothing: it reacts to a turn or a stall."""

from dataclasses import KW_ONLY, dataclass

from overfit_lightning.curves.arguments import require_count
from overfit_lightning.curves.history import History
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.rules import Patience, Rule
from overfit_lightning.curves.trend import is_judged_by_errors, measure_trend

_SMALLEST_GAIN = 1e-4


@dataclass
class Divergence(Rule):
    """Stop when validation has turned away from training, or has stopped improving.

    Nothing here depends on the metric's scale or sign.

    Args:
        confirm: The validation checks that must have passed since the best before a turn counts.
        patience: Without such a turn, stop after this many checks with no gain of 0.01%.
    """

    _: KW_ONLY
    confirm: int = 5
    patience: int = 20

    def __post_init__(self) -> None:
        require_count("confirm", self.confirm)
        require_count("patience", self.patience)

    def start(self) -> None:
        self._stall = Patience(self.patience, _SMALLEST_GAIN, relative=True)
        self._stall.start()

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        stalled = self._stall.reason_to_stop(history, plan)
        assert history.best_index is not None
        since_best = len(history) - 1 - history.best_index
        if since_best >= self.confirm and (diverged := describe_divergence(history)):
            return f"{diverged}, {since_best} validation checks after its best"
        return stalled


def describe_divergence(history: History) -> str | None:
    """Words for validation having risen beyond its noise while training has not, if it has."""
    trend = measure_trend(history)
    if trend is None or not trend.rise.is_real:
        return None
    if trend.train_since_floor and trend.train_since_floor.rose(0):
        return None
    subject = "its error" if is_judged_by_errors(history) else "it"
    return (
        f"{history.name} has diverged from training, and {subject} is {trend.rise.size:.1%} worse"
    )
