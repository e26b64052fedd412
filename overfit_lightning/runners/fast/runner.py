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
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.plain_step import StepResult, plain_step
from overfit_lightning.runners.fast.probe import probe_for_a_stack
from overfit_lightning.runners.fast.python_state import (
    PythonState,
    ReadsSetting,
    python_state_of,
)
from overfit_lightning.runners.fast.single import SingleModel
from overfit_lightning.runners.fast.stack import Stack
from overfit_lightning.runners.fast.threads import (
    Attempt,
    DrawsNumbers,
    attempt_alone,
    attempt_together,
    may_run_beside_others,
    thread_count,
)
from overfit_lightning.runners.job import Job, Outcome
from overfit_lightning.runners.scorers import is_scorer
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.trial import attempt

Item = TypeVar("Item")
Result = tuple[Job, Outcome | NotServed | Exception]

# Weights, gradients and two moments.
_COPIES_IN_TRAINING = 4
# A CPU's stack should stay near its last-level cache. Fixed, so that results are too.
_CPU_STACK_BYTES, _GPU_STACK_SHARE = 32 * 2**20, 0.2
_MOST_MEMBERS = {"cpu": 24, "cuda": 512}
_GROUPS_PER_THREAD = 8
_LARGEST_POOLED_BYTES = 31 * 2**20
_UNLIKE = "no other job is like this one"


