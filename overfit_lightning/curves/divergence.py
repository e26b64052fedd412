"""The default stopping rule."""

from dataclasses import KW_ONLY, dataclass

from overfit_lightning.curves.arguments import require_count, require_number
from overfit_lightning.curves.history import History
from overfit_lightning.curves.rules import Patience, Plan, Rule
from overfit_lightning.curves.trend import measure_trend

_SMALLEST_GAIN = 1e-4


@dataclass
class Divergence(Rule):
    """Stop when validation has turned away from training, or has stopped improving.

    Nothing here depends on the metric's scale or sign.

    Args:
        rise: Validation has turned away once it is worse than its smoothed best by this share
            and by more than its noise explains, while the training loss is no higher.
        confirm: The validation checks that must have passed since the best for that.
        patience: Without such a turn, stop after this many checks with no gain of 0.01%.
    """

    _: KW_ONLY
    rise: float = 0.03
    confirm: int = 5
    patience: int = 20

    def __post_init__(self) -> None:
        require_number("rise", self.rise)
        require_count("confirm", self.confirm)
        require_count("patience", self.patience)

    def start(self) -> None:
        self._stall = Patience(self.patience, _SMALLEST_GAIN, relative=True)
        self._stall.start()

    def reason_to_stop(self, history: History, plan: Plan) -> str | None:
        stalled = self._stall.reason_to_stop(history, plan)
        assert history.best_index is not None
        since_best = len(history) - 1 - history.best_index
        if since_best >= self.confirm:
            trend = measure_trend(history)
            if trend.has_turned(self.rise) and not trend.train_fall < 0:
                return (
                    f"{history.name} has diverged from the training loss: {since_best} "
                    f"validation checks after its best it is {trend.share(trend.rise):.1%} "
                    "worse, which its noise does not explain"
                )
        return stalled
