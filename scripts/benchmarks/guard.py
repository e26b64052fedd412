"""Score guard() against a 16-run grid, on the tasks of guard_tasks.py.

    python -m scripts.benchmarks.guard [--redo guard ...] [--seeds 0 1 2]

Each finished fit is added to guard_results.jsonl and not repeated, so the grids are
recorded once. --redo drops an entrant's results first. Fits use one thread, and are timed in
processor seconds, so several copies of this script can share the seeds between them.
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
from itertools import product
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import overfit_lightning as ol
from scripts.benchmarks.guard_tasks import TASKS, Model

RESULTS = Path(__file__).with_name("guard_results.jsonl")
GRID = [list(pair) for pair in product((0, 0.15, 0.3, 0.5), (0, 2e-4, 2e-3, 6e-3))]
# Callbacks, settings (None is the task's own), and whether stock early stopping applies.
ENTRANTS = {
    "baseline": (list, [None], True),
    "grid": (list, GRID, True),
    "guard": (lambda: ol.guard(verbose=False), [None], False),
    "no_averaging": (lambda: ol.guard(averaging=False, verbose=False), [None], False),
    "averaging_alone": (lambda: ol.guard(regularizer=False, verbose=False), [None], False),
    "grid_averaged": (lambda: [ol.WeightAverager(verbose=False)], GRID, True),
}


def run(task, seed, callbacks, setting, stock_stopping):
    train, val, test = task.loaders(seed)
    L.seed_everything(seed, verbose=False)
    if setting is None:
        model = Model(task, task.dropout, task.weight_decay)
    else:
        model = Model(task, setting[0], task.decay_that_shrinks(setting[1]), decoupled=True)
    with tempfile.TemporaryDirectory() as folder:
        best = ModelCheckpoint(folder, monitor="val_loss")
        stock = [EarlyStopping("val_loss", patience=10), best] if stock_stopping else []
        trainer = L.Trainer(
            max_epochs=task.max_epochs,
            callbacks=[*callbacks, *stock],
            accelerator="cpu",
            logger=False,
            enable_checkpointing=stock_stopping,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = time.process_time()
        trainer.fit(model, train, val)
        result = {"seconds": time.process_time() - start, "epochs": trainer.current_epoch}
        if stock_stopping:
            model.load_state_dict(torch.load(best.best_model_path)["state_dict"])
    [validated] = trainer.validate(model, val, verbose=False)
    [tested] = trainer.test(model, test, verbose=False)
    return {name: float(f"{x:.6g}") for name, x in (result | validated | tested).items()}


def read_results():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()]


def record_missing(seeds, entrants):
    for entrant, seed, task in product(entrants, seeds, TASKS):
        callbacks, settings, stock_stopping = ENTRANTS[entrant]
        for setting in settings:
            name = {"task": task, "seed": seed, "entrant": entrant, "setting": setting}
            if not any(name.items() <= result.items() for result in read_results()):
                result = name | run(TASKS[task], seed, callbacks(), setting, stock_stopping)
                with RESULTS.open("a") as file:
                    print(json.dumps(result), file=file)


def summarise(results, task, entrant, seeds):
    """Over the seeds: mean log test loss, test loss and accuracy, and the seconds of all fits."""
    rows = []
    for seed in seeds:
        runs = [x for x in results if (x["task"], x["entrant"], x["seed"]) == (task, entrant, seed)]
        best = min(runs, key=lambda result: result["val_loss"])
        loss, seconds = best["test_loss"], sum(result["seconds"] for result in runs)
        rows.append((np.log(loss), loss, best.get("test_acc", np.nan), seconds))
    return np.mean(rows, axis=0)


def report(seeds, entrants):
    results, rivals = read_results(), [name for name in entrants if name != "baseline"]
    table = {pair: summarise(results, *pair, seeds) for pair in product(TASKS, entrants)}

    def gain(task, entrant):
        return table[task, "baseline"][0] - table[task, entrant][0]

    print(f"| Task | Baseline loss | {' | '.join(rivals)} | guard: loss | guard: accuracy |")
    print("|---" * (len(rivals) + 4) + "|")
    for name, task in TASKS.items():
        (_, loss, accuracy, _), (_, ours, our_accuracy, _) = (
            table[name, "baseline"],
            table[name, "guard"],
        )
        points = "" if np.isnan(accuracy) else f"{100 * (our_accuracy - accuracy):+.1f}"
        gains = " | ".join(f"{gain(name, entrant):+.3f}" for entrant in rivals)
        label = name + " (held out)" * task.held_out
        print(f"| {label} | {loss:.4f} | {gains} | {ours / loss - 1:+.1%} | {points} |")
    held_out = [name for name, task in TASKS.items() if task.held_out]
    typical = [name for name in TASKS if name != "low_noise"]
    print(f"\n| Share of the grid's gain (of its time) | {' | '.join(rivals)} |")
    print("|---" * (len(rivals) + 1) + "|")
    for label, tasks in {
        "All tasks": TASKS,
        "Held out": held_out,
        "All but low_noise": typical,
    }.items():
        gains, times = (
            {entrant: sum(measure(task, entrant) for task in tasks) for entrant in rivals}
            for measure in (gain, lambda *pair: table[pair][3])
        )
        cells = (f"{gains[x] / gains['grid']:.0%} ({times[x] / times['grid']:.0%})" for x in rivals)
        print(f"| {label} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redo", nargs="+", default=[], choices=ENTRANTS)
    parser.add_argument("--skip", nargs="+", default=[], choices=list(ENTRANTS)[3:])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if options.redo:
        kept = (result for result in read_results() if result["entrant"] not in options.redo)
        RESULTS.write_text("".join(json.dumps(result) + "\n" for result in kept))
    entrants = [name for name in ENTRANTS if name not in options.skip]
    record_missing(options.seeds, entrants)
    report(options.seeds, entrants)


if __name__ == "__main__":
    main()
