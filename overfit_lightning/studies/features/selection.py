"""``select_features``: keeps the columns that matter, and says what that choice is worth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.utils import _safe_indexing
from torch import nn

from overfit_lightning.curves.arguments import require_choice, require_count, require_number
from overfit_lightning.report import study_figures
from overfit_lightning.runners.data.columns import in_order
from overfit_lightning.runners.data.conversion import network_inputs, weight_type
from overfit_lightning.runners.data.loaders import keep_columns
from overfit_lightning.runners.job import Job, derive_seed
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.predict import Predict
from overfit_lightning.scoring.intervals import Estimate
from overfit_lightning.studies.features.column_choice import choose_columns, first_counts, ranked
from overfit_lightning.studies.features.importance import METHODS, Method, Ranker
from overfit_lightning.studies.folds import (
    REFIT_SEED,
    Folds,
    Trial,
    everything_run,
    follow_folds,
    run_for_trials,
)
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.predictions import StudyPredictor
from overfit_lightning.studies.result import HELD, StudyResult, how_it_ran
from overfit_lightning.studies.validation.cross_validation import CrossValidation, summarise

_MOST_DRAWN, _MOST_NAMED = 25, 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FeatureSelection(StudyResult):
    """The columns kept, and a model fitted on them.

    Attributes:
        method: How they were ranked.
        columns: Their numbers, in order.
        names: Their names.
        table: Every column, the most important first: its ``importance``, whether it is ``kept``,
            and the share of ``cv``'s folds that kept it.
        by_count: The validation score for each number of columns tried. It chose the number, so
            go by ``cv`` instead.
        cv: The score of the whole procedure, with the columns chosen anew from each fold's
            training rows; ``None`` with ``cv=None``.
        model: Fitted on all rows. Give it ``transform(X)``.
    """

    method: Method
    columns: np.ndarray
    names: list[str]
    table: pd.DataFrame
    by_count: pd.DataFrame
    cv: CrossValidation | None
    model: Any = field(metadata=HELD)
    narrows: bool = field(metadata=HELD)
    all_names: list[str] | None = field(metadata=HELD)

    def transform(self, X: Any) -> Any:
        """The input of ``model``: for a network, a tensor."""
        X = in_order(X, self.all_names)
        if not isinstance(self.model, nn.Module):
            return _safe_indexing(X, self.columns, axis=1)
        inputs = network_inputs(X, self.model, weight_type(self.model))
        return keep_columns(inputs, torch.as_tensor(self.columns), self.narrows)

    def plot(self) -> Figure:
        """The importance of the leading columns, with those kept in colour."""
        shown = self.table.head(_MOST_DRAWN)
        title = f"{len(self.columns)} of {len(self.table)} features kept"
        axis = f"importance by {self.method.replace('_', ' ')}"
        return study_figures.plot_bars(
            title, axis, shown["name"], shown["importance"], shown["kept"]
        )

    def _summary(self) -> list[str]:
        more = ", ..." if len(self.names) > _MOST_NAMED else ""
        lines = [
            f"Kept {len(self.columns)} of {len(self.table)} features by {self.method}: "
            f"{', '.join(self.names[:_MOST_NAMED])}{more}"
        ]
        if self.cv is not None:
            estimate = Estimate(self.cv.mean, *self.cv.interval)
            lines.append(f"{self.cv.monitor} with the selection inside each fold: {estimate}")
        return lines


@with_study_options
def select_features(
    make_model: Any,
    dataset: Any,
    cv: Any = 5,
    *,
    method: Method = "permutation",
    keep: int | Sequence[int] | None = None,
    inner_cv: int | float = 3,
    strength: float = 0.01,
    width: str | None = None,
    params: Mapping[str, Any] | None = None,
    predict: Predict | None = None,
    task: TaskKind | None = None,
    **options: Unpack[StudyOptions],
) -> FeatureSelection:
    """Rank the columns of a table, and choose on validation how many to keep.

    Args:
        make_model: As for :func:`cross_validate`, as are the arguments not named here.
        cv: The folds that score the whole procedure, or ``None`` to skip that.
        method: ``"permutation"`` importance on held-out rows, a penalty of ``"l1"`` or
            ``"group_lasso"`` on the input layer, or a random ``"forest"``'s importance.
        keep: The numbers of columns to choose among. By default, from one to all.
        inner_cv: The folds, or the held-out share, on which that number is chosen.
        strength: Of the penalty.
        width: The argument of ``make_model`` for the number of inputs. Without it a network
            keeps its width, and the columns left out are set to zero.
    """
    require_choice("method", method, *METHODS)
    require_number("strength", strength, 1e-12)
    require_number("inner_cv", inner_cv)
    runner = JobRunner(make_model, dataset, **options)
    total, predictor = runner.data.column_count(), StudyPredictor(runner, predict, task)
    counts = None if keep is None else sorted({*np.atleast_1d(keep).tolist()})
    for count in counts or ():
        require_count("keep", count)
        require_number("keep", count, 1, total)
    runner.amend(width=width)
    fixed = {**(params or {}), **({width: total} if width else {})}
    outer = None if cv is None else Folds(runner, follow_folds(runner, cv))
    row_sets = [*(train for train, _ in (outer.pairs if outer else ())), runner.splitter.rows]
    inner = [Folds(runner, inner_cv, rows, is_inner=True) for rows in row_sets]
    settings: dict[str, Any]
    settings = {"method": method, "keep": counts, "strength": strength, "inner_cv": inner_cv}
    settings |= {"params": fixed, "width": width, "cv": outer and outer.description}
    fits = len(inner) * (len(inner[0]) * (len(counts or first_counts(total)) + 1) + 2)
    scored, final = Trial(fixed, [], []), Trial(fixed, [], [])
    with runner.study("select_features", fits, **settings):
        *by_fold, choice = choose_columns(Ranker(predictor, method, strength, fixed), inner, counts)
        seed = derive_seed(runner.seed, REFIT_SEED)
        pairs = [(final, Job(fixed, seed, row_sets[-1], columns=choice.columns, label="final"))]
        for fold, own in enumerate(by_fold):
            assert outer is not None
            pairs.append((scored, outer.job(fixed, fold, columns=own.columns)))
        run_for_trials(runner, pairs)
    names, numbers = runner.data.names or list(map(str, range(total))), np.arange(total)
    table = pd.DataFrame({"name": names, "importance": choice.importance})
    table["kept"] = np.isin(numbers, choice.columns)
    kept = [np.isin(numbers, own.columns) for own in by_fold]
    table["kept_in_folds"] = np.mean(kept, 0) if kept else np.nan
    estimates = {x: choice.folds.estimate(t, runner.watched.name) for x, t in choice.trials.items()}
    by_count = pd.DataFrame.from_dict(estimates, "index", columns=["mean", "low", "high"])
    return FeatureSelection(
        method=method,
        columns=choice.columns,
        names=[names[column] for column in choice.columns],
        table=table.iloc[ranked(choice.importance)].rename_axis("column"),
        by_count=by_count.sort_index().rename_axis("features"),
        cv=summarise(outer, scored, predictor) if outer else None,
        model=runner.with_models(final.jobs, final.outcomes)[0].model,
        all_names=runner.data.names,
        narrows=width is not None,
        **how_it_ran(*everything_run([*choice.trials.values(), scored, final])),
    )
