"""Runs code against live objects and then puts them back as they were.

Copying the module would double its memory and fail on locks, hooks and compiled code. So
everything reachable from it is noted in place instead, and only what changed is restored.
"""

import logging
import operator
import random
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from lightning.fabric.loggers.logger import _DummyExperiment
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.callbacks import shards

MAX_OBJECTS = 1_000_000
# In data, anything longer than this is taken to be the samples, which reading leaves alone.
_MAX_DATA_ITEMS = 1000
_MAX_DEVICE_COPY = 2**20

_INERT = (
    *(type(None), bool, int, float, complex, str, bytes, np.generic, Enum, PurePath, range, type),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType),
    *(logging.Logger, type(threading.Lock()), type(threading.RLock()), threading.Condition),
)
_FRAMEWORK_CLASSES = {"Trainer", "Callback", "Optimizer", "LRScheduler", "ProcessGroup"}
_DATA_CLASSES = {"Dataset", "DataLoader", "LightningDataModule"}
_LOGGER_CLASSES = {"Logger", "SummaryWriter"}
_LOGGER_PACKAGES = {"wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim"}
_CONCURRENT_PACKAGES = {"queue", "_queue", "threading", "multiprocessing", "concurrent", "socket"}
_MUTATORS = ("__next__", "write", "writerow", "put", "append", "update", "add", "execute")
_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hook" in name)
# A loader's worker pool runs on its own threads.
_LOADER_INTERNALS = frozenset({"_iterator"})


class NotIsolatedError(Exception):
    """The code needs something whose changes could not be undone."""


class _Kind(Enum):
    INERT, LOGGER, IRREVERSIBLE, DATA, STATE = range(5)


@lru_cache(maxsize=4096)
def _kind(cls: type) -> _Kind:
    ancestors = {ancestor.__name__ for ancestor in cls.__mro__}
    package = str(cls.__module__).partition(".")[0]
    if issubclass(cls, _INERT) or ancestors & _FRAMEWORK_CLASSES:
        return _Kind.INERT
    # FSDP2's bookkeeping follows the weights, and holds tensors whose memory has been freed.
    if str(cls.__module__).startswith("torch.distributed.") and not ancestors & {
        "Module",
        "Tensor",
    }:
        return _Kind.INERT
    if package in _LOGGER_PACKAGES or (ancestors & _LOGGER_CLASSES and _is_logger(cls)):
        return _Kind.LOGGER
    if ancestors & _DATA_CLASSES:
        return _Kind.DATA
    if issubclass(cls, (Tensor, np.ndarray, list, dict, set, deque)):
        return _Kind.STATE
    is_opaque = not cls.__dictoffset__ and not hasattr(cls, "__slots__")
    is_opaque |= "_IOBase" in ancestors
    if package in _CONCURRENT_PACKAGES or (is_opaque and any(hasattr(cls, m) for m in _MUTATORS)):
        return _Kind.IRREVERSIBLE
    return _Kind.STATE


def _is_logger(cls: type) -> bool:
    return hasattr(cls, "log_metrics") or hasattr(cls, "add_scalar")


class _Tripwire:
    """Stands in for a file, queue or iterator, and refuses to be used."""

    def __init__(self, original: object) -> None:
        self._kind = type(original).__name__

    def _refuse(self, *_: Any) -> Any:
        raise NotIsolatedError(f"it uses a {self._kind} object, whose state cannot be put back")

    __getattr__ = __next__ = __iter__ = __getitem__ = __setitem__ = __enter__ = __exit__ = _refuse


