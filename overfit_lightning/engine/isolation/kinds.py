"""Sorts objects by what a snapshot has to do about them."""

import logging
import sys
import sysconfig
import threading
import types
import weakref
from collections import deque
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, np.generic, Enum, PurePath, range),
    *(logging.Logger, type(threading.Lock()), type(threading.RLock()), threading.Condition),
    *(property, torch.device, torch.dtype, weakref.ref, *weakref.ProxyTypes),
)
_CODE = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinMethodType),
    *(staticmethod, classmethod),
)
# Their objects run the fit or the session, and hold nothing of the user's.
_MACHINERY = (
    *("overfit_lightning", "lightning", "pytorch_lightning", "lightning_fabric"),
    *("IPython", "ipykernel", "_pytest", "typing"),
)
_TRACKERS = {"wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim"}
_OUTSIDE = {"queue", "_queue", "threading", "multiprocessing", "concurrent", "socket"}
_STORES = {"h5py", "lmdb", "sqlite3", "zarr"}
_MUTATORS = ("__next__", "write", "writerow", "put", "append", "update", "add", "execute")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Kind(Enum):
    INERT = "has nothing to restore"
    CODE = "may lead to variables"
    LOGGER = "is muted"
    IRREVERSIBLE = "may not be used"
    BULK = "is restored, and is probably large and left alone"
    STATE = "is restored"


@lru_cache(maxsize=4096)
def kind_of(cls: type) -> Kind:
    module = str(cls.__module__)
    package = module.partition(".")[0]
    if issubclass(cls, _VALUES):
        return Kind.INERT
    if issubclass(cls, _CODE):
        return Kind.CODE
    if issubclass(cls, (Tensor, np.ndarray, nn.Module, list, dict, set, deque)):
        return Kind.STATE
    if package in _TRACKERS or _is_logger(cls):
        return Kind.LOGGER
    # FSDP2's bookkeeping follows the weights, and holds tensors whose memory has been freed.
    if package in _MACHINERY or module.startswith("torch.distributed."):
        return Kind.INERT
    if issubclass(cls, (Dataset, DataLoader, Optimizer)):
        return Kind.BULK
    is_opaque = not cls.__dictoffset__ and not hasattr(cls, "__slots__")
    is_opaque |= any(base.__name__ == "_IOBase" for base in cls.__mro__)
    if package in _OUTSIDE | _STORES or (is_opaque and any(hasattr(cls, x) for x in _MUTATORS)):
        return Kind.IRREVERSIBLE
    return Kind.STATE


def _is_logger(cls: type) -> bool:
    is_named_so = any(base.__name__ in ("Logger", "SummaryWriter") for base in cls.__mro__)
    return is_named_so and (hasattr(cls, "log_metrics") or hasattr(cls, "add_scalar"))


def kind_of_code(code: Any) -> Kind:
    """A method is of its object's kind, and a tracker's functions are muted like its objects."""
    if isinstance(code, types.ModuleType | types.FunctionType):
        name = code.__module__ if callable(code) else vars(code).get("__name__")
        return Kind.LOGGER if str(name).partition(".")[0] in _TRACKERS else Kind.CODE
    if isinstance(code, types.MethodType | types.BuiltinMethodType):
        kind = kind_of(type(code.__self__))  # type: ignore[arg-type]
        return kind if kind in (Kind.LOGGER, Kind.IRREVERSIBLE) else Kind.CODE
    return Kind.CODE


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook or a module that is not installed."""
    name, path = namespace.get("__name__"), namespace.get("__file__")
    return _is_users(name, path) if isinstance(name, str) else True


@lru_cache(maxsize=2**15)
def _is_users(name: str, path: str | None) -> bool:
    if name == "__main__" or name not in sys.modules:
        return True
    if path is None or name.partition(".")[0] in ("overfit_lightning", "torch"):
        return False
    return not (path.startswith(_STANDARD_LIBRARY) or "-packages" in path)


def globals_of(cls: type) -> dict[str, Any] | None:
    """Those of the module that defines a class, unless that is part of the machinery."""
    name = str(cls.__module__)
    if name.partition(".")[0] in (*_MACHINERY, "torch", "builtins", "abc"):
        return None
    return getattr(sys.modules.get(name), "__dict__", {})


def users_modules() -> list[str]:
    return _users_modules(len(sys.modules))


@lru_cache(maxsize=1)
def _users_modules(count: int) -> list[str]:
    modules = list(sys.modules.items())
    return [name for name, x in modules if type(x) is types.ModuleType and is_users(vars(x))]
