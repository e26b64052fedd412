"""What every regulariser is: a strength that can be set, and a way to be taken off."""

import math
from collections.abc import Callable

from torch.optim import Optimizer

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.patches import Patches


class Regularizer:
    """A subclass overrides the moments at which it acts.

    Attributes:
        name: Of its strength, in messages and charts.
        highest: The greatest valid strength.
        strength: ``None`` leaves the model as its author set it.
        own: The model's own values of the settings that it overwrites, by name.
        patches: Whatever is put here is undone when it is detached.
        makes_zeros: Whether it sets weights to exactly zero, as pruning does.
    """

    name = ""
    highest = math.inf
    makes_zeros = False

    def __init__(self) -> None:
        self.strength: float | None = None
        self.own: dict[str, float] = {}
        self.patches = Patches()

    def attach(self, host: Host, own: dict[str, float]) -> None:
        """Find what to act on. ``own`` is shared by all, and has each setting's first value."""

    def detach(self) -> None:
        self.patches.close()

    def is_stale(self, host: Host) -> bool:
        """Whether the fit has changed so that it has to be attached again."""
        return False

    def claims(self) -> set[str]:
        """The settings that no other regulariser may hold."""
        return set()

    def describe(self) -> str:
        """Words for what it acts on."""
        return ""

    def set_strength(self, strength: float | None) -> None:
        self.strength = strength

    def expect(self, levels: Callable[[], list[float]]) -> None:
        """Be told of a few strengths that will do, where each distinct one has a cost."""

    def start_epoch(self, host: Host) -> None: ...

    def start_batch(self) -> None: ...

    def before_step(self, host: Host, optimizer: Optimizer) -> None:
        """The gradients are ready, and the optimiser is about to step."""

    def after_batch(self, host: Host) -> None: ...

    def after_first_batch(self) -> list[str]:
        """Warnings about what it has seen the model do. It may also raise ``ValueError``."""
        return []
