"""Runs jobs in the quickest way that computes what a Trainer would."""

import warnings
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, pairwise
from math import ceil
from typing import Any, TypeVar

import torch
from torch import nn

from overfit_lightning.hosts.stand_in import NotServed
from overfit_lightning.runners.fast.crew import (
    Attempt,
    DrawsNumbers,
    attempt_alone,
    attempt_together,
    crew_size,
    may_run_beside_others,
)
from overfit_lightning.runners.fast.likeness import (
    Likeness,
    NotStackable,
    ReadsSetting,
    likeness_of,
)
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.probe import probe_first_step
from overfit_lightning.runners.fast.solo import Solo
from overfit_lightning.runners.fast.stack import Stack
from overfit_lightning.runners.job import Job, Outcome
from overfit_lightning.runners.setup import Setup

Item = TypeVar("Item")
Result = tuple[Job, Outcome | NotServed | Exception]

# Weights, gradients and two moments.
_COPIES_IN_TRAINING = 4
# A CPU's stack should stay near its last-level cache. Fixed, so that results are too.
_CPU_STACK_BYTES, _GPU_STACK_SHARE = 32 * 2**20, 0.2
_MOST_MEMBERS = {"cpu": 24, "cuda": 512}
_TEAMS_PER_THREAD = 8
_LARGEST_POOLED_BYTES = 31 * 2**20
_UNLIKE = "no other job is like this one"


