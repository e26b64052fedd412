"""How far a fit is planned to go, in steps, epochs and checks."""

import math
from dataclasses import dataclass
from typing import Literal

Interval = Literal["epoch", "step"]


@dataclass(frozen=True)
class RunLength:
    """Whatever is unknown or unlimited is infinite here, and ``None`` in the results.

    Attributes:
        batches: In an epoch.
        accumulation: The batches in a step.
    """

    epoch_limit: float
    batches: float
    batches_per_check: float
    step_limit: float = math.inf
    accumulation: int = 1

    def planned(self, interval: Interval) -> int | None:
        per_epoch = self._steps_per_epoch
        if interval == "step":
            return _known(min(self.step_limit, self.epoch_limit * per_epoch))
        by_steps = self.step_limit / per_epoch if math.isfinite(per_epoch) else math.inf
        return _known(min(self.epoch_limit, by_steps))

    @property
    def planned_checks(self) -> int | None:
        batches = min(self.epoch_limit * self.batches, self.step_limit * self.accumulation)
        if math.isinf(batches) or math.isinf(self.batches_per_check):
            return None
        return math.floor(batches / self.batches_per_check + 1e-9)

    @property
    def limit(self) -> tuple[Interval, int] | None:
        """The limit that ends the run."""
        steps = self.planned("step")
        if steps is not None and steps >= self.step_limit:
            return "step", steps
        return ("epoch", int(self.epoch_limit)) if math.isfinite(self.epoch_limit) else None

    @property
    def steps_per_pass(self) -> float:
        """Steps in an epoch. A stream's is taken as a fiftieth of the run, or else as 100."""
        steps = self._steps_per_epoch
        return steps if math.isfinite(steps) else max((self.planned("step") or 5000) / 50, 1)

    @property
    def steps_per_decision(self) -> float:
        """An epoch, or a tenth of the run if that is shorter; on a stream at most 100 steps."""
        longest = 100 if math.isinf(self.batches) else math.inf
        return min(longest, self.steps_per_pass, max((self.planned("step") or math.inf) / 10, 1))

    @property
    def _steps_per_epoch(self) -> float:
        return _known(self.batches / self.accumulation) or math.inf


def _known(amount: float) -> int | None:
    return math.ceil(amount) if math.isfinite(amount) else None
