import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping

import overfit_lightning as ol
from overfit_lightning.rules import GL, PQ, UP, Divergence, GapLimit, Patience

NAN = math.nan


@pytest.mark.parametrize(
    ("rule", "val", "stop"),
    [
        (Patience(2), [3, 2, 2, 2, 1], 3),
        (Patience(2), [-1, -2, -1.5, -3, -3, -3, -4], 5),
        (Patience(2), [3, 2, 1], 2),
        (Patience(9), [3, 2, NAN, 1], 2),
        (Patience(2, 0.5), [3, 2.75, 2.5, 1], 2),
        (Patience(2, 0.1, relative=True), [100, 89, 85, 81, 1], 3),
        (Patience(2, 0.1, relative=True), [-100, -111, -115, -120, -200], 3),
        (Patience(1, smoothing=0.5), [8, 4, 5, 4, 9, 1], 4),
        (GL(5), [2, 1, 1.04, 1.06, 0.5], 3),
        (GL(5), [-1, -2, -1.92, -1.88, -3], 3),
        (GL(5), [1, 0, 0, 0.1, 0], 3),
        (UP(2, strip=1), [3, 4, 2, 3, 4, 1], 4),
        (UP(2, strip=2), [0, 1, 9, 2, 0, 3, 0, 0], 5),
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", ["min", "max"])
def test_decisions(rule, val, stop, mode):
    history = ol.History(val=val if mode == "min" else [-x for x in val], mode=mode)
    assert ol.replay(history, rule) == stop
    assert ol.replay(history, rule) == stop, "the rule kept state from the first run"


def test_pq_waits_while_training_progresses():
    val = [1, 1, 1.1, 1.1, 1.1, 1.1, 1.1, 1.1]
    # GL is 10 from the third check. P is 500 over the second strip, and 5 over the third.
    history = ol.History([8, 4, 2, 1, 1.01, 1, 1, 1], val)
    assert ol.replay(history, PQ(1.9, strip=2)) == 5
    assert ol.replay(history, PQ(0.019, strip=2)) == 3


def test_gap_limit():
    history = ol.History([1, 0.5, 0.75, 0.25, 0.25, 0], [1] * 6)
    assert ol.replay(history, GapLimit(0.4)) == 1
    assert ol.replay(history, GapLimit(0.4, patience=2)) == 4
    accuracy = ol.History([50, 80, 100, 100], [50, 70, 70, 70], mode="max")
    assert ol.replay(accuracy, GapLimit(0.2, relative=True)) == 2


@pytest.mark.parametrize("rule", [PQ(), GapLimit(1)])
def test_rules_that_need_training_values_say_so(rule):
    with pytest.raises(ValueError, match="training"):
        ol.replay(ol.History(val=range(10)), rule)


@given(
    st.lists(st.integers(-40, 40).map(lambda x: x / 100) | st.just(NAN), min_size=1, max_size=30),
    st.integers(0, 6),
    st.sampled_from([0, 0.01, 0.05, 0.1]),
    st.sampled_from(["min", "max"]),
)
def test_patience_matches_lightning(curve, patience, delta, mode):
    stock = EarlyStopping("x", delta, patience, mode=mode)
    stops = (
        i for i, x in enumerate(curve) if stock._evaluate_stopping_criteria(torch.tensor(x))[0]
    )
    expected = next(stops, len(curve) - 1)
    assert ol.replay(ol.History(val=curve, mode=mode), Patience(patience, delta)) == expected


def test_replay_options():
    history = ol.History(val=[1, 2, 3, NAN, 5, 6])
    assert ol.replay(history, Patience(1), warmup=2) == 2
    assert ol.replay(history, Patience(4), check_finite=False) == 5
    assert ol.replay(history, Patience(9), budget=2) == 1
    with pytest.raises(TypeError, match=r"History\(train="):
        ol.replay([1, 2, 3])
    with pytest.raises(ValueError, match="no validation checks"):
        ol.replay(ol.History())


def overfitting_run(noise=0.003, seed=0):
    checks = np.arange(200)
    train = 0.05 + np.exp(-checks / 10)
    val = 0.3 + np.exp(-checks / 8) + 0.004 * checks
    return train, val + np.random.default_rng(seed).normal(0, noise, 200)


@pytest.mark.parametrize("rule", [None, Divergence()])
class TestScaleFreeRules:
    def test_stop_soon_after_the_turn(self, rule):
        train, val = overfitting_run()
        assert 0 < ol.replay(ol.History(train, val), rule) - val.argmin() <= 25

    @pytest.mark.parametrize("factor", [1e-9, 3.0, 1e9])
    def test_scale_does_not_matter(self, rule, factor):
        train, val = overfitting_run()
        scaled = ol.History(train * factor, val * factor)
        assert ol.replay(scaled, rule) == ol.replay(ol.History(train, val), rule)

    def test_negative_losses_and_scores(self, rule):
        train, val = overfitting_run()
        for history in ol.History(train - 2, val - 2), ol.History(2 - train, 2 - val, mode="max"):
            assert val.argmin() < ol.replay(history, rule) < 100

    def test_stop_on_a_plateau_and_not_while_improving(self, rule):
        falling = 1 / np.arange(1, 201)
        assert ol.replay(ol.History(falling, falling), rule) == 199
        assert ol.replay(ol.History(falling, np.maximum(falling, 0.1)), rule) < 60

    def test_one_spike_is_not_divergence(self, rule):
        falling = 1 / np.arange(1, 101)
        assert ol.replay(ol.History(falling, np.where(falling == 0.05, 9, falling)), rule) == 99
