"""A small fixed sample of the training data, batched as validation is."""

import copy
import math
import random
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, suppress
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from overfit_lightning.engine.host import Host, Steps
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.isolation.snapshot import Snapshot
from overfit_lightning.engine.measure.agreement import on_all_ranks
from overfit_lightning.engine.ranks import gather
from overfit_lightning.engine.weights.samples import is_dense, same_values

MIN_ROWS, MAX_ROWS = 512, 4096
_SHARE_OF_TRAINING = 0.02
_MIN_BATCH_LIMIT, _ROWS_READ_AGAIN = 16, 64
_MAX_KEPT_BYTES = 2**28
_WHOLE_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


class TrainSample:
    """Batches of training data that can be read again without disturbing the fit's own loader.

    They are loaded once and kept, unless they are large.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._kept: list[Any] | None = None
        kept, size = [], 0
        for batch in self:
            kept.append(batch)
            size += bytes_in(batch)
            if size > _MAX_KEPT_BYTES and isinstance(loader, Sized):
                self.length = len(loader)
                return
            if size > 4 * _MAX_KEPT_BYTES:
                raise NotIsolatedError("`train_loader` has no length and yields more than 1 GiB")
        if not kept:
            raise NotIsolatedError("the training sample is empty")
        self._kept, self.length = kept, len(kept)
        self._start: list[Tensor] | None = None

    def __iter__(self) -> Iterator[Any]:
        # Steps may edit a batch in place.
        return read_aside(self._loader) if self._kept is None else map(copied, self._kept)

    def is_outdated(self) -> bool:
        """Whether the first rows now read otherwise, as after relabelling or resizing."""
        if self._kept is None:
            return False
        now, then = self._read_start(), self._start or []
        self._start, is_first = now, self._start is None
        return not is_first and (len(now) != len(then) or not all(map(same_values, now, then)))

    def _read_start(self) -> list[Tensor]:
        loader = self._loader
        if isinstance(loader, DataLoader) and isinstance(groups := loader.batch_sampler, list):
            few = [groups[0][:_ROWS_READ_AGAIN]]
            loader = DataLoader(loader.dataset, batch_sampler=few, collate_fn=loader.collate_fn)
        with closing(read_aside(loader)) as batches:
            return _tensors_in(next(batches))


def load_on_all_ranks(
    host: Host, failure: str, load: Callable[[], TrainSample]
) -> tuple[TrainSample, int]:
    """The sample, and how many of its batches all take, since a step may talk to other ranks."""
    with private_randomness(host.device):
        sample = on_all_ranks(host, failure, load)
    return sample, min(gather(host, sample.length))


def read_aside(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """Copies of a loader's batches. The loader itself, which may be in use, does not notice."""
    if isinstance(loader, Iterator):
        raise NotIsolatedError("the data comes from an iterator, which reading would consume")
    if isinstance(loader, DataLoader):
        # Its persistent workers may be in mid-epoch.
        loader = copy.copy(loader)
        loader._iterator = None
    # A dataset may augment from a generator of its own, and serve views of its tensors.
    with Snapshot([loader], is_data=True).restoring():
        yield from map(copied, loader)


def sample_of_fit(
    host: Host, loader_index: int, rows: int | None, like_training: bool
) -> TrainSample:
    """This rank's share of a uniform sample of the rows that the fit trains on.

    Batches have validation's size, or with ``like_training`` training's.
    """
    steps, length, ranks = host.steps, host.run_length(), host.world_size
    train, val = _plain_loader(steps.train_loader), steps.validation_loaders[loader_index]
    keys = _training_keys(steps, train, val, length.batches)
    in_lists = _samples_lists(steps, train)
    train_size = _batch_size(train) or 1
    size = _batch_size(val) or train_size
    # Not a test of truth, which asks a stream's sampler for its length.
    val_is_batched = isinstance(val, DataLoader) and val.batch_sampler is not None
    if val_is_batched and isinstance(val.dataset, Sized):
        size = min(size, math.ceil(len(val.dataset) / ranks))
    if like_training:
        size = train_size
        rows = min(math.ceil((rows or MIN_ROWS) / size), _MIN_BATCH_LIMIT) * size * ranks
    if train.batch_sampler is None and not in_lists:
        size = 1  # each item of the dataset is a whole batch

    if rows is None:
        trained = min(length.batches_per_check * train_size, len(keys))
        wanted = min(max(_SHARE_OF_TRAINING * trained, MIN_ROWS), MAX_ROWS) / ranks
        # With costly batches, such as whole volumes, stay near the cost of validation.
        limit = max(steps.validation_batches[loader_index], _MIN_BATCH_LIMIT)
        rows = int(min(math.ceil(wanted / size), limit)) * size * ranks
    chosen = random.Random(0).sample(range(len(keys)), min(rows, len(keys)))
    own = chosen[host.rank :: ranks]
    places = [own[start : start + size] for start in range(0, len(own), size)]
    if (train.drop_last or like_training) and len(places) > 1 and len(places[-1]) < size:
        places.pop()
    elif steps.has_validation_end and not like_training:
        # A plain mean of the batches would overweigh a short one.
        places = [own[start :: len(places)] for start in range(len(places))]
    # In order, since a step that gets all the rows at once may pick its own by position.
    groups = [[keys[at] for at in sorted(group)] for group in places]

    if train.batch_sampler is None:
        items = groups if in_lists else [keys[at] for at in own]
        loader = DataLoader(train.dataset, None, sampler=items, collate_fn=train.collate_fn)
        return TrainSample(loader)
    # Training's collate function may mix or mask rows, so validation's goes first.
    if val_is_batched and val.collate_fn is not train.collate_fn:
        with suppress(Exception):
            return TrainSample(
                DataLoader(train.dataset, batch_sampler=groups, collate_fn=val.collate_fn)
            )
    return TrainSample(DataLoader(train.dataset, batch_sampler=groups, collate_fn=train.collate_fn))


