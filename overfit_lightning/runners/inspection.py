"""What a module's class says about it: its namespace, its hooks and the names in its code."""

import inspect
from typing import Any

import lightning.pytorch
import pytorch_lightning


def namespace_of(module: Any) -> Any:
    is_other = isinstance(module, pytorch_lightning.LightningModule)
    return pytorch_lightning if is_other else lightning.pytorch


def overrides(module: Any, method: str) -> bool:
    inherited = getattr(namespace_of(module).LightningModule, method)
    return method in vars(module) or getattr(type(module), method) is not inherited


def mentioned_by(module: Any) -> set[Any]:
    """The names and constants in the user's own methods, and in the functions that they name."""
    library = namespace_of(module).LightningModule.__mro__
    functions = [value for value in vars(module).values() if inspect.isfunction(value)]
    replaced: set[str] = set()
    for cls in (cls for cls in type(module).__mro__ if cls not in library):
        for name, method in vars(cls).items():
            if name not in replaced and inspect.isfunction(method := inspect.unwrap(method)):
                functions.append(method)
                # An overridden method counts only if the one that overrides it calls it.
                replaced |= {name} - set(method.__code__.co_names)
    for function in list(functions):
        named = map(function.__globals__.get, function.__code__.co_names)
        functions += [
            x for x in named if inspect.isfunction(x) and x.__module__ == function.__module__
        ]
    codes = [function.__code__ for function in functions]
    words = {word for code in codes for word in (*code.co_names, *code.co_consts)}
    return words | {key for word in words if isinstance(word, tuple) for key in word}
