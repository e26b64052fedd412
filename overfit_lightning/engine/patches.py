"""Changes to other people's objects that last for a while and are then taken back."""

from contextlib import ExitStack
from typing import Any

from overfit_lightning.engine.interrupts import uninterrupted


class Patches(ExitStack):
    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of an object, class or module until the stack closes."""
        with uninterrupted():
            if name in vars(owner):
                self.callback(setattr, owner, name, vars(owner)[name])
            else:
                self.callback(delattr, owner, name)
            setattr(owner, name, value)

    def replace_class(self, instance: Any, cls: type) -> None:
        self.callback(setattr, instance, "__class__", type(instance))
        instance.__class__ = cls
