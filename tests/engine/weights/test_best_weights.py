"""After a fit, every way of reaching the model gives the weights that scored best."""

import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as stock

import overfit_lightning as ol
from tests.support.tiny import (
    Net,
    Resumable,
    Witness,
    assert_handed_back,
    dataset,
    evaluate,
    fit,
    loaders,
    make_trainer,
    same_weights,
)

SCRIPT = [5, 4, 3, 3.5, 4, 4.5, 5]
BEST = 2


class StopInMidEpoch(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 18


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("patience", "other", "options"),
    [
        (2, None, {}),
        (99, None, {}),
        (99, None, {"max_steps": 19}),
        (99, lambda: stock.EarlyStopping("val_loss", patience=2), {}),
        (99, StopInMidEpoch, {}),
    ],
    ids=["own stop", "max_epochs", "max_steps", "EarlyStopping", "should_stop"],
)
def test_however_the_fit_ends(patience, other, options, checkpointing):
    module, witness = Net(SCRIPT), Witness()
    callbacks = [ol.DivergenceEarlyStopping(rule=ol.rules.Patience(patience)), witness]
    callbacks += [other()] if other else []
    trainer = fit(module, *callbacks, max_epochs=7, enable_checkpointing=checkpointing, **options)
    assert not same_weights(module, witness.scored[-1])
    assert_handed_back(trainer, module, witness.scored[BEST])


def test_with_no_other_callback_that_could_swap_weights():
    reference = Witness()
    fit(Net(SCRIPT), reference, max_epochs=7)
    module = Net(SCRIPT)
    trainer = fit(module, ol.DivergenceEarlyStopping(), max_epochs=7)
    assert_handed_back(trainer, module, reference.scored[BEST])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("monitored", [None, "val_loss"])
def test_under_weight_averaging(order, monitored, capsys):
    module, witness, raw = Net(SCRIPT), Witness(), Witness()
    pair = [ol.DivergenceEarlyStopping(), stock.EMAWeightAveraging(decay=0.8)][::order]
    trainer = fit(module, *pair, witness, stock.ModelCheckpoint(monitor=monitored), max_epochs=7)
    assert "averaged weights from epoch 2" in capsys.readouterr().out
    fit(Net(SCRIPT), raw, max_epochs=7)
    assert not same_weights(witness.scored[BEST], raw.scored[BEST])
    assert_handed_back(trainer, module, witness.scored[BEST])


def test_stochastic_weight_averaging_is_named_as_unscored():
    module, witness = Net(SCRIPT), Witness()
    with pytest.warns(ol.OverfitWarning, match="StochasticWeightAveraging"):
        fit(module, ol.DivergenceEarlyStopping(), stock.StochasticWeightAveraging(0.01), witness)
    assert same_weights(module, witness.scored[BEST])


class Failing(Resumable):
    error = None

    def on_train_epoch_start(self):
        if self.current_epoch == 5 and self.error:
            raise self.error


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_after_an_exception(error):
    module, witness, saver = Failing(SCRIPT), Witness(), stock.OnExceptionCheckpoint(".")
    module.error = error
    trainer = make_trainer(
        ol.DivergenceEarlyStopping(), witness, stock.ModelCheckpoint(), max_epochs=7
    )
    trainer.callbacks.append(saver)
    listed, handler = list(trainer.callbacks), signal.getsignal(signal.SIGINT)
    with pytest.raises((RuntimeError, SystemExit)):
        trainer.fit(module, *loaders())
    signal.signal(signal.SIGINT, handler)
    assert trainer.callbacks == listed
    assert same_weights(torch.load(saver.ckpt_path)["state_dict"], witness.scored[-1])
    assert_handed_back(trainer, module, witness.scored[BEST])


def test_a_checkpoint_of_the_best_weights_still_resumes_the_run_exactly():
    whole, resumed = Witness(), Witness()
    fit(Resumable(SCRIPT), whole, max_epochs=7)
    trainer = fit(
        Resumable(SCRIPT), ol.DivergenceEarlyStopping(), stock.ModelCheckpoint(), max_epochs=5
    )
    module, path = Resumable(SCRIPT), trainer.checkpoint_callback.best_model_path
    trainer = fit(
        module, ol.DivergenceEarlyStopping(warmup=7), resumed, max_epochs=7, ckpt_path=path
    )
    assert same_weights(resumed.scored[-1], whole.scored[-1])
    assert_handed_back(trainer, module, whole.scored[BEST])


