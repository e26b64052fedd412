"""Runs the user's code to see what it does, and leaves no trace of that."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from overfit_lightning.engine.isolation import fence
from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.isolation.snapshot import Snapshot
from overfit_lightning.engine.layers import tensors_of
from overfit_lightning.engine.patches import Patches
from overfit_lightning.hosts.internals import attached
from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.hosts.stand_in import NotServed, StandIn
from overfit_lightning.hosts.steps import takes_index

CPU = torch.device("cpu")
# What a trial can end in. It then shows nothing, and the job itself reports any real error.
FAILURES = (Exception, NotServed)


@contextmanager
def undone(model: nn.Module, *others: Any, device: torch.device = CPU) -> Iterator[None]:
    """Raises ``NotIsolatedError`` if the code within would do what cannot be undone."""
    snapshot = Snapshot([model, *others], changing=tensors_of(model).values(), is_shallow=True)
    with (
        private_randomness(device),
        warnings.catch_warnings(action="ignore"),
        snapshot.restoring(),
        fence.silenced(),
        fence.raised(),
    ):
        yield


@contextmanager
def without_a_trainer(
    model: nn.Module, log: Callable[..., None] | None = None
) -> Iterator[StandIn]:
    stand_in = StandIn(100, 100)
    with Patches() as patches:
        if is_lightnings(model, "LightningModule"):
            patches.enter_context(attached(model, stand_in))
            patches.replace(model, "log", log or ignore)
        yield stand_in


def attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    """``None`` if it fails."""
    with suppress(*FAILURES):
        return work(*arguments)
    return None


def step_of(module: Any, name: str) -> Callable[[Any, int], Any]:
    step = getattr(module, name)
    if takes_index(step):
        return step
    return lambda batch, index: step(batch)


def ignore(*_: Any, **__: Any) -> None: ...
