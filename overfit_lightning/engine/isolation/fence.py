"""Stops the user's code, during an extra pass, before it does what could not be undone."""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch

from overfit_lightning.engine.patches import Patches

_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = {
    **dict.fromkeys(
        ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate"), "writes to"
    ),
    **dict.fromkeys(("os.link", "os.symlink", "sqlite3.connect"), "writes to"),
    **dict.fromkeys(
        ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"), "starts a process"
    ),
    **dict.fromkeys(("socket.connect", "socket.sendto", "http.client.send"), "uses the network"),
}
# Imports and compilers keep caches, and progress bars a thread, which hold no data.
_CACHING = (
    *("importlib", "_frozen_importlib", "torch._dynamo.convert_frame", "torch._inductor"),
    *("triton", "numba", "tqdm._monitor", "matplotlib.font_manager"),
)
_THREAD_IO = Path("/proc/thread-self/io")


class NotIsolatedError(Exception):
    """The code needs something whose changes could not be undone."""


class Blocked(BaseException):
    """Ends the step that met the fence. No ``except Exception`` in it can hide that."""


class _State(threading.local):
    is_up = False
    cached_files = 0


_state = _State()


def is_up() -> bool:
    return _state.is_up


def block(cause: str) -> NoReturn:
    _state.cause = cause
    raise Blocked(cause)


@contextmanager
def raised() -> Iterator[None]:
    """Within this the current thread may not write files, start anything or use the network."""
    _install_audit_hook()
    vars(_state).pop("cause", None)
    _state.is_up = True
    try:
        with suppress(Blocked):
            yield
    finally:
        _state.is_up = False
        # Also after a bare `except:`, since the step then went another way than in validation.
        if cause := vars(_state).pop("cause", None):
            raise NotIsolatedError(cause)


@contextmanager
def silenced() -> Iterator[None]:
    """Within this, what is printed, logged or drawn with pyplot goes nowhere."""
    with Patches() as patches:
        patches.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for stream in ("stdout", "stderr"):
            patches.replace(sys, stream, _Muffled(getattr(sys, stream)))
        # torch.save opens its file in C++, where no audit hook sees it.
        open_archive = torch.serialization._open_zipfile_writer

        def open_unless_fenced(target: Any) -> Any:
            if is_up() and not isinstance(target, io.BytesIO):
                block(f"it writes to {target}")
            return open_archive(target)

        patches.replace(torch.serialization, "_open_zipfile_writer", open_unless_fenced)
        # Python 3.11 has no audit event for this.
        start = threading.Thread.start

        def start_unless_fenced(thread: threading.Thread) -> None:
            if is_up() and not _is_for_a_cache():
                block("it starts a thread")
            start(thread)

        patches.replace(threading.Thread, "start", start_unless_fenced)
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            figures = pyplot._pylab_helpers.Gcf
            patches.replace(figures, "figs", type(figures.figs)())
            patches.replace(pyplot, "show", lambda *_, **__: None)
            patches.callback(figures.destroy_all)
        yield


def bytes_written() -> tuple[int, int] | None:
    """What this thread has written in any way, and how many cache files; only Linux tells."""
    if not _THREAD_IO.exists():
        return None
    counts = dict(line.split(": ") for line in _THREAD_IO.read_text().splitlines())
    return int(counts["wchar"]), _state.cached_files


class _Muffled:
    """A stream that drops what the fenced thread writes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if is_up() else self._stream.write(text)

    def flush(self) -> None:
        if not is_up():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@cache
def _install_audit_hook() -> None:
    # Python cannot remove an audit hook, so this one stays, and returns at once.
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _state.is_up and not _is_harmless(event, arguments):
            action = _EVENTS[event]
            block(f"it {action} {arguments[0]}" if action == "writes to" else f"it {action}")

    sys.addaudithook(audit)


def _is_harmless(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "open" and (not arguments[2] & _WRITING or arguments[0] == os.devnull):
        return True
    if event == "os.mkdir" and os.path.isdir(arguments[0]):
        return True
    return _is_for_a_cache()


def _is_for_a_cache() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("overfit_lightning.engine") and module != __name__:
            break
        if module.startswith(_CACHING):
            _state.cached_files += 1
            return True
        frame = frame.f_back
    return False
