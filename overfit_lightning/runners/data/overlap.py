"""Notices a test set that is the training data."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch.utils.data import Subset

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.runners.data.conversion import as_array
from overfit_lightning.runners.data.source import Data, is_tensors
from overfit_lightning.runners.store.describing import describe_contents

# Where rows repeat by nature, as in a table of a few categories, a test row may well equal one.
_DISTINCT_SHARE, _FOUND_SHARE = 0.95, 0.5
_ROWS_COMPARED, _FEWEST = 16, 12


def is_training_data(test: Data, train: Data) -> bool:
    """Whether the test rows are the training rows, or mostly taken from them."""
    ours, theirs = _row_marks(test), _row_marks(train)
    if ours is None or theirs is None:
        (test_base, ours), (base, theirs) = _within(test.source), _within(train.source)
        if not (test_base is base or _start_alike(test_base, base)):
            return False
    if len(ours) == len(theirs) and (np.sort(ours) == np.sort(theirs)).all():
        return True
    return is_mostly_among(ours, theirs, theirs, _FOUND_SHARE)


def is_mostly_among(rows: np.ndarray, others: np.ndarray, sample: np.ndarray, share: float) -> bool:
    """Of rows by their hashes. ``sample`` shows whether rows repeat by nature."""
    are_distinct = len(sample) >= _FEWEST and len(np.unique(sample)) >= _DISTINCT_SHARE * len(
        sample
    )
    return are_distinct and bool(np.isin(rows, others).mean() > share)


def _row_marks(data: Data) -> np.ndarray | None:
    """A hash of each row's inputs, if they are all at hand."""
    if not (isinstance(data.source, tuple) or is_tensors(data.source)):
        return None
    inputs = data.source.tensors[0] if is_tensors(data.source) else data.source[0]
    if isinstance(inputs, tuple | dict):
        return None
    if sparse.issparse(inputs):
        inputs = inputs @ np.random.default_rng(0).random(inputs.shape[1])
    if (array := as_array(inputs)).dtype.kind in "biuf":
        rows = array.reshape(len(array), -1)
        return np.array([hash(row.astype(np.float32).tobytes()) for row in rows])
    return pd.util.hash_pandas_object(pd.DataFrame(array), index=False).to_numpy()


def _within(source: Any) -> tuple[Any, np.ndarray]:
    """The whole dataset, and which of its rows these are."""
    if isinstance(source, Subset):
        base, rows = _within(source.dataset)
        return base, rows[as_array(source.indices)]
    return source, np.arange(len(source[1] if isinstance(source, tuple) else source))


def _start_alike(one: Any, other: Any) -> bool:
    def start(source: Any) -> Any:
        if isinstance(source, tuple):
            return describe_contents(source)
        with private_randomness(torch.device("cpu")):
            rows = range(min(len(source), _ROWS_COMPARED))
            return len(source), describe_contents([source[row] for row in rows])

    return start(one) == start(other)
