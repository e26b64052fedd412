"""The callback that validates, and hands back, a moving average of the weights."""

from typing import Any

from overfit_lightning.curves.arguments import require_number
from overfit_lightning.engine.averaging import Averaging
from overfit_lightning.hosts.callback import PartCallback


class WeightAverager(PartCallback[Averaging]):
    """Keeps a moving average of the weights, which validation, checkpoints and the model get.

    The average looks back over a share of the steps taken so far, so it needs no tuning to the
    run's length and never holds untrained weights. Towards the planned end the window narrows,
    so that a model which is still improving is not left behind. BatchNorm statistics are
    measured anew for the averaged weights, on a sample of training data.

    Args:
        window: That share.
        verbose: Say if it stands aside, or has to average BatchNorm statistics too.
    """

    def __init__(self, window: float = 0.2, *, verbose: bool = True) -> None:
        require_number("window", window, low=1e-6, high=1)
        self.window = window
        super().__init__(verbose)

    def _identity(self) -> dict[str, Any]:
        return {}

    def _new_part(self) -> Averaging:
        return Averaging(self.window)
