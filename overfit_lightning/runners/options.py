"""The options that every study takes, and their checks."""

import inspect
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypedDict

from torch import nn
from torch.utils.data import DataLoader

from overfit_lightning.curves.names import Mode
from overfit_lightning.runners.setup import is_estimator
from overfit_lightning.runners.tasks import (
    RunnerChoice,
)


class StudyOptions(TypedDict, total=False):
    """The options that every study takes. ``JobRunner`` describes them."""

    trainer: Mapping[str, Any] | None
    batch_size: int
    loader: Mapping[str, Any] | None
    score_dataset: Any
    labels: Any
    groups: Any
    ordered: bool
    stratify: bool
    validation_size: float | None
    monitor: str | None
    mode: Mode | None
    seed: int
    n_jobs: int | None
    runner: RunnerChoice
    folder: str | PathLike[str] | None
    progress: bool


def require_factory(make_model: Any) -> None:
    if isinstance(make_model, nn.Module) or not (callable(make_model) or is_estimator(make_model)):
        raise TypeError(
            "`make_model` must build a fresh model for every job: pass the class, or a function "
            f"such as `lambda: Model(...)`. Got an instance of {type(make_model).__name__}."
        )


def require_options(trainer: Any, loader: Any) -> None:
    for name, options in (("trainer", trainer), ("loader", loader)):
        if not isinstance(options, Mapping | None):
            raise TypeError(
                f"`{name}` must be a dict of keyword arguments, since every job gets a fresh "
                f"one. Got {type(options).__name__}."
            )
    own = {"dataset", "batch_size", "sampler", "batch_sampler", "generator"}
    if refused := set(loader or ()) - (
        inspect.signature(DataLoader.__init__).parameters.keys() - own
    ):
        raise ValueError(
            f"`loader` cannot set {', '.join(sorted(refused))}. Pass batch_size= by itself, and "
            "for a sampler pass a function that builds a data module from each job's rows."
        )
