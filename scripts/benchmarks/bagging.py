"""Times bagging of 20 small MLPs beside torchensemble, and compares their test accuracy.

torchensemble asks for torchvision, which it does not need here: pip install --no-deps torchensemble
"""

import argparse
import contextlib
import io
import time
from functools import partial
from statistics import fmean

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchensemble import BaggingClassifier

import overfit_lightning as ol
from overfit_lightning.demo import MLP, DigitsDataModule

MEMBERS, LEARNING_RATE, BATCH_SIZE = 20, 1e-3, 64


def ours(make_model, train, epochs, seed):
    options = {"batch_size": BATCH_SIZE, "seed": seed, "progress": False}
    trainer = {"max_epochs": epochs, "accelerator": "cpu"}
    return ol.bagging(make_model, train, MEMBERS, trainer=trainer, **options).ensemble


def theirs(make_model, train, epochs, seed):
    torch.manual_seed(seed)
    ensemble = BaggingClassifier(type("Net", (), {}), MEMBERS, cuda=False)
    # Given an instance, it would copy one set of first weights to all the members.
    ensemble._make_estimator = lambda: make_model().network
    ensemble.set_optimizer("AdamW", lr=LEARNING_RATE, weight_decay=0.0)
    with contextlib.redirect_stdout(io.StringIO()):
        ensemble.fit(DataLoader(train, BATCH_SIZE), epochs, log_interval=10**9, save_model=False)
    return ensemble.eval()


def measure(fit, make_model, splits, epochs, seeds):
    times, accuracies, (images, labels) = [], [], splits["test"].tensors
    fit(make_model, TensorDataset(*splits["train"][:128]), 1, 0)
    for seed in range(seeds):
        start = time.perf_counter()
        ensemble = fit(make_model, splits["train"], epochs, seed)
        times.append(time.perf_counter() - start)
        with torch.no_grad():
            accuracies.append((ensemble(images).argmax(1) == labels).float().mean().item())
    return fmean(times), fmean(accuracies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    print("| Data | Ours | torchensemble | Speed | Accuracy: ours, theirs |")
    for name, features, epochs in (("digits", 64, 40), ("mnist5k", 784, 10)):
        (data := DigitsDataModule(name)).setup()
        make_model = partial(MLP, hidden=40, lr=LEARNING_RATE, features=features)
        (our_time, our_score), (their_time, their_score) = (
            measure(fit, make_model, data.splits, epochs, seeds) for fit in (ours, theirs)
        )
        print(
            f"| {name}, {epochs} epochs | {our_time:.2f} s | {their_time:.1f} s | "
            f"{their_time / our_time:.1f}x | {our_score:.2%}, {their_score:.2%} |"
        )


if __name__ == "__main__":
    main()
