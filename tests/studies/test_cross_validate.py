"""cross_validate: its scores, its inputs, and that it does not leak."""

import copy
import json
import random
import signal
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from scipy import stats
from sklearn import model_selection as ms
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn
from torch.utils.data import DataLoader, random_split

import overfit_lightning as ol
from tests.support.studied import (
    Binary,
    Net,
    Regressor,
    Rows,
    Scaled,
    Spy,
    cross_validate,
    loss_on,
    numbered,
    table,
    tensors,
)


@pytest.mark.parametrize("runner", ["stacked", "trainer"])
def test_scores_and_predictions_are_those_of_the_fold_models(runner, capfd):
    inputs, labels = table()
    result = cross_validate(params={"dropout": 0.3}, runner=runner)
    assert capfd.readouterr() == ("", "")
    assert sorted(np.concatenate([held for _, held in result.folds])) == list(range(90))
    for fold, (model, (train, held)) in enumerate(zip(result.models, result.folds, strict=True)):
        assert result.scores[fold] == pytest.approx(loss_on(model, inputs[held], labels[held]))
        trained = loss_on(model, inputs[train], labels[train])
        assert result.train_scores[fold] == pytest.approx(trained)
        logits = model(torch.from_numpy(inputs[held])).detach()
        np.testing.assert_allclose(result.predictions[held], logits, atol=1e-6)
        accuracy = (logits.argmax(1).numpy() == labels[held]).mean()
        assert result.fold_table.loc[(fold, "val_acc"), "held_out"] == pytest.approx(accuracy)
    scale = np.sqrt((1 / 3 + 1 / 2) * result.scores.var(ddof=1))
    assert result.interval == pytest.approx(stats.t.interval(0.95, 2, result.mean, scale))
    assert result.gap == pytest.approx(result.mean - result.train_scores.mean())
    assert result.table.loc["val_acc", "gap"] > 0
    assert result.mean < 0.9 < np.log(3)
    assert (result.runner, result.prediction_kind) == (runner, "logits")
    assert json.loads(json.dumps(result.to_dict()))["mean"] == result.mean
    assert f"{result.mean:.4g}" in str(result)
    assert not list(Path().iterdir())
    assert result.plot().axes


def test_the_seed_decides_and_the_callers_random_streams_are_left_alone():
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    L.seed_everything(1, verbose=False)
    expected = draws()
    L.seed_everything(1, verbose=False)
    first = cross_validate(data=Rows(noise=0.1))
    assert len(first.predictions) == 90
    assert draws() == expected
    with torch.no_grad():
        assert list(cross_validate(data=Rows(noise=0.1)).scores) == list(first.scores)
    assert cross_validate(data=Rows(noise=0.1), seed=1).mean != first.mean


class Plateau(Spy):
    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            own := super().configure_optimizers()
        )
        return {"optimizer": own, "lr_scheduler": scheduler, "monitor": "val_loss"}


class OwnStopper(Spy):
    def configure_callbacks(self):
        return EarlyStopping("val_loss")


@pytest.mark.parametrize(
    ("make_model", "callbacks", "validates"),
    [
        (Spy, [], False),
        (Spy, [ol.WeightPenalty(l1=1e-4), ol.DropoutScheduler(ol.schedules.Constant(0.1))], False),
        (Spy, [EarlyStopping("val_loss")], True),
        (Spy, [ModelCheckpoint(monitor="val_loss")], True),
        (Spy, ol.guard(), True),
        (Plateau, [], True),
        (OwnStopper, [], True),
    ],
)
def test_the_fit_never_sees_the_fold_that_scores_it(make_model, callbacks, validates):
    groups = np.arange(60) // 3
    trainer = {"callbacks": callbacks, "max_epochs": 1}
    result = cross_validate(make_model, numbered(), cv=2, groups=groups, trainer=trainer)
    assert result.validated == validates
    for model, (train, held) in zip(result.models, result.folds, strict=True):
        assert set(model.trained) | set(model.validated) == set(train)
        assert bool(model.validated) == validates
        assert set(groups[model.trained]).isdisjoint(groups[[*model.validated, *held]])
        assert sorted(model.scored) == sorted({*model.trained, *held})


