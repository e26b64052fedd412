"""The base of callbacks that move a setting along a schedule."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Literal

from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks import board, run_length
from overfit_lightning.callbacks.base import OverfitCallback
from overfit_lightning.curves.arguments import require_choice, require_number
from overfit_lightning.curves.schedules import ScheduleLike, as_schedule

Interval = Literal["epoch", "step"]


class Scheduler(OverfitCallback):
    """Asks the schedule whenever the count moves, and has ``_apply`` set the answer.

    Attributes:
        value: The schedule's current value; ``None`` while the model keeps its own.
    """

    _SETTING: ClassVar[str]
    _HIGHEST: ClassVar[float] = math.inf

    def __init__(
        self, schedule: ScheduleLike, interval: Interval, relative: bool, verbose: bool
    ) -> None:
        require_choice("interval", interval, "epoch", "step")
        self.schedule, self.interval, self.relative = as_schedule(schedule), interval, relative
        for value in self.schedule.landmarks():
            self._require_valid(value)
        super().__init__(verbose)

    @abstractmethod
    def _attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find what to steer, and note it with ``_claim``."""

    @abstractmethod
    def _apply(self, trainer: Trainer) -> None: ...

    def _reset(self) -> None:
        self.value: float | None = None
        # The model's own settings. A resumed optimiser holds scheduled ones, so these are saved.
        self._bases: dict[str, float] = {}
        self._claimed: set[str] = set()
        self._count: int | None = None
        self._total: int | None = None
        self._tag = f"schedule/{self._SETTING}"

    def _save(self) -> dict[str, Any]:
        return {"bases": dict(self._bases), "value": self.value}

    def _load(self, state: dict[str, Any]) -> None:
        self._bases, self.value = dict(state["bases"]), state["value"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        by_step = self.interval == "step"
        self._total = (run_length.planned_steps if by_step else run_length.planned_epochs)(trainer)
        if position := self._peers(trainer).index(self):
            self._tag = f"schedule/{self._SETTING}_{position + 1}"
        self._attach(trainer, pl_module)
        self._count = None
        self._advance(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance(trainer, pl_module)
        if self.value is not None:
            board.write_scalars(trainer, {self._tag: self.value})

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # By epoch too, since a resumed run can skip on_train_epoch_start.
        self._advance(trainer, pl_module)

    def _advance(self, trainer: Trainer, module: LightningModule) -> None:
        by_step = self.interval == "step"
        count = run_length.steps_done(trainer, module) if by_step else trainer.current_epoch
        if count == self._count:
            return
        self._count = count
        value = self.schedule(count, self._total)
        if value is not None and not 0 <= value < self._HIGHEST:
            self._require_valid(value)
        self.value = None if value is None else float(value)
        self._apply(trainer)

    def _claim(self, trainer: Trainer, settings: dict[str, float]) -> None:
        for peer in self._peers(trainer):
            if peer is not self and (shared := sorted(peer._claimed & settings.keys())):
                raise ValueError(
                    f"Two {type(self).__name__}s would both set {', '.join(shared[:3])}. "
                    "Give each its own part of the model."
                )
        self._claimed |= settings.keys()
        self._bases = settings | self._bases

    def _target(self, name: str, value: float | None) -> float:
        """What the setting ``name`` should be when the schedule gives ``value``."""
        if value is None:
            return self._bases[name]
        return value * self._bases[name] if self.relative else value

    def _require_valid(self, value: float) -> None:
        require_number(self._SETTING, value, high=math.inf if self.relative else self._HIGHEST)
