"""``bagging``: models fitted on bootstrap samples, scored on the rows that each missed."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from overfit_lightning.curves.arguments import OverfitWarning, require_choice, require_count
from overfit_lightning.report import study_figures
from overfit_lightning.runners import row_scores
from overfit_lightning.runners.job import Job, Outcome, Rows, derive_seed
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.predict import Predict
from overfit_lightning.scoring.intervals import SHARED_TRAINING_ROWS, Estimate
from overfit_lightning.studies.ensembles.ensemble import Ensemble
from overfit_lightning.studies.ensembles.metric import EnsembleMetric, metric_name
from overfit_lightning.studies.folds import MEMBER_SEED
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.predictions import RowMeans, StudyPredictor
from overfit_lightning.studies.result import HELD, StudyResult, by_row, how_it_ran


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bagging(StudyResult):
    """A bagged ensemble and its out-of-bag score.

    Attributes:
        ensemble: The members, which predict as one.
        metric: What ``monitor`` names; by default ``"accuracy"`` or ``"mse"``.
        oob_score: That metric, with each row predicted by the members that never saw it.
        interval: A 95% interval for it.
        member_score: The mean of the members' own out-of-bag scores.
        oob_predictions: Those probabilities or values, in row order; NaN for a row in every bag.
        prediction_table: The same under the index of ``X``, and with the classes' names.
        table: By the number of members, the out-of-bag score and the last member's own.
    """

    ensemble: Ensemble = field(metadata=HELD)
    metric: str
    oob_score: float
    interval: tuple[float, float]
    member_score: float
    oob_predictions: np.ndarray = field(metadata=HELD)
    prediction_table: pd.DataFrame = field(metadata=HELD)
    table: pd.DataFrame

    def plot(self) -> Figure:
        """The out-of-bag score as members are added."""
        return study_figures.plot_curve(
            f"Bagging: out of bag {self.oob_score:.4g}",
            "members",
            list(self.table.index),
            self.metric,
            {"out of bag, 95%": self.table[["oob_score", "low", "high"]].to_numpy().T},
            baseline=(self.member_score, "one member"),
        )

    def _summary(self) -> list[str]:
        return [
            f"Bagging of {len(self.ensemble)} members. Out-of-bag {self.metric}: "
            f"{Estimate(self.oob_score, *self.interval)}; one member: {self.member_score:.4g}."
        ]


@with_study_options
def bagging(
    make_model: Any,
    dataset: Any,
    members: int = 10,
    *,
    combine: Literal["mean", "vote"] = "mean",
    params: Mapping[str, Any] | None = None,
    predict: Predict | None = None,
    task: TaskKind | None = None,
    **options: Unpack[StudyOptions],
) -> Bagging:
    """Fit each member on a bootstrap sample, which keeps groups and class shares.

    Args:
        make_model: As for :func:`cross_validate`, as are the arguments not named here.
        members: How many models.
        combine: By their ``"mean"`` probability or value, or by ``"vote"``.
    """
    require_count("members", members)
    require_choice("combine", combine, "mean", "vote")
    metric_name(options.get("monitor"))  # refused before any work
    runner = JobRunner(make_model, dataset, **options)
    predictor, rows = StudyPredictor(runner, predict, task), runner.splitter.rows
    predictor.require_one_scaling("Bagging")
    with runner.study("bagging", members, members=members, params=params):
        jobs = bag_jobs(runner, rows, params, members, runner.seed)
        outcomes = runner.run(jobs)
    fitted = finished(runner, jobs, outcomes)
    means, table = RowMeans(runner.data.count), []
    for job, outcome in fitted.items():
        if not len(missed := np.setdiff1d(rows, job.train)):
            continue
        own = predictor.calibrated(job, outcome, missed)
        if combine == "vote":
            own = row_scores.as_votes(torch.from_numpy(own), predictor.task).numpy()
        means.add(missed, own)
        covered = means.rows
        together = _score(predictor, means.result()[covered], covered)
        table.append((*together, _score(predictor, own, missed, with_interval=False).mean))
    if not table:
        raise ValueError("Every row is in every bag. There are too few rows or groups to bag.")
    index = pd.RangeIndex(1, len(table) + 1, name="members")
    frame = pd.DataFrame(table, index, ["oob_score", "low", "high", "member_score"])
    return Bagging(
        ensemble=predictor.ensemble(list(fitted), list(fitted.values()), combine),
        metric=EnsembleMetric(runner.setup.monitor, predictor.task).name,
        oob_score=together.mean,
        interval=together.interval,
        member_score=float(frame["member_score"].mean()),
        oob_predictions=means.result(),
        prediction_table=by_row(means.result(), runner.data.index, predictor.classes),
        table=frame,
        **how_it_ran(jobs, outcomes),
    )


def bag_jobs(
    runner: JobRunner, rows: Rows, params: Mapping[str, Any] | None, members: int, seed: int
) -> list[Job]:
    seeds = [derive_seed(seed, MEMBER_SEED, member) for member in range(members)]
    return [
        Job(dict(params or {}), x, runner.splitter.bootstrap(rows, x)[0], label=f"member_{number}")
        for number, x in enumerate(seeds)
    ]


def finished(runner: JobRunner, jobs: list[Job], outcomes: list[Outcome]) -> dict[Job, Outcome]:
    """The jobs that did not fail, with their models at hand."""
    pairs = zip(jobs, runner.with_models(jobs, outcomes), strict=True)
    return {job: outcome for job, outcome in pairs if not outcome.error}


def _score(
    predictor: StudyPredictor, predictions: np.ndarray, rows: Rows, with_interval: bool = True
) -> Estimate:
    try:
        targets = predictor.targets()[rows]
    except ValueError as error:  # the members are of use without a score
        warnings.warn(f"There is no out-of-bag score. {error}", OverfitWarning, stacklevel=3)
        return Estimate(np.nan, np.nan, np.nan)
    metric, units = (
        EnsembleMetric(predictor.setup.monitor, predictor.task),
        predictor.setup.splitter.units(rows),
    )
    if not with_interval:
        return Estimate(metric.score(predictions, targets), np.nan, np.nan)
    return metric.estimate(predictions, targets, units, SHARED_TRAINING_ROWS)
