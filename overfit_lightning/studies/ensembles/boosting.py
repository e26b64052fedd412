"""``boosting``: models fitted in turn on the errors of those before."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from overfit_lightning.curves.arguments import require_count, require_number
from overfit_lightning.report import study_figures
from overfit_lightning.runners.job import Rows
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.predict import Predict
from overfit_lightning.runners.setup import DEFAULT_VALIDATION_SIZE
from overfit_lightning.scoring.intervals import SHARED_TRAINING_ROWS, Estimate
from overfit_lightning.scoring.selection import cross_fitted_losses
from overfit_lightning.studies.ensembles.boosting_rounds import SHRINKAGE, Chain, grow
from overfit_lightning.studies.ensembles.ensemble import Ensemble
from overfit_lightning.studies.ensembles.metric import metric_name
from overfit_lightning.studies.folds import BLOCKS
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.predictions import StudyPredictor
from overfit_lightning.studies.result import HELD, StudyResult, how_it_ran


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Boosting(StudyResult):
    """A boosted ensemble.

    Attributes:
        ensemble: The members up to the round that validated best.
        metric: What ``monitor`` names; by default ``"accuracy"`` or ``"mse"``.
        score: That metric on the validation rows, corrected for their having chosen the round.
        interval: A 95% interval for it.
        validation_rows: Those rows, on which no member trained.
        table: By the number of members, the training and validation scores and the last weight.
    """

    ensemble: Ensemble = field(metadata=HELD)
    metric: str
    score: float
    interval: tuple[float, float]
    validation_rows: Rows
    table: pd.DataFrame

    def plot(self) -> Figure:
        """The training and validation scores as members are added."""
        table, kept = self.table, len(self.ensemble)
        bands = {
            "training": [table["train"]] * 3,
            "validation, 95%": table[["validation", "low", "high"]].to_numpy().T,
        }
        title, marked = f"Boosting: {kept} members kept", (kept - 1, "kept")
        return study_figures.plot_curve(
            title, "members", list(table.index), self.metric, bands, marked=marked
        )

    def _summary(self) -> list[str]:
        return [
            f"Boosting kept {len(self.ensemble)} of {len(self.table)} members. Validation "
            f"{self.metric}: {Estimate(self.score, *self.interval)}; the first member alone: "
            f"{self.table['validation'].iloc[0]:.4g}."
        ]


@with_study_options
def boosting(
    make_model: Any,
    dataset: Any,
    members: int = 20,
    *,
    shrinkage: float | None = None,
    patience: int | None = None,
    holdout: float | None = None,
    params: Mapping[str, Any] | None = None,
    predict: Predict | None = None,
    task: TaskKind | None = None,
    **options: Unpack[StudyOptions],
) -> Boosting:
    """Fit models in turn: on rows weighted by the errors so far, or on the residuals of values.

    Args:
        make_model: As for :func:`cross_validate`, as are the arguments not named here.
        members: The most rounds.
        shrinkage: Scales each round's step. Less is slower and overfits later. By default 1 for a
            classifier that takes sample weights, as in AdaBoost, and otherwise 0.5.
        patience: Stop after this many rounds without a better validation score, and keep the best
            round. By default it goes on until validation has clearly been worse for a while.
        holdout: The share of the rows to validate the rounds on. By default 0.1 for a classifier
            that takes sample weights, and otherwise 0.2.
    """
    require_count("members", members)
    if patience is not None:
        require_count("patience", patience)
    metric_name(options.get("monitor"))  # refused before any work
    if shrinkage is not None:
        require_number("shrinkage", shrinkage, 1e-6, 1)
    runner = JobRunner(make_model, dataset, **options)
    predictor = StudyPredictor(runner, predict, task)
    predictor.require_one_scaling("Boosting")
    chain = Chain(predictor, runner.splitter.rows, params, shrinkage, runner.seed, holdout)
    settings = {"members": members, "shrinkage": shrinkage or SHRINKAGE, "patience": patience}
    with runner.study(
        "boosting", members, **settings, holdout=holdout or DEFAULT_VALIDATION_SIZE, params=params
    ):
        jobs, outcomes = grow([chain], members, patience)
    kept, task = chain.kept, predictor.task
    units = runner.splitter.units(chain.validation)
    metric, targets = chain.metric, predictor.targets()[chain.validation]
    rows = [
        (train, *metric.estimate(predictions, targets, units), weight)
        for train, predictions, weight in zip(
            chain.train_scores, chain.validated, chain.weights, strict=True
        )
    ]
    index = pd.RangeIndex(1, len(rows) + 1, name="members")
    own = metric.estimate(chain.validated[kept - 1], targets, units, SHARED_TRAINING_ROWS)
    luck = _luck_of_choosing(chain, runner, targets)
    score = metric.bounded(own.around(own.mean + metric.sign * luck))
    ensemble = predictor.ensemble(
        chain.jobs[:kept],
        chain.outcomes[:kept],
        "sum" if task == "regression" else "vote",
        weights=chain.weights[:kept],
        offset=sum(chain.offsets[:kept]),
    )
    return Boosting(
        ensemble=ensemble,
        metric=metric.name,
        score=score.mean,
        interval=score.interval,
        validation_rows=chain.validation,
        table=pd.DataFrame(rows, index, ["train", "validation", "low", "high", "weight"]),
        **how_it_ran(jobs, outcomes),
    )


def _luck_of_choosing(chain: Chain, runner: JobRunner, targets: np.ndarray) -> float:
    metric, blocks = chain.metric, runner.splitter.blocks(chain.validation, BLOCKS, runner.seed)
    masks = [np.isin(chain.validation, block) for block in blocks]
    scores = [[metric.score(x[rows], targets[rows]) for rows in masks] for x in chain.validated]
    losses = np.nan_to_num(metric.sign * np.array(scores), nan=np.inf, posinf=np.inf)
    with np.errstate(invalid="ignore"):
        luck = (cross_fitted_losses(losses, chain.round_to_keep) - losses[chain.kept - 1]).mean()
    return max(float(luck), 0.0) if np.isfinite(luck) else 0.0
