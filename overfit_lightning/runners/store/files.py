"""Files of tensors and plain values that are written whole or not at all."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_values(values: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        torch.save(values, file)


def load_values(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError(f"{path} is damaged, or was not written by this package.") from error


def require_format(found: Any, supported: int, path: Path) -> None:
    if found not in range(1, supported + 1):
        raise ValueError(
            f"{path} has format {found!r}, and this release reads formats up to {supported}. "
            "Upgrade overfit-lightning."
        )
