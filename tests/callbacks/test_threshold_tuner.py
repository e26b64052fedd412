"""The tuner's results are those of the weights beside them. Run as a script, it fits under DDP."""

import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch.utils.data import DataLoader

import overfit_lightning as ol
from tests.support.tiny import Net, dataset, fit, loaders, make_trainer, same_weights

BEST_IS_SECOND = [3, 1, 2, 2.5]


def outputs_of(weights, rows=24):
    module = Net()
    module.load_state_dict(weights if isinstance(weights, dict) else weights.state_dict())
    inputs, labels = dataset(rows, seed=1)[:]
    return labels, module.eval()(inputs)


def assert_tuned_for(tuner, labels, scores, **options):
    expected = ol.tune_threshold(labels, scores, **options)
    assert tuner.temperature == pytest.approx(ol.fit_temperature(labels, scores).temperature, 1e-4)
    assert tuner.result.table.to_numpy() == pytest.approx(expected.table.to_numpy(), abs=1e-4)
    assert tuner.result.interval == pytest.approx(expected.interval)
    assert (tuner.predict(scores) == expected.predict(scores)).all()


def assert_file_agrees(path, rows=24):
    weights = torch.load(path, weights_only=True)["state_dict"]
    assert_tuned_for(ol.ThresholdTuner.from_checkpoint(path), *outputs_of(weights, rows))


@pytest.mark.parametrize("place", ["first", "last"])
@pytest.mark.parametrize(
    "others",
    [
        lambda: [ol.DivergenceEarlyStopping(), ModelCheckpoint("saved", save_weights_only=True)],
        lambda: [ol.DivergenceEarlyStopping(restore_best_weights=False), ModelCheckpoint("saved")],
        lambda: [*ol.guard(), ModelCheckpoint("saved")],
        lambda: [ol.WeightAverager(1.0), ModelCheckpoint("saved", monitor="val_loss")],
        lambda: [
            EMAWeightAveraging(decay=0.5),
            ol.DivergenceEarlyStopping(),
            ModelCheckpoint("saved"),
        ],
    ],
)
def test_results_go_with_the_weights_in_the_model_and_in_each_file(others, place):
    tuner, module = ol.ThresholdTuner(), Net(script=BEST_IS_SECOND)
    trainer = fit(module, *([tuner, *others()] if place == "first" else [*others(), tuner]))
    assert_tuned_for(tuner, *outputs_of(module))
    assert_file_agrees(trainer.checkpoint_callback.best_model_path)
    for path in Path("saved").glob("epoch*"):
        assert_file_agrees(path)
    trainer.test(dataloaders=loaders()[1], ckpt_path="best", verbose=False)
    assert_tuned_for(tuner, *outputs_of(module))


@pytest.mark.parametrize(
    ("others", "options"),
    [
        (list, {"max_steps": 6}),
        (list, {"check_val_every_n_epoch": 5}),
        (lambda: [ol.WeightAverager(1.0)], {"max_steps": 6}),
        (lambda: [StochasticWeightAveraging(0.05, 1, device=None)], {}),
    ],
)
def test_last_weights_that_no_validation_saw_get_one_and_are_not_changed(others, options):
    plain, module, tuner = Net(), Net(), ol.ThresholdTuner()
    states = []
    for net, extra in ((plain, []), (module, [tuner])):
        torch.manual_seed(0)
        fit(net, *extra, *others(), **options)
        states.append(torch.get_rng_state())
    assert_tuned_for(tuner, *outputs_of(module))
    assert same_weights(plain, module)
    assert torch.equal(*states)
    assert module.training


def test_a_file_saved_between_validations_offers_nothing_until_it_is_validated():
    fit(Net(), ol.ThresholdTuner(), ModelCheckpoint("saved", "mid", every_n_train_steps=14))
    with pytest.raises(ValueError, match="No validation has seen"):
        ol.ThresholdTuner.from_checkpoint("saved/mid.ckpt")
    tuner, module = ol.ThresholdTuner(), Net()
    with pytest.warns(UserWarning, match="add the following callbacks"):
        make_trainer(tuner).validate(module, loaders()[1], "saved/mid.ckpt", verbose=False)
    assert_tuned_for(tuner, *outputs_of(module))


def test_a_crash_keeps_the_results_of_the_restored_weights():
    class Crashing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 14:
                raise RuntimeError("out of memory")

    tuner, module = ol.ThresholdTuner(), Crashing(script=BEST_IS_SECOND)
    with pytest.raises(RuntimeError, match="memory"):
        fit(module, tuner, ol.DivergenceEarlyStopping(), ModelCheckpoint("saved"))
    assert_tuned_for(tuner, *outputs_of(module))
    assert_file_agrees("saved/best.ckpt")


