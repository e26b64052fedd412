"""Follows one validation metric, and the running training loss from one check to the next."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from overfit_lightning.curves import names
from overfit_lightning.curves.history import Check
from overfit_lightning.curves.names import Mode
from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.measure.metric_choice import MetricChoice, choose_metric
from overfit_lightning.engine.measure.step_values import BatchMean, returned_loss

# The value that this training step logged under a name like the given one.
StepLookup = Callable[[str], Tensor | None]


@dataclass
class Validation:
    """What one validation gave on this rank. ``rows`` and ``returned`` are by loader."""

    rows: dict[int, int] = field(default_factory=dict)
    returned: dict[int, BatchMean] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)
    rate: float = math.nan

    def add_batch(self, loader: int, rows: int, output: Any) -> None:
        self.rows[loader] = self.rows.get(loader, 0) + rows
        if (loss := returned_loss(output)) is not None:
            # CUDA graphs write the next batch's loss into the same tensor.
            self.returned.setdefault(loader, BatchMean()).add(loss.clone(), rows)


@dataclass(frozen=True)
class Reading:
    """One check, the same on every rank.

    Attributes:
        choice: The watched metric.
        values: Every scalar logged during the validation.
        check: The watched one among them, against its running training value.
        rows: For each value, the rows of the watched loader that it would be a sum over.
    """

    choice: MetricChoice
    values: dict[str, float]
    check: Check
    rows: dict[str, float]


class MetricWatch:
    """Settles on its metric at the first check.

    Args:
        without_a_loss: The metric and mode to watch if validation turns out to have no loss.
    """

    def __init__(
        self,
        monitor: str | None,
        mode: Mode | None,
        without_a_loss: tuple[str, Mode | None] | None = None,
    ) -> None:
        self.monitor, self.mode, self._without_a_loss = monitor, mode, without_a_loss
        self.choice: MetricChoice | None = None
        self._twin_of = None if monitor is None or names.is_whole_loss(monitor) else monitor
        self._start_interval()

    @property
    def loader(self) -> int:
        return names.split_loader(self.choice.key if self.choice else self.monitor or "")[1]

    def add_step(self, loss: Tensor | None, rows: int, factor: float, logged: StepLookup) -> None:
        self.has_trained = True
        if loss is not None:
            self._loss.add(loss, rows, factor)
        if self._twin_of and (twin := logged(self._twin_of)) is not None:
            self._twin.add(twin, rows)

    def read(
        self, host: Host, validation: Validation, derived: Mapping[str, float]
    ) -> Reading | None:
        """``None`` if the metric was not scored this time. It may be one of ``derived``."""
        means = {"loss": self._loss.training_mean(), "twin": self._twin.training_mean()}
        if returned := validation.returned.get(self.loader):
            means |= {"returned": returned.mean(), "unweighted": returned.unweighted_mean()}
        reports = ranks.gather(
            host, (validation.logged, means, validation.rows.get(self.loader, 0))
        )
        logged = [(logged, rows) for logged, _, rows in reports]
        values = ranks.pooled(logged) | {k: x for k, x in derived.items() if k == self.monitor}
        means = ranks.pooled([(means, rows) for _, means, rows in reports])

        choice = self.choice = self.choice or self._choose(host, values, means)
        if choice.returned_key and not choice.logs_returned and "returned" in means:
            values[choice.returned_key] = means["returned"]
        if choice.key not in values:
            return None
        check = choice.check(values, means["loss"], means["twin"], host.global_step, host.epoch)
        check = check._replace(rate=validation.rate)
        self._start_interval()
        return Reading(choice, values, check, ranks.rows_behind(logged))

    def announcement(self) -> str | None:
        """Words for the choice, unless the user spelt it out."""
        assert self.choice is not None
        key = self.choice.key
        is_returned = key == self.choice.returned_key and not self.choice.logs_returned
        if key == self.monitor and self.mode is not None and not is_returned:
            return None
        better = "lower" if self.choice.mode == "min" else "higher"
        origin = ", which validation_step returns" * is_returned
        return f"watching {key}{origin} ({better} is better)."

    def state_dict(self) -> dict[str, Any]:
        means = {"loss": self._loss.to_dict(), "twin": self._twin.to_dict()}
        choice = asdict(self.choice) if self.choice else None
        return {"choice": choice, "interval": {"trained": self.has_trained, **means}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.choice = MetricChoice(**state["choice"]) if state["choice"] else None
        interval = state["interval"]
        self.has_trained = interval["trained"]
        self._loss = BatchMean.from_dict(interval["loss"])
        self._twin = BatchMean.from_dict(interval["twin"])

    def _start_interval(self) -> None:
        self.has_trained = False
        self._loss, self._twin = BatchMean(), BatchMean()

    def _choose(
        self, host: Host, values: dict[str, float], means: dict[str, float]
    ) -> MetricChoice:
        returned = [means[kind] for kind in ("returned", "unweighted") if kind in means]
        known = host.modes()
        modes = {key: known.get(names.split_loader(key)[0]) for key in values}

        def choose(monitor: str | None, mode: Mode | None) -> MetricChoice:
            note, elsewhere = host.advice_on_logging(), host.logged_names()
            return choose_metric(
                monitor, mode, values, returned, modes, note=note, logged_elsewhere=elsewhere
            )

        if self._without_a_loss is None:
            return choose(self.monitor, self.mode)
        with suppress(ValueError):
            if names.is_loss((choice := choose(self.monitor, self.mode)).key):
                return choice
        return choose(*self._without_a_loss)
