"""Small modules and data for the tests of studies."""

import random

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import overfit_lightning as ol

SHORT = {"max_epochs": 3, "accelerator": "cpu"}


def table(rows=90, seed=0, classes=3):
    generator = np.random.default_rng(seed)
    inputs = generator.normal(size=(rows, 6)).astype(np.float32)
    return inputs, (inputs[:, :classes] + 0.5 * generator.normal(size=(rows, classes))).argmax(1)


def tensors(rows=90):
    return TensorDataset(*map(torch.from_numpy, table(rows)))


class Rows(Dataset):
    """Served one at a time, with noise from all three global generators if asked."""

    def __init__(self, rows=90, noise=0.0):
        (self.inputs, self.labels), self.noise = table(rows), noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        inputs = torch.from_numpy(self.inputs[row])
        if self.noise:
            inputs = inputs + self.noise * (torch.randn(6) + np.random.rand() + random.random())
        return inputs, int(self.labels[row])


class Steps:
    def __init__(self, lr=0.05, dropout=0.0, weight_decay=0.0, hidden=12, features=6, classes=3):
        super().__init__()
        self.lr, self.weight_decay = lr, weight_decay
        self.net = nn.Sequential(
            nn.Linear(features, hidden), nn.Tanh(), nn.Dropout(dropout), nn.Linear(hidden, classes)
        )

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay)


class Net(Steps, L.LightningModule):
    pass


class Regressor(L.LightningModule):
    def __init__(self, hidden=16, lr=0.03, features=6):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(features, hidden), nn.Tanh(), nn.Linear(hidden, 1))

    def forward(self, inputs):
        return self.net(inputs).squeeze(-1)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Binary(Regressor):
    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1].float())

    validation_step = training_step


def numbered(rows=60):
    """The first column of each row is its number, so that a spy can tell what it was shown."""
    inputs, labels = table(rows)
    inputs[:, 0] = np.arange(rows)
    return inputs, labels


class Spy(Net):
    """Notes the rows that trained it, that its fit validated on, and that scored it."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.trained, self.validated, self.scored = [], [], []

    def training_step(self, batch, batch_idx):
        self.trained += batch[0][:, 0].int().tolist()
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        seen = self.validated if self.trainer.state.fn == "fit" else self.scored
        seen += batch[0][:, 0].int().tolist()
        return super().validation_step(batch, batch_idx)


class Scaled(L.LightningDataModule):
    """Fits its scaler in ``setup``, for the stage "fit" alone, and applies it after transfer."""

    def __init__(self, train_rows, val_rows):
        super().__init__()
        self.rows = train_rows, val_rows

    def setup(self, stage):
        if stage == "fit":
            inputs, labels = map(torch.from_numpy, table())
            self.train, self.val = (TensorDataset(inputs[x] + 50, labels[x]) for x in self.rows)
            self.mean = self.train.tensors[0].mean(0)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert self.trainer.training or self.trainer.validating
        return batch[0] - self.mean, batch[1]

    def train_dataloader(self):
        return DataLoader(self.train, 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 16)


def options(**changes):
    trainer = SHORT | changes.pop("trainer", {})
    return {"trainer": trainer, "batch_size": 16, "progress": False} | changes


def cross_validate(make_model=Net, data=None, cv=3, **changes):
    return ol.cross_validate(
        make_model, table() if data is None else data, cv, **options(**changes)
    )


def search(make_model=Net, space=None, data=None, cv=3, **changes):
    space, data = space or {"lr": [1e-4, 0.05]}, table() if data is None else data
    return ol.search(make_model, space, data, cv, **options(**changes))


def loss_on(model, inputs, labels):
    with torch.no_grad():
        return F.cross_entropy(
            model.eval()(torch.as_tensor(inputs)), torch.as_tensor(labels)
        ).item()
