"""The default rule, on curves and with the learning-rate schedulers of real Trainers."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler as schedulers

import overfit_lightning as ol
from overfit_lightning.curves.rule_runner import RuleRunner
from overfit_lightning.rules import Forecast, Patience, Plan
from scripts.fitting import stopping_scores
from scripts.fitting.curve_sets import read_curves
from tests.support.tiny import Net, fit

CURVES = read_curves([])


def converging(checks, pace=5, noise=0.0, seed=0):
    time = np.arange(checks)
    jitter = np.random.default_rng(seed).normal(0, noise, checks)
    return ol.History(0.3 + np.exp(-time / pace), (0.5 + np.exp(-time / pace)) * (1 + jitter))


@pytest.mark.parametrize("family", ["regression", "step", "recurrent", "batchnorm_series"])
def test_shipped_weights_beat_patience_on_the_curves_they_were_fitted_to(family):
    curves = [curve for curve in CURVES if curve.family == family]
    stops = [ol.replay(curve.history(), plan=curve.plan) for curve in curves]
    cost, regret, ruined = stopping_scores.score(curves, stops)
    assert regret <= stopping_scores.Frontier(curves).regret_at(cost)
    assert ruined <= 0.05


def test_a_replay_stops_where_the_rule_does_check_by_check():
    for curve in CURVES[::97]:
        history = curve.history(300)
        runner = RuleRunner(None, history)
        stops = (x for x in range(len(history)) if runner.add(history.check_at(x), curve.plan))
        assert ol.replay(history, plan=curve.plan) == next(stops, len(history) - 1)


@pytest.mark.parametrize("budget", [None, 600])
@pytest.mark.parametrize("seed", range(3))
def test_outlasts_a_spiky_hump_early_in_a_long_run(seed, budget):
    time, random = np.arange(600), np.random.default_rng(seed)
    hump = 1 + 20 * (1 - np.exp(-((time / 6) ** 2))) * np.exp(-time / 40)
    spikes = np.exp(random.normal(0, 0.6, 600) * np.minimum(time / 8, 1))
    val = (0.02 + np.exp(-time / 80)) * hump * spikes
    stop = ol.replay(ol.History(0.003 + np.exp(-time / 30), val), budget=budget)
    assert val[: stop + 1].min() < 0.1 * val[0]


def turning(checks=300):
    time = np.arange(checks)
    return 0.1 + np.exp(-time / 10), 0.4 + 0.6 * np.exp(-time / 3) + 0.3 * time / (time + 30)


def test_waits_for_batchnorm_and_for_the_first_steps():
    history = ol.History(*turning())
    assert ol.replay(history, plan=Plan(300, steps_per_check=50)) < 40
    assert ol.replay(history, plan=Plan(300, steps_per_check=50, norm_memory=20)) >= 119
    assert ol.replay(history, plan=Plan(300, steps_per_check=1)) >= 74


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "rates", [[1] * 80 + [0.1] * 20, np.minimum(1, np.arange(100, 0, -1) / 20)]
)
def test_a_noisy_level_run_waits_for_its_decay_even_after_a_lucky_check(rates, seed):
    random = np.random.default_rng(seed)
    train, val = (0.1 + np.array(rates)) * np.exp(random.normal(0, [[0.03], [0.1]], (2, 100)))
    train[:3], val[:4] = [6, 3, 1.5], [5, 2, 1.5, 0.7]
    plan = Plan(100, list(rates), steps_per_check=8)
    assert val[: ol.replay(ol.History(train, val), plan=plan) + 1].min() < 1.5 * val.min()


def test_a_run_that_it_stops_is_not_called_improving():
    for curve in CURVES[::25]:
        if (stop := ol.replay(curve.history(), plan=curve.plan)) < len(curve.val) - 1:
            assert ol.diagnose(curve.history(stop + 1)).verdict != "improving"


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


def test_waits_for_the_cycle_after_a_restart():
    script = [2.0, 1.2, 1.0, *[0.9] * 17, *[0.899] * 10, *np.linspace(0.93, 0.92, 38), 0.8, 0.81]
    assert stop_of(scheduled(script))[0] < 68
    restarts = scheduled(script, lambda o: schedulers.CosineAnnealingWarmRestarts(o, 10, 2))
    assert stop_of(restarts)[1].best_score == pytest.approx(0.8)


def test_an_endless_run_stops():
    assert stop_of(scheduled(LEVEL), epochs=-1)[0] < 200


def test_stops_when_both_sides_keep_rising():
    rising = np.linspace(1, 21, 200)
    assert ol.replay(ol.History(rising, rising)) < 30
