"""Members that take each step together under ``torch.vmap``."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torchmetrics import MetricCollection

from overfit_lightning.curves import names
from overfit_lightning.engine.isolation.randomness import RandomStreams
from overfit_lightning.engine.layers import evaluating
from overfit_lightning.hosts.stand_in import NotServed
from overfit_lightning.runners.fast.feeds import Feed, Part, Stream
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.plain_step import StepResult, plain_step
from overfit_lightning.runners.fast.probe import Probe
from overfit_lightning.runners.fast.python_state import (
    NotStackable,
    PythonState,
    ReadsSetting,
    Trap,
    python_state_of,
)
from overfit_lightning.runners.fast.scores import PassScores, named_options
from overfit_lightning.runners.fast.single import score_alone
from overfit_lightning.runners.fast.stacked_module import StackedModule, StepRecord
from overfit_lightning.runners.fast.stacked_scores import StackedScores
from overfit_lightning.runners.fast.stacked_weights import StackedWeights
from overfit_lightning.runners.fast.step_checks import StepChecks
from overfit_lightning.runners.fast.steps import draw_dropout
from overfit_lightning.runners.job import Rows
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.trainer_runner import reset_metrics
from overfit_lightning.runners.trial import CPU


class Stack:
    """Members that are alike.

    Args:
        states: Of each member, all of one shape.
        first_steps: Each member's, taken before the next one was built.
        spare: A second build of the last member, whose module runs everyone's steps.
        probe: What ``spare`` gave in its first step.
    """

    def __init__(
        self,
        setup: Setup,
        states: dict[Member, PythonState],
        first_steps: dict[Member, StepResult],
        spare: Member,
        probe: Probe,
    ) -> None:
        device = setup.device
        members, self.states = list(states), states
        self.clock, self.description = spare.clock, "stacked under torch.vmap"
        self._setup, self._device, self._feed = setup, device, Feed(device)
        self._probe, self._first_steps, self._checks = probe, first_steps, StepChecks(device)
        # The dropout factors of the member that is being checked, by layer.
        self._checked: Member | None = None
        self._factors: dict[str, list[Tensor]] = {}
        _set_traps(python_state_of(spare.model), list(states.values()))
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
        self._has_checked_scores = False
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
                    stopper.add_step(loss, part.rows, {})

    def step(self, batch: list[Part], index: int) -> None:
        steps, clock = [], self.clock
        for part in batch if self._first_steps else ():
            self._check_first_steps(part)
        self._first_steps = {}
        turn = self._checks.whose_turn(
            len(self.members),
            index,
            clock.current_epoch,
            clock.max_epochs,
            clock.num_training_batches,
        )
        for part in batch:
            leaves = self._weights.taken(part.positions)
            if turn is not None and turn in part.positions:
                loss, gradients = self._checked_step(leaves, part, index, turn)
            else:
                loss = self._loss(leaves, part, index)
                gradients = self._weights.gradients(loss, leaves)
            steps.append((part.positions, leaves, gradients))
            if self.members[0].stopper:
                self._losses.append((Part(part.positions, None, part.rows), loss.detach()))
        self._weights.step(self._weights.join(steps))

    def score(self, rows: Sequence[Rows | None], part: str = "") -> list[PassScores | None]:
        if all(own is None for own in rows):
            return [None] * len(rows)
        passes = None
        if not self._scores_alone:
            try:
                passes = self._score_together(rows, part)
            except (Exception, NotServed):
                # Validation steps often do what vmap cannot, and training can stay stacked.
                self._scores_alone = True
                for member in self.members:
                    reset_metrics(member.model)
        if passes and part and not self._has_checked_scores:
            passes = self._checked_scores(passes, rows, part)
        passes = passes or list(map(partial(self._score_alone, part), self.members, rows))
        self._state = _python_state(self._module.module)
        trained = map(self.members[0].model.get_submodule, self._module.trained_metrics)
        if not part and passes[0] and not passes[0].metric_ids.isdisjoint(map(id, trained)):
            raise NotStackable("training and validation share a torchmetric")
        return passes

    def _score_alone(self, part: str, member: Member, rows: Rows | None) -> PassScores | None:
        if part:
            member.clock.current_epoch, member.clock.training = member.epochs, False
            member.clock.global_step = member.epochs * len(member.loader)
            member.model.trainer = member.clock
            return score_alone(self._setup, member, rows, part)
        before = _python_state(member.model)
        scores = score_alone(self._setup, member, rows, part)
        if _python_state(member.model) != before:
            raise NotStackable("validation_step changes the module or draws random numbers")
        return scores

    def keep(self, members: list[Member]) -> None:
        self._weights.keep(members)

    def regroup(self, members: list[Member]) -> None:
        self._weights.stop_training()
        self._weights.keep(members)
        if len({member.epochs for member in members}) > 1:
            # They stopped at different times, so a step that asks is run for each alone.
            del self.clock.current_epoch, self.clock.global_step

    def _score_together(self, rows: Sequence[Rows | None], part: str) -> list[PassScores | None]:
        lanes = [
            None if own is None else (self._lanes[member], own.tobytes())
            for member, own in zip(self.members, rows, strict=True)
        ]
        loaders: dict[Hashable, Any] = {None: None}
        for lane, member, own in zip(lanes, self.members, rows, strict=True):
            if own is not None and lane not in loaders:
                loaders[lane] = self._setup.score_loader(member.job, own, part)
        replay = StackedScores(self.members)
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
        if self._checked is not None:
            own = factors[list(draws).index(self._streams[self._checked])]
            self._factors.setdefault(path, []).append(own)
        if len(draws) == len(members):
            return factors
        place = {stream: number for number, stream in enumerate(draws)}
        places = torch.tensor([place[self._streams[member]] for member in members])
        return factors.index_select(0, places.to(self._device, non_blocking=True))

    def _loss(self, leaves: list[Tensor], part: Part, index: int) -> Tensor:
        if (loss := self._run("training_step", leaves, part, index).loss) is None:
            raise NotStackable("training_step returns no loss")
        return loss

    def _checked_step(
        self, leaves: list[Tensor], part: Part, index: int, position: int
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The member then repeats the step on its own, with the same weights and masks."""
        own, member = part.positions.index(position), self.members[position]
        start = {
            k: x[own].detach().clone() for k, x in zip(self._module.names, leaves, strict=True)
        }
        batch = tree_map(lambda x: x[own].clone(), part.batch)
        self._checked, self._factors = member, {}
        loss = self._loss(leaves, part, index)
        self._checked = None
        gradients = self._weights.gradients(loss, leaves, self._module.own_tensors)

        def dropout(path: str, inputs: Tensor) -> Tensor:
            layer: Any = member.model.get_submodule(path)
            if not (factors := self._factors.get(path)):
                return inputs
            return inputs.mul_(factors.pop(0)) if layer.inplace else inputs * factors.pop(0)

        plain = plain_step(member.model, batch, index, dropout, start)
        self._checks.compare(plain, self._result(own, loss, gradients, leaves))
        return loss, gradients

    def _check_first_steps(self, part: Part) -> None:
        # On copies, so that this step leaves no trace in buffers or in the batch.
        leaves = [
            x.detach().clone().requires_grad_(x.requires_grad)
            for x in self._weights.taken(part.positions)
        ]
        batch = tree_map(Tensor.clone, part.batch)
        record = self._module.run("training_step", leaves, batch, 0, lambda *_: None)
        assert record.loss is not None
        gradients = self._weights.gradients(record.loss, leaves, self._module.own_tensors)
        for own, position in enumerate(part.positions):
            plain = self._first_steps[self.members[position]]
            self._checks.compare_first(plain, self._result(own, record.loss, gradients))
        per_step = [
            logged.name
            for logged in record.logged
            if named_options(logged.positional, logged.options).get("on_step") is not False
        ]
        stopper = self.members[0].stopper
        if stopper and stopper.twin_of and names.training_twin(stopper.twin_of, per_step):
            raise NotStackable("the stopper follows a metric of the training steps")

    def _result(
        self, own: int, loss: Tensor, gradients: dict[int, Tensor], leaves: Sequence[Tensor] = ()
    ) -> StepResult:
        by_slot = self._module.names
        return StepResult(
            loss[own].detach().reshape(()),
            {by_slot[slot]: stack[own] for slot, stack in gradients.items()},
            {name: x[own].detach() for name, x in zip(by_slot, leaves, strict=False)},
        )

    def _checked_scores(
        self, passes: list[PassScores | None], rows: Sequence[Rows | None], part: str
    ) -> list[PassScores | None]:
        """None at all, if the first member's differ from those that it gets on its own."""
        self._has_checked_scores = True
        position = next(at for at, own in enumerate(rows) if own is not None)
        alone, stacked = (
            self._score_alone(part, self.members[position], rows[position]),
            passes[position],
        )
        self.members[position].model.trainer = self.clock
        assert alone is not None
        assert stacked is not None
        ours, theirs = (torch.tensor(list(x.scores.values())) for x in (alone, stacked))
        if ours.shape == theirs.shape and ours.allclose(theirs, 1e-3, 1e-6, equal_nan=True):
            return passes
        if self.members[position].validates:
            raise NotStackable("a stacked validation did not match a plain one")
        self._scores_alone = True
        return []

    def _require_unchanged(self) -> None:
        if _python_state(self._module.module) != self._state:
            raise NotStackable("a step changes the module's attributes or draws random numbers")


def _python_state(module: nn.Module) -> Any:
    return python_state_of(module), RandomStreams.now(CPU).key()


def _set_traps(spare: PythonState, members: list[PythonState]) -> None:
    if spare != members[-1]:
        raise NotStackable("two builds of one job differ")
    for position, (holder, name) in enumerate(spare.places):
        if len({member.numbers[position] for member in members}) > 1:
            if holder is members[-1].places[position][0]:  # it is the user's own object
                raise ReadsSetting(name, position)
            holder[name] = Trap(ReadsSetting(name, position))


def _dropout_rates(model: nn.Module) -> dict[str, float]:
    return {path: layer.p for path, layer in model.named_modules() if type(layer) is nn.Dropout}


def _lane(member: Member) -> Hashable:
    """Equal for members that get the same batches."""
    job = member.job
    columns = None if job.columns is None else job.columns.tobytes()
    return job.seed, hash(member.train_rows.tobytes()), columns, id(job.targets)
