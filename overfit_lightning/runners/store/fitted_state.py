"""A fitted module as tensors and plain values, which load without running any code."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.engine.measure.calls import floating_tensors
from overfit_lightning.engine.measure.step_values import as_scalar
from overfit_lightning.engine.measure.train_sample import copied
from overfit_lightning.engine.weights.copies import copy_weights
from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.runners.predict import forward_on_inputs
from overfit_lightning.runners.store.describing import LIGHTNINGS_OWN
from overfit_lightning.runners.trial import FAILURES, attempt, step_of, undone, without_a_trainer

_PLAIN = (bool, int, float, str)
_ARRAY = "numpy array"
_TOLERANCE = 1e-3


class _NotStorableError(Exception):
    pass


def fitted_state(module: Any) -> dict[str, Any]:
    """The weights, and the attributes in which a fit may have left something."""
    attributes: dict[str, dict[str, Any]] = {}
    for path, layer in module.named_modules():
        if isinstance(layer, Metric):
            continue
        attributes[path] = {}
        unsaved = {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}
        for name, value in (vars(layer) | unsaved).items():
            with suppress(_NotStorableError):
                if name not in LIGHTNINGS_OWN and value is not None:
                    attributes[path][name] = _packed(value)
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
            setattr(module.get_submodule(path), name, _unpacked(value))
    return module.eval()


def behaves_alike(one: nn.Module, other: nn.Module, batch: Any) -> bool:
    """Whether both give the same for a batch, as far as the first can be run on it."""
    pairs = zip(_responses(one, batch), _responses(other, batch), strict=True)
    return all(ours is None or are_close(ours, theirs) for ours, theirs in pairs)


def are_close(ours: list[Tensor], theirs: list[Tensor] | None) -> bool:
    if theirs is None or [x.shape for x in ours] != [x.shape for x in theirs]:
        return False
    pairs = (
        (x.double().nan_to_num(0, 0, 0) for x in pair) for pair in zip(ours, theirs, strict=True)
    )
    return all((x - y).norm() <= _TOLERANCE * x.norm() for x, y in pairs)


def _responses(model: nn.Module, batch: Any) -> list[list[Tensor] | None]:
    """Of the network, and of the validation step."""
    logged: list[Any] = []

    def log(name: str, value: Any, *_: Any, **__: Any) -> None:
        logged.append(value)

    def validate() -> list[Tensor]:
        logged.append(step_of(model, "validation_step")(copied(batch), 0))
        return [x.clone() for x in map(as_scalar, logged) if x is not None]

    responses: list[list[Tensor] | None] = [None, None]
    with suppress(*FAILURES), undone(model), torch.no_grad(), without_a_trainer(model, log):
        responses[0] = attempt(lambda: floating_tensors(forward_on_inputs(model, copied(batch))))
        responses[1] = attempt(validate)
    return responses


def _packed(value: Any) -> Any:
    if value is None or type(value) in _PLAIN:
        return value
    if type(value) is Tensor:
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        values = value.tolist() if value.dtype.kind == "U" else torch.from_numpy(np.array(value))
        return {_ARRAY: values}
    if type(value) in (list, tuple, set):
        return type(value)(map(_packed, value)) if type(value) is not set else _plain(value)
    if type(value) is dict:
        return dict(zip(_plain(list(value)), map(_packed, value.values()), strict=True))
    raise _NotStorableError


def _plain(keys: Any) -> Any:
    if not all(type(key) in _PLAIN for key in keys):
        raise _NotStorableError
    return keys


def _unpacked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpacked, value))
    if type(value) is not dict:
        return value
    if _ARRAY in value:
        return np.asarray(value[_ARRAY])[()]
    return {key: _unpacked(item) for key, item in value.items()}


def _differ_in_type(module: nn.Module, weights: dict[str, Any]) -> bool:
    """A Trainer's precision may have converted the weights."""
    own = module.state_dict().items()
    return any(torch.is_tensor(x) and x.dtype != weights.get(name, x).dtype for name, x in own)
