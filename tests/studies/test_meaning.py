"""Results mean what they say: by name, by the metric asked for, and within its range."""

import inspect
from functools import partial

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn import datasets, metrics
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch.utils.data import TensorDataset

import overfit_lightning as ol
from tests.support.studied import (
    Binary,
    Net,
    Regressor,
    Spy,
    cross_validate,
    options,
    search,
    table,
)

STUDIES = [
    *(ol.cross_validate, ol.search, ol.bagging, ol.boosting, ol.bias_variance),
    *(ol.validation_curve, ol.learning_curve, ol.select_features, ol.suspect_rows),
]


def frame(rows=90, seed=0):
    inputs, labels = table(rows, seed)
    index = pd.Index([f"case {x}" for x in range(rows)][::-1], name="case")
    return pd.DataFrame(inputs, index, list("abcdef")), np.array(list("xyz"))[labels]


def reordered(inputs):
    return inputs[inputs.columns[::-1]].assign(extra="text")


@pytest.mark.parametrize("make_model", [Net, LogisticRegression])
def test_columns_go_by_name(make_model):
    data, (inputs, labels) = frame(), frame(40, 1)
    space = {"lr": [0.05]} if make_model is Net else {"C": [1.0]}
    scores = [
        search(make_model, space, data, test=(x, labels)).test_score
        for x in (inputs, reordered(inputs))
    ]
    assert scores[0] == scores[1]

    ensemble = ol.bagging(make_model, data, 2, **options()).ensemble
    ensemble.save("bag.pt")
    for model in (ensemble, ol.Ensemble.load("bag.pt", make_model)):
        np.testing.assert_allclose(model.outputs(reordered(inputs)), ensemble.outputs(inputs))
        with pytest.raises(ValueError, match="lacks the columns c"):
            model.predict(inputs.drop(columns="c"))

    joined = ol.Ensemble(cross_validate(make_model, data).models)
    np.testing.assert_allclose(joined.outputs(reordered(inputs)), joined.outputs(inputs))
    np.testing.assert_allclose(joined.outputs(inputs.iloc[3]), joined.outputs(inputs)[3:4], 1e-5)

    chosen = ol.select_features(make_model, data, None, keep=2, method="forest", **options())
    np.testing.assert_array_equal(chosen.transform(reordered(inputs)), chosen.transform(inputs))


def test_results_carry_the_frames_index():
    inputs, labels = frame()
    cv = cross_validate(data=(inputs, labels))
    for result in (cv, ol.bagging(Net, (inputs, labels), 3, **options())):
        assert result.prediction_table.index.equals(inputs.index)
        assert list(result.prediction_table) == ["x", "y", "z"]
    suspects = ol.suspect_rows(cv, count=3)
    assert suspects.table.index.equals(inputs.index[suspects.rows])


@pytest.mark.parametrize("combine", ["mean", "vote"])
def test_a_row_with_a_missing_value_gets_no_label(combine):
    inputs, labels = frame()
    ensemble = ol.bagging(Net, (inputs, labels), 2, combine=combine, **options()).ensemble
    inputs.loc["case 7", "b"] = np.nan
    with pytest.raises(ValueError, match="row case 7, column 'b'"):
        ensemble.predict(inputs)
    with pytest.raises(ValueError, match="NaN for row 82"):
        ensemble.predict(torch.tensor(inputs.to_numpy()))
    assert ensemble(torch.tensor(inputs.to_numpy())).isnan().all(1).nonzero().tolist() == [[82]]


