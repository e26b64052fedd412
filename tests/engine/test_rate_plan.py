"""The planned learning rates, against those that real fits go on to use."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim import lr_scheduler as schedulers

import overfit_lightning as ol
from overfit_lightning.engine.rate_plan import Paced, with_rates
from overfit_lightning.rules import Patience, Plan
from tests.support.tiny import Net, fit


class Halving(schedulers.LRScheduler):
    """Builds on the rate before, and keeps state of its own."""

    def __init__(self, optimizer):
        self.seen = []
        super().__init__(optimizer)

    def get_lr(self):
        self.seen.append(self.last_epoch)
        return [x["lr"] / (1 + (len(self.seen) % 3 == 0)) for x in self.optimizer.param_groups]


class ByEpoch:
    """As timm's, which are told the epoch."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch // 4)

    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...


class Scheduled(Net):
    def __init__(self, make, script=None, **config):
        super().__init__(script)
        self.make, self.config, self.rates = make, config, {}

    def on_train_batch_start(self, batch, batch_idx):
        self.rates[self.current_epoch] = self.trainer.optimizers[0].param_groups[0]["lr"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        made = self.make(optimizer)
        return [optimizer], [{"scheduler": x, **self.config} for x in np.atleast_1d(made)]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(*[self.current_epoch + 1] * isinstance(scheduler, ByEpoch))


def warm_then_cosine(optimizer):
    phases = schedulers.LinearLR(optimizer, 0.1, 1, 4), schedulers.CosineAnnealingLR(optimizer, 8)
    return schedulers.SequentialLR(optimizer, phases, [4])


def watched(module, *callbacks, **options):
    stopper = ol.DivergenceEarlyStopping(rule=Patience(99), restore_best_weights=False)
    torch.manual_seed(0)
    fit(module, stopper, *callbacks, **{"max_epochs": 12} | options)
    return stopper


@pytest.mark.parametrize(
    ("make", "config", "options"),
    [
        (lambda o: schedulers.StepLR(o, 3), {"frequency": 2}, {}),
        (
            lambda o: schedulers.ExponentialLR(o, 0.9),
            {"interval": "step"},
            {"accumulate_grad_batches": 3},
        ),
        (lambda o: schedulers.OneCycleLR(o, 0.1, 48), {"interval": "step"}, {}),
        (lambda o: schedulers.CosineAnnealingWarmRestarts(o, 5, 2), {"interval": "step"}, {}),
        (lambda o: schedulers.MultiplicativeLR(o, lambda epoch: 0.5), {}, {}),
        (lambda o: [schedulers.LinearLR(o, 0.1, 1, 4), schedulers.StepLR(o, 5)], {}, {}),
        (warm_then_cosine, {}, {}),
        (Halving, {}, {}),
        (ByEpoch, {}, {}),
    ],
)
def test_planned_rates_are_those_that_training_then_uses(make, config, options):
    module, plain = (Scheduled(make, **config) for _ in range(2))
    plain.load_state_dict(module.state_dict())
    stopper = watched(module, **options)
    torch.manual_seed(0)
    fit(plain, max_epochs=12, **options)
    assert stopper.plan.rates == pytest.approx([*plain.rates.values()])
    assert stopper.history.rates == [*plain.rates.values()]
    assert torch.equal(module.net[0].weight, plain.net[0].weight)


def test_stepping_the_copy_leaves_no_trace():
    def run(*callbacks):
        calls = []
        random.seed(0)

        def factor(epoch):
            calls.append(epoch)
            return random.uniform(0.5, 1)

        fit(module := Scheduled(lambda o: schedulers.LambdaLR(o, factor)), *callbacks, max_epochs=4)
        return calls, module.rates

    assert run(ol.DivergenceEarlyStopping()) == run()


@pytest.mark.parametrize("every_batch", [False, True])
def test_under_manual_optimization_the_rates_show_how_often_it_steps(every_batch):
    class Manual(Scheduled):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            self.optimizers().step()
            if every_batch or self.trainer.is_last_batch:
                self.lr_schedulers().step()
            return loss

    module = Manual(lambda o: schedulers.LinearLR(o, 0.1, 1, 20))
    module.automatic_optimization = False
    assert watched(module).plan.rates == pytest.approx([*module.rates.values()])


@pytest.mark.parametrize(
    ("clock", "interval"), [("current_epoch", "epoch"), ("global_step", "step")]
)
def test_a_schedule_that_reads_the_modules_clock(clock, interval):
    def make(optimizer):
        return schedulers.LambdaLR(optimizer, lambda _: 0.9 ** getattr(module, clock))

    module = Scheduled(make, interval=interval)
    assert watched(module).plan.rates == pytest.approx([*module.rates.values()])


def test_a_schedule_that_thaws_a_layer_does_so_on_time():
    def factor(epoch):
        module.net[0].requires_grad_(epoch >= 5)
        return 1

    module = Scheduled(lambda o: schedulers.LambdaLR(o, factor))
    before = module.net[0].weight.clone()
    fit(module, ol.DivergenceEarlyStopping(restore_best_weights=False), max_epochs=9, max_steps=4)
    assert torch.equal(module.net[0].weight, before)


def test_the_group_with_the_most_weights_stands_for_the_fit():
    small, large = (torch.optim.SGD([nn.Parameter(torch.zeros(n))], 0.1) for n in (1, 9))
    paced = [Paced(schedulers.StepLR(x, n), 1) for x, n in ((small, 3), (large, 8))]
    assert with_rates(Plan(10), paced, []).next_drop(0) == 8


def test_rates_that_the_run_does_not_follow_are_dropped():
    def factor(_):
        return 0.5 ** len(module.rates)

    module = Scheduled(lambda o: schedulers.LambdaLR(o, factor))
    assert not watched(module).plan.rates


def test_a_warm_up_without_a_scheduler_is_waited_out():
    class Warming(Net):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 1e-4 * min(self.current_epoch, 40)

    stopper = ol.DivergenceEarlyStopping()
    script = [2.0, 1.2, *np.linspace(1, 2, 38), 0.5, 0.6]
    fit(Warming(script), stopper, max_epochs=60, limit_val_batches=1)
    assert stopper.best_score == 0.5


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_a_resumed_run_has_the_same_plan(interval):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=10, save_top_k=-1)
    whole = watched(Scheduled(Halving, interval=interval), saver, enable_checkpointing=True)
    for step in (10, 20):
        resumed = watched(Scheduled(Halving, interval=interval), ckpt_path=f"step={step}.ckpt")
        assert resumed.plan == whole.plan


def test_steps_and_batchnorm_are_in_the_plan():
    module = Net()
    module.net.append(nn.BatchNorm1d(module.net[-1].out_features, momentum=0.01))
    plan = watched(module, max_epochs=2).plan
    assert (plan.budget, plan.steps_per_check, plan.norm_memory) == (2, 4, 25)


def test_a_late_drop_among_millions_of_steps():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.1)
    paced = Paced(schedulers.MultiStepLR(optimizer, [6_000_000]), per_check=100_000)
    assert with_rates(Plan(100), [paced], []).next_drop(0) == 60
