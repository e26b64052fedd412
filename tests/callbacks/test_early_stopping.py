"""When the stopper stops. What it restores is in test_best_weights.py."""

import math
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

import overfit_lightning as ol
from overfit_lightning.rules import GapLimit, Patience, Rule
from tests.support.tiny import Net, Resumable, Stream, Witness, fit, loaders, same_weights

V_SHAPE = [5, 4, 3, 3.5, 4, 4.5, 5, 5.5, 6, 6.5]


def patient(checks=2, **options):
    return ol.DivergenceEarlyStopping(rule=Patience(checks), **options)


def test_default_rule_stops_an_overfitting_run_and_says_why(capsys):
    stopper, witness = ol.DivergenceEarlyStopping(), Witness()
    trainer = fit(Net(dropout=0), stopper, witness, max_epochs=100)
    assert stopper.stopped_epoch == trainer.current_epoch - 1 < 30
    assert stopper.best_epoch == np.argmin(witness.series())
    assert stopper.reason in capsys.readouterr().out


def test_a_run_that_ends_by_itself_has_no_reason():
    stopper = patient()
    fit(Net([4, 3, 2, 1]), stopper)
    assert (stopper.reason, stopper.stopped_epoch) == (None, None)
    assert (stopper.best_score, stopper.best_epoch) == (1, 3)


@pytest.mark.parametrize("seed", range(12))
def test_patience_stops_a_real_fit_where_lightning_does(seed):
    random = np.random.default_rng(seed)
    script = random.normal(0, 0.02, 25).cumsum().round(2).tolist()
    mode, patience, delta = ["min", "max"][seed % 2], 1 + seed % 4, [0, 0.01, 0.02][seed % 3]
    ours = ol.DivergenceEarlyStopping("val_loss", mode, Patience(patience, delta))
    theirs = EarlyStopping("val_loss", delta, patience, mode=mode)
    trainers = [fit(Net(script), x, max_epochs=25, limit_val_batches=1) for x in (ours, theirs)]
    assert trainers[0].global_step == trainers[1].global_step
    assert ol.replay(ours.history, ours.rule) == trainers[0].current_epoch - 1


def test_mode_is_inferred_for_accuracy():
    stopper, witness = ol.DivergenceEarlyStopping("val_acc"), Witness()
    fit(Net(), stopper, witness, max_epochs=8)
    assert stopper.best_score == max(witness.series("val_acc")) > min(witness.series("val_acc"))


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"val_check_interval": 2}, 10), ({"check_val_every_n_epoch": 3}, 60)],
)
def test_patience_counts_validation_checks(options, steps):
    stopper = patient()
    assert fit(Net(V_SHAPE), stopper, max_epochs=50, **options).global_step == steps
    assert "2 validation checks" in stopper.reason


def test_an_endless_stream_is_stopped_by_step_based_validation():
    data = DataLoader(Stream(endless=True), 8), loaders()[1]
    trainer = fit(Net(V_SHAPE), patient(), data=data, max_epochs=-1, val_check_interval=5)
    assert trainer.global_step == 25


def test_a_stale_value_is_not_a_check():
    class EveryOtherEpoch(Net):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch % 2 == 0:
                self.log("val_loss", 10.0 - self.current_epoch)

    stopper = patient(1)
    fit(EveryOtherEpoch(), stopper, max_epochs=6)
    assert (stopper.history.epochs, stopper.reason) == ([0, 2, 4], None)


@pytest.mark.parametrize("floor", [{"min_epochs": 5}, {"min_steps": 18}])
def test_a_run_that_recovers_before_the_minimum_goes_on(floor):
    stopper, witness = patient(), Witness()
    script = [5, 6, 7, 8, 4, 3, 2, 1]
    trainer = fit(Net(script), stopper, witness, max_epochs=8, **floor)
    assert (trainer.current_epoch, stopper.reason) == (8, None)
    assert witness.series() == script, "the validation schedule changed"


def test_a_run_that_does_not_recover_stops_at_the_minimum():
    assert fit(Net([1, 2]), patient(), max_epochs=9, min_epochs=5).current_epoch == 5


def test_warmup_holds_the_rule_back():
    assert fit(Net([1, 2]), patient(warmup=5), max_epochs=9).current_epoch == 6


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_value_stops_and_the_finite_best_is_kept(bad):
    module, stopper, witness = Net([3, 2, 2.5, bad, 1]), patient(9, warmup=9), Witness()
    fit(module, stopper, witness, max_epochs=9)
    assert (stopper.stopped_epoch, stopper.best_score) == (3, 2)
    assert "not finite" in stopper.reason
    assert same_weights(module, witness.scored[1])


