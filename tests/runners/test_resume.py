"""A study with a folder survives being killed, and refuses a folder that is another's."""

import errno
import itertools
import os
import random
import signal
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import overfit_lightning as ol
from overfit_lightning.runners.workers import Workers
from tests.support.studied import Net, Rows, cross_validate, search, table

SPACE = {"lr": [0.01, 0.05], "hidden": [4, 8]}


@pytest.fixture
def trained(monkeypatch):
    """The jobs that have been sent off to be trained."""
    jobs, run_tasks = [], Workers.run

    def counting(workers, setup, tasks, *others):
        jobs.extend(job for task in tasks for job in task.jobs)
        return run_tasks(workers, setup, tasks, *others)

    monkeypatch.setattr(Workers, "run", counting)
    return jobs


def killed_at(moment, work):
    """Run ``work`` in a child that dies at that forward pass, or step of writing a file."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    try:
        torch.set_num_threads(1)
        moments, fsync = itertools.count(), os.fsync

        def tick(*_):
            if next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        register_module_forward_hook(lambda layer, *_: tick() if type(layer) is Net else None)
        os.fsync = lambda file: (tick(), fsync(file), tick())
        work()
    finally:
        os._exit(0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_search_killed_at_20_points_resumes_to_the_same_result(trained):
    run = partial(search, space=SPACE, test=0.2, params={"dropout": 0.2}, trainer={"max_epochs": 1})
    expected, left = run(), set()
    for moment in random.Random(0).sample(range(20, 110), 20):
        assert killed_at(moment, partial(run, folder=f"study{moment}"))
        saved = len(list(Path(f"study{moment}").glob("jobs/*.pt")))
        trained.clear()
        found = run(folder=f"study{moment}")
        assert len(trained) == 13 - saved
        assert list(found.results["mean"]) == pytest.approx(list(expected.results["mean"]), 1e-5)
        assert found.best_params == expected.best_params
        assert found.test_scores == pytest.approx(expected.test_scores, 1e-5)
        left.add(len(trained))
    assert len(left) > 6


class Late(Net):
    """Builds a layer in ``setup``, and keeps what it learns of the data in a plain attribute."""

    offset = 0.0

    def setup(self, stage):
        if not hasattr(self, "head"):
            self.head = nn.Linear(3, 3)

    def on_train_start(self):
        self.offset = next(iter(self.trainer.train_dataloader))[0].mean()

    def forward(self, inputs):
        return self.head(self.net(inputs - self.offset))


@pytest.mark.parametrize("make_model", [Net, Late])
def test_a_finished_study_gives_its_models_back_without_training(make_model, trained):
    first = cross_validate(make_model, cv=2, folder="study")
    trained.clear()
    again = cross_validate(make_model, cv=2, folder="study", n_jobs=2)
    np.testing.assert_array_equal(again.predictions, first.predictions)
    assert again.to_dict() == first.to_dict()
    assert not trained


def test_estimators_are_not_pickled_but_fitted_again_when_asked_for(trained):
    run = partial(search, DecisionTreeClassifier, {"max_depth": [1, 4]}, folder="study")
    first = run()
    trained.clear()
    again = run()
    assert not trained
    inputs = table(50, seed=3)[0]
    assert (again.best_model.predict(inputs) == first.best_model.predict(inputs)).all()


def test_only_the_failed_jobs_run_again(trained):
    def make_model(lr):
        if lr > 0.01 and not Path("mended").exists():
            raise OSError("the weights could not be fetched")
        return Net(lr)

    with pytest.warns(ol.OverfitWarning, match="could not be fetched"):
        search(make_model, folder="study", refit=False)
    Path("mended").touch()
    trained.clear()
    assert search(make_model, folder="study", refit=False).best_params == {"lr": 0.05}
    assert len(trained) == 3


def test_a_full_disk_ends_the_study_and_spoils_nothing(monkeypatch, trained):
    def nearly_full(file, room=itertools.count(4, -1)):  # noqa: B008
        if next(room) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", nearly_full)
        with pytest.raises(OSError, match="No space left"):
            search(folder="study")
    assert len(list(Path("study/jobs").iterdir())) == 2
    assert search(folder="study").best_score == pytest.approx(search().best_score, 1e-5)


def one_value_changed():
    inputs, labels = table()
    inputs[50, 3] += 1
    return inputs, labels


def stopping(patience):
    return {"callbacks": [ol.DivergenceEarlyStopping(rule=ol.rules.Patience(patience))]}


class Edited(Net):
    def forward(self, inputs):
        return self.net(2 * inputs)


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"data": one_value_changed()}, "the data"),
        ({"data": Rows(noise=0.1)}, {"data": Rows(noise=0.2)}, "the data"),
        ({}, {"space": {"lr": [1e-4, 0.06]}}, "space"),
        ({}, {"seed": 1}, "seed"),
        ({}, {"cv": 2}, "cv"),
        ({}, {"batch_size": 8}, "batch_size"),
        ({}, {"trainer": {"max_epochs": 2}}, "trainer"),
        ({"trainer": stopping(1)}, {"trainer": stopping(2)}, "trainer"),
        (*({"trainer": {"callbacks": ol.WeightPenalty(x)}} for x in (0.1, 0.2)), "trainer"),
        ({}, {"make_model": partial(Net, hidden=5)}, "the model"),
        ({}, {"make_model": type("Net", (Edited,), {})}, "the model"),
    ],
)
def test_a_folder_of_other_data_or_settings_is_refused(before, after, named):
    search(folder="study", refit=False, **before)
    search(folder="study", refit=False, **before)
    with pytest.raises(ValueError, match=f"differs from this one in: .*{named}"):
        search(folder="study", refit=False, **after)


RATE, WEIGHTS, CALLS = 0.05, torch.ones(3), {"steps": 0}


def penalty(logits):
    return logits.square().mean()


class Scripted(Net):
    """Takes its settings from wherever a script keeps them, and counts its steps."""

    factor, fits = 1.0, 0

    def __init__(self, config):
        super().__init__()
        self.config, self.loss = config, nn.CrossEntropyLoss(WEIGHTS)

    def training_step(self, batch, batch_idx):
        CALLS["steps"] += 1
        Scripted.fits += batch_idx == 0
        logits = self(batch[0])
        return self.loss(logits, batch[1]) + self.factor * self.config.strength * penalty(logits)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sys.modules[__name__], "RATE", 0.1),
        (sys.modules[__name__], "WEIGHTS", torch.tensor([1.0, 9, 1])),
        (sys.modules[__name__], "penalty", torch.norm),
        (Scripted, "factor", 2.0),
        (None, "strength", 0.2),
    ],
)
def test_an_edit_anywhere_in_the_script_is_noticed(owner, name, value, monkeypatch):
    configs = [Namespace(strength=0.1)]
    run = partial(cross_validate, lambda: Scripted(configs[0]), cv=0.3, folder="study")
    assert run().mean == run().mean
    monkeypatch.setattr(owner or configs[0], name, value)
    with pytest.raises(ValueError, match="the model"):
        run()


class FromTheEnvironment(Net):
    def training_step(self, batch, batch_idx):
        is_late = self.current_epoch >= 7
        return super().training_step(batch, batch_idx) * (
            float(os.environ["LATE"]) if is_late else 1
        )

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), float(Path("rate").read_text()))
        drop = torch.optim.lr_scheduler.StepLR(optimizer, int(os.environ["DROP"]))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": drop, "interval": "step"}}


@pytest.mark.parametrize("change", ["file", "LATE", "DROP"])
def test_a_change_that_no_source_shows_is_noticed(change, monkeypatch):
    Path("rate").write_text("0.1")
    monkeypatch.setenv("LATE", "1")
    monkeypatch.setenv("DROP", "25")
    run = partial(cross_validate, FromTheEnvironment, folder="study", trainer={"max_epochs": 9})
    assert run().mean == run().mean
    if change == "file":
        Path("rate").write_text("0.11")
    else:
        monkeypatch.setenv(change, "125")
    with pytest.raises(ValueError, match="the model"):
        run()


class Patient(Net):
    plateau, stopping, first_step = 50, 50, 1000

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + (self.global_step >= self.first_step))

    def configure_callbacks(self):
        return EarlyStopping("val_loss", patience=self.stopping)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=self.plateau)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


@pytest.mark.parametrize("name", ["plateau", "stopping", "first_step"])
def test_a_change_that_acts_late_is_noticed(name, monkeypatch):
    cross_validate(Patient, cv=2, folder="study")
    monkeypatch.setattr(Patient, name, 7)
    with pytest.raises(ValueError, match="the model"):
        cross_validate(Patient, cv=2, folder="study")


def test_a_change_to_what_a_scorer_is_given_is_noticed():
    run = partial(cross_validate, folder="study", monitor="neg_log_loss")
    run(predict=lambda model, batch: model(batch[0]))
    with pytest.raises(ValueError, match="the model"):
        run(predict=lambda model, batch: model(batch[0]) / 2)


def test_files_that_a_collate_function_opens_are_part_of_the_data():
    def collate(rows):
        return torch.load("pixels.pt")[rows], torch.from_numpy(labels[rows])

    inputs, labels = table()
    torch.save(torch.from_numpy(inputs), "pixels.pt")
    options = {"loader": {"collate_fn": collate}, "labels": labels, "folder": "study"}
    cross_validate(data=list(range(90)), **options)
    torch.save(torch.from_numpy(one_value_changed()[0]), "pixels.pt")
    with pytest.raises(ValueError, match="the data"):
        cross_validate(data=list(range(90)), **options)


def test_harmless_changes_go_through(trained):
    class Reworded(Net):
        """The same network, under another name and with a note."""

        def forward(self, rows):
            self.note = "unused"
            return self.net(rows)

    def options(verbose, **others):
        return {"callbacks": [ol.DivergenceEarlyStopping(verbose=verbose)], **others}

    first = cross_validate(folder="study", trainer=options(True))
    trained.clear()
    again = cross_validate(Reworded, folder="study", trainer=options(False, log_every_n_steps=3))
    assert (again.mean, trained) == (first.mean, [])


def test_a_study_that_started_on_an_empty_folder_does_not_join_another():
    def progress(*arguments):
        monkeypatch.undo()
        cross_validate(partial(Net, hidden=5), folder=Path("study").resolve())
        return run_tasks(*arguments)

    run_tasks, monkeypatch = Workers.run, pytest.MonkeyPatch()
    monkeypatch.setattr(Workers, "run", progress)
    with pytest.raises(ValueError, match="the model"):
        cross_validate(folder="study")
    other = partial(cross_validate, partial(Net, hidden=5))
    assert other(folder="study").mean == pytest.approx(other().mean)


class Centred(Net):
    def on_train_start(self):
        mean = next(iter(self.trainer.train_dataloader))[0].mean(0)
        self._kept = self.hold(mean)

    def forward(self, inputs):
        return self.net(inputs - torch.as_tensor(self.unpack(getattr(self, "_kept", None))))


def centred(hold, unpack):
    methods = {"hold": hold, "unpack": lambda kept: 0 if kept is None else unpack(kept)}
    return type("Held", (Centred,), {name: staticmethod(x) for name, x in methods.items()})


def test_arrays_and_private_attributes_are_stored(trained):
    make_model = centred(lambda mean: {"mean": [mean.numpy()]}, lambda kept: kept["mean"][0])
    first = cross_validate(make_model, folder="study").predictions
    trained.clear()
    np.testing.assert_array_equal(cross_validate(make_model, folder="study").predictions, first)
    assert not trained


def test_a_model_that_cannot_be_stored_is_said_so_and_fitted_again():
    make_model = centred(lambda mean: Namespace(mean=mean), lambda kept: kept.mean)
    with pytest.warns(ol.OverfitWarning, match="only its scores are saved"):
        first = cross_validate(make_model, folder="study").predictions
    np.testing.assert_array_equal(cross_validate(make_model, folder="study").predictions, first)


def test_damaged_and_foreign_files_are_named():
    cross_validate(folder="study")
    job = next(Path("study/jobs").iterdir())
    torch.save({"outcome": partial(print, "ran")}, job)
    with pytest.raises(ValueError, match=f"{job.name} is damaged.*Delete it"):
        cross_validate(folder="study")
    Path("study/study.json").write_text('{"format_version": 3}')
    with pytest.raises(ValueError, match="has format 3"):
        cross_validate(folder="study")
