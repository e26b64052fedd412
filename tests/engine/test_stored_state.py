"""A checkpoint written by each released format still opens whole. Never rewrite a fixture."""

import pytest
import torch

import overfit_lightning as ol
from tests.support import FIXTURES
from tests.support.tiny import Resumable, Witness, fit, same_weights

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


class WithAdam(Resumable):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05, weight_decay=1e-4)


@pytest.mark.parametrize("is_one_callback", [False, True])
def test_format_1_with_steered_decay_in_the_optimiser(is_one_callback):
    path, guard, witness = FIXTURES / "format-1-adam.ckpt", ol.Guard(), Witness()
    stored = torch.load(path, weights_only=True)
    assert stored["optimizer_states"][0]["param_groups"][0]["weight_decay"] > 8e-4
    callbacks = [guard] if is_one_callback else guard.members
    fit(module := WithAdam(), *callbacks, witness, max_epochs=8, ckpt_path=path)

    states = [stored["callbacks"][member.state_key] for member in guard.members]
    assert witness.decays == [[1e-4]] * 8
    assert witness.dropouts[0] == states[1]["adaptive"]["moves"][-1]["dropout"]
    assert guard.regularizer.moves[:6] == states[1]["adaptive"]["moves"]
    assert guard.regularizer.moves[-1]["weight_decay"] > 0.1
    assert guard.gap_monitor.history.epochs == list(range(8))
    assert same_weights(module, states[3]["weights"])


def test_format_1_with_schedulers_and_a_tuner():
    path, witness = FIXTURES / "format-1-scheduled.ckpt", Witness()
    decay, dropout, tuner, stopper = callbacks = (
        ol.WeightDecayScheduler(ol.schedules.Linear(0.01, 0.1)),
        ol.DropoutScheduler(ol.schedules.Adaptive()),
        ol.ThresholdTuner(cv=2),
        ol.DivergenceEarlyStopping(),
    )
    stored = torch.load(path, weights_only=True)["callbacks"]
    assert {callback.state_key for callback in callbacks} == stored.keys()
    fit(WithAdam(), *callbacks, witness, max_epochs=8, ckpt_path=path)

    assert decay.state_dict()["bases"] == stored[decay.state_key]["bases"]
    assert witness.decays[-1] == [pytest.approx(0.1)]
    assert dropout.moves[:6] == stored[dropout.state_key]["adaptive"]["moves"]
    assert stopper.history.val[:6] == stored[stopper.state_key]["history"]["val"]
    unused = ol.ThresholdTuner(cv=2)
    unused.load_state_dict(stored[tuner.state_key])
    assert unused.calibration.to_dict() == stored[tuner.state_key]["latest"]["calibration"]
