"""Opens the data modules that a factory builds, and checks that they follow their rows."""

from collections.abc import Sized
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.runners.data.overlap import is_mostly_among
from overfit_lightning.runners.job import Job, Rows
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.store.describing import describe_contents
from overfit_lightning.runners.trainer_runner import make_trainer, quiet_lightning
from overfit_lightning.scoring.arrays import as_array

_MOST_ROWS_COMPARED, _LEAKED_SHARE = 256, 0.35


def opened(setup: Setup, job: Job, model: Any, train: Rows, validation: Rows) -> tuple[Any, ...]:
    """The data module, set up for a fit, and its training and validation loaders."""
    datamodule = setup.datamodule(job, model, train, validation)
    with quiet_lightning():
        options = setup.trainer_options(job) | {"callbacks": [], "logger": False}
        datamodule.trainer = make_trainer(model, options, setup.device)
    datamodule.prepare_data()
    datamodule.setup("fit")
    return datamodule, datamodule.train_dataloader(), datamodule.val_dataloader()


def require_rows_are_used(setup: Setup, job: Job, model: Any) -> None:
    """Refuse a factory that serves other rows than it is given, as one with its own split does."""
    count = min(len(job.train) // 4, _MOST_ROWS_COMPARED)
    rows, problem = job.train[: 4 * count], None

    def loaders(train: Rows, validation: Rows) -> tuple[Any, ...]:
        return opened(setup, job, model, train, validation)[1:]

    # Whatever fails here fails in the job too, or only for want of rows or of their order.
    with suppress(Exception), private_randomness(setup.device):
        one = list(map(_outline, loaders(rows[: 2 * count], rows[2 * count : 3 * count])))
        other = list(map(_outline, loaders(rows[count : 3 * count], rows[3 * count :])))
        for side, ours, theirs in zip(("train", "val"), one, other, strict=True):
            if ours == theirs:
                problem = problem or f"{side}_dataloader serves the same whatever rows it is given"
        trained, scored = (_rows_in(x, 4 * count) for x in loaders(rows[count:], rows[:count]))
        if not problem and is_mostly_among(scored, trained, scored, _LEAKED_SHARE):
            problem = "train_dataloader serves rows that were given for validation"
    if problem:
        raise ValueError(
            f"The data module's {problem}, so the folds would not be the ones that are reported. "
            "`dataset` must be a function of (train_rows, val_rows) that builds its two loaders "
            "from those rows."
        )


def _rows_in(loader: Any, most: int) -> np.ndarray:
    """A hash of each row that it serves."""

    def rows(batch: Any) -> Any:
        tensors = [x for x in tree_leaves(batch) if isinstance(x, Tensor) and x.ndim]
        return (
            hash(b"".join(as_array(x).tobytes() for x in row)) for row in zip(*tensors, strict=True)
        )

    return np.array(list(islice(chain.from_iterable(map(rows, loader)), most)))


def _outline(loaders: Any) -> Any:
    def outline(loader: Any) -> Any:
        parts = (loader, getattr(loader, "sampler", None), getattr(loader, "dataset", None))
        lengths = []
        for part in parts:
            with suppress(TypeError):  # a stream's loader has the method and no length
                lengths.append(len(part) if isinstance(part, Sized) else None)
        return lengths, describe_contents(next(iter(loader)))

    return list(map(outline, tree_leaves(loaders)))