def stack_size(model: nn.Module, device: torch.device, activation_bytes: int = 0) -> int:
    """How many members like this one a stack should hold."""
    if device.type == "cpu":
        if any(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.modules()):
            return 1
        budget = _CPU_STACK_BYTES
    else:
        budget = int(torch.cuda.get_device_properties(device).total_memory * _GPU_STACK_SHARE)
    own = max(_training_bytes(model), activation_bytes)
    return max(min(budget // max(own, 1), _MOST_MEMBERS[device.type]), 1)


def even_parts(items: Sequence[Item], most: int) -> list[list[Item]]:
    """One part, or an even number of them, so that they can run in pairs."""
    count = ceil(len(items) / most)
    count = min(count + (count > 1 and count % 2), len(items))
    ends = [len(items) * number // count for number in range(count + 1)]
    return [list(items[start:end]) for start, end in pairwise(ends)]


class FastRunner:
    """Tries a stack, then member by member. What neither can do comes back as an exception."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self._setup, self._device, self._crew = setup, device, crew_size(device)

    def run(self, groups: Iterable[Sequence[Job]]) -> Generator[Result, None, None]:
        """Each group is one stack, as far as its jobs are alike."""
        # Having freed a block this large, glibc keeps one step's memory for the next.
        torch.empty(_LARGEST_POOLED_BYTES, dtype=torch.uint8, device="cpu")
        with warnings.catch_warnings():
            # torch's loop over the members for such an operation beats giving up the stack.
            warnings.filterwarnings("ignore", "There is a performance drop")
            yield from self._play(chain.from_iterable(map(self._teams, groups)))

    def _play(self, teams: Iterable[Stack | Solo | Result]) -> Iterator[Result]:
        wave: list[Stack | Solo] = []
        for team in teams:
            if isinstance(team, tuple):
                yield team
            elif self._crew > 1 and self._suits_a_crew(team.members[0]):
                wave.append(team)
            else:
                yield from self._play_wave([team])
            if len(wave) >= self._crew * _TEAMS_PER_THREAD:
                yield from self._play_wave(wave)
                wave = []
        # A last one on its own would leave the other cores idle, so it gets them all.
        together = len(wave) - (len(wave) % self._crew == 1)
        yield from self._play_wave(wave[:together])
        yield from self._play_wave(wave[together:])

    def _play_wave(self, teams: list[Stack | Solo]) -> Iterator[Result]:
        jobs = {team: [member.job for member in team.members] for team in teams}
        attempts: Iterator[tuple[Any, Attempt]] = ((x, attempt_alone(x)) for x in teams)
        if len(teams) > 1:
            attempts = attempt_together(teams, min(self._crew, len(teams)))
        substitutes = []
        with closing(attempts):  # type: ignore[type-var]
            for team, attempt in attempts:
                if isinstance(attempt, list):
                    yield from zip(jobs[team], attempt, strict=True)
                else:
                    substitutes.append(self._instead_of(team, jobs[team], attempt))
        if substitutes:
            yield from self._play(chain.from_iterable(substitutes))

    def _teams(self, jobs: Sequence[Job]) -> Iterator[Stack | Solo | Result]:
        stacks: dict[Hashable, dict[Member, Likeness]] = {}
        for job in jobs:
            try:
                member = self._member(job)
                why = self._why_alone(member, len(jobs))
                likeness = None if why else likeness_of(member.model)
            except NotStackable as refusal:
                why, likeness = str(refusal), None
            except (Exception, NotServed) as error:
                yield job, error
                continue
            if likeness is None:
                yield self._solo(job, why, member)
            else:
                stacks.setdefault(_stack_key(member, likeness), {})[member] = likeness
        while stacks:
            yield from self._stacked(stacks.pop(next(iter(stacks))))

    def _stacked(self, members: dict[Member, Likeness]) -> Iterable[Stack | Solo | Result]:
        jobs = [member.job for member in members]
        if len(jobs) == 1:
            return [self._solo(jobs[0], _UNLIKE, next(iter(members)))]
        try:
            spare = self._member(jobs[-1])
            probe = probe_first_step(spare, self._device)
            size = stack_size(spare.model, self._device, probe.activation_bytes)
            if size >= len(jobs):
                return [Stack(self._setup, members, spare, probe, self._device)]
        except (Exception, NotServed) as error:
            why = _why_not_stacked(error)
            return (self._solo(job, why) for job in jobs)
        return chain.from_iterable(map(self._teams, even_parts(jobs, size)))

    def _instead_of(
        self, team: Stack | Solo, jobs: list[Job], error: Exception | NotServed
    ) -> Iterator[Stack | Solo | Result]:
        if isinstance(error, DrawsNumbers):
            self._crew = 1
        if isinstance(team, Solo):
            if isinstance(error, DrawsNumbers):
                yield self._solo(jobs[0], team.why, channels_last=team.is_channels_last)
            elif team.is_channels_last and isinstance(error, RuntimeError):
                yield self._solo(jobs[0], team.why, channels_last=False)
            else:
                yield jobs[0], error
        elif isinstance(error, DrawsNumbers):
            yield from self._teams([member.job for member in team.likenesses])
        elif isinstance(error, ReadsSetting):
            by_value: dict[float, list[Job]] = {}
            for member, likeness in team.likenesses.items():
                by_value.setdefault(likeness.numbers[error.position], []).append(member.job)
            yield from chain.from_iterable(map(self._teams, by_value.values()))
        else:
            yield from (self._solo(job, _why_not_stacked(error)) for job in jobs)

    def _solo(
        self, job: Job, why: str, member: Member | None = None, channels_last: bool = True
    ) -> Solo | Result:
        try:
            channels_last &= self._device.type == "cpu"
            return Solo(self._setup, member or self._member(job), self._device, why, channels_last)
        except (Exception, NotServed) as error:
            return job, error

    def _why_alone(self, member: Member, jobs: int) -> str:
        if stack_size(member.model, self._device) == 1:
            return "that is quicker for convolutions on a CPU and for large models"
        if member.loader.num_workers:
            return "each member's loader has its own workers"
        return _UNLIKE if jobs == 1 else ""

    def _suits_a_crew(self, member: Member) -> bool:
        return _training_bytes(member.model) <= _CPU_STACK_BYTES and may_run_beside_others(member)

    def _member(self, job: Job) -> Member:
        return Member(self._setup, job, self._device)


def _training_bytes(model: nn.Module) -> int:
    return _COPIES_IN_TRAINING * sum(parameter.nbytes for parameter in model.parameters())


def _stack_key(member: Member, likeness: Likeness) -> Hashable:
    loader, options = member.loader, member.options
    run = len(loader), loader.batch_size, options["max_epochs"], member.validates
    return tuple(likeness.shape), run, tuple(map(id, options["callbacks"]))


def _why_not_stacked(error: BaseException) -> str:
    if isinstance(error, NotServed):
        return str(error)
    sentence = str(error).partition("\n")[0].partition(". ")[0]
    return f"vmap failed ({type(error).__name__}: {sentence})"
