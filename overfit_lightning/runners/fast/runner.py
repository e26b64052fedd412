"""Runs jobs in the quickest way that computes what a Trainer would."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from math import ceil
from typing import TypeVar

import torch
from torch import nn

from overfit_lightning.runners.fast.likeness import (
    Likeness,
    NotStackable,
    ReadsSetting,
    likeness_of,
)
from overfit_lightning.runners.fast.loop import train_and_score
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.probe import probe_first_step
from overfit_lightning.runners.fast.solo import Solo, convolutions_of
from overfit_lightning.runners.fast.stack import Stack
from overfit_lightning.runners.job import Job, Outcome
from overfit_lightning.runners.needs import NotServed
from overfit_lightning.runners.setup import Setup

Item = TypeVar("Item")
Result = tuple[Job, Outcome | NotServed | Exception]

# Weights, gradients and two moments.
_COPIES_IN_TRAINING = 4
# A CPU's stack should stay near its last-level cache. Fixed, so that results are too.
_CPU_STACK_BYTES, _GPU_STACK_SHARE = 32 * 2**20, 0.2
_MOST_MEMBERS = {"cpu": 48, "cuda": 512}


def stack_size(model: nn.Module, device: torch.device, activation_bytes: int = 0) -> int:
    """How many members like this one a stack should hold."""
    if device.type == "cpu":
        if any(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.modules()):
            return 1
        budget = _CPU_STACK_BYTES
    else:
        budget = int(torch.cuda.get_device_properties(device).total_memory * _GPU_STACK_SHARE)
    own = _COPIES_IN_TRAINING * sum(x.nbytes for x in model.parameters()) + activation_bytes
    return max(min(budget // max(own, 1), _MOST_MEMBERS[device.type]), 1)


def even_parts(items: Sequence[Item], most: int) -> list[list[Item]]:
    size = ceil(len(items) / ceil(len(items) / most))
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


class FastRunner:
    """Tries a stack, then member by member. What neither can do comes back as an exception."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self._setup, self._device = setup, device

    def run(self, jobs: Sequence[Job]) -> Iterator[Result]:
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
                yield self._alone(job, why, member)
            else:
                stacks.setdefault(_stack_key(member, likeness), {})[member] = likeness
        while stacks:
            yield from self._together(stacks.pop(next(iter(stacks))))

    def _together(self, members: dict[Member, Likeness]) -> Iterator[Result]:
        jobs = [member.job for member in members]
        if len(jobs) == 1:
            yield self._alone(jobs[0], "no other job is like this one", next(iter(members)))
            return
        parts: list[list[Job]] = []
        try:
            spare = self._member(jobs[-1])
            probe = probe_first_step(spare, self._device)
            size = stack_size(spare.model, self._device, probe.activation_bytes)
            if size < len(jobs):
                parts = even_parts(jobs, size)
            else:
                with warnings.catch_warnings():
                    # torch's loop over members for such an operation beats giving up the stack.
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    stack = Stack(self._setup, members, spare, probe, self._device)
                    order = [member.job for member in stack.members]
                    results = list(zip(order, train_and_score(stack), strict=True))
        except ReadsSetting as read:
            by_value: dict[float, list[Job]] = {}
            for member, likeness in members.items():
                by_value.setdefault(likeness.numbers[read.position], []).append(member.job)
            parts = list(by_value.values())
        except (Exception, NotServed) as error:
            why = str(error) if isinstance(error, NotServed) else f"vmap failed ({_brief(error)})"
            members.clear()
            yield from (self._alone(job, why) for job in jobs)
            return
        members.clear()
        if not parts:
            yield from results
        for part in parts:
            yield from self.run(part)

    def _alone(self, job: Job, why: str, member: Member | None = None) -> Result:
        try:
            member = member or self._member(job)
            if self._device.type == "cpu" and convolutions_of(member.model):
                try:
                    return job, train_and_score(self._solo(member, why, channels_last=True))[0]
                except RuntimeError:
                    member = self._member(job)
            return job, train_and_score(self._solo(member, why, channels_last=False))[0]
        except (Exception, NotServed) as error:
            return job, error

    def _why_alone(self, member: Member, jobs: int) -> str:
        if stack_size(member.model, self._device) == 1:
            return "that is quicker for convolutions on a CPU and for large models"
        if member.loader.num_workers:
            return "each member's loader has its own workers"
        return "no other job is like this one" if jobs == 1 else ""

    def _member(self, job: Job) -> Member:
        return Member(self._setup, job, self._device)

    def _solo(self, member: Member, why: str, channels_last: bool) -> Solo:
        return Solo(self._setup, member, self._device, why, channels_last)


def _stack_key(member: Member, likeness: Likeness) -> Hashable:
    loader, options = member.loader, member.options
    run = len(loader), loader.batch_size, options["max_epochs"], member.validates
    return tuple(likeness.shape), run, tuple(map(id, options["callbacks"]))


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0].partition('. ')[0]}"
