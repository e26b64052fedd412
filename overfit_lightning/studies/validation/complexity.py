"""``validation_curve``: scores in and out of sample against one setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from matplotlib.figure import Figure

from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.log_names import show_params
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.scoring.intervals import Estimate
from overfit_lightning.scoring.selection import lowest_mean
from overfit_lightning.studies.folds import Folds, Trial, follow_folds
from overfit_lightning.studies.information import describe_ratios
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.search.searching import pick_winner
from overfit_lightning.studies.search.spaces import proposer_for
from overfit_lightning.studies.validation.score_curve import ScoreCurve, curve_fields


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ValidationCurve(ScoreCurve):
    """A :class:`ScoreCurve` over the values of one setting.

    Attributes:
        setting: Its name.
        best_index: The sweet spot's row.
        best_value: The setting's value there.
        corrected_score: The score to expect there, corrected for having been chosen.
        corrected_interval: A 95% interval for that.
    """

    setting: str
    best_index: int
    best_value: Any
    corrected_score: float
    corrected_interval: tuple[float, float]

    def plot(self, metric: str | None = None) -> Figure:
        """Both curves with their intervals, for any logged metric."""
        title = f"Sweet spot: {show_params({self.setting: self.best_value})}"
        return self._draw(title, metric, (self.best_index, "sweet spot"))

    def _summary(self) -> list[str]:
        spot = show_params({self.setting: self.best_value})
        corrected = Estimate(self.corrected_score, *self.corrected_interval)
        return [
            f"Sweet spot: {spot}. {self.monitor}, corrected for that choice: {corrected}",
            *self._table_lines(),
            *describe_ratios(self.table.iloc[self.best_index]),
        ]


@with_study_options
def validation_curve(
    make_model: Any,
    space: Mapping[str, Sequence[Any]],
    dataset: Any,
    cv: Any = 5,
    *,
    params: Mapping[str, Any] | None = None,
    **options: Unpack[StudyOptions],
) -> ValidationCurve:
    """Cross-validate each value of one setting.

    Args:
        make_model: As for :func:`cross_validate`, as are the arguments not named here.
        space: One setting and its values, such as ``{"hidden": [5, 10, 40]}``.
    """
    if not isinstance(space, Mapping) or len(space) != 1:
        raise TypeError(
            f"Pass one setting and its values, as {{'hidden': [5, 10]}}, got {space!r}."
        )
    runner, [setting] = JobRunner(make_model, dataset, **options), space
    points = proposer_for(space, None, None, runner.seed).next_round()
    folds = Folds(runner, follow_folds(runner, cv))
    trials = [Trial({**(params or {}), **point}, [], []) for point in points]
    settings = {"space": space, "params": params, "cv": folds.description}
    with runner.study("validation_curve", len(trials) * len(folds), **settings):
        folds.extend(trials, range(len(folds)), keeps_model=False)
    best, values = pick_winner(folds, trials, lowest_mean), [point[setting] for point in points]
    corrected = folds.corrected(trials, trials[best], runner.watched)
    return ValidationCurve(
        setting=setting,
        best_index=best,
        best_value=values[best],
        corrected_score=corrected.mean,
        corrected_interval=corrected.interval,
        **curve_fields(folds, trials, setting, values),
    )
