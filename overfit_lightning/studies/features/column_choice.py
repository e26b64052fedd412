"""Chooses how many of the ranked columns to keep, on validation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from overfit_lightning.studies.features.importance import Ranker
from overfit_lightning.studies.folds import Folds, Trial, run_for_trials

_FIRST_COUNTS, _FINER_COUNTS = 9, 4


@dataclass
class ColumnChoice:
    """The selection that one set of training rows makes, by folds of its own.

    Attributes:
        folds: Of those rows. Each ranks the columns for itself, so that no count is flattered.
        rankings: The columns of each fold, the most important first.
        importance: Of each column, from all those rows.
        trials: By the number of columns kept.
    """

    folds: Folds
    rankings: list[np.ndarray]
    importance: np.ndarray
    trials: dict[int, Trial] = field(default_factory=dict)

    @property
    def count(self) -> int:
        """The fewest columns whose loss is within one standard error of the best count's."""
        counts = sorted(self.trials)
        losses = self.folds.losses([self.trials[x] for x in counts], self.folds.runner.watched)
        if not (is_finite := np.isfinite(losses).all(1)).any():
            raise RuntimeError("No number of columns gave a finite score on every fold.")
        # Paired, since the folds differ from each other far more than the counts do.
        excess = losses[is_finite] - losses[losses.mean(1).argmin()]
        is_close = excess.mean(1) <= excess.std(1, ddof=1) / np.sqrt(excess.shape[1])
        return int(np.array(counts)[is_finite][is_close][0])

    @property
    def columns(self) -> np.ndarray:
        return np.sort(ranked(self.importance)[: self.count])

    def finer_counts(self) -> list[int]:
        count = self.count
        below = max((other for other in self.trials if other < count), default=0)
        between = np.linspace(below, count, _FINER_COUNTS + 2).round().astype(int).tolist()
        return sorted({x for x in between if below < x < count})


def choose_columns(
    ranker: Ranker, all_folds: Sequence[Folds], counts: Sequence[int] | None
) -> list[ColumnChoice]:
    """A choice for each set of folds. Their jobs run together, so that they fill stacks."""
    row_sets = [rows for x in all_folds for rows in (*(train for train, _ in x.pairs), x.rows)]
    found, choices = iter(ranker.importances(row_sets)), []
    for folds in all_folds:
        choices.append(ColumnChoice(folds, [ranked(next(found)) for _ in folds.pairs], next(found)))
    _try_counts(
        ranker, choices, [counts or first_counts(len(choices[0].importance))] * len(choices)
    )
    if counts is None:
        _try_counts(ranker, choices, [choice.finer_counts() for choice in choices])
    return choices


def first_counts(columns: int) -> list[int]:
    if columns <= _FIRST_COUNTS:
        return list(range(1, columns + 1))
    return sorted(set(np.geomspace(1, columns, _FIRST_COUNTS).round().astype(int).tolist()))


def ranked(importance: np.ndarray) -> np.ndarray:
    return np.argsort(-importance, kind="stable")


def _try_counts(
    ranker: Ranker, choices: list[ColumnChoice], counts: Sequence[Sequence[int]]
) -> None:
    pairs = []
    for choice, own_counts in zip(choices, counts, strict=True):
        for count in own_counts:
            trial = choice.trials[count] = Trial(dict(ranker.params), [], [])
            for fold, ranking in enumerate(choice.rankings):
                columns = np.sort(ranking[:count])
                job = choice.folds.job(ranker.params, fold, columns=columns, keeps_model=False)
                pairs.append((trial, replace(job, label=f"{count}_columns/{job.label}")))
    run_for_trials(ranker.predictor.runner, pairs)
