"""Turns a table into runs: each validation check with the training that led up to it."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from overfit_lightning.curves.history import Check, History
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.trend import MIN_CHECKS
from overfit_lightning.logs import columns
from overfit_lightning.logs.columns import Choice
from overfit_lightning.logs.errors import LogError
from overfit_lightning.logs.run import Run
from overfit_lightning.logs.series import Series, join, series_of, split_runs, stride
from overfit_lightning.logs.table import Points, Table

_NOTHING = Series(*[np.empty(0)] * 4)


class _Stage:
    """The checks of one fit, with the other columns' values for each."""

    def __init__(self, val: Series, others: dict[str, Series], choice: Choice) -> None:
        train = others["train"]
        self.notes = []
        if _ends_with_summary(val, train, choice):
            val = val[:-1]
            self.notes.append("Left out a closing evaluation, made after training had ended.")
        self.val = val
        self.sides = {name: _at_checks(val, series) for name, series in others.items()}
        self.breakdown = None
        has_broken = len(train) and np.isfinite(train.values).any()
        if has_broken and not np.isfinite(train.values[-1]) and np.isfinite(val.values[-1]):
            step, epoch = (_whole(x[-1:]) or [None] for x in (train.steps, train.epochs))
            self.breakdown = Check(math.nan, math.nan, math.inf, step[0], epoch[0])

    def leads_into(self, later: "_Stage", choice: Choice) -> bool:
        """Whether the next fit goes on with this model, as in fine-tuning by stages."""
        sign = 1 if choice.mode == "min" else -1
        first, last = sign * self.sides["train"][[0, -1]]
        setback = sign * later.sides["train"][0] - last
        if len(self.val) < MIN_CHECKS:
            return -0.25 * abs(last) < setback < 0
        # A new model would give back nearly all that this one had gained.
        return first - last > 0.2 * abs(first) and abs(setback) < 0.1 * (first - last)

    def extend(self, later: "_Stage") -> None:
        note = (
            f"The count starts again at check {len(self.val)} while the training loss carries on, "
            "so that was taken as a new stage of the same run."
        )
        self.val = join([self.val, later.val])
        self.sides = {name: np.append(x, later.sides[name]) for name, x in self.sides.items()}
        self.breakdown, self.notes = later.breakdown, [*self.notes, note, *later.notes]


def runs_in(table: Table, label: str, curves: dict[str, Points], path: Path) -> Iterator[Run]:
    """The runs in one of a table's sheets."""
    found = [name for name in table.found if not name.upper().endswith(("__MIN", "__MAX"))]
    found = list(dict.fromkeys(found + list(curves) * (not label)))
    counts = {
        name: len(points.rows)
        for name, points in curves.items()
        if (len(points.rows) or points.fault) and table.request.is_curve(name)
    }
    choice = columns.choose_columns(counts, found, table.request)
    stages = _stages(table, curves, choice)
    for number, stage in enumerate(stages, 1):
        part = ", ".join(filter(None, [label, f"run {number}" * (len(stages) > 1)]))
        yield _as_run(stage, choice, table, path, part)


def _stages(table: Table, curves: dict[str, Points], choice: Choice) -> list[_Stage]:
    val = _per_check(series_of(table, [curves[name] for name in choice.val]), table)
    if columns.is_ultralytics(table.found) and choice.mode == "min":
        val = val[val.values != 0]  # what it writes for an epoch without validation
    if not len(val):
        raise LogError(f"{'+'.join(choice.val)} has no values yet.")
    fits = split_runs(val, table.headers)
    rates = [name for name, x in curves.items() if columns.is_rate(name) and not x.fault]
    sides = {"train": choice.train, "running": choice.running, "rate": rates[:1]}
    others = {
        side: _for_each_fit(fits, table, [curves[name] for name in names])
        for side, names in sides.items()
    }
    stages: list[_Stage] = []
    for index, fit in enumerate(fits):
        if stages and len(fit) == 1 and choice.train and not len(others["train"][index]):
            continue  # another Trainer validated the finished model
        stage = _Stage(fit, {side: each[index] for side, each in others.items()}, choice)
        if stages and stages[-1].leads_into(stage, choice):
            stages[-1].extend(stage)
        else:
            stages.append(stage)
    return stages


def _as_run(stage: _Stage, choice: Choice, table: Table, path: Path, part: str) -> Run:
    val, rates = stage.val, stage.sides["rate"]
    steps, epochs = _whole(val.steps), _whole(val.epochs)
    if table.format == "TensorBoard" and not epochs and stride(val.steps) == 1 and steps[0] <= 1:
        epochs = steps  # Ultralytics and many scripts file each value under its epoch
    train = stage.sides["train"].tolist()
    # As History's default, but with the floats shared, which counts in a long log.
    running = train if choice.mode == "min" else None
    if np.isfinite(stage.sides["running"]).any():
        running = stage.sides["running"].tolist()
    history = History(
        train,
        val.values,
        steps=steps,
        epochs=epochs,
        running=running,
        rates=rates if np.isfinite(rates).any() else None,
        mode=choice.mode,
        name="+".join(choice.val),
        train_source=choice.train_source,
    )
    known = np.flatnonzero(np.isfinite(rates))
    return Run(
        name=path.name,
        path=path,
        format=table.format,
        history=history,
        train_column="+".join(choice.train) or None,
        plan=Plan(len(val), array("d", rates[known].tobytes()), array("q", known.tobytes())),
        notes=tuple(dict.fromkeys([*table.notes, *choice.notes, *stage.notes])),
        part=part,
        breakdown=stage.breakdown,
    )


