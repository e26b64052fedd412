"""Test accuracy of ol.boosting with its defaults, beside scikit-learn's AdaBoost with its own.

python -m scripts.benchmarks.boosting [--members 200] [--seeds 5]
"""

import argparse
from functools import partial

import numpy as np
from sklearn import datasets
from sklearn.ensemble import AdaBoostClassifier
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

import overfit_lightning as ol

# For each: the data, and the depth of the trees.
TASKS = {
    "Hastie 10.2": (partial(datasets.make_hastie_10_2, 4000, random_state=0), 1),
    "Gaussian quantiles": (
        partial(datasets.make_gaussian_quantiles, n_samples=4000, n_features=10, random_state=0),
        2,
    ),
    "Breast cancer": (partial(datasets.load_breast_cancer, return_X_y=True), 1),
    "Digits": (partial(datasets.load_digits, return_X_y=True), 3),
    "Wine": (partial(datasets.load_wine, return_X_y=True), 1),
    "Iris": (partial(datasets.load_iris, return_X_y=True), 1),
    "Moons": (partial(datasets.make_moons, 1000, noise=0.3, random_state=0), 1),
    "Informative": (
        partial(datasets.make_classification, 2000, n_informative=8, random_state=0),
        1,
    ),
}


def accuracies(inputs, labels, depth, members, seed):
    train, test, train_labels, test_labels = train_test_split(
        inputs, labels, test_size=0.5, stratify=labels, random_state=seed
    )
    tree = DecisionTreeClassifier(max_depth=depth)
    ours = ol.boosting(tree, (train, train_labels), members, seed=seed, progress=False).ensemble
    theirs = AdaBoostClassifier(tree, n_estimators=members, random_state=seed)
    theirs.fit(train, train_labels)
    return [(model.predict(test) == test_labels).mean() for model in (ours, theirs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print("| Data | Depth | `ol.boosting` | AdaBoost | Points |\n|---|---|---|---|---|")
    for name, (load, depth) in TASKS.items():
        runs = [accuracies(*load(), depth, options.members, x) for x in range(options.seeds)]
        ours, theirs = np.mean(runs, 0)
        print(f"| {name} | {depth} | {ours:.1%} | {theirs:.1%} | {100 * (ours - theirs):+.1f} |")


if __name__ == "__main__":
    main()
