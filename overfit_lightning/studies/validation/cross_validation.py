"""``cross_validate`` and its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any, Unpack

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from overfit_lightning.curves.names import Mode
from overfit_lightning.report import study_figures
from overfit_lightning.runners.job import HELD_OUT, TRAIN, Outcome, Rows
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.runners.outputs import OutputKind, TaskKind
from overfit_lightning.runners.predict import Predict
from overfit_lightning.scoring.intervals import Estimate
from overfit_lightning.studies.ensembles.ensemble import Combine, Ensemble
from overfit_lightning.studies.folds import Folds, Trial, follow_folds
from overfit_lightning.studies.hparams import write_hparams
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.predictions import RowMeans, StudyPredictor
from overfit_lightning.studies.result import HELD, StudyResult, by_row, how_it_ran


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CrossValidation(StudyResult):
    """The scores of one setting on each fold.

    Attributes:
        monitor: The metric that ``scores`` to ``gap`` are of.
        mode: Which way it is better.
        scores: Its held-out value on each fold; NaN for a fold that failed.
        train_scores: Its value on the rows that trained each fold's model, in eval mode.
        mean: The mean of ``scores``.
        interval: A 95% interval for that, corrected for the rows that folds share.
        gap: How much worse the held-out mean is than the training mean.
        table: Every logged metric: its training and held-out means, interval and gap.
        fold_table: Every logged metric on every fold.
        validated: Whether each fit kept some of its training rows aside to validate on.
    """

    monitor: str
    mode: Mode
    scores: np.ndarray
    train_scores: np.ndarray
    mean: float
    interval: tuple[float, float]
    gap: float
    table: pd.DataFrame
    fold_table: pd.DataFrame
    validated: bool
    trial: Trial = field(metadata=HELD)
    predictor: StudyPredictor = field(metadata=HELD)

    @property
    def folds(self) -> list[tuple[Rows, Rows]]:
        """The training and held-out row numbers of each fold."""
        return [(job.train, job.scored[HELD_OUT]) for job in self.trial.jobs]

    @property
    def models(self) -> list[Any]:
        """Each fold's fitted model, on the CPU; ``None`` for a fold that failed."""
        return [outcome.model for outcome in self._fitted]

    @cached_property
    def predictions(self) -> np.ndarray:
        """Each row's output from the model that held it out, in the order of the rows.

        Rows that no fold held out are NaN. Rows that several did get the mean.
        """
        means = RowMeans(self.predictor.runner.data.count)
        for job, outcome in zip(self.trial.jobs, self._fitted, strict=True):
            if not outcome.error:
                rows = job.scored[HELD_OUT]
                means.add(rows, self.predictor.outputs(job, outcome, rows))
        return means.result()

    @property
    def probabilities_or_values(self) -> np.ndarray:
        """``predictions``, after softmax or sigmoid if they are logits."""
        return self.predictor.without_logits(self.predictions)

    @property
    def prediction_table(self) -> pd.DataFrame:
        """``probabilities_or_values`` under the index of ``X``, and with the classes' names."""
        values = self.probabilities_or_values
        return by_row(values, self.predictor.setup.data.index, self.predictor.classes)

    @property
    def prediction_kind(self) -> OutputKind:
        """Whether ``predictions`` are ``"logits"``, ``"probabilities"`` or ``"values"``."""
        _ = self.predictions
        return self.predictor.kind

    def ensemble(self, combine: Combine = "mean") -> Ensemble:
        """The fold models as one."""
        self.predictor.require_one_scaling("An ensemble")
        if any(job.columns is not None for job in self.trial.jobs):
            raise ValueError("These fold models take different columns, so they cannot be joined.")
        pairs = [
            pair for pair in zip(self.trial.jobs, self._fitted, strict=True) if not pair[1].error
        ]
        self.predictor.outputs(*pairs[0], pairs[0][0].scored[HELD_OUT])
        return self.predictor.ensemble([x for x, _ in pairs], [x for _, x in pairs], combine)

    def plot(self) -> Figure:
        """Each fold's training and held-out score, with the mean and its interval."""
        estimate = Estimate(self.mean, *self.interval)
        return study_figures.plot_folds(self.monitor, self.train_scores, self.scores, estimate)

    @cached_property
    def _fitted(self) -> list[Outcome]:
        return self.predictor.runner.with_models(self.trial.jobs, self.trial.outcomes)

    def _summary(self) -> list[str]:
        count = len(self.scores) - len(self.failures)
        over = "on one split" if len(self.scores) == 1 else f"over {count} folds"
        lines = [f"{self.monitor} {over}: {Estimate(self.mean, *self.interval)}"]
        lines.append(self.table.to_string(float_format="{:.4g}".format, index_names=False))
        if self.validated:
            lines.append("Each fit validated on a part of its own training rows.")
        return lines


