"""Checks that a restored model predicts what it did when it was scored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation.randomness import RandomStreams
from overfit_lightning.engine.layers import has_compiled_layers
from overfit_lightning.engine.measure.calls import floating_tensors, outermost_calls
from overfit_lightning.engine.measure.extra_pass import ExtraPass
from overfit_lightning.engine.measure.train_sample import bytes_in
from overfit_lightning.engine.weights import shards
from overfit_lightning.engine.weights.attributes import (
    Attribute,
    Attributes,
    attributes_of,
    differences,
)
from overfit_lightning.engine.weights.folding import Folding
from overfit_lightning.engine.weights.samples import sample_of
from overfit_lightning.engine.weights.score_check import ScoreCheck

_MAX_CALLS, _MAX_INPUT_BYTES = 8, 2**28


@dataclass
class _Call:
    path: str
    streams: RandomStreams
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    outputs: list[Tensor] | None = None


class Predictions:
    """The network's calls in one validation batch, and the plain attributes that it had then."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._calls: list[_Call] = []
        self._attributes: Attributes = {}
        self._modes: dict[str, bool] = {}

    def __bool__(self) -> bool:
        """Whether anything was recorded."""
        return bool(self._modes)

    @contextmanager
    def recording(self) -> Iterator[None]:
        host, room = self._host, _MAX_INPUT_BYTES
        # Hooks would be compiled in, and a sharded model cannot be called on its own.
        if has_compiled_layers(host.model) or shards.is_spread(host.model):
            yield
            return
        self._attributes = attributes_of(host.model)
        self._modes = {path: layer.training for path, layer in host.model.named_modules()}

        def before(path: str, arguments: tuple[Any, ...]) -> None:
            nonlocal room
            room -= bytes_in(arguments)
            if room >= 0 and len(self._calls) < _MAX_CALLS:
                self._calls.append(
                    _Call(path, RandomStreams.now(host.device), _to(arguments, "cpu"))
                )

        def after(_path: str, keywords: dict[str, Any], output: Any) -> None:
            if self._calls and (call := self._calls[-1]).outputs is None:
                call.keywords, call.outputs = _to(keywords, "cpu"), _samples_of(output)

        with outermost_calls(host.model, before, after):
            yield

    def reproduce(self, folding: Folding, score: tuple[str, float] | None) -> list[str] | None:
        """Put back the attributes that the predictions and the score need, and name them.

        ``None`` if the model gives something else even so. Call it on every rank.
        """
        host, extra = self._host, ExtraPass(self._host, folding.tensors)
        if not all(ranks.gather(host, bool(self))):
            return []
        changed = differences(self._attributes, attributes_of(host.model))
        changed = ranks.of_first_rank(host, changed)
        if (needed := _fewest(partial(self._agree, extra), changed)) is None:
            return None
        self._put_back(needed)
        # The step itself may read the others, or run a network that is not among the layers.
        others = [key for key in changed if key not in needed]
        if score and (others or not all(ranks.gather(host, bool(self._calls)))):
            check = ScoreCheck(host, extra, *score)
            more = _fewest(lambda keys: check.passes(partial(self._put_back, keys)), others)
            if more is None:
                return None
            self._put_back(more)
            needed += more
        return [".".join(filter(None, key)) for key in needed]

    def _agree(self, extra: ExtraPass, attributes: list[Attribute]) -> bool:
        host = self._host

        def replay() -> bool:
            host.model.eval()
            for path, layer in host.model.named_modules():
                layer.training = self._modes.get(path, False)
            self._put_back(attributes)
            with host.steps.precision():
                return all(map(self._repeats, self._calls))

        with extra.isolated():
            return all(ranks.gather(host, extra.run_fenced("the model could not be run", replay)))

    def _repeats(self, call: _Call) -> bool:
        arguments, keywords = _to((call.arguments, call.keywords), self._host.device)
        call.streams.resume()
        outputs = _samples_of(self._host.model.get_submodule(call.path)(*arguments, **keywords))
        return all(map(_is_close, outputs, call.outputs or []))

    def _put_back(self, attributes: list[Attribute]) -> None:
        for path, name in filter(self._attributes.__contains__, attributes):
            layer, value = self._host.model.get_submodule(path), self._attributes[path, name]
            if isinstance(now := getattr(layer, name), Tensor):
                value = _to(value, now.device)
            setattr(layer, name, value)


def _fewest(
    suffice: Callable[[list[Attribute]], bool], changed: list[Attribute]
) -> list[Attribute] | None:
    if suffice([]):
        return []
    if not changed or not suffice(changed):
        return None
    for key in list(changed):
        if (fewer := [other for other in changed if other != key]) and suffice(fewer):
            changed = fewer
    return changed


def _to(values: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().to(device, copy=True), values)


def _samples_of(output: Any) -> list[Tensor]:
    return list(map(sample_of, floating_tensors(output)))


def _is_close(now: Tensor, then: Tensor) -> bool:
    if now.shape != then.shape:
        return False
    # Loose enough for a device's own order of summing, and for folding's rounding.
    tolerance = max(1e-3, 8 * torch.finfo(then.dtype).eps)
    now, then = (x.double().nan_to_num(0, 0, 0) for x in (now, then))
    return bool((now - then).norm() <= tolerance * then.norm())
