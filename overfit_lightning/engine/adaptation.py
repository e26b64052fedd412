"""The part that sets dropout and weight decay by the adaptive policy."""

from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from overfit_lightning.curves.adaptive import Adaptive, Controller, Feedback
from overfit_lightning.curves.advice import Circumstances
from overfit_lightning.curves.history import as_loss
from overfit_lightning.engine import ranks
from overfit_lightning.engine.closing import Ending
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.measure.clean_pass import OWN_ROWS, CleanScores
from overfit_lightning.engine.measure.watch import MetricWatch, Reading
from overfit_lightning.engine.part import MeasuringPart
from overfit_lightning.engine.regularizers.decay import Decay
from overfit_lightning.engine.regularizers.dropout import COMPILED_LEVELS, Dropout
from overfit_lightning.engine.stored_state import packed_rows, unpacked_rows
from overfit_lightning.engine.weights.pretrained import looks_pretrained

_NEARLY_A_PERIOD = 0.95
_SETTINGS = ("dropout", "weight_decay")


class Adaptation(MeasuringPart):
    """Asks the policy once a period, at the next validation.

    Attributes:
        moves: The epoch, step and settings after each decision.
        is_monitored: Another part reports what keeps the training side from being measured.
    """

    def __init__(
        self,
        policy: Adaptive,
        watch: MetricWatch,
        dropout: Dropout | None,
        decay: Decay | None,
        tag: str,
    ) -> None:
        self._policy, self.watch, self._tag = policy, watch, tag
        self._dropout, self._decay = dropout, decay
        self.regularizers = [x for x in (dropout, decay) if x is not None]
        self.moves: list[dict[str, float]] = []
        self.is_monitored = False
        self._controller: Controller | None = None
        self._decided_at = 0
        self._first_score: float | None = None
        self._measured: list[CleanScores] = []
        self._problem: str | None = None
        self._can_measure = self._can_add_noise = True

    @property
    def is_settling(self) -> bool:
        """Whether it has made a large move whose effect has yet to show."""
        return self._controller is not None and self._controller.is_settling

    def check_host(self) -> None:
        if self._decay:  # it could not tell biases and norms from the rest
            self.refuse_hidden_weights("Steer only the dropout.")

    def start(self) -> None:
        host, policy = self.host, self._policy
        self._require_something()
        if self._controller is None:
            gentle = (
                looks_pretrained(host.model) if policy.pretrained is None else policy.pretrained
            )
            self._controller = Controller(ranks.of_first_rank(host, gentle))
            self._decided_at = host.steps_done
        if self._dropout:
            self._dropout.expect(np.linspace(0, policy.max_dropout, COMPILED_LEVELS).tolist)
        self._apply(self._controller)

    def introduce(self) -> None:
        self._require_something()
        is_gentle = self._controller is not None and self._controller.gentle
        self.say(
            f"setting {self._describe()}{', gently, as the weights are pretrained' * is_gentle}."
        )

    def measure(self) -> None:
        """Score the training side with dropout off and on, if a decision is due."""
        self._measured = []
        if not self._can_measure or self._periods_passed() < _NEARLY_A_PERIOD:
            return
        try:
            clean = self.clean_pass.scores(self.watch.loader)
        except NotIsolatedError as error:
            self._problem = str(error)
            return
        if clean.audit.picks_own_rows:
            # The training step's loss may be another one, which would look like a gap.
            self._can_measure = False
            self.say(f"steering by the validation trend alone, because {OWN_ROWS}.")
            return
        self._measured = [clean]
        if not (self._dropout and self._controller and self._can_add_noise):
            return
        if self._controller.wants_noise(self._dropout.typical_rate, self._periods_passed()):
            switch_on = partial(self._dropout.switch_on, self.host.model)
            with suppress(NotIsolatedError):
                self._measured.append(self.clean_pass.scores_after(switch_on, self.watch.loader))
            self._can_add_noise = len(self._measured) > 1

    def decide(self, reading: Reading) -> None:
        periods, controller = self._periods_passed(), self._controller
        # Decisions keep their own clock, so validating more often does not change them.
        if periods < _NEARLY_A_PERIOD or controller is None:
            return
        controller.update(self._policy, self._feedback(reading, periods))
        host = self.host
        self._decided_at = host.steps_done
        self._apply(controller)
        settings = self._settings()
        self.moves.append({"epoch": host.epoch, "step": host.global_step, **settings})
        host.output.write_scalars({f"adaptive/{name}": x for name, x in settings.items()})

    def finish(self, ending: Ending) -> dict[str, str]:
        if not self.moves or not self._settings() or self.host.interrupted:
            return {}
        # A move made at the check that scored the weights came too late to train them.
        move = next((x for x in reversed(self.moves) if x["step"] < ending.step), None)
        weights = "the best weights" if ending.best_of else "the last weights"
        summary = f"the model's own settings, since {weights} came before any change."
        if move is not None:
            levels = (f"{k.replace('_', ' ')} {move[k]:.3g}" for k in _SETTINGS if k in move)
            summary = f"{' and '.join(levels)}, which trained {weights}."
        self.host.output.write_text(f"adaptive/{self._tag}_summary", f"Settled on {summary}")
        return {"Settled on": summary}

    def add_to(self, known: Circumstances) -> Circumstances:
        """With what this steers, and how far it has gone."""
        steered = self._settings()
        highest: dict[str, Any] = {
            name: max(x.get(name, 0.0) for x in (steered, *self.moves)) for name in steered
        }
        if "dropout" in steered and self._controller:
            highest["max_dropout"] = self._controller.dropout_cap(self._policy)
        return replace(known, steered=(*known.steered, *steered), **highest)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"bases": dict(self._dropout.own if self._dropout else {})}
        if self._controller is not None:
            state["adaptive"] = super().state_dict() | {
                "controller": asdict(self._controller),
                "decay": self._decay and self._decay.state_dict(),
                "moves": list(self.moves),
                "decided_at": self._decided_at,
                "first_score": self._first_score,
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._dropout:
            self._dropout.own = dict(state["bases"])
        if adaptive := state.get("adaptive"):
            super().load_state_dict(adaptive)
            self._controller = Controller(**adaptive["controller"])
            self.moves = unpacked_rows(adaptive["moves"])
            self._decided_at, self._first_score = adaptive["decided_at"], adaptive["first_score"]
            if self._decay:
                self._decay.load_state_dict(adaptive["decay"])

    def for_checkpoint(self, state: dict[str, Any], is_first_rank: bool) -> dict[str, Any]:
        if "adaptive" not in state:
            return {}
        return {"adaptive": state["adaptive"] | {"moves": packed_rows(self.moves)}}

    def _feedback(self, reading: Reading, periods: float) -> Feedback:
        key, measured, self._measured = reading.choice.key, self._measured, []
        train, noisy, *_ = *(scores.matching(reading).get(key) for scores in measured), None, None
        if measured and train is None and measured[0].is_of(key):
            self._problem = self.clean_pass.why_missing(key)
        if self._problem and self._can_measure:
            self._can_measure = False
            if not self.is_monitored:
                self.warn(f"steering by the validation trend alone, because {self._problem}.")
        first = self._first_score = self._first_score or reading.check.val
        val, train, noisy = (
            side if side is None else as_loss(side, reading.choice.mode, first)
            for side in (reading.check.val, train, noisy)
        )
        assert val is not None
        rate = self._dropout.typical_rate if self._dropout else 0.0
        is_confirmed = bool(measured) and measured[0].audit.is_confirmed
        return Feedback(periods, val, train, noisy, reading.check.running, rate, is_confirmed)

    def _apply(self, controller: Controller) -> None:
        if self._dropout:
            self._dropout.own_share = controller.own_dropout
            self._dropout.set_strength(controller.dropout)
        if self._decay:
            steps = self.host.run_length().steps_per_pass
            self._decay.set_strength(controller.shrink(self._policy, steps))

    def _settings(self) -> dict[str, float]:
        settings = {}
        if self._dropout and self._dropout.claims():
            settings["dropout"] = self._dropout.typical_rate
        if self._decay and self._decay.claims():
            settings["weight_decay"] = self._decay.total
        return settings

    def _describe(self) -> str:
        return "; ".join(x.describe() for x in self.regularizers if x.claims())

    def _require_something(self) -> None:
        if not any(regularizer.claims() for regularizer in self.regularizers):
            raise ValueError(
                f"{self.label} has nothing to steer: it found no dropout layer to set, and no "
                "weights to decay. Add nn.Dropout layers; p=0 will do."
            )

    def _periods_passed(self) -> float:
        steps = self.host.steps_done - self._decided_at
        return steps / self.host.run_length().steps_per_decision
