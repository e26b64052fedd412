"""Operations that ``vmap`` would get wrong for a stack."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from overfit_lightning.runners.fast.likeness import NotStackable

_EMBEDDING = inspect.signature(F.embedding)


class BatchedOps(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return _embedding(**_EMBEDDING.bind(*args, **kwargs or {}).arguments)
        return func(*args, **kwargs or {})


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Tensor:
    """vmap joins the members' tables, and would spare only the first member's padding row."""
    if any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse")):
        raise NotStackable("an embedding is sparse, renormed or scaled by frequency")
    vectors = F.embedding(input, weight)
    if padding_idx is None:
        return vectors
    is_padding = (input == padding_idx % weight.shape[0]).unsqueeze(-1)
    return torch.where(is_padding, vectors.detach(), vectors)
