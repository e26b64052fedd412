"""Operations that ``vmap`` would get wrong for a stack, or do slowly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import _add_batch_dim, _unwrap_batched, current_level, maybe_get_level
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.overrides import TorchFunctionMode

from overfit_lightning.runners.fast.python_state import NotStackable


class BatchedOps(TorchFunctionMode):
    """Each of its own versions gives ``None`` for a call that it leaves to ``vmap``."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = own(*args, **kwargs or {}) if (own := _OWN.get(func)) else None
        return func(*args, **kwargs or {}) if result is None else result


def for_all_members(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call it outside ``vmap``, with the members as the first dimension of all that it handles."""
    level = current_level()
    unwrapped: list[Any] = [_unwrap_batched(tensor, level) for tensor in tensors]
    with temporarily_pop_interpreter_stack():
        result = function(*(x.movedim(dim, 0) if dim else x for x, dim in unwrapped))
    return _add_batch_dim(result, 0, level)


def _are_stacked(*values: Any) -> bool:
    return all(isinstance(x, Tensor) and maybe_get_level(x) == current_level() for x in values)


def _linear(input: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    """One batched product, where vmap would take several more passes."""
    biases = () if bias is None else (bias,)
    if not _are_stacked(input, weight, *biases) or weight.ndim != 2 or (biases and bias.ndim != 1):
        return None

    def product(inputs: Tensor, weights: Tensor, biases: Tensor | None = None) -> Tensor:
        rows = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        # The gradient of the factor on the right comes out transposed, and costs a copy. So
        # that is the smaller factor, or the one that needs none.
        is_turned = not rows.requires_grad or rows.shape[1] < weights.shape[1]
        factors = (weights, rows.mT) if is_turned else (rows, weights.mT)
        if biases is None:
            outputs = torch.bmm(*factors)
        else:
            outputs = torch.baddbmm(biases.unsqueeze(2 if is_turned else 1), *factors)
        return (outputs.mT if is_turned else outputs).contiguous().view(*inputs.shape[:-1], -1)

    return for_all_members(product, input, weight, *biases)


def _cross_entropy(
    input: Tensor, target: Tensor, *, reduction: str, ignore_index: int, **options: Any
) -> Tensor | None:
    """One kernel, where vmap would run a dozen from Python."""
    is_plain = all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
    if not (is_plain and reduction == "mean" and _are_stacked(input, target)):
        return None
    if (input.ndim, target.ndim) != (2, 1) or target.is_floating_point():
        return None

    def means(logits: Tensor, labels: Tensor) -> Tensor:
        rows = logits.flatten(0, 1), labels.flatten()
        losses = F.cross_entropy(*rows, reduction="none", ignore_index=ignore_index, **options)
        return losses.view_as(labels).sum(1) / (labels != ignore_index).sum(1)

    return for_all_members(means, input, target)


def _embedding(
    input: Tensor, weight: Tensor, *, padding_idx: int | None, **options: Any
) -> Tensor | None:
    """vmap joins the members' tables, and would spare only the first member's padding row."""
    if any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse")):
        raise NotStackable("an embedding is sparse, renormed or scaled by frequency")
    if padding_idx is None:
        return None
    vectors = F.embedding(input, weight)
    is_padding = (input == padding_idx % weight.shape[0]).unsqueeze(-1)
    return torch.where(is_padding, vectors.detach(), vectors)


def _gradient(_: Tensor) -> None:
    raise NotStackable("a step reads a gradient")


# torch hands over the options of the last two by keyword, however they were passed.
_OWN: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.grad.__get__: _gradient,  # type: ignore[union-attr]
    F.linear: _linear,
    F.cross_entropy: _cross_entropy,
    F.embedding: _embedding,
}