@with_study_options
def cross_validate(
    make_model: Any,
    dataset: Any,
    cv: Any = 5,
    *,
    params: Mapping[str, Any] | None = None,
    predict: Predict | None = None,
    task: TaskKind | None = None,
    log_dir: str | PathLike[str] | None = None,
    **options: Unpack[StudyOptions],
) -> CrossValidation:
    """Fit a fresh model on each fold, and score it with its ``validation_step``.

    Args:
        make_model: Returns a fresh LightningModule or scikit-learn estimator. A class will do.
        dataset: A map-style dataset, a pair ``(X, y)``, or a function of ``(train_rows,
            val_rows)`` that returns a data module.
        cv: A number of folds, the held-out share of a single split, a scikit-learn splitter, or
            pairs of row numbers.
        params: Keyword arguments for ``make_model``.
        predict: Gives the outputs of ``(model, batch)``. By default, ``model(batch[0])``.
        task: ``"multiclass"``, ``"binary"`` or ``"regression"``, if the data leaves doubt.
        log_dir: Where to write the scores for TensorBoard. By default, inside ``folder``.
    """
    runner = JobRunner(make_model, dataset, **options)
    predictor = StudyPredictor(runner, predict, task)
    folds = Folds(runner, follow_folds(runner, cv))
    trial = Trial(dict(params or {}), [], [])
    with runner.study("cross_validate", len(folds), cv=folds.description, params=trial.params):
        folds.extend([trial], range(len(folds)))
    write_hparams(folds, [trial], log_dir)
    return summarise(folds, trial, predictor)


def summarise(folds: Folds, trial: Trial, predictor: StudyPredictor) -> CrossValidation:
    watched, finished = folds.runner.watched, [x for x in trial.outcomes if not x.error]
    names = dict.fromkeys(name for outcome in finished for name in outcome.scores[HELD_OUT])
    rows, by_fold = {}, {}
    for name in names:
        sign = folds.sign_of(name, finished[0])
        train, (mean, low, high) = (
            folds.estimate(trial, name, TRAIN).mean,
            folds.estimate(trial, name),
        )
        rows[name] = train, mean, low, high, sign * (mean - train)
        for fold, pair in enumerate(
            zip(*(trial.scores(name, x) for x in (TRAIN, HELD_OUT)), strict=True)
        ):
            by_fold[fold, name] = *pair, sign * (pair[1] - pair[0])
    table = pd.DataFrame.from_dict(rows, "index", columns=[TRAIN, HELD_OUT, "low", "high", "gap"])
    index = pd.MultiIndex.from_tuples(by_fold, names=["fold", "metric"])
    fold_table = pd.DataFrame(by_fold.values(), index, [TRAIN, HELD_OUT, "gap"]).sort_index()
    _, mean, low, high, gap = rows[watched.name]
    return CrossValidation(
        monitor=watched.name,
        mode=watched.mode,
        scores=trial.scores(watched.name, HELD_OUT),
        train_scores=trial.scores(watched.name, TRAIN),
        mean=mean,
        interval=(low, high),
        gap=gap,
        table=table.rename_axis("metric"),
        fold_table=fold_table,
        validated=finished[0].validated,
        trial=trial,
        predictor=predictor,
        **how_it_ran(trial.jobs, trial.outcomes),
    )
