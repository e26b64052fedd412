"""Weights that are spread over the ranks, as FSDP2 and tensor parallelism spread them.

Those are ``DTensor`` objects. Each function leaves an ordinary tensor or module as it is.
"""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from overfit_lightning.callbacks.base import is_a

Weights = dict[str, Any]


def is_sharded(value: object) -> bool:
    # Not isinstance: importing DTensor takes half a second.
    return hasattr(type(value), "full_tensor")


def local(tensor: Any) -> Tensor:
    """A view of the part that this rank holds."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """The tensor with all its parts. All ranks must call this together."""
    if not is_sharded(tensor):
        return tensor
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def gathered(weights: Weights | None, trainer: Trainer) -> Weights | None:
    """Whole weights for a checkpoint, which only rank 0 writes. All ranks must call this."""
    if weights is None:
        return None
    wholes = dict(weights)
    for name in filter(lambda name: is_sharded(weights[name]), weights):
        tensor = whole(weights[name])
        wholes[name] = tensor.cpu() if trainer.is_global_zero else None
    return wholes


def spread_like(weights: Weights, module: nn.Module) -> Weights:
    """A checkpoint's whole weights, sharded as the module's are. All ranks must call this."""
    spread = dict(weights)
    for name, own in module.state_dict().items():
        if is_sharded(own) and name in weights and not is_sharded(weights[name]):
            from torch.distributed.tensor import distribute_tensor

            spread[name] = distribute_tensor(weights[name], own.device_mesh, own.placements).cpu()
    return spread


def reshard(module: nn.Module) -> None:
    """Make the module list its real parameters: after a forward FSDP2 lists gathered copies."""
    layers: Any = module.modules()
    for layer in layers:
        if hasattr(type(layer), "reshard") and is_a(layer, "FSDPModule"):
            layer.reshard()


def weight_norm(module: nn.Module) -> float:
    """The Euclidean norm of all parameters. All ranks must call this together."""
    weights = [x.detach() for x in module.parameters() if not nn.parameter.is_lazy(x)]
    plain = nn.utils.get_total_norm([x for x in weights if not is_sharded(x)])
    sharded = (whole(torch.linalg.vector_norm(x)) for x in weights if is_sharded(x))
    return math.hypot(plain, *sharded)
