"""Modules written as other people write them, with no thought of this package.

Each function gives a module and the arguments of its ``fit``.
"""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos import boring_classes, lstm, transformer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.tiny import Net, Stream, dataset, loaders


def split(*tensors, batch_size=8, as_rows=TensorDataset):
    """Loaders of the first two thirds of the rows, and of the rest."""
    cut = 2 * len(tensors[0]) // 3
    return {
        "train_dataloaders": DataLoader(as_rows(*(x[:cut] for x in tensors)), batch_size, True),
        "val_dataloaders": DataLoader(as_rows(*(x[cut:] for x in tensors)), batch_size),
    }


def as_dicts(*names):
    return lambda *tensors: [dict(zip(names, row, strict=True)) for row in TensorDataset(*tensors)]


class Supervised(L.LightningModule):
    def __init__(self, model=None):
        super().__init__()
        self.model = model

    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def boring():
    return boring_classes.BoringModel(), {"datamodule": boring_classes.BoringDataModule()}


def boring_manual():
    module = boring_classes.ManualOptimBoringModel()
    return module, {"datamodule": boring_classes.BoringDataModule()}


class OfflineAndValidated:
    """Lightning's language models download their text, and have no validation of their own."""

    def prepare_data(self):
        pass

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)


def demo_transformer():
    class Validated(OfflineAndValidated, transformer.LightningTransformer):
        pass

    module, text = Validated(vocab_size=12), torch.randint(12, (24, 6))
    module.model = transformer.Transformer(12, ninp=8, nhid=8, nlayers=1)
    return module, split(text[:, :-1], text[:, 1:].contiguous())


def demo_lstm():
    """It carries its hidden state from batch to batch, and has a batch sampler of its own."""

    class Validated(OfflineAndValidated, lstm.LightningLSTM):
        def log(self, name, *arguments, **options):
            if self.training:
                super().log(name, *arguments, **options)

        def on_validation_epoch_start(self):
            self.hidden = None

    def loader(text):
        rows = TensorDataset(text[:, :-1], text[:, 1:])
        return DataLoader(rows, batch_sampler=lstm.SequenceSampler(rows, batch_size=4))

    module, text = Validated(vocab_size=12), torch.randint(12, (24, 6))
    module.model = lstm.SimpleLSTM(12, ninp=8, nhid=8, nlayers=2)
    return module, {"train_dataloaders": loader(text[:16]), "val_dataloaders": loader(text[16:])}


def timm_resnet():
    timm = pytest.importorskip("timm")
    options = {"num_classes": 3, "drop_path_rate": 0.1, "channels": (8, 8, 16, 16)}
    module = Supervised(timm.create_model("resnet18", **options))
    return module, split(torch.randn(24, 3, 32, 32), torch.randint(3, [24]))


def distilbert():
    transformers = pytest.importorskip("transformers")

    class Classifier(Supervised):
        def loss(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            named = list(self.named_parameters())
            groups = [
                {"params": [x for name, x in named if "bias" not in name], "weight_decay": 0.01},
                {"params": [x for name, x in named if "bias" in name], "weight_decay": 0.0},
            ]
            optimizer = torch.optim.AdamW(groups, 0.01)
            steps = self.trainer.estimated_stepping_batches
            scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    sizes = {"vocab_size": 30, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    mask = (torch.arange(7) < torch.randint(3, 8, (24, 1))).long()
    tensors = torch.randint(1, 30, (24, 7)) * mask, mask, torch.randint(2, [24])
    return Classifier(model), split(
        *tensors, as_rows=as_dicts("input_ids", "attention_mask", "labels")
    )


def autoencoder():
    """A batch is a lone tensor, the decoder shares the encoder's weights, and the loss is MSE."""

    class Tied(Supervised):
        def loss(self, batch):
            return F.mse_loss(F.linear(self.model(batch).relu(), self.model.weight.T), batch)

        def validation_step(self, batch, batch_idx):
            self.log("val_mse", self.loss(batch))

    return Tied(nn.Linear(6, 4)), split(torch.randn(24, 6), as_rows=lambda rows: rows)


def gan():
    class GAN(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 6))
            critic = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 8))
            self.critic = nn.Sequential(critic, nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
            self.noise = torch.randn(8, 2)

        def training_step(self, batch, batch_idx):
            fake = self.generator(torch.randn(len(batch[0]), 2))
            losses = {
                "g_loss": lambda: F.softplus(-self.critic(fake)).mean(),
                "d_loss": lambda: (
                    F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(batch[0]))
                ).mean(),
            }
            for optimizer, (name, compute) in zip(self.optimizers(), losses.items(), strict=True):
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(loss := compute())
                optimizer.step()
                self.untoggle_optimizer(optimizer)
                self.log(name, loss, prog_bar=True)

        def validation_step(self, batch, batch_idx):
            nearest = torch.cdist(batch[0], self.generator(self.noise)).amin(1)
            self.log("val_loss", nearest.mean())

        def configure_optimizers(self):
            return [torch.optim.Adam(x.parameters(), 0.01) for x in (self.generator, self.critic)]

    return GAN(), split(torch.randn(24, 6))


def lazy_layers():
    layers = nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.Dropout(0.1), nn.LazyLinear(3)
    return Supervised(nn.Sequential(*layers)), split(*dataset(24).tensors)


def built_in_setup():
    class Late(Supervised):
        def setup(self, stage):
            if self.model is None:
                self.model = Net().net

    return Late(), split(*dataset(24).tensors)


def monai_segmentation():
    monai = pytest.importorskip("monai")

    class Segmenter(Supervised):
        def __init__(self):
            super().__init__(monai.networks.nets.UNet(2, 1, 2, (4, 8), (2,), num_res_units=1))
            self.criterion = monai.losses.DiceLoss(to_onehot_y=True, softmax=True)
            self.dice = monai.metrics.DiceMetric(include_background=False, num_classes=2)
            self.outputs, self.rows_scored = [], []

        def loss(self, batch):
            return self.criterion(self.model(batch["image"]), batch["label"])

        def validation_step(self, batch, batch_idx):
            logits = monai.inferers.sliding_window_inference(batch["image"], 8, 8, self.model)
            self.dice(logits.argmax(1, keepdim=True), batch["label"])
            self.outputs.append({"val_loss": self.criterion(logits, batch["label"])})
            return self.outputs[-1]

        def on_validation_epoch_end(self):
            self.rows_scored.append(len(self.dice.get_buffer()))
            self.log("val_dice", self.dice.aggregate().item())
            self.log("val_loss", torch.stack([x["val_loss"] for x in self.outputs]).mean())
            self.dice.reset()
            self.outputs.clear()

    def as_meta_tensors(*tensors):
        rows = as_dicts("image", "label")(*tensors)
        return monai.data.Dataset(rows, monai.transforms.EnsureTyped(["image", "label"]))

    images = torch.randn(12, 1, 8, 8)
    data = split(images, (images > 0.5).float(), as_rows=as_meta_tensors)
    return Segmenter(), {
        name: monai.data.DataLoader(loader.dataset, batch_size=4) for name, loader in data.items()
    }


def stream():
    data = {"train_dataloaders": DataLoader(Stream(), 8), "val_dataloaders": loaders()[1]}
    return Supervised(Net().net), data


def streamed_validation():
    data = {"train_dataloaders": loaders()[0], "val_dataloaders": DataLoader(Stream(), 8)}
    return Supervised(Net().net), data


def compiled():
    torch.compiler.reset()
    model = Net().net
    model.compile(backend="eager")
    return Supervised(model), split(*dataset(24).tensors)
