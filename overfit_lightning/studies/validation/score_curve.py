"""What the complexity curve and the learning curve share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.curves.names import Mode
from overfit_lightning.engine.measure.metric_choice import find_metric
from overfit_lightning.report import study_figures
from overfit_lightning.runners.job import HELD_OUT, TRAIN
from overfit_lightning.studies.folds import Folds, Trial, everything_run
from overfit_lightning.studies.information import Information
from overfit_lightning.studies.result import HELD, StudyResult, how_it_ran

_SIDES = {
    "in sample": ("train", "train_low", "train_high"),
    "out of sample": ("held_out", "low", "high"),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScoreCurve(StudyResult):
    """Scores in and out of sample along one axis.

    Attributes:
        monitor: The metric of ``table``.
        mode: Which way it is better.
        tables: For every logged metric, a row for each point: the ``train`` and ``held_out``
            scores with their 95% intervals, the ``gap``, and the model's ``parameters`` in all,
            per training row and per case of the rarest class.
        no_information_rate: The accuracy of always naming the commonest class, if there are any.
        baselines: Each metric's value for a constant prediction, where that is known.
    """

    monitor: str
    mode: Mode
    tables: dict[str, pd.DataFrame]
    no_information_rate: float | None
    baselines: dict[str, float | None]
    values: list[Any] = field(metadata=HELD)

    @property
    def table(self) -> pd.DataFrame:
        return self.tables[self.monitor]

    def _draw(self, title: str, metric: str | None, marked: tuple[int, str] | None) -> Figure:
        metric = find_metric(metric or self.monitor, list(self.tables)) or metric or ""
        require_choice("metric", metric, *self.tables)
        table, baseline = self.tables[metric], self.baselines[metric]
        return study_figures.plot_curve(
            title,
            table.index.name,
            self.values,
            metric,
            {label: table[list(columns)].to_numpy().T for label, columns in _SIDES.items()},
            marked=marked,
            baseline=None if baseline is None else (baseline, "no information"),
        )

    def _table_lines(self) -> list[str]:
        shown = self.table[["train", "held_out", "low", "high", "gap"]]
        lines = [shown.to_string(float_format="{:.4g}".format)]
        if (baseline := self.baselines[self.monitor]) is not None:
            lines.append(f"With no information, {self.monitor} would be {baseline:.4g}.")
        return lines


def curve_fields(
    folds: Folds, trials: Sequence[Trial], axis: str, values: list[Any]
) -> dict[str, Any]:
    """The fields of ``ScoreCurve``."""
    runner, (jobs, outcomes) = folds.runner, everything_run(trials)
    job, outcome = next(pair for pair in zip(jobs, outcomes, strict=True) if not pair[1].error)
    information, ratios = Information(runner, job), []
    for trial in trials:
        pairs = zip(trial.jobs, trial.outcomes, strict=True)
        rows = np.mean([len(runner.setup.fit_rows(x, done.validated)[0]) for x, done in pairs])
        sizes = [done.size for done in trial.outcomes if not done.error]
        ratios.append(information.ratios(float(np.mean(sizes or 0)), float(rows)))
    index = pd.Index(values, object if None in values else None, name=axis, tupleize_cols=False)
    tables = {}
    for name in outcome.scores[HELD_OUT]:
        scores = [(*folds.estimate(x, name, TRAIN), *folds.estimate(x, name)) for x in trials]
        table = pd.DataFrame(scores, columns=[x for side in _SIDES.values() for x in side])
        table["gap"] = folds.sign_of(name, outcome) * (table["held_out"] - table["train"])
        tables[name] = table.join(pd.DataFrame(ratios)).set_axis(index)
    return {
        "monitor": runner.watched.name,
        "mode": runner.watched.mode,
        "tables": tables,
        "no_information_rate": information.no_information_rate,
        "baselines": {name: information.baseline(name) for name in tables},
        "values": values,
        **how_it_ran(jobs, outcomes),
    }
