"""Mixed precision, fused optimisers and host synchronisation. Each test also runs on the CPU."""

import warnings
from contextlib import contextmanager

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.overrides import TorchFunctionMode

import overfit_lightning as ol
from tests.support.tiny import Manual, Net, Witness, dataset, evaluate, fit, same_weights


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def on(device, precision):
    options = {"accelerator": device, "devices": 1}
    if precision != "16-mixed":
        return options | {"precision": precision}
    # Spelt out, since on a CPU Lightning would take bf16. No step overflows at this scale.
    scaler = torch.amp.GradScaler(device, init_scale=256.0)
    return options | {"plugins": MixedPrecision(precision, device, scaler)}


class Fused(Net):
    def __init__(self, kind, fused=True):
        super().__init__(weight_decay=0.0)
        self.kind, self.fused = kind, fused

    def configure_optimizers(self):
        return self.kind(self.parameters(), 0.05, weight_decay=0.0, fused=self.fused)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("fused", [False, True])
def test_guard(device, precision, fused):
    module, witness = Fused(torch.optim.AdamW, fused), Witness()
    monitor, regularizer, _, stopper = callbacks = ol.guard()
    fit(module, *callbacks, witness, max_epochs=6, **on(device, precision))
    clean = [evaluate(weights, dataset(32))[0] for weights in witness.scored]
    assert monitor.history.train == pytest.approx(clean, rel=0.05)
    assert clean[-1] < 0.9 * clean[0]
    assert regularizer.moves[-1]["sparsity"] > 0
    assert same_weights(module, witness.scored[stopper.best_epoch])


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_fused_optimisers_get_the_same_penalty_and_decay(device, precision, kind):
    def weight_after(fused, regularised=True):
        module = Fused(kind, fused)
        callbacks = ol.WeightPenalty(l2=0.1), ol.WeightDecayScheduler({0: 0.1, 1: 0.5})
        fit(module, *callbacks * regularised, max_epochs=2, **on(device, precision))
        return module.net[4].weight

    reference = weight_after(fused=False)
    effect = (reference - weight_after(fused=False, regularised=False)).norm()
    assert (weight_after(fused=True) - reference).norm() < 0.05 * effect


class Fetches(TorchFunctionMode):
    """Notes the calls that would wait for a GPU."""

    WAITING = ("item", "tolist", "cpu", "numpy", "nonzero", "equal", "__bool__", "__float__")

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.WAITING:
            self.calls.append(function.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def synchronisations(device):
    """A list that grows by one at each wait for the device."""
    if device == "cpu":
        with pytest.MonkeyPatch.context() as patch, Fetches() as fetches:
            # So that the package treats the values as it would a GPU's.
            patch.setattr(torch.Tensor, "is_cpu", False)
            yield fetches.calls
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


def waits_per_step(device, module, *callbacks):
    """From the start of one step to that of the next, wherever no validation lies between."""
    marks = []

    class Marker(L.Callback):
        def on_train_batch_start(self, *_):
            marks.append(len(waits))

    with synchronisations(device) as waits:
        fit(module, Marker(), *callbacks, max_epochs=3, **on(device, "32-true"))
    return [marks[step + 1] - marks[step] for step in range(4, 11) if step % 4 != 3]


class ShowsItsLoss(Manual):
    def log(self, *arguments, **options):
        super().log(*arguments, **options | {"prog_bar": True})


CALLBACKS = {
    "guard": ol.guard,
    "schedules": lambda: [
        ol.DropoutScheduler(ol.schedules.Linear(0.1, 0.5), "step"),
        ol.WeightDecayScheduler(ol.schedules.Cosine(0.01, 0.1), "step"),
    ],
    "penalties": lambda: [
        ol.WeightPenalty(1e-3, 1e-3, 1e-3),
        ol.WeightPenalty(1e-3, 0, 1e-3, exact_zeros=True),
    ],
    "batch edits": lambda: [ol.Mixup(p=0.5), ol.InputNoise(p=0.5)],
}


@pytest.mark.parametrize("module", [Net, ShowsItsLoss])
@pytest.mark.parametrize("name", CALLBACKS)
def test_no_added_wait_in_a_training_step(device, module, name):
    assert waits_per_step(device, module(), *CALLBACKS[name]()) == waits_per_step(device, module())


def test_a_wait_would_be_noticed(device):
    class Fetching(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            outputs["loss"].item()

    plain = waits_per_step(device, Net())
    assert waits_per_step(device, Net(), Fetching()) == [waits + 1 for waits in plain]
