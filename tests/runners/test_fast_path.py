"""The fast path gives what a Trainer gives, or leaves the job to one."""

import random
import signal
import threading
from functools import partial

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import default_collate

import overfit_lightning as ol
from overfit_lightning.runners.job import Job
from overfit_lightning.runners.job_runner import JobRunner
from tests.support.studied import (
    Binary,
    Net,
    Regressor,
    Rows,
    Steps,
    cross_validate,
    options,
    table,
)

STACKED, ALONE = "stacked under", "member by member"
SETTINGS = [{"lr": 0.05}, {"lr": 0.02, "weight_decay": 0.1, "dropout": 0.3}]


@pytest.fixture
def two_threads():
    """With which small groups run side by side."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(threads)


def run(make_model, runner, settings, data, **changes):
    # The folds are unequal, so that the last batches of a stack differ in length.
    folds = [(np.arange(55), np.arange(55, 90)), (np.arange(30, 90), np.arange(30))]
    jobs = [
        Job(params, seed, train, {"held_out": held_out, "train": train})
        for params in settings
        for seed, (train, held_out) in enumerate(folds)
    ]
    return JobRunner(make_model, data, **options(runner=runner, **changes)).run(jobs)


def assert_same(make_model, way, settings=SETTINGS, data=None, tolerance=2e-4, **changes):
    data = table() if data is None else data
    fast = run(make_model, "auto", settings, data, **changes)
    reference = run(make_model, "trainer", settings, data, **changes)
    assert all(way in outcome.reason for outcome in fast), fast[0].reason
    assert {x.runner for x in fast} == {"stacked" if way in (STACKED, ALONE) else "trainer"}
    for ours, theirs in zip(fast, reference, strict=True):
        assert (ours.epochs, ours.validated) == (theirs.epochs, theirs.validated)
        for part, scores in theirs.scores.items():
            assert ours.scores[part] == pytest.approx(scores, abs=tolerance, rel=tolerance)
        torch.testing.assert_close(
            ours.model.state_dict(), theirs.model.state_dict(), atol=tolerance, rtol=tolerance
        )
    first, last = (next(x.model.parameters()) for x in (fast[0], fast[-2]))
    assert len(settings) == 1 or first.shape != last.shape or not torch.allclose(first, last)
    return fast


def variant(**methods):
    return type("Variant", (Net,), methods)


def optimised(build):
    return variant(configure_optimizers=build)


def sgd(self):
    return torch.optim.SGD(self.parameters(), self.lr, 0.9, weight_decay=self.weight_decay)


def one_cycle(self):
    steps = self.trainer.estimated_stepping_batches
    scheduler = lr_scheduler.OneCycleLR(optimizer := sgd(self), self.lr, total_steps=steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def halving(self):
    optimizer = torch.optim.RMSprop(self.parameters(), 0.01)
    return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda epoch: (10 * self.lr) ** epoch)]


def plateau(self):
    optimizer = torch.optim.Adam(self.parameters(), 4 * self.lr)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
    return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


def two_groups(self):
    self.net[0].bias.requires_grad_(False)
    head = {"params": self.net[3].parameters(), "lr": 0.3}
    return torch.optim.Adam([{"params": [self.net[0].weight]}, head], self.lr)


def clamped(self):
    optimizer = sgd(self)
    optimizer.register_step_post_hook(lambda *_: self.net[0].weight.data.clamp_(-0.2, 0.2))
    return optimizer


class Normed(Net):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.net[0].bias = None
        self.net.insert(1, nn.BatchNorm1d(12))
        self.unused = nn.Linear(2, 2)


class Measured(Net):
    def __init__(self, **settings):
        super().__init__(**settings)
        kind = {"task": "multiclass", "num_classes": 3}
        self.train_acc, self.f1 = torchmetrics.Accuracy(**kind), torchmetrics.F1Score(**kind)
        self.auroc, self.recall = torchmetrics.AUROC(**kind), torchmetrics.Recall(**kind)
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("train_acc", self.train_acc(logits, batch[1]))
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits}

    def validation_step(self, batch):
        logits, labels = self(batch[0]), batch[1]
        self.f1(logits, labels)
        self.auroc.update(preds=logits, target=labels)
        self.mean(logits.mean())
        self.log_dict({"val_f1": self.f1, "val_auroc": self.auroc, "val_mean": self.mean})
        self.log("val_acc", self.recall(logits, labels), on_step=True, on_epoch=True)
        self.log("val_rows", float(len(labels)), reduce_fx="sum")
        self.log("val_top", logits.max(), reduce_fx="max")
        return F.cross_entropy(logits, labels)


class Collected(Net):
    def __init__(self, **settings):
        super().__init__(**settings)
        kinds = [torchmetrics.Precision, torchmetrics.Recall]
        metrics = [kind("multiclass", num_classes=3, average="macro") for kind in kinds]
        self.metrics = torchmetrics.MetricCollection(metrics, prefix="val_")

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.metrics.update(self(batch[0]), batch[1])
        self.log_dict(self.metrics)


class Smoothed(Net):
    """Its setting matters only from the second epoch, where no first step would show it."""

    def __init__(self, smoothing):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        smoothing = float(self.hparams.smoothing) if self.current_epoch else 0.0
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=smoothing)


class Counting(Net):
    steps = 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return super().training_step(batch, batch_idx) / self.steps


class Recurrent(Net):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.lstm = nn.LSTM(1, 6, batch_first=True)

    def forward(self, inputs):
        return self.net(self.lstm(inputs[..., None])[0][:, -1])


class Viewing(Net):
    """``view`` refuses the channels-last layout."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.convolution = nn.Conv2d(1, 2, (2, 1))

    def forward(self, inputs):
        return self.net(self.convolution(inputs.view(-1, 1, 2, 3)).view(-1, 6))


