"""The training side of a gap is of the rows and labels that train, or is not shown at all."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassF1Score

import overfit_lightning as ol
from tests.support.awkward import PicksItsRows, Plain, ScoresAtTheEnd
from tests.support.tiny import Witness, dataset, evaluate, make_trainer


def watch(module, *callbacks, **options):
    """The monitor, and the true loss and accuracy on training rows at each check."""
    monitor, witness = ol.GapMonitor(), Witness()
    make_trainer(monitor, *callbacks, witness, **options).fit(module)
    scores = [evaluate(weights, dataset(32), Plain()) for weights in witness.scored]
    return monitor, *zip(*scores, strict=True)


class LooksUpItsLabels(Plain):
    def validation_step(self, batch, batch_idx):
        labels = dataset(24, seed=1).tensors[1][12 * batch_idx % 24 :][: len(batch[0])]
        self.log("val_loss", F.cross_entropy(self(batch[0]), labels))


class IgnoresItsBatch(Plain):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(dataset(24, seed=1).tensors))


class PicksItsInputs(PicksItsRows):
    """The network gets other inputs in each step, so their gradients cannot be compared."""

    def loss(self, batch, rows=slice(32, None)):
        return F.cross_entropy(self(batch[0][rows]), batch[1][rows])


@pytest.mark.parametrize("kind", [PicksItsRows, PicksItsInputs, LooksUpItsLabels, IgnoresItsBatch])
def test_a_step_that_picks_its_own_rows_or_labels_gets_a_true_gap(kind, capsys):
    monitor, losses, _ = watch(kind())
    assert monitor.history.train == pytest.approx(losses, rel=1e-5)
    assert "training_step in eval mode" in capsys.readouterr().out


def test_another_training_loss_is_not_taken_for_other_rows():
    class Smoothed(Plain):
        def training_step(self, batch, batch_idx):
            return 3 * F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.2) + 1

    monitor, losses, _ = watch(Smoothed())
    assert monitor.history.train == pytest.approx(losses, rel=1e-5)


def test_the_users_dropout_is_not_eased_on_a_gap_that_was_not_confirmed():
    module, witness = PicksItsRows(), Witness()
    module.net[2].p = 0.5
    make_trainer(ol.AutoRegularizer(), witness, max_epochs=25).fit(module)
    assert min(witness.dropouts) == 0.5


def test_metrics_that_are_computed_at_the_end_get_a_true_gap():
    monitor, losses, accuracies = watch(ScoresAtTheEnd())
    assert monitor.history.train == pytest.approx(losses, rel=1e-5)
    assert monitor.histories["val_acc"].train == pytest.approx(accuracies)


def test_a_metric_object_that_is_computed_and_reset_by_hand():
    class ByHand(Plain):
        def __init__(self):
            super().__init__()
            self.f1 = MulticlassF1Score(3, average="micro")

        def validation_step(self, batch, batch_idx):
            self.f1.update(self(batch[0]), batch[1])

        def on_validation_epoch_end(self):
            self.log("val_f1", self.f1.compute())
            self.f1.reset()

    monitor, _, accuracies = watch(ByHand())
    assert (monitor.history.name, monitor.history.mode) == ("val_f1", "max")
    assert monitor.history.train == pytest.approx(accuracies)


def test_a_sum_at_the_end_is_scaled_to_the_size_of_validation():
    class Sums(ScoresAtTheEnd):
        def on_validation_epoch_end(self):
            logits, labels = map(torch.cat, zip(*self.outputs, strict=True))
            self.log("val_loss", F.cross_entropy(logits, labels, reduction="sum"))

    monitor, losses, _ = watch(Sums())
    assert monitor.history.train == pytest.approx([24 * x for x in losses], rel=1e-5)


def test_a_score_against_stored_labels_is_not_given_a_gap():
    class StoredLabels(ScoresAtTheEnd):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("val_loss", self.loss(batch))

        def on_validation_epoch_end(self):
            guesses = torch.cat([logits for logits, _ in self.outputs]).argmax(1)
            pairs = zip(guesses, dataset(24, seed=1).tensors[1], strict=False)
            self.log("val_acc", sum(float(guess == label) for guess, label in pairs) / 24)

    monitor, losses, _ = watch(StoredLabels())
    assert monitor.history.train == pytest.approx(losses, rel=1e-5)
    assert "val_acc" not in monitor.histories


def test_a_step_that_carries_state_from_batch_to_batch_gets_no_shuffled_sample():
    class Carrying(Plain):
        def on_validation_epoch_start(self):
            self.carried = 0

        on_train_epoch_start = on_validation_epoch_start

        def loss(self, batch):
            inputs, self.carried = batch[0] + self.carried, batch[0].mean(0)
            return F.cross_entropy(self(inputs), batch[1])

    with pytest.warns(ol.OverfitWarning, match="depends on the order"):
        monitor, *_ = watch(Carrying())
    assert monitor.history.train_source == "running"


def test_the_sample_follows_a_dataset_that_changes_in_place():
    rows = dataset(32)

    class Relabelled(Plain):
        def train_dataloader(self):
            return DataLoader(rows, 8)

        def on_train_epoch_start(self):
            rows.tensors[1].add_(1).remainder_(3)

    monitor, *_ = watch(module := Relabelled(), max_epochs=2)
    assert monitor.history.train[-1] == pytest.approx(
        evaluate(module.state_dict(), rows, Plain())[0]
    )
