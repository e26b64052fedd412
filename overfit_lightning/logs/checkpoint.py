"""Reads the history that our callbacks keep in a Lightning checkpoint."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

from overfit_lightning.curves.history import History
from overfit_lightning.curves.plan import Plan
from overfit_lightning.logs.columns import Request
from overfit_lightning.logs.errors import LogError, listed
from overfit_lightning.logs.run import Run

_READABLE_FORMATS = (1, 2)
_TRAIN_NAMES = {"clean": "training data in eval mode", "running": "running training loss"}


def read_checkpoint(path: Path, request: Request) -> Run:
    if request.train:
        raise LogError("a checkpoint pairs each metric with its training side. Leave out --train.")
    states = _callback_states(path)
    try:
        histories, plan = _recorded(states)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise LogError(f"the callbacks' state is damaged: {error!r}.") from error
    if not histories:
        raise LogError("this checkpoint was saved before the first validation check.")
    history = histories.get(request.val or next(iter(histories)))
    if history is None:
        raise LogError(f"{request.val!r} is not in the checkpoint. Found: {listed(histories)}.")
    if request.mode:
        history = History.from_dict(history.to_dict() | {"mode": request.mode})
    return Run(
        name=path.name,
        path=path,
        format="checkpoint",
        history=history,
        train_column=_TRAIN_NAMES.get(history.train_source),
        plan=plan or Plan(len(history)),
        notes=("A checkpoint holds the run up to the moment when it was saved.",),
    )


def _callback_states(path: Path) -> list[dict[str, Any]]:
    """The states of the monitors, and then of the stoppers."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            # Mapped, so that the weights are never read, however large they are.
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        kind = re.search(r"GLOBAL (\S+)", str(error))
        raise LogError(
            f"this checkpoint holds Python objects{f' ({kind[1]})' if kind else ''}, and loading "
            "them could run code. Pass the run's CSV or TensorBoard log."
        ) from error
    except Exception as error:  # torch has no class of its own for a bad file
        raise LogError("this is not a checkpoint, or it is cut off.") from error
    callbacks = saved.get("callbacks") if isinstance(saved, dict) else None
    saved_states = callbacks.values() if isinstance(callbacks, dict) else ()
    ours = [x for x in saved_states if isinstance(x, dict) and "format_version" in x]
    # A Guard holds the states of its four callbacks.
    ours += [x for state in ours for x in state.get("members", {}).values()]
    states = [state for field in ("histories", "history") for state in ours if field in state]
    if not states:
        raise LogError(
            "this checkpoint holds no state of GapMonitor, and so no curves. "
            "Pass the run's CSV or TensorBoard log."
        )
    if unknown := [
        x["format_version"] for x in states if x["format_version"] not in _READABLE_FORMATS
    ]:
        raise LogError(f"its state has format {unknown[0]!r}. Upgrade overfit-lightning.")
    return states


def _recorded(states: list[dict[str, Any]]) -> tuple[dict[str, History], Plan | None]:
    """Every metric's history, the watched one first, and the plan that a stopper had."""
    histories: dict[str, History] = {}
    for state in states:
        for fields in state["histories"].values() if "histories" in state else [state["history"]]:
            if history := History.from_dict(fields):
                histories.setdefault(history.name, history)
    return histories, next((Plan(**state["plan"]) for state in states if "plan" in state), None)
