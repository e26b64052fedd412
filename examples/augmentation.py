"""Add kornia's augmentation, mixup and a sparse first layer to guard(). Needs kornia."""

import sys

import kornia.augmentation as K
import lightning as L

import overfit_lightning as ol
from overfit_lightning.demo import MLP, DigitsDataModule

max_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 40

L.seed_everything(0)
model, data = MLP(hidden=256), DigitsDataModule()
jiggle = K.RandomAffine(degrees=12, translate=(0.08, 0.08), scale=(0.9, 1.1), p=1.0)
callbacks = [
    *ol.guard(),
    ol.Augment(jiggle, p=ol.schedules.Linear(0.9, 0.5)),
    ol.Mixup(alpha=0.1),
    ol.WeightPenalty(l1=2e-5, exact_zeros=True, include="network.1"),
]

trainer = L.Trainer(max_epochs=max_epochs, callbacks=callbacks)
trainer.fit(model, datamodule=data)
trainer.test(model, datamodule=data)

zeros = (model.network[1].weight == 0).float().mean()
print(f"{zeros:.0%} of the first layer's weights are exactly zero")