@pytest.mark.parametrize(
    "make_model", [lambda: Net(hidden=64, classes=2), KNeighborsClassifier(1)], ids=["net", "knn"]
)
def test_labels_that_are_random_by_group_can_be_learnt_only_through_a_leak(make_model):
    generator, groups = np.random.default_rng(0), np.arange(300) // 5
    inputs = generator.normal(size=(60, 6))[groups] + 0.01 * generator.normal(size=(300, 6))
    data = inputs, generator.integers(2, size=60)[groups]
    trainer = {"max_epochs": 20, "callbacks": [ol.DivergenceEarlyStopping()]}
    options = {"cv": 5, "monitor": "val_acc", "trainer": trainer}
    assert cross_validate(make_model, data, **options).mean > 0.9
    honest = cross_validate(make_model, data, groups=groups, **options)
    assert honest.interval[0] < 0.5
    assert honest.mean < 0.62


@pytest.mark.parametrize("runner", ["stacked", "trainer"])
def test_each_job_gets_its_own_copy_of_a_backbone_that_all_are_handed(runner):
    def around(backbone):
        model = Net()
        model.net[0] = backbone
        return model

    backbone = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.5))
    before = copy.deepcopy(backbone)
    shared = cross_validate(lambda: around(backbone), runner=runner)
    copied = cross_validate(lambda: around(copy.deepcopy(before)), runner=runner)
    assert list(shared.scores) == list(copied.scores)
    assert torch.equal(backbone[0].weight, before[0].weight)
    assert backbone.training
    assert "forward" not in vars(backbone[1])


def test_each_job_logs_its_own_checks_under_its_setting_and_fold():
    trainer = {"logger": CSVLogger("logs", version=0)}
    for _ in range(2):
        cross_validate(cv=2, trainer=trainer, params={"lr": 0.05}, validation_size=0.2)
    logs = sorted(Path("logs/lightning_logs/lr=0.05").glob("*/metrics.csv"))
    assert {log.parent.name for log in logs} == {"fold_0", "fold_1", "fold_0-v1", "fold_1-v1"}
    assert [len(ol.read_log(log)) for log in logs] == [3] * 4


def test_time_order_reaches_the_inner_split():
    trainer = {"callbacks": [EarlyStopping("val_loss")], "max_epochs": 1}
    result = cross_validate(Spy, numbered(), ms.TimeSeriesSplit(2), trainer=trainer)
    for model, (_, held) in zip(result.models, result.folds, strict=True):
        assert max(model.trained) < min(model.validated) <= max(model.validated) < min(held)
    assert list(np.isnan(result.predictions[:, 0])) == [True] * 20 + [False] * 40


@pytest.mark.parametrize("runner", ["stacked", "trainer"])
def test_each_split_is_scored_with_fresh_metric_state(runner):
    class Accumulating(Net):
        def __init__(self):
            super().__init__()
            self.rows = torchmetrics.SumMetric()

        def validation_step(self, batch, batch_idx):
            self.rows.update(len(batch[0]))
            self.log("val_rows", self.rows.compute(), reduce_fx="max")
            return super().validation_step(batch, batch_idx)

    rows = cross_validate(Accumulating, runner=runner).table.loc["val_rows"]
    assert (rows["train"], rows["held_out"]) == (60, 30)


def test_a_single_split_has_an_interval_too():
    result = cross_validate(cv=0.3)
    assert [len(rows) for rows in result.folds[0]] == [63, 27]
    assert result.interval[0] < result.scores[0] == result.mean < result.interval[1]


