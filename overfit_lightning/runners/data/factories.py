"""Opens the data modules that a factory builds, and checks that they follow their rows."""

from collections.abc import Sized
from contextlib import suppress
from typing import Any

from torch.utils._pytree import tree_leaves

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.runners.job import Job, Rows
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.store.describing import describe_contents
from overfit_lightning.runners.trainer_runner import make_trainer, quiet_lightning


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
    """Refuse a factory that serves the same for other rows, as one with splits of its own does."""
    quarter = len(job.train) // 4

    def served(train: Rows, validation: Rows) -> list[Any]:
        with private_randomness(setup.device):
            return list(map(_outline, opened(setup, job, model, train, validation)[1:]))

    sides = []
    # Whatever fails here fails in the job too, or only for want of rows.
    with suppress(Exception):
        one = served(job.train[: 3 * quarter], job.train[3 * quarter :])
        other = served(job.train[: 2 * quarter], job.train[2 * quarter :])
        sides = [
            x for x, *pair in zip(("train", "val"), one, other, strict=True) if pair[0] == pair[1]
        ]
    if sides:
        raise ValueError(
            f"The data module's {sides[0]}_dataloader serves the same whatever rows it is given, "
            "so the folds would not be the ones that are reported. `dataset` must be a function "
            "of (train_rows, val_rows) that builds its two loaders from those rows."
        )


def _outline(loaders: Any) -> Any:
    def outline(loader: Any) -> Any:
        parts = (loader, getattr(loader, "sampler", None), getattr(loader, "dataset", None))
        lengths = []
        for part in parts:
            with suppress(TypeError):  # a stream's loader has the method and no length
                lengths.append(len(part) if isinstance(part, Sized) else None)
        return lengths, describe_contents(next(iter(loader)))

    return list(map(outline, tree_leaves(loaders)))
