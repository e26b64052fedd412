"""The files of a study's folder."""

import json
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from overfit_lightning.runners.job import Job, Outcome, settings_key
from overfit_lightning.runners.store.describing import describe, digest
from overfit_lightning.runners.store.files import (
    load_values,
    replacing,
    require_format,
    save_values,
)
from overfit_lightning.runners.store.fingerprint import comparable

FORMAT_VERSION = 2
_STORED = [field.name for field in fields(Outcome) if field.name not in ("model", "error")]


class Folder:
    """``study.json`` says what it is for, ``settings/`` has replays, and ``jobs/`` the results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._namesakes: dict[str, dict[Hashable, int]] = {}

    @property
    def version(self) -> int:
        return (self.manifest() or {}).get("format_version", FORMAT_VERSION)

    @property
    def has_replays(self) -> bool:
        return any(self.path.glob("settings/*.json"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Another study may have started on the folder while it was still empty."""
        for part in ("jobs", "settings"):
            (self.path / part).mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            yield

    def manifest(self) -> dict[str, Any] | None:
        if (manifest := _read(path := self.path / "study.json")) is not None:
            require_format(manifest.get("format_version"), FORMAT_VERSION, path)
        return manifest

    def save_manifest(self, description: dict[str, Any]) -> None:
        _write({"format_version": FORMAT_VERSION, "study": description}, self.path / "study.json")

    def replay(self, job: Job) -> dict[str, Any] | None:
        return _read(self._replay_path(job))

    def save_replay(self, job: Job, replay: dict[str, Any]) -> None:
        _write(replay, self._replay_path(job))

    def load(self, job: Job) -> tuple[Outcome, dict[str, Any] | None] | None:
        """The job's outcome, and the state of its model if that was saved."""
        described = describe(job.params)
        older = (x for x in self._params_of_format_1 if comparable(x) == comparable(described))
        paths = (self._job_path(job, params) for params in (described, *older))
        if (path := next(filter(Path.exists, paths), None)) is None:
            return None
        saved = _load_job(path)
        return Outcome(**saved["outcome"]), saved["model"]

    def save(self, job: Job, outcome: Outcome, state: dict[str, Any] | None) -> None:
        stored, params = {name: getattr(outcome, name) for name in _STORED}, describe(job.params)
        save_values(
            {"outcome": stored, "params": params, "model": state}, self._job_path(job, params)
        )

    @cached_property
    def _params_of_format_1(self) -> list[Any]:
        """Those that hold a digest of the user's code, which went into their jobs' names."""
        paths = self.path.glob("jobs/*.pt") if self.version == 1 else ()
        found = {json.dumps(_load_job(path)["params"]) for path in paths}
        return [x for x in map(json.loads, sorted(found)) if x != comparable(x)]

    def _job_path(self, job: Job, params: Any) -> Path:
        parts = [job.seed, job.train, job.scored, job.stop, job.columns]
        parts += [] if job.weights is None else [job.weights]
        return self.path / "jobs" / f"{self._name([params, *describe(parts)], job)}.pt"

    def _replay_path(self, job: Job) -> Path:
        return self.path / "settings" / f"{self._name(describe(job.params), job)}.json"

    def _name(self, description: Any, job: Job) -> str:
        # Unlike objects can have one description. They are then told apart by their order.
        namesakes = self._namesakes.setdefault(name := digest(description), {})
        return f"{name}-{namesakes.setdefault(settings_key(job.params), len(namesakes))}"


def _load_job(path: Path) -> dict[str, Any]:
    try:
        return load_values(path)
    except ValueError as error:
        raise ValueError(f"{error} Delete it to run that job again.") from error


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} was not written by this package.") from error


def _write(values: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        file.write(json.dumps(values, indent=1).encode())
