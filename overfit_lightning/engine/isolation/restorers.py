"""For each kind of object, a function that puts it back and tells whether it had changed."""

import operator
import random
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.weights import shards
from overfit_lightning.engine.weights.samples import is_dense, same_values

Restorer = Callable[[], bool]

_MAX_DEVICE_COPY = 2**20


def for_tensor(tensor: Tensor) -> Restorer:
    if not is_dense(tensor := shards.local(tensor)):
        return lambda: False
    home = tensor.device if tensor.numel() <= _MAX_DEVICE_COPY else torch.device("cpu")
    saved = tensor.detach().to(home, copy=True)

    def restore() -> bool:
        if tensor.shape != saved.shape:
            tensor.data = saved.to(tensor.device, copy=True)
        elif same_values(tensor.detach().to(home), saved):
            return False
        else:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(saved)
        return True

    return restore


def for_trainability(weight: Tensor) -> Restorer:
    trains = weight.requires_grad

    def restore() -> bool:
        if weight.requires_grad != trains:
            weight.requires_grad_(trains)
        return False  # its values have not changed

    return restore


def for_uncopied_tensor(tensor: Tensor) -> Restorer:
    """It can only notice a change, and so end the passes."""
    if not is_dense(tensor) or tensor.is_inference():
        return lambda: False
    version = tensor._version

    def restore() -> bool:
        if tensor._version != version:
            raise NotIsolatedError(f"it edits a tensor of shape {tuple(tensor.shape)} in place")
        return False

    return restore


def for_array(array: np.ndarray) -> Restorer:
    saved = array.copy()

    def restore() -> bool:
        if changed := array.tobytes() != saved.tobytes():
            np.copyto(array, saved)
        return changed

    return restore


def is_table(item: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(item, (pandas.DataFrame, pandas.Series))


def for_table(table: Any) -> Restorer:
    saved = table.copy()

    def restore() -> bool:
        if changed := not table.equals(saved):
            table._update_inplace(saved.copy())
        return changed

    return restore


def for_generator(item: Any) -> Restorer | None:
    rewind: Callable[[], Any]
    if isinstance(item, np.random.Generator):
        rewind = partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    elif isinstance(item, torch.Generator | np.random.RandomState):
        source: Any = item
        rewind = partial(source.set_state, source.get_state())
    elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        rewind = partial(item.setstate, item.getstate())
    else:
        return None

    def restore() -> bool:
        rewind()
        return False

    return restore


def for_collection(collection: Any, saved: list[Any]) -> Restorer:
    def restore() -> bool:
        if changed := not _is_same(collection, saved):
            collection.clear()
            (collection.update if isinstance(collection, set) else collection.extend)(saved)
        return changed

    return restore


def for_dict(mapping: dict[Any, Any], saved: dict[Any, Any]) -> Restorer:
    def restore() -> bool:
        if _is_same(mapping, saved) and _is_same(mapping.values(), saved.values()):
            return False
        # Never emptied, since a signal handler or another thread may look at any moment.
        for key in mapping.keys() - saved.keys():
            del mapping[key]
        is_in_order = _is_same(mapping, saved)
        for key, value in saved.items():
            if not is_in_order and key in mapping:
                del mapping[key]
            mapping[key] = value
        return True

    return restore


def for_variables(owner: Any, saved: dict[str, Any]) -> Restorer:
    """For globals or a class's attributes, where Python and the compiler keep things too."""
    now = vars(owner) if isinstance(owner, type) else owner
    assign, delete = (
        (setattr, delattr) if isinstance(owner, type) else (operator.setitem, operator.delitem)
    )

    def restore() -> bool:
        if len(now) == len(saved) and _is_same(now.values(), saved.values()):
            return False
        for name in now.keys() - saved.keys():
            if not (name.startswith("_") or isinstance(now[name], types.ModuleType)):
                delete(owner, name)
        for name, value in saved.items():
            if not name.startswith("__") and now.get(name, saved) is not value:
                assign(owner, name, value)
        return True

    return restore


def for_slot(get: Callable[[], Any], assign: Callable[[Any], None]) -> Restorer:
    saved = get()

    def restore() -> bool:
        changed = get() is not saved
        assign(saved)
        return changed

    return restore


def _is_same(now: Any, saved: Any) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))
