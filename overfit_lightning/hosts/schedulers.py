"""What a Trainer's learning-rate schedulers are going to do."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from overfit_lightning.curves.plan import Plan
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.measure.extra_pass import ExtraPass
from overfit_lightning.engine.rate_plan import MainGroup, Paced, plan_without_rates, with_rates
from overfit_lightning.hosts import internals


def main_group(trainer: Trainer) -> MainGroup | None:
    return MainGroup.among([x.scheduler.optimizer for x in _planned(trainer)] or trainer.optimizers)


def possible_plans(trainer: Trainer, host: Host) -> list[Plan]:
    configs: list[Any] = trainer.lr_scheduler_configs
    settings = [[(x.scheduler, x.interval, x.frequency) for x in configs]]
    if not trainer.lightning_module.automatic_optimization:
        # The module steps them itself, and only the rates that follow will tell how often.
        settings = [[(x.scheduler, each, 1) for x in configs] for each in ("epoch", "step")]
    own = [(x, "epoch", 1) for x, monitor in host.plateau_schedulers() if monitor is None]
    paced = [_paced(host, *x) for x in settings[0] + own]
    bare, plans = plan_without_rates(host.run_length(), paced, host.model), []
    shared = [trainer, *vars(trainer).values(), *host.model.modules(), *trainer.optimizers]
    for setting in settings if _planned(trainer) else ():
        if host.steps.obstacle():  # nothing could be undone, so none of the module's hooks is run
            plans.append(with_rates(bare, [_paced(host, *x) for x in setting], shared))
            continue
        extra = ExtraPass(host)
        with suppress(NotIsolatedError), extra.isolated(), internals.movable_clock(trainer) as move:
            paced = [
                replace(_paced(host, *x), step=_stepper(trainer, host, move, *x[1:]))
                for x in setting
            ]
            read = partial(with_rates, bare, paced, shared)
            plans.append(extra.run_fenced("the scheduler could not be stepped", read))
    return [*plans, bare]


def _planned(trainer: Trainer) -> list[Any]:
    configs = trainer.lr_scheduler_configs
    return [x for x in configs if not isinstance(x.scheduler, ReduceLROnPlateau)]


def _paced(host: Host, scheduler: Any, interval: Any, frequency: int) -> Paced:
    length, done = host.run_length(), host.steps_done
    if interval == "epoch":
        # Its count moves on with an epoch's last batch, before the Trainer's does.
        done = host.epoch if math.isinf(length.batches) else int(done // length.steps_per_pass)
    return Paced.of(scheduler, interval, frequency, length, done)


def _stepper(
    trainer: Trainer,
    host: Host,
    move_clock: Callable[[int, int], None],
    interval: str,
    frequency: int,
) -> Callable[[Any, int], None]:
    """A hook or a schedule's function may read the module's epoch or step."""
    module, per_epoch = trainer.lightning_module, int(host.run_length().steps_per_pass)

    def step(scheduler: Any, number: int) -> None:
        steps = number * frequency * (per_epoch if interval == "epoch" else 1)
        move_clock((steps - 1) // per_epoch, steps)
        if module.automatic_optimization:
            module.lr_scheduler_step(scheduler, None)
        else:
            scheduler.step()

    return step
