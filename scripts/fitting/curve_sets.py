"""Reads learning curves from JSON lines, and makes the synthetic ones that test verdicts."""

import gzip
import json
import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

import overfit_lightning as ol

OWN_CURVES = Path(__file__).with_name("curves.jsonl.gz")


@dataclass(frozen=True)
class Curve:
    family: str
    group: str
    train: list | None
    val: list
    mode: str = "min"
    test: list | None = None
    rates: list | None = None
    plateau_wait: int = 0

    def history(self, checks=None):
        return ol.History(self.train and self.train[:checks], self.val[:checks], mode=self.mode)

    def fold(self, folds):
        return zlib.crc32(self.group.encode()) % folds


def read_curves(paths):
    """The project's own curves and those in ``paths``, and two families derived from them."""
    curves, accuracies = [], []
    for path in (OWN_CURVES, *map(Path, paths)):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            for line in map(json.loads, file):
                reacts = line.get("schedule") == "plateau"
                curves.append(
                    Curve(
                        *(line[key] for key in ("set", "group", "train", "val")),
                        test=line.get("test"),
                        rates=None if reacts else line.get("lr"),
                        plateau_wait=11 * reacts,
                    )
                )
                if "val_accuracy" in line:
                    score = {"train": line["clean_accuracy"], "val": line["val_accuracy"]}
                    accuracies.append((curves[-1], score))
    short = [curve for curve in curves if len(curve.val) < 1000 and curve.test]
    derived = [replace(curve, family="no_training_loss", train=None) for curve in short[::9]]
    for curve, score in accuracies[::2]:
        if len(curve.val) < 1000:
            derived.append(
                AccuracyCurve(
                    **vars(curve) | {"family": "accuracy", "mode": "max", "test": None} | score,
                    running=curve.train,
                )
            )
    return curves + derived


@dataclass(frozen=True)
class AccuracyCurve(Curve):
    running: list | None = None

    def history(self, checks=None):
        # A live run has its training loss to go by, and a log often only the two accuracies.
        running = self.running[:checks] if len(self.group) % 2 else None
        return ol.History(self.train[:checks], self.val[:checks], running=running, mode="max")


def flat_curves(count, checks, correlation, seed, noises=(0.02,), descent=0.0):
    """Validation at 0.5 in stationary Gaussian noise, while the training loss keeps falling."""
    random, time = np.random.default_rng(seed), np.arange(checks)
    for number in range(count):
        shocks = random.normal(0, noises[number % len(noises)], checks + 100)
        noise = lfilter([math.sqrt(1 - correlation**2)], [1, -correlation], shocks)[100:]
        val = 0.5 + noise + descent * np.exp(-time / 3)
        yield Curve("flat", str(number), list(0.1 + 0.4 * np.exp(-2 * time / checks)), list(val))


def rising_curves(count, checks, seed):
    """A quick fall to 0.5 and a straight rise of 10% to 20%, in white noise of 1% to 2%."""
    random, time = np.random.default_rng(seed), np.linspace(0, 1, checks)
    for number in range(count):
        turn = random.uniform(0.2, 0.6)
        rise = random.uniform(0.1, 0.2) * np.clip((time - turn) / (1 - turn), 0, None)
        noise = random.normal(0, random.uniform(0.01, 0.02), checks)
        val = 0.5 * (1 + random.uniform(0.3, 2) * np.exp(-6 * time / turn) + rise + noise)
        yield Curve("rising", str(number), list(0.1 + np.exp(-3 * time)), list(val))


def has_overfitted(curve, times_noise):
    """Whether the curve ends 10% above its smoothed minimum, and clear of its noise.

    Smoothing is a moving mean of five checks, and noise the scatter around it from the minimum
    on. Runs whose training loss rose too have diverged instead.
    """
    if curve.mode != "min" or curve.train is None or len(curve.val) < 8:
        return False
    val, train = (np.convolve(x, np.full(5, 0.2), "valid") for x in (curve.val, curve.train))
    lowest = int(val.argmin())
    scatter = (np.array(curve.val[2:-2]) - val)[min(lowest, len(val) - 4) :]
    rise = val[-1] - val[lowest]
    # A point's distance from a mean that includes it understates the noise by this factor.
    clear = rise > times_noise * scatter.std() / math.sqrt(0.8)
    return bool(rise > 0.1 * abs(val[lowest]) and clear and train[-1] <= train[lowest])
