"""Layers that rewrite themselves on ``eval()``, as LoRA layers fold an adapter into a weight.

Their weights mean one thing in each form, so they are read and written only while unfolded.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from overfit_lightning.engine.interrupts import uninterrupted
from overfit_lightning.engine.layers import modes_kept, tensors_of
from overfit_lightning.engine.weights.samples import is_dense, same_values, sample_of

_MAX_TRIAL_BYTES = 2**30

Copies = list[tuple[Tensor, Tensor]]


class Folding:
    """Finds such layers when first asked, by switching the model's mode and comparing."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __bool__(self) -> bool:
        return bool(self._layers)

    @property
    def tensors(self) -> list[Tensor]:
        return [x for layer in self._layers for x in tensors_of(layer, recurse=False).values()]

    @contextmanager
    def unfolded(self, *, exactly: bool = False) -> Iterator[None]:
        """``exactly`` is for reading: afterwards not a bit has changed."""
        if not self._layers:
            yield
            return
        copies = _copies(self.tensors) if exactly else []
        with self._flags_kept():
            was_folded = self._unfold(self._layers)
            try:
                yield
            finally:
                if was_folded:
                    self._model.eval()
                _put_back(copies)

    def follow_modes(self) -> None:
        """Lightning resets the modes after validation without a word to the layers."""
        if self._layers:
            with self._flags_kept():
                self._model.train(any(layer.training for layer in self._layers))

    @contextmanager
    def borrowed(self, lend: Callable[[], None], take_back: Callable[[], None]) -> Iterator[None]:
        """Other weights stand in for a validation, which then seems to have run on the first."""
        if not self._layers:
            lend()
            yield
            take_back()
            return
        copies = _copies(self.tensors)
        with self._flags_kept():
            was_folded = self._unfold(self._layers)
            lend()
            self._model.train(not was_folded)
        yield
        with self._flags_kept():
            is_left_folded = self._unfold(self._layers)
            take_back()
            self._model.train(not was_folded)
            _put_back(copies)
            self._model.eval()
            self._model.train(not is_left_folded)

    @cached_property
    def _layers(self) -> list[nn.Module]:
        switching = [layer for layer in self._model.modules() if _switches_itself(layer)]
        layers = list({id(x): x for layer in switching for x in layer.modules()}.values())
        if not layers:
            return []
        tensors = [x for layer in layers for x in tensors_of(layer, recurse=False).values()]
        is_small = sum(x.numel() * x.element_size() for x in tensors) <= _MAX_TRIAL_BYTES
        copies = _copies(tensors) if is_small else []
        with self._flags_kept():
            was_folded = self._unfold(layers)
            unfolded = list(map(_state_of, layers))
            self._model.eval()
            folded = list(map(_state_of, layers))
            self._model.train(not was_folded)
        _put_back(copies)
        states = zip(layers, unfolded, folded, strict=True)
        return [layer for layer, one, other in states if not _is_same(one, other)]

    def _unfold(self, layers: list[nn.Module]) -> bool:
        """Whether they were folded, which their modes cannot tell."""
        before = list(map(_state_of, layers))
        self._model.train()
        return not all(map(_is_same, before, map(_state_of, layers)))

    @contextmanager
    def _flags_kept(self) -> Iterator[None]:
        trainable = [(x, x.requires_grad) for x in self._model.parameters()]
        with uninterrupted(), modes_kept(self._model), torch.no_grad():
            yield
            for parameter, requires_grad in trainable:
                parameter.requires_grad = requires_grad


def _put_back(copies: Copies) -> None:
    for tensor, saved in copies:
        tensor.data.copy_(saved)


def _copies(tensors: list[Tensor]) -> Copies:
    return [(x, x.detach().to("cpu", copy=True)) for x in tensors if is_dense(x)]


def _switches_itself(layer: nn.Module) -> bool:
    methods = (
        (getattr(getattr(layer, name), "__func__", None), getattr(nn.Module, name))
        for name in ("train", "eval")
    )
    return any(own is not inherited for own, inherited in methods)


def _state_of(layer: nn.Module) -> dict[str, Any]:
    values = vars(layer) | tensors_of(layer, recurse=False)
    return {
        name: sample_of(value) if isinstance(value, Tensor) else value
        for name, value in values.items()
        if name != "training" and isinstance(value, Tensor | bool | int | float | None)
    }


def _is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    def equal(x: Any, y: Any) -> bool:
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return same_values(x, y)
        return type(x) is type(y) and (x is y or x == y)

    return one.keys() == other.keys() and all(equal(x, other[name]) for name, x in one.items())
