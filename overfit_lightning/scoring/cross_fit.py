"""Folds for scoring a tuned value on rows that did not tune it, and that score's interval."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from overfit_lightning.curves.arguments import require_count, require_number
from overfit_lightning.scoring.arrays import Floats, Integers, as_array
from overfit_lightning.scoring.folds import forward_folds, outside_groups, stratified_folds
from overfit_lightning.scoring.score_layout import CannotTuneError

Mask = NDArray[np.bool_]

_MAX_BLOCKS, _MAX_TIME_BLOCKS = 200, 30
# Each fold tunes the others, so luck counts twice. On noise that doubles the score's variance.
_SHARED_TUNING = 2.0


def require_folds(cv: Any, confidence: float, seed: int) -> None:
    if isinstance(cv, str) or not hasattr(cv, "split"):
        require_count("cv", cv, minimum=2)
    require_number("confidence", confidence, low=0.5, high=0.9999)
    require_count("seed", seed, minimum=0)


class CrossFit:
    """Splits rows into folds, and into blocks that can be taken as independent.

    Attributes:
        blocks: Each row's block: whole groups, a stretch of time, or random rows.
        size: How many blocks there are.
    """

    def __init__(
        self, rows: int, cv: Any, groups: Any, times: Any, confidence: float, seed: int
    ) -> None:
        require_folds(cv, confidence, seed)
        self._cv, self._seed, self._tail = cv, seed, (1 - confidence) / 2
        self._groups, self._times = _ranks("groups", groups, rows), _ranks("times", times, rows)
        self._has_splitter = hasattr(cv, "split")
        if self._has_splitter and times is not None:
            raise ValueError("Pass `times` or a splitter as `cv`, not both.")
        units = np.arange(rows) if self._groups is None else self._groups
        self._shuffled = np.random.default_rng(seed).permutation(units.max() + 1)
        if self._groups is None and (self._has_splitter or self._times is not None):
            # A user's splitter may be there because neighbouring rows are alike.
            units = units if self._times is None else self._times
            self.size = min(units.max() + 1, _MAX_TIME_BLOCKS)
            self.blocks = units * self.size // (units.max() + 1)
        else:
            self.size = min(len(self._shuffled), _MAX_BLOCKS)
            self.blocks = self._shuffled[units] % self.size

    def folds(self, strata: Integers) -> Iterator[tuple[Mask, Mask]]:
        """The rows to tune on and the rows to score, for each fold."""
        for tuning, scoring in self._splits(strata):
            masks = np.zeros((2, len(strata)), dtype=bool)
            masks[0, outside_groups(tuning, scoring, self._groups)] = masks[1, scoring] = True
            if not masks[0].any():
                raise CannotTuneError(
                    "A fold has no rows to tune on that are outside the groups it scores. Use "
                    "`times` without `groups` if new rows will come from the same groups."
                )
            yield masks[0], masks[1]

    def margin(self, left_out: Floats) -> float:
        """Half the interval of a score, from its values without each block (the jackknife)."""
        if len(left_out) < 2:
            return np.inf
        variance = _SHARED_TUNING * (len(left_out) - 1) * left_out.var()
        return float(stats.t.isf(self._tail, len(left_out) - 1) * np.sqrt(variance))

    def bounded_interval(
        self, score: float, left_out: Floats, bounds: tuple[float, float], rows: int, rarest: int
    ) -> tuple[float, float]:
        """Wilson's interval, for as many independent rows as would give that margin.

        A score that no block moves, such as a perfect one, counts the rarest class's cases or
        the groups, whichever are fewer.
        """
        low, span = bounds[0], bounds[1] - bounds[0]
        share = float(np.clip((score - low) / span, 0, 1))
        z, margin = stats.norm.isf(self._tail), self.margin(left_out) / span
        if margin > 1e-12:
            count = min(share * (1 - share) * (z / margin) ** 2, rows)
        else:
            count = rarest if self._groups is None else min(rarest, self._groups.max() + 1)
        centre = count * share + z**2 / 2
        half = z * np.sqrt(count * share * (1 - share) + z**2 / 4)
        ends = np.clip(np.array([centre - half, centre + half]) / (count + z**2), 0, 1)
        return min(float(low + span * ends[0]), score), max(float(low + span * ends[1]), score)

    def _splits(self, strata: Integers) -> Iterable[tuple[Any, Any]]:
        if self._has_splitter:
            return self._cv.split(strata[:, None], strata, self._groups)
        if (times := self._times) is not None:
            return forward_folds(min(self._cv, times.max()), times)
        count = min(self._cv, self.size)
        if self._groups is not None:
            count = min(count, max(np.bincount(strata).max(), 2))
            return stratified_folds(count, strata, self.blocks, self._seed)
        # Dealt like cards, class by class. StratifiedKFold would take longer than the tuning.
        narrow = strata.astype(np.min_scalar_type(strata.max()))
        dealt = self._shuffled[np.argsort(narrow[self._shuffled], kind="stable")]
        fold = np.empty(len(strata), dtype=np.uint8)
        fold[dealt] = np.arange(len(strata)) % count
        return ((fold != at, fold == at) for at in range(count))


def _ranks(name: str, values: Any, rows: int) -> Integers | None:
    if values is None:
        return None
    if (array := as_array(values)).shape != (rows,):
        raise ValueError(
            f"`{name}` must have one value for each of {rows} rows, got {array.shape}."
        )
    ranks, distinct = pd.factorize(array, sort=True)
    if ranks.min() < 0:
        raise ValueError(f"`{name}` has missing values.")
    if len(distinct) < (least := 3 if name == "times" else 2):
        raise CannotTuneError(f"`{name}` must have at least {least} distinct values.")
    return ranks
