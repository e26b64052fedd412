"""Members that take each step together under ``torch.vmap``."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torchmetrics import MetricCollection

from overfit_lightning.curves import names
from overfit_lightning.engine.layers import evaluating
from overfit_lightning.hosts.stand_in import NotServed
from overfit_lightning.runners.fast.feeds import Feed, Part, Stream
from overfit_lightning.runners.fast.likeness import (
    Likeness,
    NotStackable,
    ReadsSetting,
    Trap,
    likeness_of,
)
from overfit_lightning.runners.fast.member import Member, RandomState
from overfit_lightning.runners.fast.probe import Probe
from overfit_lightning.runners.fast.replay import Replay
from overfit_lightning.runners.fast.solo import draw_dropout, score_alone
from overfit_lightning.runners.fast.stacked_module import StackedModule, StepRecord
from overfit_lightning.runners.fast.stacked_weights import StackedWeights
from overfit_lightning.runners.fast.tally import Tallied, named_options
from overfit_lightning.runners.job import Rows
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.trainer_runner import reset_metrics


class Stack:
    """A team of alike members.

    Args:
        likenesses: Of each member, all of one shape.
        spare: A second build of the last member, whose module runs everyone's steps.
        probe: What ``spare`` gave in its first step.
    """

    def __init__(
        self,
        setup: Setup,
        likenesses: dict[Member, Likeness],
        spare: Member,
        probe: Probe,
        device: torch.device,
    ) -> None:
        members, self.likenesses = list(likenesses), likenesses
        self.clock, self.description = spare.clock, "stacked under torch.vmap"
        self._setup, self._device, self._feed = setup, device, Feed(device)
        self._probe, self._probed = probe, members[-1]
        _set_traps(likeness_of(spare.model), list(likenesses.values()))
        self._module = StackedModule(spare.model)
        self._weights = StackedWeights(members, self._module.names)
        self._rates = {member: _dropout_rates(member.model) for member in members}
        self._lanes = {member: _lane(member) for member in members}
        streams: dict[Hashable, Stream] = {}
        self._streams: dict[Member, Stream] = {}
        for member in members:
            member.model.trainer = self.clock
            rates = tuple(self._rates[member].values())
            key = self._lanes[member], member.random_state.key(), rates
            self._streams[member] = streams.get(key) or streams.setdefault(
                key, Stream(member, device)
            )
        # A collection links the states of its metrics, which a replay would count twice.
        self._scores_alone = any(isinstance(x, MetricCollection) for x in spare.model.modules())

    def begin(self, has_company: bool) -> None:
        self._state = _python_state(self._module.module)
        for member in self.members:
            member.reseeds = not has_company

    @property
    def members(self) -> list[Member]:
        return self._weights.members

    def leaders(self) -> Sequence[Member]:
        return self._weights.leaders

    def batches(self) -> Iterator[list[Part]]:
        members = self.members
        streams = [self._streams[member] for member in members] if self._probe.data_draws else None
        lanes = [self._lanes[member] for member in members]
        self._losses: list[tuple[Part, Tensor]] = []
        yield from self._feed.batches([member.loader for member in members], lanes, streams)
        self._require_unchanged()
        for part, losses in self._losses:
            for position, loss in zip(part.positions, losses, strict=True):
                if stopper := members[position].stopper:
                    stopper.loss.add(loss, part.rows)

    def step(self, batch: list[Part], index: int) -> None:
        steps = []
        if not self.clock.global_step:
            position = self.members.index(self._probed)
            self._check_first_step(next(x for x in batch if position in x.positions), position)
        for part in batch:
            leaves = self._weights.taken(part.positions)
            loss = self._run("training_step", leaves, part, index).loss
            if loss is None:
                raise NotStackable("training_step returns no loss")
            steps.append((part.positions, leaves, self._weights.gradients(loss, leaves)))
            if self._probed.stopper:
                self._losses.append((Part(part.positions, None, part.rows), loss.detach()))
        self._weights.step(self._weights.join(steps))

    def score(self, rows: Sequence[Rows | None], part: str = "") -> list[Tallied | None]:
        if all(own is None for own in rows):
            return [None] * len(rows)
        tallies = None
        if not self._scores_alone:
            try:
                tallies = self._score_together(rows, part)
            except (Exception, NotServed):
                # Validation steps often do what vmap cannot, and training can stay stacked.
                self._scores_alone = True
                for member in self.members:
                    reset_metrics(member.model)
        tallies = tallies or list(map(partial(self._score_alone, part), self.members, rows))
        self._state = _python_state(self._module.module)
        trained = map(self.members[0].model.get_submodule, self._module.trained_metrics)
        if not part and tallies[0] and not tallies[0].metric_ids.isdisjoint(map(id, trained)):
            raise NotStackable("training and validation share a torchmetric")
        return tallies

    def _score_alone(self, part: str, member: Member, rows: Rows | None) -> Tallied | None:
        if part:
            member.clock.current_epoch, member.clock.training = member.epochs, False
            member.clock.global_step = member.epochs * len(member.loader)
            member.model.trainer = member.clock
            return score_alone(self._setup, member, rows, part, self._device)
        before = _python_state(member.model)
        tally = score_alone(self._setup, member, rows, part, self._device)
        if _python_state(member.model) != before:
            raise NotStackable("validation_step changes the module or draws random numbers")
        return tally

    def keep(self, members: list[Member]) -> None:
        self._weights.keep(members)

    def regroup(self, members: list[Member]) -> None:
        self._weights.stop_training()
        self._weights.keep(members)
        if len({member.epochs for member in members}) > 1:
            # They stopped at different times, so a step that asks is run for each alone.
            del self.clock.current_epoch, self.clock.global_step

    def _score_together(self, rows: Sequence[Rows | None], part: str) -> list[Tallied | None]:
        lanes = [
            None if own is None else (self._lanes[member], own.tobytes())
            for member, own in zip(self.members, rows, strict=True)
        ]
        loaders: dict[Hashable, Any] = {None: None}
        for lane, member, own in zip(lanes, self.members, rows, strict=True):
            if own is not None and lane not in loaders:
                loaders[lane] = self._setup.score_loader(member.job, own, part)
        replay = Replay(self.members)
        with evaluating(self._module.module), torch.no_grad():
            batches = self._feed.batches([loaders[lane] for lane in lanes], lanes, None)
            for index, pieces in enumerate(batches):
                for piece in pieces:
                    leaves = self._weights.taken(piece.positions)
                    replay.add(piece, self._run("validation_step", leaves, piece, index))
        self._require_unchanged()
        return replay.finish()

    def _run(self, step: str, leaves: list[Tensor], part: Part, index: int) -> StepRecord:
        members = [self.members[position] for position in part.positions]

        def noise(path: str) -> Any:
            is_used = any(self._rates[member][path] for member in members)
            return partial(self._dropout_factors, members, path) if is_used else None

        return self._module.run(step, leaves, part.batch, index, noise)

    def _dropout_factors(
        self, members: list[Member], path: str, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        """On a CPU, the very masks that each member would draw under a Trainer."""
        layout = self._probe.layouts.get(path, ())
        order = [dim + 1 for dim in (layout if len(layout) == len(shape) else range(len(shape)))]
        # Members that share a stream share its draw.
        draws = {self._streams[member]: self._rates[member][path] for member in members}
        factors = torch.empty_permuted(
            (len(draws), *shape), [0, *order], dtype=dtype, device=self._device
        )
        for (stream, rate), own in zip(draws.items(), factors, strict=True):
            draw_dropout(own, rate, stream.generator)
        if len(draws) == len(members):
            return factors
        place = {stream: number for number, stream in enumerate(draws)}
        places = torch.tensor([place[self._streams[member]] for member in members])
        return factors.index_select(0, places.to(self._device, non_blocking=True))

    def _check_first_step(self, part: Part, position: int) -> None:
        own = part.positions.index(position)
        # On copies, so that this step leaves no trace in buffers or in the batch.
        leaves = [
            x.detach().clone().requires_grad_(x.requires_grad)
            for x in self._weights.taken(part.positions)
        ]
        batch = tree_map(Tensor.clone, part.batch)
        record = self._module.run("training_step", leaves, batch, 0, lambda *_: None)
        assert record.loss is not None
        found = self._weights.gradients(record.loss, leaves)
        gradients = {self._module.names[slot]: stack[own] for slot, stack in found.items()}
        self._probe.require_match(record.loss[own].detach(), gradients)
        per_step = [
            logged.name
            for logged in record.logged
            if named_options(logged.positional, logged.options).get("on_step") is not False
        ]
        stopper = self._probed.stopper
        if stopper and stopper.twin_of and names.training_twin(stopper.twin_of, per_step):
            raise NotStackable("the stopper follows a metric of the training steps")

    def _require_unchanged(self) -> None:
        if _python_state(self._module.module) != self._state:
            raise NotStackable("a step changes the module's attributes or draws random numbers")


def _python_state(module: nn.Module) -> Any:
    return likeness_of(module), RandomState.now().key()


def _set_traps(spare: Likeness, members: list[Likeness]) -> None:
    if spare != members[-1]:
        raise NotStackable("two builds of one job differ")
    for position, (holder, name) in enumerate(spare.places):
        if len({member.numbers[position] for member in members}) > 1:
            holder[name] = Trap(ReadsSetting(name, position))


def _dropout_rates(model: nn.Module) -> dict[str, float]:
    return {path: layer.p for path, layer in model.named_modules() if type(layer) is nn.Dropout}


def _lane(member: Member) -> Hashable:
    """Equal for members that get the same batches."""
    job = member.job
    columns = None if job.columns is None else job.columns.tobytes()
    return job.seed, hash(member.train_rows.tobytes()), columns, id(job.targets)
