"""Runs several small teams at once, a thread each.

A small operation gains little from being split over cores, but two teams side by side nearly
double the work done. They must then leave the global random streams alone, which is checked.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from overfit_lightning.engine.layers import is_compiled
from overfit_lightning.hosts.stand_in import NotServed
from overfit_lightning.runners.fast.loop import Team, train_and_score
from overfit_lightning.runners.fast.member import Member, RandomState
from overfit_lightning.runners.inspection import mentioned_by
from overfit_lightning.runners.job import Outcome

Attempt = list[Outcome] | Exception | NotServed

# Python's lock leaves little to gain from more.
_MOST_THREADS = 4
_RESEEDS = {"fork_rng", "manual_seed", "set_rng_state", "seed_everything", "checkpoint"}


class DrawsNumbers(NotServed):
    """A team drew from the global streams, so the teams must take turns."""


def crew_size(device: torch.device) -> int:
    return min(torch.get_num_threads(), _MOST_THREADS) if device.type == "cpu" else 1


def may_run_beside_others(member: Member) -> bool:
    """No code of the user's dataset, of a compiler or that restores seeds runs in a thread."""
    if not getattr(member.loader.dataset, "collates", False) or member.loader.num_workers:
        return False
    layers = list(member.model.modules())
    own = (layer for layer in layers if not type(layer).__module__.startswith("torch"))
    return not any(map(is_compiled, layers)) and not any(mentioned_by(x) & _RESEEDS for x in own)


def attempt_alone(team: Team) -> Attempt:
    try:
        team.begin(has_company=False)
        return train_and_score(team, lambda thorough: None)
    except (Exception, NotServed) as error:
        return error


def attempt_together(teams: Sequence[Team], size: int) -> Iterator[tuple[Team, Attempt]]:
    """Each team with what came of it, as it ends. Draw no random numbers in between."""
    threads, untouched, is_over = (
        torch.get_num_threads(),
        RandomState.now().key(),
        threading.Event(),
    )

    def check(thorough: bool) -> None:
        if is_over.is_set() or (thorough and RandomState.now().key() != untouched):
            is_over.set()
            raise DrawsNumbers

    def attempt(team: Team) -> Attempt:
        torch.get_num_threads()  # a thread's first call would undo the next one
        torch.set_num_threads(threads // size)
        try:
            try:
                team.begin(has_company=True)
                return train_and_score(team, check)
            finally:
                check(thorough=True)
        except (Exception, NotServed) as error:
            return error

    try:
        with ThreadPoolExecutor(size) as pool:
            try:
                futures = {pool.submit(attempt, team): team for team in teams}
                yield from ((futures[future], future.result()) for future in as_completed(futures))
            finally:
                is_over.set()  # after Ctrl-C, the threads end at their next step
    finally:
        torch.set_num_threads(threads)
