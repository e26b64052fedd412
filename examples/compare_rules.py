"""Train once to the end, then ask where each stopping rule would have stopped."""

import sys

import lightning as L

import overfit_lightning as ol
from overfit_lightning.demo import MLP, DigitsDataModule

max_epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 50

L.seed_everything(0)
monitor = ol.GapMonitor()
trainer = L.Trainer(max_epochs=max_epochs, callbacks=[monitor])
trainer.fit(MLP(hidden=128, dropout=0.2), datamodule=DigitsDataModule())

history = monitor.history
rules = {
    "default": None,
    "patience 3": ol.rules.Patience(3),
    "patience 10": ol.rules.Patience(10),
    "GL": ol.rules.GL(),
    "PQ": ol.rules.PQ(),
    "UP": ol.rules.UP(),
    "gap over 0.2": ol.rules.GapLimit(0.2),
}
print(f"{'rule':<14}{'epochs':>7}{'best loss':>11}")
for name, rule in rules.items():
    epochs = ol.replay(history, rule, budget=max_epochs) + 1
    print(f"{name:<14}{epochs:>7}{min(history.val[:epochs]):>11.4f}")
