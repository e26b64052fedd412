"""On labels that are pure noise: how often does a score's 95% interval lie wholly above chance?

An honest interval allows 2.5%. The models are trees, and with --networks small MLPs.
"""

import argparse
from functools import partial

import numpy as np
from sklearn.tree import DecisionTreeClassifier

import overfit_lightning as ol

ROWS, COLUMNS = 200, 10


def studies(networks):
    if networks:
        model = partial(ol.demo.MLP, lr=0.03, features=COLUMNS, classes=2, hidden=16)
        space = {"weight_decay": [0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]}
    else:
        model = partial(DecisionTreeClassifier, splitter="random", max_depth=4)
        space = {"random_state": list(range(20))}

    def corrected(study, **changes):
        def run(data, **options):
            found = study(model, space, data, **options | changes)
            naive = found.table["mean" if study is ol.search else "held_out"].max()
            return naive, found.corrected_score, found.corrected_interval

        return run

    def plain(study, score, **changes):
        def run(data, **options):
            result = study(model, data, **options | changes)
            result = getattr(result, "cv", result)
            return np.nan, getattr(result, score), result.interval

        return run

    return {
        "cross_validate": plain(ol.cross_validate, "mean"),
        "cross_validate, one split": plain(ol.cross_validate, "mean", cv=0.3),
        "search": corrected(ol.search, refit=False),
        "search, pruned": corrected(ol.search, refit=False, prune=True),
        "search, one split": corrected(ol.search, refit=False, cv=0.3),
        "validation_curve": corrected(ol.validation_curve),
        "bagging": plain(ol.bagging, "oob_score"),
        "boosting": plain(ol.boosting, "score"),
        "select_features": plain(ol.select_features, "mean", keep=[1, 3], inner_cv=0.3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--networks", action="store_true")
    arguments = parser.parse_args()
    options = {"monitor": "val_acc", "progress": False, "trainer": {"max_epochs": 10}}
    print("| Study | Uncorrected accuracy | Reported | Interval above chance |")
    for name, study in studies(arguments.networks).items():
        results = []
        for seed in range(arguments.trials):
            generator = np.random.default_rng(seed)
            data = generator.normal(size=(ROWS, COLUMNS)), generator.permutation(ROWS) % 2
            naive, score, (low, _) = study(data, seed=seed, **options)
            results.append((naive, score, low > 0.5))
        naive, score, above = np.mean(results, 0)
        naive = "" if np.isnan(naive) else f"{naive:.3f}"
        print(f"| {name} | {naive} | {score:.3f} | {above:.1%} |", flush=True)


if __name__ == "__main__":
    main()
