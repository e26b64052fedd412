"""The predictions of a study's models, by themselves and joined."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.runners.job import Job, Outcome, Rows
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.outputs import TASKS, TaskKind, require_clear_class_axis
from overfit_lightning.runners.predict import Predict
from overfit_lightning.runners.predictor import Predictor
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.sklearn_runner import columns_taken
from overfit_lightning.studies.ensembles.ensemble import Combine, Ensemble
from overfit_lightning.studies.ensembles.ensemble_file import Origin


class StudyPredictor(Predictor):
    def __init__(self, runner: JobRunner, predict: Predict | None, task: TaskKind | None) -> None:
        require_choice("task", task, *TASKS, None)
        runner.amend(predict=predict, task=task)
        super().__init__(runner.setup)
        self.runner = runner

    @property
    def setup(self) -> Setup:
        return self.runner.setup

    def require_one_scaling(self, what: str) -> None:
        if self.setup.data.factory is not None:
            raise ValueError(
                f"{what} needs a dataset or (X, y). With a data module for each member, each "
                "could expect inputs that are scaled in another way."
            )

    def ensemble(
        self, jobs: Sequence[Job], outcomes: Sequence[Outcome], combine: Combine, **options: Any
    ) -> Ensemble:
        """Of models at hand, once one has predicted."""
        setup, models = self.setup, [outcome.model for outcome in outcomes]
        require_clear_class_axis((0, *self.row_shape), self.task, setup.task is not None)
        known: dict[str, Any] = {"task": self.task, "classes": self.classes}
        known |= {"predict": setup.predict, "columns": setup.data.names}
        ensemble = Ensemble(models, combine, **known | options)
        ensemble.origins = [
            Origin(setup.model_params(job), setup.make_model, self.kind, columns_taken(model, job))
            for job, model in zip(jobs, models, strict=True)
        ]
        ensemble.nests_inputs |= setup.data.has_several_inputs
        if isinstance(models[0], nn.Module):
            ensemble.note_example(self.runner.router.trial_batches(jobs[0], models[0]).validation)
        return ensemble


class RowMeans:
    """The mean of the predictions that each row has had so far."""

    def __init__(self, count: int) -> None:
        self._times = np.zeros(count, int)
        self._total: Any = None

    @property
    def rows(self) -> Rows:
        return np.flatnonzero(self._times)

    def add(self, rows: Rows, predictions: np.ndarray) -> None:
        if self._total is None:
            shape = len(self._times), *predictions.shape[1:]
            self._total = np.zeros(shape, np.result_type(predictions, np.float32))
        self._total[rows] += predictions
        self._times[rows] += 1

    def result(self) -> np.ndarray:
        """In the order of the rows; NaN for those that have had none."""
        times = np.where(self._times, self._times, np.nan).astype(self._total.dtype)
        return (self._total.T / times).T
