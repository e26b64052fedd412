"""What takes the place of an object whose use could not be undone. Other threads get the object."""

from typing import Any

from overfit_lightning.engine.isolation import fence


class _StandIn:
    def __init__(self, original: Any) -> None:
        self._original = original

    def _fenced(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return self._fenced() if fence.is_up() else getattr(self._original, name)


def _forwarding(name: str) -> Any:
    def method(self: _StandIn, *arguments: Any, **options: Any) -> Any:
        if fence.is_up():
            return self._fenced()
        return getattr(self._original, name)(*arguments, **options)

    return method


for _name in ("call", "next", "iter", "getitem", "setitem", "contains", "enter", "exit"):
    setattr(_StandIn, f"__{_name}__", _forwarding(f"__{_name}__"))


class Tripwire(_StandIn):
    """For a file, a queue or an iterator: using it ends the pass."""

    def _fenced(self) -> Any:
        kind = type(getattr(self._original, "__self__", self._original)).__name__
        fence.block(f"it uses a {kind} object, whose state cannot be put back")


class Muted(_StandIn):
    """For a logger: whatever is asked of it does nothing."""

    def _fenced(self) -> Any:
        return self

    def __iter__(self) -> Any:
        return iter(()) if fence.is_up() else iter(self._original)

    def __exit__(self, *exception: Any) -> Any:
        return False if fence.is_up() else self._original.__exit__(*exception)
