"""What a network's outputs mean: classes or values, and logits or probabilities."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from overfit_lightning.runners.needs import mentioned_by
from overfit_lightning.scoring.arrays import are_distributions, are_probabilities, as_array

# "binary" is one yes or no for each output, so it covers several labels too.
TaskKind = Literal["multiclass", "binary", "regression"]
OutputKind = Literal["logits", "probabilities", "values"]
Values = TypeVar("Values", np.ndarray, Tensor)
TASKS = ("multiclass", "binary", "regression")

_SQUARED = {"mse_loss", "MSELoss"}
_LOSSES: dict[TaskKind, set[str]] = {
    "multiclass": {"cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss"},
    "binary": {
        *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
        *("BCELoss", "BCEWithLogitsLoss"),
    },
    "regression": {
        *_SQUARED,
        *("l1_loss", "smooth_l1_loss", "huber_loss", "L1Loss", "SmoothL1Loss", "HuberLoss"),
    },
}


def task_by_loss(module: nn.Module) -> TaskKind | None:
    """The task that the losses in a module's code are for, if they leave no doubt."""
    tasks = [task for task, losses in _LOSSES.items() if losses & _words(module)]
    return tasks[0] if len(tasks) == 1 else None


def uses_squared_error(module: nn.Module) -> bool:
    return not (losses := _words(module) & _LOSSES["regression"]) - _SQUARED and bool(losses)


def task_by_targets(module: nn.Module, outputs: np.ndarray, targets: np.ndarray) -> TaskKind:
    if outputs[0].size > targets[0].size and not (targets % 1).any():
        return "multiclass"
    is_yes_or_no = np.isin(targets, (0, 1)).all()
    return task_by_loss(module) or ("binary" if is_yes_or_no else "regression")


def output_kind(outputs: Any, task: TaskKind, is_linear: bool) -> OutputKind:
    """``is_linear``: they come straight from a linear layer, and lie in any range by chance."""
    if task == "regression":
        return "values"
    fits = are_distributions if task == "multiclass" else are_probabilities
    return "probabilities" if not is_linear and fits(as_array(outputs)) else "logits"


def without_logits(outputs: Tensor, task: TaskKind, kind: OutputKind) -> Tensor:
    if kind != "logits":
        return outputs
    return outputs.softmax(1) if task == "multiclass" else outputs.sigmoid()


def without_lone_column(values: Values) -> Values:
    return values[:, 0] if values.shape[1:] == (1,) else values


def watch_last_layer(forward: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """The output, and whether it comes straight from a linear layer."""
    with _LastLinear() as mode:
        output = forward()
    if mode.result is None or not isinstance(output, Tensor):
        return output, False
    return output, mode.result.untyped_storage().data_ptr() == output.untyped_storage().data_ptr()


class _LastLinear(TorchFunctionMode):
    result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.nn.functional.linear:
            self.result = result
        elif func is Tensor.sigmoid_:
            self.result = None
        return result


def _words(module: nn.Module) -> set[Any]:
    held = (*module.children(), *vars(module).values())
    return mentioned_by(module) | {getattr(x, "__name__", type(x).__name__) for x in held}
