"""The record of a run: one training and one validation value per validation check."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.curves.names import Mode

Values = TypeVar("Values", float, np.ndarray)
TrainSource = Literal["clean", "running", "recorded"]
_COLUMNS = ("train", "val", "running", "rates", "steps", "epochs")


class Check(NamedTuple):
    """One validation check. The fields are the columns of a :class:`History`."""

    train: float
    val: float
    running: float
    step: int | None = None
    epoch: int | None = None
    rate: float = math.nan

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.val) and not math.isinf(self.running)


class History:
    """Training and validation values of one metric, a pair for each validation check.

    A validation value that is not finite means that the run diverged there, as does an
    infinite running loss; such a check is never the best. A training value of NaN or ``None``
    is merely unknown.

    Args:
        train: The metric on training data. Leave it out if there is none.
        val: The metric on validation data.
        steps: The optimiser steps taken before each check.
        epochs: The epoch of each check, counted from 0.
        running: The mean loss of the training steps since the check before. Rules read the
            optimiser's progress from it. It defaults to ``train``, negated if ``mode="max"``.
        rates: The learning rate that led up to each check.
        mode: Whether lower (``"min"``) or higher (``"max"``) values are better.
        name: The metric's name, for messages.
        train_source: ``"clean"`` if ``train`` was measured in eval mode with the validated
            weights, ``"running"`` if it is a mean over training steps, else ``"recorded"``.

    Example:
        >>> history = History(train=[1.0, 0.5, 0.25], val=[1.0, 0.75, 1.0])
        >>> history.best_index, history.gap
        (1, [0.0, 0.25, 0.75])
    """

    def __init__(
        self,
        train: Iterable[float | None] | None = None,
        val: Iterable[float] = (),
        *,
        steps: Iterable[int] | None = None,
        epochs: Iterable[int] | None = None,
        running: Iterable[float | None] | None = None,
        rates: Iterable[float | None] | None = None,
        mode: Mode = "min",
        name: str = "validation",
        train_source: TrainSource = "recorded",
    ) -> None:
        require_choice("mode", mode, "min", "max")
        require_choice("train_source", train_source, "clean", "running", "recorded")
        self.mode, self.name, self.train_source = mode, name, train_source
        self.val = _numbers("val", val)
        self.train = _numbers("train", train) or [math.nan] * len(self.val)
        self.running = _numbers("running", running) or [self.sign * x for x in self.train]
        self.rates = _numbers("rates", rates) or [math.nan] * len(self.val)
        self.steps = [int(step) for step in _numbers("steps", steps)]
        self.epochs = [int(epoch) for epoch in _numbers("epochs", epochs)]
        for column in _COLUMNS:
            if (length := len(getattr(self, column))) not in (0, len(self.val)):
                raise ValueError(
                    f"`{column}` has {length} values and `val` has {len(self.val)}. "
                    "Give one value for each validation check."
                )
        self.best_index: int | None = None
        for index in range(len(self)):
            self._consider_for_best(index)

    def __len__(self) -> int:
        return len(self.val)

    def __eq__(self, other: object) -> bool:
        # Through repr, so that NaN equals NaN.
        return isinstance(other, History) and repr(self.to_dict()) == repr(other.to_dict())

    def __repr__(self) -> str:
        return f"History({self.name!r}, {len(self)} checks, best_index={self.best_index})"

    @property
    def sign(self) -> int:
        """The factor that makes lower values better."""
        return 1 if self.mode == "min" else -1

    @property
    def best_value(self) -> float | None:
        return None if self.best_index is None else self.val[self.best_index]

    @property
    def best_epoch(self) -> int | None:
        return self.epochs[self.best_index] if self.epochs and self.best_index is not None else None

    @property
    def gap(self) -> list[float]:
        """How much worse each check was on validation than on training data."""
        return [self.gap_at(index) for index in range(len(self))]

    @property
    def relative_gap(self) -> list[float]:
        """The gap as a share of the larger magnitude of its two sides."""
        return [self.relative_gap_at(index) for index in range(len(self))]

    def gap_at(self, index: int) -> float:
        return self.sign * (self.val[index] - self.train[index]) + 0.0

    def relative_gap_at(self, index: int) -> float:
        return self.gap_at(index) / (max(abs(self.val[index]), abs(self.train[index])) or 1.0)

    def is_finite_at(self, index: int) -> bool:
        return math.isfinite(self.val[index]) and not math.isinf(self.running[index])

    def check_at(self, index: int) -> Check:
        step = self.steps[index] if self.steps else None
        epoch = self.epochs[index] if self.epochs else None
        sides = self.train[index], self.val[index], self.running[index]
        return Check(*sides, step, epoch, self.rates[index])

    def locate(self, index: int) -> str:
        """Words for where a check lies in the run, such as ``"epoch 7"``."""
        if not self.epochs:
            return f"check {index}"
        epoch = self.epochs[index]
        shares_epoch = self.epochs[max(index - 1, 0) : index + 2].count(epoch) > 1
        step = f", step {self.steps[index]}" if shares_epoch and self.steps else ""
        return f"epoch {epoch}{step}"

    def append(self, check: Check) -> None:
        self.train.append(check.train)
        self.val.append(check.val)
        self.running.append(check.running)
        self.rates.append(check.rate)
        if check.step is not None:
            self.steps.append(check.step)
        if check.epoch is not None:
            self.epochs.append(check.epoch)
        self._consider_for_best(len(self) - 1)

    def drop_best(self) -> None:
        """Let only the checks that are appended from now on be the best."""
        self.best_index = None

    def emptied(self) -> "History":
        """A history of the same metric with no checks."""
        return History(mode=self.mode, name=self.name, train_source=self.train_source)

    def until(self, index: int) -> "History":
        """A history that ends with this check."""
        shorter = self.emptied()
        for column in _COLUMNS:
            setattr(shorter, column, getattr(self, column)[: index + 1])
        values = self.sign * np.array(shorter.val)
        values[~np.isfinite(values) | np.isinf(shorter.running)] = math.inf
        shorter.best_index = int(values.argmin()) if values.min() < math.inf else None
        return shorter

    def to_dict(self) -> dict[str, Any]:
        labels = {"mode": self.mode, "name": self.name, "train_source": self.train_source}
        return {column: list(getattr(self, column)) for column in _COLUMNS} | labels

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "History":
        return cls(**fields)

    def _consider_for_best(self, index: int) -> None:
        best = self.best_value
        improves = best is None or self.sign * self.val[index] < self.sign * best
        if improves and self.is_finite_at(index):
            self.best_index = index


def as_loss(value: Values, mode: Mode, typical: float) -> Values:
    """A score as its distance from perfect, taken as 1, or as 100 if ``typical`` is over 1."""
    return value if mode == "min" else (1 if typical <= 1 else 100) - value


def require_history(history: object) -> None:
    if not isinstance(history, History):
        raise TypeError(
            f"Expected a History, got {type(history).__name__}. "
            "Build one with History(train=[...], val=[...])."
        )


def _numbers(name: str, values: Iterable[Any] | None) -> list[float]:
    try:
        if hasattr(values, "tolist"):  # reading a tensor number by number is slow
            values = values.tolist()  # type: ignore[union-attr]
        return [] if values is None else [math.nan if x is None else float(x) for x in values]
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a flat sequence of numbers: {error}.") from error
