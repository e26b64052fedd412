"""The batches of a stack's members, joined along a first dimension."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader

from overfit_lightning.engine.isolation.randomness import RandomStreams
from overfit_lightning.engine.measure.step_values import rows_in
from overfit_lightning.runners.data.loaders import EpochOrder, RowView, take_rows
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.python_state import NotStackable
from overfit_lightning.runners.trial import CPU


@dataclass(frozen=True)
class Part:
    """Members whose batches have one shape in this step.

    Attributes:
        positions: Which members.
        batch: Their batches, each tensor with the members as its first dimension.
        rows: The rows in each.
    """

    positions: list[int]
    batch: Any
    rows: int


class Stream:
    """The random draws of members that would each draw the same on their own."""

    def __init__(self, member: Member, device: torch.device) -> None:
        self._state = member.random_state
        self._cpu = torch.Generator().set_state(self._state.cpu)
        is_cpu = device.type == "cpu"
        self.generator = (
            self._cpu if is_cpu else torch.Generator(device).manual_seed(member.job.seed)
        )

    @contextmanager
    def as_global(self) -> Iterator[None]:
        outer = RandomStreams.now(CPU)
        replace(self._state, cpu=self._cpu.get_state(), on_device=None).resume()
        try:
            yield
        finally:
            self._state = RandomStreams.now(CPU)
            self._cpu.set_state(self._state.cpu)
            outer.resume()


class Feed:
    """Serves stacked batches. Members with the same rows and seed share one reading of them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._resident: dict[int, tuple[Any, list[Tensor]]] = {}

    def batches(
        self,
        loaders: Sequence[DataLoader[Any] | None],
        lanes: Sequence[Hashable],
        streams: Sequence[Stream] | None,
    ) -> Iterator[list[Part]]:
        """``lanes`` are equal where ``loaders`` are. ``streams`` serve data that draws numbers."""
        members: dict[Hashable, list[int]] = {}
        for position, loader in enumerate(loaders):
            if loader is not None:
                key = lanes[position], streams and id(streams[position])
                members.setdefault(key, []).append(position)
        firsts: list[Any] = [loaders[positions[0]] for positions in members.values()]
        views: list[RowView] = [loader.dataset for loader in firsts]
        if all(x.collates and x.columns is None and x.dataset is views[0].dataset for x in views):
            return self._gathered(firsts, list(members.values()))
        return self._read(firsts, list(members.values()), streams)

    def _gathered(self, loaders: list[Any], lanes: list[list[int]]) -> Iterator[list[Part]]:
        orders: dict[int, np.ndarray] = {}
        for loader, positions in zip(loaders, lanes, strict=True):
            rows, sampler = loader.dataset.rows, loader.sampler
            rows = rows[sampler.positions()] if isinstance(sampler, EpochOrder) else rows
            orders |= dict.fromkeys(positions, rows[: len(loader) * loader.batch_size])
        if not orders:
            return
        size, tensors = loaders[0].batch_size, self._tensors(loaders[0].dataset.dataset)
        for start in range(0, max(map(len, orders.values())), size):
            by_length: dict[int, list[int]] = {}
            for position in sorted(orders):
                if (length := min(len(orders[position]) - start, size)) > 0:
                    by_length.setdefault(length, []).append(position)
            parts = []
            for length, positions in by_length.items():
                rows = np.concatenate([orders[x][start : start + size] for x in positions])
                taken = (take_rows(tensor, torch.from_numpy(rows)) for tensor in tensors)
                batch = [x.unflatten(0, (-1, length)).to(self._device) for x in taken]
                parts.append(Part(positions, batch, length))
            yield parts

    def _tensors(self, dataset: Any) -> list[Tensor]:
        """On a GPU, one copy of the data stays there if it fits with room to spare."""
        if id(dataset) not in self._resident:
            tensors = list(dataset.tensors)
            if self._device.type == "cuda":
                free = torch.cuda.mem_get_info(self._device)[0]
                if sum(tensor.nbytes for tensor in tensors) < free / 4:
                    tensors = [tensor.to(self._device) for tensor in tensors]
            self._resident[id(dataset)] = dataset, tensors
        return self._resident[id(dataset)][1]

    def _read(
        self, loaders: list[Any], lanes: list[list[int]], streams: Sequence[Stream] | None
    ) -> Iterator[list[Part]]:
        iterators = [iter(loader) for loader in loaders]
        for index in count():
            by_shape: dict[Hashable, dict[int, list[Tensor]]] = {}
            for loader, iterator, positions in zip(loaders, iterators, lanes, strict=True):
                if index >= len(loader):
                    continue
                with streams[positions[0]].as_global() if streams else nullcontext():
                    leaves, layout = tree_flatten(next(iterator))
                if not all(isinstance(leaf, Tensor) for leaf in leaves):
                    raise NotStackable("the batches hold more than tensors")
                shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
                by_shape.setdefault(shapes, {}).update(dict.fromkeys(positions, leaves))
            if not by_shape:
                return
            yield [self._joined(members, layout) for members in by_shape.values()]

    def _joined(self, members: dict[int, list[Tensor]], layout: Any) -> Part:
        positions = sorted(members)
        columns = zip(*(members[position] for position in positions), strict=True)
        batch = tree_unflatten([torch.stack(x).to(self._device) for x in columns], layout)
        return Part(positions, batch, rows_in(members[positions[0]]))
