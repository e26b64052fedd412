"""One job in the fast loop: its model, optimiser, batches and stopper."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
from overfit_lightning.curves import names
from overfit_lightning.curves.history import History
from overfit_lightning.curves.rule_runner import RuleRunner
from overfit_lightning.engine.measure.metric_choice import MetricChoice, choose_scored
from overfit_lightning.engine.measure.step_values import BatchMean
from overfit_lightning.engine.rate_plan import plan_of
from overfit_lightning.engine.run_length import RunLength
from overfit_lightning.engine.weights.copies import copy_weights, exchange_weights
from overfit_lightning.engine.weights.shards import Weights
from overfit_lightning.hosts.internals import configure_optimization
from overfit_lightning.hosts.stand_in import NotServed, StandIn
from overfit_lightning.hosts.steps import takes_index
from overfit_lightning.runners.fast.allow_list import refuse_module, refuse_optimization
from overfit_lightning.runners.fast.tally import Tallied
from overfit_lightning.runners.job import Job
from overfit_lightning.runners.needs import needs_validation
from overfit_lightning.runners.setup import Setup


@dataclass(frozen=True)
class RandomState:
    """The global random streams, so that jobs can take turns with them."""

    python: Any
    numpy: Any
    torch: Tensor

    @classmethod
    def now(cls) -> "RandomState":
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state())

    def resume(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)

    def key(self) -> tuple[Any, ...]:
        _, words, *position = self.numpy
        return self.python, words.tobytes(), *position, self.torch.numpy().tobytes()


class Member:
    """Built as a Trainer would find the job at its first step. Raises ``NotServed`` otherwise."""

    def __init__(self, setup: Setup, job: Job, device: torch.device) -> None:
        self.job, self.options = job, setup.trainer_options(job)
        self.model = setup.build(job)
        if reason := refuse_module(self.model):
            raise NotServed(reason)
        self.model.to(device)
        callbacks = self.options["callbacks"]
        self.validates = needs_validation(self.model, callbacks, setup.validation_size)
        self.train_rows, self.stop_rows = setup.fit_rows(job, self.validates)
        self.loader = setup.train_loader(job, self.train_rows, self.model)
        self.clock = StandIn(self.options["max_epochs"], len(self.loader))
        self.model.trainer = self.clock
        optimizers, self.schedulers = configure_optimization(self.model)
        if reason := refuse_optimization(optimizers, self.schedulers):
            raise NotServed(reason)
        self.optimizer = optimizers[0]
        self.stopper = Stopper(callbacks[0], self) if callbacks else None
        self.random_state = RandomState.now()
        self.epochs, self.reseeds = 0, True

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.loader.sampler, "set_epoch"):
            self.loader.sampler.set_epoch(epoch)

    def step_schedulers(self, interval: str, done: int, scores: dict[str, float] | None) -> None:
        """Plateau schedulers step when there are ``scores``, and the others when not."""
        for config in self.schedulers:
            is_due = config.interval == interval and done % config.frequency == 0
            if not is_due or config.reduce_on_plateau != (scores is not None):
                continue
            if scores is None:
                config.scheduler.step()
            elif config.monitor in scores:
                config.scheduler.step(scores[config.monitor])
            else:
                raise NotServed(f"the scheduler's {config.monitor} is no validation metric")


class Stopper:
    """Makes the decisions of a ``DivergenceEarlyStopping`` for one member."""

    def __init__(self, settings: DivergenceEarlyStopping, member: Member) -> None:
        if not member.validates:
            raise NotServed("the stopper has no validation")
        self._settings, self._member = settings, member
        self.twin_of = None if names.is_whole_loss(settings.monitor or "loss") else settings.monitor
        self.loss, self.twin = BatchMean(), BatchMean()
        self._choice: MetricChoice | None = None
        self._best: Weights | None = None
        batches = len(member.loader)
        self._plan = plan_of(
            RunLength(member.clock.max_epochs, batches, batches), member.schedulers
        )

    def says_stop(self, validation: Tallied, clock: StandIn) -> bool:
        settings, scores = self._settings, validation.scores
        if self._choice is None:
            self._choice = choice = choose_scored(
                settings.monitor, settings.mode, scores, validation.returned, validation.modes
            )
            like = History(mode=choice.mode, name=choice.key, train_source="running")
            self._runner = RuleRunner(
                settings.rule, like, warmup=settings.warmup, check_finite=settings.check_finite
            )
        if self._choice.key not in scores:
            return False
        means = self.loss.training_mean(), self.twin.training_mean()
        check = self._choice.check(scores, *means, clock.global_step, clock.current_epoch)
        self.loss, self.twin = BatchMean(), BatchMean()
        reason, history = self._runner.add(check, self._plan), self._runner.history
        if settings.restore_best_weights and history.best_index == len(history) - 1:
            self._best = copy_weights(self._member.model)
        return bool(reason) and clock.current_epoch + 1 >= (
            self._member.options.get("min_epochs") or 0
        )

    def restore(self) -> None:
        if self._best is not None:
            exchange_weights(self._member.model, self._best)
            self._best = None


def step_of(module: Any, name: str) -> Callable[[Any, int], Any]:
    step = getattr(module, name)
    if takes_index(step):
        return step
    return lambda batch, index: step(batch)
