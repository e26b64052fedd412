"""What every reader makes of its format: sparse numeric columns over numbered rows."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from overfit_lightning.curves import names
from overfit_lightning.logs import columns
from overfit_lightning.logs.cells import to_number
from overfit_lightning.logs.columns import Request, plain, respell
from overfit_lightning.logs.errors import LogError

MAX_RUNS = 1000
_COUNTERS = {*columns.EPOCH_NAMES, *columns.STEP_NAMES, *columns.ROW_NAMES}


class Points(NamedTuple):
    """A column's values and the rows that hold them. ``fault`` says why it cannot be used."""

    rows: np.ndarray
    values: np.ndarray
    fault: str | None = None


@dataclass
class Column:
    """Collects one column. A column of labels holds the index of each row's label."""

    name: str
    labels: dict[str, int] | None = None
    rows: array = field(default_factory=lambda: array("I"))
    values: array = field(default_factory=lambda: array("d"))
    fault: str | None = None

    def add(self, row: int, value: float) -> None:
        self.rows.append(row)
        self.values.append(value)

    def add_text(self, row: int, text: str, where: str, mark: str = ".") -> None:
        if self.labels is not None:
            if len(self.labels) <= MAX_RUNS and (label := text.strip()):
                self.add(row, self.labels.setdefault(label, len(self.labels)))
            return
        try:
            if (value := to_number(text, mark)) is not None:
                self.add(row, value)
        except ValueError:
            self.fault = self.fault or f"{where}: {text[:40]!r} in {self.name} is not a number."

    def points(self) -> Points:
        return Points(np.asarray(self.rows), np.asarray(self.values), self.fault)


class Table:
    """A log's columns. Only those that may be needed keep their values, to save memory.

    Attributes:
        found: Every column by name; ``None`` where the values are not kept.
        length: The number of rows.
        headers: The rows at which a header was written again.
        notes: What a reader should be told about the file.
        damage: Likewise, where records in the middle of it were lost.
    """

    def __init__(self, format: str, request: Request) -> None:
        self.format, self.request = format, request
        self.found: dict[str, Column | None] = {}
        self.length = 0
        self.headers: list[int] = []
        self.notes: list[str] = []
        self.damage: list[str] = []

    def column(self, name: str) -> Column | None:
        if name not in self.found:
            is_label = plain(name) in (*columns.RUN_NAMES, *columns.SPLIT_NAMES)
            is_kept = is_label or is_counter(name) or columns.is_rate(name)
            is_kept = is_kept or self.request.is_curve(name)
            self.found[name] = Column(name, {} if is_label else None) if is_kept else None
        return self.found[name]

    def add_record(self, record: dict[str, Any]) -> None:
        """Add a row from JSON. Nested objects give names such as ``val/loss``."""
        self._add_fields(record, "")
        self.length += 1

    @cached_property
    def epochs(self) -> np.ndarray:
        """Each row's own epoch, or NaN."""
        has_steps = not np.isnan(self.steps).all()
        return self._counter(columns.EPOCH_NAMES + columns.ROW_NAMES * (not has_steps))

    @cached_property
    def steps(self) -> np.ndarray:
        """Each row's own step, or NaN."""
        return self._counter(columns.STEP_NAMES)

    def spread(self, column: Column) -> np.ndarray:
        """A column's value in each row, or NaN."""
        spread = np.full(self.length, np.nan)
        spread[np.asarray(column.rows)] = column.values
        return spread

    def sheets(self) -> Iterator[tuple[str, dict[str, Points]]]:
        """The curves of each run that the table names, or of its one nameless run."""
        curves = {
            name: column.points()
            for name, column in self.found.items()
            if column and column.labels is None and not is_counter(name)
        }
        curves = self._named_by_split(curves)
        if any(name.upper().endswith("__MIN") for name in self.found):
            yield from _runs_in_names(curves).items()
            return
        labels = [x for x in self._matching(columns.RUN_NAMES) if len(x.labels or ()) > 1]
        if not labels:
            yield "", curves
            return
        codes = np.column_stack([filled(self.spread(column)) for column in labels])
        kinds, kind_of_row = np.unique(codes, axis=0, return_inverse=True)
        require_few_runs(len(kinds))
        for index, kind in enumerate(kinds.astype(int)):
            words = (
                f"{x.name} {list(x.labels or ())[i]}" for x, i in zip(labels, kind, strict=True)
            )
            rows = kind_of_row.ravel() == index
            yield ", ".join(words), {name: _within(x, rows) for name, x in curves.items()}

    def _add_fields(self, record: dict[str, Any], prefix: str) -> None:
        for key, value in record.items():
            if type(value) is dict:
                self._add_fields(value, f"{prefix}{key}/")
            elif (column := self.column(prefix + key)) is None or value is None:
                continue
            elif type(value) in (float, int) and column.labels is None:
                column.add(self.length, value)
            else:
                column.add_text(self.length, str(value), f"record {self.length + 1}")

    def _matching(self, spellings: Sequence[str]) -> list[Column]:
        kept = [x for x in self.found.values() if x and x.rows and plain(x.name) in spellings]
        return sorted(kept, key=lambda column: spellings.index(plain(column.name)))

    def _counter(self, spellings: Sequence[str]) -> np.ndarray:
        spread = self.spread(next(iter(self._matching(spellings)), Column("")))
        return np.where(np.isfinite(spread), spread, np.nan)

    def _named_by_split(self, curves: dict[str, Points]) -> dict[str, Points]:
        """A ``loss`` beside a ``phase`` column becomes ``train/loss`` and ``val/loss``."""
        for column in self._matching(columns.SPLIT_NAMES):
            labels = column.labels or {}
            splits = {
                label: code for label, code in labels.items() if names.split_of(respell(label))
            }
            shared = [x for x in curves if not (names.split_of(respell(x)) or columns.is_rate(x))]
            if splits and shared:
                codes = self.spread(column)
                parted = {
                    f"{label}/{name}": _within(curves[name], codes == code)
                    for name in shared
                    for label, code in splits.items()
                }
                return {name: x for name, x in curves.items() if name not in shared} | parted
        return curves


def is_counter(name: str) -> bool:
    return plain(name) in _COUNTERS


def require_few_runs(count: int) -> None:
    if count > MAX_RUNS:
        raise LogError(f"it holds more than {MAX_RUNS:,} runs, which is the limit for one log.")


def filled(values: np.ndarray) -> np.ndarray:
    """Each NaN replaced by the value before it, or at the start by the first value."""
    known = ~np.isnan(values)
    if known.all() or not known.any():
        return values
    return values[np.maximum.accumulate(np.where(known, np.arange(len(values)), known.argmax()))]


def _within(points: Points, rows: np.ndarray) -> Points:
    keep = rows[points.rows]
    return Points(points.rows[keep], points.values[keep], points.fault)


def _runs_in_names(curves: dict[str, Points]) -> dict[str, dict[str, Points]]:
    """Weights & Biases exports a chart with columns named ``<run> - <metric>``."""
    runs: dict[str, dict[str, Points]] = {}
    for name, points in curves.items():
        if not name.upper().endswith(("__MIN", "__MAX")):
            run, _, metric = name.rpartition(" - ")
            runs.setdefault(run, {})[metric] = points
    return runs or {"": {}}
