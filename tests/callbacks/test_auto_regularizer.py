from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import overfit_lightning as ol
from overfit_lightning.curves.adaptive import Adaptive, Controller, Feedback
from overfit_lightning.engine.weights.pretrained import looks_pretrained
from tests.support import pictures
from tests.support.regression import ADAMW, Regressor, regression_data
from tests.support.tiny import Net, Stream, Witness, dataset, evaluate, fit, loaders, same_weights


def final_loss(module, *callbacks, data=None, **options):
    witness = Witness()
    fit(
        module,
        *callbacks,
        witness,
        data=data or regression_data(160, 0.6),
        **{"max_epochs": 70} | options,
    )
    return sum(witness.series()[-10:]) / 10, witness


@pytest.mark.parametrize(
    ("optimizer", "dropout"),
    [
        (ADAMW, 0.0),
        (ADAMW, None),
        (partial(torch.optim.Adam, lr=0.01), None),
        (partial(torch.optim.Adam, lr=0.01, weight_decay=1e-5), None),
        (partial(torch.optim.SGD, lr=0.02, momentum=0.9), 0.0),
    ],
    ids=["AdamW", "no dropout", "Adam", "Adam with L2", "SGD"],
)
def test_rescues_an_overfitting_regression(optimizer, dropout):
    plain, _ = final_loss(Regressor(optimizer, dropout))
    regularizer = ol.AutoRegularizer()
    steered, witness = final_loss(Regressor(optimizer, dropout), regularizer)
    assert steered < 0.93 * plain
    assert regularizer.moves[-1]["weight_decay"] > 0.1
    assert witness.decays[-1] == witness.decays[0]


def test_lowers_the_users_own_dropout_when_it_makes_the_model_underfit():
    def run(*callbacks):
        module = Regressor(ADAMW, dropout=0.7, width=12)
        return final_loss(module, *callbacks, data=regression_data(960, 0.1), max_epochs=30)

    (plain, _), (steered, witness) = run(), run(ol.AutoRegularizer())
    assert witness.dropouts[0] == 0.7
    assert witness.dropouts[-1] < 0.25
    assert steered < 0.5 * plain


def test_backs_off_when_both_sides_get_worse():
    controller, policy = Controller(), Adaptive()
    for train in (1.0, 0.8, 0.6, 0.5, 0.4, 0.4, 0.4):
        controller.update(policy, Feedback(1, 1.0, train, None, train, 0.0))
    before = controller.pressure * controller.share
    for worse in (0.1, 0.2, 0.3, 0.4):
        controller.update(policy, Feedback(1, 1.0 + worse, 0.4 + worse, None, 1.0, 0.0))
    assert controller.pressure * controller.share < 0.4 * before


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_size_of_the_training_loss_is_not_a_gap(factor):
    class Rescaled(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + factor

    moves = []
    for module_class in (Regressor, Rescaled):
        regularizer = ol.AutoRegularizer()
        final_loss(module_class(ADAMW), regularizer, max_epochs=15)
        moves.append(regularizer.moves)
    assert moves[0] == moves[1]


def test_a_gap_that_is_there_from_the_start_is_not_overfitting():
    controller = Controller()
    for epoch in range(30):
        train = 0.5 + 0.9**epoch
        controller.update(Adaptive(), Feedback(1, 3 * train, train, None, train, 0.0))
    assert (controller.level, controller.dropout) == (0, 0)


def test_on_a_stream_it_goes_by_the_trend_and_says_so():
    regularizer, data = ol.AutoRegularizer(), (DataLoader(Stream(), 8), loaders()[1])
    with pytest.warns(ol.OverfitWarning, match="trend alone.*stream") as caught:
        fit(
            Net(dropout=0),
            regularizer,
            data=data,
            max_epochs=-1,
            max_steps=200,
            val_check_interval=4,
        )
    assert [warning.category for warning in caught].count(ol.OverfitWarning) == 1
    assert max(move["dropout"] for move in regularizer.moves) > 0.1


def test_the_stopper_waits_for_its_first_decisions():
    callbacks, data = ol.guard(), (DataLoader(Stream(endless=True), 8), loaders()[1])
    with pytest.warns(ol.OverfitWarning):
        fit(Net(), *callbacks, data=data, max_epochs=-1, max_steps=10**6, val_check_interval=5)
    assert len(callbacks[1].moves) >= 3


def test_how_often_validation_runs_hardly_matters():
    runs = []
    for options in ({}, {"val_check_interval": 1}, {"check_val_every_n_epoch": 3}):
        train, val = regression_data(160, 0.6)
        data = DataLoader(train.dataset, 32), val
        regularizer = ol.AutoRegularizer(dropout=False, noise=False)
        final_loss(Regressor(ADAMW), regularizer, data=data, max_epochs=30, **options)
        runs.append(regularizer.moves)
    assert runs[1] == runs[0]
    assert runs[2][-1]["weight_decay"] == pytest.approx(runs[0][-1]["weight_decay"], rel=0.5)


def test_is_gentle_with_pretrained_weights(capsys):
    fresh, trained = Regressor(ADAMW), Regressor(ADAMW)
    final_loss(trained, data=regression_data(2000, 0.1), max_epochs=10)
    assert looks_pretrained(trained)
    assert not looks_pretrained(fresh)
    gentle, bold = ol.AutoRegularizer(), ol.AutoRegularizer(pretrained=False)
    for module, regularizer in ((trained, gentle), (fresh, bold)):
        final_loss(module, regularizer, max_epochs=40)
    assert capsys.readouterr().out.count("gently") == 1
    assert max(move["dropout"] for move in gentle.moves) <= 0.3
    assert gentle.moves[-1]["weight_decay"] < 0.7 * bold.moves[-1]["weight_decay"]
    assert "sparsity" in bold.settings.keys() - gentle.settings.keys()


def test_fresh_layers_of_every_kind_do_not_look_pretrained():
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 32, 3), nn.LSTM(32, 32), nn.Embedding(900, 16), nn.Linear(9, 10)]
    assert not any(map(looks_pretrained, [*layers, nn.TransformerEncoderLayer(32, 2)]))


