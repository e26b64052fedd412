"""From underfit to overfit: a tree's depth and its pruning, beside a network's weight decay."""

import sys
from functools import partial

from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from sklearn.tree import DecisionTreeClassifier

import overfit_lightning as ol

max_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 800

X, y = make_moons(200, noise=0.3, random_state=0)
network = partial(ol.demo.MLP, hidden=(64, 64), lr=0.01, features=2, classes=2)
options = {"trainer": {"max_epochs": max_epochs}, "batch_size": 200, "monitor": "val_acc"}
studies = [
    (DecisionTreeClassifier, "max_depth", [1, 2, 3, 4, 6, 8, None]),
    (DecisionTreeClassifier, "ccp_alpha", [0.1, 0.03, 0.02, 0.01, 0.005, 0.0]),
    (network, "weight_decay", [10.0, 3.0, 1.0, 0.3, 0.1, 0.0]),
]

figure = Figure(figsize=(11, 9.5), layout="constrained")
for panels, (make_model, setting, values) in zip(figure.subplots(3, 3), studies, strict=True):
    curve = ol.validation_curve(make_model, {setting: values}, (X, y), **options)
    print(curve, end="\n\n")
    shown = {"Underfit": 0, "Sweet spot": curve.best_index, "Overfit": -1}
    for panel, (name, index) in zip(panels, shown.items(), strict=True):
        value, scores = values[index], curve.table.iloc[index]
        fold = ol.cross_validate(make_model, (X, y), 0.05, params={setting: value}, **options)
        title = (
            f"{name}: {setting}={value}\n{scores.train:.0%} in sample, {scores.held_out:.0%} out"
        )
        ol.plot_decision_boundary(fold.models[0], X, y, ax=panel, title=title, legend=False)

figure.savefig("boundaries.png")
print("Wrote boundaries.png")
