"""Reads from a fit's schedulers what the learning rate is going to do."""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.optim import lr_scheduler as schedulers

from overfit_lightning.curves.plan import Plan
from overfit_lightning.engine.run_length import RunLength

_EVERY_CHECK_UP_TO, _LATER_SAMPLES = 256, 256
_CHECKS_WITHOUT_BUDGET = 100_000
# These give the rate from the count alone. Most others build on the rate before.
_STATELESS = (schedulers.LambdaLR, schedulers.OneCycleLR, schedulers.CyclicLR)


def plan_of(length: RunLength, configs: Iterable[Any]) -> Plan:
    """The plan, with the rates of the first scheduler whose future can be read.

    Each of ``configs`` has a ``scheduler``, which steps every ``frequency`` of its ``interval``.
    """
    budget, batches = length.planned_checks or None, length.batches_per_check
    rates: list[float] = []
    checks, plateau_wait = _checks_to_sample(budget), 0
    for config in configs:
        unit = length.accumulation if config.interval == "step" else length.batches
        ticks_per_check = (batches / unit if batches != unit else 1) / config.frequency
        scheduler: Any = config.scheduler
        if isinstance(scheduler, schedulers.ReduceLROnPlateau):
            known = 0 < ticks_per_check < math.inf
            wait = scheduler.patience + scheduler.cooldown + 1
            plateau_wait = max(plateau_wait, math.ceil(wait / ticks_per_check) if known else wait)
        elif not rates and 0 < ticks_per_check < math.inf:
            ticks = [
                max(math.ceil((check + 1) * ticks_per_check - 1e-9) - 1, 0) for check in checks
            ]
            rates = _rates(scheduler, ticks)
    return Plan(budget, rates, checks[: len(rates)], plateau_wait)


def _checks_to_sample(budget: int | None) -> list[int]:
    last = (budget or _CHECKS_WITHOUT_BUDGET) - 1
    later = np.geomspace(min(_EVERY_CHECK_UP_TO, last) or 1, last or 1, _LATER_SAMPLES).round()
    return sorted({*range(min(_EVERY_CHECK_UP_TO, last + 1)), *(min(int(x), last) for x in later)})


def _rates(scheduler: Any, ticks: list[int]) -> list[float]:
    rates = []
    try:
        for tick in ticks:
            rates.append(_rate_at(scheduler, tick))
    except Exception:  # an unknown kind, or a user's function asked about more than it covers
        return rates
    return rates


def _rate_at(scheduler: Any, tick: int) -> float:
    if isinstance(scheduler, schedulers.SequentialLR):
        phase = bisect_right(scheduler._milestones, tick)
        start = scheduler._milestones[phase - 1] if phase else 0
        return _rate_at(scheduler._schedulers[phase], tick - start)
    if isinstance(scheduler, schedulers.ChainedScheduler):
        parts: list[Any] = list(scheduler._schedulers)
        return math.prod(_rate_at(part, tick) / float(part.base_lrs[0]) for part in parts)
    # A copy with groups of its own, since the cyclic kinds also write the momentum.
    probe = copy.copy(scheduler)
    probe.optimizer = copy.copy(scheduler.optimizer)
    probe.optimizer.param_groups = [dict(group) for group in scheduler.optimizer.param_groups]
    probe.last_epoch, probe._get_lr_called_within_step = tick, True
    rates = probe.get_lr() if type(scheduler) in _STATELESS else probe._get_closed_form_lr()
    return float(max(rates))
