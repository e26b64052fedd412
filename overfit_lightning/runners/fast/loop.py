"""The loop itself, in the order in which a Trainer does things."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from overfit_lightning.hosts.stand_in import StandIn
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.scores import PassScores
from overfit_lightning.runners.job import Outcome, Rows
from overfit_lightning.runners.trainer_runner import reset_metrics


class ModelGroup(Protocol):
    """Members that take their steps together: a stack, or one alone."""

    clock: StandIn
    description: str

    @property
    def members(self) -> list[Member]: ...

    def begin(self, has_company: bool) -> None:
        """With company, the global random streams are not this group's to use."""

    def batches(self) -> Iterable[Any]: ...

    def step(self, batch: Any, index: int) -> None: ...

    def leaders(self) -> Sequence[Member]:
        """The members whose optimisers and schedulers are in use."""

    def score(self, rows: Sequence[Rows | None], part: str = "") -> list[PassScores | None]: ...

    def keep(self, members: list[Member]) -> None:
        """Go on with these alone. The others get their weights back."""

    def regroup(self, members: list[Member]) -> None:
        """Take up the finished members again, to score them."""


def train_and_score(group: ModelGroup, check: Callable[[bool], None]) -> list[Outcome]:
    """``check`` may end the run after any step. It is told to be thorough once an epoch."""
    members = list(group.members)
    _train(group, check)
    for member in members:
        if member.stopper:
            member.stopper.restore()
    group.regroup(members)
    passes: list[dict[str, PassScores]] = [{} for _ in members]
    for part in dict.fromkeys(part for member in members for part in member.job.scored):
        for member in members:
            reset_metrics(member.model)
        scored = group.score([_scored_rows(member, part) for member in members], part)
        for own, result in zip(passes, scored, strict=True):
            if result is not None:
                own[part] = result
    group.keep([])
    return [_outcome(*pair, group.description) for pair in zip(members, passes, strict=True)]


def _train(group: ModelGroup, check: Callable[[bool], None]) -> None:
    clock = group.clock
    for epoch in range(clock.max_epochs):
        clock.current_epoch, clock.training = epoch, True
        for member in group.members:
            member.set_epoch(epoch)
        scheduled = [leader for leader in group.leaders() if leader.schedulers]
        for index, batch in enumerate(group.batches()):
            group.step(batch, index)
            clock.global_step += 1
            check(index == 0)
            for leader in scheduled:
                leader.step_schedulers("step", index + 1, None)
        clock.training = False
        for leader in scheduled:
            leader.step_schedulers("epoch", epoch + 1, None)
        going_on = []
        validations = group.score([member.stop_rows for member in group.members])
        for member, validation in zip(group.members, validations, strict=True):
            member.epochs = epoch + 1
            if member in scheduled:
                member.step_schedulers("epoch", epoch + 1, validation.scores if validation else {})
            if not (validation and member.stopper and member.stopper.says_stop(validation)):
                going_on.append(member)
        clock.current_epoch = epoch + 1
        if len(going_on) < len(group.members):
            group.keep(going_on)
        if not going_on:
            return


def _scored_rows(member: Member, part: str) -> Rows | None:
    rows = member.job.scored.get(part)
    return member.train_rows if rows is member.job.train else rows


def _outcome(member: Member, passes: dict[str, PassScores], description: str) -> Outcome:
    member.model.trainer = None
    member.model.zero_grad()
    last = next(reversed(passes.values()), PassScores({}, {}, None, frozenset()))
    return Outcome(
        "stacked",
        description,
        {part: own.scores for part, own in passes.items()},
        last.modes,
        last.returned,
        member.validates,
        member.epochs,
        model=member.model.cpu(),
    )
