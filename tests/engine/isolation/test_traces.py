"""Nothing that the user's validation collects or writes ever holds a training row."""

import queue
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch

import overfit_lightning as ol
from overfit_lightning.engine.isolation.snapshot import Snapshot
from tests.support.tiny import Net, dataset, loaders, make_trainer

TRAINING_ROWS = set(dataset(32).tensors[0][:, 0].tolist())
VALIDATION_ROWS = set(dataset(24, seed=1).tensors[0][:, 0].tolist())
EVERYWHERE = {"global": [], "count": 0}


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rows, self.array = [], np.zeros(400)
        self.table = pd.DataFrame({"row": [0.0]})

    def train_dataloader(self):
        return loaders()[0]

    def val_dataloader(self):
        return loaders()[1]


class Collector(L.Callback):
    def __init__(self):
        self.rows = []


def fit_with(keep, *callbacks):
    class Keeping(Net):
        def validation_step(self, batch, batch_idx):
            keep(self, batch[0][:, 0].tolist())
            super().validation_step(batch, batch_idx)

    data, collector = Data(), Collector()
    make_trainer(collector, *callbacks).fit(Keeping(), data)
    return data, collector


def test_what_is_collected_in_memory_is_as_without_the_callbacks():
    def collected(*callbacks):
        enclosed = []
        EVERYWHERE.update({"global": [], "count": 0})

        def keep(module, rows):
            data, at = module.trainer.datamodule, EVERYWHERE["count"]
            data.array[at : at + len(rows)] = rows
            data.table.loc[len(data.table)] = rows[0]
            for place in (data.rows, module.trainer.callbacks[0].rows, EVERYWHERE["global"]):
                place += rows
            enclosed.append(rows)
            EVERYWHERE["count"] += len(rows)

        data, collector = fit_with(keep, *callbacks)
        held = data.rows, data.array.tolist(), data.table["row"].tolist(), collector.rows
        return *held, enclosed, dict(EVERYWHERE)

    guard = ol.Guard()
    assert collected(guard) == collected()
    assert guard.gap_monitor.history.train_source == "clean"


def append_text(rows):
    with Path("rows.txt").open("a") as file:
        print(*rows, file=file)


def hide_failures(rows):
    with suppress(BaseException):
        append_text(rows)


def save_tensor(rows):
    torch.save(rows, "rows.pt")
    append_text(torch.load("rows.pt"))


def insert(rows):
    with closing(sqlite3.connect("rows.db")) as database:
        database.execute("create table if not exists seen (row)")
    append_text(rows)


def in_a_thread(rows):
    thread = threading.Thread(target=append_text, args=[rows])
    thread.start()
    thread.join()


def in_a_process(rows):
    with Path("rows.txt").open("a") as file:
        subprocess.run(["echo", *map(str, rows)], stdout=file, check=True)


WRITERS = [append_text, hide_failures, save_tensor, insert, in_a_thread]


@pytest.mark.parametrize("write", WRITERS + [in_a_process] * (sys.platform != "win32"))
def test_a_pass_that_would_write_is_not_made(write):
    guard = ol.Guard()
    with pytest.warns(ol.OverfitWarning, match="running training loss, because"):
        fit_with(lambda _, rows: write(rows), guard)
    assert set(map(float, Path("rows.txt").read_text().split())) == VALIDATION_ROWS
    assert guard.gap_monitor.history.train_source == "running"


def test_a_write_that_starts_late_is_stopped_too():
    with pytest.warns(ol.OverfitWarning, match="writes to rows.txt"):
        fit_with(lambda module, rows: module.current_epoch > 1 and append_text(rows), ol.Guard())
    assert set(map(float, Path("rows.txt").read_text().split())) == VALIDATION_ROWS


def test_a_queue_gets_no_training_row():
    waiting = queue.SimpleQueue()
    with pytest.warns(ol.OverfitWarning, match="SimpleQueue"):
        fit_with(lambda _, rows: waiting.put(rows), ol.GapMonitor())
    assert {row for _ in range(waiting.qsize()) for row in waiting.get()} == VALIDATION_ROWS


def test_nothing_is_printed_for_training_rows(capsys):
    fit_with(lambda _, rows: print(*rows), ol.Guard(verbose=False))
    assert not TRAINING_ROWS & set(map(float, capsys.readouterr().out.split()))


def test_many_small_records_are_walked_only_until_they_are_found_unchanged(monkeypatch):
    records = {run: [{"loss": 1.0} for _ in range(100)] for run in range(100)}
    monkeypatch.setitem(globals(), "RECORDS", records)
    first = Snapshot([Collector()])
    with first.restoring():
        pass
    assert len(Snapshot([Collector()], earlier=first)._restorers) < len(first._restorers) - 10_000
