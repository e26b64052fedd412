"""Times every public callback, function and command on a small and a large input.

python -m scripts.benchmarks.everything [NAME ...]

A callback's time is what it adds to a fit. A peer, where there is one, does the same job or less.
"""

import argparse
import contextlib
import dataclasses
import io
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from mlxtend.evaluate import bias_variance_decomp
from sklearn import ensemble, feature_selection, inspection, metrics
from sklearn import model_selection as ms
from sklearn.tree import DecisionTreeClassifier

import overfit_lightning as ol
from overfit_lightning.demo import MLP, DigitsDataModule
from scripts.benchmarks.overhead import race

SIZES = {
    "small": {"hidden": (32,), "epochs": 6, "checks": 100, "scores": 1000, "rows": 300},
    "large": {
        "hidden": (2048, 1024),
        "epochs": 3,
        "checks": 100_000,
        "scores": 10**6,
        "rows": 30_000,
    },
}
BARE = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
BARE |= {"enable_model_summary": False, "accelerator": "cpu"}
RAMP = ol.schedules.Linear(0.1, 0.3)
CALLBACKS = {
    "GapMonitor": lambda epochs: [ol.GapMonitor()],
    "DivergenceEarlyStopping": lambda epochs: [ol.DivergenceEarlyStopping(warmup=epochs)],
    "AutoRegularizer": lambda epochs: [ol.AutoRegularizer()],
    "WeightAverager": lambda epochs: [ol.WeightAverager()],
    "guard": lambda epochs: ol.guard(stopper=ol.DivergenceEarlyStopping(warmup=epochs)),
    "DropoutScheduler": lambda epochs: [ol.DropoutScheduler(RAMP, "step")],
    "WeightDecayScheduler": lambda epochs: [ol.WeightDecayScheduler(RAMP, "step")],
    "WeightPenalty": lambda epochs: [ol.WeightPenalty(l1=1e-5)],
    "Augment": lambda epochs: [ol.Augment(torch.clone)],
    "InputNoise": lambda epochs: [ol.InputNoise()],
    "Mixup": lambda epochs: [ol.Mixup()],
    "ThresholdTuner": lambda epochs: [ol.ThresholdTuner("accuracy")],
}


def inputs_of(size, folder):
    generator, steps = np.random.default_rng(0), np.linspace(0, 1, size["checks"])
    train = 0.05 + np.exp(-6 * steps)
    val = train + 0.4 * steps**2 + 0.005 * generator.normal(size=len(steps))
    log = folder / "metrics.csv"
    pd.DataFrame({"train_loss": train, "val_loss": val}).rename_axis("epoch").to_csv(log)
    labels = generator.random(size["scores"]) < 0.1
    X = generator.normal(size=(size["rows"], 12)).astype(np.float32)
    y = (X[:, :3] + generator.normal(size=(len(X), 3))).argmax(1)
    return SimpleNamespace(
        history=ol.History(train, val),
        log=log,
        scored=(labels, 2 * labels + generator.normal(size=len(labels)) - 2),
        table=(X, y),
        folder=folder,
    )


