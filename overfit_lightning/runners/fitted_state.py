"""A fitted module as tensors and plain values, which load without running any code."""

from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.engine.weights.copies import copy_weights
from overfit_lightning.hosts.namespaces import is_lightnings

_PLAIN = (bool, int, float, str)


def fitted_state(module: Any) -> dict[str, Any]:
    """The weights, and the plain attributes in which a fit may have left something."""
    attributes = {}
    for path, layer in module.named_modules():
        if isinstance(layer, Metric):
            continue
        unsaved = {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}
        public = {name: value for name, value in vars(layer).items() if not name.startswith("_")}
        attributes[path] = {
            name: value.detach().cpu() if isinstance(value, Tensor) else value
            for name, value in (public | unsaved).items()
            if type(value) in (*_PLAIN, Tensor)
        }
    return {"weights": copy_weights(module), "attributes": attributes}


def load_fitted_state(module: Any, state: dict[str, Any]) -> Any:
    """Fill a freshly built module."""
    if (
        is_lightnings(module, "LightningModule")
        and state["weights"].keys() - module.state_dict().keys()
    ):
        module.setup("fit")
        module.configure_model()
    module.load_state_dict(state["weights"], assign=_differ_in_type(module, state["weights"]))
    for path, attributes in state["attributes"].items():
        for name, value in attributes.items():
            setattr(module.get_submodule(path), name, value)
    return module.eval()


def _differ_in_type(module: nn.Module, weights: dict[str, Any]) -> bool:
    """A Trainer's precision may have converted the weights."""
    own = module.state_dict().items()
    return any(torch.is_tensor(x) and x.dtype != weights.get(name, x).dtype for name, x in own)
