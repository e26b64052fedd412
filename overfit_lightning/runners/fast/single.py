"""Member by member: the user's steps as they are, without a Trainer around them."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.engine.layers import evaluating
from overfit_lightning.engine.measure.step_values import rows_in
from overfit_lightning.runners.fast.member import Member
from overfit_lightning.runners.fast.scores import (
    PassScores,
    ScoreRecorder,
    logging_to,
    named_options,
)
from overfit_lightning.runners.fast.steps import (
    clip,
    draw_dropout,
    fuse,
    has_separate_weights,
    loss_of,
    to_device,
)
from overfit_lightning.runners.job import Rows
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.trial import step_of


class SingleModel:
    """One member alone. ``channels_last`` suits a CPU's convolutions, unless ``view`` refuses."""

    def __init__(self, setup: Setup, member: Member, why: str, channels_last: bool) -> None:
        self.members, self.clock = [member], member.clock
        self.description, self.why = f"member by member, since {why}", why
        self._setup, self._member, self._device = setup, member, setup.device
        is_movable = has_separate_weights(member.model)
        self._convolutions = convolutions_of(member.model) if channels_last and is_movable else []
        self.is_channels_last = bool(self._convolutions)
        self._lay_out(torch.channels_last)
        self._training_step = step_of(member.model, "training_step")
        self._logged: dict[str, Any] = {}
        self._metrics: dict[int, Metric] = {}
        if is_movable:
            fuse(member.optimizer)
        self._dropouts: list[nn.Module] = []

    def begin(self, has_company: bool) -> None:
        member = self._member
        if has_company:
            member.reseeds = False
            generator = torch.Generator().set_state(member.random_state.cpu)
            self._dropouts = [x for x in member.model.modules() if type(x) is nn.Dropout]
            for layer in self._dropouts:
                vars(layer)["forward"] = partial(_dropout, layer, generator)
        else:
            member.random_state.resume()

    def batches(self) -> Iterable[Any]:
        for metric in self._metrics.values():
            metric.reset()
        with logging_to(self._member.model, self._log):
            yield from self._member.loader

    def step(self, batch: Any, index: int) -> None:
        member, optimizer = self._member, self._member.optimizer
        loss = loss_of(self._training_step(to_device(batch, self._device), index))
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        if loss is not None:
            loss.backward()
        if member.options.get("gradient_clip_val"):
            clip([x.grad[None] for x in parameters if x.grad is not None], member.options)
        if member.stopper:
            member.stopper.engine.before_step(optimizer)
        optimizer.step()
        if member.stopper:
            member.stopper.add_step(loss, rows_in(batch), self._logged)

    def leaders(self) -> Sequence[Member]:
        return self.members

    def score(self, rows: Sequence[Rows | None], part: str = "") -> list[PassScores | None]:
        return [score_alone(self._setup, self._member, rows[0], part)]

    def keep(self, members: list[Member]) -> None:
        if not members:
            self._lay_out(torch.contiguous_format)
            for layer in self._dropouts:
                vars(layer).pop("forward", None)

    def regroup(self, members: list[Member]) -> None:
        self._lay_out(torch.channels_last)

    def _lay_out(self, memory_format: torch.memory_format) -> None:
        for layer in self._convolutions:
            # Unlike to(), this also sets the strides that tell the layout of a single channel.
            weight = torch.empty_like(layer.weight, memory_format=memory_format)
            layer.weight.data = weight.copy_(layer.weight.detach())

    def _log(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        if isinstance(value, Metric):
            self._metrics[id(value)], value = value, value._forward_cache
        if named_options(positional, options).get("on_step") is not False:
            self._logged[name] = value


def score_alone(setup: Setup, member: Member, rows: Rows | None, part: str) -> PassScores | None:
    if rows is None:
        return None
    if part and member.reseeds:
        setup.seed(member.job)
    model, recorder = member.model, ScoreRecorder()
    step = step_of(model, "validation_step")
    with evaluating(model), logging_to(model, recorder.log), torch.no_grad():
        for index, batch in enumerate(setup.score_loader(member.job, rows, part)):
            recorder.start_batch(rows_in(batch))
            recorder.add_output(step(to_device(batch, setup.device), index))
    return recorder.finish()


def _dropout(layer: Any, generator: torch.Generator, input: Tensor) -> Tensor:
    if not (layer.training and layer.p):
        return input
    factors = draw_dropout(torch.empty_like(input), layer.p, generator)
    return input.mul_(factors) if layer.inplace else input * factors


def convolutions_of(model: nn.Module) -> list[nn.Conv2d]:
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    return [layer for layer in layers if "weight" in layer._parameters]
