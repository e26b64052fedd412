"""The rounds of boosting: what each member is fitted to, and its weight in the whole."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from sklearn.utils.validation import has_fit_parameter

from overfit_lightning.runners import row_scores
from overfit_lightning.runners.job import Job, Outcome, Rows, derive_seed
from overfit_lightning.runners.setup import DEFAULT_VALIDATION_SIZE, is_estimator
from overfit_lightning.runners.trial import attempt
from overfit_lightning.scoring.selection import lowest_mean
from overfit_lightning.studies.ensembles.metric import EnsembleMetric
from overfit_lightning.studies.folds import MEMBER_SEED
from overfit_lightning.studies.predictions import StudyPredictor

SHRINKAGE, _WEIGHTED_HOLDOUT = 0.5, 0.1
# Weighted stumps can be worse for dozens of rounds on their way up, and are cheap.
_PATIENCE, _WEIGHTED_PATIENCE = 5, 50
_LEAST_MARGIN_ROWS = 2


class Chain:
    """One boosted model in the making. Its first member is an ordinary fit.

    Classes are boosted by SAMME (Zhu et al. 2009) and values by fitting the residuals. Rows are
    weighted for an estimator that takes weights, and otherwise resampled. A member that needs
    validation splits its own rows, and never sees ``validation``.

    Attributes:
        metric: Known once there is a member.
        train_scores: Its value on the training rows after each member.
        validated: The predictions for the validation rows after each member.
        losses: Its value on those, signed so that lower is better.
        best, kept: The number of members that validates best, and the number to keep.
    """

    def __init__(
        self,
        predictor: StudyPredictor,
        rows: Rows,
        params: Mapping[str, Any] | None,
        shrinkage: float | None,
        seed: int,
        holdout: float | None = None,
    ) -> None:
        self._predictor, self._params, self._seed = predictor, dict(params or {}), seed
        self._weighs_rows = _takes_weights(
            attempt(predictor.runner.build, Job(self._params, seed, rows))
        )
        # Resampling and residuals are noisier than weights, and need shorter steps and more checks.
        self._shrinkage = shrinkage or (1.0 if self._weighs_rows else SHRINKAGE)
        if holdout is None:
            holdout = _WEIGHTED_HOLDOUT if self._weighs_rows else DEFAULT_VALIDATION_SIZE
        self.train, self.validation = predictor.runner.splitter.holdout(rows, holdout, seed)
        self.jobs: list[Job] = []
        self.outcomes: list[Outcome] = []
        self.weights: list[float] = []
        self.offsets: list[Any] = []
        self.train_scores: list[float] = []
        self.validated: list[np.ndarray] = []
        self.losses: list[float] = []
        self.kept = self.best = 0
        self._margin: float | None = None
        self._rows = np.concatenate([self.train, self.validation])
        self._emphasis = np.full(len(self.train), 1 / len(self.train))
        self._total: Any = 0.0
        self._centre, self._scale = 0.0, 1.0

    def next_job(self) -> Job:
        job = Job(self._params, derive_seed(self._seed, MEMBER_SEED, len(self.jobs)), self.train)
        job = replace(job, label=f"member_{len(self.jobs)}")
        if not self.jobs:
            return job
        if self._predictor.task != "regression":
            if self._weighs_rows:
                return replace(job, weights=self._emphasis * len(self.train))
            generator = np.random.default_rng(job.seed)
            return replace(
                job, train=generator.choice(self.train, len(self.train), p=self._emphasis)
            )
        residuals = self._predictor.targets()[self.train] - self._total[: len(self.train)]
        # Standardised, since a network with settings made for the targets learns small ones badly.
        self._centre = residuals.mean(0)
        self._scale = float((residuals - self._centre).std()) or 1.0
        targets = np.zeros(self._predictor.targets().shape)
        targets[self.train] = (residuals - self._centre) / self._scale
        return replace(
            job, targets=targets.reshape(np.asarray(self._predictor.runner.data.targets).shape)
        )

    def add(self, job: Job, outcome: Outcome) -> None:
        predictor, trained = self._predictor, len(self.train)
        own = predictor.calibrated(job, outcome, self._rows)
        targets, task = predictor.targets()[self._rows], predictor.task
        if task == "regression":
            shrinkage = self._shrinkage if self.jobs else 1.0
            self.weights.append(shrinkage * self._scale)
            self.offsets.append(shrinkage * self._centre + np.zeros(own.shape[1:]))
        else:
            self.weights.append(self._reweigh(own[:trained], targets[:trained]))
            self.offsets.append(0.0)
        self.jobs.append(job)
        self.outcomes.append(outcome)
        self._total = self._total + self._share(len(self.jobs) - 1, own)
        whole = self._whole(self._total, len(self.jobs))
        self.metric = EnsembleMetric(predictor.setup.monitor, task)
        self.train_scores.append(self.metric.score(whole[:trained], targets[:trained]))
        self.validated.append(whole[trained:])
        self.losses.append(self.metric.sign * self.metric.score(whole[trained:], targets[trained:]))
        self.is_broken = not np.isfinite(whole).all()
        self._choose(targets[trained:])

    def round_to_keep(self, losses: np.ndarray) -> int:
        """Its place, from each round's losses on some blocks of rows."""
        best = lowest_mean(losses)
        if self._margin is None:
            return best
        means = losses.mean(1)
        return int(np.flatnonzero(means <= means[best] + self._margin).max(initial=best))

    def keep_the_best(self) -> None:
        self.kept, self._margin = self.best, None

    def last_round(self, patience: int | None) -> int:
        """The one at which to give up, unless validation gets better by then."""
        if patience is not None:
            return self.best + patience
        if self._predictor.task == "regression":
            return self.kept + _PATIENCE
        return self.kept + max(self.kept, _WEIGHTED_PATIENCE if self._weighs_rows else _PATIENCE)

    def predictions(self, rows: Rows, part: str) -> np.ndarray:
        """Of the members that are kept."""
        pairs = list(zip(self.jobs, self.outcomes, strict=True))[: self.kept]
        each = (self._predictor.calibrated(*pair, rows, part) for pair in pairs)
        return self._whole(sum(self._share(*numbered) for numbered in enumerate(each)), self.kept)

    def _choose(self, targets: np.ndarray) -> None:
        """Votes seldom overfit and validation is noisy, so only a clear loss drops later rounds."""
        losses = np.nan_to_num(self.losses, nan=np.inf, posinf=np.inf)
        self.best = int(losses.argmin()) + 1
        if self._predictor.task != "regression":
            units = self._predictor.setup.splitter.units(self.validation)
            best = self.metric.estimate(self.validated[self.best - 1], targets, units)
            self._margin = max(
                np.nan_to_num(best.high - best.low) / 2, _LEAST_MARGIN_ROWS / len(targets)
            )
        self.kept = self.round_to_keep(losses[:, None]) + 1

    def _share(self, member: int, predictions: np.ndarray) -> np.ndarray:
        if (task := self._predictor.task) != "regression":
            predictions = row_scores.as_votes(torch.from_numpy(predictions), task).numpy()
        return self.weights[member] * predictions + self.offsets[member]

    def _whole(self, total: Any, members: int) -> np.ndarray:
        return (
            total if self._predictor.task == "regression" else total / sum(self.weights[:members])
        )

    def _reweigh(self, probabilities: np.ndarray, targets: np.ndarray) -> float:
        task = self._predictor.task
        if targets.ndim > 1:
            raise ValueError("Boosting needs one class for each row, not several labels.")
        wrong = row_scores.row_errors(probabilities, targets, task).numpy()
        least = 0.5 / len(wrong)
        error = float(np.clip(self._emphasis @ wrong, least, 1 - least))
        classes = probabilities.shape[1] if task == "multiclass" else 2
        weight = self._shrinkage * float(np.log((1 - error) / error * (classes - 1)))
        # A member no better than chance gets next to no say, and the next starts afresh.
        self._emphasis = self._emphasis * np.exp(weight * wrong) if weight > 0 else 1 + 0 * wrong
        self._emphasis /= self._emphasis.sum()
        return max(weight, 1e-9)


def grow(
    chains: Sequence[Chain], members: int, patience: int | None
) -> tuple[list[Job], list[Outcome]]:
    """Add members to all the chains, a round at a time. Gives every job with its outcome."""
    runner, growing = chains[0]._predictor.runner, list(chains)
    every_job, every_outcome = [], []
    while growing:
        jobs = [chain.next_job() for chain in growing]
        outcomes = runner.with_models(jobs, runner.run(jobs))
        every_job += jobs
        every_outcome += outcomes
        for chain, job, outcome in zip(list(growing), jobs, outcomes, strict=True):
            if not outcome.error:
                chain.add(job, outcome)
            has_ended = len(chain.jobs) >= members or outcome.error or chain.is_broken
            if has_ended or len(chain.jobs) >= chain.last_round(patience):
                if patience is not None:
                    chain.keep_the_best()
                growing.remove(chain)
    return every_job, every_outcome


def _takes_weights(model: Any) -> bool:
    return (
        is_estimator(model) and is_classifier(model) and has_fit_parameter(model, "sample_weight")
    )
