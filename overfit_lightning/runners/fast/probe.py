"""What a spare module's first step shows about whether and how its job can be stacked."""

from dataclasses import dataclass

import torch
from torch import Tensor

from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.plain_step import plain_step
from overfit_lightning.runners.fast.python_state import NotStackable, python_state_of
from overfit_lightning.runners.fast.steps import has_separate_weights


@dataclass(frozen=True)
class Probe:
    """What a stack needs to know.

    Attributes:
        layouts: The order in memory of each dropout layer's input, which its draws follow.
        activation_bytes: The memory that the step kept for its backward pass.
        data_draws: Whether reading the batch drew random numbers.
    """

    layouts: dict[str, list[int]]
    activation_bytes: int
    data_draws: bool


def probe_for_a_stack(spare: Member) -> Probe:
    model = spare.model
    if any(parameter._backward_hooks for parameter in model.parameters()):
        raise NotStackable("a parameter has a gradient hook")
    if not has_separate_weights(model):
        raise NotStackable("some weights are views of others")
    (batch, data_draws), before = spare.first_batch(), python_state_of(model)
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.parameters()}
    kept: dict[int, int] = {}
    layouts: dict[str, list[int]] = {}

    def note_size(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor.detach()

    def note_layout(path: str, inputs: Tensor) -> Tensor:
        layouts[path] = sorted(range(inputs.ndim), key=lambda dim: -inputs.stride()[dim])
        return inputs

    with torch.autograd.graph.saved_tensors_hooks(note_size, lambda x: x):
        plain_step(model, batch, 0, note_layout)
    if python_state_of(model) != before:
        raise NotStackable("training_step changes the module's attributes")
    activations = sum(size for address, size in kept.items() if address not in weights)
    return Probe(layouts, activations, data_draws)
