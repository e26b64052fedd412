"""One job in the fast loop: its model, optimiser, batches and stopper."""

from typing import Any

from overfit_lightning.engine.isolation.randomness import RandomStreams
from overfit_lightning.hosts.internals import configure_optimization
from overfit_lightning.hosts.stand_in import NotServed, StandIn
from overfit_lightning.runners.fast.allow_list import refuse_module, refuse_optimization
from overfit_lightning.runners.fast.steps import to_device
from overfit_lightning.runners.fast.stopper import Stopper
from overfit_lightning.runners.job import Job
from overfit_lightning.runners.setup import Setup


class Member:
    """Built as a Trainer would find the job at its first step. Raises ``NotServed`` otherwise."""

    def __init__(self, setup: Setup, job: Job) -> None:
        self.job, self.options = job, setup.trainer_options(job)
        self.model = setup.build(job)
        if reason := refuse_module(self.model):
            raise NotServed(reason)
        self.device = setup.device
        self.model.to(self.device)
        callbacks = self.options["callbacks"]
        self.validates = job.validates
        self.train_rows, self.stop_rows = setup.fit_rows(job, self.validates)
        self.loader = setup.train_loader(job, self.train_rows, self.model)
        self.clock = StandIn(self.options["max_epochs"], len(self.loader))
        self.model.trainer = self.clock
        optimizers, self.schedulers = configure_optimization(self.model)
        if reason := refuse_optimization(optimizers, self.schedulers):
            raise NotServed(reason)
        self.optimizer = optimizers[0]
        if callbacks and not self.validates:
            raise NotServed("the stopper has no validation")
        self.stopper = Stopper(callbacks[0], self) if callbacks else None
        self.random_state = RandomStreams.now(self.device)
        self.epochs, self.reseeds = 0, True

    def first_batch(self) -> tuple[Any, bool]:
        """And whether reading it draws random numbers."""
        self.random_state.resume()
        batch = to_device(next(iter(self.loader)), self.device)
        return batch, RandomStreams.now(self.device).key() != self.random_state.key()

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
