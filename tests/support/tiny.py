"""Tiny real modules, data and Trainers for the tests."""

import copy

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def dataset(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, 6, generator=generator)
    noisy = inputs[:, :3] + torch.randn(rows, 3, generator=generator)
    return TensorDataset(inputs, noisy.argmax(1))


def loaders(shuffle=False):
    """Four training batches and two validation batches."""
    return DataLoader(dataset(32), 8, shuffle=shuffle), DataLoader(dataset(24, seed=1), 12)


class Stream(IterableDataset):
    def __init__(self, endless=False):
        self.endless = endless

    def __iter__(self):
        yield from dataset(32)
        while self.endless:
            yield from dataset(32)


class Steps:
    """A classifier whose val_loss follows ``script``, one value a check, if one is given."""

    def __init__(self, script=None, dropout=0.2, weight_decay=0.01):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 3)
        )
        self.script, self.weight_decay = script, weight_decay
        self.checks = 0

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        if self.training:
            self.trained_on = batch[0]
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch)
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())
        if self.script is not None:
            loss = -1e9 if self.trainer.sanity_checking else self.scripted()
        self.log("val_loss", loss)

    def scripted(self):
        return float(self.script[min(self.checks, len(self.script) - 1)])

    def on_validation_end(self):
        if self.script is not None and not self.trainer.sanity_checking:
            self.checks += 1

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05, weight_decay=self.weight_decay)


class Net(Steps, L.LightningModule):
    pass


class OtherNamespaceNet(Steps, pytorch_lightning.LightningModule):
    pass


class Resumable(Net):
    """Lightning does not save the random stream, so this draws dropout masks by step."""

    def scripted(self):
        return float(self.script[min(self.current_epoch, len(self.script) - 1)])

    def on_train_batch_start(self, batch, batch_idx):
        torch.manual_seed(self.global_step)


class Manual(Net):
    """Two optimisers, stepped by hand. The loss is logged and not returned."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.zero_grad()
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
        self.log("train_loss", loss)

    def configure_optimizers(self):
        return [
            torch.optim.SGD(self.net[:2].parameters(), 0.1, weight_decay=self.weight_decay),
            torch.optim.AdamW(self.net[2:].parameters(), 0.05, weight_decay=self.weight_decay),
        ]


class Witness(L.Callback):
    """Notes, independently of the package, what a fit did."""

    def __init__(self):
        self.scored, self.logged, self.dropouts, self.decays = [], [], [], []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        if batch_idx == dataloader_idx == 0 and self._is_check(trainer):
            self.scored.append(weights_of(module))

    def on_validation_end(self, trainer, module):
        if self._is_check(trainer):
            self.logged.append({key: float(x) for key, x in trainer.callback_metrics.items()})

    def on_train_batch_end(self, trainer, module, *_):
        self.dropouts += [layer.p for layer in module.modules() if isinstance(layer, nn.Dropout)][
            :1
        ]
        groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
        self.decays.append([group.get("weight_decay") for group in groups])

    def series(self, key="val_loss"):
        return [logged.get(key) for logged in self.logged]

    def _is_check(self, trainer):
        return trainer.state.fn == "fit" and not trainer.sanity_checking


def make_trainer(*callbacks, namespace=L, **options):
    quiet = {
        "accelerator": "cpu",
        "max_epochs": 4,
        "logger": False,
        "enable_checkpointing": any("Checkpoint" in type(x).__name__ for x in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return namespace.Trainer(callbacks=list(callbacks), **quiet | options)


def fit(module, *callbacks, data=None, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module, *(data or loaders()), ckpt_path=ckpt_path)
    return trainer


def weights_of(module):
    state = module if isinstance(module, dict) else module.state_dict()
    return {name: value.cpu().clone() for name, value in state.items()}


def same_weights(one, other):
    one, other = weights_of(one), weights_of(other)
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def evaluate(weights, data, module=None):
    """The eval-mode loss and accuracy of some weights, in plain torch."""
    module = copy.deepcopy(module) if module else Net()
    module.load_state_dict(weights, strict=False)
    inputs, labels = data[:]
    with torch.no_grad():
        logits = module.eval()(inputs)
    return F.cross_entropy(logits, labels).item(), (
        logits.argmax(1) == labels
    ).float().mean().item()


def assert_handed_back(trainer, module, best):
    expected = pytest.approx(evaluate(best, dataset(24, seed=1))[0])
    assert same_weights(module, best)
    assert trainer.test(module, loaders()[1], verbose=False)[0]["test_loss"] == expected
    for weights_only in (False, True):
        trainer.save_checkpoint("after.ckpt", weights_only=weights_only)
        assert same_weights(torch.load("after.ckpt", weights_only=True)["state_dict"], best)
    if trainer.checkpoint_callback:
        assert trainer.test(dataloaders=loaders()[1], verbose=False)[0]["test_loss"] == expected
        assert trainer.test(dataloaders=loaders()[1], verbose=False)[0]["test_loss"] == expected
    witness = Witness()
    witness._is_check = lambda trainer: True
    trainer.callbacks.append(witness)
    trainer.validate(module, loaders()[1], verbose=False)
    assert same_weights(witness.scored[0], best)
