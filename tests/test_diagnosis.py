import json
import math

import numpy as np
import pytest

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
