"""Checks a folder of format 1, which has no replays, by running one of its jobs again."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
from overfit_lightning.curves.forecast import Forecast
from overfit_lightning.hosts.callback import HostedCallback
from overfit_lightning.runners.job import Job, Outcome
from overfit_lightning.runners.setup import TRAINER_PREFIX, Setup, is_estimator
from overfit_lightning.runners.sharing import unshare

Run = Callable[[Setup, Job], Outcome]

_ROUNDING, _NUDGE, _MARGIN = 1e-3, 1e-5, 10


def repeats(setup: Setup, job: Job, stored: Outcome, run: Run) -> bool:
    options = setup.trainer_options(job)
    callbacks = options["callbacks"]
    members = (x for each in callbacks if isinstance(each, HostedCallback) for x in each.members)
    if any(x.part.regularizers and x.reads_validation for x in members):
        return True  # the adaptive policy is no longer the one that made it
    if any(map(_stops_by_forecast, callbacks)):
        # Nor is the forecast, so this fit is ended where that one was.
        if options.get("val_check_interval", 1.0) != 1.0:
            return True
        ending = [
            _ending_after(stored.epochs, x) if _stops_by_forecast(x) else x for x in callbacks
        ]
        job = replace(job, params={**job.params, f"{TRAINER_PREFIX}callbacks": ending})
    if (again := run(setup, job)).error:
        return False
    if (apart := _distance(stored, again)) <= _ROUNDING:
        return True
    if is_estimator(setup.make_model):
        return False
    # A long fit amplifies rounding, and a nudge to the first weights shows by how much.
    nudged = (run(replace(setup, make_model=_nudged(setup, x)), job) for x in (1, 2))
    return apart <= _MARGIN * max(_distance(again, other) for other in nudged)


def _stops_by_forecast(callback: Any) -> bool:
    is_stopper = isinstance(callback, DivergenceEarlyStopping)
    return is_stopper and isinstance(callback.rule, Forecast | None)


def _ending_after(epochs: int, stopper: DivergenceEarlyStopping) -> DivergenceEarlyStopping:
    stopper = copy.copy(stopper)
    stopper.rule = lambda history: history.epochs[-1] + 1 >= epochs
    stopper.start_afresh()
    return stopper


def _distance(one: Outcome, other: Outcome) -> float:
    """The largest relative difference in a score or, if there are none, in the weights."""
    pairs: list[tuple[Any, Any]] = [
        (value, other.scores.get(part, {}).get(name, value))
        for part, scores in one.scores.items()
        for name, value in scores.items()
    ]
    if not pairs and isinstance(one.model, nn.Module) and isinstance(other.model, nn.Module):
        weights = (
            [x.detach().float().flatten() for x in y.model.parameters()] for y in (one, other)
        )
        first, second = (torch.cat(x).numpy() for x in weights)
        pairs = [(first, second)]
    apart = [np.linalg.norm(x - y) / (np.linalg.norm(x) + 1e-9) for x, y in pairs]
    return float(np.nanmax([0.0, *apart]))


def _nudged(setup: Setup, seed: int) -> Callable[..., Any]:
    @functools.wraps(setup.make_model, updated=())
    def build(**params: Any) -> Any:
        model, generator = setup.make_model(**params), torch.Generator().manual_seed(seed)
        if not isinstance(model, nn.Module):
            return model
        unshare(model, setup.shared)
        for weight in model.parameters():
            if not nn.parameter.is_lazy(weight) and weight.requires_grad:
                noise = torch.randn(weight.shape, generator=generator).to(weight)
                weight.data = weight.data * (1 + _NUDGE * noise)
        return model

    return build
