"""The user's data in one form, whether it came as arrays, a dataset or a factory."""

from collections.abc import Callable, Mapping, Sized
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.runners.data.columns import in_order, names_of
from overfit_lightning.runners.data.conversion import (
    as_array,
    as_targets,
    inputs_taken,
    network_inputs,
    require_finite,
    split_item,
)

# More whole numbers than this, stored as floats, are taken for a quantity.
_MOST_FLOAT_CLASSES = 20
# Longer targets, such as masks, are not worth holding for every row.
_LONGEST_LABEL = 1024


class Data:
    """Rows that jobs can name by number.

    Attributes:
        factory: Builds a data module from training rows and validation rows, if one was given.
        names: The names of the input columns, if they have any.
        index: The label of each row: a frame's index, or else its number.
    """

    def __init__(
        self, source: Any, view: Any = None, labels: Any = None, like: "Data | None" = None
    ) -> None:
        self._like, self._given_labels = like, labels
        self._pair: tuple[Any, np.ndarray] | None = None
        self._dataset: Any = None
        self.factory: Callable[..., Any] | None = None
        self.names: list[str] | None = None
        index = None
        if _is_pair(source):
            inputs, targets = source
            inputs = np.asarray(inputs) if isinstance(inputs, list) else inputs
            inputs = in_order(inputs, like.names if like else None)
            first = tree_leaves(inputs)[0]
            self._pair, self.count = (inputs, as_array(targets)), first.shape[0]
            for part in tree_leaves(inputs):
                _require_length("X", range(part.shape[0]), self.count)
            _require_length("y", self._pair[1], self.count)
            _require_complete("y", self._pair[1])
            self.names = names_of(inputs)
            if isinstance(first, pd.DataFrame | pd.Series):
                index = first.index
        elif _is_map_style(source):
            self._dataset, self.count = _unwrapped(source), len(source)
        elif callable(source):
            if labels is None:
                raise ValueError(
                    "A data module factory needs `labels=`, one for each row, to count and "
                    "stratify the rows. Zeros will do if there are none."
                )
            self.factory, self.count = source, len(labels)
        else:
            raise TypeError(_explain_refusal(source))
        if not self.count:
            raise ValueError("The dataset has no rows.")
        self.index = pd.RangeIndex(self.count, name="row") if index is None else index
        self._target_place = 1
        self.view = None if view is None else Data(view, like=self)
        if self.view is not None:
            _require_length("score_dataset", range(self.view.count), self.count)

    @cached_property
    def targets(self) -> np.ndarray | None:
        """Each row's target as the user wrote it, if rows have one of a modest size."""
        if self._given_labels is not None:
            _require_length("labels", labels := as_array(self._given_labels), self.count)
            _require_complete("labels", labels)
            return labels
        if self._pair is not None:
            return self._pair[1]
        if self.view is not None:
            return self.view.targets
        if is_tensors(self._dataset):
            tensors, place = self._dataset.tensors, self._target_place
            return as_array(tensors[place]) if len(tensors) > place else None
        with private_randomness(torch.device("cpu")):
            return _read_targets(self._dataset, self._target_place)

    @cached_property
    def classes(self) -> np.ndarray | None:
        """The distinct labels in order, if the targets could be class labels."""
        if self._like is not None:
            return self._like.classes
        if self.targets is None or self.targets.size != self.count:
            return None
        classes = np.unique(self.targets)
        is_float = classes.dtype.kind == "f"
        if is_float and (len(classes) > _MOST_FLOAT_CLASSES or (classes % 1).any()):
            return None
        return classes

    @property
    def strata(self) -> np.ndarray | None:
        if self.classes is None or self.targets is None:
            return None
        return np.searchsorted(self.classes, self.targets.ravel())

    def as_numbers(self, targets: np.ndarray) -> np.ndarray:
        """Targets as a network gets them: text labels become their place in ``classes``."""
        if targets.dtype.kind in "iuf":
            return targets
        if targets.dtype.kind == "b":
            return targets.astype(np.int64)
        is_own = self.classes is not None and self.classes.dtype.kind == targets.dtype.kind
        known = self.classes if is_own and self.classes is not None else np.unique(targets)
        if not (is_known := np.isin(targets, known)).all():
            raise ValueError(f"The label {targets[~is_known][0]!r} is not in the training data.")
        return np.searchsorted(known, targets)

    @property
    def numeric_targets(self) -> np.ndarray | None:
        return None if self.targets is None else self.as_numbers(self.targets)

    @property
    def target_is_in_doubt(self) -> bool:
        """A row of three could be ``(x, y, weight)`` or ``(x, mask, y)``."""
        if self._given_labels is not None or self._pair is not None:
            return False
        with private_randomness(torch.device("cpu")):
            return (
                isinstance(row := self._dataset[0], list | tuple)
                and len(row) > self._target_place + 1
            )

    @property
    def has_several_inputs(self) -> bool:
        return self._pair is not None and isinstance(self._pair[0], tuple | dict)

    @cached_property
    def arrays(self) -> tuple[Any, np.ndarray]:
        """Inputs and targets for an estimator."""
        if self.has_several_inputs:
            raise TypeError("This needs one table as X, not several.")
        if self._pair is not None:
            inputs, targets = self._pair
            inputs = inputs.tocsr() if sparse.issparse(inputs) else inputs
        elif self.factory is None and self.targets is not None:
            inputs = next(iter(DataLoader(self._dataset, self.count, generator=torch.Generator())))
            inputs, targets = inputs[0], self.targets
        else:
            raise TypeError("This needs the data as (X, y), or as a dataset of such pairs.")
        if isinstance(inputs, Tensor) or getattr(inputs, "ndim", 2) > 2:
            inputs = as_array(inputs).reshape(self.count, -1)
        return inputs, targets

    def prepare_for(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Turn arrays into tensors that this network can take, once for all jobs."""
        if self.view is not None:
            self.view.prepare_for(model, dtype)
        if self._pair is None:
            if self._dataset is not None and (place := inputs_taken(model)) > 1:
                self._take_targets_after(place)
            return
        if self._dataset is not None:
            return
        inputs = tree_map(lambda part: network_inputs(part, model, dtype), self._pair[0])
        for part in tree_leaves(inputs):
            require_finite(
                part,
                self.names,
                "Fill such values in, or, if the network handles them, pass a TensorDataset.",
            )
        targets = as_targets(self.as_numbers(self._pair[1]), dtype)
        self._dataset = (SeveralInputs if self.has_several_inputs else TensorDataset)(
            inputs, targets
        )

    def column_count(self) -> int:
        if self.factory is not None or self.has_several_inputs:
            raise TypeError("This needs the data as (X, y), or as a dataset of such pairs.")
        shape = np.shape(self._dataset[0][0]) if self._pair is None else self._pair[0].shape[1:]
        if len(shape) != 1:
            raise ValueError(f"This needs a table, and each row of X has shape {tuple(shape)}.")
        return shape[0]

    @property
    def source(self) -> Any:
        """The pair or the dataset, as it was given."""
        return self._dataset if self._pair is None else self._pair

    def dataset(self, *, for_training: bool) -> Any:
        is_plain = for_training or self.view is None
        return self._dataset if is_plain else self.view._dataset  # type: ignore[union-attr]

    def _take_targets_after(self, inputs: int) -> None:
        """A row of a network with several inputs has them first, unless they come as one item."""
        with private_randomness(torch.device("cpu")):
            row = self._dataset[0]
        if isinstance(row, list | tuple) and len(row) > inputs:
            self._target_place = inputs
            vars(self).pop("targets", None)
            vars(self).pop("classes", None)


class SeveralInputs(Dataset[Any]):
    """Each row is ``(inputs, target)``, with the inputs in a tuple or dict as ``X`` was."""

    def __init__(self, inputs: Any, targets: Tensor) -> None:
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> Any:
        return tree_map(lambda part: part[row], self.inputs), self.targets[row]


def is_tensors(dataset: Any) -> bool:
    """A subclass may transform its rows, so it does not count."""
    return type(dataset) is TensorDataset


def _is_pair(source: Any) -> bool:
    if not (isinstance(source, tuple | list) and len(source) == 2):
        return False
    inputs, targets = source
    if isinstance(inputs, tuple | dict) and hasattr(targets, "shape"):
        return all(hasattr(part, "shape") for part in tree_leaves(inputs))
    return all(hasattr(part, "shape") or isinstance(part, list) for part in source)


def _is_map_style(source: Any) -> bool:
    is_other = isinstance(source, IterableDataset | str | Mapping) or hasattr(source, "dtype")
    is_other |= isinstance(source, pd.DataFrame)
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_other


def _explain_refusal(source: Any) -> str:
    advice = ""
    if isinstance(source, DataLoader):
        advice = " Pass its .dataset, with `batch_size=` and `loader=` for its options."
    elif is_lightnings(source, "LightningDataModule"):
        advice = " Its splits are fixed, so pass a function of (train_rows, val_rows) instead."
    elif isinstance(source, IterableDataset):
        advice = " A stream has no row numbers to split."
    return (
        "`dataset` must be a map-style dataset, a pair (X, y) or a function that builds a data "
        f"module, got {type(source).__name__}.{advice}"
    )


def _unwrapped(dataset: Any) -> Any:
    """Part of a TensorDataset, as from ``random_split``, is as quick to index as a whole one."""
    if type(dataset) is Subset and is_tensors(whole := _unwrapped(dataset.dataset)):
        return TensorDataset(*whole[torch.as_tensor(dataset.indices, dtype=torch.int64)])
    return dataset


def _read_targets(dataset: Any, place: int) -> np.ndarray | None:
    targets: list[np.ndarray] = []
    for row in range(len(dataset)):
        target = split_item(dataset[row], place)[1]
        if target is None or isinstance(target, Mapping):
            return None
        targets.append(as_array(target))
        if targets[-1].size > _LONGEST_LABEL or targets[-1].shape != targets[0].shape:
            return None
    return np.stack(targets)


def _require_length(name: str, values: Sized, count: int) -> None:
    if len(values) != count:
        raise ValueError(f"`{name}` has {len(values)} rows and the dataset has {count}.")


def _require_complete(name: str, values: np.ndarray) -> None:
    if len(missing := np.nonzero(pd.isna(values))[0]):
        raise ValueError(f"`{name}` is missing in row {missing[0]}. Drop the rows without one.")


def number_groups(groups: Any, count: int) -> np.ndarray:
    _require_length("groups", groups := as_array(groups).ravel(), count)
    _require_complete("groups", groups)
    return np.unique(groups, return_inverse=True)[1]
