"""Intervals, and the arithmetic of choosing among settings."""

import numpy as np
import pytest
from scipy import stats

from overfit_lightning.scoring import selection
from overfit_lightning.scoring.intervals import corrected_mean, mean_of_rows

NAN, INF = np.nan, np.inf


def test_the_corrected_interval_is_nadeau_and_bengios():
    scores = np.array([0.8, 0.85, 0.7, 0.9, 0.75])
    scale = np.sqrt((1 / 5 + 1 / 4) * scores.var(ddof=1))
    assert corrected_mean(scores, 1 / 4).interval == pytest.approx(
        stats.t.interval(0.95, 4, scores.mean(), scale)
    )
    assert np.isnan(corrected_mean([0.8]).low)


def test_copies_of_a_row_in_one_group_do_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=30)
    plain = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_of_rows(values).interval == pytest.approx(plain)
    assert mean_of_rows(values.repeat(4), np.arange(30).repeat(4)).interval == pytest.approx(plain)


def test_the_simplest_setting_within_one_standard_error():
    losses = np.array([[1.0, 1.2, 0.8], [1.1, 1.1, 1.1], [1.2, 1.1, 1.1], [0.5, NAN, NAN]])
    assert selection.lowest_mean(losses) == 0
    assert selection.simplest_within_one_error(losses, np.array([3, 2, 1, 0])) == 1


def test_hopeless_settings_are_worse_than_the_leaders_worst_fold():
    losses = np.array([[1.0, 2.0], [1.9, 1.9], [2.1, 2.1], [0.1, INF]])
    assert list(selection.hopeless(losses, np.empty((0, 2)))) == [False, False, True, True]
    assert selection.hopeless(losses, np.array([[0.5, 0.6]])).all()


@pytest.mark.parametrize("prunes", [False, True])
def test_on_noise_the_winner_looks_good_and_its_cross_fitted_loss_does_not(prunes):
    naive, corrected = [], []
    for losses in np.random.default_rng(0).normal(size=(400, 20, 5)):
        for fold in range(2, 5) if prunes else ():
            running = np.flatnonzero(~np.isnan(losses[:, fold]))
            dropped = selection.hopeless(losses[running, :fold], np.empty((0, fold)))
            losses[running[dropped], fold:] = NAN
        naive.append(losses[selection.lowest_mean(losses)].mean())
        corrected.append(selection.cross_fitted_losses(losses).mean())
    assert np.mean(naive) < -0.6
    assert np.mean(corrected) == pytest.approx(0, abs=0.1)