@pytest.mark.parametrize(
    ("make_model", "classes", "monitor", "reference"),
    [
        (Binary, 2, "roc_auc", metrics.roc_auc_score),
        (Binary, 2, "f1", lambda y, p: metrics.f1_score(y, p > 0.5)),
        (Net, 3, "balanced_accuracy", lambda y, p: metrics.balanced_accuracy_score(y, p.argmax(1))),
        (Net, 3, "neg_log_loss", lambda y, p: -metrics.log_loss(y, p / p.sum(1, keepdims=True))),
        (Regressor, 0, "r2", metrics.r2_score),
    ],
)
def test_scorers_serve_networks_in_every_study(make_model, classes, monitor, reference):
    inputs, labels = table(classes=classes or 2)
    labels = labels if classes else inputs[:, 0] ** 2
    cv = cross_validate(make_model, (inputs, labels), monitor=monitor)
    predictions = cv.probabilities_or_values
    assert (cv.monitor, cv.mode) == (monitor, "max")
    assert cv.scores == pytest.approx(
        [reference(labels[x], predictions[x]) for _, x in cv.folds], 1e-4
    )

    bag = ol.bagging(make_model, (inputs, labels), 4, **options(monitor=monitor))
    rows = np.isfinite(bag.oob_predictions.reshape(90, -1)[:, 0])
    assert bag.oob_score == pytest.approx(reference(labels[rows], bag.oob_predictions[rows]), 1e-4)
    assert bag.interval[0] < bag.oob_score < bag.interval[1]

    boosted = ol.boosting(make_model, (inputs, labels), 3, **options(monitor=monitor))
    rows, ensemble = boosted.validation_rows, boosted.ensemble
    score = boosted.table["validation"][len(ensemble)]
    assert boosted.metric == bag.metric == monitor
    if monitor != "neg_log_loss":  # the two bound a vote of 0 differently
        assert score == pytest.approx(reference(labels[rows], ensemble.outputs(inputs[rows])), 1e-4)


def test_a_monitor_that_a_study_cannot_honour_is_refused_before_any_work():
    for study, monitor in ((ol.bagging, "val_fid"), (ol.bias_variance, "roc_auc")):
        with pytest.raises(ValueError, match=monitor):
            study(None, table(), monitor=monitor)
    assert ol.bias_variance(Net, table(), 2, **options(monitor="val_acc")).metric == "zero_one"


def test_log_loss_on_a_fold_that_lacks_a_class():
    inputs, labels = table(61, classes=2)
    labels[0] = 2
    cv = cross_validate(LogisticRegression, (inputs, labels), monitor="neg_log_loss")
    assert cv.mean == -cv.table.loc["val_loss", "held_out"]


def test_intervals_stay_within_the_metrics_range():
    results = [cross_validate(DecisionTreeClassifier, table(12), 2, seed=x) for x in range(4)]
    ends = np.array([result.interval for result in results])
    assert (ends.min(), ends.max()) == (0, 1)
    assert min(result.table.loc["val_loss", "low"] for result in results) == 0


def test_a_perfect_score_still_has_an_interval():
    inputs, labels = table(200, classes=2)
    inputs[:, 0] = labels
    boosted = ol.boosting(DecisionTreeClassifier, (inputs, labels), 2, progress=False)
    assert (boosted.score, *boosted.interval) == pytest.approx((1, 1 - 3 / 20, 1))


def test_default_boosting_is_within_a_point_of_adaboost():
    inputs, labels = datasets.make_hastie_10_2(6000, random_state=0)
    train, test = (inputs[:2000], labels[:2000]), (inputs[2000:], labels[2000:])
    ours = ol.boosting(DecisionTreeClassifier(max_depth=1), train, 100, progress=False).ensemble
    reference = AdaBoostClassifier(n_estimators=100).fit(*train).score(*test)
    assert (ours.predict(test[0]) == test[1]).mean() > reference - 0.01


def test_a_learning_curve_counts_the_rows_that_trained():
    counts = []

    def make_model():
        model = Spy()
        model.on_train_end = lambda: counts.append(len(model.trained))
        return model

    trainer = {"max_epochs": 1, "callbacks": [ol.DivergenceEarlyStopping()]}
    curve = ol.learning_curve(
        make_model, table(100), 2, sizes=[20, 1.0], **options(trainer=trainer)
    )
    assert list(curve.table.index) == sorted(set(counts)) == [20, 40]


