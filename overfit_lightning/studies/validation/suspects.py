"""``suspect_rows``: the rows that models which never saw them get most wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from overfit_lightning.curves.arguments import require_count
from overfit_lightning.report import study_figures
from overfit_lightning.runners import row_scores
from overfit_lightning.runners.job import Rows
from overfit_lightning.runners.log_names import show_value
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.predict import Predict
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.result import StudyResult, how_it_ran
from overfit_lightning.studies.validation.cross_validation import CrossValidation, cross_validate

_MOST_SHOWN = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SuspectRows(StudyResult):
    """Rows to look at, the most suspect first. A hard row is not always a wrong one.

    Attributes:
        rows: Their numbers, counted from 0.
        table: The ``loss`` of each, its ``label`` and what was ``predicted``, under the index of
            ``X`` if that is a frame.
        losses: Every row's out-of-fold cross-entropy or squared error; NaN if never held out.
    """

    rows: Rows
    table: pd.DataFrame
    losses: np.ndarray

    def plot(self) -> Figure:
        """The losses of the most suspect rows, beside the median row's."""
        shown = self.table.head(_MOST_SHOWN).map(show_value)
        labels = [f"row {x.Index}: {x.label}, predicted {x.predicted}" for x in shown.itertuples()]
        losses = [*self.table["loss"].head(_MOST_SHOWN), float(np.nanmedian(self.losses))]
        stressed = [True] * len(labels) + [False]
        return study_figures.plot_bars(
            "Suspect rows", "out-of-fold loss", [*labels, "median row"], losses, stressed
        )

    def _summary(self) -> list[str]:
        return [
            f"The {len(self.rows)} rows with the highest out-of-fold loss, where the median is "
            f"{np.nanmedian(self.losses):.3g}:",
            self.table.head(_MOST_SHOWN).to_string(float_format="{:.4g}".format),
        ]


@with_study_options
def suspect_rows(
    make_model: Any,
    dataset: Any = None,
    count: int = 20,
    *,
    cv: Any = 5,
    params: Mapping[str, Any] | None = None,
    predict: Predict | None = None,
    task: TaskKind | None = None,
    log_dir: str | PathLike[str] | None = None,
    **options: Unpack[StudyOptions],
) -> SuspectRows:
    """The rows with the highest out-of-fold loss, for cleaning noisy labels.

    Args:
        make_model: As for :func:`cross_validate`, or a finished cross-validation by itself.
        dataset: As for :func:`cross_validate`, as are the arguments not named here.
        count: How many rows.
    """
    require_count("count", count)
    given = (dataset, params, predict, task, log_dir)
    if not isinstance(make_model, CrossValidation):
        cv = cross_validate(
            make_model,
            dataset,
            cv,
            params=params,
            predict=predict,
            task=task,
            log_dir=log_dir,
            **options,
        )
    elif options or cv != 5 or any(x is not None for x in given):
        raise ValueError("A finished cross-validation has its own data and options.")
    else:
        cv = make_model
    predictor = cv.predictor
    predictions, targets, task = cv.probabilities_or_values, predictor.targets(), predictor.task
    losses = row_scores.row_losses(predictions, targets, task).numpy()
    rows = np.argsort(-losses, kind="stable")[: min(count, int((~np.isnan(losses)).sum()))]
    labels, predicted = targets[rows], predictions[rows]
    if task != "regression":
        predicted = row_scores.hard_labels(torch.from_numpy(predicted), task).numpy()
        if len(predictor.classes):
            labels, predicted = predictor.classes[labels], predictor.classes[predicted]
    columns = {"loss": losses[rows], "label": labels.tolist(), "predicted": predicted.tolist()}
    return SuspectRows(
        rows=rows,
        table=pd.DataFrame(columns, predictor.setup.data.index[rows]),
        losses=losses,
        **how_it_ran(cv.trial.jobs, cv.trial.outcomes),
    )
