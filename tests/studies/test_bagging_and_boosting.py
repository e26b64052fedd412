"""Bagging, boosting, and bias and variance."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from mlxtend.evaluate import bias_variance_decomp
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch.utils.data import TensorDataset

import overfit_lightning as ol
from tests.support.studied import (
    Binary,
    Net,
    Regressor,
    Scaled,
    Spy,
    numbered,
    options,
    table,
    tensors,
)

STUMP = DecisionTreeClassifier(max_depth=1)


def waves(rows=300, seed=0):
    inputs = table(rows, seed)[0]
    noise = np.random.default_rng(seed + 1).normal(size=rows)
    return inputs, 100 + 10 * (np.sin(2 * inputs[:, 0]) + inputs[:, 1] + 0.2 * noise)


def is_presentable(result):
    json.dumps(result.to_dict())
    return len(result.table) and result.plot().axes and "Runner:" in str(result)


def test_each_row_is_scored_by_the_members_that_never_saw_it():
    (inputs, labels), groups = numbered(), np.arange(60) // 2
    trainer = {"max_epochs": 1, "callbacks": [ol.DivergenceEarlyStopping()]}
    bag = ol.bagging(Spy, (inputs, labels), 4, **options(groups=groups, trainer=trainer))
    unseen = np.array(
        [~np.isin(groups, groups[x.trained + x.validated]) for x in bag.ensemble.models]
    )
    with torch.no_grad():
        each = np.stack([x(torch.from_numpy(inputs)).softmax(1) for x in bag.ensemble.models])
    covered = unseen.any(0)
    expected = (each * unseen[..., None]).sum(0)[covered] / unseen.sum(0)[covered, None]
    np.testing.assert_allclose(bag.oob_predictions[covered], expected, atol=1e-5)
    assert np.isnan(bag.oob_predictions[~covered]).all()
    assert bag.oob_score == pytest.approx((expected.argmax(1) == labels[covered]).mean())
    assert all(set(x.trained).isdisjoint(x.validated) for x in bag.ensemble.models)


def test_bagging_helps_trees_and_the_out_of_bag_score_is_near_the_test_score():
    bag = ol.bagging(DecisionTreeClassifier, table(400), 30, combine="vote", progress=False)
    inputs, labels = table(2000, seed=1)
    assert bag.oob_score > bag.member_score + 0.03
    assert bag.interval[0] < (bag.ensemble.predict(inputs) == labels).mean() < bag.interval[1]
    assert is_presentable(bag)


def test_bagged_networks_are_stacked_and_resume():
    run = partial(ol.bagging, Binary, table(classes=2), 5, **options(folder="bag"))
    bag = run()
    assert (bag.runner, bag.metric, bag.ensemble.task) == ("stacked", "accuracy", "binary")
    assert bag.oob_score > 0.75
    np.testing.assert_array_equal(run().oob_predictions, bag.oob_predictions)


@pytest.mark.parametrize(
    ("kind", "classes", "labels", "decode"),
    [(Net, 3, [1, 2, 3], lambda y: y - 1), (Binary, 2, [-1, 1], lambda y: y > 0)],
)
def test_labels_that_do_not_count_from_zero(kind, classes, labels, decode):
    class Decoding(kind):
        def training_step(self, batch, batch_idx):
            return super().training_step([batch[0], decode(batch[1])], batch_idx)

    inputs, indices = table(classes=classes)
    plain = ol.bagging(kind, (inputs, indices), 3, **options())
    bag = ol.bagging(Decoding, (inputs, np.array(labels)[indices]), 3, **options())
    assert bag.oob_score == plain.oob_score > 0.65
    assert list(bag.ensemble.predict(inputs)) == [labels[x] for x in plain.ensemble.predict(inputs)]


def test_estimators_with_several_labels():
    inputs = table(300)[0]
    bag = ol.bagging(DecisionTreeClassifier, (inputs, inputs[:, :2] > 0), progress=False)
    assert bag.oob_score > 0.95
    assert (bag.ensemble.predict(inputs) == (inputs[:, :2] > 0)).mean() > 0.95


def test_no_score_is_made_up_where_the_targets_are_in_doubt():
    class Autoencoder(Regressor):
        def __init__(self):
            super().__init__()
            self.net[2] = torch.nn.Linear(16, 6)

        def training_step(self, batch, batch_idx):
            return super().training_step([batch[0], batch[0]], batch_idx)

    inputs, labels = tensors().tensors
    for make_model, data, cause in (
        (Autoencoder, (inputs, labels), "do not match in a regression"),
        (Net, TensorDataset(inputs, labels, labels), "Pass them as `labels=`"),
    ):
        with pytest.warns(ol.OverfitWarning, match=cause):
            bag = ol.bagging(make_model, data, 2, **options())
        assert np.isnan(bag.oob_score)
        assert len(bag.ensemble(inputs)) == 90


def test_boosted_stumps_do_as_well_as_adaboost():
    boosted = ol.boosting(STUMP, table(600), 40, patience=40, progress=False)
    inputs, labels = table(2000, seed=1)
    reference = AdaBoostClassifier(n_estimators=40, learning_rate=0.5).fit(*table(600))
    accuracy = (boosted.ensemble.predict(inputs) == labels).mean()
    assert accuracy > STUMP.fit(*table(600)).score(inputs, labels) + 0.1
    assert accuracy > reference.score(inputs, labels) - 0.04
    assert boosted.score <= boosted.table["validation"].max()
    assert is_presentable(boosted)


def test_boosted_residuals_are_gradient_boosting():
    (inputs, targets), tree = waves(), DecisionTreeRegressor(max_depth=2, random_state=0)
    boosted = ol.boosting(tree, (inputs, targets), 8, shrinkage=0.3, progress=False)
    train = np.setdiff1d(range(300), boosted.validation_rows)
    reference = GradientBoostingRegressor(
        n_estimators=len(boosted.ensemble) - 1, learning_rate=0.3, max_depth=2, init=tree
    ).fit(inputs[train], targets[train])
    assert len(boosted.ensemble) > 4
    np.testing.assert_allclose(
        boosted.ensemble.predict(inputs[train]), reference.predict(inputs[train]), 1e-6
    )


@pytest.mark.parametrize("runner", ["stacked", "trainer"])
def test_boosted_networks_fit_what_one_cannot_and_stop_on_validation(runner):
    inputs, targets = waves()
    boosted = ol.boosting(Regressor, (inputs, targets), 6, **options(runner=runner, batch_size=64))
    rows, curve = boosted.validation_rows, boosted.table["validation"]
    assert curve.min() < curve[1] / 20
    assert len(boosted.ensemble) == curve.idxmin()
    errors = boosted.ensemble.predict(inputs[rows]) - targets[rows]
    assert np.square(errors).mean() == pytest.approx(curve.min(), rel=1e-4)


def test_boosting_stops_when_patience_ends_and_never_trains_on_validation():
    boosted = ol.boosting(Spy, numbered(), 30, patience=2, **options(trainer={"max_epochs": 1}))
    assert len(boosted.table) == len(boosted.ensemble) + 2 < 30
    for model in boosted.ensemble.models:
        assert set(model.trained).isdisjoint(boosted.validation_rows)


@pytest.mark.parametrize(
    ("model", "data", "loss", "theirs"),
    [
        (DecisionTreeRegressor(max_depth=3), waves, "squared_error", "mse"),
        (DecisionTreeClassifier(), table, "zero_one", "0-1_loss"),
    ],
)
def test_bias_and_variance_agree_with_mlxtend(model, data, loss, theirs):
    train, test = data(200), data(400, 5)
    ours = ol.bias_variance(model, train, 80, test=test, loss=loss, progress=False)
    reference = bias_variance_decomp(model, *train, *test, theirs, num_rounds=80, random_seed=0)
    assert (ours.loss, ours.bias, ours.variance) == pytest.approx(reference, rel=0.1)
    assert ours.loss == pytest.approx(ours.bias + ours.net_variance, rel=1e-12)
    assert is_presentable(ours)


def test_the_cross_entropy_of_networks_adds_up():
    inputs, labels = table()
    parts = ol.bias_variance(Net, (inputs, labels), 4, **options())
    right = parts.predictions[:, np.arange(len(parts.test_rows)), labels[parts.test_rows]]
    assert (parts.metric, parts.runner) == ("cross_entropy", "stacked")
    assert parts.loss == pytest.approx(-np.log(right).mean())
    assert parts.loss == pytest.approx(parts.bias + parts.variance, rel=1e-12)
    assert parts.variance > 0


def test_bagging_lowers_variance_and_boosting_lowers_bias():
    study = partial(ol.bias_variance, dataset=waves(), rounds=6, members=8, progress=False)
    deep, shallow = DecisionTreeRegressor(), DecisionTreeRegressor(max_depth=1)
    assert study(deep, ensemble="bagging").variance < 0.6 * study(deep).variance
    assert study(shallow, ensemble="boosting").bias < 0.6 * study(shallow).bias


def test_boosted_networks_predict_a_test_set_of_another_size():
    settings = options(test=waves(20, 1), ensemble="boosting", members=2)
    assert ol.bias_variance(Regressor, waves(60), 2, **settings).predictions.shape == (2, 20)


def test_on_noise_no_score_beats_chance_beyond_its_interval():
    generator, groups, above = np.random.default_rng(0), np.arange(160) // 4, 0
    for seed in range(12):
        data = generator.normal(size=(40, 3))[groups], groups % 2
        shared = {"groups": groups, "seed": seed, "progress": False}
        for study in (ol.bagging, ol.boosting):
            above += study(KNeighborsClassifier(1), data, 6, **shared).interval[0] > 0.5
    assert above <= 1


def test_members_with_scalers_of_their_own_are_refused():
    with pytest.raises(ValueError, match="Bagging needs a dataset"):
        ol.bagging(Net, Scaled, **options(labels=table()[1]))