class Attending(Net):
    """Padded tokens, and dropout on an input that is transposed in memory, as attention's is."""

    def __init__(self, dropout=0.0, **settings):
        super().__init__(**settings)
        self.embedding, self.drop = nn.Embedding(5, 6, padding_idx=1), nn.Dropout(dropout)

    def forward(self, inputs):
        vectors = self.embedding(inputs.abs().long().clamp(max=4).T).tanh()
        return self.net(self.drop(vectors.transpose(0, 1)).mean(1))


class OtherNamespace(Steps, pytorch_lightning.LightningModule):
    pass


def scaled_by(factor):
    def training_step(self, batch, batch_idx):
        return Net.training_step(self, batch, batch_idx) * factor(self, batch)

    return variant(training_step=training_step)


def reads_items(self, batch, batch_idx):
    self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]).item())


@pytest.mark.parametrize(
    ("make_model", "way"),
    [
        pytest.param(optimised(sgd), STACKED, id="sgd"),
        pytest.param(optimised(one_cycle), STACKED, id="one cycle"),
        pytest.param(optimised(halving), STACKED, id="lambda schedule"),
        pytest.param(optimised(plateau), STACKED, id="plateau"),
        pytest.param(optimised(two_groups), STACKED, id="groups and a frozen bias"),
        pytest.param(Normed, STACKED, id="batch norm"),
        pytest.param(Measured, STACKED, id="torchmetrics"),
        pytest.param(Attending, STACKED, id="padding"),
        pytest.param(Collected, STACKED, id="collection"),
        pytest.param(OtherNamespace, STACKED, id="other namespace"),
        pytest.param(variant(validation_step=reads_items), STACKED, id="item in validation"),
        pytest.param(scaled_by(lambda m, _: 1 + m.global_step), STACKED, id="global step"),
        pytest.param(optimised(lambda m: torch.optim.Adagrad(m.parameters(), m.lr)), ALONE),
        pytest.param(optimised(clamped), ALONE, id="optimiser hook"),
        pytest.param(Counting, ALONE, id="counter"),
        pytest.param(Recurrent, ALONE, id="lstm"),
        pytest.param(Viewing, ALONE, id="view"),
        pytest.param(scaled_by(lambda m, b: b[0].abs().max().item()), ALONE, id="item"),
        pytest.param(scaled_by(lambda m, _: torch.rand(())), ALONE, id="torch draws"),
        pytest.param(
            scaled_by(lambda m, _: random.random() if m.current_epoch == 2 else 1), ALONE, id="late"
        ),
        pytest.param(
            scaled_by(lambda m, _: len(m.trainer.optimizers) if m.current_epoch else 2),
            "reads trainer.optimizers",
            id="trainer",
        ),
        pytest.param(
            variant(on_train_epoch_end=lambda m: m.net[0].weight.data.mul_(0.5)),
            "on_train_epoch_end needs a Trainer",
            id="hook",
        ),
    ],
)
def test_same_weights_and_scores_as_a_trainer(make_model, way):
    assert_same(make_model, way)