def test_biases_and_norms_keep_their_own_decay():
    class Idle(Net):
        """One bias gets no gradient, so that only decay moves it."""

        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.ones(3))

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + 0 * self.bias.sum()

    module, regularizer = Idle(), ol.AutoRegularizer()
    fit(module, regularizer, max_epochs=10)
    assert regularizer.moves[-1]["weight_decay"] > 0.05
    assert module.bias[0].item() == pytest.approx((1 - 0.05 * 0.01) ** 40, abs=0.003)


def test_every_move_is_logged_and_the_summary_names_those_that_trained(capsys):
    regularizer, logger = ol.AutoRegularizer(), CSVLogger(".")
    logged = []
    logger.log_metrics = lambda metrics, step: logged.append(metrics.get("adaptive/dropout"))
    fit(Net(), regularizer, logger=logger, max_epochs=10)
    assert [x for x in logged if x is not None] == [move["dropout"] for move in regularizer.moves]
    mean = (0.2 + sum(move["dropout"] for move in regularizer.moves[:-1])) / 10
    expected = f"Settled on: dropout {mean:.2g}, weight decay"
    assert expected in capsys.readouterr().out


def test_the_schedulers_take_the_same_policy():
    together, apart = Net(), Net()
    schedulers = ol.DropoutScheduler(Adaptive()), ol.WeightDecayScheduler(Adaptive())
    both = ol.AutoRegularizer(sparsity=False, noise=False)
    for module, callbacks in ((together, [both]), (apart, schedulers)):
        torch.manual_seed(0)
        fit(module, *callbacks, max_epochs=12)
    assert same_weights(together, apart)
    assert apart.net[3].p != 0.2


@pytest.mark.parametrize("other", [ol.DropoutScheduler, ol.WeightDecayScheduler])
def test_two_callbacks_may_not_steer_one_value(other):
    with pytest.raises(ValueError, match=f"AutoRegularizer and {other.__name__} would both set"):
        fit(Net(), ol.AutoRegularizer(), other(0.1))


def test_says_when_there_is_nothing_to_steer():
    switches = dict.fromkeys(["weight_decay", "add_dropout", "noise", "shifts", "flips"], False)
    with pytest.raises(ValueError, match="nothing to steer"):
        final_loss(Regressor(ADAMW, dropout=None), ol.AutoRegularizer(**switches))


def test_a_monitor_changes_nothing():
    modules = Net(), Net()
    for module, watched in zip(modules, (True, False), strict=True):
        torch.manual_seed(0)
        fit(module, *ol.guard(gap_monitor=watched), max_epochs=20)
    assert same_weights(*modules)
    assert evaluate(modules[0].state_dict(), dataset(32))[0] < 1


@pytest.mark.parametrize(
    ("own", "shares"),
    [((0, 0.02, 0.04), (0, 0.5, 1)), ((0, 0, 0.04), (1, 1, 1)), ((0.04, 0.02, 0), (1, 1, 1))],
)
def test_rates_that_rise_with_depth_keep_their_proportions(own, shares):
    module, regularizer = Net(dropout=0), ol.AutoRegularizer(weight_decay=False)
    layers = module.net[3] = torch.nn.Sequential(*map(torch.nn.Dropout, own))
    fit(module, regularizer, max_epochs=10)
    last = regularizer.moves[-1]["dropout"]
    assert last > 0.1
    assert [layer.p for layer in layers] == pytest.approx([last * x for x in shares])


def test_a_run_with_every_remedy_resumes_exactly():
    class Seeded(pictures.Plain):
        def on_train_batch_start(self, batch, batch_idx):
            torch.manual_seed(self.global_step)

    def run(*others, **options):
        callbacks = ol.guard()
        model = pictures.fitted(
            pictures.digits()[:2], *callbacks, *others, module=Seeded, **options
        )
        return model, callbacks[1]

    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    whole, regularizer = run(saver, enable_checkpointing=True)
    assert regularizer.settings.keys() >= {"dropout_before", "sparsity", "shifts"}
    for epoch in (0, 4, 17):
        model, resumed = run(ckpt_path=f"saved/epoch={epoch}.ckpt")
        assert same_weights(model, whole)
        assert (resumed.moves, resumed.settings) == (regularizer.moves, regularizer.settings)
