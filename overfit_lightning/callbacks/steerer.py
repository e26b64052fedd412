"""The base of callbacks that set dropout or weight decay, by a schedule or from feedback."""

import math
from abc import abstractmethod
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks import board, run_length
from overfit_lightning.callbacks.decay_knob import peak_rate
from overfit_lightning.callbacks.feedback import Probe
from overfit_lightning.callbacks.knob_holder import KnobHolder
from overfit_lightning.callbacks.pretrained import looks_pretrained
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.callbacks.watcher import Reading
from overfit_lightning.curves.adaptive import Adaptive, Controller, Feedback
from overfit_lightning.curves.arguments import require_choice, require_number
from overfit_lightning.curves.history import as_loss
from overfit_lightning.curves.schedules import Schedule, ScheduleLike, as_schedule

COMPILED_LEVELS = 4
_PREVIEW_POINTS = 257
_NEARLY_A_PERIOD = 0.95


class Steerer(KnobHolder):
    """Subclasses choose what to steer, in ``_attach``. This class decides the values.

    Attributes:
        value: A fixed schedule's current value; ``None`` while the model keeps its own.
        moves: Under the adaptive policy, the epoch, step and settings after each decision.
    """

    _NAME: ClassVar[str]
    _HIGHEST: ClassVar[float] = math.inf
    _LIVE: ClassVar[tuple[str, ...]] = (*KnobHolder._LIVE, "_probe")
    _probe: Probe | None

    def __init__(
        self, schedule: ScheduleLike | Adaptive, interval: Interval, relative: bool, verbose: bool
    ) -> None:
        require_choice("interval", interval, "epoch", "step")
        self.interval, self.relative = interval, relative
        self.schedule: Schedule | Adaptive
        if isinstance(schedule, Adaptive):
            if relative:
                raise ValueError("Adaptive() starts from the model's own values; drop `relative`.")
            self.schedule = schedule
            super().__init__(schedule.monitor, schedule.mode, verbose)
            return
        self.schedule = as_schedule(schedule)
        for value in self.schedule.landmarks():
            self._require_valid(value)
        super().__init__(None, None, verbose)

    @property
    def is_rescuing(self) -> bool:
        """Whether the adaptive policy has made a large move whose effect has yet to show."""
        return self._controller is not None and self._controller.is_rescuing

    @abstractmethod
    def _attach(self, trainer: Trainer, module: LightningModule) -> None:
        """Find what to steer, with ``_take_dropout`` and ``_take_decay``."""

    def _reset(self) -> None:
        super()._reset()
        self.value: float | None = None
        self.moves: list[dict[str, float]] = []
        self._peaks: dict[str, float] = {}
        self._controller: Controller | None = None
        self._decided_at = 0
        self._first_score: float | None = None
        self._count: int | None = None
        self._total: int | None = None

    def _save(self) -> dict[str, Any]:
        state: dict[str, Any] = {"bases": dict(self._bases), "value": self.value}
        if self._controller is not None:
            state["adaptive"] = super()._save() | {
                "controller": asdict(self._controller),
                "peaks": dict(self._peaks),
                "moves": list(self.moves),
                "decided_at": self._decided_at,
                "first_score": self._first_score,
            }
        return state

    def _load(self, state: dict[str, Any]) -> None:
        self._bases, self.value = dict(state["bases"]), state["value"]
        if (saved := state.get("adaptive")) and isinstance(self.schedule, Adaptive):
            super()._load(saved)
            self._controller = Controller(**saved["controller"])
            self._peaks, self.moves = dict(saved["peaks"]), list(saved["moves"])
            self._decided_at, self._first_score = saved["decided_at"], saved["first_score"]

    def _is_watching(self) -> bool:
        return isinstance(self.schedule, Adaptive)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._total, self._count = run_length.planned(trainer, self.interval), None
        self._attach(trainer, pl_module)
        if isinstance(self.schedule, Adaptive):
            self._probe = Probe(trainer)
            if self._controller is None:
                gentle = self.schedule.pretrained
                gentle = looks_pretrained(pl_module) if gentle is None else gentle
                self._controller = Controller(trainer.strategy.broadcast(gentle))
                self._decided_at = run_length.steps_done(trainer, pl_module)
            self._apply_policy(trainer)
        self._advance(trainer, pl_module)
        manner = ", gently, as the weights are pretrained" * getattr(self._controller, "gentle", 0)
        self._say(trainer, f"setting {self._describe()}{manner}.")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance(trainer, pl_module)
        if self.value is not None:
            board.write_schedule(trainer, self, {self._NAME: self.value})

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # By epoch too, since a resumed run can skip on_train_epoch_start.
        self._advance(trainer, pl_module)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._probe is None or not self._at_first_batch:
            return
        if self._periods_passed(trainer) >= _NEARLY_A_PERIOD:
            dropout = self._dropout if self._typical_rate() else None
            if problem := self._probe.measure(trainer, pl_module, self._loader_index, dropout):
                self._warn_blind(trainer, problem)

    def _on_check(self, trainer: Trainer, pl_module: LightningModule, reading: Reading) -> None:
        periods, controller, policy = self._periods_passed(trainer), self._controller, self.schedule
        # Decisions keep their own clock, so validating more often does not change them.
        if periods < _NEARLY_A_PERIOD or controller is None or self._probe is None:
            return
        assert isinstance(policy, Adaptive)
        train, noisy, problem = self._probe.read(reading)
        if problem:
            self._warn_blind(trainer, problem)
        first = self._first_score = self._first_score or reading.check.val
        val, train, noisy = (
            side if side is None else as_loss(side, reading.choice.mode, first)
            for side in (reading.check.val, train, noisy)
        )
        assert val is not None
        running, rate = reading.check.running, self._typical_rate()
        controller.update(policy, Feedback(periods, val, train, noisy, running, rate))
        self._decided_at = run_length.steps_done(trainer, pl_module)
        self._apply_policy(trainer)
        settings = self._settings()
        self.moves.append({"epoch": trainer.current_epoch, "step": trainer.global_step, **settings})
        board.write_scalars(trainer, {f"adaptive/{name}": x for name, x in settings.items()})

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.moves and (self._dropout or self._decay) and not trainer.interrupted:
            settled = " and ".join(
                f"{name.replace('_', ' ')} {value:.3g}" for name, value in self._settings().items()
            )
            summary = f"settled on {settled}, for {self._describe()}."
            self._say(trainer, summary)
            board.write_text(trainer, f"adaptive/{self._NAME}_summary", summary)

    def _advance(self, trainer: Trainer, module: LightningModule) -> None:
        if self._decay is not None and self._decay.is_stale(trainer):
            self._take_decay(trainer, self._group_choice)
            self._count = None
            self._apply_policy(trainer)
        if self._controller is not None:
            return
        count = run_length.count(trainer, module, self.interval)
        if count == self._count:
            return
        self._count = count
        value = self.value = self.schedule(count, self._total)  # type: ignore[operator]
        if value is not None and not 0 <= value < self._HIGHEST:
            self._require_valid(value)
        if self._dropout is not None:
            self._dropout.set(value, self._scheduled)
        if self._decay is not None:
            for name, (_, group) in self._decay.groups.items():
                group["weight_decay"] = self._scheduled(name, value)

    def _scheduled(self, name: str, value: float | None) -> float:
        if value is None:
            return self._bases[name]
        return value * self._bases[name] if self.relative else value

    def _apply_policy(self, trainer: Trainer) -> None:
        controller, policy, bases = self._controller, self.schedule, self._bases
        if controller is None or not isinstance(policy, Adaptive):
            return
        if self._dropout is not None:
            # In quarters, since each distinct rate may cost a compilation.
            compiled = any(site.compiled for site in self._dropout.sites.values())
            own = round(4 * controller.own_dropout) / 4 if compiled else controller.own_dropout
            self._dropout.set(controller.dropout, lambda name, x: max(own * bases[name], x or 0.0))
        if self._decay is not None:
            shrink = controller.shrink(policy, run_length.steps_per_pass(trainer))
            self._decay.set_spared(controller.own_decay)
            for name, (optimizer, group) in self._decay.groups.items():
                peak = self._peaks[name] = max(self._peaks.get(name, 0.0), peak_rate(optimizer))
                added = self._decay.coefficient(name, shrink, peak)
                group["weight_decay"] = max(controller.own_decay * bases[name], added)

    def _periods_passed(self, trainer: Trainer) -> float:
        steps = run_length.steps_done(trainer, trainer.lightning_module) - self._decided_at
        return steps / run_length.steps_per_decision(trainer)

    def _choose_levels(self) -> list[float]:
        if isinstance(self.schedule, Adaptive):
            return np.linspace(0, self.schedule.max_dropout, COMPILED_LEVELS).tolist()
        landmarks = self.schedule.landmarks()
        if self._total is None:
            # The schedule's path is unknown, so cover all that it might reach.
            span = landmarks or [0.0, 1.0]
            return np.linspace(min(span), max(span), 11).tolist()
        counts = np.unique(np.linspace(0, self._total - 1, _PREVIEW_POINTS).round())
        preview = (self.schedule(int(count), self._total) for count in counts)
        values = sorted({*(x for x in preview if x is not None), *landmarks})
        if len(values) <= COMPILED_LEVELS:
            return values
        return np.linspace(values[0], values[-1], COMPILED_LEVELS).tolist()

    def _require_valid(self, value: float) -> None:
        require_number(self._NAME, value, high=math.inf if self.relative else self._HIGHEST)

    def _warn_blind(self, trainer: Trainer, problem: str) -> None:
        self._warn(trainer, f"steering by the validation trend alone, because {problem}.")
