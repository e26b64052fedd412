"""One column through time, and how its counters tell resumed runs from new ones."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import numpy as np

from overfit_lightning.logs.errors import LogError
from overfit_lightning.logs.table import Points, Table, filled, require_few_runs


@dataclass(frozen=True)
class Series:
    """Values in the order written. ``steps`` or ``epochs`` is all NaN if the log has none."""

    rows: np.ndarray
    values: np.ndarray
    steps: np.ndarray
    epochs: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | np.ndarray) -> "Series":
        return Series(*(array[which] for array in vars(self).values()))

    @property
    def has_steps(self) -> bool:
        return not np.isnan(self.steps).all()

    @property
    def has_epochs(self) -> bool:
        return not np.isnan(self.epochs).all()

    @property
    def clock(self) -> np.ndarray:
        """The finest counter that there is."""
        return self.steps if self.has_steps else self.epochs

    def averaged(self, starts: np.ndarray) -> "Series":
        """One point for each group of points, given the index at which each group starts."""
        sizes = np.diff(starts, append=len(self))
        means = np.add.reduceat(self.values, starts) / sizes
        return replace(self[starts + sizes - 1], values=means)


def join(parts: list[Series]) -> Series:
    return Series(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def stride(counter: np.ndarray) -> float:
    """A counter's usual advance from one point to the next; 0 if it never advances."""
    advances = np.diff(counter)
    return float(np.median(advances[advances > 0])) if (advances > 0).any() else 0.0


def series_of(table: Table, parts: list[Points]) -> Series:
    """The sum of some columns, over the rows that have them all."""
    if fault := next((part.fault for part in parts if part.fault), None):
        raise LogError(fault)
    rows = reduce(np.intersect1d, (part.rows for part in parts)).astype(int)
    values = np.sum([part.values[np.searchsorted(part.rows, rows)] for part in parts], axis=0)
    series = Series(rows, values, table.steps[rows], table.epochs[rows])
    known = np.flatnonzero(~np.isnan(values))
    if len(known) > 2 and np.diff(known).min() > 1:  # NaN stands for an empty cell
        series = series[known]
    is_counted = ~(np.isnan(series.steps) & np.isnan(series.epochs))
    if is_counted[:-1].all() and len(series) > 2 and not is_counted[-1]:  # a line of totals
        series = series[:-1]
    steps, epochs = filled(series.steps), filled(series.epochs)
    if ((np.diff(epochs) > 0) & (np.diff(steps) <= 0)).sum() > 0.5 * (np.diff(epochs) > 0).sum():
        steps = np.full(len(series), np.nan)  # they start again with each epoch
    return replace(series, steps=steps, epochs=epochs)


def split_runs(series: Series, headers: list[int]) -> list[Series]:
    """Cut where the counter starts again. Where it only goes back, a resume replaces the rest."""
    if not (series.has_steps or series.has_epochs):
        cuts = np.unique([0, *np.searchsorted(series.rows, headers), len(series)])
        if len(cuts) > len(series):  # the header is written again for every row
            return [series]
        require_few_runs(len(cuts) - 1)
        return [series[start:end] for start, end in pairwise(cuts)]
    if len(series) > 2 and (np.diff(series.clock) < 0).all():  # sorted with the latest first
        return [series[::-1]]
    is_repeat = _repeats(series, headers)
    is_usual = is_repeat.sum() > 0.4 * len(is_repeat)
    if is_usual and series.has_steps and not is_repeat.all():  # each batch's value, at one step
        series = series.averaged(np.flatnonzero(~np.append(False, is_repeat)))
    elif not is_usual:
        # A value written again replaces the earlier one, except where a run begins or ends.
        is_inside = (series.clock > series.clock[0]) & (series.clock != series.clock[-1])
        series = series[~(np.append(is_repeat, False) & is_inside)]
    goes_on = (np.diff(series.clock) > 0) | (_repeats(series, headers) & is_usual)
    cuts = np.flatnonzero(~goes_on) + 1
    require_few_runs(len(cuts))
    runs: list[Series] = []
    for start, end in pairwise([0, *cuts, len(series)]):
        part = series[start:end]
        if runs and len(part) == 1 and _is_afterword(part, runs[-1], is_last=end == len(series)):
            continue
        if not runs or _starts_afresh(part.clock, runs[-1].clock[0]):
            runs.append(part)
        else:
            runs[-1] = join([runs[-1][runs[-1].clock < part.clock[0]], part])
    return runs


def _repeats(series: Series, headers: list[int]) -> np.ndarray:
    """Whether the counter stands still from each point to the next, with no header between."""
    blocks = np.searchsorted(headers, series.rows, side="right")
    return (np.diff(series.clock) == 0) & (np.diff(blocks) == 0)


def _starts_afresh(counter: np.ndarray, earlier_start: float) -> bool:
    """Whether a counter begins where a run begins, and not at a checkpoint."""
    return counter[0] <= earlier_start or 1 < stride(counter) >= counter[0]


def _is_afterword(point: Series, run: Series, *, is_last: bool) -> bool:
    """Whether a lone point scores or repeats an earlier check, after the run was over."""
    if len(run) < 2:
        return False
    is_repeat = point.values[0] in run.values
    when = point.clock[0]
    return is_repeat or when == run.clock[-1] or (is_last and when > run.clock[0])
