"""Which check is the best, and that the model and its files give that score."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn

import overfit_lightning as ol
from tests.support.awkward import FoldingLinear, OnPlateau, Plain, ScheduleFree
from tests.support.tiny import Net, Witness, fit, loaders, make_trainer, same_weights

SCRIPT = [5, 3, 3.5, 4]


def test_a_plugin_that_saves_in_the_background_has_written_the_best_file():
    module = Net(SCRIPT)
    trainer = fit(module, ol.Guard(), ModelCheckpoint(), plugins=AsyncCheckpointIO())
    saved = torch.load(trainer.checkpoint_callback.best_model_path)
    assert same_weights(saved["state_dict"], module)


def test_a_second_fit_deletes_no_earlier_best():
    module, saver = Net(SCRIPT), ModelCheckpoint("saved")
    trainer = fit(module, ol.Guard(), saver)
    first = Path(saver.best_model_path)
    contents = first.read_bytes()
    trainer.fit_loop.max_epochs = 6
    trainer.fit(module, *loaders())
    assert first.read_bytes() == contents
    assert Path(saver.best_model_path) != first


def test_frozen_weights_are_not_copied():
    module, guard = Plain(FoldingLinear), ol.Guard()
    make_trainer(guard).fit(module)
    for copied in (guard.stopper.state_dict()["weights"], guard.averaging.state_dict()["raw"]):
        assert copied.keys() == module.state_dict().keys() - {"net.0.weight"}


@pytest.mark.parametrize("change", ["thawed", "written to"])
def test_a_frozen_weight_that_changes_after_the_best_check_is_restored_too(change):
    class Changer(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2 and change == "thawed":
                module.net[0].requires_grad_(True)
            elif trainer.current_epoch == 2:
                module.net[0].weight.data += 1

    module, witness = Net(SCRIPT), Witness()
    module.net[0].requires_grad_(False)
    fit(module, ol.Guard(), Changer(), witness)
    assert not torch.equal(witness.scored[3]["net.0.weight"], witness.scored[1]["net.0.weight"])
    assert same_weights(module, witness.scored[1])


def test_a_check_inside_the_warmup_is_the_best_only_until_there_is_a_later_one():
    for epochs, best in ((2, 0), (5, 3)):
        stopper = ol.DivergenceEarlyStopping(warmup=2)
        fit(Net([1, 2, 5, 4, 6]), stopper, max_epochs=epochs)
        assert stopper.best_epoch == best


def test_sweeps_find_the_best_score_among_the_callback_metrics():
    trainer = fit(Net(SCRIPT), ol.Guard())
    assert trainer.callback_metrics["best/val_loss"] == 3


class Annealed(Plain):
    """Its outputs depend on a number that is not in its state dict."""

    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def on_train_epoch_start(self):
        self.temperature = 0.3**self.current_epoch

    def forward(self, inputs):
        return self.net(inputs) / self.temperature


class AnnealedInTheStep(Annealed):
    forward = Plain.forward

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]) / self.temperature, batch[1])


@pytest.mark.parametrize("kind", [Annealed, AnnealedInTheStep])
def test_a_plain_attribute_that_the_score_needs_is_put_back(kind):
    module, guard = kind(), ol.Guard()
    with pytest.warns(ol.OverfitWarning, match="also put back temperature"):
        make_trainer(guard).fit(module)
    assert guard.best_epoch < 3
    score = make_trainer().validate(module, verbose=False)[0]["val_loss"]
    assert score == pytest.approx(guard.best_score)


def test_says_when_the_restored_model_predicts_something_else():
    class Hidden(Annealed):
        def on_train_epoch_start(self):
            self.settings = {"temperature": 0.3**self.current_epoch}

        def forward(self, inputs):
            return self.net(inputs) / getattr(self, "settings", {}).get("temperature", 1)

    with pytest.warns(ol.OverfitWarning, match="does not predict what it did"):
        make_trainer(ol.Guard()).fit(Hidden())


class StepsItsScheduler(Plain):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.2)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return optimizer

    def on_train_epoch_end(self):
        self.plateau.step(self.trainer.callback_metrics["val_loss"])


@pytest.mark.parametrize("kind", [OnPlateau, StepsItsScheduler])
def test_averaging_does_not_move_a_plateau_scheduler(kind):
    class Rates(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            rates[-1].append(trainer.optimizers[0].param_groups[0]["lr"])

    rates, averager, modules = [], ol.WeightAverager(1.0), []
    for callbacks in ([], [averager]):
        rates.append([])
        modules.append(kind())
        make_trainer(*callbacks, Rates(), max_epochs=12).fit(modules[-1])
    assert rates[1] == rates[0]
    assert rates[0][-1] < 0.05
    assert same_weights(averager.state_dict()["raw"], modules[0])
    assert not same_weights(*modules)


def test_a_frozen_pretrained_base_is_treated_gently(capsys):
    def trained_base():
        layer = nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 16)).requires_grad_(False)
        layer[1].weight += 0.1 * torch.randn(16, 1) @ torch.randn(1, 64)
        return layer

    make_trainer(ol.Guard()).fit(Plain(trained_base))
    assert "gently" in capsys.readouterr().out


def test_a_hook_that_saves_from_the_module_gets_the_average():
    class SavesItself(Plain):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = dict(self.named_parameters())

    module, saver = SavesItself(), ModelCheckpoint(monitor="val_loss")
    make_trainer(ol.Guard(averaging=ol.WeightAverager(1.0)), saver).fit(module)
    assert same_weights(torch.load(saver.best_model_path)["state_dict"], module)


def test_averaging_does_not_change_what_is_pruned():
    masks = []
    for callbacks in ([], [ol.WeightAverager(1.0)]):
        pruning = ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)
        make_trainer(pruning, *callbacks).fit(module := Plain())
        masks.append(module.net[0].weight == 0)
    assert torch.equal(*masks)


def test_averaging_ends_if_validation_hands_the_average_on():
    class Taught(Plain):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(6, 16).requires_grad_(False)

        def on_validation_epoch_end(self):
            self.teacher.load_state_dict(self.net[0].state_dict())

    with pytest.warns(ol.OverfitWarning, match="no longer averaging.*teacher.weight"):
        make_trainer(ol.WeightAverager()).fit(Taught())


def test_a_schedule_free_run_resumes_exactly():
    class Seeded(ScheduleFree):
        def on_train_batch_start(self, *_):
            super().on_train_batch_start()
            torch.manual_seed(self.global_step)

    def last_weights(*others, ckpt_path=None):
        guard = ol.Guard(stopper=False)
        make_trainer(guard, *others, max_epochs=16).fit(module := Seeded(), ckpt_path=ckpt_path)
        assert guard.regularizer.moves[-1]["weight_decay"] > 0
        return module

    whole = last_weights(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    assert same_weights(last_weights(ckpt_path="saved/epoch=9.ckpt"), whole)
