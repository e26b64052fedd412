"""A study and an ensemble saved by each released format still open. Never rewrite a fixture."""

import shutil
from functools import partial

import numpy as np
import pytest

import overfit_lightning as ol
from overfit_lightning.runners.workers import Workers
from tests.support import FIXTURES

ROWS = np.arange(48)
X, Y = np.stack([ROWS % 7, ROWS % 5, ROWS % 2], 1) / 8, np.array(["no", "yes"])[ROWS % 2]
MODEL = partial(ol.demo.MLP, hidden=3, features=3, classes=2)


def search(folder):
    trainer = {"max_epochs": 5, "callbacks": [ol.DivergenceEarlyStopping()]}
    options = {"test": 0.25, "trainer": trainer, "folder": folder, "progress": False}
    return ol.search(MODEL, {"lr": [0.001, 0.1]}, (X, Y), 2, **options)


def test_a_study_of_format_1(monkeypatch):
    def nothing_to_run(workers, setup, tasks, *_):
        assert not tasks
        yield from ()

    monkeypatch.setattr(Workers, "run", nothing_to_run)
    found = search(shutil.copytree(FIXTURES / "study-1", "study"))
    assert list(found.results["mean"]) == pytest.approx([0.6953, 0.6899], abs=1e-4)
    rows, model = found.test_rows, ol.Ensemble([found.best_model])
    right = model.predict_proba(X[rows])[np.arange(len(rows)), rows % 2]
    assert -np.log(right).mean() == pytest.approx(found.test_score, rel=1e-5)


def test_a_study_of_format_1_is_refused_for_another_model(monkeypatch):
    monkeypatch.setattr(ol.demo.MLP, "forward", lambda model, rows: 3 * model.network(rows))
    with pytest.raises(ValueError, match="differs from this one in: the model"):
        search(shutil.copytree(FIXTURES / "study-1", "study"))


def test_a_study_of_format_1_opens_wherever_the_default_rule_stops_today(monkeypatch):
    monkeypatch.setattr(ol.rules.Forecast, "reason_to_stop", lambda *_: "at once")
    found = search(shutil.copytree(FIXTURES / "study-1", "study"))
    assert list(found.results["mean"]) == pytest.approx([0.6953, 0.6899], abs=1e-4)


def test_an_ensemble_of_format_1():
    ensemble = ol.Ensemble.load(FIXTURES / "ensemble-1.pt", ol.demo.MLP)
    assert list(ensemble.predict(X[:2])) == ["no", "yes"]
    assert ensemble.predict_proba(X[:2])[:, 1] == pytest.approx([0.2568, 0.5496], abs=1e-4)
