"""Finds out what the learning rate is going to do, by stepping copies of a fit's schedulers."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from overfit_lightning.curves.plan import Plan
from overfit_lightning.engine.run_length import Interval, RunLength

_EVERY_CHECK_UP_TO, _LATER_SAMPLES = 1000, 256
_CHECKS_WITHOUT_BUDGET = 2000
# A step takes about 10 microseconds.
_QUICK_WALK, _LONGEST_WALK = 20_000, 1_000_000


@dataclass(frozen=True)
class Paced:
    """A scheduler that steps ``per_check`` times from check to check, and has ``done`` so far.

    Attributes:
        step: Has a copy of it take the step of that number, counted from 1, as the loop would.
    """

    scheduler: Any
    per_check: float
    done: int = 0
    step: Callable[[Any, int], None] = lambda scheduler, _: scheduler.step()

    @classmethod
    def of(
        cls, scheduler: Any, interval: Interval, frequency: int, length: RunLength, done: int
    ) -> "Paced":
        """``done`` is in units of the interval."""
        unit = length.accumulation if interval == "step" else length.batches
        batches = length.batches_per_check
        if interval == "step" and length.batches <= batches < math.inf:
            # An epoch ends with a step, even on fewer batches than usual.
            batches *= length.steps_per_pass * unit / length.batches
        per_check = (batches / unit if batches != unit else 1) / frequency
        return cls(scheduler, per_check, done // frequency)

    def steps_before(self, check: int) -> int:
        """Its steps before the last optimiser step that leads up to this check."""
        return max(math.ceil((check + 1) * self.per_check - 1e-9) - 1, 0)


def plan_without_rates(length: RunLength, schedulers: Iterable[Paced], model: nn.Module) -> Plan:
    waits = [
        math.ceil((x.scheduler.patience + x.scheduler.cooldown + 1) / _finite_or(x.per_check, 1))
        for x in schedulers
        if isinstance(x.scheduler, ReduceLROnPlateau)
    ]
    steps = _finite_or(length.batches_per_check / length.accumulation, 0)
    momenta = [
        layer.momentum
        for layer in model.modules()
        if isinstance(layer, _NormBase)
        and layer.training
        and layer.track_running_stats
        and layer.momentum
    ]
    memory = 1 / (min(momenta) * length.batches_per_check) if momenta and steps else 0.0
    return Plan(length.planned_checks or None, (), (), max(waits, default=0), steps, memory)


def with_rates(plan: Plan, schedulers: Iterable[Paced], not_to_copy: Iterable[Any]) -> Plan:
    """The plan with the rates still to come, as far as they can be found out.

    They are those of the main group among the optimisers that have a scheduler. The copies share
    ``not_to_copy`` with the fit, and whatever their functions refer to.
    """
    planned = [
        x
        for x in schedulers
        if not isinstance(x.scheduler, ReduceLROnPlateau) and _finite_or(x.per_check, 0)
    ]
    if (main := MainGroup.among(x.scheduler.optimizer for x in planned)) is None:
        return plan
    planned = [x for x in planned if x.scheduler.optimizer is main.optimizer]
    checks = [
        check
        for check in _checks_to_sample(plan.budget)
        if all(x.steps_before(check) >= x.done for x in planned)
    ]
    read = partial(_rates, planned, main.position, checks, list(not_to_copy))
    rates = read(_QUICK_WALK)
    if len(rates) < len(checks):
        jumped = read(None)
        if len(jumped) > len(rates) and np.allclose(jumped[: len(rates)], rates, 1e-3, 0):
            rates = jumped
        elif plan.budget:
            rates = read(_LONGEST_WALK)
    # A scheduler that could not take one step has told nothing.
    count = len(rates) if len(rates) > 1 else 0
    return replace(plan, rates=rates[:count], rate_checks=checks[:count])


class MainGroup(NamedTuple):
    """The parameter group whose learning rate stands for the fit's."""

    optimizer: Optimizer
    position: int

    @classmethod
    def among(cls, optimizers: Iterable[Optimizer]) -> "MainGroup | None":
        """The one that trains the most weights."""

        def size(group: MainGroup) -> int:
            weights = group.optimizer.param_groups[group.position]["params"]
            return sum(
                x.numel() for x in weights if x.requires_grad and not nn.parameter.is_lazy(x)
            )

        groups = (cls(x, at) for x in optimizers for at in range(len(x.param_groups)))
        return max(groups, key=size, default=None)

    def rate(self) -> Tensor | float:
        """Reading a tensor would make a GPU wait, so that is left to the caller."""
        groups = self.optimizer.param_groups
        rate = groups[self.position].get("lr") if self.position < len(groups) else None
        return rate.clone() if isinstance(rate, Tensor) else math.nan if rate is None else rate


def _checks_to_sample(budget: int | None) -> list[int]:
    last = (budget or _CHECKS_WITHOUT_BUDGET) - 1
    later = np.geomspace(min(_EVERY_CHECK_UP_TO, last) or 1, last or 1, _LATER_SAMPLES).round()
    return sorted({*range(min(_EVERY_CHECK_UP_TO, last + 1)), *(min(int(x), last) for x in later)})


def _rates(
    planned: Sequence[Paced],
    group: int,
    checks: list[int],
    shared: list[Any],
    most_steps: int | None,
) -> list[float]:
    """Step the copies one step at a time or, without ``most_steps``, straight to each check."""
    rates: list[float] = []
    # Any scheduler may refuse to be copied, or to go as far or in this way.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        copies, optimizer = _copies(planned, shared)
        done = [x.done for x in planned]
        for check in checks:
            for at, (paced, scheduler) in enumerate(zip(planned, copies, strict=True)):
                due = paced.steps_before(check)
                if most_steps is None and due > done[at]:
                    scheduler.step(due)
                elif most_steps and due - paced.done > most_steps:
                    return rates
                else:
                    for number in range(done[at], due):
                        paced.step(scheduler, number + 1)
                done[at] = due
            rates.append(float(MainGroup(optimizer, group).rate()))
    return rates


def _copies(planned: Sequence[Paced], shared: list[Any]) -> tuple[list[Any], Optimizer]:
    """The schedulers, on an optimiser that has groups of its own and no state."""
    original = planned[0].scheduler.optimizer
    weights = (weight for group in original.param_groups for weight in group["params"])
    memo: dict[int, Any] = {id(x): x for x in (*shared, *weights)}
    optimizer = memo[id(original)] = Optimizer.__new__(Optimizer)
    optimizer.defaults, optimizer.state = dict(original.defaults), defaultdict(dict)
    optimizer.param_groups = copy.deepcopy(original.param_groups, memo)
    return copy.deepcopy([x.scheduler for x in planned], memo), optimizer


def _finite_or(amount: float, otherwise: float) -> float:
    return amount if 0 < amount < math.inf else otherwise
