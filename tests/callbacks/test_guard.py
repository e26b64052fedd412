from itertools import permutations
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import ModelCheckpoint

import overfit_lightning as ol
from tests.support.regression import ADAMW, Regressor, regression_data
from tests.support.tiny import (
    Net,
    Resumable,
    Witness,
    assert_handed_back,
    dataset,
    evaluate,
    fit,
    loaders,
    same_weights,
)

PARTS = {
    "gap_monitor": ol.GapMonitor,
    "regularizer": ol.AutoRegularizer,
    "averaging": ol.WeightAverager,
    "stopper": ol.DivergenceEarlyStopping,
}


@pytest.mark.parametrize("part", PARTS)
def test_each_part_can_be_left_out_or_replaced(part):
    callbacks = ol.guard(**{part: False})
    assert [type(x) for x in callbacks] == [kind for name, kind in PARTS.items() if name != part]
    assert fit(Net(), *callbacks).global_step == 16
    own = PARTS[part]()
    assert own in ol.guard(**{part: own})
    with pytest.raises(TypeError, match=f"`{part}` must be"):
        ol.guard(**{part: "no"})


def test_beats_stopping_alone():
    stoppers = []
    for callbacks in (ol.guard(), [ol.DivergenceEarlyStopping()]):
        fit(Regressor(ADAMW), *callbacks, data=regression_data(160, 0.6), max_epochs=100)
        stoppers.append(callbacks[-1])
    assert stoppers[0].best_score < 0.97 * stoppers[1].best_score


@pytest.mark.parametrize("monitored", [None, "val_loss"])
def test_hands_back_the_averaged_weights_that_scored_best(monitored):
    module, witness, callbacks = Net(), Witness(), ol.guard()
    saver = stock.ModelCheckpoint(monitor=monitored, save_weights_only=bool(monitored))
    trainer = fit(module, *callbacks, witness, saver, max_epochs=15)
    clean = [evaluate(weights, dataset(32))[0] for weights in witness.scored]
    assert callbacks[0].history.train == pytest.approx(clean, rel=1e-5)
    assert callbacks[3].best_epoch < len(clean) - 1
    assert_handed_back(trainer, module, witness.scored[callbacks[3].best_epoch])


def test_the_order_of_the_callbacks_does_not_matter():
    modules = []
    for order in list(permutations(range(4)))[::5]:
        callbacks = ol.guard()
        modules.append(Net())
        fit(modules[-1], *(callbacks[at] for at in order), max_epochs=8)
    assert all(same_weights(module, modules[0]) for module in modules)


@pytest.mark.parametrize("order", [1, -1])
def test_resuming_changes_nothing(order):
    whole, witness, callbacks = Resumable(), Witness(), ol.guard()
    saver = stock.ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    fit(whole, *callbacks[::order], witness, saver, max_epochs=9)
    for path in Path("saved").iterdir():
        module, resumed = Resumable(), ol.guard()
        fit(module, *resumed[::order], max_epochs=9, ckpt_path=path)
        assert same_weights(module, whole), path
        assert resumed[0].history == callbacks[0].history, path
        assert resumed[1].moves == callbacks[1].moves, path


def test_steers_on_the_loss_and_keeps_the_best_by_another_metric():
    module, witness, callbacks = Net(), Witness(), ol.guard("val_acc")
    fit(module, *callbacks, witness, max_epochs=12)
    accuracies = witness.series("val_acc")
    assert callbacks[0].history.name == "val_loss"
    assert same_weights(module, witness.scored[accuracies.index(max(accuracies))])


