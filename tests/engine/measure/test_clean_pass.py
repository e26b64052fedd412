"""The pass over training data is true, and leaves no trace."""

import collections
import itertools
import queue
import random
import threading
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch.utils import data
from torch.utils.data import DataLoader

import overfit_lightning as ol
from overfit_lightning.engine.measure import train_sample
from tests.support.tiny import (
    Net,
    Stream,
    Witness,
    dataset,
    evaluate,
    fit,
    loaders,
    make_trainer,
    same_weights,
)


@dataclass(slots=True)
class Tally:
    rows: int = 0
    sizes: list = field(default_factory=list)


class NestedMetric:
    """Like MONAI's metrics: no torchmetrics, nested lists, and it cannot be copied."""

    def __init__(self):
        self.buffers, self.lock, self.matrix = [[]], threading.Lock(), np.zeros((3, 3))

    def __call__(self, logits, labels):
        with self.lock:
            self.buffers[0].append(len(labels))
            np.add.at(self.matrix, (labels.numpy(), logits.argmax(1).numpy()), 1)


class Hoarder(Net):
    """Keeps every kind of state in its validation step, and lets it steer training."""

    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        kinds = (torchmetrics.Precision, torchmetrics.Recall)
        metrics = [kind("multiclass", num_classes=3, average="macro") for kind in kinds]
        self.collection = torchmetrics.MetricCollection(metrics, prefix="val_")
        self.pooled = torchmetrics.MeanMetric()
        self.nested, self.tally = NestedMetric(), Tally()
        self.outputs, self.by_size = [], collections.defaultdict(list)
        self.recent, self.sizes = collections.deque(maxlen=5), set()
        self.total, self.steps = torch.zeros(()), 0
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("positions", torch.arange(3).expand(2, 3), persistent=False)
        self.net[1].eval()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.pooled.update(loss.detach())
        return loss * (1 + 0.01 * self.total + 0.01 * random.random() + 0.01 * np.random.rand())

    def validation_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1]
        loss = self.loss(batch)
        self.log("val_loss", loss, on_step=True, on_epoch=True)
        self.accuracy(logits, labels)
        self.auroc.update(logits, labels)
        self.collection.update(logits, labels)
        self.log_dict({"val_hits": self.accuracy, "val_auroc": self.auroc})
        self.log_dict(self.collection)
        self.pooled.update(loss)
        self.nested(logits, labels)
        self.outputs.append(loss)
        self.by_size[len(labels)].append(batch_idx)
        self.recent.append(len(labels))
        self.sizes.add(int(labels.sum()))
        self.tally.rows += len(labels)
        self.tally.sizes.append(len(labels))
        self.steps += 1
        self.seen += len(labels)
        self.total += torch.rand((), generator=self.generators[0]) + self.generators[1].random()
        self.total += torch.rand(()) + random.random() + np.random.rand()
        setattr(self, f"saw_{batch_idx}", True)

    def trace(self):
        nested = self.nested.buffers, self.nested.matrix.tolist()
        containers = self.outputs, self.by_size, self.recent, sorted(self.sizes), self.tally
        modes = [layer.training for layer in self.modules()]
        rest = self.steps, self.total, self.pooled.compute(), sorted(vars(self))
        return repr([nested, containers, modes, rest])


def run_twice(make_module, make_data=lambda: loaders(shuffle=True), extras=list, **options):
    """Fit without and with a monitor, assert that it changed nothing, and return the second."""
    runs = []
    for monitor in ([], [ol.GapMonitor()]):
        L.seed_everything(0, verbose=False)
        module, witness = make_module(), Witness()
        fit(module, *monitor, *extras(), witness, data=make_data(), **options)
        draws = torch.rand(1).item(), random.random(), np.random.rand()
        runs.append((module, witness, draws, getattr(module, "trace", str)()))
    (plain, plain_witness, *plain_rest), (module, witness, *rest) = runs
    assert same_weights(plain, module)
    assert plain_rest == rest
    for without, with_monitor in zip(plain_witness.logged, witness.logged, strict=True):
        assert without.items() <= with_monitor.items()
    return monitor[0], witness


