"""A small regression that overfits."""

from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def regression_data(rows, noise):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(rows + 400, 20, generator=generator)
    targets = (
        inputs[:, :1]
        + inputs[:, 1:2].abs()
        + noise * torch.randn(rows + 400, 1, generator=generator)
    )
    train, val = (
        TensorDataset(inputs[part], targets[part]) for part in (slice(rows), slice(rows, None))
    )
    return DataLoader(train, 32, shuffle=True), DataLoader(val, 400)


class Regressor(L.LightningModule):
    def __init__(self, optimizer, dropout=0.0, width=96):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.Identity() if dropout is None else nn.Dropout(dropout)
        self.net = nn.Sequential(nn.Linear(20, width), nn.ReLU(), middle, nn.Linear(width, 1))
        self.optimizer = optimizer

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


ADAMW = partial(torch.optim.AdamW, lr=0.01)
