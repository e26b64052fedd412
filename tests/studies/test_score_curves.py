"""The complexity curve, the learning curve and suspect rows."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn import model_selection as ms
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import overfit_lightning as ol
from tests.support.studied import Net, Regressor, Spy, cross_validate, numbered, options, table


def test_the_complexity_curve_is_scikit_learns():
    (inputs, labels), depths = table(400), [1, 3, 6, None]
    tree, cv = DecisionTreeClassifier(random_state=0), ms.StratifiedKFold(4)
    curve = ol.validation_curve(tree, {"max_depth": depths}, (inputs, labels), cv, progress=False)
    train, held = ms.validation_curve(
        tree, inputs, labels, param_name="max_depth", param_range=depths, cv=cv
    )
    assert list(curve.table["train"]) == pytest.approx(train.mean(1))
    assert list(curve.table["held_out"]) == pytest.approx(held.mean(1))
    assert curve.best_value == depths[held.mean(1).argmax()]
    assert curve.corrected_score <= held.mean(1).max()
    assert curve.no_information_rate == np.bincount(labels).max() / 400
    assert curve.table["parameters"].iloc[0] == 2
    legend = [text.get_text() for text in curve.plot().legends[0].texts]
    assert legend == ["in sample", "out of sample", "sweet spot", "no information"]
    json.dumps(curve.to_dict())


def test_parameters_are_set_against_rows_and_against_the_rarest_class():
    labels = (np.arange(90) < 9).astype(int)
    data, params = (table()[0], labels), {"classes": 2}
    curve = ol.validation_curve(Net, {"hidden": [2, 20]}, data, 3, params=params, **options())
    assert list(curve.table["parameters"]) == [20, 182]
    assert list(curve.table["parameters_per_row"]) == pytest.approx([20 / 60, 182 / 60])
    assert list(curve.table["parameters_per_rarest"]) == pytest.approx([20 / 6, 182 / 6])
    assert curve.baselines == pytest.approx({"val_acc": 0.9, "val_loss": stats.entropy([0.1, 0.9])})
    assert "per case of the rarest class" in str(curve)
    assert curve.plot("val_acc").axes[0].get_ylabel() == "acc"


def test_the_baseline_of_squared_error_is_the_variance():
    inputs = table()[0]
    curve = ol.validation_curve(Regressor, {"lr": [0.01]}, (inputs, inputs[:, 0]), 0.3, **options())
    assert curve.baselines["val_loss"] == pytest.approx(inputs[:, 0].var())
    assert curve.no_information_rate is None


def test_whether_more_data_would_help():
    inputs = table(3000)[0]
    data = inputs, inputs.sum(1) + 0.3 * np.random.default_rng(1).normal(size=3000)
    hungry = ol.learning_curve(DecisionTreeRegressor, data, progress=False)
    assert hungry.more_data_helps is True
    assert list(hungry.table.index) == [150, 300, 600, 1200, 2400]
    assert hungry.table["held_out"].is_monotonic_decreasing
    assert str(hungry).startswith("More data would help:")
    assert hungry.plot().axes
    assert ol.learning_curve(LinearRegression, data, progress=False).more_data_helps is False


def test_smaller_training_sets_keep_groups_whole():
    models, groups = [], np.arange(60) // 3

    def make_model():
        models.append(Spy())
        return models[-1]

    settings = options(groups=groups, runner="trainer", trainer={"max_epochs": 1})
    ol.learning_curve(make_model, numbered(), 2, sizes=[15, 1.0], **settings)
    assert sorted(len(x.trained) for x in models if x.trained) == [15, 15, 30, 30]
    assert all(len(x.trained) == 3 * len(set(groups[x.trained])) for x in models)
    with pytest.raises(ValueError, match="up to the 30 that a fold trains on"):
        ol.learning_curve(Net, numbered(), 2, sizes=[10, 50], **options())


def test_suspect_rows_are_the_mislabelled_ones():
    inputs = table(300)[0]
    labels, names = inputs[:, :3].argmax(1), np.array(["cat", "dog", "owl"])
    flipped = np.argsort(-inputs[:, 0] + inputs[:, 1:3].max(1))[:40:8]
    labels[flipped] = 2
    found = ol.suspect_rows(Net, (inputs, names[labels]), 5, cv=3, **options())
    assert sorted(found.rows) == sorted(flipped)
    assert (set(found.table["label"]), set(found.table["predicted"])) == ({"owl"}, {"cat"})
    assert found.plot().axes
    cv = cross_validate(data=(inputs, labels))
    assert ol.suspect_rows(cv).losses.mean() == pytest.approx(cv.mean, rel=1e-5)
