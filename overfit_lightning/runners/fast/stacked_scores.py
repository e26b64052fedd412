"""Hands what stacked validation steps logged to each member's own metrics and recorder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten
from torchmetrics import Metric

from overfit_lightning.runners.fast.feeds import Part
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.scores import PassScores, ScoreRecorder
from overfit_lightning.runners.fast.stacked_module import BatchValue, MetricCall, StepRecord

# These add up over rows, so one update on many batches equals an update on each.
_ADDITIVE = ("torchmetrics.classification.", "torchmetrics.regression.")
_MOST_WAITING_BYTES = 2**26


class StackedScores:
    """One pass of a stack over some rows."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._metrics = [
            {path: x for path, x in member.model.named_modules() if isinstance(x, Metric)}
            for member in members
        ]
        self._tallies: dict[int, ScoreRecorder] = {}
        # Updates are slow, so like ones wait here to be joined.
        self._waiting: dict[Any, list[MetricCall]] = {}
        self._waiting_bytes = 0

    def add(self, part: Part, record: StepRecord) -> None:
        positions = part.positions
        used = {x.value.call for x in record.logged if isinstance(x.value, BatchValue)}
        values: dict[int, Sequence[Any]] = {}
        for number, call in enumerate(record.calls):
            if number not in used and self._is_additive(call, part):
                self._wait(call, positions)
            else:
                values[number] = self._call(call, positions)
        passes = [
            self._tallies.get(x) or self._tallies.setdefault(x, ScoreRecorder()) for x in positions
        ]
        for recorder in passes:
            recorder.start_batch(part.rows)
        for logged in record.logged:
            if isinstance(logged.value, BatchValue):
                each = values[logged.value.call]
            elif isinstance(logged.value, str):
                each = [self._metrics[position][logged.value] for position in positions]
            else:
                each = _by_member(logged.value, len(positions))
            for recorder, value in zip(passes, each, strict=True):
                recorder.log(logged.name, value, *logged.positional, **logged.options)
        if record.loss is not None:
            for recorder, loss in zip(passes, record.loss, strict=True):
                recorder.add_output(loss)

    def finish(self) -> list[PassScores | None]:
        self._flush()
        passes = map(self._tallies.get, range(len(self._metrics)))
        return [recorder.finish() if recorder else None for recorder in passes]

    def _is_additive(self, call: MetricCall, part: Part) -> bool:
        kind = type(self._metrics[part.positions[0]][call.path])
        by_row = (isinstance(x, Tensor) and x.shape[1:2] == (part.rows,) for x in call.arguments)
        return kind.__module__.startswith(_ADDITIVE) and all(by_row)

    def _wait(self, call: MetricCall, positions: list[int]) -> None:
        scores = call.arguments[0].flatten(1)
        # torchmetrics takes a batch for logits unless all of it lies between 0 and 1.
        in_unit = tuple(((scores >= 0) & (scores <= 1)).all(1).tolist())
        shapes = tuple(argument.shape[2:] for argument in call.arguments)
        key = tuple(positions), call.path, in_unit, shapes, call.layout.num_leaves
        self._waiting.setdefault(key, []).append(call)
        self._waiting_bytes += sum(argument.nbytes for argument in call.arguments)
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self._flush()

    def _flush(self) -> None:
        for (positions, path, *_), calls in self._waiting.items():
            columns = zip(*(call.arguments for call in calls), strict=True)
            joined = [torch.cat(column, 1) for column in columns]
            self._call(MetricCall(path, "update", joined, calls[0].layout), positions)
        self._waiting, self._waiting_bytes = {}, 0

    def _call(self, call: MetricCall, positions: Sequence[int]) -> list[Any]:
        columns = [_by_member(argument, len(positions)) for argument in call.arguments]
        results = []
        for position, *leaves in zip(positions, *columns, strict=True):
            args, kwargs = tree_unflatten(leaves, call.layout)
            method = getattr(self._metrics[position][call.path], call.method)
            results.append(method(*args, **kwargs))
        return results


def _by_member(value: Any, count: int) -> Sequence[Any]:
    return value.unbind() if isinstance(value, Tensor) else [value] * count
