"""Collects what a step logs when no Trainer is listening."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from overfit_lightning.engine.measure.step_values import BatchMean, as_scalar, returned_loss


@dataclass(frozen=True)
class LogReport:
    """``summed`` names the values that were logged as sums over the rows."""

    logged: dict[str, float]
    summed: frozenset[str]
    returned: dict[str, float]
    rows: int


class LogRecorder:
    """Takes the place of ``LightningModule.log``, and reduces values as Lightning would."""

    def start(self) -> None:
        self._means: dict[str, BatchMean] = {}
        self._others: dict[str, tuple[str, list[Tensor]]] = {}
        self._metrics: dict[str, Metric] = {}
        self._returned = BatchMean()
        self._rows = 0
        self.start_batch(0)

    def start_batch(self, rows: int, suffix: str = "") -> None:
        """``suffix`` tells apart the names of several validation loaders."""
        self._batch_rows, self._suffix = rows, suffix
        self._rows += rows
        # As they were given, with any graph behind them.
        self.latest: dict[str, Any] = {}

    def log(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        reduction = positional[4] if len(positional) > 4 else options.get("reduce_fx", "mean")
        reduction = getattr(reduction, "__name__", reduction).lower()
        name += self._suffix if options.get("add_dataloader_idx", True) else ""
        self.latest[name] = value
        if isinstance(value, Metric):
            self._metrics[name] = value
        elif (scalar := as_scalar(value)) is None:
            return
        elif reduction in ("sum", "min", "max"):
            self._others.setdefault(name, (reduction, []))[1].append(scalar.clone())
        else:
            rows = options.get("batch_size") or self._batch_rows or 1
            self._means.setdefault(name, BatchMean()).add(scalar.clone(), rows)

    def add_output(self, output: Any) -> None:
        if (loss := returned_loss(output)) is not None:
            self._returned.add(loss.clone(), self._batch_rows)

    def report(self) -> LogReport:
        logged = {name: mean.mean() for name, mean in self._means.items()}
        for name, (reduction, values) in self._others.items():
            logged[name] = float(getattr(torch, reduction)(torch.stack(values).float()))
        for name, metric in self._metrics.items():
            if (scalar := as_scalar(metric.compute())) is not None:
                logged[name] = float(scalar)
        summed = frozenset(name for name, (kind, _) in self._others.items() if kind == "sum")
        returned = {"loss": self._returned.mean()} if self._returned else {}
        return LogReport(logged, summed, returned, self._rows)
