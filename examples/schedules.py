"""Schedule a CNN's dropout and weight decay, and keep the weights with the best accuracy."""

import sys

import lightning as L

import overfit_lightning as ol
from overfit_lightning.demo import CNN, DigitsDataModule

max_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 20

L.seed_everything(0)
model, data = CNN(), DigitsDataModule()
callbacks = [
    ol.GapMonitor(),
    ol.DivergenceEarlyStopping("val_acc", rule=ol.rules.Patience(8)),
    ol.DropoutScheduler(ol.schedules.Exponential(0.0, 0.5)),
    ol.WeightDecayScheduler(ol.schedules.Cosine(0.01, 0.4), interval="step"),
]

trainer = L.Trainer(max_epochs=max_epochs, callbacks=callbacks)
trainer.fit(model, datamodule=data)
trainer.test(model, datamodule=data)