def test_an_initial_nan_is_never_the_best():
    stopper = patient()
    with pytest.warns(ol.OverfitWarning, match="no best weights"):
        fit(Net([math.nan, 1]), stopper)
    assert (stopper.stopped_epoch, stopper.best_score) == (0, None)
    stopper = patient(check_finite=False)
    fit(Net([math.nan, 2, 1, 3]), stopper)
    assert (stopper.stopped_epoch, stopper.best_score) == (None, 1)


@pytest.mark.parametrize("first_bad_step", [8, 11])
def test_nan_weights_stop_a_run_whose_score_stays_finite(first_bad_step):
    class Exploding(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (math.nan if self.global_step >= first_bad_step else 1)

    module, stopper = Exploding(), ol.DivergenceEarlyStopping("val_acc")
    fit(module, stopper, max_epochs=9)
    assert (stopper.stopped_epoch, stopper.reason) == (2, "the loss is not finite")
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def test_one_overflowing_batch_is_no_reason_to_stop():
    class Overflowing(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (math.inf if batch_idx == 3 else 0)

    assert fit(Overflowing(), ol.DivergenceEarlyStopping()).current_epoch == 4


def test_own_rules():
    class LastTwo(Rule):
        def reason_to_stop(self, history, plan):
            return "two to go" if plan.budget - len(history) == 2 else None

    stopper = ol.DivergenceEarlyStopping(rule=LastTwo())
    assert fit(Net(), stopper, max_epochs=5, val_check_interval=0.5).global_step == 16
    assert stopper.reason == "two to go"
    stopper = ol.DivergenceEarlyStopping(rule=lambda history: history.val[-1] > 5)
    assert fit(Net(V_SHAPE), stopper, max_epochs=10).current_epoch == 8


@pytest.mark.parametrize("order", [1, -1])
def test_gap_limit_uses_the_monitors_gap_in_either_order(order):
    monitor, stopper = ol.GapMonitor(), ol.DivergenceEarlyStopping(rule=GapLimit(0.4))
    fit(Net(), *[monitor, stopper][::order], max_epochs=50)
    assert stopper.history.gap == monitor.history.gap
    assert monitor.history.gap[-1] > 0.4 >= max(monitor.history.gap[:-1])


def test_resuming_stops_where_the_whole_run_did():
    whole = patient(3)
    fit(Resumable(V_SHAPE), whole, ModelCheckpoint("saved", save_top_k=-1), max_epochs=10)
    paths = list(Path("saved").glob("*.ckpt"))
    assert (whole.stopped_epoch, len(paths)) == (5, 7)
    for path in paths:
        resumed = patient(3)
        trainer = fit(Resumable(V_SHAPE), resumed, max_epochs=10, ckpt_path=path)
        assert (trainer.global_step, resumed.reason, resumed.best_epoch) == (24, whole.reason, 2)


def test_resuming_with_more_patience_goes_on_and_keeps_the_best():
    witness, module, resumed = Witness(), Resumable(V_SHAPE), patient(5)
    fit(Resumable(V_SHAPE), patient(2), witness, max_epochs=10).save_checkpoint("stopped.ckpt")
    fit(module, resumed, max_epochs=10, ckpt_path="stopped.ckpt")
    assert resumed.stopped_epoch == 7
    assert same_weights(module, witness.scored[2])


@pytest.mark.parametrize("kind", [ModelCheckpoint, EarlyStopping])
def test_says_once_if_a_stock_callback_watches_something_else(kind):
    with pytest.warns(ol.OverfitWarning, match=f"{kind.__name__} watches val_acc") as caught:
        fit(Net(), patient(9), kind(monitor="val_acc", mode="max"))
    assert [warning.category for warning in caught].count(ol.OverfitWarning) == 1
    assert fit(Net(), patient(9), kind(monitor="val_loss")).global_step > 0


def test_without_restoring_the_last_weights_stay_and_no_copy_is_kept():
    module, stopper, witness = Net(V_SHAPE), patient(restore_best_weights=False), Witness()
    fit(module, stopper, witness, max_epochs=10)
    assert same_weights(module, witness.scored[-1])
    assert stopper.state_dict()["weights"] is None


@pytest.mark.parametrize("options", [{"rule": 10}, {"rule": Patience}, {"warmup": -1}])
def test_bad_arguments(options):
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(options))}` must be"):
        ol.DivergenceEarlyStopping(**options)


def test_a_stop_that_waits_for_min_steps_comes_where_lightnings_does():
    stoppers = (
        EarlyStopping("val_loss", patience=1),
        ol.DivergenceEarlyStopping(rule=ol.rules.Patience(1)),
    )
    steps = [fit(Net([1]), x, max_epochs=9, min_steps=14).global_step for x in stoppers]
    assert steps == [14, 14]
