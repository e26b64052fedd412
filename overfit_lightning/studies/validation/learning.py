"""``learning_curve``: scores in and out of sample against the number of training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Unpack

import numpy as np
from matplotlib.figure import Figure

from overfit_lightning.runners.job import Job, derive_seed
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.scoring.intervals import Estimate
from overfit_lightning.studies.folds import (
    INNER_SEED,
    Folds,
    Trial,
    follow_folds,
    run_for_trials,
)
from overfit_lightning.studies.information import describe_ratios
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.validation.score_curve import ScoreCurve, curve_fields

# A gain of less than this share of the score is not worth twice the data.
_WORTHWHILE = 0.02
_VERDICTS = {
    True: "More data would help",
    False: "More data would help little",
    None: "It is not clear that more data would help",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearningCurve(ScoreCurve):
    """A :class:`ScoreCurve` over the number of training rows.

    Attributes:
        gain: How much the held-out score improves with each doubling of the rows, over the
            largest quarter to all of them.
        gain_interval: A 95% interval for that.
        more_data_helps: ``False`` if the gain is surely under 2% of the score, ``True`` if it is
            surely above zero, and otherwise ``None``.
    """

    gain: float
    gain_interval: tuple[float, float]
    more_data_helps: bool | None

    def plot(self, metric: str | None = None) -> Figure:
        """Both curves with their intervals, for any logged metric."""
        return self._draw(_VERDICTS[self.more_data_helps], metric, None)

    def _summary(self) -> list[str]:
        return [
            f"{_VERDICTS[self.more_data_helps]}: a doubling of the rows improves {self.monitor} "
            f"by {Estimate(self.gain, *self.gain_interval)}.",
            *self._table_lines(),
            *describe_ratios(self.table.iloc[-1]),
        ]


@with_study_options
def learning_curve(
    make_model: Any,
    dataset: Any,
    cv: Any = 5,
    *,
    sizes: Sequence[float] = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0),
    params: Mapping[str, Any] | None = None,
    **options: Unpack[StudyOptions],
) -> LearningCurve:
    """Cross-validate the model on ever larger parts of each fold's training rows.

    Args:
        make_model: As for :func:`cross_validate`, as are the arguments not named here.
        sizes: Shares of those rows as floats, or numbers of rows as whole numbers. Rows that a fit
            keeps aside to validate on do not count.
    """
    runner = JobRunner(make_model, dataset, **options)
    folds = Folds(runner, follow_folds(runner, cv))
    whole = [folds.job(params or {}, fold) for fold in range(len(folds))]
    validates = runner.validates(whole[0])

    def trained_rows(job: Job) -> int:
        return len(runner.setup.fit_rows(job, validates)[0])

    available = list(map(trained_rows, whole))
    fewest = min(available)
    if len(set(sizes)) < 2 or not all(_is_size(size, fewest) for size in sizes):
        raise ValueError(
            "`sizes` must be two or more shares up to 1.0, or numbers of rows up to the "
            f"{fewest} that a fold trains on, got {sizes!r}."
        )
    ordered = sorted(set(sizes), key=lambda size: _share(size, fewest))
    trials, pairs = [Trial(dict(params or {}), [], []) for _ in ordered], []
    for fold, (train, _) in enumerate(folds.pairs):
        for size, trial in zip(ordered, trials, strict=True):
            seed = derive_seed(runner.seed, INNER_SEED, fold)
            rows = runner.splitter.sample(train, _share(size, available[fold]), seed)
            job = folds.job(trial.params, fold, train=rows, keeps_model=False)
            pairs.append((trial, replace(job, label=f"{len(rows)}_rows/{job.label}")))
    with runner.study(
        "learning_curve", len(pairs), sizes=ordered, params=params, cv=folds.description
    ):
        run_for_trials(runner, pairs)
    counts = np.array([np.mean(list(map(trained_rows, trial.jobs))) for trial in trials])
    fields = curve_fields(folds, trials, "training rows", counts.round().astype(int).tolist())
    gain = _gain_per_doubling(folds, trials, counts)
    enough = _WORTHWHILE * abs(folds.estimate(trials[-1], runner.watched.name).mean)
    helps = False if gain.high < enough else True if gain.low > 0 else None
    return LearningCurve(
        gain=gain.mean, gain_interval=gain.interval, more_data_helps=helps, **fields
    )


def _gain_per_doubling(folds: Folds, trials: list[Trial], counts: np.ndarray) -> Estimate:
    watched = folds.runner.watched
    used = max(int((counts > counts[-1] / 4.2).sum()), 2)
    doublings = np.log2(counts[-used:]) - np.log2(counts[-used:]).mean()
    losses = np.array([watched.sign * folds.replicates(x, watched.name) for x in trials[-used:]])
    with np.errstate(invalid="ignore"):
        return folds.mean_of(-(doublings @ losses) / (doublings @ doublings))


def _is_size(size: Any, rows: int) -> bool:
    return isinstance(size, Real) and 0 < _share(size, rows) <= 1


def _share(size: Any, rows: int) -> float:
    return int(size) / rows if isinstance(size, Integral) and size != 1 else float(size)