def test_the_plain_view_is_the_one_that_is_scored():
    inputs, labels = table()
    result = cross_validate(data=Rows(noise=2.0), score_dataset=Rows())
    train, model = result.folds[0][0], result.models[0]
    assert result.train_scores[0] == pytest.approx(loss_on(model, inputs[train], labels[train]))
    assert result.mean > cross_validate(data=Rows()).mean


def test_a_data_module_is_built_from_each_jobs_own_rows():
    inputs, labels = table()
    result = cross_validate(data=Scaled, labels=labels, cv=2, validation_size=0.25)
    assert result.runner == "trainer"
    assert result.mean < 0.95
    for fold, (_, held) in enumerate(result.folds):
        loss = F.cross_entropy(torch.tensor(result.predictions[held]), torch.tensor(labels[held]))
        assert result.scores[fold] == pytest.approx(float(loss), rel=1e-5)
    plain = cross_validate(data=Scaled, labels=labels, cv=2)
    train, held = plain.folds[0]
    centred = inputs[held] - inputs[train].mean(0)
    assert plain.scores[0] == pytest.approx(loss_on(plain.models[0], centred, labels[held]), 1e-4)


def forms_of_the_table():
    inputs, labels = table()
    names = np.array(["a", "b", "c"])[labels]
    frame = pd.DataFrame(inputs.astype(float), index=np.arange(90)[::-1])
    yield frame, pd.Series(names, dtype="category")
    yield frame.astype("Float64"), pd.DataFrame({"y": labels.astype(np.int32)})
    yield inputs.tolist(), names.tolist()
    yield np.asfortranarray(inputs), labels.astype(np.uint8)
    yield torch.from_numpy(inputs).double(), torch.from_numpy(labels)
    yield tensors()
    yield Rows()


@pytest.mark.parametrize("data", forms_of_the_table())
def test_every_form_of_the_data_gives_the_same_scores(data):
    assert cross_validate(data=data).scores == pytest.approx(cross_validate().scores, rel=1e-5)


def test_a_column_of_values_keeps_its_shape():
    class Column(Regressor):
        def forward(self, inputs):
            return self.net(inputs)

    inputs = table()[0]
    frame = cross_validate(Column, (inputs, pd.DataFrame(inputs[:, :1])))
    assert frame.mean == pytest.approx(cross_validate(Regressor, (inputs, inputs[:, 0])).mean, 1e-4)


def test_predictions_in_an_unknown_order_are_refused():
    class Shuffling(Scaled):
        def val_dataloader(self):
            return DataLoader(self.val, 16, shuffle=True)

    with pytest.raises(ValueError, match="does not shuffle"):
        _ = cross_validate(data=Shuffling, labels=table()[1], cv=0.3).predictions


def test_part_of_a_dataset():
    part, _ = random_split(tensors(), [60, 30], torch.Generator().manual_seed(0))
    inputs, labels = table()
    expected = cross_validate(data=(inputs[part.indices], labels[part.indices]))
    assert list(cross_validate(data=part).scores) == list(expected.scores)


def test_what_the_predictions_are():
    class Squashed(Binary):
        def forward(self, inputs):
            return super().forward(inputs).sigmoid()

        def training_step(self, batch, batch_idx):
            return F.binary_cross_entropy(self(batch[0]), batch[1].float())

        validation_step = training_step

    def nearly_constant():
        model = Binary(lr=1e-6)
        model.net[2].weight.data *= 0.01
        model.net[2].bias.data.fill_(0.5)
        return model

    inputs, labels = table(classes=2)
    assert cross_validate(Squashed, (inputs, labels)).prediction_kind == "probabilities"
    assert cross_validate(nearly_constant, (inputs, labels)).prediction_kind == "logits"
    assert cross_validate(Regressor, (inputs, inputs[:, 0])).prediction_kind == "values"
    softmax = cross_validate(predict=lambda model, batch: model(batch[0]).softmax(1))
    assert softmax.prediction_kind == "probabilities"


