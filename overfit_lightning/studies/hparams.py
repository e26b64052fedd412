"""Writes settings and their scores for TensorBoard's HParams view."""

from collections.abc import Sequence
from itertools import count
from os import PathLike
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from overfit_lightning.runners.job import HELD_OUT, TRAIN
from overfit_lightning.runners.log_names import show_value
from overfit_lightning.studies.folds import Folds, Trial


def write_hparams(
    folds: Folds, trials: Sequence[Trial], log_dir: str | PathLike[str] | None
) -> None:
    """To ``log_dir``, or else inside the study's folder if it has one."""
    runner = folds.runner
    if log_dir is None and runner.folder is None:
        return
    root = Path(log_dir).expanduser() if log_dir else Path(runner.folder or "", "tensorboard")
    # Another study's runs may be there, and the view keeps only the first record of a run.
    version = next(x for n in count() if not (x := root / f"version_{n}").exists())
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    is_numeric = {x: all(_is_number(t.params.get(x, 0)) for t in trials) for x in names}
    with SummaryWriter(str(version)) as writer:
        for number, trial in enumerate(trials):
            logged = next((x.scores[HELD_OUT] for x in trial.outcomes if not x.error), {})
            metrics = {
                f"{part}/{name}": folds.estimate(trial, name, part).mean
                for part in (HELD_OUT, TRAIN)
                for name in logged
            }
            settings = {
                name: float(value) if is_numeric[name] else show_value(value)
                for name, value in trial.params.items()
            }
            if metrics:
                settings["folds"] = len(trial.outcomes)
                writer.add_hparams(settings, metrics, run_name=f"setting_{number}")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)
