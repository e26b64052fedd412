"""Measures how far a model has been pruned."""

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from overfit_lightning.engine.weights.samples import sample_of

# A smaller share of exact zeros is chance.
NOTABLE = 0.01


def zero_share(tensor: Tensor) -> float:
    sample = sample_of(tensor)
    return 1 - int(sample.count_nonzero()) / sample.numel() if sample.numel() else 0.0


def sparsity(model: nn.Module, *, by_masks_alone: bool) -> float:
    """The share of the trainable matrices that is exactly zero, or that a mask hides."""
    matrices = [
        x
        for x in model.parameters()
        if x.requires_grad and not nn.parameter.is_lazy(x) and x.ndim > 1
    ]
    shapes = {x.shape for x in matrices}
    masks = [
        x
        for x in model.buffers()
        if not nn.parameter.is_lazy(x) and x.shape in shapes and _is_mask(sample_of(x))
    ]
    counted = masks if by_masks_alone else masks + matrices
    zeros = sum(zero_share(x) * x.numel() for x in counted)
    return zeros / max(sum(x.numel() for x in matrices), 1)


@torch.no_grad()
def apply_masks(model: nn.Module) -> None:
    """A pruned layer keeps the weight of its last forward, by which it is pruned further."""
    for layer in model.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                hook(layer, None)


def _is_mask(sample: Tensor) -> bool:
    return bool(((sample == 0) | (sample == 1)).all())