def stack_size(
    model: nn.Module, device: torch.device, activation_bytes: int = 0, sharers: int = 1
) -> int:
    """How many members like this one a stack should hold, where so many processes share a GPU."""
    if device.type == "cpu":
        if any(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.modules()):
            return 1
        budget = _CPU_STACK_BYTES
    else:
        budget = int(
            torch.cuda.get_device_properties(device).total_memory * _GPU_STACK_SHARE / sharers
        )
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

    def __init__(self, setup: Setup) -> None:
        self._setup, self._device, self._threads = setup, setup.device, thread_count(setup.device)
        # For each single model that waits for a thread: a second build, and its first step.
        self._spares: dict[SingleModel, tuple[Member, StepResult]] = {}

    def run(self, tasks: Sequence[Sequence[Job]]) -> Generator[Result, None, None]:
        """Each task is one stack, as far as its jobs are alike."""
        # Having freed a block this large, glibc keeps one step's memory for the next.
        torch.empty(_LARGEST_POOLED_BYTES, dtype=torch.uint8, device="cpu")
        with warnings.catch_warnings():
            # torch's loop over the members for such an operation beats giving up the stack.
            warnings.filterwarnings("ignore", "There is a performance drop")
            # A shared config holds one setting at a time.
            for together in ([task] for task in tasks) if self._setup.writes_config else [tasks]:
                yield from self._train(chain.from_iterable(map(self._groups, together)))

    def _train(self, groups: Iterable[Stack | SingleModel | Result]) -> Iterator[Result]:
        wave: list[Stack | SingleModel] = []
        for group in groups:
            if isinstance(group, tuple):
                yield group
            elif self._threads > 1 and self._suits_a_thread(group):
                wave.append(group)
            else:
                yield from self._train_wave([group])
            if len(wave) >= self._threads * (1 if self._pauses(wave) else _GROUPS_PER_THREAD):
                yield from self._train_waiting(wave)
                wave = []
        yield from self._train_waiting(wave)

    def _train_waiting(self, wave: list[Stack | SingleModel]) -> Iterator[Result]:
        if sum(map(self._is_as_built, wave)) < len(wave):
            self._threads = 1
            jobs = ([member.job for member in group.members] for group in wave)
            yield from self._train(chain.from_iterable(map(self._groups, jobs)))
            return
        # A last one on its own would leave the other cores idle, so it gets them all.
        together = len(wave) - (len(wave) % self._threads == 1)
        yield from self._train_wave(wave[:together])
        yield from self._train_wave(wave[together:])

    def _train_wave(self, groups: list[Stack | SingleModel]) -> Iterator[Result]:
        jobs = {group: [member.job for member in group.members] for group in groups}
        pauses = self._pauses(groups)
        attempts: Iterator[tuple[Any, Attempt]] = ((x, attempt_alone(x)) for x in groups)
        if len(groups) > 1:
            attempts = attempt_together(groups, min(self._threads, len(groups)))
            if pauses:
                attempts = (ended for ended in list(attempts))
        substitutes = []
        with closing(attempts):  # type: ignore[type-var]
            for group, ending in attempts:
                if isinstance(ending, list):
                    yield from zip(jobs[group], ending, strict=True)
                else:
                    substitutes.append(self._instead_of(group, jobs[group], ending))
        if substitutes:
            yield from self._train(chain.from_iterable(substitutes))

    def _groups(self, jobs: Sequence[Job]) -> Iterator[Stack | SingleModel | Result]:
        stacks: dict[Hashable, dict[Member, PythonState]] = {}
        first_steps: dict[Member, StepResult] = {}
        for job in jobs:
            try:
                member = Member(self._setup, job)
            except (Exception, NotServed) as error:
                yield job, error
                continue
            if why := self._why_alone(member, len(jobs)):
                yield self._single(job, why, member)
                continue
            try:
                # Now, before the next build can change anything that this step reads.
                first_steps[member] = plain_step(member.model, member.first_batch()[0], 0)
                state = python_state_of(member.model)
            except (Exception, NotServed) as error:
                yield self._single(job, _why_not_stacked(error))
                continue
            stacks.setdefault(_stack_key(member, state), {})[member] = state
        while stacks:
            states = stacks.pop(next(iter(stacks)))
            yield from self._stacked(states, {member: first_steps.pop(member) for member in states})

    def _stacked(
        self, states: dict[Member, PythonState], first_steps: dict[Member, StepResult]
    ) -> Iterable[Stack | SingleModel | Result]:
        jobs = [member.job for member in states]
        if len(jobs) == 1:
            return [self._single(jobs[0], _UNLIKE)]
        try:
            spare = Member(self._setup, jobs[-1])
            probe = probe_for_a_stack(spare)
            size = stack_size(
                spare.model, self._device, probe.activation_bytes, self._setup.sharers
            )
            if size >= len(jobs):
                return [Stack(self._setup, states, first_steps, spare, probe)]
        except ReadsSetting as error:
            return self._by_value(states, error.position)
        except (Exception, NotServed) as error:
            why = _why_not_stacked(error)
            return (self._single(job, why) for job in jobs)
        return chain.from_iterable(map(self._groups, even_parts(jobs, size)))

    def _by_value(
        self, states: dict[Member, PythonState], position: int
    ) -> Iterator[Stack | SingleModel | Result]:
        by_value: dict[float, list[Job]] = {}
        for member, state in states.items():
            by_value.setdefault(state.numbers[position], []).append(member.job)
        return chain.from_iterable(map(self._groups, by_value.values()))

    def _instead_of(
        self, group: Stack | SingleModel, jobs: list[Job], error: Exception | NotServed
    ) -> Iterator[Stack | SingleModel | Result]:
        if isinstance(error, DrawsNumbers):
            self._threads = 1
        if isinstance(group, SingleModel):
            if isinstance(error, DrawsNumbers):
                yield self._single(jobs[0], group.why, channels_last=group.is_channels_last)
            elif group.is_channels_last and isinstance(error, RuntimeError):
                yield self._single(jobs[0], group.why, channels_last=False)
            else:
                yield jobs[0], error
        elif isinstance(error, DrawsNumbers):
            yield from self._groups([member.job for member in group.states])
        elif isinstance(error, ReadsSetting):
            yield from self._by_value(group.states, error.position)
        else:
            yield from (self._single(job, _why_not_stacked(error)) for job in jobs)

    def _single(
        self, job: Job, why: str, member: Member | None = None, channels_last: bool = True
    ) -> SingleModel | Result:
        try:
            channels_last &= self._device.type == "cpu"
            return SingleModel(self._setup, member or Member(self._setup, job), why, channels_last)
        except (Exception, NotServed) as error:
            return job, error

    def _why_alone(self, member: Member, jobs: int) -> str:
        if stack_size(member.model, self._device) == 1:
            return "that is quicker for convolutions on a CPU and for large models"
        if member.loader.num_workers:
            return "each member's loader has its own workers"
        return _UNLIKE if jobs == 1 else ""

    def _suits_a_thread(self, group: Stack | SingleModel) -> bool:
        member = group.members[0]
        if _training_bytes(member.model) > _CPU_STACK_BYTES or not may_run_beside_others(member):
            return False
        if isinstance(group, SingleModel):
            try:
                spare = Member(self._setup, member.job)
                self._spares[group] = spare, plain_step(spare.model, spare.first_batch()[0], 0)
            except (Exception, NotServed):
                return False
        return True

    def _is_as_built(self, group: Stack | SingleModel) -> bool:
        """Whether later builds have left its first step as it was. A stack checks that itself."""
        if isinstance(group, Stack):
            return True
        spare, before = self._spares.pop(group)
        now = attempt(lambda: plain_step(spare.model, spare.first_batch()[0], 0))
        return now is not None and max(before.distances(now, 0)) < 1e-5

    def _pauses(self, wave: list[Stack | SingleModel]) -> bool:
        """Saving a model or predicting takes the random streams, so the threads must end first."""
        keeps_model = any(x.job.keeps_model for group in wave for x in group.members)
        return (self._setup.is_saved and keeps_model) or is_scorer(self._setup.monitor)


def _training_bytes(model: nn.Module) -> int:
    return _COPIES_IN_TRAINING * sum(parameter.nbytes for parameter in model.parameters())


def _stack_key(member: Member, state: PythonState) -> Hashable:
    loader, options = member.loader, member.options
    run = len(loader), loader.batch_size, options["max_epochs"], member.validates
    return tuple(state.shape), run, tuple(map(id, options["callbacks"]))


def _why_not_stacked(error: BaseException) -> str:
    if isinstance(error, NotServed):
        return str(error)
    sentence = str(error).partition("\n")[0].partition(". ")[0]
    return f"vmap failed ({type(error).__name__}: {sentence})"
