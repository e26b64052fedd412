"""What the results of all studies share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from overfit_lightning.runners.job import Job, Outcome, RunnerName, last_line
from overfit_lightning.runners.log_names import show_value

# Marks a field that holds models or machinery, which to_dict leaves out.
HELD = {"held": True}


@dataclass(frozen=True)
class Failure:
    """A job that raised. ``error`` is the exception in a line, and ``traceback`` all of it."""

    params: dict[str, Any]
    error: str
    traceback: str = field(repr=False)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StudyResult:
    """``str`` gives a summary.

    Attributes:
        runner: ``"stacked"`` (the fast path), ``"trainer"`` or ``"sklearn"``: what ran most jobs.
        runner_reason: How the fast path ran them, or why it did not.
        failures: The jobs that raised.
    """

    runner: RunnerName
    runner_reason: str
    failures: tuple[Failure, ...]

    def to_dict(self) -> dict[str, Any]:
        """The numbers and text of the result as plain values, without its models."""
        return _plain_fields(self)

    def _summary(self) -> list[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        lines = [*self._summary(), f"Runner: {self.runner} ({self.runner_reason})."]
        if self.failures:
            lines.append(f"{len(self.failures)} failed, the first with {self.failures[0].error}")
        return "\n".join(lines)


def how_it_ran(jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The fields of ``StudyResult``."""
    finished = [outcome for outcome in outcomes if not outcome.error]
    runner = Counter(outcome.runner for outcome in finished).most_common(1)[0][0]
    ways = Counter(outcome.reason for outcome in finished).most_common(3)
    reasons = [f"{count} of {len(finished)} jobs: {reason}" for reason, count in ways]
    failures = [
        Failure(dict(job.params), last_line(outcome.error), outcome.error)
        for job, outcome in zip(jobs, outcomes, strict=True)
        if outcome.error
    ]
    reason = ways[0][0] if len(ways) == 1 else "; ".join(reasons)
    return {"runner": runner, "runner_reason": reason, "failures": tuple(failures)}


def by_row(predictions: np.ndarray, index: pd.Index, classes: np.ndarray) -> pd.DataFrame:
    """A column for each class or output."""
    columns = predictions.reshape(len(index), -1)
    return pd.DataFrame(columns, index, classes if len(classes) == columns.shape[1] else None)


def _plain_fields(result: Any) -> dict[str, Any]:
    names = (own.name for own in fields(result) if not own.metadata.get("held"))
    return {name: _plain(getattr(result, name)) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return _plain(value.reset_index(drop=not any(value.index.names)).to_dict("records"))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if is_dataclass(value) and not isinstance(value, type):
        return _plain_fields(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, bool | int | float | str | None) else show_value(value)
