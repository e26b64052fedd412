"""The batches of a job. Both runners draw them from here, so they see the same ones."""

import multiprocessing
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset, default_collate

from overfit_lightning.runners.data.conversion import as_targets
from overfit_lightning.runners.data.source import is_tensors
from overfit_lightning.runners.job import Job, Rows


class EpochOrder(Sampler[int]):
    """A shuffle fixed by the seed and the epoch, which leaves the global random stream alone."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed, self._epoch = count, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def positions(self) -> np.ndarray:
        return np.random.default_rng([self._seed, self._epoch]).permutation(self._count)

    def __iter__(self) -> Iterator[int]:
        return iter(self.positions().tolist())

    def __len__(self) -> int:
        return self._count


class RowView(Dataset[Any]):
    """Some rows of a dataset, with a job's columns and targets. It copies no inputs.

    Args:
        narrows: Drop the columns that the job leaves out, instead of setting them to zero.
        collates: Serve a batch of tensors by one lookup. The loader must then use ``collate``.
    """

    def __init__(self, dataset: Any, rows: Rows, job: Job, narrows: bool, collates: bool) -> None:
        self.dataset, self.rows = dataset, rows
        self.collates = collates and is_tensors(dataset)
        self.columns = None if job.columns is None else torch.as_tensor(job.columns)
        self._narrows, self._targets = narrows, None
        if job.targets is not None:
            self._targets = as_targets(job.targets, torch.get_default_dtype())
            if is_tensors(dataset):
                inputs, _, *others = dataset.tensors
                self.dataset, self._targets = TensorDataset(inputs, self._targets, *others), None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> Any:
        row = int(self.rows[position])
        return self._edited(self.dataset[row], row)

    def __getitems__(self, positions: list[int]) -> Any:
        rows = self.rows[positions]
        if self.collates:
            return _Collated(self._edited(self.gather(torch.from_numpy(rows)), None))
        if (many := getattr(self.dataset, "__getitems__", None)) is None:
            return [self._edited(self.dataset[row], row) for row in rows.tolist()]
        items = many(rows.tolist())
        is_plain = self.columns is None and self._targets is None
        return items if is_plain else list(map(self._edited, items, rows.tolist()))

    def gather(self, rows: Tensor) -> list[Tensor]:
        return [take_rows(tensor, rows) for tensor in self.dataset.tensors]

    def _edited(self, item: Any, row: int | None) -> Any:
        if self.columns is not None:
            item = [keep_columns(torch.as_tensor(item[0]), self.columns, self._narrows), *item[1:]]
        if self._targets is not None:
            item = [item[0], self._targets[row], *item[2:]]
        return item


class _Collated(list[Any]):
    pass


def collate(items: list[Any]) -> Any:
    return list(items) if isinstance(items, _Collated) else default_collate(items)


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """``index_select`` is ten times quicker on a matrix than on the same rows as images."""
    rows = rows.to(tensor.device, non_blocking=True)
    if tensor.ndim < 3 or not tensor.is_contiguous():
        return tensor.index_select(0, rows)
    return tensor.flatten(1).index_select(0, rows).view(-1, *tensor.shape[1:])


def keep_columns(inputs: Tensor, columns: Tensor, narrows: bool) -> Tensor:
    columns = columns.to(inputs.device)
    kept = inputs.index_select(-1, columns)
    return kept if narrows else torch.zeros_like(inputs).index_copy_(-1, columns, kept)


def make_loader(
    view: RowView, batch_size: int, options: Mapping[str, Any], seed: int, *, for_training: bool
) -> DataLoader[Any]:
    options = {"collate_fn": collate, **options}
    shuffles = options.pop("shuffle", True) and for_training
    options["drop_last"] = for_training and options.get("drop_last", False)
    if options.get("num_workers") and multiprocessing.get_start_method(allow_none=True) == "loky":
        # joblib's way of starting processes cannot pass on a loader's queues.
        options.setdefault("multiprocessing_context", multiprocessing.get_all_start_methods()[0])
    return DataLoader(
        view,
        batch_size,
        sampler=EpochOrder(len(view), seed) if shuffles else None,
        generator=torch.Generator().manual_seed(seed),
        **options,
    )
