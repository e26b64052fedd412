"""Takes a frame's columns by name."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from overfit_lightning.engine.patterns import listed


def names_of(inputs: Any) -> list[str] | None:
    return list(map(str, inputs.columns)) if isinstance(inputs, pd.DataFrame) else None


def in_order(inputs: Any, names: Sequence[str] | None) -> Any:
    """A frame with these columns, in this order, and no others. Anything else stays as it is."""
    if (own := names_of(inputs)) is None or not names or own == list(names):
        return inputs
    if missing := [name for name in names if name not in own]:
        raise ValueError(
            f"X lacks the columns {listed(missing)}, which the training data had. It has "
            f"{listed(own)}."
        )
    if twice := [name for name in names if own.count(name) > 1 or names.count(name) > 1]:
        raise ValueError(f"Several columns are named {twice[0]!r}, so they cannot be told apart.")
    return inputs.iloc[:, [own.index(name) for name in names]]
