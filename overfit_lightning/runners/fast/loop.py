"""The loop itself, in the order in which a Trainer does things."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from overfit_lightning.hosts.stand_in import StandIn
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.tally import Tallied
from overfit_lightning.runners.job import Outcome, Rows
from overfit_lightning.runners.trainer_runner import reset_metrics


class Team(Protocol):
    """Members that take their steps together: a stack, or one alone."""

    clock: StandIn
    description: str

    @property
    def members(self) -> list[Member]: ...

    def begin(self, has_company: bool) -> None:
        """With company, the global random streams are not this team's to use."""

    def batches(self) -> Iterable[Any]: ...

    def step(self, batch: Any, index: int) -> None: ...

    def leaders(self) -> Sequence[Member]:
        """The members whose optimisers and schedulers are in use."""

    def score(self, rows: Sequence[Rows | None], part: str = "") -> list[Tallied | None]: ...

    def keep(self, members: list[Member]) -> None:
        """Go on with these alone. The others get their weights back."""

    def regroup(self, members: list[Member]) -> None:
        """Take up the finished members again, to score them."""


def train_and_score(team: Team, check: Callable[[bool], None]) -> list[Outcome]:
    """``check`` may end the run after any step. It is told to be thorough once an epoch."""
    members = list(team.members)
    _train(team, check)
    for member in members:
        if member.stopper:
            member.stopper.restore()
    team.regroup(members)
    tallies: list[dict[str, Tallied]] = [{} for _ in members]
    for part in dict.fromkeys(part for member in members for part in member.job.scored):
        for member in members:
            reset_metrics(member.model)
        scored = team.score([_scored_rows(member, part) for member in members], part)
        for tally, result in zip(tallies, scored, strict=True):
            if result is not None:
                tally[part] = result
    team.keep([])
    return [_outcome(*pair, team.description) for pair in zip(members, tallies, strict=True)]


def _train(team: Team, check: Callable[[bool], None]) -> None:
    clock = team.clock
    for epoch in range(clock.max_epochs):
        clock.current_epoch, clock.training = epoch, True
        for member in team.members:
            member.set_epoch(epoch)
        scheduled = [leader for leader in team.leaders() if leader.schedulers]
        for index, batch in enumerate(team.batches()):
            team.step(batch, index)
            clock.global_step += 1
            check(index == 0)
            for leader in scheduled:
                leader.step_schedulers("step", index + 1, None)
        clock.training = False
        for leader in scheduled:
            leader.step_schedulers("epoch", epoch + 1, None)
        going_on = []
        validations = team.score([member.stop_rows for member in team.members])
        for member, validation in zip(team.members, validations, strict=True):
            member.epochs = epoch + 1
            if member in scheduled:
                member.step_schedulers("epoch", epoch + 1, validation.scores if validation else {})
            if not (validation and member.stopper and member.stopper.says_stop(validation, clock)):
                going_on.append(member)
        clock.current_epoch = epoch + 1
        if len(going_on) < len(team.members):
            team.keep(going_on)
        if not going_on:
            return


def _scored_rows(member: Member, part: str) -> Rows | None:
    rows = member.job.scored.get(part)
    return member.train_rows if rows is member.job.train else rows


def _outcome(member: Member, tallies: dict[str, Tallied], description: str) -> Outcome:
    member.model.trainer = None
    member.model.zero_grad()
    last = next(reversed(tallies.values()), Tallied({}, {}, None, frozenset()))
    return Outcome(
        "stacked",
        description,
        {part: tally.scores for part, tally in tallies.items()},
        last.modes,
        last.returned,
        member.validates,
        member.epochs,
        model=member.model.cpu(),
    )
