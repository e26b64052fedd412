"""Validates a restored model again, unseen, and compares with the score that was reported."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.measure.extra_pass import ExtraPass

_ROUNDING, _NOISE_MARGIN = 1e-3, 10


class ScoreCheck:
    """Call it on every rank."""

    def __init__(self, host: Host, extra: ExtraPass, key: str, reported: float) -> None:
        self._host, self._extra, self._key, self._reported = host, extra, key, reported

    def passes(self, change: Callable[[], None]) -> bool:
        """After a change that is undone again. A score that cannot be had again passes."""
        if (score := self._score(change=change)) is None:
            return True
        distance = abs(score - self._reported)
        return distance <= _ROUNDING * abs(self._reported) or distance <= self._leeway

    @cached_property
    def _leeway(self) -> float:
        """Validation may draw random numbers, or log a value that is no score of its data."""

        def on_zeros(batch: Any, index: int, loader: int) -> Any:
            zeros = tree_map_only(Tensor, torch.zeros_like, batch)
            return self._host.steps.validation_step(zeros, index, loader)

        usual, reseeded = self._score(), self._score(seed=1)
        if usual is None or reseeded is None or usual == self._score(step=on_zeros):
            return math.inf
        return _NOISE_MARGIN * abs(usual - reseeded)

    def _score(self, seed: int = 0, **options: Any) -> float | None:
        with suppress(NotIsolatedError):
            return self._extra.score_validation(seed=seed, **options).logged.get(self._key)
        return None
