"""Joins a resumed Lightning run, which gets a new ``version_N`` folder, to its beginning."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from overfit_lightning.curves.history import History
from overfit_lightning.curves.plan import Plan
from overfit_lightning.logs.run import Run
from overfit_lightning.logs.series import stride


def join_resumed(runs: list[Run]) -> list[Run]:
    """Runs come in the order of their versions. One that a later run carries on is dropped."""
    joined: list[Run] = []
    for run in runs:
        found = [(x, n) for x in joined if (n := _checks_before(x, run))]
        # A run that ends at that very point is likelier than one that merely passed it.
        found = [(x, n) for x, n in found if n == len(x.history)] or found
        if len(found) == 1:
            earlier, count = found[0]
            if count == len(earlier.history):
                joined = [x for x in joined if x is not earlier]
            run = _continued(earlier, count, run)
        elif (epochs := run.history.epochs) and epochs[0] > max(stride(np.array(epochs)), 1) + 1:
            note = f"The log starts at epoch {epochs[0]}, so an earlier best would be missing."
            run = replace(run, notes=(*run.notes, note))
        joined.append(run)
    return joined


def _version(run: Run) -> Path | None:
    folders = (run.path, run.path.parent)
    return next((x for x in folders if re.fullmatch(r"version_\d+", x.name)), None)


def _checks_before(earlier: Run, later: Run) -> int:
    """How many checks of ``earlier`` lead up to the first of ``later``; 0 if it did not."""
    one, other = _version(earlier), _version(later)
    if not (one and other and one != other and one.parent == other.parent):
        return 0
    before, after = earlier.history, later.history
    if (earlier.val_column, earlier.train_column) != (later.val_column, later.train_column):
        return 0
    if not (before.steps and after.steps and before.epochs and after.epochs):
        return 0
    count = int(np.searchsorted(before.steps, after.steps[0]))
    if not count:
        return 0
    gap = after.steps[0] - before.steps[count - 1]
    # Lightning counts steps from 0, so a first check at step 49 comes after 50.
    strides = {stride(np.array(x)) for x in ([-1, *before.steps], after.steps)} - {0}
    return count if strides == {gap} and after.epochs[0] >= before.epochs[count - 1] else 0


def _continued(earlier: Run, count: int, later: Run) -> Run:
    before, after = earlier.history.to_dict(), later.history.to_dict()
    lists = {key: before[key][:count] + x for key, x in after.items() if isinstance(x, list)}
    rates = dict(zip(earlier.plan.rate_checks, earlier.plan.rates, strict=False))
    rates = {check: rate for check, rate in rates.items() if check < count}
    rates |= zip((count + x for x in later.plan.rate_checks), later.plan.rates, strict=False)
    source = (_version(earlier) or earlier.path).name
    note = f"Resumed at {later.history.locate(0)}; the {count} checks before are from {source}."
    return replace(
        later,
        history=History.from_dict(after | lists),
        plan=Plan(count + len(later.history), list(rates.values()), list(rates)),
        notes=(*later.notes, note),
    )
