"""Lasso against ridge where 5 of 40 features matter, and what feature selection recovers."""

import sys

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import overfit_lightning as ol

max_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 60


class Linear(L.LightningModule):
    def __init__(self, features=40):
        super().__init__()
        self.layer = nn.Linear(features, 1)

    def forward(self, rows):
        return self.layer(rows).squeeze(1)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


generator = np.random.default_rng(0)
truth = np.r_[2.0, -1.5, 1.0, -0.8, 0.6, np.zeros(35)]
X = generator.normal(size=(120, 40))
y = X @ truth + generator.normal(size=120)
options = {"trainer": {"max_epochs": max_epochs}, "batch_size": 120}

penalties = {
    "Ridge": [ol.WeightPenalty(l2=strength) for strength in (0.01, 0.03, 0.1, 0.3)],
    "Lasso": [
        ol.WeightPenalty(l1=strength, exact_zeros=True) for strength in (0.05, 0.1, 0.2, 0.4)
    ],
}
weights = {}
for name, callbacks in penalties.items():
    found = ol.search(Linear, {"trainer__callbacks": callbacks}, (X, y), **options)
    title = f"{name}: error {found.corrected_score:.2f}"
    weights[title] = found.best_model.layer.weight.detach()[0].numpy()

chosen = ol.select_features(Linear, (X, y), method="l1", strength=0.1, width="features", **options)
print(chosen)
refitted = np.zeros(40)
refitted[chosen.columns] = chosen.model.layer.weight.detach()[0].numpy()
weights[f"Selected by L1, then refitted: error {chosen.cv.mean:.2f}"] = refitted

figure = Figure(figsize=(8, 7), layout="constrained")
for panel, (title, fitted) in zip(figure.subplots(3, sharex=True), weights.items(), strict=True):
    print(f"{title}, with {np.count_nonzero(fitted[5:])} of 35 noise features in use")
    panel.bar(range(40), fitted, color="#0072b2", label="fitted")
    panel.plot(truth, "_", color="#d55e00", markersize=9, label="true")
    panel.set_title(title, loc="left")
    panel.set_ylabel("weight")
panel.set_xlabel("feature")
panel.legend()
figure.savefig("lasso_and_ridge.png")
print("Wrote lasso_and_ridge.png")