def assert_true_gap(monitor, witness, rows=None):
    clean = [evaluate(weights, rows or dataset(32))[0] for weights in witness.scored]
    assert monitor.history.train_source == "clean"
    assert monitor.history.train == pytest.approx(clean, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"val_check_interval": 1, "accumulate_grad_batches": 3}, {"precision": "bf16-mixed"}],
    ids=str,
)
def test_watching_changes_nothing(options):
    monitor, _ = run_twice(Hoarder, **options)
    assert monitor.history.train_source == "clean"


def test_metric_objects_are_scored_afresh():
    monitor, witness = run_twice(Hoarder)
    accuracies = [evaluate(weights, dataset(32))[1] for weights in witness.scored]
    assert monitor.histories["val_hits"].train == pytest.approx(accuracies)
    assert monitor.histories["val_hits"].mode == "max"
    assert {"val_auroc", "val_MulticlassRecall"} < monitor.histories.keys()


def test_watching_does_not_move_the_default_stop():
    stoppers = []

    def extras():
        stoppers.append(ol.DivergenceEarlyStopping())
        return stoppers[-1:]

    monitor, _ = run_twice(Net, extras=extras, max_epochs=80)
    assert stoppers[0].stopped_epoch == stoppers[1].stopped_epoch < 79
    assert ol.replay(monitor.history, plan=stoppers[1].plan) == stoppers[1].stopped_epoch


def test_scores_the_averaged_weights_that_are_validated():
    assert_true_gap(*run_twice(Net, extras=lambda: [EMAWeightAveraging(decay=0.8)]))


def test_class_level_lists_are_isolated():
    class Shared(Net):
        sizes = []  # noqa: RUF012

        def validation_step(self, batch, batch_idx):
            self.sizes.append(len(batch[0]))
            super().validation_step(batch, batch_idx)

    fit(Shared(), ol.GapMonitor(), num_sanity_val_steps=0)
    assert Shared.sizes == [12, 12] * 4


def test_a_step_that_edits_parameters_and_gradients():
    class Adapting(Net):
        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                self.loss(batch).backward()
            self.net[0].bias.data -= 0.01 * self.net[0].bias.grad
            super().validation_step(batch, batch_idx)

    monitor, _ = run_twice(Adapting, val_check_interval=1, accumulate_grad_batches=2)
    assert monitor.history.train_source == "clean"


class Jittered(data.Dataset):
    """Augments from a generator of its own."""

    def __init__(self):
        self.rows, self.generator = dataset(32), np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        inputs, label = self.rows[index]
        return inputs + float(self.generator.normal()) + torch.rand(()), label


@pytest.mark.parametrize("kept_bytes", [2**28, 0], ids=["kept", "reloaded"])
@pytest.mark.parametrize("workers", [0, 1])
def test_data_order_and_augmentation_are_untouched(workers, kept_bytes, monkeypatch):
    def make_data():
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        generator = torch.Generator().manual_seed(0)
        return DataLoader(Jittered(), 8, True, generator=generator, **options), loaders()[1]

    monkeypatch.setattr(train_sample, "_MAX_KEPT_BYTES", kept_bytes)
    monitor, _ = run_twice(Net, make_data, val_check_interval=0.5)
    assert monitor.history.train_source == "clean"


def test_the_live_loader_may_be_passed_as_train_loader():
    modules = Net(), Net()
    for module, watched in zip(modules, (False, True), strict=True):
        torch.manual_seed(0)
        train = DataLoader(dataset(32), 8, True, num_workers=1, persistent_workers=True)
        monitors = [ol.GapMonitor(train_loader=train)] if watched else []
        fit(module, *monitors, data=(train, loaders()[1]), val_check_interval=0.5)
    assert same_weights(*modules)


