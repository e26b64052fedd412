"""Modules and optimisers with the habits of real projects. All classify ``tiny.dataset``."""

from functools import partial
from pathlib import Path

import schedulefree
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.tiny import Net, dataset, loaders

COLLECTED = []


class Plain(Net):
    """Without BatchNorm, and with a first layer and an optimiser of one's choice."""

    def __init__(self, first=None, optimizer=None):
        super().__init__()
        first = first() if first else nn.Linear(6, 16)
        self.net = nn.Sequential(first, nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
        self.optimizer = optimizer or partial(torch.optim.AdamW, lr=0.05)

    def configure_optimizers(self):
        return self.optimizer([x for x in self.parameters() if x.requires_grad])

    def train_dataloader(self):
        return loaders()[0]

    def val_dataloader(self):
        return loaders()[1]


class FoldingLinear(nn.Linear):
    """A frozen weight, into which ``eval()`` folds a low-rank adapter."""

    def __init__(self, inputs=6, outputs=16):
        super().__init__(inputs, outputs)
        self.weight.requires_grad = False
        self.down = nn.Parameter(torch.randn(2, inputs))
        self.up = nn.Parameter(torch.zeros(outputs, 2))
        self.is_folded = False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.weight.data += (-1 if mode else 1) * self.up @ self.down
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, inputs):
        outputs = super().forward(inputs)
        return outputs if self.is_folded else outputs + inputs @ self.down.T @ self.up.T


class QuantisedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        codes = torch.randint(-127, 127, (16, 6), dtype=torch.int8)
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scale = nn.Parameter(torch.ones(16, 1))

    def forward(self, inputs):
        return F.linear(inputs, self.codes * self.scale / 256)


class SparseBins(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(12, 16, mode="sum", sparse=True)

    def forward(self, inputs):
        return self.table(2 * torch.arange(6, device=inputs.device) + (inputs > 0))


class TiedTwice(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        self[3].weight = self[1].weight


class Lookahead(torch.optim.Optimizer):
    """A wrapper that never calls its base's constructor, and keeps slow weights."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, 0.1, weight_decay=0.01)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults
        self.slow = [x.detach().clone() for x in parameters]
        self.state, self.steps = self.inner.state, 0

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.steps += 1
        if self.steps % 3 == 0:
            for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
                fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()


class MasterWeights(torch.optim.Optimizer):
    """Steps a copy of its own, and writes that over the weights. Its decay ignores the rate."""

    def __init__(self, parameters, lr=0.1, weight_decay=0.0):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            for weight in group["params"]:
                master = self.state[weight].get("master", weight.detach().double())
                master = (1 - group["weight_decay"]) * master - group["lr"] * weight.grad
                self.state[weight]["master"] = master
                weight.data.copy_(master)
        return loss


class ScheduleFree(Plain):
    def __init__(self):
        super().__init__(optimizer=partial(schedulefree.AdamWScheduleFree, lr=0.05))

    def on_train_batch_start(self, *_):
        self.trainer.optimizers[0].train()

    def on_validation_start(self):
        for optimizer in self.trainer.optimizers:
            optimizer.eval()


class OnPlateau(Plain):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.2)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"},
        }


class ScoresAtTheEnd(Plain):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append((self(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        logits, labels = map(torch.cat, zip(*self.outputs, strict=True))
        self.log("val_loss", F.cross_entropy(logits, labels))
        self.log("val_acc", (logits.argmax(1) == labels).float().mean())


class Collects(Plain):
    def validation_step(self, batch, batch_idx):
        COLLECTED.extend(batch[0][:, 0].tolist())
        super().validation_step(batch, batch_idx)


class Writes(Plain):
    def validation_step(self, batch, batch_idx):
        with Path("rows.txt").open("a") as file:
            print(*batch[0][:, 0].tolist(), file=file)
        super().validation_step(batch, batch_idx)


class PicksItsRows(Plain):
    """As a graph network does: every batch is all the rows, and each step takes its own."""

    def loss(self, batch, rows=slice(32, None)):
        return F.cross_entropy(self(batch[0])[rows], batch[1][rows])

    def training_step(self, batch, batch_idx):
        return self.loss(batch, slice(32))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def train_dataloader(self):
        both = zip(dataset(32).tensors, dataset(24, seed=1).tensors, strict=True)
        return DataLoader(TensorDataset(*map(torch.cat, both)), 56)

    val_dataloader = train_dataloader


AWKWARD = {
    "folding adapter": partial(Plain, FoldingLinear),
    "quantised": partial(Plain, QuantisedLinear),
    "frozen base": partial(Plain, lambda: nn.Linear(6, 16).requires_grad_(False)),
    "tied weights": partial(Plain, TiedTwice),
    "lazy layer": partial(Plain, partial(nn.LazyLinear, 16)),
    "spectral norm": partial(
        Plain, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 16))
    ),
    "sparse gradients": partial(Plain, SparseBins, partial(torch.optim.SGD, lr=0.1)),
    "no decay option": partial(Plain, optimizer=torch.optim.Rprop),
    "line search": partial(Plain, optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=2)),
    "wrapped optimiser": partial(Plain, optimizer=Lookahead),
    "master weights": partial(Plain, optimizer=MasterWeights),
    "schedule-free": ScheduleFree,
    "plateau": OnPlateau,
    "scores at the end": ScoresAtTheEnd,
    "collects": Collects,
    "writes": Writes,
    "picks its rows": PicksItsRows,
}
