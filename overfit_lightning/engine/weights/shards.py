"""Weights that are spread over the ranks, as FSDP2 and tensor parallelism spread them.

Those are ``DTensor`` objects. Each function leaves an ordinary tensor or module as it is.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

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


def gathered(weights: Weights | None, is_first_rank: bool) -> Weights | None:
    """Whole weights for a checkpoint, which only rank 0 writes. All ranks must call this."""
    if weights is None:
        return None
    wholes = dict(weights)
    for name in filter(lambda name: is_sharded(weights[name]), weights):
        tensor = whole(weights[name])
        wholes[name] = tensor.cpu() if is_first_rank else None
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
    sharded = _sharding_class()
    for layer in module.modules():
        if isinstance(layer, sharded):
            layer.reshard()


def holds_real_numbers(weight: Tensor) -> bool:
    """False for the codes of a quantised layer, which no arithmetic suits."""
    is_plain = is_sharded(weight) or type(weight) in (Tensor, nn.Parameter)
    is_real = weight.is_floating_point() or weight.is_complex()
    return is_real and weight.element_size() > 1 and (is_plain or weight.requires_grad)


def weight_norm(module: nn.Module) -> float:
    """The Euclidean norm of all parameters but quantised ones. All ranks must call this."""
    shaped = (x for x in module.parameters() if not nn.parameter.is_lazy(x))
    weights = [x.detach() for x in shaped if holds_real_numbers(x)]
    plain = nn.utils.get_total_norm([x for x in weights if not is_sharded(x)])
    sharded = (whole(torch.linalg.vector_norm(x)) for x in weights if is_sharded(x))
    return math.hypot(plain, *sharded)


def is_spread(model: nn.Module) -> bool:
    """Whether any of the model is sharded, even while a forward has gathered it."""
    return any(isinstance(layer, _sharding_class()) for layer in model.modules()) or any(
        map(is_sharded, model.parameters())
    )


def _sharding_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
