"""``lightning.pytorch`` and ``pytorch_lightning`` each have their own copy of every class."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")

if TYPE_CHECKING:
    # The hooks are typed for one namespace; the other's have the same shape.
    class Callback(lightning.pytorch.Callback): ...

else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """Serves a Trainer of either namespace."""


def is_lightnings(instance: object, *class_names: str) -> bool:
    """``isinstance`` for these classes of Lightning's, from either namespace."""
    classes = type(instance).__mro__
    return any(cls.__name__ in class_names and _is_in_lightning(cls) for cls in classes)


def namespace_of(module: Any) -> Any:
    is_other = isinstance(module, pytorch_lightning.LightningModule)
    return pytorch_lightning if is_other else lightning.pytorch


def overrides(owner: Any, hook: str) -> bool:
    """Whether a module or callback has its own hook in place of Lightning's default."""
    own = getattr(getattr(owner, hook), "__func__", None)
    spaces = (lightning.pytorch, pytorch_lightning)
    bases = (base for space in spaces for base in (space.LightningModule, space.Callback))
    return not any(own is getattr(base, hook, False) for base in bases)


def _is_in_lightning(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in PACKAGES
