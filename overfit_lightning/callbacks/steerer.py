"""The base of callbacks that set dropout or weight decay, by a schedule or from feedback."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks import board
from overfit_lightning.callbacks.base import callbacks_like, refuse_sharding
from overfit_lightning.callbacks.decay_knob import DecayKnob, GroupChoice
from overfit_lightning.callbacks.dropout_knob import DropoutKnob
from overfit_lightning.callbacks.dropout_sites import DropoutSite
from overfit_lightning.callbacks.feedback import Probe
from overfit_lightning.callbacks.interrupts import uninterrupted
from overfit_lightning.callbacks.knobs import Knobs
from overfit_lightning.callbacks.patterns import listed
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.callbacks.steering import FeedbackSteering, ScheduleSteering, Steering
from overfit_lightning.callbacks.stored import packed_rows
from overfit_lightning.callbacks.watcher import Reading, Watcher
from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.arguments import require_choice, require_number
from overfit_lightning.curves.schedules import Schedule, ScheduleLike, as_schedule


class Steerer(Watcher):
    """Subclasses choose the knobs, in ``_attach``, and a :class:`Steering` turns them.

    This class connects that to the Trainer, and sees that no two callbacks hold one setting.
    """

    _NAME: ClassVar[str]
    _HIGHEST: ClassVar[float] = math.inf
    _LIVE: ClassVar[tuple[str, ...]] = (*Watcher._LIVE, "_probe", "_team")
    _probe: Probe | None
    # The fit's first steerer advances all at each step, which saves hook calls.
    _team: list["Steerer"] | None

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
        self._require_valid = partial(
            require_number, self._NAME, high=math.inf if relative else self._HIGHEST
        )
        for value in self.schedule.landmarks():
            self._require_valid(value)
        super().__init__(None, None, verbose)

    @property
    def value(self) -> float | None:
        """A fixed schedule's current value; ``None`` while the model keeps its own."""
        return self._steering.value

    @property
    def moves(self) -> list[dict[str, float]]:
        """Under the adaptive policy, the epoch, step and settings after each decision."""
        return self._steering.moves

    @property
    def is_rescuing(self) -> bool:
        """Whether the adaptive policy has made a large move whose effect has yet to show."""
        return self._steering.is_rescuing

    @abstractmethod
    def _attach(self, trainer: Trainer, module: LightningModule) -> None:
        """Find what to steer, with ``_take_dropout`` and ``_take_decay``."""

    def _reset(self) -> None:
        super()._reset()
        self._knobs = knobs = Knobs({})
        self._feedback: FeedbackSteering | None = None
        self._steering: Steering
        if isinstance(self.schedule, Adaptive):
            self._steering = self._feedback = FeedbackSteering(knobs, self.schedule)
        else:
            self._steering = ScheduleSteering(
                knobs, self.schedule, self.interval, self.relative, self._require_valid
            )

    def _save(self) -> dict[str, Any]:
        # A resumed optimiser holds steered settings, so the model's own are saved.
        state: dict[str, Any] = {"bases": dict(self._knobs.bases), "value": self.value}
        if self._feedback and (adaptive := self._feedback.save()):
            state["adaptive"] = super()._save() | adaptive
        return state

    def _for_checkpoint(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
        if "adaptive" not in state:
            return {}
        return {"adaptive": state["adaptive"] | {"moves": packed_rows(self.moves)}}

    def _load(self, state: dict[str, Any]) -> None:
        self._knobs.bases, self._steering.value = dict(state["bases"]), state["value"]
        if self._feedback and "adaptive" in state:
            super()._load(state["adaptive"])
            self._feedback.load(state["adaptive"])

    def _is_watching(self) -> bool:
        return isinstance(self.schedule, Adaptive)

    def _join(self, trainer: Trainer) -> None:
        super()._join(trainer)
        steerers = callbacks_like(trainer, Steerer)
        self._team = steerers if steerers[0] is self else None

    def _is_idle(self, hook: str) -> bool:
        is_shared = getattr(type(self), hook) is Steerer.on_train_batch_start
        return super()._is_idle(hook) or (is_shared and not self._team)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        with uninterrupted():
            self._attach(trainer, pl_module)
        self._probe = Probe(trainer) if self._feedback else None
        self._steering.start(trainer, pl_module)
        self._say(trainer, f"setting {self._knobs.describe()}{self._steering.remark()}.")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance(trainer, pl_module)
        if self.value is not None:
            board.write_schedule(trainer, self, {self._NAME: self.value})

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # By epoch too, since a resumed run can skip on_train_epoch_start.
        for steerer in self._team or ():
            steerer._advance(trainer, pl_module)
            # After one step, since the module's own hooks may set its mode.
            if batch_idx <= 1 and trainer.fit_loop.total_batch_idx == 1:
                steerer._require_active_dropout(trainer)

    def _require_active_dropout(self, trainer: Trainer) -> None:
        dropout = self._knobs.dropout
        if dropout and not any(site.layer.training for site in dropout.sites.values()):
            self._warn(
                trainer,
                "its dropout layers are in eval mode, as from_pretrained leaves them, so their "
                "rates have no effect. Call .train() on the model before the fit.",
            )

    def _advance(self, trainer: Trainer, module: LightningModule) -> None:
        if (decay := self._knobs.decay) is not None and decay.is_stale(trainer):
            with uninterrupted():
                self._take_decay(trainer, decay.choice)
            self._steering.apply(trainer)
        self._steering.advance(trainer, module)

    def _before_scoring(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._feedback and self._probe:
            self._feedback.measure(trainer, self._probe, self._loader_index)

    def _on_check(self, trainer: Trainer, pl_module: LightningModule, reading: Reading) -> None:
        if not (self._feedback and self._probe):
            return
        if problem := self._feedback.decide(trainer, self._probe, reading):
            self._warn(trainer, f"steering by the validation trend alone, because {problem}.")

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        settings = self._knobs.settings()
        if self.moves and settings and not trainer.interrupted:
            settled = " and ".join(f"{k.replace('_', ' ')} {x:.3g}" for k, x in settings.items())
            summary = f"settled on {settled}, for {self._knobs.describe()}."
            self._say(trainer, summary)
            board.write_text(trainer, f"adaptive/{self._NAME}_summary", summary)

    def _release(self) -> None:
        # Multiplied rates are put back, or a second fit would multiply them again.
        self._knobs.release(put_back_rates=self.relative)
        super()._release()

    def _take_dropout(
        self, trainer: Trainer, sites: list[DropoutSite], compiled: bool | None
    ) -> None:
        if compiled is not None:
            sites = [replace(site, compiled=compiled) for site in sites]
        self._claim(trainer, {site.name: site.rate for site in sites})
        levels = partial(self._steering.levels, trainer)
        self._knobs.dropout = DropoutKnob(sites, trainer.lightning_module.device, levels)

    def _take_decay(self, trainer: Trainer, choice: GroupChoice) -> DecayKnob:
        if self._feedback:  # it could not tell biases and norms from the rest
            refuse_sharding(trainer, type(self).__name__, "Steer only the dropout.")
        if self._knobs.decay is not None:
            self._knobs.decay.release()
        # What another callback has already changed is not how the group was built.
        others = callbacks_like(trainer, Steerer)
        known = {name: x for other in others for name, x in other._knobs.bases.items()}
        choice = replace(choice, always_spare=self._is_watching())
        self._knobs.decay = knob = DecayKnob(trainer, choice, known)
        self._claim(trainer, knob.bases)
        return knob

    def _claim(self, trainer: Trainer, settings: dict[str, float]) -> None:
        for other in callbacks_like(trainer, Steerer):
            if other is not self and (shared := sorted(other._knobs.held() & settings.keys())):
                raise ValueError(
                    f"{type(other).__name__} and {type(self).__name__} would both set "
                    f"{listed(shared)}. Remove one, or give each its own part of the model."
                )
        self._knobs.bases = settings | self._knobs.bases
