"""Settings and data as JSON, in terms that do not change between runs or releases.

Code is only named. What it does is compared by ``replay``.
"""

import hashlib
import inspect
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningModule
from scipy import sparse
from torch import Tensor, nn

from overfit_lightning.engine.isolation.kinds import is_users
from overfit_lightning.runners.data.conversion import as_array

LIGHTNINGS_OWN = frozenset(vars(LightningModule()))
_DEEPEST = 8


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:24]


def describe(value: Any) -> Any:
    """Objects are their class and its arguments."""
    return _describe(value, _arguments_of, ())


def describe_contents(value: Any) -> Any:
    """For rows and batches, in which objects are all that they hold."""

    def contents(item: Any) -> dict[str, Any]:
        is_image = hasattr(item, "__array_interface__")
        return {"values": np.asarray(item)} if is_image else getattr(item, "__dict__", {})

    return _describe(value, contents, ())


def _describe(
    value: Any, parts_of: Callable[[Any], Mapping[str, Any]], within: tuple[int, ...]
) -> Any:
    inner = partial(_describe, parts_of=parts_of, within=(*within, id(value)))
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        value = value.item() if isinstance(value, np.generic) else value
        return value if not isinstance(value, float) or np.isfinite(value) else str(value)
    if isinstance(value, Enum | PurePath | torch.dtype | range | bytes):
        return str(value)
    if isinstance(value, Tensor | np.ndarray | pd.DataFrame | pd.Series) or sparse.issparse(value):
        return _values(value)
    if id(value) in within or len(within) > _DEEPEST:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, partial):
        return list(map(inner, (value.func, value.args, value.keywords)))
    if inspect.isroutine(value) or isinstance(value, type):
        return [getattr(value, "__name__", "")]
    layers = [inner(x) for x in value.children()] if isinstance(value, nn.Module) else []
    return [inner(type(value)), {k: inner(x) for k, x in parts_of(value).items()}, *layers]


def _arguments_of(value: Any) -> dict[str, Any]:
    """A user's object's attributes, or the arguments of a library's that are not the defaults."""
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # a SciPy distribution
        return {"name": value.dist.name, "args": value.args, **value.kwds}
    attributes = getattr(value, "__dict__", {})
    module = sys.modules.get(type(value).__module__)
    if (module and is_users(vars(module))) or isinstance(value, Namespace | SimpleNamespace):
        inherited = LIGHTNINGS_OWN if isinstance(value, nn.Module) else ()
        own = {k: x for k, x in attributes.items() if not k.startswith("_") and k not in inherited}
        return own | dict(attributes.get("_hparams", {}))
    try:
        parameters = inspect.signature(type(value)).parameters.values()
    except ValueError:
        return {}
    # Where an argument is not kept under its name, this package's classes note it.
    known = {**attributes.get("_hparams", {}), **attributes.get("_arguments", {}), **attributes}
    found = ((x, known.get(x.name, known.get(f"_{x.name}", x.default))) for x in parameters)
    return {x.name: own for x, own in found if _differs(own, x.default)}


def _differs(value: Any, default: Any) -> bool:
    is_plain = isinstance(value, int | float | str | tuple) and not isinstance(default, Tensor)
    return value is not default and not (is_plain and value == default)


def _values(values: Any) -> Any:
    if isinstance(values, pd.DataFrame):
        return [[str(name), _values(as_array(column))] for name, column in values.items()]
    if sparse.issparse(values):
        rows = values.tocsr()
        return [_values(part) for part in (rows.data, rows.indices, rows.indptr)]
    array = as_array(values.to_dense() if isinstance(values, Tensor) else values)
    array = np.ascontiguousarray(array.astype(str) if array.dtype.hasobject else array)
    checksum = hashlib.sha256(array.view(np.uint8).data).hexdigest()[:24]
    return f"{array.dtype}{list(array.shape)} {checksum}"
