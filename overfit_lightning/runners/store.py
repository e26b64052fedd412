"""A folder of finished jobs, from which a study resumes."""

import json
from collections.abc import Hashable
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from overfit_lightning.runners.describing import describe, digest
from overfit_lightning.runners.files import load_values, replacing, require_format, save_values
from overfit_lightning.runners.fitted_state import fitted_state
from overfit_lightning.runners.job import Job, Outcome, settings_key

FORMAT_VERSION = 1
_STORED = [field.name for field in fields(Outcome) if field.name not in ("model", "error")]


class Store:
    """``study.json`` says what the folder is for, and ``jobs/`` holds a file for each job."""

    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        self.folder, self._description = folder, json.loads(json.dumps(description))
        self._manifest = folder / "study.json"
        self._namesakes: dict[str, dict[Hashable, int]] = {}
        if self._manifest.exists():
            self._require_same(self._read_manifest())

    def load(self, job: Job) -> tuple[Outcome, dict[str, Any] | None] | None:
        """The job's outcome, and the state of its model if that was saved."""
        if not (path := self._path(job)).exists():
            return None
        try:
            saved = load_values(path)
        except ValueError as error:
            raise ValueError(f"{error} Delete it to run that job again.") from error
        return Outcome(**saved["outcome"]), saved["model"]

    def save(self, job: Job, outcome: Outcome) -> None:
        # Not before a job has finished, so that a first attempt that fails can be corrected.
        if not self._manifest.exists():
            (self.folder / "jobs").mkdir(parents=True, exist_ok=True)
            manifest = {"format_version": FORMAT_VERSION, "study": self._description}
            with replacing(self._manifest) as file:
                file.write(json.dumps(manifest, indent=1).encode())
        # An estimator could be stored only as a pickle.
        state = fitted_state(outcome.model) if isinstance(outcome.model, nn.Module) else None
        stored = {name: getattr(outcome, name) for name in _STORED}
        save_values(
            {"outcome": stored, "params": describe(job.params), "model": state}, self._path(job)
        )

    def _path(self, job: Job) -> Path:
        parts = [job.params, job.seed, job.train, job.scored, job.stop, job.columns]
        name, settings = digest(describe(parts)), settings_key(job.params)
        # Unlike objects can have one description. They are then told apart by their order.
        namesakes = self._namesakes.setdefault(name, {})
        number = namesakes.setdefault(settings, len(namesakes))
        return self.folder / "jobs" / f"{name}-{number}.pt"

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version, study = manifest["format_version"], manifest.get("study")
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self._manifest} was not written by this package.") from error
        require_format(version, FORMAT_VERSION, self._manifest)
        return study

    def _require_same(self, saved: dict[str, Any]) -> None:
        wanted = self._description
        if others := sorted(
            x for x in saved.keys() | wanted.keys() if saved.get(x) != wanted.get(x)
        ):
            raise ValueError(
                f"{self.folder} holds a study that differs from this one in: {', '.join(others)}. "
                "Pass another `folder`, or delete this one to start again."
            )
