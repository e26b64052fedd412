import csv
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import overfit_lightning as ol
from tests.support.tiny import Manual, Net, Stream, Witness, dataset, evaluate, fit, loaders


def with_step(step):
    return type("Custom", (Net,), {"validation_step": step})()


def watch(module, monitor=None, **options):
    monitor, witness = monitor or ol.GapMonitor(), Witness()
    fit(module, monitor, witness, **options)
    sides = dataset(32), dataset(24, seed=1)
    return monitor, [[evaluate(weights, side) for side in sides] for weights in witness.scored]


def test_gap_is_positive_when_validation_is_worse_in_either_mode():
    monitor, scores = watch(Net(), max_epochs=10)
    losses, accuracies = monitor.history.gap, monitor.histories["val_acc"].gap
    assert losses == pytest.approx([val[0] - train[0] for train, val in scores], abs=1e-6)
    assert accuracies == pytest.approx([train[1] - val[1] for train, val in scores], abs=1e-6)
    assert min(losses[-1], accuracies[-1]) > 0


def test_dropout_distorts_the_running_gap_and_not_the_clean_one():
    clean, running = ol.GapMonitor(), ol.GapMonitor(train_source="running")
    same_rows = loaders()[0], loaders()[0]
    fit(Net(dropout=0.8), clean, running, data=same_rows)
    assert clean.history.gap == pytest.approx([0] * 4, abs=1e-6)
    assert max(running.history.gap) < -0.1
    assert "running" in running.diagnosis.summary


@pytest.mark.parametrize("module_class", [Net, Manual])
@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}, {"accumulate_grad_batches": 3}])
def test_running_loss_is_the_mean_since_the_last_check(module_class, options):
    if module_class is Manual and "accumulate_grad_batches" in options:
        options = {"check_val_every_n_epoch": 2}
    expected, pending = [], []

    class Noting(module_class):
        def loss(self, batch):
            loss = super().loss(batch)
            if self.training:
                pending.extend([loss.item()] * len(batch[0]))
            elif pending:
                expected.append(sum(pending) / len(pending))
                pending.clear()
            return loss

    monitor = ol.GapMonitor(train_source="running")
    fit(Noting(), monitor, data=(DataLoader(dataset(27), 8), loaders()[1]), **options)
    assert monitor.history.train == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", ["val/loss", "valid_loss", "loss/val", "Val Loss", "val_mse"])
def test_finds_the_loss_under_its_usual_names_and_says_which(name, capsys):
    def step(self, batch, batch_idx):
        self.log_dict({"val_acc": 0.5, name: self.loss(batch)})

    monitor, scores = watch(with_step(step))
    assert monitor.history.train == pytest.approx([train[0] for train, _ in scores])
    assert capsys.readouterr().out.count(f"watching {name} ") == 1


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"loss": x, "n": 3}, lambda x: {"val_loss": x}]
)
def test_a_loss_that_is_only_returned_counts(wrap):
    monitor, scores = watch(with_step(lambda self, batch: wrap(self.loss(batch))))
    assert monitor.history.train == pytest.approx([train[0] for train, _ in scores])
    assert monitor.history.val == pytest.approx([val[0] for _, val in scores])


def test_a_returned_loss_that_is_logged_at_epoch_end():
    class Collecting(Net):
        def on_validation_epoch_start(self):
            self.losses = []

        def validation_step(self, batch, batch_idx):
            self.losses.append(self.loss(batch))
            return self.losses[-1]

        def on_validation_epoch_end(self):
            self.log("avg_val_loss", torch.stack(self.losses).mean())

    monitor, scores = watch(Collecting())
    assert monitor.history.name == "avg_val_loss"
    assert monitor.history.train == pytest.approx([train[0] for train, _ in scores])
    assert monitor.history.val == pytest.approx([val[0] for _, val in scores])


def test_a_returned_accuracy_is_not_taken_for_the_loss():
    def step(self, batch, batch_idx):
        accuracy = (self(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log("val_acc", accuracy)
        return accuracy

    monitor, scores = watch(with_step(step))
    assert (monitor.history.name, monitor.history.mode) == ("val_acc", "max")
    assert monitor.history.train == pytest.approx([train[1] for train, _ in scores])


def test_several_scores_without_a_loss_are_not_guessed_between():
    def step(self, batch, batch_idx):
        self.log_dict({"val_acc": 0.5, "val_f1": 0.4})

    with pytest.raises(ValueError, match=r"no loss.*val_acc, val_f1.*monitor="):
        fit(with_step(step), ol.GapMonitor())


def test_a_summed_loss_is_scaled_to_the_size_of_validation():
    def step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1], reduction="sum")
        self.log("val_loss", loss, reduce_fx="sum")

    monitor, scores = watch(with_step(step))
    assert monitor.history.train == pytest.approx([24 * train[0] for train, _ in scores])


def test_partial_losses_are_not_guessed_between():
    def step(self, batch, batch_idx):
        self.log_dict({"val_kl_loss": 1.0, "val_recon_loss": 2.0})

    with pytest.raises(ValueError, match=r"several losses \(val_kl_loss, val_recon_loss\)"):
        fit(with_step(step), ol.GapMonitor())


