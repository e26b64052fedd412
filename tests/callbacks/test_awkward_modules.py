"""The contract again: every callback meets every awkward module and optimiser."""

import warnings
from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch

import overfit_lightning as ol
from tests.callbacks.test_contract import CASES, make
from tests.support import awkward
from tests.support.awkward import AWKWARD
from tests.support.tiny import make_trainer

ONLY_WATCH = ("GapMonitor", "DivergenceEarlyStopping", "WeightAverager", "ThresholdTuner")
MAY_LEAVE_ALONE = ("AutoRegularizer", "Guard")
REFUSED = {
    ("WeightDecayScheduler", "sparse gradients"): "sparse",
    ("WeightDecayScheduler", "no decay option"): "nothing to decay",
    ("WeightDecayScheduler", "line search"): "nothing to decay",
}
WARNED = {
    ("GapMonitor", "writes"): "writes to rows.txt",
    ("AutoRegularizer", "writes"): "writes to rows.txt",
    ("Guard", "writes"): "writes to rows.txt",
}


class Record(L.Callback):
    """The course of training, the optimiser's groups, and the rows that validation kept."""

    def on_fit_start(self, trainer, module):
        self.losses, self.groups = [], []
        awkward.COLLECTED.clear()
        Path("rows.txt").write_text("")

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item())
        groups = trainer.optimizers[0].param_groups
        self.groups.append([(len(x["params"]), x.get("weight_decay")) for x in groups])

    def on_train_end(self, trainer, module):
        self.rows = list(awkward.COLLECTED), Path("rows.txt").read_text()


def run(kind, *callbacks):
    module, record = AWKWARD[kind](), Record()
    trainer = make_trainer(*callbacks, record, min_epochs=5, max_epochs=5)
    trainer.fit(module)
    return trainer, module, record


@cache
def without_callbacks(kind):
    return run(kind)[2]


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("name", CASES)
def test_the_promises_hold(name, kind):
    callback = make(name)
    stopper = getattr(callback, "stopper", callback)
    callbacks = [callback]
    if not isinstance(stopper, ol.DivergenceEarlyStopping):
        callbacks.append(stopper := ol.DivergenceEarlyStopping())
    if refusal := REFUSED.get((name, kind)):
        with pytest.raises((ValueError, RuntimeError), match=refusal):
            run(kind, *callbacks)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ol.OverfitWarning)
        trainer, module, record = run(kind, *callbacks)
    said = [str(x.message) for x in caught if x.category is ol.OverfitWarning]
    expected = WARNED.get((name, kind))
    assert [expected in x for x in said] == [True] if expected else not said

    plain = without_callbacks(kind)
    assert record.rows == plain.rows
    if name not in MAY_LEAVE_ALONE:
        assert (record.losses == plain.losses) == (name in ONLY_WATCH)
    assert record.groups == plain.groups or name == "WeightDecayScheduler"

    best = pytest.approx(stopper.best_score, rel=1e-5)
    trainer.save_checkpoint("after.ckpt", weights_only=True)
    loaded = AWKWARD[kind]()
    loaded.load_state_dict(torch.load("after.ckpt")["state_dict"])
    for model in (module, loaded):
        assert make_trainer().validate(model, verbose=False)[0]["val_loss"] == best
