"""Ordinary LightningModules. They know nothing of the callbacks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

Batch = tuple[Tensor, Tensor]


class Classifier(L.LightningModule):
    """Trains ``network`` with AdamW, and logs ``train_loss`` and each split's loss and accuracy."""

    def __init__(self, network: nn.Module, classes: int, lr: float, weight_decay: float) -> None:
        super().__init__()
        self.network, self.lr, self.weight_decay = network, lr, weight_decay
        self.val_acc = MulticlassAccuracy(classes, average="micro")
        self.test_acc = self.val_acc.clone()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._score(batch, "val", self.val_acc)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._score(batch, "test", self.test_acc)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay)

    def _score(self, batch: Batch, split: str, accuracy: Metric) -> None:
        images, labels = batch
        logits = self(images)
        accuracy.update(logits, labels)
        self.log(f"{split}_loss", F.cross_entropy(logits, labels), prog_bar=True, sync_dist=True)
        self.log(f"{split}_acc", accuracy, prog_bar=True)


class MLP(Classifier):
    """A fully connected network with dropout after each hidden layer."""

    def __init__(
        self,
        hidden: int | Sequence[int] = (512, 512),
        dropout: float = 0.0,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        features: int = 784,
        classes: int = 10,
    ) -> None:
        widths = [features, *([hidden] if isinstance(hidden, int) else hidden)]
        network = nn.Sequential(nn.Flatten())
        for inputs, outputs in pairwise(widths):
            network += nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout))
        network.append(nn.Linear(widths[-1], classes))
        super().__init__(network, classes, lr, weight_decay)
        self.save_hyperparameters()


class CNN(Classifier):
    """Two convolutions with BatchNorm, for square grey images of ``side`` pixels."""

    def __init__(
        self,
        channels: int = 16,
        dropout: float = 0.0,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        side: int = 28,
        classes: int = 10,
    ) -> None:
        network = nn.Sequential()
        for inputs, outputs in pairwise([1, channels, 2 * channels]):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            network.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
        head = nn.Linear(2 * channels * (side // 4) ** 2, classes)
        network.extend([nn.Flatten(), nn.Dropout(dropout), head])
        super().__init__(network, classes, lr, weight_decay)
        self.save_hyperparameters()
