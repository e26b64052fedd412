"""Advice follows from the run, and a fit ends with one voice."""

import ast
import re

import numpy as np
import pytest
from lightning.pytorch.callbacks import EarlyStopping

import overfit_lightning as ol
from overfit_lightning.curves.advice import Circumstances
from overfit_lightning.curves.diagnosis import diagnose_fit
from tests.curves.test_diagnosis import FALLING, RUNS
from tests.support.tiny import Net, fit

STEERED = {"steered": ("dropout", "weight_decay"), "max_dropout": 0.5, "is_averaged": True}


def advised(run, target=None, **known):
    history = run if isinstance(run, ol.History) else ol.History(*RUNS[run])
    return diagnose_fit(history, target, None, Circumstances(**known))


@pytest.mark.parametrize("verdict", RUNS)
@pytest.mark.parametrize("known", [{}, STEERED, STEERED | {"dropout": 0.2, "remedies": ("Mixup",)}])
def test_every_verdict_comes_with_a_line_of_code(verdict, known):
    diagnosis = advised(verdict, **known)
    assert ast.parse(diagnosis.code).body
    assert diagnosis.code in str(diagnosis)
    for name in re.findall(r"\bol\.(\w+)", diagnosis.code):
        assert hasattr(ol, name)


def test_names_what_was_tried_and_asks_for_no_more_of_it():
    diagnosis = advised("overfitting", dropout=0.5, weight_decay=1.25, **STEERED)
    tried, step = diagnosis.advice.rsplit(". ", 1)
    assert "dropout up to 0.5 (its cap), weight decay up to 1.25 and averaging" in tried
    assert "dropout" not in step
    assert "Augment" in diagnosis.code
    assert "Augment" not in advised("overfitting", dropout=0.5, remedies=("Mixup",), **STEERED).code
    assert "tune weight decay" in advised("overfitting", dropout=0.6).advice


@pytest.mark.parametrize("ratio", [1.0, 1.1, 1.3, 1.6, 2.0, 6.0])
@pytest.mark.parametrize("target", [None, 0.01])
def test_a_larger_model_only_where_there_is_no_gap(ratio, target):
    advice = advised(ol.History(FALLING, ratio * FALLING), target).advice
    assert ("larger model" in advice) == (ratio <= 1.1)


def test_no_larger_model_where_the_rate_died_or_the_score_is_perfect():
    frozen = ol.History(*RUNS["good_fit"], rates=0.5 ** np.arange(60))
    assert "learning rate fell from 1 " in advised(frozen).advice
    assert "test" in advised(ol.History([1] * 20, [1] * 20, mode="max")).code


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"max_epochs": -1, "max_steps": 40}, "max_steps=80"),
        ({"max_epochs": 20, "check_val_every_n_epoch": 3}, "max_epochs=40"),
        ({"max_epochs": 1, "val_check_interval": 0.25}, "val_check_interval=0.05"),
    ],
)
def test_the_code_changes_the_limit_that_the_fit_had(options, code):
    fit(
        Net(list(np.linspace(2, 1, 30))),
        monitor := ol.GapMonitor(train_source="running"),
        **options,
    )
    assert monitor.diagnosis.code == f"L.Trainer({code})"


def test_numbers_come_from_the_run():
    assert advised("improving").code == "L.Trainer(max_epochs=120)"
    by_steps = ol.History(*RUNS["improving"], steps=range(100, 6100, 100))
    assert advised(by_steps).code == "L.Trainer(max_steps=12000)"
    assert "lr=0.01 " in advised(ol.History(*RUNS["diverged"], rates=[0.03] * 60)).code
    assert advised("good_fit", 0.1, dropout=0.4).code == "ol.DropoutScheduler(0.2)"


@pytest.mark.parametrize(
    "stopper",
    [
        lambda: ol.DivergenceEarlyStopping(rule=lambda history: len(history) == 10),
        lambda: ol.DivergenceEarlyStopping(rule=lambda history: len(history) == 3),
        lambda: ol.DivergenceEarlyStopping("val_acc", rule=lambda history: len(history) == 10),
        lambda: EarlyStopping("val_loss", min_delta=10, patience=9),
    ],
)
def test_a_stopped_run_is_not_told_to_train_longer(stopper, capsys):
    script, monitor = list(np.linspace(2, 1, 20)), ol.GapMonitor(train_source="running")
    fit(Net(script), monitor, stopper(), max_epochs=20)
    assert monitor.diagnosis.verdict in ("improving", "too_short")
    assert "longer" not in capsys.readouterr().out
    assert "EarlyStopping(" in monitor.diagnosis.code


def test_guard_closes_with_one_block_that_gives_the_settings_of_the_best_weights(capsys):
    class Noting(Net):
        def on_train_epoch_start(self):
            rates[self.current_epoch] = self.net[3].p

    rates, stopper = {}, ol.DivergenceEarlyStopping(rule=ol.rules.Patience(3))
    monitor, regularizer, *_ = callbacks = ol.guard(stopper=stopper)
    fit(Noting(dropout=0.05), *callbacks, max_epochs=100)
    block = capsys.readouterr().out.split("overfit_lightning\n")[1].splitlines()
    labels = [line.partition(":")[0] for line in block[:-1]]
    assert labels == [
        "Stopped",
        "Restored",
        "Settled on",
        "Tried",
        "Verdict",
        "Gap",
        "Next",
    ]
    mean = sum(rates[epoch] for epoch in range(stopper.best_epoch + 1)) / (stopper.best_epoch + 1)
    assert f"dropout {mean:.2g}" in block[2]
    assert mean != regularizer.moves[-1]["dropout"]
    assert block[-2].endswith(monitor.diagnosis.advice)
