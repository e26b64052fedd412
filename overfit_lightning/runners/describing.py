"""Values and users' code as JSON, in terms that do not change between runs or releases."""

import ast
import hashlib
import inspect
import json
import sys
import sysconfig
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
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

from overfit_lightning.runners.conversion import as_array

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SETTINGS = (int, float, str, tuple, dict, Namespace, SimpleNamespace, Tensor, np.ndarray, partial)
_LIGHTNINGS_OWN = {*vars(LightningModule())}
_DEEPEST = 8


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:24]


def describe(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Objects are their class and its arguments. ``within`` has the ids of those that hold it."""
    inner = partial(describe, within=(*within, id(value)))
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        value = value.item() if isinstance(value, np.generic) else value
        return value if not isinstance(value, float) or np.isfinite(value) else str(value)
    if isinstance(value, Enum | PurePath | torch.dtype | range | bytes):
        return str(value)
    if isinstance(value, Tensor | np.ndarray | pd.DataFrame) or sparse.issparse(value):
        return _contents(value)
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
        code = [] if _is_library(value) else [digest(list(map(inner, _code_of(value))))]
        return [getattr(value, "__name__", ""), *code]
    layers = [inner(x) for x in value.children()] if isinstance(value, nn.Module) else []
    return [inner(type(value)), {k: inner(x) for k, x in arguments_of(value).items()}, *layers]


def arguments_of(value: Any) -> dict[str, Any]:
    """A user's object's attributes, or the arguments of a library's that are not the defaults."""
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # a SciPy distribution
        return {"name": value.dist.name, "args": value.args, **value.kwds}
    attributes = getattr(value, "__dict__", {})
    if not _is_library(type(value)) or isinstance(value, Namespace | SimpleNamespace):
        inherited = _LIGHTNINGS_OWN if isinstance(value, nn.Module) else ()
        own = {k: x for k, x in attributes.items() if not k.startswith("_") and k not in inherited}
        return own | dict(attributes.get("_hparams", {}))
    try:
        parameters = inspect.signature(type(value)).parameters.values()
    except ValueError:
        return {}
    # Where an argument is not kept under its name, this package's classes note it.
    known = {**attributes.get("_hparams", {}), **attributes.get("_arguments", {}), **attributes}
    found = ((x, known.get(x.name, known.get(f"_{x.name}", x.default))) for x in parameters)
    return {x.name: own for x, own in found if differs(own, x.default)}


def differs(value: Any, default: Any) -> bool:
    is_plain = isinstance(value, int | float | str | tuple) and not isinstance(default, Tensor)
    return value is not default and not (is_plain and value == default)


def _code_of(code: Any) -> Iterator[Any]:
    """The source of a function or class without its comments, and the settings that it names."""
    if not isinstance(code, type):
        function = inspect.unwrap(getattr(code, "__func__", code))
        if inspect.isfunction(function) and (tree := _syntax_of(function)):
            yield ast.unparse(tree)
            yield from _settings_named(function, tree)
        return
    # By its methods, since a notebook keeps no source for a class.
    for cls in (cls for cls in code.__mro__ if not _is_library(cls)):
        members = {k: getattr(x, "fget", getattr(x, "__func__", x)) for k, x in vars(cls).items()}
        methods = [x for x in members.values() if inspect.isfunction(x) and not _is_library(x)]
        state = {name for method in methods for name in _assigned_in(_syntax_of(method))}
        yield methods
        yield {
            k: x for k, x in members.items() if k[0] != "_" and k not in state and _is_setting(x)
        }


def _settings_named(function: Any, tree: ast.AST) -> Iterator[Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _assigned_in(tree)
    for name in sorted(read & scope.keys()):
        is_code = inspect.isfunction(scope[name]) or isinstance(scope[name], type)
        if _is_setting(scope[name]) or (is_code and not _is_library(scope[name])):
            yield scope[name]


def _assigned_in(tree: ast.AST | None) -> set[str]:
    """What code writes to is its state, such as a count of calls, and no setting."""
    nodes = ast.walk(tree) if tree else ()
    targets = [x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
    parts = (part for target in targets for part in ast.walk(target))
    return {getattr(part, "id", getattr(part, "attr", "")) for part in parts}


def _is_setting(value: Any) -> bool:
    return isinstance(value, _SETTINGS) or (is_dataclass(value) and not isinstance(value, type))


def _syntax_of(function: Any) -> ast.AST | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None
    if function.__name__ != "<lambda>":
        return tree
    # Its line holds more than the lambda.
    return ast.Tuple([node for node in ast.walk(tree) if isinstance(node, ast.Lambda)], ast.Load())


def _is_library(code: Any) -> bool:
    """An upgrade changes such code, and must not lock users out of their studies."""
    module = sys.modules.get(name := str(getattr(code, "__module__", "builtins")))
    if name == "__main__" or module is None:
        return name != "__main__" and not (inspect.isfunction(code) or isinstance(code, type))
    path = getattr(module, "__file__", None)
    return path is None or path.startswith(_INSTALLED) or name.startswith("overfit_lightning.")


def _contents(values: Any) -> Any:
    if isinstance(values, pd.DataFrame):
        return [[str(name), _contents(as_array(column))] for name, column in values.items()]
    if sparse.issparse(values):
        rows = values.tocsr()
        return [_contents(part) for part in (rows.data, rows.indices, rows.indptr)]
    array = as_array(values.to_dense() if isinstance(values, Tensor) else values)
    array = np.ascontiguousarray(array.astype(str) if array.dtype.hasobject else array)
    checksum = hashlib.sha256(array.view(np.uint8).data).hexdigest()[:24]
    return f"{array.dtype}{list(array.shape)} {checksum}"
