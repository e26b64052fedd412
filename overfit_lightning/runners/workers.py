"""Spreads tasks over processes and GPUs through joblib."""

import io
import math
import pickle
import uuid
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import joblib
import numpy as np
import torch
from joblib.parallel import get_active_backend
from torch import Tensor

from overfit_lightning.runners.devices import claim_device, release_devices
from overfit_lightning.runners.job import Job, Outcome
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.tasks import RunnerChoice, Task, run_here

_SHARED_FROM_BYTES = 2**20
_TASKS_PER_WORKER_IN_A_WAVE = 2


class Workers:
    """Keeps its processes from one round of a study to the next, until it is closed."""

    def __init__(self, n_jobs: int | None, choice: RunnerChoice) -> None:
        self._n_jobs, self._choice = n_jobs, choice
        self._open = ExitStack()
        self._parallel: Any = None
        self._claims = f"overfit-lightning-{uuid.uuid4().hex}"

    def run(
        self, setup: Setup, tasks: Sequence[Task], devices: Sequence[torch.device]
    ) -> Generator[tuple[Job, Outcome], None, None]:
        count = min(joblib.effective_n_jobs(self._n_jobs), len(tasks)) if tasks else 0
        backend = get_active_backend()[0]
        is_local = type(backend).__module__.startswith("joblib")
        if count <= 1 and (is_local or not tasks):
            yield from run_here(setup, tasks, self._choice)
            return
        if getattr(backend, "uses_threads", False):
            raise ValueError("Jobs in threads would share one random stream. Use processes.")
        # A cluster sets its workers' threads itself.
        threads = max(min(torch.get_num_threads(), joblib.cpu_count() // count), 1) * is_local
        setup = replace(setup, sharers=math.ceil(count / len(devices)))
        work = partial(
            joblib.delayed(_work), _Parcel.of(setup), self._choice, threads, self._claims, devices
        )
        calls = [work(number, cloudpickle.dumps(task)) for number, task in enumerate(tasks)]
        # Results must arrive as they finish, to be saved. Ray's backend gives them only in bulk.
        streams = getattr(backend, "supports_return_generator", False)
        if self._parallel is None:
            return_as = "generator_unordered" if streams else "list"
            parallel = joblib.Parallel(
                self._n_jobs, return_as=return_as, mmap_mode="c", batch_size=1
            )
            self._parallel = self._open.enter_context(parallel)
        wave = len(calls) if streams else count * _TASKS_PER_WORKER_IN_A_WAVE
        for start in range(0, len(calls), wave):
            for number, results in self._parallel(calls[start : start + wave]):
                yield from zip(tasks[number].jobs, pickle.loads(results), strict=True)

    def close(self) -> None:
        self._parallel = None
        self._open.close()
        release_devices(self._claims)


@dataclass(frozen=True)
class _Parcel:
    """An object pickled without its large arrays, which joblib maps into every worker once."""

    pickled: bytes
    arrays: list[np.ndarray]

    @classmethod
    def of(cls, value: Any) -> "_Parcel":
        arrays: dict[tuple[Any, ...], np.ndarray] = {}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, item: Any) -> tuple[bool, int] | None:
                if (array := _large_array(item)) is None:
                    return None
                key = array.ctypes.data, array.shape, array.strides, array.dtype
                arrays.setdefault(key, array)
                return isinstance(item, Tensor), list(arrays).index(key)

        Pickler(file := io.BytesIO()).dump(value)
        return cls(file.getvalue(), list(arrays.values()))

    def open(self) -> Any:
        arrays = self.arrays

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, address: tuple[bool, int]) -> Any:
                is_tensor, array = address[0], np.asarray(arrays[address[1]])
                return torch.from_numpy(np.require(array, requirements="W")) if is_tensor else array

        return Unpickler(io.BytesIO(self.pickled)).load()


def _large_array(item: Any) -> np.ndarray | None:
    if type(item) is Tensor and item.is_cpu and item.layout == torch.strided:
        is_plain = not item.requires_grad and item.dtype != torch.bfloat16
        item = item.numpy() if is_plain else None
    is_array = type(item) is np.ndarray and not item.dtype.hasobject
    return item if is_array and item.nbytes >= _SHARED_FROM_BYTES else None


def _work(
    parcel: _Parcel,
    choice: RunnerChoice,
    threads: int,
    claims: str,
    devices: Sequence[torch.device],
    number: int,
    task: bytes,
) -> tuple[int, bytes]:
    if threads:
        torch.set_num_threads(threads)
    opened = pickle.loads(task)
    setup = replace(parcel.open(), device=claim_device(claims, devices))
    outcomes = dict(run_here(setup, [opened], choice))
    # As bytes, or torch would pass each tensor through shared memory and a file descriptor.
    return number, cloudpickle.dumps([outcomes[job] for job in opened.jobs])
