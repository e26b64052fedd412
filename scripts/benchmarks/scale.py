"""Show that a validation check under guard() costs the same late in a run as early.

    python -m scripts.benchmarks.scale [--checks 100000] [--parameters 100000000]

One fit of a tiny model validates after every step. Another trains a large model, with and without
guard(). Each runs in a process of its own on one thread, and is timed by that process's CPU time.
"""

import argparse
import logging
import math
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import overfit_lightning as ol

LARGE_CHECKS, LARGE_LAYERS = 12, 6


class Regressor(L.LightningModule):
    def __init__(self, width, layers, checks):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)), nn.Dropout(0.1))
        self.checks = checks

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        # It keeps improving, which is the costly case: every check copies the weights.
        ahead = 10 * (1 - self.global_step / self.checks)
        self.log("val_loss", self.training_step(batch, batch_idx) + ahead)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Meter(L.Callback):
    """Notes the CPU time and peak memory after each check, and times a checkpoint at some."""

    def __init__(self, checks, save_at):
        self.readings = np.ones((checks, 2))
        self.save_at, self.saves = save_at, {}

    def on_validation_end(self, trainer, module):
        self.readings[trainer.global_step - 1] = time.process_time(), peak_megabytes()
        if trainer.global_step in self.save_at:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "run.ckpt")
                seconds = min(timed(trainer.save_checkpoint, path) for _ in range(3))
                self.saves[trainer.global_step] = seconds, path.stat().st_size / 1e6


def around(readings, check, span):
    """The median seconds of the ``span`` checks up to this one, and the peak memory so far."""
    clock = readings[check - span - 1 : check, 0]
    return statistics.median(clock[1:] - clock[:-1]), readings[check - 1, 1]


def timed(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(width, layers, checks, steps_per_epoch, guarded, save_at=()):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = torch.randn(2, 2 * steps_per_epoch, width)
    train, val = DataLoader(TensorDataset(*rows), 2), [[rows[0, :2] + 1, rows[1, :2]]]
    callbacks = ol.guard(
        gap_monitor=ol.GapMonitor(train_loader=[list(rows[:, :2])], verbose=False),
        stopper=ol.DivergenceEarlyStopping(warmup=checks, verbose=False),
        verbose=False,
    )
    meter = Meter(checks, save_at)
    L.Trainer(
        accelerator="cpu",
        max_steps=checks,
        val_check_interval=1,
        num_sanity_val_steps=0,
        callbacks=[*callbacks, meter] if guarded else [meter],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Regressor(width, layers, checks), train, DataLoader(val, None))
    return meter.readings, meter.saves


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=20_000, help="100000 takes ten minutes")
    parser.add_argument("--parameters", type=int, default=100_000_000)
    arguments = parser.parse_args()
    checks, width = arguments.checks, math.ceil(math.sqrt(arguments.parameters / LARGE_LAYERS))
    marks = [checks // 100, checks // 10, checks // 2, checks]
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        long = pool.apply_async(measure, (4, 1, checks, 10, True, marks))
        large = [pool.apply(measure, (width, LARGE_LAYERS, LARGE_CHECKS, 1, x)) for x in (0, 1)]
        readings, saves = long.get()

    print("| Check | ms per step and check | Peak MB | Checkpoint ms | Checkpoint MB |")
    print("|---|---|---|---|---|")
    for mark in marks:
        (seconds, peak), (saving, size) = around(readings, mark, checks // 200), saves[mark]
        print(f"| {mark:,} | {1e3 * seconds:.2f} | {peak:.0f} | {1e3 * saving:.0f} | {size:.1f} |")
    parameters = LARGE_LAYERS * width * (width + 1)
    print(f"\n{parameters:,} parameters, {4 * parameters / 1e6:.0f} MB\n")
    print("| Check | Plain s | Plain peak MB | guard() s | guard() peak MB |")
    print("|---|---|---|---|---|")
    for mark in range(4, LARGE_CHECKS + 1, 4):
        cells = ("{:.2f} | {:.0f}".format(*around(x, mark, 3)) for x, _ in large)
        print(f"| {mark} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
