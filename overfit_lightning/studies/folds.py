"""The folds of a study: the jobs that they make, and the estimates that their scores give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from overfit_lightning.runners.job import HELD_OUT, TRAIN, Job, Outcome, Rows, Watched, derive_seed
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.scoring.intervals import (
    SHARED_TRAINING_ROWS,
    Estimate,
    corrected_mean,
    range_of,
)
from overfit_lightning.scoring.selection import Chooser, cross_fitted_losses, lowest_mean

BLOCKS = 5
# The first place of each seed's path, so that no two parts of a study draw alike.
FOLD_SEED, TEST_SEED, REFIT_SEED, MEMBER_SEED, INNER_SEED = range(5)


@dataclass(frozen=True)
class Trial:
    """One setting, with a job and an outcome for each fold that it has run."""

    params: dict[str, Any]
    jobs: list[Job]
    outcomes: list[Outcome]

    @property
    def error(self) -> str | None:
        return next((outcome.error for outcome in self.outcomes if outcome.error), None)

    def scores(self, name: str, part: str) -> np.ndarray:
        return np.array([x.scores.get(part, {}).get(name, np.nan) for x in self.outcomes])


class Folds:
    """A single split shows no spread, so its held-out rows are also scored in blocks."""

    def __init__(
        self, runner: JobRunner, cv: Any, rows: Rows | None = None, *, is_inner: bool = False
    ) -> None:
        self.runner, splitter = runner, runner.splitter.inner if is_inner else runner.splitter
        self.rows = splitter.rows if rows is None else rows
        self.pairs = splitter.folds(cv, self.rows, runner.seed)
        self._blocks: dict[str, Rows] = {}
        if len(self.pairs) == 1:
            blocks = runner.splitter.blocks(self.pairs[0][1], BLOCKS, runner.seed)
            self._blocks = {f"block_{number}": block for number, block in enumerate(blocks)}
        trained, held_out = (sum(map(len, side)) for side in zip(*self.pairs, strict=True))
        self._overlap = 0.0 if self._blocks else held_out / trained

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def description(self) -> list[Any]:
        return [np.concatenate(side) for side in zip(*self.pairs, strict=True)]

    def job(self, params: Mapping[str, Any], fold: int, **changes: Any) -> Job:
        """Every setting has the same seed on a fold, so that they differ by less luck."""
        train, held_out = self.pairs[fold]
        train = changes.pop("train", train)
        seed = derive_seed(self.runner.seed, FOLD_SEED, fold)
        job = Job(params, seed, train, {HELD_OUT: held_out, **self._blocks, TRAIN: train})
        return replace(job, label=f"fold_{fold}", **changes)

    def extend(self, trials: Sequence[Trial], folds: Sequence[int], **changes: Any) -> None:
        """Run these folds for each of the settings, all at once."""
        pairs = [(x, self.job(x.params, fold, **changes)) for x in trials for fold in folds]
        run_for_trials(self.runner, pairs)

    def replicates(self, trial: Trial, name: str) -> np.ndarray:
        """The held-out scores whose spread gives the interval; NaN for those not run."""
        if self._blocks:
            return np.array([trial.scores(name, block)[0] for block in self._blocks])
        scores = trial.scores(name, HELD_OUT)
        return np.pad(scores, (0, len(self) - len(scores)), constant_values=np.nan)

    def losses(self, trials: Sequence[Trial], watched: Watched) -> np.ndarray:
        """As ``scoring.selection`` takes them."""
        losses = np.array([watched.sign * self.replicates(x, watched.name) for x in trials])
        for row, trial in zip(losses, trials, strict=True):
            ran = row if self._blocks else row[: len(trial.outcomes)]
            ran[~np.isfinite(ran)] = np.inf
        return losses

    def estimate(self, trial: Trial, name: str, part: str = HELD_OUT) -> Estimate:
        """Over the jobs that finished. One that diverged makes the mean NaN."""
        scores = trial.scores(name, part)[[not outcome.error for outcome in trial.outcomes]]
        if self._blocks and part == HELD_OUT and len(scores):
            scores, whole = self.replicates(trial, name), float(scores[0])
            return corrected_mean(scores).around(whole).within(*range_of(name, scores))
        return self.mean_of(scores).within(*range_of(name, scores))

    def sign_of(self, name: str, outcome: Outcome) -> float:
        """The factor that makes lower values of a metric better; NaN if that is unknown."""
        watched = self.runner.watched
        mode = watched.mode if name == watched.name else outcome.mode_of(name)
        return {"min": 1, "max": -1, None: np.nan}[mode]

    def mean_of(self, replicates: np.ndarray) -> Estimate:
        return corrected_mean(replicates, self._overlap)

    def corrected(
        self,
        trials: Sequence[Trial],
        winner: Trial,
        watched: Watched,
        choose: Chooser = lowest_mean,
    ) -> Estimate:
        """The winner's score, less the luck of having won."""
        own = self.estimate(winner, watched.name)
        chosen = watched.sign * cross_fitted_losses(self.losses(trials, watched), choose)
        replicates = self.replicates(winner, watched.name)
        luck = chosen.mean() - replicates.mean()
        # Each fold votes in the others' choices, so their scores are correlated.
        shared = (SHARED_TRAINING_ROWS - 1) / len(chosen) if len(trials) > 1 else 0.0
        estimate = corrected_mean(max(chosen, replicates, key=np.var), self._overlap + shared)
        estimate = estimate.around(own.mean + watched.sign * max(watched.sign * luck, 0.0))
        return estimate.within(*range_of(watched.name, np.append(replicates, chosen)))


def run_for_trials(runner: JobRunner, pairs: Sequence[tuple[Trial, Job]]) -> None:
    for (trial, job), outcome in zip(pairs, runner.run([job for _, job in pairs]), strict=True):
        trial.jobs.append(job)
        trial.outcomes.append(outcome)


def everything_run(trials: Sequence[Trial]) -> Iterator[list[Any]]:
    """The jobs, and then the outcomes."""
    yield [job for trial in trials for job in trial.jobs]
    yield [outcome for trial in trials for outcome in trial.outcomes]


def follow_folds(runner: JobRunner, cv: Any) -> Any:
    """Every other split will keep the time order or groups of ``cv``. Returns ``cv`` for reuse."""
    cv = list(cv) if isinstance(cv, Iterator) else cv
    runner.amend(splitter=runner.splitter.following(cv))
    return cv
