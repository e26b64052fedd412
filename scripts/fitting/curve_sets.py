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
from overfit_lightning.rules import Plan

OWN_CURVES = Path(__file__).with_name("curves.jsonl.gz")
PLATEAU_WAITS = {"plateau": 11, "training_plateau": 51}


@dataclass(frozen=True)
class Curve:
    """``origin`` is the family of the run that a derived curve comes from."""

    family: str
    group: str
    train: list | None
    val: list
    mode: str = "min"
    running: list | None = None
    rates: list | None = None
    plan: Plan | None = None
    origin: str | None = None
    test: list | None = None

    def history(self, checks=None):
        train, running, rates = (x and x[:checks] for x in (self.train, self.running, self.rates))
        return ol.History(train, self.val[:checks], running=running, rates=rates, mode=self.mode)

    def fold(self, folds):
        return zlib.crc32(self.group.encode()) % folds


def read_files(paths):
    return [_curve_of(line) for line in _lines(paths)]


def read_curves(paths):
    """The project's own curves and those in ``paths``, and two families derived from them."""
    curves, accuracies = [], []
    for line in _lines([OWN_CURVES, *paths]):
        curves.append(curve := _curve_of(line))
        if "val_accuracy" in line and len(curve.val) < 1000:
            # A live run has its training loss to go by, and a log often only the two accuracies.
            running = line["train"] if len(curve.group) % 2 else None
            sides = {"train": line["clean_accuracy"], "val": line["val_accuracy"]}
            accuracies.append(_derived(curve, "accuracy", mode="max", running=running, **sides))
    own = [curve for curve in curves if curve.plan and curve.plan.steps_per_check]
    withheld = [_derived(x, "no_training_loss", train=None, running=None) for x in own[::11]]
    return curves + withheld + accuracies[::4]


def _lines(paths):
    for path in map(Path, paths):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            yield from map(json.loads, file)


def _curve_of(line):
    fields = (line[key] for key in ("set", "group", "train", "val"))
    curve = Curve(*fields, rates=line.get("lr"), test=line.get("test"))
    # Authors of public logs often stopped early, so their length would give the answer away.
    if line["set"].startswith("github"):
        return curve
    steps, momentum = line.get("steps_per_check", 0), line.get("norm_momentum")
    wait = PLATEAU_WAITS.get(line.get("schedule"), 0)
    rates = curve.rates if curve.rates and not wait and len(set(curve.rates)) > 1 else ()
    memory = 1 / (momentum * steps) if momentum else 0
    return replace(curve, plan=Plan(len(curve.val), rates, (), wait, steps, memory))


def _derived(curve, family, **changes):
    return replace(curve, family=family, origin=curve.family, test=None, **changes)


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


def has_overfitted(curve, times_noise, slowly=False):
    """Whether the curve ends 10% above its smoothed minimum, and clear of its noise.

    Smoothing is a moving mean of five checks, and noise the scatter around it from the minimum
    on. With ``slowly`` the mean takes a tenth of a longer run, so that slow wandering counts as
    noise. Runs whose training loss rose too have diverged instead.
    """
    if curve.mode != "min" or curve.train is None or len(curve.val) < 8:
        return False
    half = max(len(curve.val) // 20, 2) if slowly else 2
    width = 2 * half + 1
    val, train = (
        np.convolve(x, np.full(width, 1 / width), "valid") for x in (curve.val, curve.train)
    )
    lowest = int(val.argmin())
    scatter = (np.array(curve.val[half:-half]) - val)[min(lowest, len(val) - 4) :]
    rise = val[-1] - val[lowest]
    # A point's distance from a mean that includes it understates the noise by this factor.
    clear = rise > times_noise * scatter.std() / math.sqrt(1 - 1 / width)
    return bool(rise > 0.1 * abs(val[lowest]) and clear and train[-1] <= train[lowest])
