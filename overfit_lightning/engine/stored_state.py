"""The format of the state in a checkpoint: its versions, and how long records are packed."""

from typing import Any

import numpy as np
import torch

from overfit_lightning.engine.weights.samples import is_dense

FORMAT_VERSION = 2
# torch.save visits each number of a list, and a tensor once. Shorter records stay as they are,
# for people who read checkpoints.
_LONG = 1000

Rows = list[dict[str, float]]


def versioned(state: dict[str, Any]) -> dict[str, Any]:
    return state and {"format_version": FORMAT_VERSION, **state}


def states_in(saved: dict[Any, Any]) -> dict[Any, Any]:
    """A checkpoint's states by key, with those that a set of callbacks holds taken out of it."""
    sets = (x for x in saved.values() if isinstance(x, dict) and "format_version" in x)
    return saved | {key: x for state in sets for key, x in state.get("members", {}).items()}


def upgraded(state: dict[str, Any], reader: str) -> dict[str, Any]:
    """The state in today's format."""
    version = state.get("format_version")
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"{reader} reads state of format 1 or {FORMAT_VERSION}, and this checkpoint has "
            f"format {version!r}. Upgrade overfit-lightning."
        )
    return _from_format_1(state) if version == 1 else state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    if "histories" in state:
        return state | {"audit": None}
    if "history" in state:
        return state | {
            "comparable_from": 0,
            **dict.fromkeys(("held_reason", "sparsity", "calibrated")),
        }
    if "raw" in state:
        return state | {"has_given_up": False}
    if "adaptive" not in state:
        return state
    # Format 1 wrote the adaptive decay into the optimiser, which gets its own back.
    groups = {name: x for name, x in state["bases"].items() if name.startswith("optimiser ")}
    adaptive = state["adaptive"]
    controller = {name: x for name, x in adaptive["controller"].items() if name != "own_decay"}
    decay = {"peaks": adaptive["peaks"], "pending": {}, "put_back": groups, "copy_keys": []}
    controller |= {"easing": {}, "opened": min(controller["level"], 1.0)}
    new = {"tools": {"decay": decay}, "audit": None, "findings": {"places": None}, "tally": {}}
    return {
        "bases": {name: x for name, x in state["bases"].items() if name not in groups},
        "adaptive": adaptive | new | {"controller": controller, "calibration": None},
    }


def sharing_with(saved: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """A file holds a tensor once, and the best weights are often the very ones being saved."""

    def is_twin(one: Any, other: Any) -> bool:
        is_plain = all(type(x) is torch.Tensor and x.is_cpu and is_dense(x) for x in (one, other))
        return is_plain and one.dtype == other.dtype and torch.equal(one, other)

    return {name: saved[name] if is_twin(x, saved.get(name)) else x for name, x in weights.items()}


def packed_columns(fields: dict[str, Any]) -> dict[str, Any]:
    """The dict with its long lists of numbers as tensors."""
    return {
        name: _tensor(x) if isinstance(x, list) and len(x) > _LONG else x
        for name, x in fields.items()
    }


def packed_rows(rows: Rows) -> Rows | dict[str, Any]:
    """Many rows with the same keys as one tensor for each key."""
    if len(rows) <= _LONG or len(set(map(len, rows))) > 1:
        return rows
    return {name: _tensor([row[name] for row in rows]) for name in rows[0]}


def unpacked_rows(stored: Rows | dict[str, Any]) -> Rows:
    if isinstance(stored, list):
        return list(stored)
    columns = (column.tolist() for column in stored.values())
    return [dict(zip(stored, row, strict=True)) for row in zip(*columns, strict=True)]


def _tensor(numbers: list[float]) -> torch.Tensor:
    dtype = np.int64 if isinstance(numbers[0], int) else np.float64
    return torch.from_numpy(np.fromiter(numbers, dtype, len(numbers)))
