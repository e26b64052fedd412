"""Arrays, frames and rows as the tensors that a network takes."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor, nn

from overfit_lightning.curves.names import LABEL_KEYS
from overfit_lightning.scoring import arrays


def as_array(values: Any) -> np.ndarray:
    """A frame's lone column of labels is flattened, and objects become numbers or text."""
    if (
        isinstance(values, pd.DataFrame)
        and values.shape[1] == 1
        and values.dtypes.iloc[0].kind != "f"
    ):
        values = values.iloc[:, 0]
    array = arrays.as_array(values)
    if array.dtype == object and not pd.isna(array).any():
        return np.array(array.tolist())
    return array


def network_inputs(inputs: Any, model: nn.Module, dtype: torch.dtype) -> Tensor:
    """Whole numbers stay so in a tensor, and in an array if the network looks them up."""
    keeps_whole = isinstance(inputs, Tensor)
    if not keeps_whole:
        inputs = torch.from_numpy(np.require(as_numeric(inputs), requirements=["C", "W"]))
        keeps_whole = any(
            isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
            for layer in model.modules()
        )
    return inputs if keeps_whole and not inputs.is_floating_point() else inputs.to(dtype)


def require_finite(inputs: Tensor, names: Any, advice: str, index: Any = None) -> None:
    # The sum is a quick test that needs no second copy of the data.
    if inputs.sum().isfinite() or not len(bad := (~inputs.isfinite()).nonzero()):
        return
    row, *place = bad[0].tolist()
    column = repr(names[place[0]]) if names else ", ".join(map(str, place))
    row = row if index is None else index[row]
    raise ValueError(f"X is missing or infinite in row {row}, column {column}. {advice}")


def inputs_taken(model: nn.Module) -> int:
    """How many arguments the model cannot be called without."""
    with suppress(ValueError):  # a scripted one has no signature
        parameters = inspect.signature(model.forward).parameters.values()
        return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)
    return 1


def weight_type(model: nn.Module) -> torch.dtype:
    types = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return next(types, torch.get_default_dtype())


def as_targets(values: Any, dtype: torch.dtype) -> Tensor:
    values = np.array(values, order="C")
    return torch.from_numpy(values).to(dtype if values.dtype.kind == "f" else torch.int64)


def split_item(item: Any, target_place: int = 1) -> tuple[Any, Any]:
    """The inputs and the target, or ``None``, of a row or a batch."""
    if isinstance(item, Mapping):
        key = next((key for key in LABEL_KEYS if key in item), None)
        return {name: value for name, value in item.items() if name != key}, item.get(key)
    if isinstance(item, list | tuple):
        return item[0], item[target_place] if len(item) > target_place else None
    return item, None


def as_numeric(inputs: Any) -> np.ndarray:
    if isinstance(inputs, pd.DataFrame):
        if len(others := inputs.select_dtypes(exclude=["number", "bool"]).columns):
            raise ValueError(
                f"This needs numbers, and the column {others[0]!r} of X holds "
                f"{inputs[others[0]].dtype}. Encode it, as pandas.get_dummies does."
            )
        is_whole = all(dtype.kind in "iu" for dtype in inputs.dtypes) and inputs.notna().all(
            axis=None
        )
        return inputs.to_numpy(np.int64) if is_whole else inputs.to_numpy(float, na_value=np.nan)
    array = inputs.toarray() if sparse.issparse(inputs) else as_array(inputs)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"This needs numbers, and X holds {array.dtype}.")
    return array
