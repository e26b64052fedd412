"""Score guard() against a search of 32 trials, on the tasks of guard_tasks/.

    python -m scripts.benchmarks.guard [--redo guard ...] [--seeds 0 1] [--tasks NAME ...]

Each finished result is added to guard_results.jsonl and not repeated, so the search is recorded
once. --redo drops an entrant's results first. Fits use one thread, and are timed in processor
seconds, so several copies of this script can share the tasks or seeds between them.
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
import optuna
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import overfit_lightning as ol
from scripts.benchmarks.guard_report import report
from scripts.benchmarks.guard_tasks import IMAGES_AND_SIGNALS, TASKS
from scripts.benchmarks.guard_tasks.task import Model, shifted

RESULTS = Path(__file__).with_name("guard_results.jsonl")
TRIALS = 32


def fitted(task, seed, callbacks, dropout, weight_decay, decoupled=False):
    """The scores of one fit, at the best checkpoint if there is one."""
    train, val, test = task.loaders(seed)
    L.seed_everything(seed, verbose=False)
    model = Model(task, dropout, weight_decay, decoupled)
    saver = next((x for x in callbacks if isinstance(x, ModelCheckpoint)), None)
    trainer = L.Trainer(
        max_epochs=task.max_epochs,
        callbacks=callbacks,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=saver is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    start = time.process_time()
    trainer.fit(model, train, val)
    result = {"seconds": time.process_time() - start, "epochs": trainer.current_epoch}
    if saver:
        model.load_state_dict(torch.load(saver.best_model_path)["state_dict"])
    [validated] = trainer.validate(model, val, verbose=False)
    [tested] = trainer.test(model, test, verbose=False)
    return result | validated | tested


def baseline(name, seed):
    task = TASKS[name]
    with tempfile.TemporaryDirectory() as folder:
        stock = [
            EarlyStopping("val_loss", patience=10),
            ModelCheckpoint(folder, monitor="val_loss"),
        ]
        return fitted(task, seed, stock, task.dropout, task.weight_decay)


def guarded(name, seed, **options):
    task = TASKS[name]
    return fitted(task, seed, ol.guard(verbose=False, **options), task.dropout, task.weight_decay)


def searched(name, seed):
    """The trial that is best on validation, with the seconds of all."""
    task, trials = TASKS[name], []
    inputs = next(iter(task.loaders(seed)[1]))[0]
    has_noise = inputs.is_floating_point() and not task.unscaled_columns

    def objective(trial):
        callbacks = ol.guard(gap_monitor=False, regularizer=False, verbose=False)
        dropout = trial.suggest_float("dropout", 0, 0.6)
        shrink = trial.suggest_float("shrink", 1e-6, 2e-2, log=True)
        # Squared, so that half the trials have little noise.
        if has_noise and (noise := trial.suggest_float("noise", 0, 0.8) ** 2) > 1e-3:
            callbacks.append(ol.InputNoise(noise * inputs.std().item()))
        if name in IMAGES_AND_SIGNALS and (p := trial.suggest_float("shift", -0.3, 1)) > 0:
            callbacks.append(ol.Augment(shifted, p))
        scores = fitted(task, seed, callbacks, dropout, task.decay_that_shrinks(shrink), True)
        trials.append(scores | {f"best_{key}": x for key, x in trial.params.items()})
        return scores["val_loss"]

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    own_shrink = max(task.weight_decay / task.decay_that_shrinks(1), 1e-6)
    study.enqueue_trial(
        {"dropout": task.dropout or 0, "shrink": own_shrink, "noise": 0, "shift": 0}
    )
    study.optimize(objective, TRIALS)
    return trials[study.best_trial.number] | {"seconds": sum(x["seconds"] for x in trials)}


ENTRANTS = {
    "baseline": baseline,
    "no_regularizer": lambda name, seed: guarded(name, seed, regularizer=False),
    "guard": guarded,
    "search": searched,
}


def read_results():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()]


def record_missing(seeds, tasks, entrants):
    for seed, task, entrant in product(seeds, tasks, entrants):
        name = {"task": task, "seed": seed, "entrant": entrant}
        if not any(name.items() <= result.items() for result in read_results()):
            scores = {k: float(f"{x:.6g}") for k, x in ENTRANTS[entrant](task, seed).items()}
            with RESULTS.open("a") as file:
                print(json.dumps(name | scores), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redo", nargs="+", default=[], choices=ENTRANTS)
    parser.add_argument("--skip", nargs="+", default=[], choices=ENTRANTS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0])
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if options.redo:
        kept = (
            x
            for x in read_results()
            if x["entrant"] not in options.redo or x["task"] not in options.tasks
        )
        RESULTS.write_text("".join(json.dumps(result) + "\n" for result in kept))
    record_missing(options.seeds, options.tasks, [x for x in ENTRANTS if x not in options.skip])
    report([x for x in read_results() if x["task"] in options.tasks], list(ENTRANTS))


if __name__ == "__main__":
    main()
