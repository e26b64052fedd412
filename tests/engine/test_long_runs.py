"""What a check or a checkpoint does stays small as a run grows. Timings are in the benchmarks."""

import zipfile

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import overfit_lightning as ol
from overfit_lightning.engine import stored_state
from overfit_lightning.engine.weights import copies as weight_copies
from tests.support.tiny import Resumable, fit, same_weights


@pytest.mark.parametrize("rule", [None, ol.rules.Patience(4), lambda history: len(history) == 14])
def test_packed_records_resume_as_lists_do(rule, monkeypatch):
    def run(**options):
        module, callbacks = Resumable(), ol.guard(stopper=ol.DivergenceEarlyStopping(rule=rule))
        saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, every_n_epochs=5)
        fit(module, *callbacks, saver, max_epochs=14, **options)
        return module, callbacks[0].histories, callbacks[1].moves, callbacks[3].reason

    monkeypatch.setattr(stored_state, "_LONG", 3)
    whole, *results = run()
    module, *resumed = run(ckpt_path="saved/epoch=4.ckpt")
    assert repr(resumed) == repr(results)
    assert resumed[0] == results[0]
    assert same_weights(module, whole)


def test_100000_checks_are_saved_in_bulk_and_read_back_exactly():
    monitor, regularizer, _, stopper = callbacks = ol.guard(verbose=False)
    trainer = fit(Resumable(), *callbacks, max_epochs=1)
    for index in range(100_000):
        check = monitor.history.check_at(0)._replace(val=1 / (index + 3), step=index)
        monitor.history.append(check)
        stopper.history.append(check)
    regularizer.moves.extend(regularizer.moves * 100_000)
    trainer.save_checkpoint("long.ckpt")
    with zipfile.ZipFile("long.ckpt") as archive:
        [pickled] = (x for x in archive.infolist() if x.filename.endswith("data.pkl"))
    assert pickled.file_size < 30_000

    states, fresh = torch.load("long.ckpt", weights_only=True)["callbacks"], ol.guard()
    for callback in fresh:
        callback.load_state_dict(states[callback.state_key])
    assert (fresh[0].history.val, fresh[3].history.steps) == (
        monitor.history.val,
        stopper.history.steps,
    )
    assert fresh[1].moves == regularizer.moves


def test_guard_copies_the_weights_only_for_a_new_best(monkeypatch):
    copies, copy_weights = [], weight_copies.copy_weights

    def counting(module, frozen):
        copies.append(module.current_epoch)
        return copy_weights(module, frozen)

    monkeypatch.setattr(weight_copies, "copy_weights", counting)
    fit(Resumable([3, 4, 2, 5, 6]), *ol.guard(), max_epochs=5)
    assert copies == [0, 2, 5]  # the last is the exchange when the fit ends
