"""Chooses layers and parameters by glob patterns on their names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

Patterns = str | Sequence[str]


@dataclass(frozen=True)
class Selection:
    """A pattern that matches a module takes in everything inside it."""

    include: tuple[str, ...]
    exclude: tuple[str, ...]

    @classmethod
    def of(cls, include: Patterns, exclude: Patterns) -> "Selection":
        return cls(_as_tuple("include", include), _as_tuple("exclude", exclude))

    @property
    def is_default(self) -> bool:
        return self == Selection.of("*", ())

    def choose(self, names: Sequence[str], what: str) -> set[str]:
        """The chosen names. ``what`` they are goes in the error if a pattern matches none."""
        for pattern in (*self.include, *self.exclude):
            if not any(_matches(name, [pattern]) for name in names):
                raise ValueError(
                    f"The pattern {pattern!r} matches no {what}. "
                    f"The model has {listed(names, most=20) or 'none'}."
                )
        chosen = {x for x in names if _matches(x, self.include) and not _matches(x, self.exclude)}
        if not chosen:
            raise ValueError(f"include={self.include} and exclude={self.exclude} leave no {what}.")
        return chosen


def plain_name(name: str) -> str:
    """The name that a layer or parameter would have if nothing were compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _as_tuple(name: str, patterns: Patterns) -> tuple[str, ...]:
    given = (patterns,) if isinstance(patterns, str) else patterns
    if not isinstance(given, Sequence) or not all(isinstance(item, str) for item in given):
        raise TypeError(f"`{name}` must be a glob pattern or a list of them, got {patterns!r}.")
    return tuple(given)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    parts = name.split(".")
    paths = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return any(fnmatchcase(path, pattern) for path in paths for pattern in patterns)
