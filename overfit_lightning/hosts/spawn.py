"""Brings the results of a spawned or forked fit back to the parent's callbacks."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer

from overfit_lightning.hosts import patches

_CALLBACKS: weakref.WeakValueDictionary[str, Callback] = weakref.WeakValueDictionary()


def register(callback: Callback, address: str | None = None) -> str:
    """An address for the callback. A copy keeps its original's only in another process."""
    if address is None or address in _CALLBACKS:
        address = uuid.uuid4().hex
    _CALLBACKS[address] = callback
    return address


def return_to_parent(trainer: Trainer, address: str, state: Callable[[], dict[str, Any]]) -> None:
    """Have the parent's callback load ``state()``, which delivers itself as it is unpickled."""
    patches.send_to_parent(trainer, lambda: {address: _Parcel(address, state())})


class _Parcel:
    def __init__(self, address: str, state: dict[str, Any]) -> None:
        self._contents = (address, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(address: str, state: dict[str, Any]) -> None:
    if (callback := _CALLBACKS.get(address)) is not None:
        callback.load_state_dict(state)
