import json
import math

import numpy as np
import pytest
from scipy.signal import lfilter

import overfit_lightning as ol

T = np.arange(60)
FALLING = 0.2 + np.exp(-T / 6)
RUNS = {
    "too_short": (FALLING[:2], FALLING[:2]),
    "improving": (np.exp(-T / 60), 0.1 + np.exp(-T / 60)),
    "underfitting": (np.full(60, 2.3), np.full(60, 2.31)),
    "good_fit": (FALLING, FALLING + 0.02),
    "memorizing": (np.exp(-T / 20), FALLING + 0.3),
    "overfitting": (np.exp(-T / 10), FALLING + 0.01 * T),
    "diverged": (FALLING + 0.02 * T, FALLING + 0.02 * T),
}


@pytest.mark.parametrize("verdict", RUNS)
@pytest.mark.parametrize("factor", [1, 1e-8, 1e8])
def test_verdicts(verdict, factor):
    train, val = (factor * curve for curve in RUNS[verdict])
    diagnosis = ol.diagnose(ol.History(train, val))
    assert diagnosis.verdict == verdict
    assert (diagnosis.best_index, diagnosis.best_value) == (val.argmin(), val.min())
    assert diagnosis.advice in str(diagnosis)
    assert json.loads(json.dumps(diagnosis.to_dict()))["verdict"] == verdict


def test_scores_are_read_the_other_way_up():
    train, val = RUNS["overfitting"]
    assert ol.diagnose(ol.History(2 - train, 2 - val, mode="max")).verdict == "overfitting"


def test_non_finite_and_empty_runs():
    diagnosis = ol.diagnose(ol.History([2, 1, 1], [2, 1, math.nan]))
    assert (diagnosis.verdict, diagnosis.best_index) == ("diverged", 1)
    assert ol.diagnose(ol.History()).verdict == "too_short"
    assert ol.diagnose(ol.History(val=[math.nan])).best_value is None


def noisy(level, correlation, seed, checks=60):
    shocks = np.random.default_rng(seed).normal(0, 0.02, checks + 50)
    return level + lfilter([math.sqrt(1 - correlation**2)], [1, -correlation], shocks)[50:]


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_noise_rarely_passes_for_overfitting_even_when_asked_at_every_check(correlation):
    train, alarms = np.linspace(0.5, 0.1, 60), 0
    for seed in range(80):
        val = noisy(0.5, correlation, seed)
        verdicts = (ol.diagnose(ol.History(train[:n], val[:n])).verdict for n in range(61))
        alarms += "overfitting" in verdicts
    assert alarms <= 4


def test_a_rise_that_is_clear_of_noise_is_caught():
    shape = 1 + np.exp(-T / 4) + 0.18 * np.clip(T - 20, 0, None) / 40
    runs = (ol.History(np.exp(-T / 20), noisy(shape, 0, seed)) for seed in range(80))
    assert sum(ol.diagnose(run).verdict == "overfitting" for run in runs) >= 76


@pytest.mark.parametrize(
    "val",
    [
        [1.0, 0.6, 0.5, 0.55, 0.65, 0.8],
        [0.42, 0.35, 0.41, 0.5, 0.56],
        [0.3, 0.33, 0.37, 0.42, 0.45, 0.49, 0.52],
        [1.0, 0.8, 0.6, 0.5, 0.45, 0.47, 0.5, 0.55, 0.6, 0.66],
    ],
)
def test_short_runs_that_plainly_overfit(val):
    assert ol.diagnose(ol.History(0.9 * 0.6 ** np.arange(len(val)), val)).verdict == "overfitting"


def test_one_spike_at_the_end_is_not_overfitting():
    train, val = RUNS["good_fit"]
    assert ol.diagnose(ol.History(train, np.where(T == 59, 5, val))).verdict == "good_fit"


@pytest.mark.parametrize(
    ("references", "verdict", "number"),
    [
        ({}, "good_fit", "0.22"),
        ({"target": 0.25}, "good_fit", "0.22"),
        ({"target": 0.1}, "underfitting", "target 0.1"),
        ({"target": 0.21}, "memorizing", "0.2"),
        ({"baseline": 2.3}, "good_fit", "0.22"),
        ({"baseline": 0.205}, "underfitting", "baseline 0.205"),
    ],
)
def test_underfitting_takes_evidence(references, verdict, number):
    diagnosis = ol.diagnose(ol.History(*RUNS["good_fit"]), **references)
    assert diagnosis.verdict == verdict
    assert number in diagnosis.evidence


