"""Train with guard(), test the best weights, and draw the run."""

import sys

import lightning as L

import overfit_lightning as ol
from overfit_lightning.demo import MLP, DigitsDataModule

max_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 100

L.seed_everything(0)
model, data = MLP(), DigitsDataModule()
monitor, regularizer, averager, stopper = callbacks = ol.guard()

trainer = L.Trainer(max_epochs=max_epochs, callbacks=callbacks)
trainer.fit(model, datamodule=data)
trainer.test(model, datamodule=data)

ol.plot_history(monitor.history).savefig("quickstart.png")
print("The curves are in quickstart.png")
