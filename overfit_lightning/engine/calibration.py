"""Scales a classifier's last layer, so that its confidence matches how often it is right."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from overfit_lightning.curves import names
from overfit_lightning.curves.history import History
from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.measure.extra_pass import Scores
from overfit_lightning.engine.measure.step_values import rows_in
from overfit_lightning.engine.measure.validation_sample import ValidationSample
from overfit_lightning.engine.weights.attributes import Attributes, attributes_of, differences

_PROBE, _LOWEST, _HIGHEST = 1.25, 0.5, 1.5
_WORTH_IT, _ROUNDING = 0.015, 1e-3
# Validation may have no wrong row by luck. Sharpening is charged for one, of this margin.
_UNSEEN_MARGIN = 2.0

Lookup = Callable[[Scores, str], float | None]


class Calibration(NamedTuple):
    """The factor on the logits, the share that it took off the loss, and the stopper's score."""

    factor: float = 1.0
    gain: float = 0.0
    score: float = 0.0

    @property
    def is_kept(self) -> bool:
        return self.factor != 1


class Calibrator:
    """Call it on every rank. It raises ``NotIsolatedError`` where no pass can be made."""

    def __init__(
        self, host: Host, sample: ValidationSample, head: nn.Module, value: Lookup
    ) -> None:
        self._host, self._sample, self._head, self._value = host, sample, head, value
        self._rows = 0

    def calibrate(self, loss: str, stopper: History) -> Calibration:
        """Scale the head if that lowers ``loss`` and harms no score."""
        if (factor := self._best_factor(loss)) is None:
            return Calibration()
        with self._scaled(factor):
            after, left_after = self._validate()
        best, new = stopper.best_value or 0, self._value(after, loss)
        if new is None or (loss == stopper.name and not self._pays(factor, best, new)):
            return Calibration()
        before, left_before = self._validate()
        # Validation may keep a threshold, say, which would no longer match the weights.
        if any(ranks.gather(self._host, bool(differences(left_before, left_after)))):
            return Calibration()
        old = self._value(before, loss)
        was, score = (self._value(x, stopper.name) for x in (before, after))
        if old is None or was is None or score is None:
            return Calibration()
        repeats = math.isclose(was, best, rel_tol=_ROUNDING)
        pays = self._pays(factor, old, new)
        if not (repeats and pays) or stopper.sign * (score - was) > 0 or self._harms(before, after):
            return Calibration()
        self._scale(factor)
        return Calibration(factor, 1 - new / old, score)

    def _best_factor(self, loss: str) -> float | None:
        """The low point of a parabola through three factors, if it promises enough."""
        middle = self._value(self._sample.scores(self._counted), loss)
        self._rows = sum(ranks.gather(self._host, self._rows))
        if middle is None or not middle > 0:
            return None

        def loss_at(factor: float) -> float:
            with self._scaled(factor):
                value = self._value(self._sample.scores(), loss)
            return math.nan if value is None else value + self._charge(factor, middle)

        low, high = loss_at(1 / _PROBE), loss_at(_PROBE)
        slope, bend = (high - low) / 2, max(high + low - 2 * middle, 1e-6 * middle)
        if not slope**2 / (2 * bend) > _WORTH_IT * middle:
            return None
        least, most = math.log(_LOWEST, _PROBE), math.log(_HIGHEST, _PROBE)
        return round(_PROBE ** min(max(-slope / bend, least), most), 3)

    def _validate(self) -> tuple[Scores, Attributes]:
        """The scores, and what validation leaves on the module."""
        left: Attributes = {}

        def note() -> None:
            left.update(attributes_of(self._host.model, with_buffers=True))

        return self._sample.extra.score_validation(seed=0, afterwards=note), left

    def _counted(self, batch: Any) -> Any:
        self._rows += rows_in(batch)
        return batch

    def _pays(self, factor: float, old: float, new: float) -> bool:
        return 0 < new + self._charge(factor, old) < (1 - _WORTH_IT) * old

    def _charge(self, factor: float, loss: float) -> float:
        return max(factor - 1, 0) * min(_UNSEEN_MARGIN / max(self._rows, 1), loss / 2)

    def _harms(self, before: Scores, after: Scores) -> bool:
        """A score at a threshold of the user's own can change."""
        modes = self._host.modes()
        for name, old in before.logged.items():
            mode, new = modes.get(name) or names.infer_mode(name), after.logged.get(name, old)
            if mode and (new - old if mode == "min" else old - new) > _ROUNDING * abs(old):
                return True
        return False

    @contextmanager
    def _scaled(self, factor: float) -> Iterator[None]:
        originals = [(x, x.detach().clone()) for x in self._head.parameters()]
        try:
            self._scale(factor)
            yield
        finally:
            with torch.no_grad():
                for parameter, original in originals:
                    parameter.copy_(original)

    @torch.no_grad()
    def _scale(self, factor: float) -> None:
        for parameter in self._head.parameters():
            parameter.mul_(factor)
