"""Tune a threshold on a million scores, beside scikit-learn's TunedThresholdClassifierCV.

    python -m scripts.benchmarks.thresholds [--rows N] [--trials N]

scikit-learn is given the same scores through a classifier that only hands them on, so it trains
nothing. Then count how often a score on pure noise beats chance beyond its 95% interval,
which allows 2.5%.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import TunedThresholdClassifierCV

from overfit_lightning import tune_threshold

REFERENCES = {"f1": metrics.f1_score, "balanced_accuracy": metrics.balanced_accuracy_score}


class HandsOn(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.array([0, 1])
        return self

    def predict_proba(self, X):
        return np.hstack([1 - X, X])


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def race(rows):
    rng = np.random.default_rng(0)
    for metric, share in (("f1", 0.02), ("balanced_accuracy", 0.3)):
        y = (rng.random(rows) < share).astype(int)
        scores = expit(2 * (rng.normal(size=rows) + 2 * y - 1) + np.log(share / (1 - share)))
        ours, our_seconds = timed(partial(tune_threshold, y, scores, metric))
        for cv in (5, "prefit"):
            model = HandsOn().fit(scores, y)
            theirs = TunedThresholdClassifierCV(model, scoring=metric, cv=cv, refit=cv != "prefit")
            _, seconds = timed(partial(theirs.fit, scores[:, None], y))
            yield {
                "metric": metric,
                "their cv": cv,
                "our s": round(our_seconds, 2),
                "their s": round(seconds, 2),
                "times faster": round(seconds / our_seconds, 1),
                "our score": REFERENCES[metric](y, scores >= ours.threshold),
                "their score": REFERENCES[metric](y, scores >= theirs.best_threshold_),
            }


def on_noise(trials):
    rng = np.random.default_rng(0)

    def coins(share, *shape):
        return lambda: (rng.random(shape) < share, rng.random(shape), {})

    def in_groups():
        groups = np.repeat(np.arange(40), 10)
        scores = rng.random(40)[groups] + 0.01 * rng.random(400)
        return (rng.random(40) < 0.5)[groups], scores, {"groups": groups}

    def in_time():
        return rng.random(300) < 0.5, rng.random(300), {"times": np.arange(300)}

    def three_classes():
        return rng.integers(3, size=150), rng.normal(size=(150, 3)), {}

    for name, draw, metric, chance in (
        ("300 rows", coins(0.5, 300), "balanced_accuracy", 0.5),
        ("300 rows", coins(0.5, 300), "accuracy", 0.5),
        ("1,000 rows, 3% positive", coins(0.03, 1000), "f1", 0.06 / 1.03),
        ("40 groups", in_groups, "balanced_accuracy", 0.5),
        ("300 rows in time", in_time, "balanced_accuracy", 0.5),
        ("10 labels", coins(0.5, 100, 10), "accuracy", 0.5),
        ("3 classes", three_classes, "accuracy", 1 / 3),
    ):
        draws = (draw() for _ in range(trials))
        found = [tune_threshold(y, scores, metric, **options) for y, scores, options in draws]
        yield {
            "noise": name,
            "metric": metric,
            "chance": round(chance, 3),
            "on tuning rows": round(np.mean([x.tuned_score for x in found]), 3),
            "cross-fitted": round(np.mean([x.score for x in found]), 3),
            "beats chance": f"{np.mean([x.interval[0] > chance for x in found]):.1%}",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trials", type=int, default=400)
    arguments = parser.parse_args()
    for table in (race(arguments.rows), on_noise(arguments.trials)):
        print(pd.DataFrame(table).to_string(index=False), end="\n\n", flush=True)