class Threaded(Net):
    threads = set()  # noqa: RUF012

    def training_step(self, batch, batch_idx):
        self.threads.add(threading.current_thread() is threading.main_thread())
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("make_model", "way"),
    [
        (Threaded, STACKED),
        (Viewing, ALONE),
        (scaled_by(lambda m, _: torch.rand(()) if m.current_epoch == 2 else 1), ALONE),
    ],
)
def test_groups_side_by_side_give_the_same(make_model, way, two_threads):
    assert_same(make_model, way, [{"dropout": 0.3}, {"dropout": 0.3, "hidden": 5}])
    assert make_model is not Threaded or Threaded.threads == {True, False}


def test_ctrl_c_ends_the_threads(two_threads):
    class Interrupted(Viewing):
        def training_step(self, batch, batch_idx):
            if (self.global_step, self.lr) == (20, 0.05):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return super().training_step(batch, batch_idx)

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        ol.search(
            Interrupted,
            {"lr": [0.05, 0.01]},
            table(),
            0.2,
            **options(trainer={"max_epochs": 10**6}),
        )
    assert threading.active_count() <= threads + 1  # the progress bar's


def test_the_demo_modules_qualify():
    inputs, labels = np.random.default_rng(0).random((90, 1, 8, 8)), np.arange(90) % 10
    assert_same(partial(ol.demo.MLP, 8, features=64), STACKED, data=(inputs, labels))
    small = [{"lr": 0.003}, {"lr": 0.001, "dropout": 0.2}]
    assert_same(partial(ol.demo.CNN, 2, side=8), ALONE, small, (inputs, labels), tolerance=1e-3)


def test_a_setting_that_the_steps_read_forms_stacks_of_its_own():
    assert_same(Smoothed, STACKED, [{"smoothing": 0.0}, {"smoothing": 0.4}])


def test_settings_that_are_not_numbers_form_stacks_of_their_own():
    def make_model(power):
        model = Net()
        model.forward = lambda inputs: model.net(inputs**power)
        return model

    assert_same(make_model, STACKED, [{"power": 1}, {"power": 2}])


def test_regression_with_a_returned_loss():
    inputs, _ = table()
    assert_same(Regressor, STACKED, [{"lr": 0.03}, {"hidden": 4}], (inputs, inputs[:, 0] ** 2))


def test_binary_scores_are_not_joined_across_logits_and_what_looks_like_probabilities():
    class Scored(Binary):
        def __init__(self, lr):
            super().__init__(lr=lr)
            self.accuracy = torchmetrics.Accuracy("binary")

        def validation_step(self, batch, batch_idx):
            self.accuracy(self(batch[0]), batch[1])
            self.log("val_acc", self.accuracy)
            return self.training_step(batch, batch_idx)

    settings, data = [{"lr": 0.01}, {"lr": 0.003}], table(classes=2)
    assert_same(Scored, STACKED, settings, data, batch_size=2, trainer={"max_epochs": 1})


