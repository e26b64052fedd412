"""guard() on other people's modules, which are not changed for it."""

from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch.demos.boring_classes import DemoModel
from torch.utils.data import DataLoader

import overfit_lightning as ol
from tests.support import foreign
from tests.support.tiny import (
    Net,
    Witness,
    dataset,
    evaluate,
    fit,
    loaders,
    make_trainer,
    same_weights,
)

MODELS = [
    *(foreign.boring, foreign.boring_manual, foreign.demo_transformer, foreign.demo_lstm),
    *(foreign.timm_resnet, foreign.distilbert, foreign.autoencoder, foreign.gan),
    *(foreign.lazy_layers, foreign.built_in_setup, foreign.monai_segmentation),
    *(foreign.stream, foreign.streamed_validation, foreign.compiled),
]
FALLS_BACK = {foreign.stream: "stream", foreign.demo_lstm: "order"}
OPTIONS = {"max_epochs": 4, "limit_train_batches": 4, "limit_val_batches": 2}


def guarded_fit(build, *callbacks, ckpt_path=None, **options):
    torch.manual_seed(0)
    module, data = build()
    trainer = make_trainer(*callbacks, **OPTIONS | options)
    cause = callbacks and ckpt_path is None and FALLS_BACK.get(build)
    with pytest.warns(ol.OverfitWarning, match=cause) if cause else nullcontext():
        trainer.fit(module, **data, ckpt_path=ckpt_path)
    return trainer, module


@pytest.mark.parametrize("build", MODELS)
def test_guard_measures_steers_restores_and_resumes(build):
    witness = Witness()
    regularizer = ol.AutoRegularizer(calibrate=False)
    monitor, _, _, stopper = callbacks = ol.guard(regularizer=regularizer)
    trainer, module = guarded_fit(build, *callbacks, witness, num_sanity_val_steps=0)
    assert monitor.history.train_source == ("running" if build in FALLS_BACK else "clean")
    assert torch.tensor(monitor.history.gap).isfinite().tolist() == [True] * 4
    assert len(regularizer.moves) == 4
    assert not same_weights(witness.scored[0], witness.scored[-1])
    assert same_weights(module, witness.scored[stopper.best_epoch])

    trainer.save_checkpoint("after.ckpt")
    resumed = ol.guard()
    guarded_fit(build, *resumed, ckpt_path="after.ckpt", max_epochs=5)
    assert resumed[0].history.val[:-1] == monitor.history.val
    assert resumed[3].best_score <= stopper.best_score


@pytest.mark.parametrize(
    "build", [x for x in MODELS if x not in (foreign.stream, foreign.compiled)]
)
def test_measuring_and_averaging_leave_training_as_it_was(build):
    _, plain = guarded_fit(build, max_epochs=2)
    averager = ol.WeightAverager()
    guarded_fit(build, ol.GapMonitor(), averager, max_epochs=2)
    raw = averager.state_dict()["raw"]
    assert all(torch.equal(raw[name], weight) for name, weight in plain.named_parameters())


def test_monai_metrics_count_validation_rows_only():
    witness, callbacks = Witness(), ol.guard("val_dice")
    _, module = guarded_fit(foreign.monai_segmentation, *callbacks, witness)
    assert set(module.rows_scored) == {4}
    assert callbacks[3].best_score == max(witness.series("val_dice"))
    assert callbacks[0].history.name == "val_loss"


def test_says_when_a_loaded_model_was_left_in_eval_mode():
    with pytest.warns(ol.OverfitWarning, match=r"no effect. Call \.train") as caught:
        fit(Net().eval(), *ol.guard())
    assert sum("no effect" in str(warning.message) for warning in caught) == 1


def test_a_demo_module_without_validation_is_refused_before_a_step():
    trainer = make_trainer(*ol.guard())
    with pytest.raises(ValueError, match="Give the module a validation_step"):
        trainer.fit(DemoModel(), DataLoader(torch.randn(4, 32)))
    assert trainer.global_step == 0


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_score_taken_as_validation_starts_is_that_of_the_weights_handed_back(sanity_steps):
    class ScoresAtTheStart(Net):
        def on_validation_epoch_start(self):
            self.log("val_loss", self.loss(dataset(24, seed=1)[:]))

        def validation_step(self, batch, batch_idx):
            self(batch[0])

    module, stopper = ScoresAtTheStart(), ol.DivergenceEarlyStopping()
    fit(module, ol.WeightAverager(1.0), stopper, num_sanity_val_steps=sanity_steps)
    assert stopper.best_score == pytest.approx(evaluate(module.state_dict(), dataset(24, 1))[0])


def test_batch_norm_is_measured_for_a_step_that_needs_its_epoch_hook():
    class Prepared(Net):
        def on_validation_epoch_start(self):
            self.losses = []

        def validation_step(self, batch, batch_idx):
            self.losses.append(self.loss(batch))

        def on_validation_epoch_end(self):
            del self.losses

    prepared, plain = Prepared(), Net()
    for module in (prepared, plain):
        torch.manual_seed(0)
        fit(module, ol.WeightAverager(1.0))
    torch.testing.assert_close(prepared.state_dict(), plain.state_dict())


def test_a_module_that_swaps_weights_for_validation_goes_on_from_its_own():
    class OwnAverage(Net):
        def on_validation_start(self):
            self.backup = self.net[0].weight.detach().clone()
            self.net[0].weight.data.mul_(0.5)

        def on_validation_end(self):
            self.net[0].weight.data.copy_(self.backup)

    averager, plain = ol.WeightAverager(1.0), OwnAverage()
    fit(plain, data=loaders())
    fit(OwnAverage(), averager)
    assert torch.equal(averager.state_dict()["raw"]["net.0.weight"], plain.net[0].weight)