class Snapshot:
    """The state reachable from some objects, and the means to restore it in place.

    Args:
        roots: Where to start.
        data: The roots are datasets or loaders, so skip the samples and leave handles usable.
            Otherwise loggers are muted, and what cannot be undone is fenced off.
    """

    def __init__(self, roots: Iterable[Any], *, data: bool = False) -> None:
        self.metrics: list[Metric] = []
        self._data = data
        self._undo: list[Callable[[], Any]] = []
        self._stand_ins: list[tuple[Any, Any, Any]] = []
        self._todo = list(roots)
        seen: dict[int, Any] = {}
        while self._todo:
            item = self._todo.pop()
            if id(item) not in seen:
                seen[id(item)] = item
                self._note(item)
                if len(seen) > MAX_OBJECTS:
                    raise NotIsolatedError(f"it holds more than {MAX_OBJECTS:,} objects")

    def __enter__(self) -> "Snapshot":
        for holder, key, stand_in in self._stand_ins:
            holder[key] = stand_in
        return self

    def __exit__(self, *_: object) -> None:
        for undo in self._undo:
            undo()

    def _note(self, item: Any) -> None:
        if isinstance(item, Tensor):
            if not isinstance(item, nn.Parameter) and not self._is_samples(item.numel()):
                self._undo.append(tensor_restorer(item))
        elif isinstance(item, np.ndarray):
            if item.flags.writeable and not self._is_samples(item.size):
                self._undo.append(partial(np.copyto, item, item.copy()))
        elif restorer := _generator_restorer(item):
            self._undo.append(restorer)
        else:
            self._note_contents(item)
            self._note_attributes(item)

    def _note_contents(self, item: Any) -> None:
        if isinstance(item, dict):
            self._note_dict(item, skip=frozenset())
        elif isinstance(item, list | deque | set):
            self._undo.append(partial(_refill, item, list(item)))
            # A module's own record of its losses may be long, and holds only numbers.
            if any(_kind(cls) is not _Kind.INERT for cls in set(map(type, item))):
                self._follow(None if isinstance(item, set) else item, enumerate(item), len(item))
        elif isinstance(item, tuple):
            self._follow(None, enumerate(item), len(item))

    def _note_attributes(self, item: Any) -> None:
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            is_module = isinstance(item, nn.Module)
            self._note_dict(attributes, skip=_HOOK_TABLES if is_module else _LOADER_INTERNALS)
        if isinstance(item, Metric):
            self.metrics.append(item)
        cls: type = type(item)
        for slot in _slots(cls):
            try:
                value = slot.__get__(item)
            except AttributeError:
                continue
            self._undo.append(partial(slot.__set__, item, value))
            self._follow(None, [(None, value)], 1)

    def _note_dict(self, item: dict[Any, Any], skip: frozenset[str]) -> None:
        saved = dict(item)
        self._undo.append(partial(_refill_dict, item, saved))
        self._follow(item, (pair for pair in saved.items() if pair[0] not in skip), len(saved))

    def _follow(self, holder: Any, children: Iterable[tuple[Any, Any]], length: int) -> None:
        if self._is_samples(length):
            return
        for key, child in children:
            cls: type = type(child)
            kind = _kind(cls)
            if kind is _Kind.INERT:
                continue
            if kind is _Kind.STATE or (kind is _Kind.DATA and self._data):
                self._todo.append(child)
            elif kind is not _Kind.DATA and not self._data and holder is not None:
                stand_in = _DummyExperiment() if kind is _Kind.LOGGER else _Tripwire(child)
                self._stand_ins.append((holder, key, stand_in))

    def _is_samples(self, length: int) -> bool:
        return self._data and length > _MAX_DATA_ITEMS


@lru_cache(maxsize=4096)
def _slots(cls: type) -> list[Any]:
    owners = (owner for owner in cls.__mro__ if "__slots__" in vars(owner))
    members = (member for owner in owners for member in vars(owner).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def tensor_restorer(tensor: Tensor) -> Callable[[], bool]:
    """A function that puts the tensor's values back, and tells whether they had changed."""
    if tensor.layout != torch.strided or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return lambda: False
    tensor = shards.local(tensor)
    home = tensor.device if tensor.numel() <= _MAX_DEVICE_COPY else torch.device("cpu")
    saved = tensor.detach().to(home, copy=True)

    def restore() -> bool:
        if tensor.shape != saved.shape:
            tensor.data = saved.to(tensor.device)
        elif torch.equal(tensor.detach().to(home), saved):
            return False
        else:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(saved)
        return True

    return restore


def _generator_restorer(item: Any) -> Callable[[], Any] | None:
    if isinstance(item, np.random.Generator):
        bits = item.bit_generator
        return partial(setattr, bits, "state", bits.state)
    if isinstance(item, torch.Generator | np.random.RandomState):
        source: Any = item
        return partial(source.set_state, source.get_state())
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return partial(item.setstate, item.getstate())
    return None


def _is_same(now: Any, saved: Any) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _refill(container: Any, saved: list[Any]) -> None:
    if not _is_same(container, saved):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _refill_dict(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_is_same(container, saved) and _is_same(container.values(), saved.values())):
        container.clear()
        for key, value in saved.items():
            container[key] = value


@contextmanager
def private_randomness(device: torch.device) -> Iterator[None]:
    """Draw the same random numbers every time, and leave the global streams untouched."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each layer's own, so that a frozen BatchNorm stays frozen."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode
