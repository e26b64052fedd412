"""The kinds of fold that the studies and the threshold tuner share. All are of row numbers."""

import warnings

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, TimeSeriesSplit

from overfit_lightning.scoring.arrays import Integers

Folds = list[tuple[Integers, Integers]]


def stratified_folds(count: int, strata: Integers, groups: Integers | None, seed: int) -> Folds:
    kind = StratifiedKFold if groups is None else StratifiedGroupKFold
    with warnings.catch_warnings(action="ignore"):  # that a class is rarer than the folds
        return list(kind(count, shuffle=True, random_state=seed).split(strata, strata, groups))


def forward_folds(count: int, times: Integers, gap: int = 0) -> Folds:
    """Each fold holds out later rows. ``times`` count from 0, and equal ones stay together."""
    moments = TimeSeriesSplit(count, gap=gap).split(np.arange(times.max() + 1))
    return [
        (np.flatnonzero(times <= past[-1]), np.flatnonzero((now[0] <= times) & (times <= now[-1])))
        for past, now in moments
    ]


def outside_groups(train: Integers, held: Integers, groups: Integers | None) -> Integers:
    """The training rows that share no group with a held-out one."""
    return train if groups is None else train[~np.isin(groups[train], groups[held])]
