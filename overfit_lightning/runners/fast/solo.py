"""Member by member: the user's steps as they are, without a Trainer around them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.curves import names
from overfit_lightning.engine.layers import evaluating
from overfit_lightning.engine.measure.step_values import as_scalar, rows_in
from overfit_lightning.runners.fast.member import Member, step_of
from overfit_lightning.runners.fast.tally import Tallied, Tally, logging_to, named_options
from overfit_lightning.runners.job import Rows
from overfit_lightning.runners.setup import Setup, seed_everything

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class Solo:
    """A team of one. ``channels_last`` suits a CPU's convolutions, but ``view`` may refuse it."""

    def __init__(
        self, setup: Setup, member: Member, device: torch.device, why: str, channels_last: bool
    ) -> None:
        self.members, self.clock = [member], member.clock
        self.description, self.why = f"member by member, since {why}", why
        self._setup, self._member, self._device = setup, member, device
        self._convolutions = convolutions_of(member.model) if channels_last else []
        self.is_channels_last = bool(self._convolutions)
        self._lay_out(torch.channels_last)
        self._training_step = step_of(member.model, "training_step")
        self._logged: dict[str, Any] = {}
        self._metrics: dict[int, Metric] = {}
        fuse(member.optimizer)
        self._dropouts: list[nn.Module] = []

    def begin(self, has_company: bool) -> None:
        member = self._member
        if has_company:
            member.reseeds = False
            generator = torch.Generator().set_state(member.random_state.torch)
            self._dropouts = [x for x in member.model.modules() if type(x) is nn.Dropout]
            for layer in self._dropouts:
                vars(layer)["forward"] = partial(_dropout, layer, generator)
        else:
            seed_everything(member.job.seed)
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
        if limit := member.options.get("gradient_clip_val"):
            by_value = member.options.get("gradient_clip_algorithm") == "value"
            (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(parameters, limit)
        optimizer.step()
        if stopper := member.stopper:
            for mean, value in ((stopper.loss, loss), (stopper.twin, self._twin(stopper.twin_of))):
                if (scalar := as_scalar(value)) is not None:
                    mean.add(scalar, rows_in(batch))

    def leaders(self) -> Sequence[Member]:
        return self.members

    def score(self, rows: Sequence[Rows | None], part: str = "") -> list[Tallied | None]:
        return [score_alone(self._setup, self._member, rows[0], part, self._device)]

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

    def _twin(self, monitor: str | None) -> Any:
        return monitor and self._logged.get(names.training_twin(monitor, self._logged) or "")


def score_alone(
    setup: Setup, member: Member, rows: Rows | None, part: str, device: torch.device
) -> Tallied | None:
    if rows is None:
        return None
    if part and member.reseeds:
        seed_everything(member.job.seed)
    model, tally = member.model, Tally()
    step = step_of(model, "validation_step")
    with evaluating(model), logging_to(model, tally.log), torch.no_grad():
        for index, batch in enumerate(setup.score_loader(member.job, rows, part)):
            tally.start_batch(rows_in(batch))
            tally.add_output(step(to_device(batch, device), index))
    return tally.finish()


def draw_dropout(factors: Tensor, rate: float, generator: torch.Generator) -> Tensor:
    """Fill ``factors`` with the very draws that torch's dropout makes on a CPU."""
    if rate in (0, 1):
        return factors.fill_(1 - rate)
    return factors.bernoulli_(1 - rate, generator=generator).div_(1 - rate)


def _dropout(layer: Any, generator: torch.Generator, input: Tensor) -> Tensor:
    if not (layer.training and layer.p):
        return input
    factors = draw_dropout(torch.empty_like(input), layer.p, generator)
    return input.mul_(factors) if layer.inplace else input * factors


def convolutions_of(model: nn.Module) -> list[nn.Conv2d]:
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    return [layer for layer in layers if "weight" in layer._parameters]


def loss_of(output: Any) -> Tensor | None:
    return output["loss"] if isinstance(output, Mapping) else output


def to_device(batch: Any, device: torch.device) -> Any:
    return batch if device.type == "cpu" else move_data_to_device(batch, device)


def fuse(optimizer: torch.optim.Optimizer) -> None:
    """The same update in one pass over the weights, unless the user chose how it is done."""
    for group in optimizer.param_groups if type(optimizer) in _FUSABLE else ():
        is_free = group["fused"] is None and group["foreach"] is None
        if is_free and all(parameter.is_floating_point() for parameter in group["params"]):
            group["fused"] = not (group["differentiable"] or group.get("capturable"))
