"""The small values that a model's layers hold beside their weights."""

from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.engine.weights.samples import is_dense, same_values

_MAX_VALUES = 2**16
# The path of a layer, and a name in it.
Attribute = tuple[str, str]
Attributes = dict[Attribute, Any]


def attributes_of(model: nn.Module, *, with_buffers: bool = False) -> Attributes:
    """Numbers and small tensors that are not in the state dict, such as an annealed temperature."""
    attributes: Attributes = {}
    for path, layer in model.named_modules():
        names = layer._buffers if with_buffers else layer._non_persistent_buffers_set
        buffers = {name: layer._buffers.get(name) for name in names}
        for name, value in (vars(layer) | buffers).items() if not isinstance(layer, Metric) else ():
            if isinstance(value, Tensor):
                if is_dense(value) and value.numel() <= _MAX_VALUES:
                    attributes[path, name] = value.detach().clone()
            elif isinstance(value, int | float) and name != "training":
                attributes[path, name] = value
    return attributes


def differences(then: Attributes, now: Attributes) -> list[Attribute]:
    return [key for key, x in then.items() if not _is_same(x, now.get(key, x))]


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return same_values(one.cpu(), other.cpu())
    return type(one) is type(other) and one == other
