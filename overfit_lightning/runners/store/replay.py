"""A little of a setting's work, as numbers that change when its code does.

A folder keeps them, so how they are made is part of its format.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
from overfit_lightning.curves.history import History
from overfit_lightning.curves.rule_runner import replay as replay_rule
from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.hosts.callback import HostedCallback
from overfit_lightning.hosts.namespaces import is_lightnings, overrides
from overfit_lightning.runners.job import Job, Outcome
from overfit_lightning.runners.predict import estimator_outputs, predict_rows
from overfit_lightning.runners.scorers import is_scorer
from overfit_lightning.runners.setup import Setup, as_callbacks
from overfit_lightning.runners.short_fit import Batches, short_fit
from overfit_lightning.runners.sklearn_runner import estimator_rows
from overfit_lightning.runners.store.describing import describe, digest
from overfit_lightning.runners.store.fingerprint import comparable
from overfit_lightning.runners.trial import attempt

Replay = dict[str, Any]

# In steps. A study's first setting is followed through its epochs; the others share its code.
LONG, SHORT = 200, 3
MOST_BATCHES = 32
_REWIND_EVERY, _ESTIMATOR_ROWS, _MOST_PREDICTIONS = 3, 200, 2000
_WRITE_OR_SHOW = (
    *("Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary", "Timer"),
    *("LearningRateMonitor", "DeviceStatsMonitor"),
)
# Another kind of device draws other random numbers, on which all else depends.
_ON_ANY_DEVICE = ("first weights", "setting: ", "rule")


def replay_network(setup: Setup, job: Job, model: Any, batches: Batches, epochs: int) -> Replay:
    options = setup.trainer_options(job)
    callbacks = [x for each in options["callbacks"] for x in getattr(each, "members", [each])]
    planned = options.get("max_epochs") or 0
    per_epoch = max(epochs // planned, 1) if planned > 0 else 1
    batches = replace(batches, train=batches.train[:per_epoch])
    course = short_fit(
        setup,
        job,
        batches,
        epochs,
        validates=overrides(model, "validation_step"),
        callbacks=list(filter(_shapes_training, callbacks)),
        rewinds_every=_REWIND_EVERY,
    )
    own = as_callbacks(attempt(model.configure_callbacks))
    numbers = dict(course.numbers) | {"rule": list(_stops(callbacks + own))}
    if is_scorer(setup.monitor):  # it scores predictions, which the steps need not make
        numbers["predictions"] = attempt(_predictions, setup, job, model) or []
    is_coarse = setup.device.type != "cpu" or "16" in str(options.get("precision"))
    return {
        "epochs": epochs,
        "device": setup.device.type,
        "tolerance": 2e-2 if is_coarse else 3e-4,
        "numbers": numbers,
        "outline": digest([course.error, comparable({"callbacks": describe(own)})]),
    }


def replay_estimator(setup: Setup, job: Job, estimator: Any) -> Replay:
    outline = digest(comparable(describe(estimator)))
    rows = np.random.default_rng(0).permutation(job.train)[:_ESTIMATOR_ROWS]
    numbers, job = {}, Job(job.params, job.seed, rows)
    # It may need more rows. Its arguments are compared in any case.
    with suppress(Exception), private_randomness(setup.device):
        inputs, targets = estimator_rows(setup.data, job, estimator, rows)
        estimator.fit(inputs, targets)
        classes = np.unique(targets) if is_classifier(estimator) else None
        others = estimator_rows(setup.data, job, estimator, job.train[-_ESTIMATOR_ROWS:])[0]
        numbers["predictions"] = (
            estimator_outputs(estimator, others, classes).ravel()[:_MOST_PREDICTIONS].tolist()
        )
    return {"epochs": 0, "device": "cpu", "tolerance": 1e-3, "numbers": numbers, "outline": outline}


def differences(one: Replay, other: Replay) -> set[str]:
    """The kinds of number that differ by more than rounding."""
    tolerance = max(one["tolerance"], other["tolerance"])
    ours, theirs = one["numbers"], other["numbers"]
    # A library may add a setting to its optimisers, and the user a metric.
    kinds = {
        kind
        for kind in ours.keys() | theirs.keys()
        if not kind.startswith(("setting: ", "score: ")) or (kind in ours and kind in theirs)
        if one["device"] == other["device"] or kind.startswith(_ON_ANY_DEVICE)
    }
    kinds |= {x for x in ours.keys() - theirs.keys() if x.startswith("score: ")}
    found = {x for x in kinds if not _are_close(ours.get(x, []), theirs.get(x, []), tolerance, x)}
    return found | ({"outline"} if one["outline"] != other["outline"] else set())


def _are_close(one: list[float], other: list[float], tolerance: float, kind: str) -> bool:
    if len(one) != len(other):
        return False
    first, second = np.array(one, float), np.array(other, float)
    if kind.startswith("setting: "):
        return bool(np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True))
    finite = np.abs(first[np.isfinite(first)])
    floor = tolerance * (np.median(finite) if len(finite) else 0) + 1e-7
    return bool(np.allclose(first, second, rtol=tolerance, atol=floor, equal_nan=True))


def _predictions(setup: Setup, job: Job, model: Any) -> list[float]:
    outputs = predict_rows(setup, job, Outcome("trainer", model=model), job.train[:_ESTIMATOR_ROWS])
    return outputs[0].ravel()[:_MOST_PREDICTIONS].tolist()


def _shapes_training(callback: Any) -> bool:
    if isinstance(callback, HostedCallback):
        return any(x.part.regularizers and not x.reads_validation for x in callback.members)
    return not is_lightnings(callback, *_WRITE_OR_SHOW)


def _stops(callbacks: list[Any]) -> Iterator[float]:
    """Where each rule that is the user's own function ends a made-up run."""
    checks = np.arange(300)
    train = 1 / (1 + checks / 5)
    history = History(train=train.tolist(), val=(train + checks / 300).tolist())
    for callback in callbacks:
        if isinstance(callback, DivergenceEarlyStopping) and callback.rule is not None:
            with suppress(Exception):
                yield replay_rule(history, callback.rule, budget=len(checks))
