"""Logs that real Trainers and TensorBoard's own writer leave, and folders of them."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

import overfit_lightning as ol
from tests.support import FIXTURES
from tests.support.sample_logs import FALLING, TRAIN, VAL, table, trainer_state, write
from tests.support.tiny import Net, Witness, fit, loaders, make_trainer

LOGGERS = ("csv", "events")


def logged_fit(*callbacks, module=None, version=None, **options):
    witness = Witness()
    loggers = [CSVLogger(".", "csv", version), TensorBoardLogger(".", "events", version)]
    trainer = fit(
        module or Net(), witness, *callbacks, logger=loggers, log_every_n_steps=1, **options
    )
    return trainer, witness.series("val_loss")


class Noting(Net):
    def __init__(self):
        super().__init__()
        self.losses = []

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())


@pytest.mark.parametrize("interval", [4, 2])
def test_lightning_loggers(interval):
    module = Noting()
    trainer, val = logged_fit(LearningRateMonitor(), module=module, val_check_interval=interval)
    for closer in (trainer, make_trainer(logger=trainer.loggers)):
        closer.validate(module, loaders()[0], verbose=False)
    trainer.test(module, loaders()[1], verbose=False)
    for folder in LOGGERS:
        (run,) = ol.read_runs(folder)
        assert run.history.val == pytest.approx(val)
        assert run.history.train == pytest.approx(np.reshape(module.losses, (-1, interval)).mean(1))
        assert run.history.epochs == sorted([0, 1, 2, 3] * (4 // interval))
        assert run.plan.rates[-1] == pytest.approx(0.05)


def test_validation_logged_for_each_batch_only():
    class PerBatch(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.current_epoch + batch_idx / 2, on_step=True, on_epoch=False)

    logged_fit(module=PerBatch())
    for folder in LOGGERS:
        assert ol.read_log(folder).val == [0.25, 1.25, 2.25, 3.25]


@pytest.mark.parametrize(("version", "epoch"), [(None, 3), (None, 1), (0, 1)])
def test_resumed_runs(version, epoch):
    saver = ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
    _, before = logged_fit(saver, version=version)
    with pytest.warns(UserWarning, match="callbacks"):
        _, after = logged_fit(version=version, max_epochs=6, ckpt_path=f"saved/epoch={epoch}.ckpt")
    for folder in LOGGERS if version is None else ["events"]:  # CSVLogger deletes its old file
        runs = ol.read_runs(folder)
        assert runs[-1].history.val == pytest.approx(before[: epoch + 1] + after)
        assert runs[-1].history.epochs == list(range(6))
        assert len(runs) == (2 if (version, epoch) == (None, 1) else 1)


def test_the_monitors_tags_and_checkpoint():
    monitor = ol.GapMonitor(verbose=False)
    logged_fit(monitor, ModelCheckpoint("saved", filename="last"))
    for folder in LOGGERS:
        history = ol.read_log(folder)
        assert (history.name, history.train_source) == ("val_loss", "clean")
        for side in ("train", "val", "running"):
            assert getattr(history, side) == pytest.approx(getattr(monitor.history, side))
        accuracy = ol.read_log(folder, val="val_acc")
        assert accuracy.train == pytest.approx(monitor.histories["val_acc"].train)
    assert ol.read_log("saved/last.ckpt") == ol.read_log("saved") == monitor.history
    assert ol.read_log("saved/last.ckpt", val="val_acc") == monitor.histories["val_acc"]


def test_a_checkpoint_of_format_1():
    assert len(ol.read_log(FIXTURES / "format-1.ckpt")) == 6


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"hyper_parameters": argparse.Namespace()}, "argparse.Namespace.*could run code"),
        ({"callbacks": {}}, "no state of GapMonitor"),
        ({"callbacks": {"GapMonitor": {"format_version": 3, "histories": {}}}}, "format 3"),
        ({"callbacks": {"GapMonitor": {"format_version": 1, "histories": 3}}}, "damaged"),
    ],
)
def test_unusable_checkpoints(saved, message):
    torch.save(saved, "last.ckpt")
    with pytest.raises(ValueError, match=message):
        ol.read_log("last.ckpt")


def test_keras_folders():
    for folder, values in (("train", TRAIN), ("validation", VAL)):
        writer = Writer(f"fit/{folder}")
        for epoch, value in enumerate(values):
            writer.add_scalar("epoch_loss", value, epoch)
            other = "batch_loss" if folder == "train" else "evaluation_loss_vs_iterations"
            writer.add_scalar(other, 7, 10 * epoch)
        writer.close()
    history = ol.read_log("fit")
    assert (history.train, history.val) == (pytest.approx(TRAIN), pytest.approx(VAL))
    assert history.epochs == list(range(20))


def write_by_hand(folder):
    """Training by the batch and validation by the epoch, as many scripts log them."""
    with SummaryWriter(folder) as writer:
        writer.add_text("loss notes", "none")
        for epoch, (train, val) in enumerate(zip(TRAIN, VAL, strict=True)):
            for batch in range(5):
                writer.add_scalar("Loss/train", train + batch - 2, 5 * epoch + batch)
            writer.add_scalar("Loss/test", val, epoch, new_style=True)
    return next(Path(folder).iterdir())


def test_curves_on_different_counters():
    history = ol.read_log(write_by_hand("run"))
    assert (history.train, history.val) == (pytest.approx(TRAIN, abs=1e-6), pytest.approx(VAL))


def test_add_scalars_and_add_hparams():
    with SummaryWriter("run") as writer:
        for epoch, (train, val) in enumerate(zip(TRAIN, VAL, strict=True)):
            sides = {"Training": train, "Validation": val}
            writer.add_scalars("Training vs. Validation Loss", sides, epoch)
        writer.add_hparams({"width": 8}, {"hparam/val_loss": 0.1})
    history = ol.read_log("run")
    assert (history.train, history.val) == (pytest.approx(TRAIN), pytest.approx(VAL))


def test_cut_and_damaged_event_files():
    file = write_by_hand("run")
    data = file.read_bytes()
    for ending in (data[:-9], data[:-50] + b"\0" * 100):
        file.write_bytes(ending)
        assert ol.read_log("run").val[:19] == pytest.approx(VAL[:19])
    for damaged, message in ((data[:500] + data[501:], "damaged at byte"), (b"text" * 9, "not an")):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            ol.read_log("run")


def test_a_folder_gives_each_run_once():
    write("all/version_10/metrics.csv", table(val=FALLING))
    write("all/version_9/metrics.csv", table())
    write_by_hand("all/version_9")
    write("all/bert/checkpoint-90/trainer_state.json", trainer_state()[:2000])
    write("all/bert/checkpoint-200/trainer_state.json", trainer_state())
    write_by_hand("all/bert/runs/today")
    write("all/data.csv", "age,income\n3,4\n")
    write("all/config.json", '{"loss": "mse", "layers": [3, 4]}')
    write("all/scores.json", '{"epoch": 3, "eval_loss": 0.5}')
    write("all/notes.txt", "The loss looked odd.")
    Path("all/loop").symlink_to(Path("all").resolve())
    runs = ol.read_runs("all")
    assert [run.name for run in runs] == ["bert/checkpoint-200", "version_9", "version_10"]
    assert [run.history.val for run in runs] == [VAL, VAL, FALLING]
    with pytest.raises(ValueError, match="3 runs: bert/checkpoint-200, version_9, version_10"):
        ol.read_log("all")
