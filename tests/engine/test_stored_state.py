"""A checkpoint written by each released format still opens whole. Never rewrite a fixture."""

import torch

import overfit_lightning as ol
from tests.support import FIXTURES
from tests.support.tiny import Resumable, fit, same_weights

# Epoch 5 of 8 of a Resumable with these callbacks.
FIXTURE = FIXTURES / "format-1.ckpt"


def callbacks():
    regularizer = ol.AutoRegularizer(dropout=False)
    return [*ol.guard(regularizer=regularizer), ol.DropoutScheduler(2.0, relative=True)]


def test_format_1():
    stored = torch.load(FIXTURE, weights_only=True)["callbacks"]
    module, resumed = Resumable(dropout=0.05), callbacks()
    monitor, regularizer, _, stopper, _ = resumed
    assert {callback.state_key for callback in resumed} == stored.keys()
    fit(module, *resumed, max_epochs=8, ckpt_path=FIXTURE)

    history = stored[monitor.state_key]["histories"]["val_loss"]
    assert len(history["val"]) == 6
    assert monitor.history.train[:6] == history["train"]
    assert monitor.history.epochs == stopper.history.epochs == list(range(8))
    assert regularizer.moves[:6] == stored[regularizer.state_key]["adaptive"]["moves"]
    assert stopper.best_score == min(history["val"])
    assert same_weights(module, stored[stopper.state_key]["weights"])
    assert module.net[3].p == 0.2
