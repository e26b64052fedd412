"""Saves and loads a study's jobs, and never beside those of other code or data."""

import json
import warnings
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from overfit_lightning.curves.arguments import OverfitWarning
from overfit_lightning.runners.job import Job, Outcome, settings_key
from overfit_lightning.runners.setup import Setup, is_estimator
from overfit_lightning.runners.short_fit import Batches
from overfit_lightning.runners.store import replay, rerun
from overfit_lightning.runners.store.fingerprint import DATA, TEST_DATA, comparable, describe_study
from overfit_lightning.runners.store.fitted_state import (
    behaves_alike,
    fitted_state,
    load_fitted_state,
)
from overfit_lightning.runners.store.folder import Folder
from overfit_lightning.runners.trial import attempt

# How many rounds of boosting are run does not change any one of them.
_NOT_COMPARED = {"make_model", "the model", "patience"}


class SavedStudy:
    """Each setting is replayed for a few steps, and compared with what the folder has of it.

    Args:
        settings: The study's own options.
        first: Its first job, whose rows every replay uses.
        run: Runs a job afresh.
    """

    def __init__(
        self,
        path: Path,
        setup: Setup,
        settings: dict[str, Any],
        first: Job,
        run: rerun.Run,
    ) -> None:
        self._folder, self._setup, self._first, self._run = Folder(path), setup, first, run
        description = describe_study(setup, settings, first, self._setup.build_aside(first))
        self._description = json.loads(json.dumps(description))
        self._replays: dict[Hashable, replay.Replay] = {}
        self._batches: dict[int, Batches | None] = {}
        self._checked: set[Hashable] = set()
        self._has_rerun = self._has_warned = False
        self._require_same_study()

    def load(self, setup: Setup, job: Job) -> Outcome | None:
        """Call it for every job before any is run, so that the replays are made by then."""
        self._setup = setup
        saved, has_replay = self._folder.load(job), self._require_same_model(job)
        if saved is None:
            return None
        outcome, state = saved
        outcome = replace(
            outcome, model=state and load_fitted_state(self._setup.build_aside(job), state)
        )
        if not (has_replay or self._has_rerun):
            self._has_rerun = True
            self._require_repeat(job, outcome)
        return outcome

    def save(self, job: Job, outcome: Outcome) -> None:
        state = self._storable_state(job, outcome.model)
        # Not before a job has finished, so that a first attempt that fails can be corrected.
        if settings_key(job.params) not in self._checked:
            with self._folder.locked():
                if not self._require_same_study():
                    self._folder.save_manifest(self._description)
                if not self._require_same_model(job):
                    self._folder.save_replay(job, self._replays[settings_key(job.params)])
                    self._checked.add(settings_key(job.params))
        self._folder.save(job, outcome, state)

    def _require_same_study(self) -> bool:
        """Whether the folder has a manifest."""
        if (manifest := self._folder.manifest()) is None:
            return False
        saved, wanted = comparable(manifest.get("study", {})), comparable(self._description)
        names = (saved.keys() | wanted.keys()) - _NOT_COMPARED
        setup = self._setup
        if manifest["format_version"] == 1 and (setup.data.factory or "collate_fn" in setup.loader):
            names -= {DATA, TEST_DATA}  # it went by their code, or by the rows before collating
        if others := sorted(x for x in names if saved.get(x) != wanted.get(x)):
            self._refuse(", ".join(others))
        return True

    def _require_same_model(self, job: Job) -> bool:
        """Whether the folder has a replay of the job's setting."""
        if (key := settings_key(job.params)) in self._checked:
            return True
        saved, own = self._folder.replay(job), self._replays.get(key)
        is_first = not (self._replays or self._folder.has_replays)
        epochs = saved["epochs"] if saved else replay.LONG if is_first else replay.SHORT
        if own is None or (saved and own["epochs"] != epochs):
            if saved is None and attempt(self._setup.build_aside, job) is None:
                return False  # the job will report that
            own = self._replays[key] = self._replay(job, epochs)
        if saved is None:
            return False
        if differing := replay.differences(saved, own):
            self._batches.clear()
            if not differing <= replay.differences(own, self._replay(job, epochs)):
                self._refuse(f"the model (its {sorted(differing)[0].replace(': ', ' ')})")
            if not all(kind.startswith("score: ") for kind in differing):  # such as a timing
                self._warn(
                    f"The model's training does not repeat under one seed, so {self._folder.path} "
                    "could not be checked for changes to your code."
                )
        self._checked.add(key)
        return True

    def _require_repeat(self, job: Job, outcome: Outcome) -> None:
        if rerun.repeats(self._setup, job, outcome, self._run):
            return
        if self._setup.device.type == "cpu":
            self._refuse("the model")
        # Format 1 did not seed every device.
        self._warn(f"A job of {self._folder.path} gave other scores again. Has the code changed?")

    def _replay(self, job: Job, epochs: int) -> replay.Replay:
        job = Job(job.params, self._first.seed, self._first.train)
        model = self._setup.build_aside(job)
        if is_estimator(model):
            return replay.replay_estimator(self._setup, job, model)
        batches = self._batches_for(job, model) or Batches([], None)
        return replay.replay_network(self._setup, job, model, batches, epochs)

    def _storable_state(self, job: Job, model: Any) -> dict[str, Any] | None:
        """An estimator could be stored only as a pickle."""
        if not isinstance(model, nn.Module):
            return None
        state, batches = fitted_state(model), self._batches_for(job, model)
        loaded = attempt(load_fitted_state, self._setup.build_aside(job), state)
        if loaded is not None and behaves_alike(model, loaded, batches and batches.validation):
            return state
        self._warn(
            "The fitted model depends on something that is no tensor, array or plain value, so "
            "only its scores are saved. A resumed study fits it again when it is needed."
        )
        return None

    def _batches_for(self, job: Job, model: Any) -> Batches | None:
        size = self._setup.batch_size_of(job)
        if size not in self._batches:
            first = Job(job.params, self._first.seed, self._first.train)
            self._batches[size] = attempt(
                Batches.of, self._setup, first, model, replay.MOST_BATCHES
            )
        return self._batches[size]

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, OverfitWarning, stacklevel=2)

    def _refuse(self, parts: str) -> NoReturn:
        raise ValueError(
            f"{self._folder.path} holds a study that differs from this one in: {parts}. Pass "
            "another `folder`, or delete this one to start again."
        )
