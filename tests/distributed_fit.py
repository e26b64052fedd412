"""Fits on two CPU processes, and writes what each rank saw. Started by test_distributed.py."""

import sys

import lightning as L
import torch
from tiny import Net, Witness, dataset, make_trainer, weights_of
from torch.utils.data import DataLoader

import overfit_lightning as ol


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


class Report(L.Callback):
    def __init__(self, label, monitor, stopper, witness):
        self.label, self.monitor, self.stopper, self.witness = label, monitor, stopper, witness

    def teardown(self, trainer, module, stage):
        report = results(self.monitor, self.stopper, module) | {
            "scored": self.witness.scored,
            "logged": self.witness.series(),
            "rates": [self.witness.dropouts, self.witness.decays],
        }
        torch.save(report, f"{self.label}-{trainer.global_rank}.pt")


def results(monitor, stopper, module):
    return {
        "weights": weights_of(module),
        "history": monitor and monitor.history.to_dict(),
        "stop": [stopper.best_score, stopper.best_epoch, stopper.stopped_epoch, stopper.reason],
    }


def run(strategy, label, module, train=None, watch=True):
    monitor, witness = ol.GapMonitor() if watch else None, Witness()
    stopper = ol.DivergenceEarlyStopping(rule=ol.rules.Patience(2))
    trainer = make_trainer(
        *([monitor] if watch else []),
        stopper,
        ol.DropoutScheduler(ol.schedules.Linear(0.0, 0.5), "step"),
        ol.WeightDecayScheduler(ol.schedules.Linear(0.0, 0.1)),
        witness,
        Report(label, monitor, stopper, witness),
        strategy=strategy,
        devices=2,
        max_epochs=8,
        logger=True,
        enable_checkpointing=True,
    )
    trainer.fit(module, DataLoader(train or dataset(32), 4), DataLoader(dataset(24, seed=1), 4))
    if trainer.is_global_zero:
        best = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        parent = results(monitor, stopper, module) | {"checkpoint": weights_of(best)}
        torch.save(parent, f"{label}-parent.pt")


def run_guarded(strategy):
    callbacks, module, witness = ol.guard(), Net(), Witness()
    extras = ol.WeightPenalty(1e-3, exact_zeros=True), ol.Mixup(), ol.InputNoise(), witness
    trainer = make_trainer(*callbacks, *extras, strategy=strategy, devices=2, max_epochs=15)
    trainer.fit(module, DataLoader(dataset(32), 4), DataLoader(dataset(24, seed=1), 4))
    report = results(callbacks[0], callbacks[3], module) | {"moves": callbacks[1].moves}
    torch.save(report | {"scored": witness.scored}, f"guarded-{trainer.global_rank}.pt")

    penalised, in_loss = Net(), PenaltyInLoss()
    for module, callbacks in ((penalised, [ol.WeightPenalty(l2=0.1)]), (in_loss, [])):
        torch.manual_seed(0)
        trainer = make_trainer(*callbacks, strategy=strategy, devices=2)
        trainer.fit(module, DataLoader(dataset(32), 4))
    assert torch.allclose(penalised.net[0].weight, in_loss.net[0].weight, atol=1e-4)


class PenaltyInLoss(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + 0.1 * sum(self.net[at].weight.square().sum() for at in (0, 4))


if __name__ == "__main__":
    strategy = sys.argv[1]
    run(strategy, "disagreeing", Disagreeing(script=[], weight_decay=0))
    if strategy == "ddp":
        run(strategy, "watched", Net())
        run(strategy, "unwatched", Net(), watch=False)
        run_guarded(strategy)
        marked = torch.utils.data.TensorDataset(*dataset(32).tensors, torch.zeros(32))
        run(strategy, "rejecting", RejectsOnOneRank(), marked)
