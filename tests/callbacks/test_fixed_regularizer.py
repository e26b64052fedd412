"""Each remedy does what its strength says, and a run can be repeated without validation."""

import copy
import pickle

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import overfit_lightning as ol
from tests.support.pictures import Plain, digits, fitted, split, trained_on
from tests.support.tiny import same_weights

IMAGES, LABELS, _ = digits()
DIGITS, GRID = (IMAGES, LABELS), (1, 12, 12, 1)


def test_the_printed_line_repeats_most_of_the_gain(capsys):
    *_, stopper = callbacks = ol.guard()
    fitted(DIGITS, *callbacks, max_epochs=50)
    code = capsys.readouterr().out.split("To repeat:")[1].splitlines()[0]
    trainer, model = eval(code, {"L": L, "ol": ol}), Plain(144, 10)
    assert trainer.max_epochs == stopper.best_epoch + 1
    trainer.fit(model, split(*DIGITS)[0])
    plain = ol.guard(regularizer=False)
    fitted(DIGITS, *plain, max_epochs=50)
    loss = model.eval().loss(split(*DIGITS)[1].dataset[:]).item()
    assert loss - stopper.best_score < 0.4 * (plain[-1].best_score - stopper.best_score)


class Idle(Plain):
    def training_step(self, batch, batch_idx):
        return 0 * super().training_step(batch, batch_idx)


def test_sparsity_takes_the_same_step_off_each_weight_and_makes_no_zeros():
    fixed = ol.FixedRegularizer(sparsity=0.04, first_layer="net.1")
    before, after = Plain(144, 10), fitted(DIGITS, fixed, module=Idle, max_steps=1)
    weight = before.net[1].weight
    step = 0.01 * weight.square().mean().sqrt()
    expected = torch.where(weight.abs() > step, weight - step * weight.sign(), weight)
    assert torch.allclose(after.net[1].weight, expected)
    assert after.net[1].weight.all()
    assert torch.equal(after.net[3].weight, before.net[3].weight)


def test_embeddings_alone_get_their_decay():
    class Embedding(Idle):
        def __init__(self, features, outputs):
            super().__init__(2 * features, outputs)
            self.net.insert(0, nn.Embedding(17, 2))

    fixed, tokens = ol.FixedRegularizer(embedding_decay=0.04), (16 * IMAGES).long()
    before, after = (
        Embedding(144, 10),
        fitted((tokens, LABELS), fixed, module=Embedding, max_epochs=1),
    )
    assert torch.allclose(after.net[0].weight, 0.99**4 * before.net[0].weight)
    assert torch.equal(after.net[2].weight, before.net[2].weight)


def test_flips_and_noise_have_the_strength_asked_for():
    flipped = trained_on(fitted(DIGITS, ol.FixedRegularizer(flips=0.3, grid=GRID), max_epochs=5))
    is_flipped = (flipped == IMAGES[:192].flip(-1)).flatten(2).all(2)
    assert is_flipped.float().mean() == pytest.approx(0.3, abs=0.05)
    inputs = torch.randn(600, 3) * torch.tensor([0.1, 1, 10])
    noisy = trained_on(fitted((inputs, LABELS[:600]), ol.FixedRegularizer(noise=0.5), max_epochs=8))
    assert (noisy[2:] - inputs[:192]).std((0, 1)).tolist() == pytest.approx(
        [0.05, 0.5, 5], rel=0.15
    )


def test_added_dropout_is_a_dropout_layer_in_all_but_structure():
    class Noting(Plain):
        def on_train_start(self):
            self.net[3].register_forward_hook(lambda _, x, __: inputs.append(x[0]))

        def on_train_batch_start(self, batch, batch_idx):
            hidden.append(self.net[:3](batch[0]))

    inputs, hidden = [], []
    fixed = ol.FixedRegularizer(dropout=0.25, dropout_before=["net.3"])
    fitted(DIGITS, fixed, module=Noting, max_epochs=2, limit_val_batches=0)
    ratios = (torch.cat(inputs) / torch.cat(hidden))[torch.cat(hidden) > 0]
    assert (ratios == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.allclose(ratios[ratios > 0], torch.tensor(4 / 3))


def test_added_dropout_repeats_its_mask_under_activation_checkpointing():
    class Recomputing(Plain):
        def forward(self, inputs):
            return checkpoint(self.net, inputs, use_reentrant=False)

    def run(module):
        fixed = ol.FixedRegularizer(dropout=0.5, dropout_before="net.3")
        return fitted(DIGITS, fixed, module=module, max_epochs=2)

    assert same_weights(run(Plain), run(Recomputing))


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_on_the_module(fails):
    class Failing(Plain):
        def training_step(self, batch, batch_idx):
            models[:] = [self]
            if fails and self.current_epoch == 7:
                raise KeyError
            pickle.dumps(self.net)
            return self.loss(batch)

    models, regularizer = [], ol.AutoRegularizer()
    with pytest.raises(KeyError) if fails else torch.enable_grad():
        fitted(DIGITS, regularizer, module=Failing, max_epochs=8)
    assert regularizer.moves[-1]["dropout"] > 0
    net, fresh = models[0].net.train(), Plain(144, 10).net
    fresh.load_state_dict(copy.deepcopy(net.state_dict()))
    assert torch.equal(net(IMAGES), fresh(IMAGES))
    assert not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shifts": 0.5}, "need a `grid`"),
        ({"sparsity": 0.1}, "first_layer"),
        ({"sparsity": 0.1, "first_layer": "net"}, "several layers"),
        ({"dropout_before": "net.3"}, "needs a rate"),
        ({"noise": 2}, "noise"),
        ({"dropout": 0.1}, "dropout has nothing to act on"),
        ({"embedding_decay": 0.1}, "embedding_decay has nothing to act on"),
        ({"dropout": 0.1, "dropout_before": ["net.9"]}, "no layer net.9"),
        ({"shifts": 0.5, "grid": (1, 28, 28, 1)}, "found no inputs"),
        ({"noise": 0.5, "key": 1}, "found no inputs"),
    ],
)
def test_settings_that_cannot_act_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fitted(DIGITS, ol.FixedRegularizer(**arguments), max_epochs=1)


def test_a_decay_that_the_learning_rate_cannot_bear_is_held_back_aloud():
    with pytest.warns(ol.OverfitWarning, match="decay is held to 0.12"):
        fitted(DIGITS, ol.FixedRegularizer(decay=0.5), max_epochs=1)
