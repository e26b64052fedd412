"""Keeps what ``make_model`` hands to every job from carrying one job's work into another."""

import copy
from collections.abc import Container, Hashable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map

from overfit_lightning.engine.isolation.kinds import Kind, kind_of
from overfit_lightning.engine.isolation.snapshot import Snapshot
from overfit_lightning.engine.layers import tensors_of
from overfit_lightning.engine.weights.samples import is_dense
from overfit_lightning.hosts.namespaces import overrides
from overfit_lightning.runners.trial import FAILURES, attempt, undone, without_a_trainer

_TORCHS_OWN = frozenset(vars(nn.Module()))
_LARGEST_SETTING, _DEEPEST = 1000, 2


def shared_paths(one: nn.Module, other: nn.Module) -> set[str]:
    """Where two builds hold the same layer or tensor, or values in the same memory."""
    if one is other:
        raise ValueError(
            "`make_model` returns the same module every time, so one fold would learn from "
            "another's rows. Build it inside the function."
        )
    theirs = {mark for _, table, name in _parts(other, ()) for mark in _marks(table[name])}
    return {path for path, table, name in _parts(one, ()) if theirs & _marks(table[name])}


def unshare(module: nn.Module, paths: Container[str]) -> None:
    """Give the module its own copy of each. Those that were tied to each other stay so."""
    copies: dict[int, Any] = {}
    for path, table, name in list(_parts(module, paths)):
        if path in paths:
            table[name] = tree_map(lambda x: _own(x, copies), table[name])


def require_nothing_shared_later(one: Any, other: Any) -> None:
    """What ``setup`` attaches cannot be copied for it, since it runs again before each score."""
    hooks = [hook for hook in ("setup", "configure_model") if overrides(one, hook)]
    if not hooks:
        return
    learning = []
    with suppress(*FAILURES), undone(one, other):
        for model in (one, other):
            with without_a_trainer(model):
                attempt(model.setup, "fit")
                attempt(model.configure_model)
        theirs = {mark for x in tensors_of(other).values() for mark in _marks(x)}
        changing = [(name, x) for name, x in one.named_parameters() if x.requires_grad]
        norms = ((k, x) for k, x in one.named_modules() if isinstance(x, _BatchNorm) and x.training)
        changing += [(name, norm.running_mean) for name, norm in norms]
        learning = [name for name, x in changing if theirs & _marks(x)]
    if learning:
        raise ValueError(
            f"The module's {' or '.join(hooks)} gives every job the same {learning[0]}, so one "
            "fold would learn from another's rows. Attach it in __init__, where it is copied."
        )


def _own(value: Any, copies: dict[int, Any], depth: int = _DEEPEST) -> Any:
    if id(value) in copies or not _marks(value, depth):
        return copies.get(id(value), value)
    if isinstance(value, nn.Parameter) and is_dense(value):
        # Through a plain tensor, since only a copy of that keeps views on one storage.
        plain = copy.deepcopy(value.detach(), copies)
        copy.deepcopy(value, copies).data = plain
    if isinstance(value, Tensor | np.ndarray | nn.Module):
        return copy.deepcopy(value, copies)
    holder = copies[id(value)] = copy.copy(value)
    vars(holder).update(tree_map(lambda x: _own(x, copies, depth - 1), vars(value)))
    return holder


def _marks(value: Any, depth: int = _DEEPEST) -> set[Hashable]:
    """Of the layers and memory in it, or in the objects that hold them, but for datasets."""
    marks: set[Hashable] = set()
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor) and is_dense(leaf) and leaf.numel():
            marks.add(leaf.untyped_storage().data_ptr())
        elif isinstance(leaf, np.ndarray) and leaf.size:
            marks.add(leaf.ctypes.data)
        elif isinstance(leaf, nn.Module | Tensor):
            marks.add(("object", id(leaf)))
        elif depth and kind_of(type(leaf)) is Kind.STATE:  # type: ignore[arg-type]
            marks |= _marks(getattr(leaf, "__dict__", ()), depth - 1)
    return marks


def _parts(
    module: nn.Module, whole: Container[str], prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each part's path, and where it is held. It does not look inside those in ``whole``."""
    tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers, module._modules
    for table in (*tables, vars(module)):
        for name, part in table.items():
            if part is not None and name not in _TORCHS_OWN:
                yield prefix + name, table, name
                if table is module._modules and prefix + name not in whole:
                    yield from _parts(part, whole, f"{prefix}{name}.")


class SharedConfig:
    """Notices that ``make_model`` writes its settings where other jobs' steps can read them."""

    def __init__(self, make_model: Any) -> None:
        self._snapshot = Snapshot([make_model], is_shallow=True)
        self._first: dict[Any, Any] | None = None
        # Places such as a count of the builds, which differ even between two of one setting.
        self._records: set[Any] = set()

    def read(self) -> dict[Any, Any]:
        return {place: _summary(value) for place, value in self._snapshot.changes().items()}

    def differs_from_first(self, one: dict[Any, Any], other: dict[Any, Any]) -> bool:
        """Whether a setting leaves other values than the first did, as read after two builds."""
        self._records |= _differing(one, other)
        if self._first is None:
            self._first = one
        return bool(_differing(one, self._first) - self._records)


def _differing(one: dict[Any, Any], other: dict[Any, Any]) -> set[Any]:
    return {place for place in one.keys() | other.keys() if one.get(place) != other.get(place)}


def _summary(value: Any, depth: int = 2) -> Any:
    if isinstance(value, bool | int | float | str | None | type | torch.dtype):
        return repr(value)
    if isinstance(value, Tensor | np.ndarray):
        return repr(value.reshape(-1)[:_LARGEST_SETTING].tolist())
    held = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    held = list(held.values() if isinstance(held, dict) else held)[:_LARGEST_SETTING]
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name, [_summary(x, depth - 1) for x in held if depth]
