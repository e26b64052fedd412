"""The rows that an ensemble is asked about, as batches for its members."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils import _safe_indexing
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, Dataset

from overfit_lightning.runners.data.columns import in_order, names_of
from overfit_lightning.runners.data.conversion import network_inputs, require_finite, weight_type

_ROWS_AT_ONCE, _EXAMPLE_ROWS = 1024, 8


def batches_of(
    X: Any, columns: Sequence[str] | None, networks: nn.Module | None, nests: bool
) -> Iterator[tuple[Any, Any]]:
    """A batch for the networks, if there are any, and the same rows as they were given."""
    if isinstance(X, Dataset):
        loader = DataLoader(X, _ROWS_AT_ONCE, generator=torch.Generator())
        yield from (([batch] if isinstance(batch, Tensor) else batch, None) for batch in loader)
        return
    if isinstance(X, pd.Series):  # one row of a frame
        X = X.to_frame().T.infer_objects()
    X = in_order(np.asarray(X) if isinstance(X, list) else X, columns)
    for start in range(0, tree_leaves(X)[0].shape[0], _ROWS_AT_ONCE):
        rows, batch = _rows(X, slice(start, start + _ROWS_AT_ONCE)), None
        if networks is not None:
            batch = as_batch(_as_tensors(rows, networks, start), nests)
        yield batch, rows


def as_batch(inputs: Any, nests: bool) -> Any:
    """``nests`` says that several inputs are a batch's first item, and not its first few."""
    if nests or not isinstance(inputs, tuple | Mapping):
        return [inputs]
    return inputs if isinstance(inputs, Mapping) else list(inputs)


def made_up_like(batch: Any) -> Any:
    """Random rows of the same form, since a file must not hold the user's own. Or ``None``."""
    generator = torch.Generator().manual_seed(0)

    def made_up(values: Any) -> Tensor:
        values = values.detach().cpu()
        shape = (_EXAMPLE_ROWS, *values.shape[1:])
        if values.is_floating_point():
            numbers = values.float().nan_to_num(0, 0, 0)
            noise = torch.randn(shape, generator=generator)
            return (numbers.mean() + noise * (numbers.std(correction=0) + 1e-3)).to(values.dtype)
        # No higher than in the same column, which may have an embedding of its own.
        drawn = torch.randint(2**31, shape, generator=generator)
        return (drawn % (values.long().amax(0).clamp(min=0) + 1)).to(values.dtype)

    def is_plain(leaf: Any) -> bool:
        return type(leaf) is Tensor and bool(leaf.ndim and leaf.numel()) and not leaf.is_sparse

    batch = dict(batch) if isinstance(batch, Mapping) else batch
    can_be_stored = type(batch) in (list, tuple, dict) and all(map(is_plain, tree_leaves(batch)))
    return tree_map(made_up, batch) if can_be_stored else None


def _rows(X: Any, span: slice) -> Any:
    return tree_map(lambda x: x[span] if isinstance(x, Tensor) else _safe_indexing(x, span), X)


def _as_tensors(rows: Any, networks: nn.Module, start: int) -> Any:
    def convert(part: Any) -> Tensor:
        tensor = network_inputs(part, networks, weight_type(networks))
        if not isinstance(part, Tensor):
            index = (
                part.index if isinstance(part, pd.DataFrame) else range(start, start + len(tensor))
            )
            advice = "Fill such values in, or, if the networks handle them, pass a tensor."
            require_finite(tensor, names_of(part), advice, index)
        return tensor

    return tree_map(convert, rows)
