"""Keeps extra work out of the global random streams."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomStreams:
    """Where the streams of Python, NumPy, the CPU and one device stand."""

    python: Any
    numpy: Any
    cpu: Tensor
    device: torch.device
    on_device: Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> "RandomStreams":
        on_device = None
        if device.type != "cpu":
            on_device = torch.get_device_module(device).get_rng_state(device)
        numpy = np.random.get_state()
        return cls(random.getstate(), numpy, torch.get_rng_state(), device, on_device)

    def key(self) -> tuple[Any, ...]:
        """Equal where the streams of the CPU stand alike."""
        _, words, *position = self.numpy
        return self.python, words.tobytes(), *position, self.cpu.numpy().tobytes()

    def resume(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.on_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.on_device, self.device)


def seed_streams(device: torch.device, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def private_randomness(device: torch.device, seed: int | None = 0) -> Iterator[None]:
    """Leave the global streams untouched. Without a seed, draw what they would give next."""
    streams = RandomStreams.now(device)
    try:
        if seed is not None:
            seed_streams(device, seed)
        yield
    finally:
        streams.resume()