def test_a_metric_of_unknown_direction_gets_a_gap_only_once_it_is_told(capsys):
    def step(self, batch, batch_idx):
        self.log_dict({"val_loss": self.loss(batch), "val_margin": -self.loss(batch)})

    monitor, _ = watch(with_step(step))
    assert "val_margin" not in monitor.histories
    assert capsys.readouterr().out.count("no gap for val_margin") == 1
    monitor, _ = watch(with_step(step), ol.GapMonitor(modes={"val_margin": "max"}))
    assert monitor.histories["val_margin"].gap == pytest.approx(monitor.history.gap)
    with pytest.raises(ValueError, match="mode='min' or mode='max'"):
        fit(with_step(step), ol.GapMonitor("val_margin"))


def test_watches_a_later_validation_loader():
    class PerLoader(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val_loss", self.loss(batch) + 10 * dataloader_idx)

    train, val = loaders()
    monitor = ol.GapMonitor("val_loss/dataloader_idx_1")
    monitor, scores = watch(PerLoader(), monitor, data=(train, [val, val]))
    assert monitor.history.train == pytest.approx([10 + train[0] for train, _ in scores])
    assert list(monitor.histories) == ["val_loss/dataloader_idx_1"]


def test_running_side_of_another_metric_is_its_training_twin():
    class LogsAccuracy(Net):
        def training_step(self, batch, batch_idx):
            self.log("train_acc", float(batch_idx))
            return self.loss(batch)

    monitor, _ = watch(LogsAccuracy(), ol.GapMonitor("val_acc", train_source="running"))
    assert monitor.history.train == [1.5] * 4
    with pytest.warns(ol.OverfitWarning, match="no gap to show"):
        monitor, _ = watch(Net(), ol.GapMonitor("val_acc", train_source="running"))
    assert all(map(math.isnan, monitor.history.gap))


def test_stock_callbacks_can_monitor_the_gap():
    monitor, saver = ol.GapMonitor(), ModelCheckpoint(monitor="gap/loss", mode="max")
    stock = EarlyStopping("gap/loss", patience=99, divergence_threshold=0.5)
    trainer = fit(Net(), monitor, saver, stock, max_epochs=50)
    assert trainer.current_epoch < 50
    assert float(saver.best_model_score) == pytest.approx(max(monitor.history.gap))


def test_scalars_reach_other_loggers():
    monitor, logger = ol.GapMonitor(), CSVLogger(".")
    fit(Net(), monitor, logger=logger)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["gap/loss"]]
    assert [float(row["gap/loss"]) for row in rows] == monitor.history.gap
    assert [(row["epoch"], row["step"]) for row in rows][:2] == [("0", "3"), ("1", "7")]


def test_ends_with_a_summary(capsys):
    monitor, _ = watch(Net(dropout=0), max_epochs=40)
    printed = capsys.readouterr().out
    assert monitor.diagnosis.evidence == ol.diagnose(monitor.history).evidence
    for words in (
        "Verdict: overfitting",
        f"at epoch {monitor.history.best_epoch}",
        "Gap:",
        "Next:",
    ):
        assert words in printed
    watch(Net(), ol.GapMonitor(verbose=False))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("callback", [ol.GapMonitor, ol.DivergenceEarlyStopping])
class TestNothingSilentlyDoesNothing:
    def test_a_missing_metric_lists_those_found(self, callback):
        with pytest.raises(ValueError, match=r"'val_los' was not logged.*val_acc, val_loss"):
            fit(Net(), callback("val_los"))

    def test_a_training_metric_is_refused(self, callback):
        with pytest.raises(ValueError, match="scores no particular weights"):
            fit(Net(), callback("train_loss"))

    @pytest.mark.parametrize("options", [{"limit_val_batches": 0}, {"data": loaders()[:1]}])
    def test_no_validation_is_refused_before_training(self, callback, options):
        witness = Witness()
        with pytest.raises(ValueError, match="needs validation"):
            fit(Net(), callback(), witness, **options)
        assert not witness.decays

    def test_validation_that_will_not_come(self, callback):
        with pytest.warns(ol.OverfitWarning, match="ends before its first validation"):
            fit(Net(), callback(), check_val_every_n_epoch=5)
        endless = DataLoader(Stream(endless=True), 8), loaders()[1]
        with pytest.warns(ol.OverfitWarning, match="val_check_interval"):
            fit(Net(), callback(), data=endless, max_epochs=-1, max_steps=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "best"}, "`mode` must be one of"),
        ({"monitor": 3}, "`monitor`"),
        ({"sample_size": 0}, "`sample_size`"),
        ({"train_source": "both"}, "`train_source`"),
        ({"train_loader": iter([])}, "`train_loader`"),
        ({"train_loader": dataset(4)}, "`train_loader`"),
        ({"train_source": "running", "sample_size": 5}, "only one of"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ol.GapMonitor(**options)
