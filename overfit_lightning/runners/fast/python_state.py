"""Tells which modules can share one copy of their Python code in a stack.

Under ``vmap`` every member gets the attributes of one module. So members must agree in all but
numbers, and a number that differs is replaced by a trap, which springs if a step reads it.
"""

import math
import types
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.hosts.stand_in import NotServed, StandIn
from overfit_lightning.scoring.arrays import as_array

_MOST_PARTS = 100_000
_LARGEST_COMPARED = 20_000
_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, np.generic, Enum, PurePath, range, type),
    *(torch.dtype, torch.device, types.ModuleType, types.BuiltinFunctionType, types.CodeType),
)


class NotStackable(NotServed):
    """The members must run one by one."""


class ReadsSetting(NotStackable):
    """A step read the number at ``position``, in which the members differ."""

    def __init__(self, name: str, position: int) -> None:
        super().__init__(f"the steps read {name}, which differs")
        self.position = position


class Machinery:
    """Ours, though a module points to it, and so no part of that module's state."""


class Trap(Machinery):
    """Raises the error that it was given at any use."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def _spring(self, *_: Any, **__: Any) -> Any:
        raise self._error

    def __getattr__(self, name: str) -> Any:
        raise self._error

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, Trap))._spring()


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Trap, f"__{_name}__", Trap._spring)
    setattr(Trap, f"__r{_name}__", Trap._spring)
for _name in ("bool", "float", "int", "index", "neg", "abs", "round", "format", "hash", "getitem"):
    setattr(Trap, f"__{_name}__", Trap._spring)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "str"):
    setattr(Trap, f"__{_name}__", Trap._spring)


@dataclass
class PythonState:
    """A module's Python state.

    Attributes:
        shape: Everything but its weights and ``numbers``. Equal shapes can be stacked.
        numbers: The numbers in its attributes and dictionaries.
        places: The dictionary and the key of each.
    """

    shape: list[Any] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    places: list[tuple[dict[Any, Any], Any]] = field(default_factory=list, compare=False)


def python_state_of(module: nn.Module) -> PythonState:
    state = PythonState()
    stacked = set(map(id, (*module.parameters(), *module.buffers())))
    # The objects are kept, so that no id is used twice.
    seen: dict[int, tuple[int, Any]] = {}
    todo: list[Any] = [module]
    while todo:
        item = todo.pop()
        if isinstance(item, _VALUES):
            state.shape.append((type(item), item))
        elif id(item) in seen:
            state.shape.append(seen[id(item)][0])
        else:
            seen[id(item)] = len(seen), item
            state.shape.append(type(item))
            if id(item) in stacked:
                state.shape.append((item.shape, item.dtype, item.requires_grad))
            else:
                todo += _parts_of(item, state)
        if len(state.shape) + len(todo) > _MOST_PARTS:
            raise NotStackable("the module holds too many Python objects to compare")
    return state


def _parts_of(item: Any, state: PythonState) -> list[Any]:
    # Each member's own metrics are used, and the clock is shared.
    if isinstance(item, Metric | StandIn | Machinery):
        return []
    if isinstance(item, Tensor | np.ndarray):
        return _contents(item)
    if isinstance(item, dict):
        parts = []
        for key, value in item.items():
            if type(value) in (int, float) or isinstance(value, np.number):
                state.shape.append(key)
                state.numbers.append(value)
                state.places.append((item, key))
            elif not isinstance(value, dict) or value:
                parts += [key, value]
        return parts
    if isinstance(item, list | tuple | set | frozenset):
        return [len(item), *item]
    if isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return [item.__code__, item.__defaults__, item.__kwdefaults__, *cells]
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    has_slots = any(vars(cls).get("__slots__") for cls in type(item).__mro__)
    if isinstance(getattr(item, "__dict__", None), dict) and not has_slots:
        return [vars(item)]
    return [id(item)]


def _contents(values: Tensor | np.ndarray) -> list[Any]:
    # Of a large one only a part, and the steps' checks stand for the rest.
    shape, stride = tuple(values.shape), math.prod(values.shape) // _LARGEST_COMPARED + 1
    part = values.reshape(-1)[::stride]
    array = as_array(part)
    return [shape, str(values.dtype), array.tobytes(), getattr(values, "requires_grad", False)]
