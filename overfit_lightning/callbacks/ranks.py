"""Passing values between the processes of a distributed fit, and back to their parent."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed
from lightning.pytorch import Callback, Trainer

T = TypeVar("T")

_CALLBACKS: weakref.WeakValueDictionary[str, Callback] = weakref.WeakValueDictionary()


def require_process_group(trainer: Trainer, who: str) -> None:
    if trainer.world_size > 1 and not torch.distributed.is_initialized():
        raise ValueError(
            f"{who} agrees with the other ranks through torch.distributed, which "
            f"{type(trainer.strategy).__name__} does not use. Train on one device, or with DDP."
        )


def gather(trainer: Trainer, value: T) -> list[T]:
    """Every rank's value, in rank order. All ranks must call this together."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def pooled(reports: list[tuple[dict[str, float], int]]) -> dict[str, float]:
    """The mean of each named value over the ranks that report it, weighted by their rows."""
    means = {}
    for name in dict.fromkeys(name for values, _ in reports for name in values):
        pairs = [(values[name], max(rows, 1)) for values, rows in reports if name in values]
        if all(value == pairs[0][0] for value, _ in pairs):
            means[name] = pairs[0][0]
        else:
            means[name] = sum(value * rows for value, rows in pairs) / sum(n for _, n in pairs)
    return means


def rows_behind(reports: list[tuple[dict[str, float], int]]) -> dict[str, float]:
    """The rows that each of the ``pooled`` values covers, if it is a sum.

    A sum that is the same on all ranks has been synchronised, and covers the rows of all.
    """
    rows = pooled([(dict.fromkeys(values, count), count) for values, count in reports])
    for name in rows:
        if all(values.get(name) == reports[0][0].get(name) for values, _ in reports):
            rows[name] = sum(count for _, count in reports)
    return rows


def register(callback: Callback, address: str | None = None) -> str:
    """An address for the callback. A copy keeps its original's only in another process."""
    if address is None or address in _CALLBACKS:
        address = uuid.uuid4().hex
    _CALLBACKS[address] = callback
    return address


def return_to_parent(trainer: Trainer, address: str, state: Callable[[], dict[str, Any]]) -> None:
    """Under spawn or fork, have the parent's callback load ``state()`` when the fit ends.

    No hook runs in the parent, so the state rides along with the results that Lightning's
    launcher sends there, and delivers itself as they are unpickled.
    """
    launcher: Any = trainer.strategy.launcher
    if collect := getattr(launcher, "get_extra_results", None):
        launcher.get_extra_results = lambda trainer: (
            collect(trainer) | {address: _Parcel(address, state())}
        )


class _Parcel:
    def __init__(self, address: str, state: dict[str, Any]) -> None:
        self._contents = (address, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(address: str, state: dict[str, Any]) -> None:
    if (callback := _CALLBACKS.get(address)) is not None:
        callback.load_state_dict(state)