def test_files_of_the_users_checkpointing_are_left_alone():
    Path("saved").mkdir()
    Path("saved/best.ckpt").write_text("another run")
    saver = stock.ModelCheckpoint("saved", "{epoch}")
    fit(Net(SCRIPT), ol.DivergenceEarlyStopping(), saver)
    assert Path("saved/best.ckpt").read_text() == "another run"
    assert sorted(x.stem for x in Path("saved").iterdir()) == ["best", "best-v1", "epoch=3"]

    saver = stock.ModelCheckpoint("ranked", "{epoch}", monitor="val_loss")
    fit(Net(SCRIPT), ol.DivergenceEarlyStopping(), saver)
    assert [x.name for x in Path("ranked").iterdir()] == ["epoch=2.ckpt"]


def test_tied_weights_and_extra_state():
    class Tied(Net):
        def __init__(self):
            super().__init__(SCRIPT)
            self.again, self.notes = self.net[0], {"epochs": []}

        def on_train_epoch_start(self):
            self.notes["epochs"].append(self.current_epoch)

        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, state):
            self.notes = state

    module, stopper = Tied(), ol.DivergenceEarlyStopping()
    fit(module, stopper)
    kept = stopper.state_dict()["weights"]
    assert kept["again.weight"] is kept["net.0.weight"]
    assert module.notes == {"epochs": [0, 1, 2]}


@pytest.mark.parametrize("permanent", [True, False])
@pytest.mark.parametrize("first_pruned", [0, 4])
@pytest.mark.parametrize("averaged", [False, True])
def test_under_pruning(permanent, first_pruned, averaged):
    module, witness = Net(SCRIPT), Witness()
    pruning = stock.ModelPruning(
        "l1_unstructured",
        [(module.net[0], "weight")],
        amount=0.1,
        apply_pruning=lambda epoch: first_pruned <= epoch <= max(first_pruned, 2),
        make_pruning_permanent=permanent,
        use_lottery_ticket_hypothesis=False,
    )
    callbacks = ol.guard(regularizer=False, averaging=averaged)
    fit(module, *callbacks, pruning, witness, max_epochs=7)
    # Each round of pruning outdates the checks before it.
    best = witness.scored[{0: 3, 4: 5}[first_pruned]]
    if "net.0.weight_orig" in best:
        best["net.0.weight"] = best["net.0.weight_orig"] * best["net.0.weight_mask"]
    inputs, labels = dataset(24, seed=1)[:]
    loss = torch.nn.functional.cross_entropy(module.eval()(inputs), labels).item()
    assert loss == pytest.approx(evaluate(best, dataset(24, seed=1))[0])


def test_weights_that_no_longer_fit_are_not_half_restored():
    class Growing(Net):
        def on_train_end(self):
            self.head = torch.nn.Linear(3, 3)

    module, witness = Growing(SCRIPT), Witness()
    with pytest.warns(ol.OverfitWarning, match=r"keeps its last weights.*head\.bias"):
        fit(module, ol.DivergenceEarlyStopping(), witness)
    assert torch.equal(module.net[0].weight, witness.scored[-1]["net.0.weight"])


def test_only_the_first_of_two_stoppers_restores():
    module, witness = Net(SCRIPT), Witness()
    stoppers = ol.DivergenceEarlyStopping(), ol.DivergenceEarlyStopping("val_loss", "max")
    with pytest.warns(ol.OverfitWarning, match="only the first stopper"):
        fit(module, *stoppers, witness)
    assert same_weights(module, witness.scored[BEST])


@pytest.mark.gpu
def test_the_copy_is_held_off_the_gpu():
    devices = set()

    class Looking(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            devices.update(x.device.type for x in stopper.state_dict()["weights"].values())

    stopper = ol.DivergenceEarlyStopping()
    fit(Net(), stopper, Looking(), accelerator="cuda", devices=1)
    assert devices == {"cpu"}
