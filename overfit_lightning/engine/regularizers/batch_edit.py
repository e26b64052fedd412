"""The base of regularisers that change training batches on their way to the step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from copy import copy
from typing import Any

import torch
from torch import Tensor

from overfit_lightning.curves.names import LABEL_KEYS
from overfit_lightning.engine.regularizers.regularizer import Regularizer

Key = int | str

_INPUT_KEYS = (
    *("x", "image", "images", "img", "pixel_values", "input", "inputs", "input_values"),
    *("features", "data"),
)


class BatchEdit(Regularizer, ABC):
    """Its strength is the probability that a row is edited. ``key`` is where the inputs are."""

    name, highest = "p", 1.0

    def __init__(self, label: str, key: Key | None) -> None:
        super().__init__()
        self._label, self._key = label, key

    @abstractmethod
    def edited(self, batch: Any, p: float) -> Any:
        """A new batch, since a dataset may serve views of its own tensors."""

    def _inputs(self, batch: Any) -> tuple[Key | None, Tensor]:
        """Where the inputs are in the batch, and the inputs."""
        if isinstance(batch, Tensor) and self._key is None:
            return None, batch
        items = items_of(batch)
        key = self._key if self._key is not None else guess_key(items)
        if key is None or not isinstance(items.get(key), Tensor):
            tensors = [key for key, item in items.items() if isinstance(item, Tensor)]
            problem = "which are the inputs" if self._key is None else f"a tensor at {self._key!r}"
            raise ValueError(
                f"{self._label} cannot find {problem} in a {type(batch).__name__} batch "
                f"with tensors at {tensors}. Name one with key=."
            )
        return key, items[key]


def items_of(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    return dict(enumerate(batch)) if isinstance(batch, list | tuple) else {}


def with_items(batch: Any, changes: dict[Any, Any]) -> Any:
    """A batch of the same type with some items replaced. The key ``None`` is the whole batch."""
    if None in changes:
        return changes[None]
    if isinstance(batch, MutableMapping | list):
        edited = copy(batch)
        for key, item in changes.items():
            edited[key] = item
        return edited
    items = items_of(batch) | changes
    if isinstance(batch, Mapping):
        return items
    return getattr(batch, "_make", type(batch))(items.values())


def rows_chosen(like: Tensor, p: float) -> Tensor:
    """A mask that picks each row with probability ``p``, shaped to broadcast against them."""
    return torch.rand(len(like), *[1] * (like.ndim - 1), device=like.device) < p


def guess_key(items: dict[Any, Any]) -> Key | None:
    if 0 in items:
        return 0
    named = [key for key in items if str(key).lower() in _INPUT_KEYS]
    floating = [key for key, x in items.items() if isinstance(x, Tensor) and x.is_floating_point()]
    targets = (*LABEL_KEYS, "attention_mask", "mask", "weight")
    candidates = named or [key for key in floating if str(key).lower() not in targets]
    return candidates[0] if len(candidates) == 1 else None
