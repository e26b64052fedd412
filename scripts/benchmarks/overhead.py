"""Time an MLP's fit with the callbacks, beside a plain fit and Lightning's own stopping.

    python -m scripts.benchmarks.overhead [--fashion FOLDER] [--accelerator cuda]

Wall times of whole fits drift by more than the effect sought. So the contenders' fits take
turns, 20 training batches at a time, and each is charged for its own turns.
"""

import argparse
import gc
import logging
import tempfile
import time
import warnings
from functools import partial
from itertools import product

import greenlet
import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint

import overfit_lightning as ol
from overfit_lightning.demo import MLP, DigitsDataModule

BATCHES_PER_TURN = 20


def four_callbacks(epochs):
    return [
        ol.GapMonitor(verbose=False),
        ol.DivergenceEarlyStopping(warmup=epochs, verbose=False),
        ol.DropoutScheduler(ol.schedules.Linear(0.1, 0.3), "step", verbose=False),
        ol.WeightDecayScheduler(ol.schedules.Cosine(0.01, 0.1), "step", verbose=False),
    ]


def guarded(epochs):
    return ol.guard(stopper=ol.DivergenceEarlyStopping(warmup=epochs, verbose=False), verbose=False)


class HighestDropout(L.Callback):
    """On a CPU, torch draws a mask more slowly as the rate nears 0.5, whoever sets it."""

    def on_fit_start(self, trainer, module):
        for layer in module.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.5


def stock(epochs):
    return [EarlyStopping("val_loss", patience=epochs), ModelCheckpoint(monitor="val_loss")]


CONTENDERS = {
    "plain": lambda epochs: [],
    "plain again": lambda epochs: [],
    "guard()": guarded,
    "its highest dropout alone": lambda epochs: [HighestDropout()],
    "four callbacks": four_callbacks,
    "EarlyStopping + ModelCheckpoint": stock,
}
# Timed on the digits only, where the cost of each validation weighs most.
OTHERS = {
    "WeightAverager": lambda epochs: [ol.WeightAverager()],
    "EMAWeightAveraging": lambda epochs: [EMAWeightAveraging()],
    "WeightPenalty(l1)": lambda epochs: [ol.WeightPenalty(1e-5, verbose=False)],
    "InputNoise": lambda epochs: [ol.InputNoise()],
    "Mixup": lambda epochs: [ol.Mixup()],
}


def race(data, hidden, epochs, options, contenders):
    """The seconds that each contender's fit took."""
    main_loop = greenlet.getcurrent()

    class TakingTurns(MLP):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step % BATCHES_PER_TURN == 0:
                main_loop.switch()

    def fit(name):
        saves = options["enable_checkpointing"] or contenders[name] is stock
        with tempfile.TemporaryDirectory() as folder:
            L.Trainer(
                max_epochs=epochs,
                callbacks=contenders[name](epochs),
                default_root_dir=folder,
                **options | {"enable_checkpointing": saves},
            ).fit(TakingTurns(hidden, dropout=0.2, weight_decay=0.01), *loaders_of(data))

    fits = {name: greenlet.greenlet(partial(fit, name)) for name in contenders}
    seconds = dict.fromkeys(fits, 0.0)
    while running := [name for name in fits if not fits[name].dead]:
        for name in running:
            start = time.perf_counter()
            fits[name].switch()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name] += time.perf_counter() - start
    return seconds


def loaders_of(data):
    return data.train_dataloader(), data.val_dataloader()


def lasting_copies(data, options):
    """Copies of the largest weight matrix that the callbacks add between checks, by device."""

    def count(module):
        gc.collect()
        shape = max(module.parameters(), key=torch.numel).shape
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == shape]
        return [device for _, device in {(x.data_ptr(), x.device.type) for x in tensors}]

    class Counter(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.devices = count(module)

    counts = []
    for callbacks in ([], four_callbacks(3)):
        counter = Counter()
        trainer = L.Trainer(max_epochs=3, callbacks=[*callbacks, counter], **options)
        trainer.fit(MLP(weight_decay=0.01), *loaders_of(data))
        counts.append(counter.devices)
    return {device: counts[1].count(device) - counts[0].count(device) for device in counts[1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", help="folder of Fashion-MNIST IDX files; else downloaded")
    parser.add_argument("--accelerator", default="cpu")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    quiet = {
        "accelerator": arguments.accelerator,
        "devices": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    bare = quiet | {"logger": False, "enable_checkpointing": False}
    trainers = {"default": quiet | {"enable_checkpointing": True}, "bare": bare}
    tasks = [
        (DigitsDataModule(), 20),
        (DigitsDataModule(train_size=1000), 20),
        (DigitsDataModule("fashion", arguments.fashion), 4),
    ]
    for data, _ in tasks:
        data.prepare_data()
        data.setup()
    print("Lasting copies of the weights:", lasting_copies(tasks[0][0], bare))
    race(tasks[0][0], 8, 1, trainers["default"], CONTENDERS | OTHERS)  # for the first imports
    for (data, epochs), hidden, label in product(tasks, [(512, 512), (128,)], trainers):
        contenders = CONTENDERS | (OTHERS if data is tasks[0][0] else {})
        seconds = race(data, hidden, epochs, trainers[label], contenders)
        plain = seconds.pop("plain")
        rows = len(data.splits["train"])
        print(f"{rows} of {data.name}, hidden {hidden}, {label} Trainer: {plain:.1f} s")
        for name, taken in seconds.items():
            print(f"  {name:<32}{taken / plain - 1:+.1%}", flush=True)


if __name__ == "__main__":
    main()
