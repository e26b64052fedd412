"""Times ol.search beside a loop of stock Trainers: 9 settings by 5 folds on MNIST digits.

python -m scripts.benchmarks.search [--epochs 5] [--rows 2560] [--accelerator cpu] [CASE ...]
"""

import argparse
import logging
import time
import warnings
from functools import partial
from itertools import product

import joblib
import lightning as L
import torch
import torch.nn.functional as F
from sklearn.model_selection import StratifiedKFold
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import overfit_lightning as ol
from overfit_lightning.demo.sources import load_mnist5k

SPACE = {"dropout": [0.0, 0.2, 0.5], "lr": [3e-4, 1e-3, 3e-3]}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "num_sanity_val_steps": 0}


class Encoded(Dataset):
    """Rows that are decoded one at a time, as from files."""

    def __init__(self, pixels, labels):
        self.rows = [(image * 255).byte().numpy().tobytes() for image in pixels]
        self.labels, self.shape = labels.tolist(), pixels.shape[1:]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        image = torch.frombuffer(bytearray(self.rows[row]), dtype=torch.uint8)
        return image.view(self.shape) / 255, self.labels[row]


def cases(pixels, labels):
    whole, small = TensorDataset(pixels, labels), TensorDataset(F.avg_pool2d(pixels, 2), labels)
    mlp, encoded = partial(ol.demo.MLP, hidden=40), Encoded(pixels, labels)
    return {
        "mlp40": (mlp, whole, "auto"),
        "mlp256": (partial(ol.demo.MLP, hidden=256), whole, "auto"),
        "cnn": (partial(ol.demo.CNN, channels=8), whole, "auto"),
        "mlp40-14px": (partial(mlp, features=196), small, "auto"),
        "mlp256-14px": (partial(ol.demo.MLP, hidden=256, features=196), small, "auto"),
        "cnn-14px": (partial(ol.demo.CNN, channels=8, side=14), small, "auto"),
        "mlp40-encoded": (mlp, encoded, "auto"),
        "fallback": (mlp, whole, "trainer"),
        "fallback-encoded": (mlp, encoded, "trainer"),
    }


def one_trainer(make_model, params, dataset, train, held_out, trainer):
    """The least that a loop can do: a fit with no validation, then one score."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    model, trainer = make_model(**params), L.Trainer(**QUIET | trainer, devices=1)
    trainer.fit(model, DataLoader(Subset(dataset, train.tolist()), 64, shuffle=True))
    scored = DataLoader(Subset(dataset, held_out.tolist()), 64)
    return trainer.validate(model, scored, verbose=False)[0]["val_loss"]


def loop(make_model, dataset, labels, trainer, n_jobs, space=SPACE):
    settings = [dict(zip(space, values, strict=True)) for values in product(*space.values())]
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels))
    losses = joblib.Parallel(n_jobs)(
        joblib.delayed(one_trainer)(make_model, params, dataset, *fold, trainer)
        for params in settings
        for fold in folds
    )
    return float(torch.tensor(losses).view(-1, 5).mean(1).min())


def search(make_model, dataset, trainer, runner, space=SPACE):
    options = {"refit": False, "runner": runner, "progress": False}
    return ol.search(make_model, space, dataset, trainer=trainer, **options).best_score


def warm_up(trainer):
    """Neither side should pay for its first imports."""
    data, rows = TensorDataset(torch.rand(100, 784), torch.arange(100) % 10), torch.arange(100)
    search(partial(ol.demo.MLP, hidden=4), data, trainer, "auto")
    one_trainer(ol.demo.MLP, {"hidden": 4}, data, rows, rows, trainer)


def timed(work, *arguments, **options):
    start = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - start, result


def in_turns(make_model, dataset, labels, trainer, runner):
    """The loop's time and ours. A shared machine drifts, so they alternate in parts."""
    parts = [SPACE | {"dropout": [rate]} for rate in SPACE["dropout"]]
    if runner == "trainer":
        parts = [part | {"lr": [lr]} for part in parts for lr in SPACE["lr"]]
    # Only the whole grid fills the stacks, so that is timed in each turn.
    is_whole = runner != "trainer" and make_model.func is ol.demo.MLP
    theirs, ours = [], []
    for part in parts:
        theirs.append(timed(loop, make_model, dataset, labels, trainer, 1, part))
        ours.append(
            timed(search, make_model, dataset, trainer, runner, SPACE if is_whole else part)
        )
    (their_times, their_losses), (our_times, our_losses) = (
        zip(*theirs, strict=True),
        zip(*ours, strict=True),
    )
    our_time = sum(our_times) / (len(parts) if is_whole else 1)
    return sum(their_times), min(their_losses), our_time, min(our_losses)


def scaling(make_model, pixels, labels, trainer):
    many = SPACE | {"weight_decay": [step / 100 for step in range(10)]}
    repeated = TensorDataset(pixels.repeat(10, 1, 1, 1), labels.repeat(10))
    base = timed(search, make_model, TensorDataset(pixels, labels), trainer, "auto")[0]
    rows = timed(search, make_model, repeated, trainer, "auto")[0]
    jobs = timed(search, make_model, TensorDataset(pixels, labels), trainer, "auto", many)[0]
    print(f"Ten times the rows: {rows / base:.1f}x the time. The jobs: {jobs / base:.1f}x.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="default: all, and 'scaling'")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rows", type=int, default=2560)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--spread", nargs="*", default=["mlp40", "mlp256", "cnn"])
    options = parser.parse_args()
    images = load_mnist5k()
    rows = torch.randperm(5000, generator=torch.Generator().manual_seed(0))[: options.rows]
    pixels, labels = images.pixels[rows], images.labels[rows]
    trainer = {"max_epochs": options.epochs, "accelerator": options.accelerator}
    known = cases(pixels, labels)
    warm_up(trainer)
    print("| Case | Loop | ol.search | Speed | Loop on both cores | Best loss: loop, search |")
    for name in options.cases or [*known, "scaling"]:
        if name == "scaling":
            scaling(known["mlp40"][0], pixels, labels, trainer)
            continue
        make_model, dataset, runner = known[name]
        theirs, their_loss, ours, our_loss = in_turns(make_model, dataset, labels, trainer, runner)
        spread = ""
        if name in options.spread:
            joblib.Parallel(2)(joblib.delayed(warm_up)(trainer) for _ in range(2))
            both = timed(loop, make_model, dataset, labels, trainer, 2)[0]
            spread = f"{both:.1f} s ({both / ours:.1f}x)"
        print(
            f"| {name} | {theirs:.1f} s | {ours:.2f} s | {theirs / ours:.2f}x | {spread} | "
            f"{their_loss:.3f}, {our_loss:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