def test_steers_on_the_score_if_there_is_no_loss():
    class AccuracyOnly(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    callbacks = ol.guard("val_acc")
    fit(AccuracyOnly(), *callbacks, max_epochs=12)
    assert callbacks[1].moves[-1]["sparsity"] > 0


def test_the_stopper_waits_for_a_move_to_take_effect():
    epochs = []
    for steers in (False, True):
        stopper = ol.DivergenceEarlyStopping(rule=ol.rules.Patience(2))
        callbacks = ol.guard(regularizer=steers, stopper=stopper)
        epochs.append(fit(Net(), *callbacks, max_epochs=100).current_epoch)
    assert epochs[0] + 5 < epochs[1] < 60


def test_compiled_network():
    torch.compiler.reset()
    module, callbacks = Net(), ol.guard()
    module.net = torch.compile(module.net, backend="eager", fullgraph=True)
    fit(module, *callbacks, max_epochs=12)
    assert callbacks[0].history.train_source == "clean"
    assert len({move["dropout"] for move in callbacks[1].moves}) > 2


class TestAveraging:
    def test_is_the_moving_average_of_the_weights_in_training(self):
        class Raw(Witness):
            steps = ()

            def on_train_batch_end(self, trainer, module, *_):
                self.steps += (module.net[0].weight.detach().clone(),)

        plain, watched, module = Raw(), Raw(), Net()
        fit(module, ol.WeightAverager(0.3), watched, max_epochs=10)
        fit(Net(), plain, max_epochs=10)
        assert all(map(torch.equal, plain.steps, watched.steps)), "averaging changed training"
        average = plain.steps[0]
        for step, weight in enumerate(plain.steps, start=1):
            average = average + (weight - average) / (min(0.3 * step, 0.4 + (40 - step) / 2) + 1)
            if step % 4 == 0:
                assert torch.allclose(
                    watched.scored[step // 4 - 1]["net.0.weight"], average, atol=1e-6
                )
        assert same_weights(module, watched.scored[-1])

    def test_batch_norm_statistics_are_those_of_the_averaged_weights(self):
        witness = Witness()
        fit(Net(), ol.WeightAverager(1.0), witness, max_epochs=10)
        for weights in witness.scored:
            hidden = dataset(32).tensors[0] @ weights["net.0.weight"].T + weights["net.0.bias"]
            assert torch.allclose(weights["net.1.running_mean"], hidden.mean(0), atol=1e-5)
            assert torch.allclose(weights["net.1.running_var"], hidden.var(0), rtol=0.4)

    def test_frozen_layers_are_left_alone(self):
        module = Net()
        module.net[1].eval().requires_grad_(False)
        fit(module, ol.WeightAverager())
        assert same_weights(module.net[1], Net().net[1])

    def test_layers_built_late_and_a_fit_without_validation(self):
        class Late(Net):
            def setup(self, stage):
                self.net[4] = torch.nn.LazyLinear(3)

        module, averager = Late(), ol.WeightAverager(1.0)
        fit(module, averager, data=loaders()[:1])
        assert not torch.equal(module.net[4].weight, averager.state_dict()["raw"]["net.4.weight"])

    def test_refuses_a_second_average(self):
        with pytest.raises(ValueError, match="averaging=False"):
            fit(Net(), *ol.guard(), stock.EMAWeightAveraging())


def test_as_one_callback_it_does_the_same():
    callbacks, one, modules = ol.guard("val_acc"), ol.Guard("val_acc"), (Resumable(), Resumable())
    fit(modules[0], *callbacks, max_epochs=8)
    fit(modules[1], one, max_epochs=8)
    assert same_weights(*modules)
    assert one.regularizer.moves == callbacks[1].moves
    assert (one.best_score, one.best_epoch) == (callbacks[3].best_score, callbacks[3].best_epoch)
    assert ol.Guard(stopper=False).stopper is None


@pytest.mark.parametrize("order", [1, -1])
def test_the_list_and_the_one_callback_resume_each_other(order):
    first, second = [ol.guard, lambda: [ol.Guard()]][::order]
    whole, resumed = Resumable(), Resumable()
    fit(whole, *first(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1), max_epochs=8)
    fit(resumed, *second(), max_epochs=8, ckpt_path="saved/epoch=4.ckpt")
    assert same_weights(resumed, whole)
