"""One task of the guard benchmark: data, a network, and the settings its author would use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset


@dataclass(frozen=True)
class Task:
    data: Callable  # () -> inputs, targets
    network: Callable  # (dropout, the shape of a row, outputs) -> nn.Module
    rows: tuple[int, int, int]  # training, validation and test, at most
    optimizer: str = "adamw"
    lr: float = 2e-3
    dropout: float | None = None  # None is a network without dropout layers
    weight_decay: float = 0.0
    batch_size: int = 64
    max_epochs: int = 100
    one_cycle: bool = False
    shifts_itself: bool = False
    unscaled_columns: int = 0
    held_out: bool = False

    def decay_that_shrinks(self, share):
        """The weight decay that takes ``share`` off the weights in a step."""
        return share / (self.lr * (10 if self.optimizer == "sgd" else 1))

    def loaders(self, seed):
        inputs, targets = self.data()
        order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(seed))
        sizes = list(self.rows)
        if sum(sizes) > len(inputs):
            sizes[:2] = min(sizes[0], len(inputs) // 2), min(sizes[1], len(inputs) // 5)
        parts = order[: sum(sizes)].tensor_split([sizes[0], sum(sizes[:2])])
        if inputs.ndim == 2 and inputs.is_floating_point():
            train, first = inputs[parts[0]], self.unscaled_columns
            scaled = ((inputs - train.mean(0)) / train.std(0).clamp(min=1e-2)).clamp(-6, 6)
            inputs = torch.cat([inputs[:, :first], scaled[:, first:]], 1)
        train, *held = (Rows(inputs[part], targets[part]) for part in parts)
        collate = (lambda batch: (shifted(batch[0]), batch[1])) if self.shifts_itself else tuple
        training = DataLoader(
            train,
            self.batch_size,
            shuffle=True,
            collate_fn=collate,
            drop_last=len(train) % self.batch_size == 1,
        )
        return training, *(DataLoader(part, 512, collate_fn=tuple) for part in held)


class Rows(TensorDataset):
    def __getitems__(self, rows):
        return self[torch.tensor(rows)]


def shifted(inputs):
    """Each image moved by up to a fourteenth of its size, or each signal by up to a tenth."""
    rows = torch.arange(len(inputs))
    reach = inputs.shape[-1] // (14 if inputs.ndim == 4 else 10)
    for axis in range(2, inputs.ndim):
        padded = F.pad(inputs.transpose(axis, -1), (reach, reach))
        views = padded.unfold(-1, inputs.shape[axis], 1).movedim(-2, 1)
        inputs = views[rows, torch.randint(2 * reach + 1, rows.shape)].transpose(axis, -1)
    return inputs


class Model(L.LightningModule):
    def __init__(self, task, dropout, weight_decay, decoupled=False):
        super().__init__()
        self.task, self.weight_decay, self.decoupled = task, weight_decay, decoupled
        inputs, targets = task.data()
        outputs = targets.shape[1] if targets.is_floating_point() else int(targets.max()) + 1
        self.network = task.network(dropout, inputs.shape[1:], outputs)

    def forward(self, inputs):
        return self.network(inputs)

    def loss(self, outputs, targets):
        return (F.mse_loss if targets.is_floating_point() else F.cross_entropy)(outputs, targets)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        outputs, targets = self(batch[0]), batch[1]
        self.log("test_loss", self.loss(outputs, targets))
        if not targets.is_floating_point():
            self.log("test_acc", (outputs.argmax(1) == targets).float().mean())

    def configure_optimizers(self):
        kind = {
            "adamw": torch.optim.AdamW,
            "adam": torch.optim.AdamW if self.decoupled else torch.optim.Adam,
            "sgd": partial(torch.optim.SGD, momentum=0.9),
        }[self.task.optimizer]
        optimizer = kind(self.parameters(), self.task.lr, weight_decay=self.weight_decay)
        if not self.task.one_cycle:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.task.lr, steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]
