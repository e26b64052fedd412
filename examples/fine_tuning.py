"""Fine-tune an ImageNet ResNet on 128 handwritten digits with guard(). Needs transformers.

The first run downloads the weights, 45 MB, from Hugging Face.
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, random_split
from transformers import ResNetModel

import overfit_lightning as ol

max_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 25


class FineTuner(L.LightningModule):
    def __init__(self):
        super().__init__()
        # Hugging Face hands models over in eval mode, and Lightning keeps the mode it finds.
        self.backbone = ResNetModel.from_pretrained("microsoft/resnet-18").train()
        # At 32 by 32 pixels the last stage would see a single point.
        del self.backbone.encoder.stages[-1]
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.0), nn.Linear(256, 10))

    def score(self, batch, split):
        logits = self.head(self.backbone(batch["pixel_values"]).pooler_output)
        loss = F.cross_entropy(logits, batch["labels"])
        accuracy = (logits.argmax(1) == batch["labels"]).float().mean()
        self.log_dict({f"{split}_loss": loss, f"{split}_acc": accuracy})
        return loss

    def training_step(self, batch):
        return self.score(batch, "train")

    def validation_step(self, batch):
        self.score(batch, "val")

    def test_step(self, batch):
        self.score(batch, "test")

    def configure_optimizers(self):
        groups = [{"params": self.backbone.parameters(), "lr": 3e-4}]
        return torch.optim.AdamW([*groups, {"params": self.head.parameters()}], lr=3e-3)


L.seed_everything(0)
digits = load_digits()
grey = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
images = F.interpolate(grey, size=32, mode="bilinear").expand(-1, 3, -1, -1)
rows = [{"pixel_values": x, "labels": y} for x, y in zip(images, digits.target, strict=True)]
train, val, test, _ = random_split(rows, [128, 128, 256, len(rows) - 512])

model = FineTuner()
trainer = L.Trainer(max_epochs=max_epochs, callbacks=ol.guard(), log_every_n_steps=8)
trainer.fit(model, DataLoader(train, 16, shuffle=True), DataLoader(val, 64))
trainer.test(model, DataLoader(test, 64))
