"""search: its spaces, its choice, its final model and its one look at the test set."""

import json
from pathlib import Path

import numpy as np
import optuna
import pytest
from lightning.pytorch.callbacks import EarlyStopping
from scipy import stats
from sklearn import model_selection as ms
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeClassifier
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch import nn

import overfit_lightning as ol
from tests.support.studied import Net, Spy, cross_validate, loss_on, numbered, search, table

TREE = DecisionTreeClassifier(random_state=0)


def test_each_setting_scores_as_its_own_cross_validation():
    found = search(space={"lr": [1e-4, 0.05], "dropout": [0.0, 0.5]})
    assert found.runner == "stacked"
    assert found.best_params == {"lr": 0.05, "dropout": 0.0}
    own = cross_validate(params=found.best_params)
    assert found.best_score == pytest.approx(own.mean, rel=1e-5)
    np.testing.assert_allclose(found.cv.predictions, own.predictions, atol=1e-4)
    assert list(found.results["status"]) == ["complete"] * 4
    assert found.table.index[0] == found.best_index
    assert found.corrected_score >= found.best_score
    assert (len(found.refit_rows), found.refit_holdout) == (90, None)
    assert loss_on(found.best_model, *table()) < found.best_score
    assert json.loads(json.dumps(found.to_dict()))["best_params"] == found.best_params
    assert "Winner of 4 settings: lr=0.05, dropout=0" in str(found)
    assert found.plot().axes


def test_a_trees_depth_is_tuned_as_scikit_learn_tunes_it():
    data, space, cv = table(300), {"max_depth": [1, 3, 5, None]}, ms.StratifiedKFold(4)
    found, reference = search(TREE, space, data, cv), ms.GridSearchCV(TREE, space, cv=cv).fit(*data)
    assert list(found.results["mean"]) == pytest.approx(reference.cv_results_["mean_test_score"])
    assert list(found.results["max_depth"]) == [1, 3, 5, None]
    assert found.best_params == reference.best_params_
    assert (found.best_model.predict(data[0]) == reference.predict(data[0])).all()


def test_the_simplest_setting_within_one_standard_error():
    inputs = table(200)[0]
    data = inputs, inputs[:, 0] + np.random.default_rng(1).normal(size=200)
    space = {"alpha": [0.1, 3.0, 30.0, 3000.0]}
    assert search(Ridge, space, data, 5).best_params["alpha"] < 30
    assert search(Ridge, space, data, 5, pick="simplest").best_params == {"alpha": 30.0}
    by_alpha = search(Ridge, space, data, 5, pick="simplest", complexity=lambda x: x["alpha"])
    assert by_alpha.best_params == {"alpha": 0.1}


def test_hopeless_settings_are_dropped_after_two_folds():
    found = search(space={"lr": [1e-5, 1e-4, 0.05]}, cv=4, prune=True)
    assert list(found.results["folds"]) == [2, 2, 4]
    assert list(found.results["status"]) == ["pruned", "pruned", "complete"]
    assert found.best_score == pytest.approx(cross_validate(cv=4).mean, rel=1e-5)


def test_batch_size_and_trainer_options_can_be_searched():
    space = [{"batch_size": [8]}, {"max_epochs": [1]}, {"trainer__gradient_clip_val": [1e-9]}]
    expected = [
        cross_validate(batch_size=8),
        cross_validate(trainer={"max_epochs": 1}),
        cross_validate(trainer={"gradient_clip_val": 1e-9}),
    ]
    means = search(space=space, refit=False).results["mean"]
    assert list(means) == pytest.approx([result.mean for result in expected], rel=1e-5)


@pytest.mark.parametrize(
    ("alpha", "sampler"),
    [
        (stats.loguniform(1e-2, 1e4), None),
        (stats.loguniform(1e-2, 1e4), "tpe"),
        (optuna.distributions.FloatDistribution(1e-2, 1e4, log=True), None),
        (stats.randint(1, 500), optuna.samplers.TPESampler(seed=1, n_startup_trials=4)),
    ],
)
def test_random_and_sampled_searches_repeat(alpha, sampler, capfd):
    data, space = (table()[0], table()[0][:, 0]), {"alpha": alpha, "fit_intercept": [True, False]}
    first, second = (search(Ridge, space, data, trials=9, sampler=sampler) for _ in range(2))
    assert first.results.equals(second.results)
    assert first.results["alpha"].nunique() > 6
    assert first.best_params["alpha"] < first.results["alpha"].median()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("folder", [None, "study"])
