"""Adds up what a validation step logs and returns, as a Trainer would."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from overfit_lightning.curves.names import Mode
from overfit_lightning.engine.measure.log_recorder import LogRecorder
from overfit_lightning.engine.measure.metric_choice import mode_of_metric
from overfit_lightning.hosts.stand_in import NotServed
from overfit_lightning.runners.job import Scores
from overfit_lightning.runners.trainer_runner import with_returned_loss

_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")


@dataclass(frozen=True)
class PassScores:
    """One pass over some rows. ``metric_ids`` tell the torchmetrics that were logged."""

    scores: Scores
    modes: dict[str, Mode | None]
    returned: str | None
    metric_ids: frozenset[int]


class ScoreRecorder(LogRecorder):
    def __init__(self) -> None:
        self.start()

    def log(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        if named_options(positional, options).get("on_epoch") is False:
            raise NotServed(f"{name} is logged with on_epoch=False in validation")
        super().log(name, value, *positional, **options)

    def finish(self) -> PassScores:
        report = self.report()
        modes = {name: mode_of_metric(metric) for name, metric in self._metrics.items()}
        for metric in self._metrics.values():
            metric.reset()
        scores, returned = with_returned_loss(report.logged, self._returned)
        return PassScores(scores, modes, returned, frozenset(map(id, self._metrics.values())))


def named_options(positional: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_LOG_OPTIONS, positional, strict=False)) | options if positional else options


@contextmanager
def logging_to(module: nn.Module, log: Any) -> Iterator[None]:
    previous = vars(module).get("log")
    vars(module)["log"] = log
    try:
        yield
    finally:
        if previous is None:
            del vars(module)["log"]
        else:
            vars(module)["log"] = previous
