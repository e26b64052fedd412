"""Fits on two CPU processes, and writes what each rank saw. Started by test_distributed.py."""

import functools
import sys

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

import overfit_lightning as ol
from tests.support import pictures, sharded_fit
from tests.support.tiny import Net, Stream, Witness, dataset, make_trainer, weights_of


class Disagreeing(Net):
    """Rank 0 alone would stop early, and rank 1 never. The mean is best at check 3."""

    def scripted(self):
        scripts = [[1, 2, 3, 4, 7, 9, 11, 13], [9, 7, 5, 3, 2, 1.5, 1.25, 1]]
        return float(scripts[self.global_rank][self.checks])


class RejectsOnOneRank(Net):
    def validation_step(self, batch, batch_idx):
        if self.global_rank == 1 and len(batch) == 3:
            raise ValueError("a training batch")
        super().validation_step(batch, batch_idx)


class Spoilt(Net):
    """It ends by climbing its loss, so that its last weights are not its best."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 if self.current_epoch < 5 else -1)


class Uneven(Spoilt):
    """Rank 0 validates 20 rows and rank 1 four. Only one of the sums is synchronised."""

    def val_dataloader(self):
        rows = dataset(24, seed=1)
        return DataLoader(rows, 4, sampler=Shard(range(20, 24) if self.global_rank else range(20)))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", loss := self.loss(batch))
        self.log("val_nll", 4 * loss, reduce_fx="sum")
        self.log("val_ce", 4 * loss, reduce_fx="sum", sync_dist=True)


class Shard(DistributedSampler):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)


class NothingOnOneRank(Spoilt):
    def __init__(self):
        super().__init__()
        self.net[1] = torch.nn.Identity()  # DDP itself would wait to share BatchNorm's buffers

    def val_dataloader(self):
        return DataLoader(EmptyStream() if self.global_rank else Stream(), 8)


class EmptyStream(Stream):
    def __iter__(self):
        return iter(())


class FailsOnOneRank(Uneven):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and self.current_epoch == 2:
            raise ValueError("only on rank 1")
        return super().training_step(batch, batch_idx)


class Report(L.Callback):
    def __init__(self, label, witness):
        self.label, self.witness = label, witness

    def teardown(self, trainer, module, stage):
        report = results(trainer) | {
            "scored": self.witness.scored,
            "logged": self.witness.series(),
            "rates": [self.witness.dropouts, self.witness.decays],
        }
        torch.save(report, f"{self.label}-{trainer.global_rank}.pt")


def results(trainer):
    by_kind = {type(callback): callback for callback in trainer.callbacks}
    monitor, stopper = by_kind.get(ol.GapMonitor), by_kind[ol.DivergenceEarlyStopping]
    return {
        "weights": weights_of(trainer.lightning_module),
        "history": monitor and monitor.history.to_dict(),
        "histories": monitor and {key: x.to_dict() for key, x in monitor.histories.items()},
        "moves": getattr(by_kind.get(ol.AutoRegularizer), "moves", None),
        "stop": [stopper.best_score, stopper.best_epoch, stopper.stopped_epoch, stopper.reason],
    }


def fit_and_report(strategy, label, module, callbacks, *data, max_epochs):
    witness = Witness()
    options = {"strategy": strategy, "devices": 2, "logger": True, "enable_checkpointing": True}
    trainer = make_trainer(
        *callbacks, witness, Report(label, witness), max_epochs=max_epochs, **options
    )
    trainer.fit(module, *data)
    if trainer.is_global_zero:
        best = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        torch.save(results(trainer) | {"checkpoint": weights_of(best)}, f"{label}-parent.pt")


def run(strategy, label, module, train=None, watch=True):
    callbacks = [
        *([ol.GapMonitor()] if watch else []),
        ol.DivergenceEarlyStopping(rule=ol.rules.Patience(2)),
        ol.DropoutScheduler(ol.schedules.Linear(0.0, 0.5), "step"),
        ol.WeightDecayScheduler(ol.schedules.Linear(0.0, 0.1)),
    ]
    data = DataLoader(train or dataset(32), 4), DataLoader(dataset(24, seed=1), 4)
    fit_and_report(strategy, label, module, callbacks, *data, max_epochs=8)


def run_guarded(strategy, label, module):
    L.seed_everything(0)  # which reaches spawned processes too
    guard = ol.guard(regularizer=ol.AutoRegularizer(calibrate=False))
    extras = ol.WeightPenalty(1e-3, exact_zeros=True), ol.Mixup(), ol.InputNoise()
    module.train_dataloader = functools.partial(DataLoader, dataset(32), 4)
    fit_and_report(strategy, label, module, [*guard, *extras], max_epochs=8)


def compare_penalties(strategy):
    penalised, in_loss = Net(), PenaltyInLoss()
    for module, callbacks in ((penalised, [ol.WeightPenalty(l2=0.1)]), (in_loss, [])):
        torch.manual_seed(0)
        trainer = make_trainer(*callbacks, strategy=strategy, devices=2)
        trainer.fit(module, DataLoader(dataset(32), 4))
    assert torch.allclose(penalised.net[0].weight, in_loss.net[0].weight, atol=1e-4)


class PenaltyInLoss(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + 0.1 * sum(self.net[at].weight.square().sum() for at in (0, 4))


def agree_on_edits_and_calibration():
    class Shy(pictures.Plain):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.3 * self.training)

    _, regularizer, _, stopper = callbacks = ol.guard()
    options = {"module": Shy, "strategy": "ddp", "devices": 2, "max_epochs": 24}
    model = pictures.fitted(pictures.digits()[:2], *callbacks, **options)
    assert regularizer.settings.keys() >= {"dropout_before", "sparsity", "shifts"}
    assert stopper.best_score < min(stopper.history.val)
    own = regularizer.moves, stopper.best_score, [x.tolist() for x in model.parameters()]
    assert model.trainer.strategy.broadcast(own) == own


def by_subprocess():
    run("ddp", "disagreeing", Disagreeing(script=[], weight_decay=0))
    run("ddp", "watched", Net())
    run("ddp", "unwatched", Net(), watch=False)
    run_guarded("ddp", "uneven", Uneven())
    run_guarded("ddp", "empty", NothingOnOneRank())
    compare_penalties("ddp")
    agree_on_edits_and_calibration()
    marked = torch.utils.data.TensorDataset(*dataset(32).tensors, torch.zeros(32))
    run("ddp", "rejecting", RejectsOnOneRank(), marked)
    if hasattr(torch.cpu.Stream, "record_event"):  # older releases run FSDP2 only on a GPU
        sharded_fit.compare_with_ddp()


def by_fork_and_spawn():
    run("ddp_fork", "disagreeing", Disagreeing(script=[], weight_decay=0))
    with pytest.raises(torch.multiprocessing.ProcessRaisedException):
        run_guarded("ddp_fork", "failing", FailsOnOneRank())
    run_guarded("ddp_spawn", "uneven", Uneven())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
