"""Looks at each setting once, before its jobs run, and settles how they will."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from overfit_lightning.hosts.namespaces import overrides
from overfit_lightning.runners.data.conversion import weight_type
from overfit_lightning.runners.data.factories import require_rows_are_used
from overfit_lightning.runners.devices import devices_for
from overfit_lightning.runners.job import Job, settings_key
from overfit_lightning.runners.setup import Setup, is_estimator
from overfit_lightning.runners.sharing import (
    SharedConfig,
    require_nothing_shared_later,
    shared_paths,
    unshare,
)
from overfit_lightning.runners.short_fit import Batches
from overfit_lightning.runners.tasks import (
    Route,
    RunnerChoice,
    refuse_fast_path,
    route_of,
)
from overfit_lightning.runners.trial import attempt
from overfit_lightning.runners.validation_use import ValidationUse


class Router:
    """What it learns goes into ``setup``. ``devices`` are known once it has seen a network."""

    def __init__(self, setup: Setup, choice: RunnerChoice) -> None:
        self.setup, self._choice = setup, choice
        self.devices: list[torch.device] = []
        self._routes: dict[Hashable, Route] = {}
        self._config: SharedConfig | None = None
        self._validation_use = ValidationUse()
        self._batches: dict[int, Batches] = {}

    def amend(self, **changes: Any) -> None:
        self.setup = replace(self.setup, **changes)

    def route(self, job: Job) -> Route | None:
        """``None`` if its model cannot be built."""
        key = settings_key(job.params), None if job.columns is None else len(job.columns)
        if key not in self._routes:
            self.setup.require_known_settings(job)
            if (builds := attempt(self._build_twice, job)) is None:
                return None
            self._routes[key] = self._new_route(job, *builds)
        return self._routes[key]

    def trial_batches(self, job: Job, model: nn.Module) -> Batches:
        if (size := self.setup.batch_size_of(job)) not in self._batches:
            self._batches[size] = Batches.of(self.setup, job, model)
        return self._batches[size]

    def _build_twice(self, job: Job) -> list[Any]:
        """Comparing two builds shows what ``make_model`` shares between jobs."""
        if is_estimator(self.setup.make_model):
            return [self.setup.build_aside(job), None]
        config = self._config = self._config or SharedConfig(self.setup.make_model)
        as_given, builds, readings = replace(self.setup, shared=frozenset()), [], []
        for seed in (job.seed, job.seed ^ 1):
            builds.append(as_given.build_aside(replace(job, seed=seed)))
            readings.append(config.read())
        if config.differs_from_first(*readings):
            self.amend(writes_config=True)
        return builds

    def _new_route(self, job: Job, model: Any, reseeded: Any) -> Route:
        validates = False
        if not is_estimator(model):
            shared = shared_paths(model, reseeded)
            self.amend(shared=self.setup.shared | shared)
            unshare(model, shared)
            require_nothing_shared_later(model, reseeded)
            self._prepare_for(model, job)
        route = route_of(self.setup, job, model, self._choice)
        if self._choice == "stacked" and route.runner != "stacked":
            raise refuse_fast_path(route.reason or "the model is an estimator")
        if not is_estimator(model):
            # Of all the columns, since the trial batches have them all.
            whole = replace(job, columns=None, targets=None)
            model = model if job.columns is None else self.setup.build_aside(whole)
            batches = partial(self.trial_batches, whole, model)
            validates = self._validation_use.is_needed(self.setup, whole, model, batches)
        if validates and self.setup.splitter.parts is not None:
            self.setup.fit_rows(job, validates)  # it may have to ask for the groups
        return replace(route, validates=validates)

    def _prepare_for(self, model: nn.Module, job: Job) -> None:
        options = self.setup.trainer_options(job)
        if job.scored and not overrides(model, "validation_step"):
            raise ValueError("The module needs a validation_step, with which its rows are scored.")
        if self.devices:
            return
        self.devices = devices_for(model, options)
        self.amend(device=self.devices[0])
        is_double = str(options.get("precision")).startswith("64")
        dtype = torch.float64 if is_double else weight_type(model)
        for data in filter(None, (self.setup.data, self.setup.test_data)):
            data.prepare_for(model, dtype)
        if self.setup.data.factory is not None:
            require_rows_are_used(self.setup, job, model)