SPACE = {"max_depth": [1, 2, None], "min_samples_leaf": [1, 5]}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", ["Grid", "BruteForce", "NSGAII", "TPE", "Random"])
def test_optunas_samplers(name):
    kind = getattr(optuna.samplers, f"{name}Sampler")
    sampler = kind(SPACE, seed=0) if name == "Grid" else kind(seed=0)
    found = search(DecisionTreeClassifier, SPACE, trials=20, sampler=sampler)
    assert set(found.results["max_depth"]) == {1, 2, None}
    assert len(found.results) == 6 or name not in ("Grid", "BruteForce")


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_sampler_sees_real_values():
    space = {
        "max_depth": [1, 2, 3],
        "ccp_alpha": stats.loguniform(1e-4, 0.1),
        "max_features": stats.randint(2, 6),
    }
    fixed = {"max_depth": 2, "ccp_alpha": 0.01}
    sampler = optuna.samplers.PartialFixedSampler(fixed, optuna.samplers.RandomSampler(0))
    results = search(DecisionTreeClassifier, space, trials=8, sampler=sampler).results
    assert results[list(fixed)].drop_duplicates().to_dict("records") == [fixed]
    assert set(results["max_features"]) <= {2, 3, 4, 5}


def test_precomputed_kernels():
    inputs, labels = table()
    kernel, folds, model = inputs @ inputs.T, StratifiedKFold(3), SVC(kernel="precomputed")
    cv = cross_validate(model, (kernel, labels), folds)
    assert cv.scores == pytest.approx(cross_val_score(model, kernel, labels, cv=folds))
    linear = cross_validate(SVC(kernel="linear"), (inputs, labels), folds).ensemble()
    cv.ensemble().save("kernels.pt")
    new = table(30, 1)[0]
    assert (ol.Ensemble.load("kernels.pt").predict(new @ inputs.T) == linear.predict(new)).all()


class TwoInputs(Net):
    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))

    def training_step(self, batch, batch_idx):
        *inputs, labels = batch
        inputs = inputs if len(inputs) == 2 else inputs[0]
        return F.cross_entropy(
            self(**inputs) if isinstance(inputs, dict) else self(*inputs), labels
        )

    validation_step = training_step


@pytest.mark.parametrize("form", ["dataset", "tuple", "dict"])
def test_models_of_several_inputs(form):
    inputs, labels = map(torch.from_numpy, table())
    left, right = inputs.split(3, 1)
    named = {"right": right, "left": left}
    data = {
        "dataset": TensorDataset(left, right, labels),
        "tuple": ((left, right), labels),
        "dict": (named, labels),
    }
    bag = ol.bagging(TwoInputs, data[form], 3, **options())
    assert bag.oob_score > 0.6
    bag.ensemble.save("two.pt")
    ensemble = ol.Ensemble.load("two.pt", TwoInputs)
    expected = torch.stack([model(left, right).softmax(1) for model in bag.ensemble.models]).mean(0)
    torch.testing.assert_close(ensemble(left, right), expected)
    for rows in ((left.numpy(), right.numpy()), named, TensorDataset(left, right)):
        np.testing.assert_allclose(ensemble.predict_proba(rows), expected.detach(), atol=1e-6)


class Activated(Net):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.activation = activation

    def forward(self, inputs):
        return self.net(self.activation(inputs))


def test_a_setting_that_a_file_cannot_hold_is_named_and_then_missed():
    ensemble = ol.bagging(
        Activated, table(), 2, params={"activation": F.relu}, **options()
    ).ensemble
    with pytest.warns(ol.OverfitWarning, match="cannot hold activation"):
        ensemble.save("bag.pt")
    with pytest.raises(ValueError, match="could not hold activation"):
        ol.Ensemble.load("bag.pt", Activated)
    loaded = ol.Ensemble.load("bag.pt", partial(Activated, F.relu))
    np.testing.assert_array_equal(loaded.outputs(table()[0]), ensemble.outputs(table()[0]))


def test_an_ensemble_whose_fitted_state_cannot_be_stored_is_not_saved(tmp_path):
    class Closing(Activated):
        def on_train_start(self):
            mean = next(iter(self.trainer.train_dataloader))[0].mean()
            self.activation = lambda inputs: inputs - mean

    with pytest.raises(ValueError, match="nothing was saved"):
        ol.bagging(Closing, table(), 2, **options()).ensemble.save("bag.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("study", STUDIES)
def test_options_are_in_the_signature_the_help_and_the_errors(study):
    assert {"trainer", "groups", "folder"} <= inspect.signature(study).parameters.keys()
    assert "validation_size: The share" in study.__doc__
    with pytest.raises(TypeError, match=rf"{study.__name__}\(\) has no option 'scoring'.*monitor="):
        study(Net, table(), scoring="f1")
