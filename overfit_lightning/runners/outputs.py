"""What a network's outputs mean: classes or values, and logits or probabilities."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from overfit_lightning.scoring.arrays import as_array, look_like_probabilities

# "binary" is one yes or no for each output, so it covers several labels too.
TaskKind = Literal["multiclass", "binary", "regression"]
OutputKind = Literal["logits", "probabilities", "values"]
Values = TypeVar("Values", np.ndarray, Tensor)
TASKS = ("multiclass", "binary", "regression")

_LINEAR = {"linear", "bilinear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "addmm"}
_BOUNDING = {
    "sigmoid",
    "expit",
    "hardsigmoid",
    "softmax",
    "softmin",
    "gumbel_softmax",
    "exp",
    "erf",
}
_BOUNDING |= {
    "tanh",
    "hardtanh",
    "clamp",
    "clip",
    "relu",
    "softplus",
    "abs",
    "pow",
    "square",
    "ndtr",
}
_IGNORED_LABEL = -100


def task_by_targets(outputs: np.ndarray, targets: np.ndarray) -> TaskKind:
    """For a module whose loss is its own."""
    distinct = np.setdiff1d(targets, [_IGNORED_LABEL])
    if outputs[0].size == targets[0].size:
        return "binary" if len(distinct) == 2 and not (distinct % 1).any() else "regression"
    could_be_classes = not (distinct % 1).any() and len(distinct) <= max(
        outputs.shape[1:], default=0
    )
    return "multiclass" if could_be_classes else "regression"


def require_clear_class_axis(shape: tuple[int, ...], task: TaskKind, is_given: bool) -> None:
    if task == "multiclass" and len(shape) > 2 and not is_given:
        raise ValueError(
            f"The outputs for a row have shape {tuple(shape[1:])}, and either axis could be the "
            "classes. Pass task='multiclass' if they come first, as cross_entropy takes them, or "
            "with it a predict= that puts them there."
        )


def output_kind(outputs: Any, task: TaskKind, is_linear: bool) -> OutputKind:
    """``is_linear``: nothing bounds them, so that they lie in any range by chance."""
    if task == "regression":
        return "values"
    numbers = as_array(outputs)
    axes = (1, -1) if task == "multiclass" else (-1,)
    fits = any(
        look_like_probabilities(np.moveaxis(numbers, x, -1), task == "multiclass") for x in axes
    )
    return "probabilities" if fits and not is_linear else "logits"


def without_logits(outputs: Tensor, task: TaskKind, kind: OutputKind) -> Tensor:
    if kind != "logits":
        return outputs
    return outputs.softmax(1) if task == "multiclass" else outputs.sigmoid()


def without_lone_column(values: Values) -> Values:
    return values[:, 0] if values.shape[1:] == (1,) else values


def watch_last_layer(forward: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """The output, and whether nothing that could bound it ran after the last linear layer."""
    with _LastLayer() as mode:
        output = forward()
    return output, mode.is_linear


class _LastLayer(TorchFunctionMode):
    is_linear = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removeprefix("special_").strip("_")
        self.is_linear = name in _LINEAR or (self.is_linear and name not in _BOUNDING)
        return func(*args, **kwargs or {})
