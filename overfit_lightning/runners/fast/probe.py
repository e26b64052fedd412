"""One plain step of a spare module, to learn whether stacking it could change the result."""

from dataclasses import dataclass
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
        gradient_norms: By the name of each parameter that got a gradient.
        activation_bytes: The memory that the step kept for its backward pass.
        data_draws: Whether reading the batch drew random numbers.
    """

    loss: float
    gradient_norms: dict[str, float]
    activation_bytes: int
    data_draws: bool

    def require_match(self, loss: float, gradient_norms: dict[str, float]) -> None:
        expected = torch.tensor([self.loss, *self.gradient_norms.values()])
        found = torch.tensor([loss, *(gradient_norms.get(x, 0.0) for x in self.gradient_norms)])
        margin = 1e-4 * float(expected.abs().max().nan_to_num())
        if not torch.allclose(found, expected, rtol=1e-2, atol=margin, equal_nan=True):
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
    rates = {layer: layer.p for layer in model.modules() if type(layer) is nn.Dropout}
    for layer in rates:
        layer.p = 0.0
    with logging_to(model, _ignore), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = loss_of(step_of(model, "training_step")(batch, 0))
    for layer, rate in rates.items():
        layer.p = rate
    if loss is None:
        raise NotStackable("training_step returns no loss")
    if likeness_of(model) != before:
        raise NotStackable("training_step changes the module's attributes")
    loss.backward()
    for metric in (layer for layer in model.modules() if isinstance(layer, Metric)):
        metric.reset()
    return Probe(
        float(loss.detach()),
        {name: float(x.grad.norm()) for name, x in model.named_parameters() if x.grad is not None},
        sum(size for address, size in kept.items() if address not in weights),
        data_draws=after_reading.key() != spare.random_state.key(),
    )


def _ignore(*_: Any, **__: Any) -> None: ...
