"""The kept model's confidence is corrected, and nothing else about it changes."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import overfit_lightning as ol
from tests.support.pictures import Plain, digits, fitted, split
from tests.support.tiny import Witness, same_weights

IMAGES, LABELS, _ = digits()


def timid(*others, module=Plain, **options):
    """Three epochs leave the network far less sure than it could be."""
    witness, callbacks = Witness(), ol.guard()
    options = {"max_epochs": 3} | options
    model = fitted((IMAGES, LABELS), *callbacks, witness, *others, module=module, **options)
    return model, callbacks[3], witness


class Shy(Plain):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.7 * self.training)


def validation_loss(model):
    inputs, labels = split(IMAGES, LABELS)[1].dataset[:]
    return model.eval().loss((inputs, labels)).item()


def test_the_model_and_its_checkpoint_give_the_score_that_is_reported(capsys):
    model, stopper, witness = timid(module=Shy, max_epochs=10, enable_checkpointing=True)
    assert stopper.best_score < 0.95 * min(witness.series())
    assert validation_loss(model) == pytest.approx(stopper.best_score)
    assert same_weights(
        model, torch.load(model.trainer.checkpoint_callback.best_model_path)["state_dict"]
    )
    assert (
        f"calibrated weights from epoch 9 (val_loss {stopper.best_score:.4g})"
        in capsys.readouterr().out
    )
    scored = Shy(144, 10)
    scored.load_state_dict(witness.scored[stopper.best_epoch])
    assert torch.equal(model(IMAGES).argmax(1), scored(IMAGES).argmax(1))


def test_a_resumed_run_does_not_calibrate_twice():
    model, stopper, _ = timid(module=Shy, max_epochs=10)
    model.trainer.save_checkpoint("after.ckpt")
    resumed, again, _ = timid(module=Shy, max_epochs=10, ckpt_path="after.ckpt")
    assert same_weights(resumed, model)
    assert again.best_score == stopper.best_score


class Adapter(Shy):
    """Its last layer gives only a part of the logits."""

    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        self.adapter = nn.Linear(features, outputs)

    def forward(self, inputs):
        return self.net(inputs) + self.adapter(inputs.flatten(1))


class Regression(Plain):
    """Trained to predict half its targets, and with whole numbers in its batches."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [*batch, F.one_hot(batch[1], 10) - 0.1]

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[2] * (0.5 if self.training else 1))


class AtAThreshold(Shy):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_acc", (self(batch[0]).softmax(1).amax(1) < 0.2).float().mean())


class KeepsAThreshold(Shy):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.threshold = self(batch[0]).softmax(1).amax(1).median().item()


@pytest.mark.parametrize(
    ("module", "other"),
    [
        (Adapter, None),
        (AtAThreshold, None),
        (Regression, None),
        (KeepsAThreshold, None),
        (Shy, lambda: ol.ThresholdTuner(cv=2)),
        (Shy, lambda: ModelCheckpoint(monitor="val_loss")),
    ],
)
def test_it_is_left_out_where_something_else_would_change(module, other):
    others = [other()] if other else []
    saves = any(isinstance(x, ModelCheckpoint) for x in others)
    model, stopper, witness = timid(
        *others, module=module, max_epochs=10, enable_checkpointing=saves
    )
    assert stopper.best_score == min(witness.series())
    assert same_weights(model, witness.scored[stopper.best_epoch])
