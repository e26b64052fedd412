"""Trains one network twice, with stock early stopping and with guard(), and compares the two."""

import logging
import shlex
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import disable_possible_user_warnings
from rich.console import Console
from rich.table import Table

from overfit_lightning.callbacks.gap_monitor import GapMonitor
from overfit_lightning.callbacks.guard import guard
from overfit_lightning.curves.diagnosis import Diagnosis, Verdict
from overfit_lightning.demo.data import DigitsDataModule
from overfit_lightning.demo.models import CNN, MLP


@dataclass(frozen=True)
class Outcome:
    test_loss: float
    test_accuracy: float
    epochs: int
    seconds: float
    diagnosis: Diagnosis


def compare(data: DigitsDataModule, model: str, epochs: int, seed: int, log_dir: Path) -> None:
    """``data`` must be set up already."""
    # Banners and tips about workers would bury what the demo is there to show.
    for package in ("lightning", "pytorch_lightning", "lightning_fabric"):
        for logger in (package, f"{package}.pytorch", f"{package}.fabric"):
            logging.getLogger(logger).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", ".*LeafSpec.*")
    console = Console(markup=False, highlight=False)

    def train(name: str, callbacks: list[L.Callback]) -> Outcome:
        L.seed_everything(seed, verbose=False)
        side = data.splits["train"].tensors[0].shape[-1]
        module = MLP(features=side**2) if model == "mlp" else CNN(side=side)
        [monitor] = (callback for callback in callbacks if isinstance(callback, GapMonitor))
        trainer = L.Trainer(
            max_epochs=epochs,
            devices=1,
            callbacks=callbacks,
            logger=TensorBoardLogger(log_dir, name, default_hp_metric=False),
            enable_model_summary=False,
        )
        start = time.perf_counter()
        trainer.fit(module, datamodule=data)
        seconds = time.perf_counter() - start
        [test] = trainer.test(ckpt_path="best", datamodule=data, verbose=False)
        trained = len(monitor.history)
        return Outcome(test["test_loss"], test["test_acc"], trained, seconds, monitor.diagnosis)

    console.print(f"{model.upper()} on {len(data.splits['train']):,} images of {data.name}")
    console.rule("1. With EarlyStopping(patience=10) and its best checkpoint")
    stock = [EarlyStopping("val_loss", patience=10), ModelCheckpoint(monitor="val_loss")]
    plain = train("early_stopping", [*stock, GapMonitor(verbose=False)])
    console.rule("2. With callbacks=ol.guard()")
    guarded = train("guard", guard())
    console.print(_table(plain, guarded))
    command = f"tensorboard --logdir {shlex.quote(str(log_dir))}"
    console.print(f"See the curves with: {command}", soft_wrap=True)


def _table(*outcomes: Outcome) -> Table:
    def onset(diagnosis: Diagnosis) -> str:
        if diagnosis.verdict != Verdict.OVERFITTING:
            return "not seen"
        return f"after epoch {diagnosis.best_epoch}"

    table = Table("", "Early stopping", "guard()")
    table.add_row("Test loss", *(f"{run.test_loss:.3f}" for run in outcomes))
    table.add_row("Test accuracy", *(f"{run.test_accuracy:.1%}" for run in outcomes))
    table.add_row("Epochs trained", *(str(run.epochs) for run in outcomes))
    table.add_row("Overfitting set in", *(onset(run.diagnosis) for run in outcomes))
    table.add_row("Seconds", *(f"{run.seconds:.0f}" for run in outcomes))
    return table
