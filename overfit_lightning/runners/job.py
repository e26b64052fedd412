"""One model to fit and score, and what came of it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from overfit_lightning.curves.names import Mode, infer_mode

Rows = np.ndarray
Scores = dict[str, float]
RunnerName = Literal["trainer", "stacked", "sklearn"]

TRAIN, HELD_OUT, TEST = "train", "held_out", "test"


@dataclass(frozen=True, eq=False)
class Job:
    """Settings, a seed and rows.

    Attributes:
        params: The settings, as ``make_model`` and ``Setup`` take them.
        seed: Fixes the first weights, the order of the batches and every other draw.
        train: The rows that the fit may use. They can repeat.
        scored: The sets of rows to score after the fit, by name and in this order.
        stop: Rows for the fit to validate on, if it needs any. Without them it splits ``train``.
        columns: The input columns to keep; all if ``None``.
        targets: Replaces the labels of the whole dataset.
        keeps_model: Whether the outcome holds the fitted model.
        weights: For an estimator, the weight of each training row.
        label: Its part in the study, such as a fold, for the names of logs.
        validates: Whether the fit gets validation rows. The runner settles this.
    """

    params: Mapping[str, Any]
    seed: int
    train: Rows
    scored: Mapping[str, Rows] = field(default_factory=dict)
    stop: Rows | None = None
    columns: np.ndarray | None = None
    targets: np.ndarray | None = None
    keeps_model: bool = True
    weights: np.ndarray | None = None
    label: str = "fit"
    validates: bool = False


@dataclass(frozen=True, eq=False)
class Outcome:
    """A finished or failed job.

    Attributes:
        runner: What fitted it.
        reason: How the fast path ran it, or why it did not.
        scores: Every logged metric, for each of the job's scored sets.
        modes: Which way each is better, where its source says.
        returned: The name of the loss that ``validation_step`` returns, if it does.
        validated: Whether the fit kept rows aside to validate on.
        epochs: The epochs trained; 0 for an estimator.
        size: The numbers that the model fitted: weights, coefficients or leaves; 0 if unknown.
        model: The fitted model, if it is at hand.
        error: The traceback of a job that failed.
    """

    runner: RunnerName
    reason: str = ""
    scores: dict[str, Scores] = field(default_factory=dict)
    modes: dict[str, Mode | None] = field(default_factory=dict)
    returned: str | None = None
    validated: bool = False
    epochs: int = 0
    size: int = 0
    model: Any = None
    error: str | None = None

    def mode_of(self, name: str) -> Mode | None:
        return self.modes.get(name) or infer_mode(name)


@dataclass(frozen=True)
class Watched:
    """The metric that a study goes by."""

    name: str
    mode: Mode

    @property
    def sign(self) -> int:
        """The factor that makes lower values better."""
        return 1 if self.mode == "min" else -1


def settings_key(value: Any) -> Hashable:
    """Equal for the same settings. Objects go by identity, since unlike ones can print alike."""
    if isinstance(value, Mapping):
        return tuple((name, settings_key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *map(settings_key, value)
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


def derive_seed(seed: int, *path: int) -> int:
    """Independent seeds for the parts of one study."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])


def last_line(error: str) -> str:
    """The exception that ends a traceback, with the first line of its message."""
    lines = error.splitlines()
    last_frame = max((n for n, line in enumerate(lines) if line.startswith('  File "')), default=-1)
    return next((line for line in lines[last_frame + 1 :] if not line.startswith(" ")), lines[-1])
