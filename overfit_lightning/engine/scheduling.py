"""The part that sets regularisers' strengths by the count of steps or epochs."""

from functools import partial
from typing import Any

import numpy as np

from overfit_lightning.curves.arguments import require_number
from overfit_lightning.curves.schedules import Schedule
from overfit_lightning.engine.part import Part
from overfit_lightning.engine.regularizers.dropout import COMPILED_LEVELS
from overfit_lightning.engine.regularizers.regularizer import Regularizer
from overfit_lightning.engine.run_length import Interval

_PREVIEW_POINTS = 257


class Scheduling(Part):
    """Follows a schedule for each of its regularisers.

    Args:
        verb: What its opening message says that it is doing. Without one it is silent.
        advice: For a strategy that hides the weights, if it needs them.
    """

    def __init__(
        self,
        schedules: list[tuple[Regularizer, Schedule]],
        interval: Interval,
        verb: str | None = None,
        advice: str | None = None,
    ) -> None:
        self._schedules, self._interval = schedules, interval
        self._verb, self._advice = verb, advice
        self.regularizers = [regularizer for regularizer, _ in schedules]
        self._count: int | None = None
        self._total: int | None = None
        for regularizer, schedule in schedules:
            for value in schedule.landmarks():
                require_number(regularizer.name, value, high=regularizer.highest)

    def check_host(self) -> None:
        if self._advice:
            self.refuse_hidden_weights(self._advice)

    def start(self) -> None:
        self._total = self.host.run_length().planned(self._interval)
        for regularizer, schedule in self._schedules:
            regularizer.expect(partial(self._levels, schedule))
        self.start_batch()

    def start_epoch(self) -> None:
        self.start_batch()
        # Later parts of one kind number their tags, so that each has its own chart.
        suffix = f"_{self.position + 1}" if self.position else ""
        values = {x.name: x.strength for x in self.regularizers if x.strength is not None}
        if self._verb and values:
            self.host.output.write_scalars({f"schedule/{k}{suffix}": x for k, x in values.items()})

    def start_batch(self) -> None:
        count = self.host.steps_done if self._interval == "step" else self.host.epoch
        if count == self._count:
            return
        self._count = count
        for regularizer, schedule in self._schedules:
            value = schedule(count, self._total)
            if value is not None and not 0 <= value < 1:
                require_number(regularizer.name, value, high=regularizer.highest)
            regularizer.set_strength(value)

    def introduce(self) -> None:
        if self._verb:
            self.say(f"{self._verb} {self.regularizers[0].describe()}.")

    def _levels(self, schedule: Schedule) -> list[float]:
        landmarks, total = schedule.landmarks(), self._total
        if total is None:
            # The schedule's path is unknown, so cover all that it might reach.
            span = landmarks or [0.0, 1.0]
            return np.linspace(min(span), max(span), 11).tolist()
        counts = np.unique(np.linspace(0, total - 1, _PREVIEW_POINTS).round())
        preview = (schedule(int(count), total) for count in counts)
        values = sorted({*(x for x in preview if x is not None), *landmarks})
        if len(values) <= COMPILED_LEVELS:
            return values
        return np.linspace(values[0], values[-1], COMPILED_LEVELS).tolist()


class SettingSchedule(Scheduling):
    """For one of the model's own settings. A resumed fit may find that changed, so it is saved."""

    def __init__(self, regularizer: Regularizer, schedule: Schedule, interval: Interval) -> None:
        super().__init__([(regularizer, schedule)], interval, "setting")
        self.regularizer = regularizer

    def state_dict(self) -> dict[str, Any]:
        return {"bases": dict(self.regularizer.own), "value": self.regularizer.strength}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.regularizer.own = dict(state["bases"])
        self.regularizer.strength = state.get("value")
