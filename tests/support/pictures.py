"""Small images and signals, and a module that fits any of them without dropout layers."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.tiny import make_trainer


def digits():
    """Twelve pixels a side, each placed at random."""
    pixels, labels = load_digits(return_X_y=True)
    images = F.pad(torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), (2, 2, 2, 2))
    moves = torch.randint(-1, 2, (len(images), 2), generator=torch.Generator().manual_seed(0))
    moved = [x.roll(move.tolist(), (1, 2)) for x, move in zip(images, moves, strict=True)]
    return torch.stack(moved), torch.tensor(labels), moves


def bumps(rows=1200):
    """Signals with a bump of one of three shapes, that shape, and the bump's place."""
    generator = torch.Generator().manual_seed(0)
    kinds, places = (
        torch.randint(3, [rows], generator=generator),
        torch.rand(rows, generator=generator),
    )
    time = torch.arange(96) - (8 + 80 * places[:, None])
    shapes = torch.stack([torch.ones_like(time), -time / 2, 1 - time**2 / 4])
    signals = shapes[kinds, torch.arange(rows)] * torch.exp(-(time**2) / 8)
    return (signals + 0.1 * torch.randn(rows, 96, generator=generator))[:, None], kinds, places


class Plain(L.LightningModule):
    """``seen`` has the training batches. The last item of a batch is the target."""

    def __init__(self, features, outputs):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(features, 48), nn.ReLU(), nn.Linear(48, outputs)
        )
        self.seen = []

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        outputs, targets = self(batch[0]), batch[-1]
        if targets.is_floating_point():
            return F.mse_loss(outputs.view_as(targets), targets)
        return F.cross_entropy(outputs, targets)

    def training_step(self, batch, batch_idx):
        self.seen.append(batch)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def split(*tensors, rows=192):
    train, val = (
        TensorDataset(*(x[part] for x in tensors)) for part in (slice(rows), slice(-400, None))
    )
    return DataLoader(train, 48), DataLoader(val, 200)


def fitted(tensors, *callbacks, module=Plain, data=None, ckpt_path=None, **options):
    targets = tensors[-1]
    outputs = targets[0].numel() if targets.is_floating_point() else int(targets.max()) + 1
    model = module(tensors[0][0].numel(), outputs)
    trainer = make_trainer(*callbacks, **{"max_epochs": 30} | options)
    trainer.fit(model, *(data or split(*tensors)), ckpt_path=ckpt_path)
    return model


def trained_on(model, item=0):
    """What each epoch had of this item, with the epochs first."""
    return torch.cat([batch[item] for batch in model.seen]).unflatten(0, (-1, 192))
