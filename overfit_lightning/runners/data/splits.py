"""Every split of the rows. All keep the user's groups, time order and class shares."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn import model_selection

from overfit_lightning.runners.job import Rows
from overfit_lightning.scoring.folds import forward_folds, outside_groups, stratified_folds

Fold = tuple[Rows, Rows]

ASK_FOR_GROUPS = (
    "Your own folds may keep groups together, which that split must keep too. Pass `groups=`; if "
    "the rows are independent, groups=range(len(y))."
)


@dataclass(frozen=True, eq=False)
class Splitter:
    """What is known of the rows.

    Attributes:
        count: How many there are.
        strata: Each row's class as a number, if the labels are classes.
        groups: Each row's group as a number. A group is never on both sides of a split.
        ordered: The rows are in time order, so held-out rows come last.
        gap: The rows to skip before those.
        labels: For the user's own splitter.
        parts: A number for each row, shared by those that the user's own folds never part. Any
            groups that the study was not told of lie within these.
    """

    count: int
    strata: np.ndarray | None = None
    groups: np.ndarray | None = None
    ordered: bool = False
    gap: int = 0
    labels: np.ndarray | None = None
    parts: np.ndarray | None = None

    @property
    def rows(self) -> Rows:
        return np.arange(self.count)

    @property
    def inner(self) -> "Splitter":
        """For splitting a fold's training rows again, to stop or choose on one side."""
        return self if self.parts is None else replace(self, groups=self.parts)

    def following(self, cv: Any) -> "Splitter":
        """A splitter that keeps what the folds of ``cv`` show: time order, or groups."""
        if isinstance(cv, Real):
            return self
        folds = self.folds(cv, self.rows, 0)
        if (gap := min(int(held.min() - train.max()) - 1 for train, held in folds)) >= 0:
            return replace(self, ordered=True, gap=gap)
        # scikit-learn's splitters know no groups but those that they are handed.
        is_blind = type(cv).__module__.startswith("sklearn.")
        is_blind &= not isinstance(cv, model_selection.PredefinedSplit)
        if self.groups is not None or is_blind:
            return self
        parts = np.zeros(self.count, int)
        for train, held in folds:
            side = np.isin(self.rows, train) + 2 * np.isin(self.rows, held)
            parts = np.unique(3 * parts + side, return_inverse=True)[1]
        return replace(self, parts=parts)

    def folds(self, cv: Any, rows: Rows, seed: int) -> list[Fold]:
        """``cv`` is a count of folds, a held-out share, a splitter, or pairs of row numbers."""
        if isinstance(cv, Integral):
            folds = self._k_folds(int(cv), rows, seed)
        elif isinstance(cv, Real):
            folds = [self.holdout(rows, float(cv), seed)]
        elif isinstance(cv, model_selection.PredefinedSplit):
            folds = self._within(cv.split(), rows)
        elif hasattr(cv, "split") and not isinstance(cv, str):
            folds = self._by_splitter(_seeded(cv, seed), rows, _take(self.labels, rows))
        elif isinstance(cv, list | tuple) and cv:
            folds = self._within(cv, rows)
        else:
            raise ValueError(
                "`cv` must be a number of folds, a held-out share such as 0.2, a scikit-learn "
                f"splitter or a list of (training rows, held-out rows), got {cv!r}."
            )
        for number, fold in enumerate(folds):
            self._check(fold, f"Fold {number}")
        return folds

    def holdout(self, rows: Rows, share: float, seed: int) -> Fold:
        """The rows kept and the rows held out. Copies of a row stay together."""
        if not 0 < share < 1:
            raise ValueError(f"A held-out share must lie between 0 and 1, got {share!r}.")
        self._require_parts(rows, 2)
        if self.ordered:
            distinct = np.unique(rows)
            first = distinct[-max(round(share * len(distinct)), 1)]
            fold = self._purged(rows[rows < first - self.gap], rows[rows >= first])
        else:
            unit_of, order = self._shuffled_units(rows, seed)
            # Every so many along the classes in turn, which serves classes of any size.
            marks = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
            marks[-1] |= not marks.any()
            held = np.isin(unit_of, order[marks])
            fold = rows[~held], rows[held]
        self._check(fold, f"A split that holds out {share:.0%}")
        return fold

    def blocks(self, rows: Rows, count: int, seed: int) -> list[Rows]:
        """Up to ``count`` like parts of the rows, whose scores show how sure their mean is."""
        if self.ordered:
            return np.array_split(rows, min(count, len(rows)))
        unit_of, order = self._shuffled_units(rows, seed)
        block_of = (np.argsort(order) % count)[unit_of]
        return [rows[block_of == block] for block in range(min(count, len(order)))]

    def bootstrap(self, rows: Rows, seed: int) -> Fold:
        """A draw with replacement, and the rows that it missed."""
        unit_of, strata = self._units(rows)
        if self.ordered and self.groups is None:
            unit_of = self.units(rows)
            strata = np.zeros(unit_of.max() + 1, int)
        elif self.groups is None:
            unit_of, strata = np.arange(len(rows)), strata[unit_of]
        order, sizes = np.argsort(strata, kind="stable"), np.bincount(strata)
        starts = np.cumsum(sizes) - sizes
        drawn = order[starts[strata] + np.random.default_rng(seed).integers(sizes[strata])]
        copies = np.bincount(drawn, minlength=len(strata))[unit_of]
        return np.repeat(rows, copies), np.setdiff1d(rows, rows[copies > 0])

    def units(self, rows: Rows) -> np.ndarray:
        """A number for each row, shared by those that are alike: a group, or a stretch of time."""
        unit_of = self._units(rows)[0]
        if self.ordered and self.groups is None:
            return unit_of // max(round(len(rows) ** (1 / 3)), self.gap, 1)
        return unit_of

    def sample(self, rows: Rows, share: float, seed: int) -> Rows:
        """A share of the rows: the latest, if they are in time order."""
        return rows if share >= 1 else replace(self, gap=0).holdout(rows, share, seed)[1]

    def _k_folds(self, count: int, rows: Rows, seed: int) -> list[Fold]:
        self._require_parts(rows, count)
        units = len(self._units(rows)[1])
        if not 2 <= count <= units:
            kind = "rows" if self.groups is None else "groups"
            raise ValueError(
                f"`cv` must be from 2 to the number of {kind} ({units}), got {count}. For a "
                "single split, pass the held-out share, such as 0.2."
            )
        if self.ordered:
            in_time = forward_folds(count, np.arange(len(rows)), self.gap)
            return [self._purged(rows[train], rows[held]) for train, held in in_time]
        strata = np.zeros(len(rows), int) if self.strata is None else self.strata[rows]
        # Classes too small for a row in each fold are dealt out together with the largest.
        sizes = np.bincount(strata)
        strata = np.where(sizes[strata] < count, -1, strata)
        if (strata == -1).sum() < count:
            strata[strata == -1] = sizes.argmax()
        pairs = stratified_folds(count, strata, _take(self.groups, rows), seed)
        return [(rows[train], rows[held]) for train, held in pairs]

    def _require_parts(self, rows: Rows, count: int) -> None:
        is_inner = self.parts is not None and self.groups is self.parts
        if is_inner and len(self._units(rows)[1]) < count:
            raise ValueError(f"A fold's training rows have to be split again. {ASK_FOR_GROUPS}")

    def _by_splitter(self, splitter: Any, rows: Rows, labels: np.ndarray | None) -> list[Fold]:
        pairs = splitter.split(np.zeros((len(rows), 1)), labels, _take(self.groups, rows))
        return [(rows[train], rows[held]) for train, held in pairs]

    def _within(self, pairs: Iterable[Any], rows: Rows) -> list[Fold]:
        def named(numbers: Any) -> Rows:
            try:
                chosen = self.rows[np.asarray(numbers)]
            except IndexError as error:
                raise ValueError(f"`cv` must name rows of the dataset: {error}.") from error
            return chosen[np.isin(chosen, rows)]

        return [(named(train), named(held)) for train, held in pairs]

    def _purged(self, train: Rows, held: Rows) -> Fold:
        return outside_groups(train, held, self.groups), held

    def _units(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The unit, a group or a distinct row, of each row; and the rarest class in each unit."""
        owners = rows if self.groups is None else self.groups[rows]
        units, unit_of = np.unique(owners, return_inverse=True)
        rarest = np.zeros(len(units), int)
        if self.strata is not None:
            rarity = np.argsort(np.argsort(-np.bincount(self.strata), kind="stable"))
            np.maximum.at(rarest, unit_of, rarity[self.strata[rows]])
        return unit_of, rarest

    def _shuffled_units(self, rows: Rows, seed: int) -> tuple[np.ndarray, np.ndarray]:
        unit_of, strata = self._units(rows)
        return unit_of, np.lexsort((np.random.default_rng(seed).random(len(strata)), strata))

    def _check(self, fold: Fold, name: str) -> None:
        train, held = fold
        if not (len(train) and len(held)):
            side = "held-out" if len(train) else "training"
            raise ValueError(f"{name} has no {side} rows. There are too few rows or groups.")
        if len(shared := np.intersect1d(train, held)):
            raise ValueError(f"{name} both trains on and scores row {shared[0]}.")
        if self.groups is not None and np.isin(self.groups[held], self.groups[train]).any():
            raise ValueError(
                f"{name} has a group on both sides, which would leak. Pass a number as `cv`, or "
                "a splitter that keeps groups, such as GroupKFold."
            )
        if self.ordered and train.max() > held.min():
            raise ValueError(
                f"{name} trains on rows later than those it scores, and the rows are ordered. "
                "Pass a number as `cv`, or TimeSeriesSplit."
            )


def _take(values: np.ndarray | None, rows: Rows) -> np.ndarray | None:
    return None if values is None else values[rows]


def _seeded(splitter: Any, seed: int) -> Any:
    """A copy, since splitting advances a splitter's generator; unseeded ones get the study's."""
    splitter = copy.deepcopy(splitter)
    if getattr(splitter, "random_state", 0) is None:
        splitter.random_state = seed
    return splitter