def _whole(counter: np.ndarray) -> array:
    """Hugging Face's epochs have fractions: 2.4 lies in the third, and 3.01 is its end."""
    if np.isnan(counter).any():
        return array("q")
    nearest = np.rint(counter)
    is_at_ends = np.abs(counter - nearest).max() < 0.1 and nearest[counter > 0].all()
    return array("q", (nearest if is_at_ends else np.ceil(counter)).astype(np.int64).tobytes())


def _per_check(val: Series, table: Table) -> Series:
    """Average the bursts that Lightning writes for a value logged with ``on_epoch=False``."""
    if val.has_epochs or np.isnan(table.epochs).all() or stride(val.steps) != 1:
        return val
    starts = np.flatnonzero(np.diff(val.rows, prepend=-2) > 1)
    sizes = np.diff(starts)
    if not len(sizes) or sizes.min() != sizes.max() or sizes[0] == 1:
        return val
    means = val.averaged(starts)
    return replace(means, steps=means.epochs)


def _for_each_fit(fits: list[Series], table: Table, parts: list[Points]) -> list[Series]:
    """Another column, cut into the stretch that belongs with each fit's checks."""
    series = series_of(table, parts) if parts else _NOTHING
    if not len(series):
        return [_NOTHING] * len(fits)
    runs = split_runs(series, table.headers)
    if len(runs) == len(fits):
        return runs
    starts = [run.rows.min() for run in runs]
    latest = np.searchsorted(starts, [fit.rows.max() for fit in fits], side="right") - 1
    # A stretch that an earlier fit has taken says nothing about a later one.
    is_new = np.diff(latest, prepend=-1) > 0
    return [runs[at] if new else _NOTHING for at, new in zip(latest, is_new, strict=True)]


def _at_checks(val: Series, other: Series) -> np.ndarray:
    """For each check, that epoch's value of ``other``, or its mean since the check before."""
    other = other[np.isfinite(other.values)]
    result = np.full(len(val), np.nan)
    if not len(other):
        return result
    by_epoch = all(x.has_epochs and (np.diff(x.epochs) > 0).all() for x in (val, other))
    by_epoch = by_epoch and not (val.epochs % 1).any() and not (other.epochs % 1).any()
    if by_epoch:
        checks, times = val.epochs, other.epochs
    elif _share_steps(val, other):
        checks, times = val.steps, other.steps
    else:
        checks, times = val.rows, other.rows
    owners = np.searchsorted(checks, times)
    if by_epoch:
        is_last = (np.diff(owners, append=len(val)) > 0) & (owners < len(val))
        result[owners[is_last]] = other.values[is_last]
        return result
    counts = np.bincount(owners, minlength=len(val))[: len(val)]
    sums = np.bincount(owners, other.values, minlength=len(val))[: len(val)]
    return np.divide(sums, counts, out=result, where=counts > 0)


def _share_steps(one: Series, other: Series) -> bool:
    """False where a script counts one curve in batches, and the other in epochs."""
    if not (one.has_steps and other.has_steps) or not (np.diff(one.steps) > 0).all():
        return False
    written_apart = one.rows[0] > other.rows[-1] or other.rows[0] > one.rows[-1]
    # Compared at one moment, since either curve may have ended before the other.
    meanwhile = other.steps[max(int(np.searchsorted(other.rows, one.rows[-1], "right")) - 1, 0)]
    slack = max(stride(one.steps), stride(other.steps), 1)
    return bool(written_apart or abs(one.steps[-1] - meanwhile) <= 2 * slack + 0.2 * one.steps[-1])


def _ends_with_summary(val: Series, train: Series, choice: Choice) -> bool:
    """Whether the last value is from ``trainer.validate()`` or ``evaluate()``, after the fit."""
    if len(val) < 3 or not val.has_steps:
        return False
    usual, last = stride(val.steps[:-1]), val.steps[-1] - val.steps[-2]
    is_untrained = not (train.steps > val.steps[-2]).any()
    is_unchanged = len(train) > 0 and val.values[-1] == val.values[-2] != val.values[-3]
    if is_untrained and last <= 1 and (usual > 1 or is_unchanged):
        return True
    earlier = val.values[:-1][np.isfinite(val.values[:-1])]
    best = (np.min if choice.mode == "min" else np.max)(earlier) if len(earlier) else math.nan
    is_out_of_turn = last < 0.9 * usual or (is_untrained and len(train) >= len(val) - 1)
    return bool(is_out_of_turn and math.isclose(val.values[-1], best, rel_tol=1e-7))
