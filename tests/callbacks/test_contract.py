"""What every exported callback promises, under each way of running a Trainer."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import overfit_lightning as ol
from tests.support.tiny import (
    Manual,
    Net,
    OtherNamespaceNet,
    Resumable,
    Witness,
    dataset,
    evaluate,
    fit,
    loaders,
    make_trainer,
    same_weights,
)


def check_monitor(monitor, witness, module, key, tolerance):
    assert monitor.history.val == witness.series(key)
    clean = [evaluate(weights, dataset(32))[0] for weights in witness.scored]
    assert monitor.history.train == pytest.approx(clean, rel=tolerance)


def check_stopper(stopper, witness, module, key, tolerance):
    losses = witness.series(key)
    assert stopper.best_score == min(losses)
    assert same_weights(module, witness.scored[losses.index(min(losses))])


def check_dropout(scheduler, witness, module, key, tolerance):
    rates = witness.dropouts
    assert rates == sorted(rates)
    assert (rates[0], rates[-1]) == (0.1, 0.5 if len(rates) > 1 else 0.1)


def check_decay(scheduler, witness, module, key, tolerance):
    assert set(witness.decays[0]) == {0.02}
    assert set(witness.decays[-1]) == {0.3 if len(witness.decays) > 1 else 0.02}


def check_regularizer(regularizer, witness, module, key, tolerance):
    assert (witness.dropouts[0], witness.decays[0][0]) == (0.2, 0.01)
    assert len(regularizer.moves) >= min(len(witness.logged), 3)
    assert max(move["sparsity"] for move in regularizer.moves) > 0


def check_fixed(regularizer, witness, module, key, tolerance):
    assert set(witness.dropouts) == {0.4}


def check_averager(averager, witness, module, key, tolerance):
    raw = averager.state_dict()["raw"]
    assert torch.allclose(module.net[0].weight, witness.scored[-1]["net.0.weight"], atol=0.1)
    assert not torch.equal(module.net[0].weight, raw["net.0.weight"])


def check_penalty(penalty, witness, module, key, tolerance):
    assert module.net[0].weight.norm() < 0.75 * Net().net[0].weight.norm()


def check_inputs_were_edited(editor, witness, module, key, tolerance):
    rows = dataset(32).tensors[0].to(module.trained_on.dtype)
    assert not all((rows == row).all(1).any() for row in module.trained_on.cpu())


def check_tuner(tuner, witness, module, key, tolerance):
    reference, (inputs, labels) = Net().eval(), dataset(24, seed=1)[:]
    reference.load_state_dict(module.state_dict())
    loss = torch.nn.functional.cross_entropy(reference(inputs), labels).item()
    assert tuner.calibration.default_score == pytest.approx(loss, rel=tolerance)
    assert tuner.result.table["cases"].tolist() == labels.bincount().tolist()


def check_guard(guard, *evidence):
    check_stopper(guard.stopper, *evidence)
    check_regularizer(guard.regularizer, *evidence)
    assert len(guard.gap_monitor.history) == len(evidence[0].logged)


# For each callback: how to make one, a second that can run beside it, and its proof of work.
CASES = {
    "GapMonitor": (ol.GapMonitor, lambda: ol.GapMonitor("val_acc"), check_monitor),
    "DivergenceEarlyStopping": (
        ol.DivergenceEarlyStopping,
        lambda: ol.DivergenceEarlyStopping("val_acc", restore_best_weights=False),
        check_stopper,
    ),
    "DropoutScheduler": (
        lambda: ol.DropoutScheduler(ol.schedules.Linear(0.1, 0.5), "step", include="net.*"),
        lambda: ol.DropoutScheduler(0.3, include="spare"),
        check_dropout,
    ),
    "WeightDecayScheduler": (
        lambda: ol.WeightDecayScheduler(ol.schedules.Cosine(0.02, 0.3), "step", groups=0),
        lambda: ol.WeightDecayScheduler(0.1, groups=1),
        check_decay,
    ),
    "AutoRegularizer": (
        lambda: ol.AutoRegularizer(include="net.*"),
        lambda: ol.AutoRegularizer(include="spare", weight_decay=False),
        check_regularizer,
    ),
    "FixedRegularizer": (
        lambda: ol.FixedRegularizer(dropout=0.4, decay=0.02, include="net.*"),
        lambda: ol.FixedRegularizer(dropout=0.3, include="spare"),
        check_fixed,
    ),
    "Guard": (ol.Guard, None, check_guard),
    "WeightAverager": (lambda: ol.WeightAverager(1.0), None, check_averager),
    "WeightPenalty": (
        lambda: ol.WeightPenalty(l1=ol.schedules.Linear(0.1, 0.2), l2=1.0, interval="step"),
        lambda: ol.WeightPenalty(group_lasso=0.01),
        check_penalty,
    ),
    "Augment": (
        lambda: ol.Augment(torch.neg, ol.schedules.Linear(0.5, 1.0)),
        lambda: ol.Augment(torch.tanh),
        check_inputs_were_edited,
    ),
    "InputNoise": (lambda: ol.InputNoise(0.3), ol.InputNoise, check_inputs_were_edited),
    "Mixup": (lambda: ol.Mixup(2.0), ol.Mixup, check_inputs_were_edited),
    "ThresholdTuner": (
        lambda: ol.ThresholdTuner(cv=2),
        lambda: ol.ThresholdTuner("accuracy", cv=2),
        check_tuner,
    ),
}


STATEFUL = [name for name, (make, *_) in CASES.items() if make().state_dict()]


@pytest.fixture(params=CASES)
def name(request):
    return request.param


def make(name):
    return CASES[name][0]()


def fit_and_check(name, module=None, *, callback=None, key="val_loss", tolerance=1e-5, **options):
    module, callback, witness = module or Net(), callback or make(name), Witness()
    trainer = fit(module, callback, witness, **options)
    assert not same_weights(module, Net())
    CASES[name][2](callback, witness, module, key, tolerance)
    return trainer, witness


def plain(state):
    """A state as text, so that tensors and NaN compare."""
    if isinstance(state, dict):
        return {key: plain(value) for key, value in state.items()}
    return repr(state.tolist() if isinstance(state, torch.Tensor) else state)


def test_every_exported_callback_is_under_contract():
    exported = {name: getattr(ol, name) for name in ol.__all__}
    classes = {name: x for name, x in exported.items() if isinstance(x, type)}
    assert {name for name, x in classes.items() if issubclass(x, L.Callback)} == set(CASES)


def test_importing_the_package_leaves_torch_unloaded():
    code = "import sys, overfit_lightning as ol; ol.rules.Patience(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("options", "checks"),
    [
        ({}, 4),
        ({"num_sanity_val_steps": -1}, 4),
        ({"num_sanity_val_steps": 0}, 4),
        ({"val_check_interval": 0.5, "max_epochs": 2}, 4),
        ({"val_check_interval": 3, "check_val_every_n_epoch": None}, 5),
        ({"check_val_every_n_epoch": 2}, 2),
        ({"accumulate_grad_batches": 3}, 4),
        ({"min_epochs": 3}, 4),
        ({"max_epochs": -1, "max_steps": 12}, 3),
        ({"reload_dataloaders_every_n_epochs": 1}, 4),
        ({"logger": True, "enable_checkpointing": True, "enable_progress_bar": True}, 4),
    ],
    ids=str,
)
def test_trainer_options(name, options, checks):
    _, witness = fit_and_check(name, **options)
    assert len(witness.logged) == checks


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precision(name, precision):
    fit_and_check(name, precision=precision, tolerance=0.05)


def test_fast_dev_run(name):
    callback = make(name)
    trainer = fit(Net(), callback, fast_dev_run=True, enable_checkpointing=True)
    assert trainer.global_step == 1
    assert not list(Path().rglob("*.ckpt"))


def test_several_validation_loaders(name):
    train, val = loaders()
    data = train, [val, DataLoader(dataset(10, seed=2), 5)]
    fit_and_check(name, data=data, key="val_loss/dataloader_idx_0")


def test_manual_optimisation(name):
    fit_and_check(name, Manual())


def test_other_namespace(name):
    assert isinstance(make(name), pytorch_lightning.Callback)

    class OtherWitness(Witness, pytorch_lightning.Callback):
        pass

    module, callback, witness = OtherNamespaceNet(), make(name), OtherWitness()
    fit(module, callback, witness, namespace=pytorch_lightning, logger=True)
    CASES[name][2](callback, witness, module, "val_loss", 1e-5)


def test_configure_callbacks(name):
    module, callback, witness = Net(), make(name), Witness()
    module.configure_callbacks = lambda: [callback]
    fit(module, witness)
    CASES[name][2](callback, witness, module, "val_loss", 1e-5)


def test_reuse_starts_afresh(name):
    used, fresh = make(name), make(name)
    fit(Net(dropout=0.4, weight_decay=0.5), used, max_epochs=7)
    fit_and_check(name, callback=used)
    fit_and_check(name, callback=fresh)
    assert plain(used.state_dict()) == plain(fresh.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_pickling_before_and_after_a_fit(name, clone):
    callback = clone(make(name))
    fit_and_check(name, callback=callback)
    assert plain(clone(callback).state_dict()) == plain(callback.state_dict())
    assert b"tiny" not in pickle.dumps(callback), "the module came along"
    fit_and_check(name, callback=clone(callback))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[1]])
def test_two_instances_keep_their_own_state(name):
    class TwoParts(Net):
        def __init__(self):
            super().__init__()
            self.spare = torch.nn.Dropout(0.0)

        def configure_optimizers(self):
            groups = [{"params": self.net[:2].parameters()}, {"params": self.net[2:].parameters()}]
            return torch.optim.AdamW(groups, 0.05)

    first, second, alone, both = make(name), CASES[name][1](), TwoParts(), TwoParts()
    fit(both, first, second).save_checkpoint("both.ckpt")
    if name not in STATEFUL:
        fit(alone, first)
        assert not same_weights(alone, both)
        return
    saved = torch.load("both.ckpt", weights_only=True)["callbacks"]
    assert plain(saved[first.state_key]) == plain(first.state_dict())
    assert plain(saved[second.state_key]) == plain(second.state_dict())
    assert plain(first.state_dict()) != plain(second.state_dict())


@pytest.mark.parametrize("name", STATEFUL)
def test_identical_twins_are_refused(name):
    module = Net()
    module.configure_callbacks = lambda: [make(name), make(name)]
    with pytest.raises(ValueError, match="twice"):
        fit(module)


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({}, {}),
        ({"save_on_train_epoch_end": False}, {}),
        ({"save_on_train_epoch_end": True}, {"check_val_every_n_epoch": 2}),
        ({}, {"accumulate_grad_batches": 2}),
    ],
    ids=str,
)
def test_resuming_changes_nothing(name, saving, options):
    options = {"max_epochs": 6, **options}
    whole, module = make(name), Resumable()
    fit(module, whole, ModelCheckpoint("saved", save_top_k=-1, **saving), **options)
    paths = sorted(Path("saved").glob("*.ckpt"))
    assert len(paths) >= 6
    for path in paths:
        resumed, resumed_module = make(name), Resumable()
        fit(resumed_module, resumed, ckpt_path=path, **options)
        assert same_weights(resumed_module, module), path
        assert plain(resumed.state_dict()) == plain(whole.state_dict()), path


def test_resuming_in_mid_epoch_changes_nothing(name):
    # Lightning starts the loader again, so here every batch is the same.
    data = DataLoader(dataset(8), batch_sampler=[list(range(8))] * 4), loaders()[1]
    whole, module = make(name), Resumable()
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=3)
    fit(module, whole, saver, data=data)
    for step in (3, 6, 9):
        resumed, resumed_module = make(name), Resumable()
        fit(resumed_module, resumed, data=data, ckpt_path=f"saved/step={step}.ckpt")
        assert same_weights(resumed_module, module), step
        assert plain(resumed.state_dict()) == plain(whole.state_dict()), step


@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_plain_and_versioned(name):
    def is_plain(value):
        if type(value) is dict:
            return all(map(is_plain, [*value, *value.values()]))
        if type(value) in (list, tuple):
            return all(map(is_plain, value))
        return type(value) in (str, int, float, bool, type(None), torch.Tensor)

    callback = make(name)
    fit(Net(), callback)
    state = callback.state_dict()
    assert is_plain(state)
    with pytest.raises(ValueError, match="format 99"):
        make(name).load_state_dict(state | {"format_version": 99})


def test_validate_and_test_leave_the_state_alone(name):
    callback, module = make(name), Net()
    trainer = fit(module, callback, ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    before = plain(callback.state_dict())
    trainer.validate(module, DataLoader(dataset(10, seed=2), 5), verbose=False)
    assert plain(callback.state_dict()) == before
    trainer.test(module, loaders()[1], ckpt_path="saved/epoch=0.ckpt", verbose=False)
    if name == "ThresholdTuner":  # its results belong to the weights, which are now the file's
        before = plain(torch.load("saved/epoch=0.ckpt")["callbacks"][callback.state_key])
    assert plain(callback.state_dict()) == before


def test_after_the_learning_rate_finder(name):
    module, callback, witness = Net(), make(name), Witness()
    module.lr = 0.05
    trainer = make_trainer(callback, witness)
    Tuner(trainer).lr_find(module, *loaders(), num_training=14, update_attr=False)
    trainer.fit(module, *loaders())
    CASES[name][2](callback, witness, module, "val_loss", 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_on_a_gpu(name, precision):
    fit_and_check(name, accelerator="cuda", devices=1, precision=precision, tolerance=0.05)


def test_loading_the_callbacks_leaves_the_users_logging_set_up():
    code = """
import logging, lightning, overfit_lightning as ol
loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
for logger in loggers:
    logger.setLevel(logging.ERROR)
before = [(x.level, x.propagate, list(x.handlers)) for x in loggers]
ol.guard()
assert [(x.level, x.propagate, x.handlers) for x in loggers] == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
