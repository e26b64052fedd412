"""Describes a study's data and settings in terms that do not change between runs or releases."""

import ast
import hashlib
import inspect
import json
import textwrap
from collections.abc import Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningModule
from scipy import sparse
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.callbacks.isolation import private_randomness
from overfit_lightning.runners.data import Data, as_array, is_tensors

_LIBRARIES = {"overfit_lightning", "torch", "lightning", "pytorch_lightning", "torchmetrics"}
_LIBRARIES |= {"sklearn", "scipy", "optuna", "transformers", "timm", "builtins"}
_LIGHTNINGS_OWN = {*vars(LightningModule())}
_DEEPEST = 8


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:24]


def describe(value: Any, depth: int = 0) -> Any:
    """A value as JSON. Objects are their class and the arguments that differ from the defaults."""
    inner = partial(describe, depth=depth + 1)
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        value = value.item() if isinstance(value, np.generic) else value
        return value if not isinstance(value, float) or np.isfinite(value) else str(value)
    if isinstance(value, Enum | PurePath | torch.dtype | torch.device | range | bytes):
        return str(value)
    if isinstance(value, Tensor | np.ndarray | pd.DataFrame) or sparse.issparse(value):
        return _contents(value)
    if depth > _DEEPEST:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.isroutine(value) or isinstance(value, type):
        cells = getattr(value, "__closure__", None) or ()
        plain = [x.cell_contents for x in cells if isinstance(x.cell_contents, int | float | str)]
        return [getattr(value, "__name__", ""), _source(value), *inner(plain)]
    if isinstance(value, nn.Module):
        return describe_model(value)
    return [type(value).__name__, _source(type(value)), inner(_arguments(value))]


def describe_model(model: Any) -> Any:
    """The code and numbers of a fresh model, so that an edit to either shows."""
    if not isinstance(model, nn.Module):
        return describe(model)
    layers = []
    for path, layer in model.named_modules():
        if isinstance(layer, Metric):
            continue
        settings = _arguments(layer) | dict(getattr(layer, "hparams", {}))
        numbers = {
            name: describe(value)
            for name, value in settings.items()
            if isinstance(value, int | float | str) and name not in _LIGHTNINGS_OWN
        }
        own = layer.parameters(recurse=False)
        shapes = [list(x.shape) for x in own if not nn.parameter.is_lazy(x)]
        code = [source for cls in type(layer).__mro__ if (source := _source(cls))]
        layers.append([path, type(layer).__name__, numbers, shapes, code])
    return digest(layers)


def describe_data(data: Data | None) -> Any:
    if data is None:
        return None
    source = data.source
    if data.factory is not None:
        rows = describe(data.factory)
    elif isinstance(source, tuple):
        rows = describe(source[0])
    elif is_tensors(source):
        rows = describe(source.tensors)
    else:
        rows = _rows_of(source)
    return digest([data.count, rows, describe(data.targets), describe_data(data.view)])


def _rows_of(dataset: Any) -> str | None:
    """``None`` where augmentation follows no seed, so that only the labels can be compared."""

    def read(count: int) -> str:
        total = hashlib.sha256()
        with private_randomness(torch.device("cpu")):
            for row in range(count):
                total.update(digest(describe(dataset[row])).encode())
        return total.hexdigest()

    trial = min(len(dataset), 64)
    return read(len(dataset)) if read(trial) == read(trial) else None


def _contents(values: Any) -> Any:
    if isinstance(values, pd.DataFrame):
        return [[str(name), _contents(as_array(column))] for name, column in values.items()]
    if sparse.issparse(values):
        rows = values.tocsr()
        return [_contents(part) for part in (rows.data, rows.indices, rows.indptr)]
    array = as_array(values)
    array = np.ascontiguousarray(array.astype(str) if array.dtype.hasobject else array)
    checksum = hashlib.sha256(array.view(np.uint8).data).hexdigest()[:24]
    return f"{array.dtype}{list(array.shape)} {checksum}"


def _arguments(value: Any) -> dict[str, Any]:
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # a SciPy distribution
        return {"name": value.dist.name, "args": value.args, **value.kwds}
    try:
        parameters = inspect.signature(type(value)).parameters.values()
    except ValueError:
        return {}
    attributes = getattr(value, "__dict__", {})
    if not _is_library(type(value)):
        return {name: x for name, x in attributes.items() if not name.startswith("_")}
    defaults = {x.name: x.default for x in parameters}
    found = {x: attributes.get(x, attributes.get(f"_{x}", defaults[x])) for x in defaults}
    return {name: own for name, own in found.items() if _differs(own, defaults[name])}


def _differs(value: Any, default: Any) -> bool:
    return value is not default and not (isinstance(value, int | float | str) and value == default)


def _is_library(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _LIBRARIES | {"abc", "typing"}


def _source(code: Any) -> str:
    """A digest of the user's own code, without its comments and layout."""
    if _is_library(code) or str(getattr(code, "__module__", "")).startswith("lightning_"):
        return ""
    if isinstance(code, type):
        # By its methods, since a notebook keeps no source for a class.
        return digest([_source(x) for x in vars(code).values() if inspect.isfunction(x)])
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):
        return ""
    if getattr(code, "__name__", "") == "<lambda>":
        # Its line holds more than the lambda.
        return digest([ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Lambda)])
    return digest(ast.unparse(tree))
