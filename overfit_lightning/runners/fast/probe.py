"""What a spare module's first steps show about the ways in which its job can be run."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from overfit_lightning.engine.layers import evaluating
from overfit_lightning.engine.measure.train_sample import copied
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.plain_step import plain_step, with_dropout
from overfit_lightning.runners.fast.python_state import NotStackable, python_state_of
from overfit_lightning.runners.fast.steps import has_separate_weights
from overfit_lightning.runners.trial import attempt, step_of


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


def needs_global_randomness(spare: Member) -> bool:
    """For anything but its dropout layers' masks, even if it puts the streams back afterwards."""
    model, batch = spare.model, spare.first_batch()[0]
    in_backward = Counter[bool]()

    def note_call(_path: str, inputs: Tensor) -> Tensor:
        # Activation checkpointing draws the masks again, from where the global stream stood.
        in_backward[torch._C._current_graph_task_id() != -1] += 1
        return inputs

    with _Draws() as draws:
        plain_step(model, batch, 0, note_call)
        with evaluating(model), with_dropout(model, note_call), torch.no_grad():
            attempt(step_of(model, "validation_step"), copied(batch), 0)
    return draws.has_drawn or in_backward[True] > 0


class _Draws(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attention is marked so whatever its rate, and draws through other operations if it does.
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func)
        self.has_drawn |= is_random
        return func(*args, **kwargs or {})
