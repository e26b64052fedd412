"""Trains one run to its budget, and records all that a live stopper would know of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

import overfit_lightning as ol
from scripts.benchmarks.guard_tasks.task import Rows


@dataclass
class Run:
    model: nn.Module
    splits: list  # (inputs, targets) for training, validation and perhaps test
    optimizer: torch.optim.Optimizer
    checks: int
    batch_size: int = 64
    schedule: str = "const"
    warmup: float = 0.0
    scheduler: Callable | None = None  # (optimizer) -> a scheduler, in place of `schedule`
    is_guarded: bool = False


def standardised(array):
    values = torch.tensor(array, dtype=torch.float32)
    return (values - values.mean(0)) / values.std(0).clamp(min=1e-6)


def split(inputs, targets, rows, held):
    order = torch.randperm(len(inputs))[: rows + 2 * held]
    return [(inputs[part], targets[part]) for part in order.split([rows, held, held])]


def outputs_for(splits):
    targets = torch.cat([part[1] for part in splits])
    return 1 if targets.is_floating_point() else int(targets.max()) + 1


def loss_of(outputs, targets):
    return (F.mse_loss if targets.is_floating_point() else F.cross_entropy)(outputs, targets)


def train_epoch(model, optimizer, inputs, targets, batch_size):
    model.train()
    total = 0.0
    for rows in torch.randperm(len(inputs)).split(batch_size):
        if len(rows) == 1:  # BatchNorm refuses it
            continue
        loss = loss_of(model(inputs[rows]), targets[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() * len(rows)
    return total / len(inputs)


def rate_factor(run, epoch):
    progress = epoch / run.checks
    if progress < run.warmup:
        return (epoch + 1) / (run.warmup * run.checks + 1)
    return {
        "const": 1.0,
        "step": 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
    }[run.schedule]


def scheduler_of(run):
    if run.scheduler:
        return run.scheduler(run.optimizer)
    if run.schedule == "plateau":
        return schedulers.ReduceLROnPlateau(run.optimizer, factor=0.2, patience=10)
    return schedulers.LambdaLR(run.optimizer, lambda epoch: rate_factor(run, epoch))


def facts_of(run):
    """What a Trainer knows before the first step."""
    momenta = [x.momentum for x in run.model.modules() if hasattr(x, "running_mean")]
    return {
        "schedule": run.schedule,
        "steps_per_check": math.ceil(len(run.splits[0][0]) / run.batch_size),
        "norm_momentum": min(momenta, default=None),
    }


def record(run):
    """A list of values for each curve of the run."""
    curves = {}
    for row in _guarded_rows(run) if run.is_guarded else _plain_rows(run):
        for name, value in row.items():
            curves.setdefault(name, []).append(float(f"{value:.5g}"))
    return curves


def _plain_rows(run):
    scheduler, training = scheduler_of(run), run.splits[0]
    scored = dict(zip(("clean", "val", "test"), run.splits, strict=False))
    scored["clean"] = tuple(part[:512] for part in training)
    for _ in range(run.checks):
        row = {"lr": run.optimizer.param_groups[0]["lr"]}
        row["train"] = train_epoch(run.model, run.optimizer, *training, run.batch_size)
        run.model.eval()
        for name, (inputs, targets) in scored.items():
            with torch.no_grad():
                outputs = run.model(inputs)
            row[name] = loss_of(outputs, targets).item()
            if not targets.is_floating_point() and name != "test":
                row[f"{name}_accuracy"] = (outputs.argmax(1) == targets).float().mean().item()
        del row["clean"]
        reads = {"plateau": ["val"], "training_plateau": ["train"]}.get(run.schedule, [])
        scheduler.step(*(row[name] for name in reads))
        yield row


class _Module(L.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, run.model

    def training_step(self, batch, batch_idx):
        return loss_of(self.model(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return [self.run.optimizer], [scheduler_of(self.run)]


def _guarded_rows(run):
    stopper = ol.DivergenceEarlyStopping(rule=lambda history: False, verbose=False)
    trainer = L.Trainer(
        max_epochs=run.checks,
        callbacks=ol.guard(stopper=stopper, verbose=False),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        _Module(run),
        DataLoader(Rows(*run.splits[0]), run.batch_size, shuffle=True, collate_fn=tuple),
        DataLoader(Rows(*run.splits[1]), 1024, collate_fn=tuple),
    )
    history = stopper.history
    for row in zip(history.rates, history.running, history.val, strict=True):
        yield dict(zip(("lr", "train", "val"), row, strict=True))
