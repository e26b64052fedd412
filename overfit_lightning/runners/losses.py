"""Finds which of torch's losses a module uses, by running its steps. It needs no data."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.trial import FAILURES, step_of, undone, without_a_trainer

_TASKS: dict[Any, TaskKind] = {
    **dict.fromkeys((F.cross_entropy, F.nll_loss), "multiclass"),
    **dict.fromkeys((F.binary_cross_entropy, F.binary_cross_entropy_with_logits), "binary"),
    **dict.fromkeys((F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss), "regression"),
}


def task_by_loss(module: nn.Module) -> TaskKind | None:
    """The task that a module's losses are for, if they leave no doubt."""
    tasks = {_TASKS[loss] for loss in _losses_of(module)}
    return tasks.pop() if len(tasks) == 1 else None


def uses_squared_error(module: nn.Module) -> bool:
    return {x for x in _losses_of(module) if _TASKS[x] == "regression"} == {F.mse_loss}


def _losses_of(module: nn.Module) -> set[Any]:
    mode = _Lenient()
    with suppress(*FAILURES), undone(module), without_a_trainer(module), torch.no_grad():
        for layer in module.modules():
            layer.training = False
            vars(layer)["forward"] = partial(_or_anything, layer.forward)
        # The training step goes first, since validation may also log losses of other kinds.
        for name, batch in product(("training_step", "validation_step"), _made_up_batches()):
            with suppress(*FAILURES), mode:
                step_of(module, name)(batch, 0)
            if mode.losses:
                break
    return mode.losses


class _Lenient(TorchFunctionMode):
    """Notes the losses, and lets a step go on past whatever the made-up shapes break."""

    def __init__(self) -> None:
        super().__init__()
        self.losses: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TASKS:
            self.losses.add(func)
            return torch.zeros(())
        return _or_anything(func, *args, **kwargs or {})


def _or_anything(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except Exception:
        return _anything(2)


def _anything(dimensions: int) -> Tensor:
    return torch.zeros((2,) * dimensions)


def _made_up_batches() -> Iterator[Any]:
    for dimensions in (2, 4, 3):
        for length in (2, 3, 4, 5, 1):
            yield [_anything(dimensions) for _ in range(length)]
        yield defaultdict(partial(_anything, dimensions))