def test_a_module_that_cannot_predict_still_gets_its_scores():
    class Paired(Net):
        def forward(self, inputs, scale):
            return self.net(inputs) * scale

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0], 1), batch[1])

        validation_step = training_step

    result = cross_validate(Paired)
    assert result.mean == pytest.approx(cross_validate().mean, rel=1e-5)
    with pytest.raises(ValueError, match="Pass predict="):
        _ = result.predictions


@pytest.mark.parametrize(
    ("estimator", "monitor", "scoring", "sign"),
    [
        (LogisticRegression(), None, "accuracy", 1),
        (LogisticRegression, "val_loss", "neg_log_loss", -1),
        (LogisticRegression(), "f1_macro", "f1_macro", 1),
        (Ridge(), None, "neg_mean_squared_error", -1),
    ],
)
def test_estimators_score_as_in_scikit_learn(estimator, monitor, scoring, sign):
    (inputs, labels), cv = table(), ms.KFold(3, shuffle=True, random_state=0)
    result = ol.cross_validate(estimator, (inputs, labels), cv, monitor=monitor, progress=False)
    reference = estimator() if isinstance(estimator, type) else estimator
    expected = ms.cross_val_score(reference, inputs, labels, cv=cv, scoring=scoring)
    assert result.scores == pytest.approx(sign * expected, rel=1e-5)
    method = "predict" if isinstance(reference, Ridge) else "predict_proba"
    expected = ms.cross_val_predict(reference, inputs, labels, cv=cv, method=method)
    np.testing.assert_allclose(result.predictions, expected, atol=1e-5)


def test_a_pipeline_gets_its_data_frame():
    frame = pd.DataFrame({"colour": ["red", "green", "blue"] * 10})
    encoder = make_column_transformer((OneHotEncoder(), ["colour"]))
    model = make_pipeline(encoder, LogisticRegression())
    assert ol.cross_validate(model, (frame, frame["colour"]), progress=False).mean == 1


def with_a_gap():
    frame = pd.DataFrame(table()[0], columns=list("abcdef"))
    frame.loc[7, "c"] = np.nan
    return frame, table()[1]


class Unscored(Net):
    validation_step = L.LightningModule.validation_step


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"make_model": Net()}, "must build a fresh model"),
        ({"make_model": lambda: nn.Linear(6, 3)}, "must return a LightningModule"),
        ({"make_model": lambda model=Net(): model}, "returns the same module"),  # noqa: B008
        ({"make_model": Unscored}, "needs a validation_step"),
        ({"params": {"lrate": 1}}, "cannot take these settings.*lrate"),
        ({"data": DataLoader(tensors())}, r"Pass its \.dataset"),
        ({"data": Scaled([0], [1])}, r"function of \(train_rows, val_rows\)"),
        ({"data": Scaled}, "needs `labels=`"),
        ({"data": (table()[0], table(80)[1])}, "`y` has 80 rows and the dataset has 90"),
        ({"data": with_a_gap()}, "row 7, column 'c'"),
        ({"data": (with_a_gap()[0].assign(c="x"), table()[1])}, "column 'c' of X holds"),
        ({"groups": [1, 2]}, "`groups` has 2 rows"),
        ({"score_dataset": Rows(10)}, "`score_dataset` has 10 rows"),
        ({"loader": {"sampler": [0]}}, "cannot set sampler"),
        ({"trainer": {"max_epoch": 2}}, "max_epoch"),
        ({"trainer": {"max_epochs": None}}, "Say how long"),
        ({"trainer": {"strategy": "ddp"}}, "Each job runs on one device"),
        ({"monitor": "val_f1"}, "'val_f1' was not logged. Validation gave: val_loss, val_acc"),
        ({"params": {"classes": 2}}, "(?s)Every job failed.*out of bounds"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        cross_validate(**changes)


def test_ctrl_c_stays_an_interrupt():
    class Interrupted(Net):
        def on_train_start(self):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        cross_validate(Interrupted)
    assert signal.getsignal(signal.SIGINT) is handler