def test_a_flat_run_that_meets_its_target_is_a_good_fit():
    assert ol.diagnose(ol.History(*RUNS["underfitting"]), target=2.5).verdict == "good_fit"
    with pytest.raises(ValueError, match="`target` must be a finite number"):
        ol.diagnose(ol.History(), target="low")


def test_a_long_run_that_turned_early():
    checks = np.arange(100_000)
    val = 0.3 + np.exp(-checks / 20) + 0.2 * (1 - np.exp(-checks / 500))
    assert ol.diagnose(ol.History(np.exp(-checks / 100), val)).verdict == "overfitting"


@pytest.mark.parametrize(
    ("train", "val", "verdict"),
    [
        (1 - 0.5 * np.exp(-T / 3), 0.6 - 0.1 * np.exp(-T / 3), "memorizing"),
        (1 - 0.1 * np.exp(-T / 9), 0.95 - 0.1 * np.exp(-T / 3) - 0.0004 * T, "overfitting"),
        (1 - 0.015 * np.exp(-T / 4), 0.984 - 0.009 * np.exp(-T / 4), "good_fit"),
        (np.ones(60), np.ones(60), "good_fit"),
        (np.full(60, 0.1), np.full(60, 0.1), "underfitting"),
    ],
)
@pytest.mark.parametrize("top", [1, 100])
def test_accuracy_is_judged_by_its_errors(train, val, verdict, top):
    assert ol.diagnose(ol.History(top * train, top * val, mode="max")).verdict == verdict


def test_a_smooth_rise_from_the_first_check():
    assert ol.diagnose(ol.History(FALLING, 1 + 0.001 * T)).verdict == "overfitting"


def test_the_clean_training_curve_counts_and_not_the_running_one():
    history = ol.History(*RUNS["memorizing"], running=np.ones(60), train_source="clean")
    assert ol.diagnose(history).verdict == "memorizing"


def dropping(after, seed, knows_rates):
    """A rate drop at check 150 of 200, and then validation at ``after``."""
    time, noise = np.arange(200), np.random.default_rng(seed).normal(0, 0.008, 200)
    level = 1 + np.exp(-time / 6) - 0.3 * (time >= 150)
    rates = np.where(time < 150, 0.1, 0.01) if knows_rates else None
    return ol.History(
        0.9 * level - time / 2000, level + np.pad(after, (150, 0)) + noise, rates=rates
    )


@pytest.mark.parametrize("knows_rates", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_the_stretch_since_the_last_drop_decides(seed, knows_rates):
    verdicts = [
        ol.diagnose(dropping(np.linspace(0, change, 50), seed, knows_rates)).verdict
        for change in (0.1, 0, -0.1)
    ]
    assert verdicts == ["overfitting", "good_fit", "improving"]


def test_a_frozen_run_with_a_wide_gap_is_no_good_fit():
    assert ol.diagnose(ol.History(FALLING, 2 * FALLING)).verdict == "memorizing"


def test_a_run_whose_last_checks_are_its_best_is_not_flat():
    val = np.where(T < 57, noisy(1, 0, seed=0), 0.9 - 0.01 * (T - 57))
    assert ol.diagnose(ol.History(0.9 * val, val)).verdict == "improving"
    assert "flat" not in ol.diagnose(ol.History(*RUNS["good_fit"])).evidence


def test_a_run_that_ends_after_a_restart_has_not_diverged():
    rates = 1 + np.cos(np.pi * (T % 25) / 25)
    val = np.exp(-T / 80) + 0.3 * rates
    assert ol.diagnose(ol.History(0.9 * val, val, rates=rates)).verdict == "improving"


def test_training_rows_that_score_worse_only_in_eval_mode():
    history = ol.History(*RUNS["diverged"], running=np.exp(-T / 20), train_source="clean")
    assert "BatchNorm" in ol.diagnose(history).advice


@pytest.mark.parametrize(
    ("train", "val", "mode"),
    [(0.7, 0.45, "max"), (0.85, 0.7, "max"), (38, 28, "max"), (-3, -1, "min")],
)
def test_a_wide_gap_in_any_kind_of_metric(train, val, mode):
    start = np.exp(-T / 4) * abs(val) / (2 if mode == "min" else -2)
    assert ol.diagnose(ol.History(train + start, val + start, mode=mode)).verdict == "memorizing"


def test_a_jump_at_the_end_is_named():
    jumping = FALLING + 5 * (T == 59)
    assert ol.diagnose(ol.History(jumping, jumping)).verdict == "diverged"
    diagnosis = ol.diagnose(ol.History(FALLING, jumping))
    assert "jump" in diagnosis.evidence
    assert "weights from check 58" in diagnosis.advice