def test_a_step_that_edits_its_batch_sees_the_same_sample_each_time():
    class InPlace(Net):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            batch[0].zero_()

    assert_true_gap(*run_twice(InPlace))


def test_transfer_hooks_of_the_data_module_apply():
    class Scaling(L.LightningDataModule):
        batches = 0

        def train_dataloader(self):
            return loaders()[0]

        def val_dataloader(self):
            return loaders()[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.batches += 1
            return batch[0] * 3 + (5 if self.trainer.training else 0), batch[1]

    monitor, witness, scaling = ol.GapMonitor(), Witness(), Scaling()
    make_trainer(monitor, witness, num_sanity_val_steps=0).fit(Net(), datamodule=scaling)
    inputs, labels = dataset(32).tensors
    assert_true_gap(monitor, witness, data.TensorDataset(inputs * 3, labels))
    assert scaling.batches == 4 * (4 + 2)


def batches_scored(monitor, train, val=None, **options):
    seen = []

    class Spy(L.Callback):
        def on_validation_end(self, trainer, module):
            seen.append([batch.data[0] for batch in monitor.part.clean_pass._source])

    data = train, val or loaders()[1]
    fit(Net(), monitor, Spy(), data=data, max_epochs=2, num_sanity_val_steps=0, **options)
    assert torch.equal(torch.cat(seen[0]), torch.cat(seen[1])), "the sample moved"
    return seen[0]


def row_numbers(batches, rows):
    return sorted(int((rows.tensors[0] == row).all(1).nonzero()) for row in torch.cat(batches))


def test_sample_is_small_spread_out_and_batched_like_validation():
    rows = dataset(3000)
    val = DataLoader(dataset(100, seed=1), 50)
    batches = batches_scored(ol.GapMonitor(), DataLoader(rows, 500, shuffle=True), val)
    assert [len(batch) for batch in batches] == [50] * 11
    assert 1300 < np.mean(row_numbers(batches, rows)) < 1700
    batches = batches_scored(ol.GapMonitor(sample_size=70), DataLoader(rows, 500), val)
    assert [len(batch) for batch in batches] == [50, 20]


class FirstHalf(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(16).tolist())

    def __len__(self):
        return 16


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sampler": data.WeightedRandomSampler([1000] + [1] * 31, 32)}, range(32)),
        ({"sampler": data.SubsetRandomSampler(range(8, 24))}, range(8, 24)),
        ({"sampler": FirstHalf()}, range(16)),
        ({"sampler": [0] * 24 + [1] * 8}, range(32)),
        ({"batch_size": 1, "batch_sampler": [[3, 4], [5, 6]]}, range(3, 7)),
        ({"batch_size": None, "sampler": data.BatchSampler(FirstHalf(), 4, False)}, range(16)),
    ],
    ids=["weighted", "subset", "custom", "rebalancing", "batches", "lists"],
)
def test_sample_is_uniform_over_the_rows_that_train(options, expected):
    rows = dataset(32)
    batches = batches_scored(ol.GapMonitor(), DataLoader(rows, **{"batch_size": 8} | options))
    assert row_numbers(batches, rows) == list(expected)


def test_rows_beyond_limit_train_batches_are_not_sampled():
    batches = batches_scored(ol.GapMonitor(), loaders()[0], limit_train_batches=2)
    assert row_numbers(batches, dataset(32)) == list(range(16))


def test_a_mixing_collate_function_is_left_out():
    def mixing(rows):
        inputs, labels = data.default_collate(rows)
        return (inputs + inputs.roll(1, 0)) / 2, labels

    train = DataLoader(dataset(32), 8, collate_fn=mixing)
    assert_true_gap(*run_twice(Net, lambda: (train, loaders()[1])))


