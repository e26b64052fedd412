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

    Args:
        keys: Those under which a weight's own state holds a copy. It adds the ones that it finds.
            Such a copy may drift far from its weight, so they are kept for the whole run.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Iterable[Optimizer],
        weights: list[Tensor],
        keys: set[str],
    ) -> None:
        self._optimizers = list(optimizers)
        self._sizes = self._sizes_now()
        self._places: dict[int, list[Place]] = defaultdict(list)
        self._samples = {
            id(x): sample_of(x, _COPY_SAMPLE).float() for x in weights if _address(x) is not None
        }
        held = (x for optimizer in self._optimizers for x in held_by(optimizer))
        states = (x.state for x in held if isinstance(x, Optimizer) and hasattr(x, "state"))
        owners = {
            id(own): x for state in states for x, own in state.items() if isinstance(x, Tensor)
        }
        # A target network in another group is near its source too, and is no copy.
        taken = {_address(x) for x in (*model.parameters(), *weights)}
        by_key: dict[str, list[tuple[Tensor, Any]]] = defaultdict(list)
        for container, key in (place for x in self._optimizers for place in _places_in(x)):
            tensor, owner = container[key], owners.get(id(container))
            if (address := _address(tensor)) is None or address in taken:
                continue
            taken.add(address)
            if owner is not None and id(owner) in self._samples and owner.shape == tensor.shape:
                by_key[str(key)].append((owner, (container, key)))
            elif alike := [
                x for x in weights if id(x) in self._samples and x.shape == tensor.shape
            ]:
                sample = sample_of(tensor, _COPY_SAMPLE)
                distances = [_distance([sample], [self._samples[id(x)]]) for x in alike]
                if min(distances) < _COPY_DISTANCE:
                    self._places[id(alike[distances.index(min(distances))])].append(
                        (container, key)
                    )
        for name, found in by_key.items():
            samples = [sample_of(container[key], _COPY_SAMPLE) for _, (container, key) in found]
            if _distance(samples, [self._samples[id(x)] for x, _ in found]) < _COPY_DISTANCE:
                keys.add(name)
            for owner, place in found if name in keys else ():
                self._places[id(owner)].append(place)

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


def _distance(samples: list[Tensor], weights: list[Tensor]) -> float:
    one, other = torch.cat(samples), torch.cat(weights)
    return float(((one - other).norm() / other.norm()).nan_to_num(torch.inf))


def _address(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.is_floating_point() and is_dense(shards.local(value)):
        return shards.local(value).data_ptr()
    return None
