"""Ranks the input columns, for several sets of training rows at once."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.utils import _safe_indexing
from torch import nn

from overfit_lightning.callbacks.weight_penalty import WeightPenalty
from overfit_lightning.runners.data.conversion import as_array, as_numeric
from overfit_lightning.runners.job import Job, Outcome, Rows, derive_seed
from overfit_lightning.runners.setup import TRAINER_PREFIX
from overfit_lightning.studies.folds import INNER_SEED
from overfit_lightning.studies.information import Information
from overfit_lightning.studies.predictions import StudyPredictor

Method = Literal["permutation", "l1", "group_lasso", "forest"]
METHODS = ("permutation", "l1", "group_lasso", "forest")

_SHUFFLED_SHARE, _MOST_SHUFFLED_ROWS, _SHUFFLES = 0.25, 2000, 3


@dataclass(frozen=True)
class Ranker:
    """Gives each column's importance, from nothing but the rows that it is handed."""

    predictor: StudyPredictor
    method: Method
    strength: float
    params: Mapping[str, Any]

    def importances(self, row_sets: Sequence[Rows]) -> list[np.ndarray]:
        seeds = [
            derive_seed(self.predictor.runner.seed, INNER_SEED, n) for n in range(len(row_sets))
        ]
        jobs = [Job(self.params, seed, rows) for seed, rows in zip(seeds, row_sets, strict=True)]
        if self.method == "forest":
            return list(map(self._by_forest, jobs))
        return (
            self._by_permutation(jobs) if self.method == "permutation" else self._by_penalty(jobs)
        )

    def _by_forest(self, job: Job) -> np.ndarray:
        runner = self.predictor.runner
        has_classes = len(Information(runner, job).shares) > 0
        kind = RandomForestClassifier if has_classes else RandomForestRegressor
        targets = runner.data.strata if has_classes else runner.data.numeric_targets
        assert targets is not None
        # Leaves of one row would credit noise for the last splits.
        forest = kind(
            min_samples_leaf=3, max_features="sqrt", random_state=job.seed, n_jobs=runner.n_jobs
        )
        return forest.fit(
            self._inputs(job.train), targets[job.train].squeeze()
        ).feature_importances_

    def _by_penalty(self, jobs: list[Job]) -> list[np.ndarray]:
        runner = self.predictor.runner
        columns, model = runner.data.arrays[0].shape[1], runner.build(jobs[0])
        layers = model.named_modules() if isinstance(model, nn.Module) else ()
        inputs = (
            x
            for x, layer in layers
            if isinstance(layer, nn.Linear) and layer.in_features in (0, columns)
        )
        if (path := next(inputs, None)) is None:
            raise ValueError(
                f"method={self.method!r} needs a network with a linear layer on its {columns} "
                "inputs. Use 'permutation' or 'forest'."
            )
        strengths: dict[str, Any] = {self.method: self.strength}
        penalty = WeightPenalty(**strengths, include=glob.escape(f"{path}.weight"))
        callbacks = [*runner.setup.trainer_options(jobs[0])["callbacks"], penalty]
        params = {**self.params, f"{TRAINER_PREFIX}callbacks": callbacks}
        jobs = [Job(params, job.seed, job.train) for job in jobs]
        return [
            as_array(outcome.model.get_submodule(path).weight.norm(dim=0))
            * self._inputs(job.train).std(0)
            for job, outcome in zip(jobs, self._fitted(jobs), strict=True)
        ]

    def _by_permutation(self, jobs: list[Job]) -> list[np.ndarray]:
        splitter = self.predictor.runner.splitter.inner
        splits = [splitter.holdout(job.train, _SHUFFLED_SHARE, job.seed) for job in jobs]
        jobs = [
            Job(job.params, job.seed, train) for job, (train, _) in zip(jobs, splits, strict=True)
        ]
        return list(map(self._shuffle_each, jobs, self._fitted(jobs), (x for _, x in splits)))

    def _shuffle_each(self, job: Job, outcome: Outcome, rows: Rows) -> np.ndarray:
        """The rise in squared error, which unlike cross-entropy is bounded for a sure model."""
        predictor, generator = self.predictor, np.random.default_rng(job.seed)
        rows = generator.permutation(rows)[:_MOST_SHUFFLED_ROWS]
        plain, targets = predictor.calibrated(job, outcome, rows), predictor.targets()[rows]
        targets = np.eye(plain.shape[1])[targets] if predictor.task == "multiclass" else targets
        model, original = predictor.ensemble([job], [outcome], "mean"), self._inputs(rows)
        inputs, names = np.concatenate([original] * _SHUFFLES), predictor.runner.data.names
        order = np.concatenate([generator.permutation(len(rows)) for _ in range(_SHUFFLES)])
        has_names, errors = hasattr(outcome.model, "feature_names_in_"), []
        for column in range(inputs.shape[1]):
            inputs[:, column] = original[order, column]
            outputs = model.outputs(pd.DataFrame(inputs, columns=names) if has_names else inputs)
            errors.append(np.square(outputs.reshape(_SHUFFLES, *plain.shape) - targets).mean())
            inputs[:, column] = np.tile(original[:, column], _SHUFFLES)
        return np.array(errors) - np.square(plain - targets).mean()

    def _fitted(self, jobs: list[Job]) -> list[Outcome]:
        runner = self.predictor.runner
        outcomes = runner.with_models(jobs, runner.run(jobs))
        if error := next((outcome.error for outcome in outcomes if outcome.error), None):
            raise RuntimeError(f"A model that ranks the columns failed:\n\n{error}")
        return outcomes

    def _inputs(self, rows: Rows) -> np.ndarray:
        return as_numeric(_safe_indexing(self.predictor.runner.data.arrays[0], rows))