def test_packed_sequences():
    def packing(rows):
        return torch.nn.utils.rnn.pack_sequence([x[None] for x, _ in rows]), torch.stack(
            [y for _, y in rows]
        )

    class Packed(Net):
        def forward(self, inputs):
            return self.net(inputs.data)

    both = [DataLoader(rows, 8, collate_fn=packing) for rows in (dataset(32), dataset(24, seed=1))]
    assert_true_gap(*run_twice(Packed, lambda: both))


def test_own_loader_is_scored_whole():
    rows = dataset(20, seed=5)
    monitor, witness = ol.GapMonitor(train_loader=DataLoader(rows, 6)), Witness()
    fit(Net(), monitor, witness, data=(DataLoader(Stream(), 8), loaders()[1]))
    assert_true_gap(monitor, witness, rows)


class Rejecting(Hoarder):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        assert batch_idx < 2, "no third batch"


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.counter = itertools.count()

    def validation_step(self, batch, batch_idx):
        self.log("number", float(next(self.counter)))
        super().validation_step(batch, batch_idx)


class Queueing(Net):
    def __init__(self):
        super().__init__()
        self.results = queue.Queue()

    def validation_step(self, batch, batch_idx):
        self.results.put(batch_idx)
        super().validation_step(batch, batch_idx)

    def trace(self):
        return self.results.qsize()


class ScoresAtTheStart(Net):
    def on_validation_epoch_start(self):
        self.log("val_loss", self.loss(dataset(24, seed=1)[:]))

    def validation_step(self, batch, batch_idx):
        pass


class TwoSources(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["a"]) + self.loss(batch["b"])


@pytest.mark.parametrize(
    ("module", "train", "cause"),
    [
        (Net, lambda: DataLoader(Stream(), 8), "a stream"),
        (TwoSources, lambda: {"a": loaders()[0], "b": loaders()[0]}, "several loaders"),
        (Rejecting, lambda: loaders()[0], "AssertionError: no third batch"),
        (Counting, lambda: loaders()[0], "count object"),
        (Queueing, lambda: loaders()[0], "Queue object"),
        (ScoresAtTheStart, lambda: loaders()[0], "neither logs nor returns val_loss"),
    ],
)
def test_falls_back_to_the_running_loss_and_says_why_once(module, train, cause):
    with pytest.warns(ol.OverfitWarning, match=cause) as caught:
        monitor, witness = run_twice(module, lambda: (train(), loaders()[1]))
    assert [warning.category for warning in caught].count(ol.OverfitWarning) == 1
    assert cause in monitor.fallback_reason
    assert monitor.history.train_source == "running"
    assert monitor.history.train == monitor.history.running
    assert witness.series("curves/loss/train_running") == pytest.approx(monitor.history.train)


def test_an_open_file_blocks_the_pass_only_if_the_step_uses_it():
    class Writing(Net):
        def validation_step(self, batch, batch_idx):
            print(len(batch[0]), file=self.file)
            super().validation_step(batch, batch_idx)

    with open("sizes", "w") as file:
        idle, writing, monitor = Net(), Writing(), ol.GapMonitor()
        idle.file = writing.file = file
        fit(idle, monitor)
        assert monitor.history.train_source == "clean"
        with pytest.warns(ol.OverfitWarning, match="TextIOWrapper"):
            fit(writing, monitor, num_sanity_val_steps=0)
    assert Path("sizes").read_text().split() == ["12"] * 8


def test_a_late_failure_does_not_mix_two_kinds_of_value():
    class FailsLater(Net):
        def validation_step(self, batch, batch_idx):
            assert batch_idx < 2 or self.current_epoch < 2
            super().validation_step(batch, batch_idx)

    with pytest.warns(ol.OverfitWarning):
        monitor, _ = run_twice(FailsLater)
    assert monitor.history.train == monitor.history.running


def test_compiled_network():
    def compiled():
        torch.compiler.reset()
        module = Net()
        module.net.compile(backend="eager")
        return module

    assert_true_gap(*run_twice(compiled))
