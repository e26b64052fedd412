"""How reading a log fails."""

from collections.abc import Iterable

_MOST_LISTED = 24


class LogError(ValueError):
    """A log cannot be read, or leaves doubt about what to read. The message is one line."""


class NotALogError(LogError):
    """A file is something else, so that a search of a folder passes over it."""


def listed(names: Iterable[str]) -> str:
    """Names for a message, cut short if there are very many."""
    names = [name if len(name) <= 80 else f"{name[:77]}..." for name in names if name]
    more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return ", ".join(names[:_MOST_LISTED]) + more or "nothing"
