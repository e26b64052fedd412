"""Feature selection finds what was planted, and its score is not flattered."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

import overfit_lightning as ol
from tests.support.studied import Regressor, Spy, numbered, options, table

PLANTED = [1, 4, 10]


def planted(rows=300):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(rows, 14))
    targets = inputs[:, PLANTED] @ [1, -0.8, 0.7] + 0.3 * generator.normal(size=rows)
    return pd.DataFrame(inputs).add_prefix("x"), targets


@pytest.mark.parametrize(
    ("method", "width"),
    [("permutation", None), ("l1", "features"), ("group_lasso", None), ("forest", "features")],
)
def test_a_network_keeps_the_planted_columns(method, width):
    inputs, targets = planted()
    settings = options(batch_size=50, trainer={"max_epochs": 8}, params={"features": 14})
    found = ol.select_features(
        Regressor, (inputs, targets), None, method=method, width=width, **settings
    )
    assert sorted(found.table.index[:3]) == PLANTED
    assert set(PLANTED) <= set(found.columns)
    assert len(found.columns) <= 5
    assert found.model.net[0].in_features == (len(found.columns) if width else 14)
    with torch.no_grad():
        assert np.square(found.model(found.transform(inputs)).numpy() - targets).mean() < 0.2


def test_an_estimator_with_the_selection_inside_each_fold():
    inputs, targets = planted()
    found = ol.select_features(Ridge, (inputs, targets), 3, progress=False)
    assert found.names == ["x1", "x4", "x10"]
    assert list(found.table["kept_in_folds"][:3]) == [1, 1, 1]
    assert found.cv.mean == pytest.approx(np.square(found.cv.predictions - targets).mean())
    assert found.cv.interval[0] < 0.09 < found.cv.interval[1]
    assert found.model.score(found.transform(inputs), targets) > 0.9
    assert "Kept 3 of 14 features by permutation: x1, x4, x10" in str(found)
    assert found.plot().axes
    json.dumps(found.to_dict())


def test_selecting_among_many_noise_columns_scores_as_chance():
    inputs, labels = np.random.default_rng(0).normal(size=(60, 600)), np.arange(60) % 2
    settings = {"method": "forest", "keep": 10, "inner_cv": 0.3, "progress": False}
    found = ol.select_features(LogisticRegression, (inputs, labels), 4, **settings)
    leaked = ol.cross_validate(
        LogisticRegression, (inputs[:, found.columns], labels), progress=False
    )
    assert leaked.mean > 0.75
    assert found.cv.interval[0] < 0.5
    assert found.cv.mean < 0.65


def test_a_folds_selection_does_not_depend_on_its_held_out_rows():
    def kept(inputs, targets):
        cv = [(range(200), range(200, 300))]
        return ol.select_features(Ridge, (inputs, targets), cv, progress=False).cv.models[0]

    inputs, targets = planted()
    spoilt = np.r_[targets[:200], 50 * inputs["x7"][200:]]
    np.testing.assert_array_equal(kept(inputs, spoilt).coef_, kept(inputs, targets).coef_)


@pytest.mark.parametrize(
    ("make_model", "data", "changes", "message"),
    [
        (Ridge, table(), {"method": "l1"}, "needs a network with a linear layer"),
        (Spy, numbered(), {"keep": [2, 7]}, "`keep` must be"),
        (Spy, (np.zeros((9, 2, 3)), np.arange(9)), {}, r"needs a table.*\(2, 3\)"),
        (Regressor, numbered(), {"width": "inputs"}, "cannot take these settings"),
    ],
)
def test_bad_input_is_refused_with_its_cause(make_model, data, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ol.select_features(make_model, data, **options(**changes))
