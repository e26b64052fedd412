"""The names that a module's code mentions."""

import inspect
from typing import Any

from overfit_lightning.hosts.namespaces import namespace_of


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
