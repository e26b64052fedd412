"""Sets rows aside for one look at the end."""

from numbers import Real
from typing import Any

import numpy as np

from overfit_lightning.runners.data.overlap import is_training_data
from overfit_lightning.runners.data.source import Data
from overfit_lightning.runners.data.splits import ASK_FOR_GROUPS
from overfit_lightning.runners.job import Rows, derive_seed
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.studies.folds import TEST_SEED

_USUAL_SHARE = 0.2


def set_test_aside(runner: JobRunner, test: Any) -> tuple[Rows, Rows | None]:
    """The rows to work with and the test rows, which are of ``test`` if that is a dataset."""
    rows = runner.splitter.rows
    if test is None or test is False:
        return rows, None
    if isinstance(test, Real):
        if runner.splitter.parts is not None:
            raise ValueError(f"The test rows have to be split off. {ASK_FOR_GROUPS}")
        share = _USUAL_SHARE if test is True else float(test)
        return runner.splitter.holdout(rows, share, derive_seed(runner.seed, TEST_SEED))
    if runner.data.factory is not None or callable(test):
        raise ValueError("With a data module factory, `test` must be the share to split off.")
    data = Data(test, like=runner.data)
    if is_training_data(data, runner.data):
        raise ValueError(
            "`test` is the training data itself, or mostly taken from it. Pass test=0.2 to split "
            "some off."
        )
    runner.amend(test_data=data)
    return rows, np.arange(data.count)
