"""Runs one module's steps under ``torch.vmap``, on the weights of many."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten
from torchmetrics import Metric

from overfit_lightning.engine.measure.step_values import returned_loss
from overfit_lightning.runners.fast.batched_ops import BatchedOps, for_all_members
from overfit_lightning.runners.fast.python_state import Machinery, NotStackable, Trap
from overfit_lightning.runners.fast.steps import loss_of
from overfit_lightning.runners.trial import step_of

# For a dropout layer's path, what draws all the members' factors, given the shape and the type of
# one member's input; or None if all the rates are 0.
Noise = Callable[[str], Callable[[torch.Size, torch.dtype], Tensor] | None]


class BatchValue(Trap):
    """What calling a torchmetric gives in a stack. It can be logged, and nothing else."""

    def __init__(self, call: int) -> None:
        super().__init__(NotStackable("a step computes with the value of a torchmetric"))
        self.call = call


@dataclass(frozen=True)
class MetricCall:
    """A call of the metric at ``path``. Tensors among ``arguments`` are stacked by member."""

    path: str
    method: str
    arguments: list[Any]
    layout: Any


@dataclass(frozen=True)
class Logged:
    """A call of ``log``: a stacked tensor, a number, a metric's path or a ``BatchValue``."""

    name: str
    value: Any
    positional: tuple[Any, ...]
    options: dict[str, Any]


@dataclass
class StepRecord:
    loss: Tensor | None = None
    logged: list[Logged] = field(default_factory=list)
    calls: list[MetricCall] = field(default_factory=list)


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that leaves ``vmap`` as its output number ``position``."""

    position: int


class StackedModule(Machinery):
    """Takes over ``module``, which is of no use afterwards.

    Attributes:
        names: Of the parameters and then the buffers, in the order that ``run`` takes them.
        own_tensors: The module's own, which no step should reach.
        trained_metrics: The paths of the torchmetrics that training steps have updated.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        self.names, self.own_tensors = list(tensors), list(tensors.values())
        position = {id(tensor): index for index, tensor in enumerate(tensors.values())}
        self._places = [
            (table, name, position[id(tensor)])
            for layer in module.modules()
            for table in (layer._parameters, layer._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        self._steps = {name: step_of(module, name) for name in ("training_step", "validation_step")}
        self.trained_metrics: set[str] = set()
        self._metric_paths: dict[int, str] = {}
        vars(module)["log"] = self._log
        for path, layer in module.named_modules():
            if type(layer) is nn.Dropout:
                vars(layer)["forward"] = partial(self._dropout, layer, path)
            elif isinstance(layer, Metric):
                self._metric_paths[id(layer)] = path
                for method in ("update", "forward"):
                    vars(layer)[method] = partial(self._note_call, path, method)
                for method in ("compute", "reset"):
                    vars(layer)[method] = partial(_refuse, f"a step calls {path}.{method}()")

    def run(
        self, step: str, tensors: Sequence[Tensor], batch: Any, index: int, noise: Noise
    ) -> StepRecord:
        """In training, only the loss and the names that were logged are kept."""
        self._record, self._noise = StepRecord(), noise
        self._is_training = step == "training_step"
        self._outputs: list[Tensor] = []

        def one_member(tensors: Sequence[Tensor], batch: Any) -> list[Tensor]:
            self._put(tensors)
            trainable = [x.requires_grad for x in tensors]
            with BatchedOps():
                output = self._steps[step](batch, index)
            if any(table[name] is not tensors[position] for table, name, position in self._places):
                raise NotStackable("a step replaces a buffer or a parameter")
            if trainable != [x.requires_grad for x in tensors]:
                raise NotStackable("a step freezes or thaws a parameter")
            loss = loss_of(output) if self._is_training else returned_loss(output)
            self._record.loss = self._sent_out(loss)
            return self._outputs

        try:
            outputs = torch.vmap(one_member)(list(tensors), batch)
        finally:
            self._put(self.own_tensors)  # the others are of no use outside vmap

        def received(value: Any) -> Any:
            return outputs[value.position] if isinstance(value, _Slot) else value

        record = self._record
        return StepRecord(
            received(record.loss),
            [Logged(x.name, received(x.value), x.positional, x.options) for x in record.logged],
            [
                MetricCall(x.path, x.method, list(map(received, x.arguments)), x.layout)
                for x in record.calls
            ],
        )

    def _put(self, tensors: Sequence[Tensor]) -> None:
        for table, name, position in self._places:
            table[name] = tensors[position]

    def _sent_out(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        self._outputs.append(value)
        return _Slot(len(self._outputs) - 1)

    def _log(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        if self._is_training:
            value = None
        elif isinstance(value, Metric):
            value = self._metric_paths[id(value)]
        elif isinstance(value, Trap) and not isinstance(value, BatchValue):
            value._spring()
        self._record.logged.append(Logged(name, self._sent_out(value), positional, options))

    def _note_call(self, path: str, method: str, *args: Any, **kwargs: Any) -> BatchValue:
        if self._is_training:
            self.trained_metrics.add(path)
        else:
            leaves, layout = tree_flatten((args, kwargs))
            arguments = list(map(self._sent_out, leaves))
            self._record.calls.append(MetricCall(path, method, arguments, layout))
        return BatchValue(len(self._record.calls) - 1)

    def _dropout(self, layer: nn.Dropout, path: str, input: Tensor) -> Tensor:
        if not (layer.training and (draw := self._noise(path))):
            return input
        # vmap would draw from one generator, and a member's masks would depend on its stack.
        factors = for_all_members(partial(draw, input.shape, input.dtype))
        return input.mul_(factors) if layer.inplace else input * factors


def _refuse(reason: str) -> None:
    raise NotStackable(reason)