class NoForward(L.LightningModule):
    """One logit, dictionary batches, and a step that rescales the inputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.calls = torch.nn.Linear(6, 1), 0
        self.net.register_forward_hook(lambda *_: setattr(self, "calls", self.calls + 1))

    def training_step(self, batch):
        logits = self.net(3 * batch["x"])[:, 0]
        return F.binary_cross_entropy_with_logits(logits, batch["label"])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def patients():
    inputs, labels = dataset(40)[:]
    rows = zip(inputs, (labels == 0).float(), strict=True)
    return DataLoader(
        [{"x": x, "label": y, "id": f"p{n // 4}"} for n, (x, y) in enumerate(rows)], 40
    )


def test_overhears_the_step_and_keeps_groups():
    tuner, module, (batch,) = ol.ThresholdTuner("f2", groups="id"), NoForward(), patients()
    fit(module, tuner, data=(patients(), patients()), num_sanity_val_steps=0)
    assert module.calls == 8
    scores = module.net(3 * batch["x"])
    assert_tuned_for(tuner, batch["label"], scores, metric="f2", groups=batch["id"])
    assert tuner.probabilities(scores) == pytest.approx(
        (scores / tuner.temperature).sigmoid().detach().numpy(), 1e-5
    )


def test_a_step_that_asks_about_several_views_gets_a_pass_of_its_own():
    class Views(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", (self(-batch[0]) + self(2 * batch[0])).mean())

    tuner, module = ol.ThresholdTuner(), Views()
    fit(module, tuner, max_epochs=1)
    assert_tuned_for(tuner, *outputs_of(module))


def test_predict_may_give_several_rows_a_sample_and_ignored_labels():
    def predict(module, batch):
        return module(batch[0]).repeat(2, 1), torch.cat([batch[1], torch.full_like(batch[1], -100)])

    tuner, module = ol.ThresholdTuner(predict=predict), Net()
    fit(module, tuner, max_epochs=1)
    assert_tuned_for(tuner, *outputs_of(module), groups=[0] * 12 + [1] * 12)


def test_features_taken_for_scores_are_pointed_out():
    module = Net()
    module.net[4] = torch.nn.Linear(16, 8)
    with pytest.warns(ol.OverfitWarning, match="5 of the module's 8 outputs"):
        fit(module, ol.ThresholdTuner(), max_epochs=1)


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda module, batch: module(batch[0]) / 0, "not finite"),
        (lambda module, batch: (module(batch[0]), 0 * batch[1]), "same label"),
    ],
)
def test_rows_that_cannot_be_tuned_do_not_end_the_fit(predict, message):
    tuner = ol.ThresholdTuner(predict=predict)
    with pytest.warns(ol.OverfitWarning, match=message):
        fit(Net(), tuner, ModelCheckpoint("saved"), max_epochs=1)
    assert tuner.threshold is None
    with pytest.raises(ValueError, match=message):
        tuner.predict([[1.0, 2.0, 3.0]])


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"limit_val_batches": 0}, "this fit has none"),
        ({"dataloader_idx": 1}, {}, "there are 1 validation loaders"),
        ({"groups": "id"}, {}, "must name an item"),
        ({"costs": [[0, 1], [5, 0]]}, {}, "3 by 3"),
        ({"predict": lambda module, batch: torch.ones(12, 3, 2)}, {}, "rows by classes"),
    ],
)
def test_settings_that_cannot_work_fail_early(settings, options, message):
    module = Net()
    with pytest.raises(ValueError, match=message):
        fit(module, ol.ThresholdTuner(**settings), **options)
    assert module.current_epoch == 0
    assert not module._forward_hooks


def test_ranks_pool_their_rows_once_and_the_parent_knows():
    done = subprocess.run([sys.executable, __file__], capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()
    assert_file_agrees("saved/best.ckpt", rows=25)


if __name__ == "__main__":
    # The second ends between validations. Two ranks can share 25 rows only by repeating one.
    for others in ([*ol.guard(), ModelCheckpoint("saved")], []):
        tuner, module = ol.ThresholdTuner(), Net(script=BEST_IS_SECOND)
        data = DataLoader(dataset(32), 4), DataLoader(dataset(25, seed=1), 4)
        fit(module, tuner, *others, data=data, strategy="ddp_fork", devices=2, max_steps=14)
        assert_tuned_for(tuner, *outputs_of(module, rows=25))
