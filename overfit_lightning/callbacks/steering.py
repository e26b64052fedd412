"""The two ways to decide a callback's dropout or weight decay: by schedule, and by feedback."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks import board, run_length
from overfit_lightning.callbacks.decay_knob import peak_rate
from overfit_lightning.callbacks.feedback import Probe
from overfit_lightning.callbacks.knobs import Knobs
from overfit_lightning.callbacks.pretrained import looks_pretrained
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.callbacks.stored import unpacked_rows
from overfit_lightning.callbacks.watcher import Reading
from overfit_lightning.curves.adaptive import Adaptive, Controller, Feedback
from overfit_lightning.curves.history import as_loss
from overfit_lightning.curves.schedules import Schedule

COMPILED_LEVELS = 4
_PREVIEW_POINTS = 257
_NEARLY_A_PERIOD = 0.95


class Steering(ABC):
    """Turns some knobs, and holds the state of that for one fit."""

    def __init__(self, knobs: Knobs) -> None:
        self.knobs = knobs
        self.value: float | None = None
        self.moves: list[dict[str, float]] = []

    @abstractmethod
    def levels(self, trainer: Trainer) -> list[float]:
        """The few values that a rate compiled in as a constant may take."""

    @abstractmethod
    def start(self, trainer: Trainer, module: LightningModule) -> None:
        """Called when training starts, with the knobs in hand."""

    @abstractmethod
    def apply(self, trainer: Trainer) -> None:
        """Set the knobs to the current decision."""

    def advance(self, trainer: Trainer, module: LightningModule) -> None:  # noqa: B027
        """Called before each training batch."""

    def remark(self) -> str:
        """Words to add to the opening message."""
        return ""

    @property
    def is_rescuing(self) -> bool:
        return False


class ScheduleSteering(Steering):
    """Follows a schedule, whose values go through ``require_valid`` unless plainly in range."""

    def __init__(
        self,
        knobs: Knobs,
        schedule: Schedule,
        interval: Interval,
        relative: bool,
        require_valid: Callable[[float], None],
    ) -> None:
        super().__init__(knobs)
        self._schedule, self._interval, self._relative = schedule, interval, relative
        self._require_valid = require_valid
        self._count: int | None = None
        self._total: int | None = None

    def levels(self, trainer: Trainer) -> list[float]:
        landmarks, total = self._schedule.landmarks(), run_length.planned(trainer, self._interval)
        if total is None:
            # The schedule's path is unknown, so cover all that it might reach.
            span = landmarks or [0.0, 1.0]
            return np.linspace(min(span), max(span), 11).tolist()
        counts = np.unique(np.linspace(0, total - 1, _PREVIEW_POINTS).round())
        preview = (self._schedule(int(count), total) for count in counts)
        values = sorted({*(x for x in preview if x is not None), *landmarks})
        if len(values) <= COMPILED_LEVELS:
            return values
        return np.linspace(values[0], values[-1], COMPILED_LEVELS).tolist()

    def start(self, trainer: Trainer, module: LightningModule) -> None:
        self._total = run_length.planned(trainer, self._interval)
        self.advance(trainer, module)

    def advance(self, trainer: Trainer, module: LightningModule) -> None:
        count = run_length.count(trainer, module, self._interval)
        if count == self._count:
            return
        self._count = count
        value = self.value = self._schedule(count, self._total)
        if value is not None and not 0 <= value < 1:
            self._require_valid(value)
        self.apply(trainer)

    def apply(self, trainer: Trainer) -> None:
        knobs = self.knobs
        if knobs.dropout is not None:
            knobs.dropout.set(self.value, self._setting)
        if knobs.decay is not None:
            for name, (_, group) in knobs.decay.groups.items():
                group["weight_decay"] = self._setting(name, self.value)

    def _setting(self, name: str, value: float | None) -> float:
        if value is None:
            return self.knobs.bases[name]
        return value * self.knobs.bases[name] if self._relative else value


class FeedbackSteering(Steering):
    """Asks the adaptive policy once a period, at the next validation."""

    def __init__(self, knobs: Knobs, policy: Adaptive) -> None:
        super().__init__(knobs)
        self._policy = policy
        self._controller: Controller | None = None
        self._peaks: dict[str, float] = {}
        self._decided_at = 0
        self._first_score: float | None = None

    def save(self) -> dict[str, Any]:
        """The state; nothing before training has started."""
        if self._controller is None:
            return {}
        return {
            "controller": asdict(self._controller),
            "peaks": dict(self._peaks),
            "moves": list(self.moves),
            "decided_at": self._decided_at,
            "first_score": self._first_score,
        }

    def load(self, state: dict[str, Any]) -> None:
        self._controller = Controller(**state["controller"])
        self._peaks, self.moves = dict(state["peaks"]), unpacked_rows(state["moves"])
        self._decided_at, self._first_score = state["decided_at"], state["first_score"]

    @property
    def is_rescuing(self) -> bool:
        return self._controller is not None and self._controller.is_rescuing

    def remark(self) -> str:
        is_gentle = self._controller is not None and self._controller.gentle
        return ", gently, as the weights are pretrained" * is_gentle

    def levels(self, trainer: Trainer) -> list[float]:
        return np.linspace(0, self._policy.max_dropout, COMPILED_LEVELS).tolist()

    def start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._controller is None:
            gentle = self._policy.pretrained
            gentle = looks_pretrained(module) if gentle is None else gentle
            self._controller = Controller(trainer.strategy.broadcast(gentle))
            self._decided_at = run_length.steps_done(trainer, module)
        self.apply(trainer)

    def measure(self, trainer: Trainer, probe: Probe, loader_index: int) -> None:
        """Score the training side, if a decision is due."""
        if self._periods_passed(trainer) >= _NEARLY_A_PERIOD:
            dropout = self.knobs.dropout if self.knobs.typical_rate() else None
            probe.measure(trainer, trainer.lightning_module, loader_index, dropout)

    def decide(self, trainer: Trainer, probe: Probe, reading: Reading) -> str | None:
        """Make a move if one is due. Gives a new cause for lacking the training side."""
        periods = self._periods_passed(trainer)
        # Decisions keep their own clock, so validating more often does not change them.
        if periods < _NEARLY_A_PERIOD or self._controller is None:
            return None
        train, noisy, problem = probe.read(reading)
        first = self._first_score = self._first_score or reading.check.val
        val, train, noisy = (
            side if side is None else as_loss(side, reading.choice.mode, first)
            for side in (reading.check.val, train, noisy)
        )
        assert val is not None
        running, rate = reading.check.running, self.knobs.typical_rate()
        self._controller.update(self._policy, Feedback(periods, val, train, noisy, running, rate))
        self._decided_at = run_length.steps_done(trainer, trainer.lightning_module)
        self.apply(trainer)
        settings = self.knobs.settings()
        self.moves.append({"epoch": trainer.current_epoch, "step": trainer.global_step, **settings})
        board.write_scalars(trainer, {f"adaptive/{name}": x for name, x in settings.items()})
        return problem

    def apply(self, trainer: Trainer) -> None:
        controller, dropout, decay = self._controller, self.knobs.dropout, self.knobs.decay
        assert controller is not None
        bases = self.knobs.bases
        if dropout is not None:
            # In quarters, since each distinct rate may cost a compilation.
            compiled = any(site.compiled for site in dropout.sites.values())
            own = round(4 * controller.own_dropout) / 4 if compiled else controller.own_dropout
            dropout.set(controller.dropout, lambda name, x: max(own * bases[name], x or 0.0))
        if decay is not None:
            shrink = controller.shrink(self._policy, run_length.steps_per_pass(trainer))
            decay.set_spared(controller.own_decay)
            for name, (optimizer, group) in decay.groups.items():
                peak = self._peaks[name] = max(self._peaks.get(name, 0.0), peak_rate(optimizer))
                added = decay.coefficient(name, shrink, peak)
                group["weight_decay"] = max(controller.own_decay * bases[name], added)

    def _periods_passed(self, trainer: Trainer) -> float:
        steps = run_length.steps_done(trainer, trainer.lightning_module) - self._decided_at
        return steps / run_length.steps_per_decision(trainer)
