"""Collects what a step logs when no Trainer is listening."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from overfit_lightning.callbacks.step_values import BatchMean, as_scalar, returned_loss


@dataclass(frozen=True)
class LogReport:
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
        self._rows = self._batch_rows = 0

    def start_batch(self, rows: int) -> None:
        self._batch_rows = rows
        self._rows += rows

    def log(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        reduction = positional[4] if len(positional) > 4 else options.get("reduce_fx", "mean")
        reduction = getattr(reduction, "__name__", reduction).lower()
        if isinstance(value, Metric):
            self._metrics[name] = value
        elif (scalar := as_scalar(value)) is None:
            return
        elif reduction in ("sum", "min", "max"):
            self._others.setdefault(name, (reduction, []))[1].append(scalar.clone())
        else:
            if name not in self._means:
                self._means[name] = BatchMean()
            self._means[name].add(scalar.clone(), options.get("batch_size") or self._batch_rows)

    def add_output(self, output: Any) -> None:
        if (loss := returned_loss(output)) is not None:
            self._returned.add(loss.clone(), self._batch_rows)

    def report(self) -> LogReport:
        logged = {name: mean.mean() for name, mean in self._means.items()}
        for name, (reduction, values) in self._others.items():
            reduced = float(getattr(torch, reduction)(torch.stack(values).float()))
            logged[name] = reduced / self._rows if reduction == "sum" else reduced
        for name, metric in self._metrics.items():
            if (scalar := as_scalar(metric.compute())) is not None:
                logged[name] = float(scalar)
        summed = frozenset(name for name, (kind, _) in self._others.items() if kind == "sum")
        returned = {"loss": self._returned.mean()} if self._returned else {}
        return LogReport(logged, summed, returned, self._rows)
