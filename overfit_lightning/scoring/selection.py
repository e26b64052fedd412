"""Choosing among settings by their losses on folds, and what that choice is really worth.

``losses`` has a row for each setting and a column for each fold, lower being better. NaN marks
a fold that was not run, and infinity one that failed or diverged.
"""

from collections.abc import Callable

import numpy as np

Chooser = Callable[[np.ndarray], int]


def lowest_mean(losses: np.ndarray) -> int:
    return int(_means(losses).argmin())


def simplest_within_one_error(losses: np.ndarray, complexity: np.ndarray) -> int:
    """The least complex setting whose mean is within one standard error of the best."""
    means, best = _means(losses), lowest_mean(losses)
    folds = losses.shape[1]
    is_known = folds > 1 and np.isfinite(means[best])
    error = losses[best].std(ddof=1) / np.sqrt(folds) if is_known else 0.0
    close = np.flatnonzero(means <= means[best] + error)
    return int(close[np.lexsort((means[close], complexity[close]))[0]])


def hopeless(losses: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Settings whose mean is worse than the leader's worst fold (Bergman et al. 2024).

    The leader is the best of these settings and the ``earlier`` ones, on the same folds.
    """
    everyone = np.vstack([losses, earlier])
    worst = everyone[lowest_mean(everyone)].max()
    return (_means(losses) > worst) | np.isinf(_means(losses))


def cross_fitted_losses(losses: np.ndarray, choose: Chooser = lowest_mean) -> np.ndarray:
    """Each fold's loss under the setting that the other folds choose.

    The winner's own mean is flattered by the luck that made it win. Here no fold has a say in the
    choice that it scores. Settings that were dropped still stand on the folds that they ran.
    """
    ran = ~np.isnan(losses)
    ran &= ~np.isinf(losses).any(1, keepdims=True)
    chosen = []
    for fold in range(losses.shape[1]):
        candidates = ran[:, fold]
        voters = ran[candidates].all(0) & (np.arange(losses.shape[1]) != fold)
        evidence = np.where(candidates[:, None], losses[:, voters], np.nan)
        chosen.append(losses[choose(evidence), fold] if voters.any() else np.nan)
    return np.array(chosen)


def _means(losses: np.ndarray) -> np.ndarray:
    means = losses.mean(1)
    return np.where(np.isnan(means), np.inf, means)
