"""One plain step of a spare module, to learn whether stacking it could change the result."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.runners.fast.likeness import NotStackable, likeness_of
from overfit_lightning.runners.fast.member import Member, RandomState, step_of
from overfit_lightning.runners.fast.solo import loss_of, to_device
from overfit_lightning.runners.fast.tally import logging_to


@dataclass(frozen=True)
class Probe:
    """What a member's first step gives on its own.

    Attributes:
        loss: Its loss.
        gradients: By the name of each parameter that got one.
        layouts: The order in memory of each dropout layer's input, which its draws follow.
        activation_bytes: The memory that the step kept for its backward pass.
        data_draws: Whether reading the batch drew random numbers.
    """

    loss: Tensor
    gradients: dict[str, Tensor]
    layouts: dict[str, list[int]]
    activation_bytes: int
    data_draws: bool

    def require_match(self, loss: Tensor, gradients: dict[str, Tensor]) -> None:
        """Rounding and the kinks of ReLU leave far less than this between the two."""
        floor = max((float(x.norm()) for x in self.gradients.values()), default=0.0) * 1e-2
        pairs = [
            (self.loss, loss),
            *((x, gradients.get(k, 0 * x)) for k, x in self.gradients.items()),
        ]
        if any((found - own).norm() > 1e-2 * (own.norm() + floor) for own, found in pairs):
            raise NotStackable("a stacked step did not match a plain one")


def probe_first_step(spare: Member, device: torch.device) -> Probe:
    model = spare.model
    if any(parameter._backward_hooks for parameter in model.parameters()):
        raise NotStackable("a parameter has a gradient hook")
    spare.random_state.resume()
    batch = to_device(next(iter(spare.loader)), device)
    after_reading, before = RandomState.now(), likeness_of(model)
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor.detach()

    # Without dropout, since a GPU's kernel draws otherwise than a stack does.
    layouts: dict[str, list[int]] = {}
    dropouts = {path: x for path, x in model.named_modules() if type(x) is nn.Dropout}
    for path, layer in dropouts.items():
        vars(layer)["forward"] = partial(_note_layout, layouts, path)
    with logging_to(model, _ignore), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = loss_of(step_of(model, "training_step")(batch, 0))
    for layer in dropouts.values():
        del vars(layer)["forward"]
    if loss is None:
        raise NotStackable("training_step returns no loss")
    if likeness_of(model) != before:
        raise NotStackable("training_step changes the module's attributes")
    loss.backward()
    for metric in (layer for layer in model.modules() if isinstance(layer, Metric)):
        metric.reset()
    return Probe(
        loss.detach(),
        {name: x.grad for name, x in model.named_parameters() if x.grad is not None},
        layouts,
        sum(size for address, size in kept.items() if address not in weights),
        data_draws=after_reading.key() != spare.random_state.key(),
    )


def _note_layout(layouts: dict[str, list[int]], path: str, input: Tensor) -> Tensor:
    layouts[path] = sorted(range(input.ndim), key=lambda dim: -input.stride()[dim])
    return input


def _ignore(*_: Any, **__: Any) -> None: ...