def twin_of_validation(host: Host, loader_index: int) -> Any:
    """The training rows at the places of validation's first batch, collated as that is."""
    train = _plain_loader(host.steps.train_loader)
    val = _plain_loader(host.steps.validation_loaders[loader_index])
    with Snapshot([val.sampler, val.batch_sampler], is_data=True).restoring():
        first = next(iter(val.batch_sampler or val.sampler))
    places: dict[str, Any] = {"batch_sampler": [first]}
    if val.batch_sampler is None:
        places = {"batch_size": None, "sampler": [first]}
    return next(iter(TrainSample(DataLoader(train.dataset, collate_fn=val.collate_fn, **places))))


def one_batch_twice(host: Host) -> TrainSample:
    """The same training rows in two batches, each loaded as training would load it."""
    steps = host.steps
    train = _plain_loader(steps.train_loader)
    keys = _training_keys(steps, train, steps.validation_loaders[0], host.run_length().batches)
    rows = list(keys[: _batch_size(train) or 1])
    places: dict[str, Any] = {"batch_sampler": [rows, rows]}
    if train.batch_sampler is None:
        in_lists = _samples_lists(steps, train)
        places = {"batch_size": None, "sampler": [rows if in_lists else rows[0]] * 2}
    return TrainSample(DataLoader(train.dataset, collate_fn=train.collate_fn, **places))


def _tensors_in(batch: Any) -> list[Tensor]:
    return [x for x in tree_leaves(batch) if isinstance(x, Tensor) and is_dense(x)]


def _plain_loader(loader: Any) -> DataLoader[Any]:
    if isinstance(loader, list | tuple | dict):
        raise NotIsolatedError("training draws on several loaders")
    if not isinstance(loader, DataLoader):
        raise NotIsolatedError(f"the training data is a {type(loader).__name__}, not a DataLoader")
    if isinstance(loader.dataset, data.IterableDataset):
        raise NotIsolatedError("the training data is a stream, which reading would consume")
    builder = type(loader).__iter__
    if builder is not DataLoader.__iter__ and not builder.__module__.startswith("torchdata."):
        raise NotIsolatedError(f"{type(loader).__name__} builds its batches in a way of its own")
    return loader


def _samples_lists(steps: Steps, loader: DataLoader[Any]) -> bool:
    """Whether the dataset is asked for a whole batch of rows at once."""
    return loader.batch_sampler is None and isinstance(
        steps.row_sampler(loader.sampler), data.BatchSampler
    )


def _batch_size(loader: Any) -> int | None:
    samplers = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    sizes = (getattr(holder, "batch_size", None) for holder in (loader, *samplers))
    return next((size for size in sizes if isinstance(size, int)), None)


def _row_sampler(steps: Steps, loader: DataLoader[Any]) -> Any:
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = steps.row_sampler(outer)
    return steps.row_sampler(sampler.sampler) if type(sampler) is data.BatchSampler else sampler


def _training_keys(steps: Steps, train: DataLoader[Any], val: Any, batches: float) -> Sequence[Any]:
    """The dataset's keys that training uses. Samplers often split one dataset in two."""
    dataset: Any = train.dataset
    sampler = _row_sampler(steps, train)
    if type(sampler) is data.SequentialSampler:
        reached = batches * (_batch_size(train) or 1)
        return range(int(min(len(sampler), reached)))
    if type(sampler) in (data.RandomSampler, data.DistributedSampler):
        return range(len(getattr(sampler, "data_source", dataset)))
    if isinstance(sampler, data.WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().tolist()
    if isinstance(sampler, data.SubsetRandomSampler):
        return list(sampler.indices)

    drawn: list[Any] = []
    with Snapshot([sampler], is_data=True).restoring():
        for item in islice(sampler, len(dataset)):
            drawn += item if isinstance(item, list) else [item]
    distinct = sorted({key.item() if isinstance(key, Tensor) else key for key in drawn})
    val_is_whole = (
        isinstance(val, DataLoader)
        and val.dataset is not dataset
        and type(_row_sampler(steps, val)) in _WHOLE_SAMPLERS
    )
    # A sampler that repeats rows is rebalancing them, and would bias the sample.
    return range(len(dataset)) if val_is_whole and len(distinct) < len(drawn) else distinct


def copied(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return batch.detach().clone()
    if type(batch) in (list, tuple):
        return type(batch)(map(copied, batch))
    if type(batch) is dict:
        return {key: copied(value) for key, value in batch.items()}
    return copy.deepcopy(batch)


def bytes_in(batch: Any) -> int:
    if isinstance(batch, Tensor | np.ndarray):
        return math.prod(batch.shape) * batch.dtype.itemsize
    if isinstance(batch, Mapping):
        return sum(map(bytes_in, batch.values()))
    if isinstance(batch, list | tuple):
        return sum(map(bytes_in, batch))
    if is_dataclass(batch):
        return sum(bytes_in(getattr(batch, field.name)) for field in fields(batch))
    # What a batch of some other class holds is not known, so it is taken to be large.
    return 2**22 if hasattr(batch, "__dict__") else sys.getsizeof(batch)