@pytest.mark.parametrize(
    ("make_model", "stopper", "way"),
    [
        (Normed, ol.DivergenceEarlyStopping(rule=ol.rules.Patience(1)), STACKED),
        (optimised(one_cycle), ol.DivergenceEarlyStopping(), STACKED),
        (Measured, ol.DivergenceEarlyStopping("val_acc", rule=ol.rules.GapLimit(0.05)), ALONE),
    ],
)
def test_each_member_stops_by_itself_and_gets_its_best_weights(make_model, stopper, way):
    settings = [{"lr": 0.2}, {"lr": 0.2, "dropout": 0.3}, {"lr": 0.01}]
    trainer = {"max_epochs": 9, "min_epochs": 3, "callbacks": [stopper]}
    fast = assert_same(make_model, way, settings, trainer=trainer, tolerance=1e-3)
    assert stopper.rule is None or len({outcome.epochs for outcome in fast}) > 1
    assert not stopper.history


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize(("make_model", "way"), [(optimised(sgd), STACKED), (Counting, ALONE)])
def test_clipping(make_model, way, algorithm):
    clipping = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    assert_same(make_model, way, trainer=clipping | {"max_epochs": 1})


def as_dict(rows):
    inputs, labels = default_collate(rows)
    # Padded to a width that differs from batch to batch.
    return {0: F.pad(inputs, (0, int(labels[0]))), 1: labels}


def test_datasets_that_are_read_row_by_row():
    assert_same(Net, STACKED, data=Rows(), loader={"drop_last": True})
    assert_same(Net, STACKED, data=Rows(noise=0.3), score_dataset=Rows())
    unpadding = variant(forward=lambda model, inputs: model.net(inputs[:, :6]))
    assert_same(unpadding, STACKED, data=Rows(), loader={"collate_fn": as_dict})


def test_a_lone_last_row_does_not_break_batch_norm():
    assert np.isfinite(cross_validate(Normed, table(66), cv=2).scores).all()


@pytest.mark.parametrize(
    ("trainer", "named"),
    [
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches=2"),
        ({"precision": "64-true"}, "precision"),
        ({"limit_train_batches": 1}, "limit_train_batches"),
        ({"callbacks": ol.guard()}, "GapMonitor"),
        ({"callbacks": EarlyStopping("val_loss")}, "EarlyStopping"),
        ({"callbacks": [L.Callback()]}, "Callback"),
    ],
)
def test_what_is_off_the_list_gets_trainers_and_says_why(trainer, named):
    result = cross_validate(cv=2, trainer=trainer)
    assert result.runner == "trainer"
    assert named in result.runner_reason
    assert result.predictions.shape == (90, 3)
    with pytest.raises(ValueError, match=f"runner='stacked' cannot.*{named}"):
        cross_validate(trainer=trainer, runner="stacked")


def test_insisting_on_the_fast_path_fails_when_a_step_turns_out_to_need_a_trainer():
    with pytest.raises(ValueError, match=r"reads trainer\.strategy"):
        cross_validate(scaled_by(lambda m, _: m.trainer.strategy.world_size), runner="stacked")


def test_a_member_that_diverges_leaves_the_others_alone():
    settings = [{"lr": 0.05}, {"lr": float("inf")}]
    together = run(optimised(sgd), "stacked", settings, table())
    apart = run(optimised(sgd), "stacked", settings[:1], table())
    assert np.isnan(together[2].scores["held_out"]["val_loss"])
    assert together[0].scores["held_out"] == pytest.approx(apart[0].scores["held_out"], rel=1e-5)


def test_finished_models_are_plain_and_own_their_weights():
    model = cross_validate(Measured).models[0]
    assert model._trainer is None
    assert "log" not in vars(model)
    for weight in model.parameters():
        assert weight.is_contiguous()
        assert weight.untyped_storage().nbytes() == weight.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("make_model", [optimised(one_cycle), Normed, Measured])
def test_on_a_gpu(make_model):
    trainer = {"accelerator": "cuda", "callbacks": [ol.DivergenceEarlyStopping()]}
    assert_same(make_model, STACKED, [{"lr": 0.05}, {"lr": 0.02}], trainer=trainer, tolerance=2e-3)
    with_dropout = [
        run(make_model, "stacked", x, table(), trainer=trainer) for x in (SETTINGS, SETTINGS[1:])
    ]
    assert with_dropout[0][2].scores["train"] == pytest.approx(
        with_dropout[1][0].scores["train"], abs=2e-3
    )
