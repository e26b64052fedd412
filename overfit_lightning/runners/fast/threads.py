"""Runs several small groups at once, a thread each.

A small operation gains little from being split over cores, but two groups side by side nearly
double the work done. They must then leave the global random streams alone, which is checked.
"""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from overfit_lightning.engine.isolation.randomness import RandomStreams
from overfit_lightning.engine.layers import has_compiled_layers
from overfit_lightning.engine.patches import Patches
from overfit_lightning.hosts.stand_in import NotServed
from overfit_lightning.runners.fast.loop import ModelGroup, train_and_score
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.job import Outcome
from overfit_lightning.runners.trial import CPU

Attempt = list[Outcome] | Exception | NotServed

# Python's lock leaves little to gain from more.
_MOST_THREADS = 4
_REWINDS = (
    *((torch, "set_rng_state"), (torch.random, "set_rng_state")),
    *((random, "setstate"), (np.random, "set_state")),
)


class DrawsNumbers(NotServed):
    """A group drew from the global streams, so the groups must take turns."""


def thread_count(device: torch.device) -> int:
    return min(torch.get_num_threads(), _MOST_THREADS) if device.type == "cpu" else 1


def may_run_beside_others(member: Member) -> bool:
    """No code of the user's dataset or of a compiler runs in a thread."""
    if not getattr(member.loader.dataset, "collates", False) or member.loader.num_workers:
        return False
    return not has_compiled_layers(member.model)


def attempt_alone(group: ModelGroup) -> Attempt:
    try:
        group.begin(has_company=False)
        return train_and_score(group, lambda thorough: None)
    except (Exception, NotServed) as error:
        return error


def attempt_together(
    groups: Sequence[ModelGroup], size: int
) -> Iterator[tuple[ModelGroup, Attempt]]:
    """Each group with what came of it, as it ends. Draw no random numbers in between."""
    threads, untouched, is_over = (
        torch.get_num_threads(),
        RandomStreams.now(CPU).key(),
        threading.Event(),
    )

    def check(thorough: bool) -> None:
        if is_over.is_set() or (thorough and RandomStreams.now(CPU).key() != untouched):
            is_over.set()
            raise DrawsNumbers

    def attempt(group: ModelGroup) -> Attempt:
        torch.get_num_threads()  # a thread's first call would undo the next one
        torch.set_num_threads(threads // size)
        try:
            try:
                group.begin(has_company=True)
                return train_and_score(group, check)
            finally:
                check(thorough=True)
        except (Exception, NotServed) as error:
            return error

    try:
        with _noticing_rewinds(is_over.set), ThreadPoolExecutor(size) as pool:
            try:
                futures = {pool.submit(attempt, group): group for group in groups}
                yield from ((futures[future], future.result()) for future in as_completed(futures))
            finally:
                is_over.set()  # after Ctrl-C, the threads end at their next step
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _noticing_rewinds(notice: Callable[[], None]) -> Iterator[None]:
    """Code that puts a stream back, as ``fork_rng`` and checkpointing do, hides its draws."""

    def rewind(original: Callable[..., Any], *arguments: Any) -> Any:
        notice()
        return original(*arguments)

    with Patches() as patches:
        for owner, name in _REWINDS:
            patches.replace(owner, name, partial(rewind, getattr(owner, name)))
        yield
