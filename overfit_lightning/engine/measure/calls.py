"""Listens to a step as it calls the model's layers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

Before = Callable[[str, tuple[Any, ...]], object]
After = Callable[[str, dict[str, Any], Any], Any]


@contextmanager
def outermost_calls(model: nn.Module, before: Before, after: After) -> Iterator[None]:
    """Report the calls of layers with parameters that no other such call encloses.

    ``before`` gets the layer's path and arguments. ``after`` gets its path, keywords and output,
    and may return another output.
    """
    paths = {id(layer): path for path, layer in model.named_modules()}
    thread = threading.get_ident()
    open_calls: list[nn.Module] = []

    def enter(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread:
            return
        if open_calls:
            if layer is open_calls[0]:
                open_calls.append(layer)
        elif id(layer) in paths and next(layer.parameters(), None) is not None:
            open_calls.append(layer)
            before(paths[id(layer)], arguments)

    def leave(layer: nn.Module, _: Any, keywords: dict[str, Any], output: Any) -> Any:
        if torch.compiler.is_compiling() or not open_calls or layer is not open_calls[0]:
            return None
        open_calls.pop()
        return None if open_calls else after(paths[id(layer)], keywords, output)

    # Global hooks, since one on a transformer layer would take it off its fused path.
    hook: Any = leave
    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(hook, with_kwargs=True) as handle,
    ):
        try:
            yield
        finally:
            # The handle leaves this entry behind, and torch.compile would warn of it.
            torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def floating_tensors(output: Any) -> list[Tensor]:
    leaves = tree_leaves(output)
    return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
