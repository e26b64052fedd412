"""Looks inside an optimiser, for those that it wraps and for its copies of the weights."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overfit_lightning.engine.weights import shards
from overfit_lightning.engine.weights.samples import is_dense, sample_of

_COPY_DISTANCE, _COPY_SAMPLE = 0.5, 64

# A container, and a key in it.
Place = tuple[Any, Any]


def held_by(optimizer: Optimizer) -> list[Any]:
    """The optimiser, and everything in its attributes and state and in those of any it wraps."""
    return [optimizer, *(container[key] for container, key in _places_in(optimizer))]


class OptimizerCopies:
    """Master weights and the like, from which an optimiser would write the old size back.

    They are known by place, since a step may put a new tensor there.
    """

    def __init__(
        self, model: nn.Module, optimizers: Iterable[Optimizer], weights: list[Tensor]
    ) -> None:
        self._optimizers = list(optimizers)
        self._sizes = self._sizes_now()
        by_shape = defaultdict(list)
        for weight in weights:
            if not nn.parameter.is_lazy(weight):
                by_shape[weight.shape].append(weight)
        samples = {
            shape: torch.stack([sample_of(x, _COPY_SAMPLE).float() for x in alike])
            for shape, alike in by_shape.items()
        }
        # A target network in another group is near its source too, and is no copy.
        taken = {_address(x) for x in (*model.parameters(), *weights)}
        self._places: dict[int, list[Place]] = defaultdict(list)
        for container, key in (place for x in self._optimizers for place in _places_in(x)):
            tensor = container[key]
            if (address := _address(tensor)) is None or address in taken:
                continue
            taken.add(address)
            if (stacked := samples.get(tensor.shape)) is not None and stacked.numel():
                apart = (stacked - sample_of(tensor, _COPY_SAMPLE)).norm(dim=1)
                distance, nearest = (apart / stacked.norm(dim=1)).nan_to_num(torch.inf).min(0)
                if distance < _COPY_DISTANCE:
                    self._places[id(by_shape[tensor.shape][nearest])].append((container, key))

    @property
    def is_stale(self) -> bool:
        """An optimiser adds to its state when a weight gets its first gradient, or later."""
        return self._sizes != self._sizes_now()

    def of(self, weights: list[Tensor]) -> list[Tensor]:
        places = (place for weight in weights for place in self._places.get(id(weight), ()))
        held = (x.get(key) if isinstance(x, dict) else x[key] for x, key in places)
        return [tensor for tensor in held if isinstance(tensor, Tensor)]

    def _sizes_now(self) -> list[int]:
        return [sum(1 for _ in _places_in(optimizer)) for optimizer in self._optimizers]


def _places_in(optimizer: Optimizer) -> Iterator[Place]:
    seen, waiting = {id(optimizer)}, [optimizer]
    while waiting:
        item: Any = waiting.pop()
        container = vars(item) if hasattr(item, "param_groups") else item
        for key in container if isinstance(container, dict) else range(len(container)):
            if id(child := container[key]) not in seen:
                seen.add(id(child))
                yield container, key
                if isinstance(child, dict | list | tuple) or hasattr(child, "param_groups"):
                    waiting.append(child)


def _address(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.is_floating_point() and is_dense(shards.local(value)):
        return shards.local(value).data_ptr()
    return None
