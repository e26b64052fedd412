"""Long records in a checkpoint. ``torch.save`` visits each number of a list, and a tensor once."""

from typing import Any

import numpy as np
import torch

# Shorter records stay as they are, for people who read checkpoints.
_LONG = 1000

Rows = list[dict[str, float]]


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