def test_layers_among_the_settings_are_told_apart_and_never_trained(folder):
    def make_model(activation):
        model = Net()
        model.net[1] = activation
        return model

    layers = [nn.PReLU(), nn.PReLU()]
    layers[1].weight.data.fill_(-1)
    first, second = (search(make_model, {"activation": layers}, folder=folder) for _ in range(2))
    assert first.results["mean"].nunique() == 2
    assert list(second.results["mean"]) == list(first.results["mean"])
    assert [layer.weight.item() for layer in layers] == [0.25, -1]


def test_the_test_rows_are_seen_once_and_last():
    models = []

    def make_model(lr):
        models.append(Spy(lr=lr))
        return models[-1]

    groups, trainer = (
        np.arange(60) // 2,
        {"callbacks": [EarlyStopping("val_loss")], "max_epochs": 1},
    )
    found = search(make_model, data=numbered(), cv=2, test=True, groups=groups, trainer=trainer)
    test, final = set(found.test_rows), found.best_model
    assert len(test) == 12
    assert final is models[-1]
    assert sorted(final.scored) == sorted(test)
    for model in models:
        seen = [*model.trained, *model.validated, *(model.scored if model is not final else ())]
        assert set(groups[seen]).isdisjoint(groups[found.test_rows])
    assert (set(final.trained), set(final.validated)) == (
        set(found.refit_rows),
        set(found.refit_holdout),
    )
    assert "and validated on 10 others" in str(found)
    inputs, labels = (side[found.test_rows] for side in numbered())
    assert found.test_score == pytest.approx(loss_on(final, inputs, labels))


def test_a_test_set_of_its_own_with_fewer_text_labels():
    names, (inputs, labels), (test_inputs, test_labels) = np.array([*"abc"]), table(), table(40, 1)
    kept = test_labels > 0
    found = search(data=(inputs, names[labels]), test=(test_inputs[kept], names[test_labels[kept]]))
    expected = loss_on(found.best_model, test_inputs[kept], test_labels[kept])
    assert found.test_score == pytest.approx(expected)


def test_a_failing_setting_is_reported_and_the_rest_go_on():
    space = [{"lr": [0.05, -1.0, float("inf")]}, {"hidden": ["wide"]}]
    with pytest.warns(ol.OverfitWarning, match="6 of 12 jobs failed.*Invalid learning rate"):
        found = search(space=space)
    assert list(found.results["status"]) == ["complete", "failed", "diverged", "failed"]
    assert "Invalid learning rate" in found.results["error"][1]
    assert "Traceback" in found.failures[0].traceback
    assert found.best_params == {"lr": 0.05}
    assert found.corrected_score == pytest.approx(found.best_score)


def test_no_winner_is_named_when_all_diverge():
    with pytest.raises(RuntimeError, match="No setting gave a finite val_loss"):
        search(space={"lr": [float("inf")]})


@pytest.mark.parametrize("cv", [5, 0.3])
def test_on_noise_the_corrected_score_is_no_better_than_chance(cv):
    generator, best, corrected, above = np.random.default_rng(0), [], [], 0
    for seed in range(12):
        data = generator.normal(size=(100, 6)), np.arange(100) % 2
        space = {"random_state": range(6), "max_features": [1], "splitter": ["random"]}
        found = search(TREE, space, data, cv, seed=seed, refit=False)
        best.append(found.best_score)
        corrected.append(found.corrected_score)
        above += found.corrected_interval[0] > 0.5
    assert np.mean(best) > 0.545
    assert np.mean(corrected) < np.mean(best) - 0.03
    assert above <= 1


def test_results_reach_the_hparams_view():
    found = search(Net, log_dir="board", params={"hidden": 8})
    for number, row in found.results.iterrows():
        events = EventAccumulator(str(Path("board/version_0", f"setting_{number}"))).Reload()
        content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        settings = metadata.parse_session_start_info_plugin_data(content).hparams
        assert settings["lr"].number_value == row["lr"]
        assert events.Scalars("held_out/val_loss")[0].value == pytest.approx(row["mean"])


def test_one_bar_counts_the_jobs(capsys):
    search(progress=True, runner="trainer", cv=2, trainer={"max_epochs": 1})
    output = capsys.readouterr()
    assert "5/5" in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": {"lr": 0.1}}, "values to try for 'lr' must be a list"),
        ({"space": {"lr": stats.uniform()}}, "needs `trials=`"),
        ({"space": {"rate": [0.1]}}, "cannot take these settings"),
        ({"space": {name: range(100) for name in "abcd"}}, "limit is 1,000,000"),
        ({"params": {"lr": 1}}, "lr is both searched and fixed"),
        ({"sampler": "bayes", "trials": 2}, "must be 'tpe' or an Optuna sampler"),
        ({"test": 0.2, "refit": False}, "needs refit=True"),
        ({"prune": 1}, "`prune` must be"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        search(**changes)
