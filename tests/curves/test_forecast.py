"""The default rule, on curves and with the learning-rate schedulers of real Trainers."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler as schedulers

import overfit_lightning as ol
from overfit_lightning.rules import Forecast, Patience, Plan
from scripts.fitting import stopping_scores
from scripts.fitting.curve_sets import read_curves
from tests.support.tiny import Net, fit

CURVES = read_curves([])


def converging(checks, pace=5, noise=0.0, seed=0):
    time = np.arange(checks)
    jitter = np.random.default_rng(seed).normal(0, noise, checks)
    return ol.History(0.3 + np.exp(-time / pace), (0.5 + np.exp(-time / pace)) * (1 + jitter))


@pytest.mark.parametrize("family", ["regression", "step", "fine_tuning"])
def test_shipped_weights_beat_patience_on_the_curves_they_were_fitted_to(family):
    curves = [curve for curve in CURVES if curve.family == family]
    stops = [ol.replay(curve.history(), budget=len(curve.val)) for curve in curves]
    cost, regret = stopping_scores.score(curves, stops)
    frontier = stopping_scores.Frontier(curves)
    assert regret <= min(frontier.regret_at(cost), max(frontier.patience(20)[1], 0.003))


def test_the_benchmarks_patience_is_the_packages():
    for curve in CURVES[::150]:
        stops = stopping_scores.patience_stops(curve)
        assert stops[9] == ol.replay(curve.history(), Patience(10))
        assert stops[604] == ol.replay(curve.history(), Patience(5, 0.01, relative=True))


@settings(max_examples=25)
@given(
    st.sampled_from([x for x in CURVES if x.mode == "min"]), st.floats(1e-12, 1e12), st.booleans()
)
def test_scale_changes_neither_stop_nor_verdict(curve, factor, knows_budget):
    plain = curve.history(150)
    scaled = ol.History.from_dict(
        plain.to_dict()
        | {x: np.array(getattr(plain, x)) * factor for x in ("train", "val", "running")}
    )
    budget = len(plain) if knows_budget else None
    assert ol.replay(scaled, budget=budget) == ol.replay(plain, budget=budget)
    assert ol.diagnose(scaled).verdict == ol.diagnose(plain).verdict


def test_a_looser_tolerance_never_stops_later():
    for curve in CURVES[::60]:
        stops = [ol.replay(curve.history(200), Forecast(x)) for x in (0.02, 0.002, 0.0002)]
        assert stops == sorted(stops)


@pytest.mark.parametrize("budget", [None, 1000, 10**9])
@pytest.mark.parametrize("noise", [0, 0.005])
def test_stops_a_converged_run_whatever_the_budget(budget, noise):
    assert 20 < ol.replay(converging(1000, noise=noise), budget=budget) < 400


def test_ten_checks_or_a_hundred_thousand():
    short = ol.History(0.5 ** np.arange(10), [0.5, 0.4, 0.45, 0.52, 0.6, 0.66, 0.7, 0.75, 0.8, 0.8])
    assert ol.replay(short, budget=10) < 8
    long = converging(100_000, pace=1500, noise=0.001)
    stop = ol.replay(long, budget=100_000)
    assert stop < 50_000
    assert min(long.val[:stop]) < 1.01 * long.best_value


def test_accuracy():
    time = np.arange(300)
    val = 0.9 - 0.5 * np.exp(-time / 8) + np.random.default_rng(0).normal(0, 0.002, 300)
    stop = ol.replay(ol.History(1 - 0.6 * np.exp(-time / 12), val, mode="max"), budget=300)
    assert stop < 200
    assert val[:stop].max() > 0.995 * val.max()


@pytest.mark.parametrize("budget", [None, 200])
@pytest.mark.parametrize("noise", [0, 0.002, 0.02])
def test_waits_on_a_plateau_before_learning_starts(noise, budget):
    shape = 0.4 + 1.9 * np.exp(-np.clip(np.arange(200) - 70, 0, None) / 10)
    for seed in range(10):
        train, val = shape * (1 + np.random.default_rng(seed).normal(0, noise, (2, 200)))
        assert ol.replay(ol.History(train, val), budget=budget) > 100


def test_gives_up_on_a_run_that_never_learns():
    for noise in (0, 0.05):
        train, val = 1 + np.random.default_rng(0).normal(0, noise, (2, 5000))
        assert ol.replay(ol.History(train, val)) < 2000


def scheduled(script, make_scheduler=None, **config):
    class Scheduled(Net):
        rates = ()

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.rates += (self.trainer.optimizers[0].param_groups[0]["lr"],)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            if make_scheduler is None:
                return optimizer
            return [optimizer], [{"scheduler": make_scheduler(optimizer), **config}]

    return Scheduled(script)


def stop_of(module, epochs=100):
    stopper = ol.DivergenceEarlyStopping()
    fit(module, stopper, max_epochs=epochs, limit_val_batches=1)
    last = ol.replay(stopper.history, plan=stopper.plan)
    assert last == len(stopper.history) - 1
    return last, stopper


LEVEL = [2.0, 1.2, 1.0] + [1.001] * 57


def test_waits_for_a_drop_in_the_learning_rate():
    script = [*LEVEL, 0.8, 0.7, 0.701]
    assert stop_of(scheduled(script))[0] < 59
    stop, stopper = stop_of(scheduled(script, lambda o: schedulers.MultiStepLR(o, [60])))
    assert 61 < stop < 99
    assert stopper.best_score == pytest.approx(0.7)


def test_does_not_wait_for_one_while_overfitting():
    script = [2.0, 1.2, *np.linspace(1, 4, 98)]
    stop, stopper = stop_of(scheduled(script, lambda o: schedulers.MultiStepLR(o, [60])))
    assert stop < 30
    assert re.search(r"diverged.*forecast of further gain is [\d.]+%", stopper.reason)


def test_waits_out_a_warm_up():
    script = [2.0, 1.2, *np.linspace(1, 2, 38), 0.5, 0.6]
    assert stop_of(scheduled(script))[0] < 39
    warming = scheduled(script, lambda o: schedulers.LinearLR(o, 0.1, 1, 160), interval="step")
    assert stop_of(warming)[1].best_score == 0.5


def test_leaves_reduce_on_plateau_time_to_act():
    def reducer(optimizer):
        return schedulers.ReduceLROnPlateau(optimizer, patience=55)

    module = scheduled(LEVEL, reducer, monitor="val_loss")
    assert stop_of(module)[0] < 99
    assert module.rates[-3:] == pytest.approx([0.01] * 3)


def warm_then_cosine(optimizer):
    phases = schedulers.LinearLR(optimizer, 0.1, 1, 4), schedulers.CosineAnnealingLR(optimizer, 8)
    return schedulers.SequentialLR(optimizer, phases, [4])


@pytest.mark.parametrize(
    ("make_scheduler", "interval"),
    [
        (lambda o: schedulers.StepLR(o, 3), "epoch"),
        (lambda o: schedulers.ExponentialLR(o, 0.9), "step"),
        (lambda o: schedulers.LambdaLR(o, lambda step: min(step / 8, 1)), "step"),
        (lambda o: schedulers.OneCycleLR(o, 0.1, 48), "step"),
        (warm_then_cosine, "epoch"),
    ],
)
def test_planned_rates_are_those_that_training_then_uses(make_scheduler, interval):
    modules = [scheduled(None, make_scheduler, interval=interval) for _ in range(2)]
    stopper = ol.DivergenceEarlyStopping(warmup=12, restore_best_weights=False)
    for module, callbacks in zip(modules, ([stopper], []), strict=True):
        torch.manual_seed(0)
        fit(module, *callbacks, max_epochs=12)
    assert stopper.plan.rates == pytest.approx(modules[0].rates)
    assert torch.equal(modules[0].net[0].weight, modules[1].net[0].weight)


def test_a_scheduler_that_cannot_be_read_is_left_out():
    module = scheduled(None, lambda o: schedulers.MultiplicativeLR(o, lambda epoch: 0.5))
    assert stop_of(module, epochs=3)[1].plan == Plan(3, [], [])


def test_an_endless_run_stops():
    assert stop_of(scheduled(LEVEL), epochs=-1)[0] < 200


def test_stops_when_both_sides_keep_rising():
    rising = np.linspace(1, 21, 200)
    assert ol.replay(ol.History(rising, rising)) < 30
