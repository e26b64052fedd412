"""One network against bagging and boosting: the first lowers variance, and the second bias."""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import make_friedman1
from torch import nn

import overfit_lightning as ol

max_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 80


class Regressor(L.LightningModule):
    def __init__(self, hidden):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(10, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, rows):
        return self.network(rows).squeeze(1)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def friedman(rows, seed):
    X, y = make_friedman1(rows, noise=2.0, random_state=seed)
    return (X - 0.5) * 3.5, (y - 14) / 5


train, options = (
    friedman(400, 0),
    {"test": friedman(2000, 1), "trainer": {"max_epochs": max_epochs}},
)
methods = {"one network": None, "bagging": "bagging", "boosting": "boosting"}

figure = Figure(figsize=(9, 4), layout="constrained")
for panel, hidden in zip(figure.subplots(1, 2, sharey=True), (2, 64), strict=True):
    parts = [
        ol.bias_variance(Regressor, train, 6, ensemble=x, params={"hidden": hidden}, **options)
        for x in methods.values()
    ]
    for name, result in zip(methods, parts, strict=True):
        print(f"{hidden} hidden units, {name}: {str(result).splitlines()[0]}")
    bias, variance = [x.bias for x in parts], [x.variance for x in parts]
    panel.bar(list(methods), bias, color="#0072b2", label="bias and noise")
    bars = panel.bar(list(methods), variance, bottom=bias, color="#d55e00", label="variance")
    panel.bar_label(bars, [f"{x.loss:.3f}" for x in parts])
    panel.set_title(f"{hidden} hidden units", loc="left")
    panel.margins(y=0.1)

figure.supylabel("squared error on test rows")
panel.legend()
figure.savefig("ensembles.png")
print("Wrote ensembles.png")
