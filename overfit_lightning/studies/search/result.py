"""What a search found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from overfit_lightning.curves.names import Mode
from overfit_lightning.report import study_figures
from overfit_lightning.runners.job import TRAIN, Job, Outcome, Rows, last_line
from overfit_lightning.runners.log_names import show_params
from overfit_lightning.scoring.intervals import Estimate
from overfit_lightning.studies.folds import Folds, Trial
from overfit_lightning.studies.result import HELD, StudyResult
from overfit_lightning.studies.validation.cross_validation import CrossValidation

_COLUMNS = ("mean", "low", "high", "train", "gap", "folds", "status", "error")
_MOST_SHOWN, _MOST_DRAWN = 10, 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Search(StudyResult):
    """The settings tried, the winner and the final model.

    Attributes:
        monitor: The metric that the scores are of.
        mode: Which way it is better.
        results: A row for each setting, in the order tried: its held-out ``mean`` with the
            interval's ``low`` and ``high``, its ``train`` score and ``gap``, the ``folds`` that
            it ran, and its ``status``: complete, pruned, diverged or failed.
        best_index: The winner's row.
        best_params: Its settings.
        best_score: Its held-out mean, which having won makes too good.
        corrected_score: What to expect of the winner: each fold's score under the setting that
            the other folds choose.
        corrected_interval: A 95% interval for that.
        cv: The winner's cross-validation. Its fold models are fitted again when first used.
        refit_rows: The rows that trained the final model.
        refit_holdout: The rows that its callbacks validated on instead, if they needed any.
        test_rows: The test rows: of the test set if one was given, and otherwise of the dataset.
        test_scores: Every logged metric of the final model on them.
    """

    monitor: str
    mode: Mode
    results: pd.DataFrame
    best_index: int
    best_params: dict[str, Any]
    best_score: float
    corrected_score: float
    corrected_interval: tuple[float, float]
    cv: CrossValidation
    refit_rows: Rows | None = field(metadata=HELD)
    refit_holdout: Rows | None
    test_rows: Rows | None
    test_scores: dict[str, float]
    final: tuple[Job, Outcome] | None = field(metadata=HELD)
    labels: list[str] = field(metadata=HELD)

    @cached_property
    def best_model(self) -> Any:
        """The final model, on the CPU; ``None`` with ``refit=False``."""
        if self.final is None:
            return None
        return self.cv.predictor.runner.with_models([self.final[0]], [self.final[1]])[0].model

    @property
    def test_score(self) -> float | None:
        return self.test_scores.get(self.monitor)

    @property
    def table(self) -> pd.DataFrame:
        """``results``, the best first."""
        sign = 1 if self.mode == "min" else -1
        order = np.lexsort((sign * self.results["mean"], self.results["status"] != "complete"))
        return self.results.iloc[order]

    def plot(self) -> Figure:
        """The best settings' held-out scores with their intervals, and their training scores."""
        shown = self.table[self.table["mean"].notna()].head(_MOST_DRAWN)
        labels = [self.labels[index] for index in shown.index]
        corrected = Estimate(self.corrected_score, *self.corrected_interval)
        winner = shown.index == self.best_index
        return study_figures.plot_settings(self.monitor, labels, shown, winner, corrected)

    def _summary(self) -> list[str]:
        shown = self.table.drop(columns="error").head(_MOST_SHOWN)
        lines = [
            f"Winner of {len(self.results)} settings: {show_params(self.best_params)}",
            f"{self.monitor} {self.best_score:.4g}; corrected for having won, "
            f"{Estimate(self.corrected_score, *self.corrected_interval)}",
            shown.to_string(float_format="{:.4g}".format),
        ]
        if self.refit_rows is not None:
            kept = self.refit_holdout
            aside = "" if kept is None else f", and validated on {len(kept)} others"
            lines.append(f"The final model trained on {len(self.refit_rows)} rows{aside}.")
        if self.test_rows is not None:
            scores = ", ".join(f"{name} {value:.4g}" for name, value in self.test_scores.items())
            lines.append(f"On {len(self.test_rows)} test rows: {scores}.")
        return lines


def tabulate(folds: Folds, trials: Sequence[Trial]) -> pd.DataFrame:
    watched, rows = folds.runner.watched, []
    for trial in trials:
        mean, low, high = folds.estimate(trial, watched.name)
        train = folds.estimate(trial, watched.name, TRAIN).mean
        status = "complete" if len(trial.outcomes) == len(folds) else "pruned"
        status = "failed" if trial.error else status if np.isfinite(mean) else "diverged"
        error = last_line(trial.error) if trial.error else ""
        gap = watched.sign * (mean - train)
        rows.append((mean, low, high, train, gap, len(trial.outcomes), status, error))
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    settings = {}
    for name in names:
        values = [trial.params.get(name, np.nan) for trial in trials]
        # Left to itself, pandas would turn a depth of None into NaN, and the others into floats.
        column = pd.Series(values, dtype=object if any(x is None for x in values) else None)
        settings[f"param_{name}" if name in _COLUMNS else name] = column
    return pd.DataFrame(settings).join(pd.DataFrame(rows, columns=_COLUMNS))
