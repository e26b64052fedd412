"""Gives each job its own copy of the layers and tensors that ``make_model`` hands to all.

A backbone that every build holds would otherwise carry one fold's rows into the next.
"""

import copy
from collections.abc import Container, Iterator
from typing import Any

from torch import nn


def shared_paths(one: nn.Module, other: nn.Module) -> set[str]:
    if one is other:
        raise ValueError(
            "`make_model` returns the same module every time, so one fold would learn from "
            "another's rows. Build it inside the function."
        )
    theirs = {id(table[name]) for _, table, name in _parts(other, ())}
    return {path for path, table, name in _parts(one, ()) if id(table[name]) in theirs}


def unshare(module: nn.Module, paths: Container[str]) -> None:
    copies: dict[int, Any] = {}  # one for all, so that tied weights stay tied
    for path, table, name in list(_parts(module, paths)):
        if path in paths:
            table[name] = copy.deepcopy(table[name], copies)


def _parts(
    module: nn.Module, whole: Container[str], prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each part's path, and where it is held. It does not look inside those in ``whole``."""
    tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers, module._modules
    for table in tables:
        for name, part in table.items():
            if part is not None:
                yield prefix + name, table, name
                if table is module._modules and prefix + name not in whole:
                    yield from _parts(part, whole, f"{prefix}{name}.")
