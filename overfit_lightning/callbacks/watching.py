"""The base of the callbacks that are told which validation metric to follow."""

from overfit_lightning.curves.arguments import require_choice, require_metric_name
from overfit_lightning.curves.names import Mode
from overfit_lightning.engine.measure.watch import MetricWatch
from overfit_lightning.hosts.callback import P, PartCallback


class WatchingCallback(PartCallback[P]):
    # The metric and mode to watch if validation turns out to have no loss.
    without_a_loss: tuple[str, Mode | None] | None = None

    def __init__(self, monitor: str | None, mode: Mode | None, verbose: bool) -> None:
        require_metric_name(monitor)
        require_choice("mode", mode, "min", "max", None)
        self.monitor, self.mode = monitor, mode
        super().__init__(verbose)

    def _new_watch(self) -> MetricWatch:
        return MetricWatch(self.monitor, self.mode, self.without_a_loss)
