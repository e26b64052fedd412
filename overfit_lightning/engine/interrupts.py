"""Keeps Ctrl-C out of work that must not be left half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _Holder:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self.held: tuple[Any, ...] | None = None

    def __call__(self, *signal_and_frame: Any) -> None:
        if self.held is None:
            self.held = signal_and_frame
        else:
            self.deliver()

    def deliver(self) -> None:
        held, self.held = self.held, None
        if held is not None:
            self.handler(*held)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off a Ctrl-C until the end of the block. A second one acts at once."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler)) or isinstance(handler, _Holder):
        yield
        return
    signal.signal(signal.SIGINT, holder := _Holder(handler))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        holder.deliver()
