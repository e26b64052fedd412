"""The parts of a training step that a stack and a single model share."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def loss_of(output: Any) -> Tensor | None:
    return output["loss"] if isinstance(output, Mapping) else output


def to_device(batch: Any, device: torch.device) -> Any:
    return batch if device.type == "cpu" else move_data_to_device(batch, device)


def draw_dropout(factors: Tensor, rate: float, generator: torch.Generator) -> Tensor:
    """Fill ``factors`` with the very draws that torch's dropout makes on a CPU."""
    if rate in (0, 1):
        return factors.fill_(1 - rate)
    return factors.bernoulli_(1 - rate, generator=generator).div_(1 - rate)


def clip(gradients: list[Tensor], options: Mapping[str, Any]) -> None:
    """As a Trainer with these options does, for each member along the first dimension."""
    if not (gradients and (limit := options.get("gradient_clip_val"))):
        return
    if options.get("gradient_clip_algorithm") == "value":
        for gradient in gradients:
            gradient.clamp_(-limit, limit)
        return
    norms = torch.stack([x.reshape(len(x), -1).norm(dim=1) for x in gradients]).norm(dim=0)
    factors = (limit / (norms + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))


def has_separate_weights(model: nn.Module) -> bool:
    """Whether each has memory of its own, in the usual order, so that it can be moved."""
    tensors = [*model.parameters(), *model.buffers()]
    if not all(x.layout == torch.strided and x.is_contiguous() for x in tensors):
        return False
    storages = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    return len(set(storages)) == len(storages)


def fuse(optimizer: torch.optim.Optimizer) -> None:
    """The same update in one pass over the weights, unless the user chose how it is done."""
    for group in optimizer.param_groups if type(optimizer) in _FUSABLE else ():
        is_free = group["fused"] is None and group["foreach"] is None
        if is_free and all(parameter.is_floating_point() for parameter in group["params"]):
            group["fused"] = not (group["differentiable"] or group.get("capturable"))
