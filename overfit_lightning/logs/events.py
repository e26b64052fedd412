"""Reads the scalars in TensorBoard event files, without TensorFlow."""

import heapq
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from io import BufferedReader
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_FLOAT, DT_STRING
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.util.tensor_util import make_ndarray

from overfit_lightning.curves.names import split_of, stem
from overfit_lightning.logs.columns import Request
from overfit_lightning.logs.errors import LogError
from overfit_lightning.logs.table import Column, Table

# A record is its length, a checksum of that, an Event, and a checksum of that.
_HEADER, _FLOAT = struct.Struct("<QI"), struct.Struct("<f")
# In place of a checksum: a crash can leave a file that ends in zeros.
_UNWRITTEN = bytes(4)

Scalar = tuple[float, int, str, float]  # wall time, step, tag, value


def read_events(folders: Mapping[str, Sequence[Path]], request: Request) -> Table:
    """Read one run's files. Each key is put before the tags of its files, as ``"train/"``."""
    table = Table("TensorBoard", request)
    streams = (
        chain.from_iterable([_scalars(x, prefix, table.notes) for x in sorted(files, key=_began)])
        for prefix, files in folders.items()
    )
    # Keras files its "epoch_" tags under the epoch.
    steps, epochs = Column("global_step"), Column("epoch")
    row_step, in_row = None, set[str]()
    for _, step, tag, value in heapq.merge(*streams, key=itemgetter(0)):
        column = table.column(tag)
        if column is None or column.labels is not None:
            continue
        # Values of one step share a row, which is how Lightning's "epoch" tag finds its loss.
        if step != row_step or tag in in_row:
            row_step, in_row = step, set()
            steps.add(table.length, step)
            table.length += 1
        in_row.add(tag)
        column.add(table.length - 1, value)
        if "/epoch_" in tag:
            epochs.add(table.length - 1, step)
    table.steps = table.spread(steps)
    if epochs.rows and np.isnan(table.epochs).all():
        table.epochs = table.spread(epochs)
    return table


def _began(path: Path) -> tuple[float, str]:
    # The time in a file's name has whole seconds only, and copying changes its own.
    return next((event.wall_time for event in _events(path, [])), 0.0), path.name


def _scalars(path: Path, prefix: str, notes: list[str]) -> Iterator[Scalar]:
    for event in _events(path, notes):
        for entry in event.summary.value:
            kind = entry.WhichOneof("value")
            name = _name(prefix, entry.tag) if prefix else entry.tag
            if kind == "simple_value":
                yield event.wall_time, event.step, name, entry.simple_value
            elif kind == "tensor" and (value := _scalar_in(entry.tensor)) is not None:
                yield event.wall_time, event.step, name, value


@lru_cache(maxsize=4096)
def _name(prefix: str, tag: str) -> str:
    """``add_scalars`` names a subfolder ``<tag>_<key>``, and only the key gives the split."""
    key = prefix.removeprefix(f"{tag.replace('/', '_')}_")
    return key + (stem(tag) if key != prefix and split_of(tag) else tag)


def _scalar_in(tensor: Any) -> float | None:
    if tensor.tensor_shape.dim or tensor.dtype in (0, DT_STRING):
        return None
    if tensor.dtype == DT_FLOAT and len(content := tensor.tensor_content) == _FLOAT.size:
        return _FLOAT.unpack(content)[0]  # what Keras writes, at a tenth of the cost
    return tensor.float_val[0] if tensor.float_val else float(make_ndarray(tensor))


def _events(path: Path, notes: list[str]) -> Iterator[Any]:
    with path.open("rb") as file:
        while header := file.read(_HEADER.size):
            if len(header) < _HEADER.size or (not any(header[8:]) and _only_zeros_follow(file)):
                break
            if (length := _length_in(header)) is None:
                raise _damaged(path, file.tell() - _HEADER.size)
            record = file.read(length + len(_UNWRITTEN))
            if len(record) < length + len(_UNWRITTEN):
                break
            if record.endswith(_UNWRITTEN) and _only_zeros_follow(file):
                break
            try:
                yield Event.FromString(record[:length])
            except DecodeError as error:
                raise _damaged(path, file.tell() - len(record)) from error
        else:
            return
    notes.append("The last event of a file is unfinished, and was left out.")


def _only_zeros_follow(file: BufferedReader) -> bool:
    return not any(file.peek())


@lru_cache(maxsize=4096)
def _length_in(header: bytes) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return length if masked_crc32c(header[:8]) == checksum and length < 2**31 else None


def _damaged(path: Path, position: int) -> LogError:
    problem = f"is damaged at byte {position:,}" if position else "is not an event file"
    return LogError(f"{path.name} {problem}.")
