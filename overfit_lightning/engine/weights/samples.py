"""Cheap ways to tell whether a tensor has changed."""

import torch
from torch import Tensor, nn

from overfit_lightning.engine.weights import shards

SAMPLE_SIZE = 4096


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie in plain memory, where they can be read and copied."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return False
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or is_wrapper)


def sample_of(tensor: Tensor, size: int = SAMPLE_SIZE) -> Tensor:
    """A copy on the CPU of evenly spread values; of all, if there are no more than ``size``."""
    if not is_dense(tensor := shards.local(tensor)):
        return torch.empty(0)
    # An odd stride, so that it does not keep to one column.
    stride = 1 if tensor.numel() <= size else (tensor.numel() // size) | 1
    return tensor.detach().as_subclass(Tensor).reshape(-1)[::stride].to("cpu", copy=True)


def same_values(one: Tensor, other: Tensor) -> bool:
    """Exact equality, in which NaN equals NaN."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return torch.equal(one, other) or bool(
        ((one == other) | ((one != one) & (other != other))).all()
    )