def calls(given):
    """By name: our call, and a peer's name and call."""
    history, (X, y), data = given.history, given.table, given.table
    tree, depths = DecisionTreeClassifier(max_depth=5), {"max_depth": [2, 4, 6]}
    net = partial(MLP, hidden=32, features=12, classes=3)
    flat, members = DecisionTreeClassifier(max_depth=5).fit(X[:, :2], y), [net() for _ in range(10)]
    cut, quiet = len(y) * 3 // 4, {"progress": False}
    short = quiet | {"trainer": {"max_epochs": 3, "accelerator": "cpu"}}

    def command(*words):
        arguments = [sys.executable, "-m", "overfit_lightning", *map(str, words)]
        return partial(subprocess.run, arguments, check=True, capture_output=True, cwd=given.folder)

    def saved(draw):
        return lambda: draw().savefig(io.BytesIO())

    def boundary():
        display = inspection.DecisionBoundaryDisplay.from_estimator(
            flat, X[:, :2], grid_resolution=250
        )
        display.ax_.scatter(*X[:, :2].T, c=y)
        return display.figure_

    studies = {
        "cross_validate": (
            (),
            partial(
                ms.cross_validate,
                tree,
                X,
                y,
                scoring=["accuracy", "neg_log_loss"],
                return_train_score=True,
            ),
        ),
        "search": (
            (depths,),
            partial(ms.GridSearchCV(tree, depths, return_train_score=True).fit, X, y),
        ),
        "validation_curve": (
            (depths,),
            partial(ms.validation_curve, tree, X, y, param_name="max_depth", param_range=[2, 4, 6]),
        ),
        "learning_curve": (
            (),
            partial(ms.learning_curve, tree, X, y, train_sizes=0.5 ** np.arange(5)),
        ),
        "bagging": ((), partial(ensemble.BaggingClassifier(tree, oob_score=True).fit, X, y)),
        "boosting": ((), partial(ensemble.AdaBoostClassifier(tree, n_estimators=20).fit, X, y)),
        "bias_variance": (
            (),
            partial(bias_variance_decomp, tree, X[:cut], y[:cut], X[cut:], y[cut:], num_rounds=20),
        ),
        "select_features": (
            (),
            partial(ms.cross_validate, feature_selection.RFECV(tree, cv=3), X, y),
        ),
        "suspect_rows": ((), partial(ms.cross_val_predict, tree, X, y, method="predict_proba")),
    }
    found = {
        "History": (partial(ol.History, history.train, history.val), None),
        "diagnose": (partial(ol.diagnose, history), None),
        "replay": (partial(ol.replay, history), None),
        "plot_history": (saved(partial(ol.plot_history, history)), None),
        "read_log": (partial(ol.read_log, given.log), ("pandas", partial(pd.read_csv, given.log))),
        "read_runs": (partial(ol.read_runs, given.folder), None),
        "tune_threshold": (
            partial(ol.tune_threshold, *given.scored),
            ("scikit-learn's curve", partial(metrics.precision_recall_curve, *given.scored)),
        ),
        "fit_temperature": (partial(ol.fit_temperature, *given.scored), None),
        "plot_decision_boundary": (
            saved(partial(ol.plot_decision_boundary, flat, X[:, :2], y)),
            ("scikit-learn", saved(boundary)),
        ),
        "Ensemble": (lambda: ol.Ensemble(members).predict(X), None),
        "command: diagnose": (command("diagnose", given.log), None),
        "command: diagnose --html": (command("diagnose", given.log, "--html", "page.html"), None),
        "command: demo": (command("demo", "--epochs", 2, "--train-size", min(len(y), 3000)), None),
    }
    for name, (space, peer) in studies.items():
        study, library = getattr(ol, name), "mlxtend" if name == "bias_variance" else "scikit-learn"
        found[f"{name}, a tree"] = partial(study, tree, *space, data, **quiet), (library, peer)
        space = ({"lr": [1e-3, 3e-3, 1e-2]},) if space else ()
        found[f"{name}, a network"] = partial(study, net, *space, data, **short), None
    return found


def seconds(call, is_small):
    times = []
    for _ in range(2 if is_small else 1):  # the first small call pays for imports
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return f"{min(times):.3g} s"


def require_all_timed(timed):
    public = {name: getattr(ol, name) for name in ol.__all__}
    results = {name for name, x in public.items() if dataclasses.is_dataclass(x)}
    names = (
        {name for name, x in public.items() if callable(x)}
        - results
        - {"Verdict", "OverfitWarning"}
    )
    if missing := names - {name.split(",")[0] for name in timed}:
        sys.exit(f"Not timed: {', '.join(sorted(missing))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    wanted = parser.parse_args().names
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    (digits := DigitsDataModule()).setup()
    callbacks = {name: make for name, make in CALLBACKS.items() if not wanted or name in wanted}
    rows = {}
    for label, size in SIZES.items():
        with contextlib.redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory() as folder:
            known = calls(inputs_of(size, Path(folder)))
            require_all_timed([*known, *CALLBACKS])
            for epochs in (1, size["epochs"]) if callbacks else ():
                taken = race(
                    digits, size["hidden"], epochs, BARE, {"plain": lambda _: []} | callbacks
                )
            for name in callbacks:
                rows.setdefault(name, {})[label] = f"{taken[name] / taken['plain'] - 1:+.0%}"
            for name, (ours, peer) in known.items():
                if not wanted or name.split(",")[0] in wanted:
                    row = rows.setdefault(name, {})
                    row[label] = seconds(ours, label == "small")
                    if peer:
                        row["peer"] = (
                            f"{row.get('peer', peer[0])}, {seconds(peer[1], label == 'small')}"
                        )
    print("| What | Small | Large | Peer, small, large |")
    for name, row in rows.items():
        print(f"| {name} | {row['small']} | {row['large']} | {row.get('peer', '')} |")


if __name__ == "__main__":
    main()
