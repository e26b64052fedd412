"""The part that sets its remedies' strengths by the adaptive policy."""

import copy
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from overfit_lightning.curves import names
from overfit_lightning.curves.adaptive import Adaptive, Controller, Feedback
from overfit_lightning.curves.advice import Circumstances
from overfit_lightning.curves.diagnosis import as_block
from overfit_lightning.curves.easing import Easing
from overfit_lightning.curves.history import History, as_loss
from overfit_lightning.curves.strengths import Strengths
from overfit_lightning.engine import ranks, settled
from overfit_lightning.engine.calibration import Calibration, Calibrator
from overfit_lightning.engine.closing import Ending
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.layers import layers_by_name
from overfit_lightning.engine.measure.clean_pass import OWN_ROWS, CleanScores
from overfit_lightning.engine.measure.extra_pass import ExtraPass, Scores
from overfit_lightning.engine.measure.validation_sample import ValidationSample
from overfit_lightning.engine.measure.watch import MetricWatch, Reading
from overfit_lightning.engine.part import MeasuringPart
from overfit_lightning.engine.patterns import Selection
from overfit_lightning.engine.regularizers.dropout import COMPILED_LEVELS
from overfit_lightning.engine.regularizers.toolkit import Places, Toolkit
from overfit_lightning.engine.stored_state import packed_rows, unpacked_rows
from overfit_lightning.engine.survey.survey import Findings, Survey
from overfit_lightning.engine.weights import shards
from overfit_lightning.engine.weights.pretrained import looks_pretrained

_NEARLY_A_PERIOD = 0.95
_CHARTED = {"dropout": settled.RATE, "weight_decay": settled.WEIGHT_DECAY}


class Reach(NamedTuple):
    """What ``AutoRegularizer`` adds to a scheduler's use of the policy."""

    calibrates: bool
    selection: Selection


class Adaptation(MeasuringPart):
    """Asks the policy once a period, at the next validation.

    Attributes:
        moves: The epoch, step and settings after each decision.
        is_monitored: Another part reports what keeps the training side from being measured.
        has_other_edits: Another part edits the training batches.
    """

    def __init__(
        self,
        policy: Adaptive,
        watch: MetricWatch,
        tools: Toolkit,
        tag: str,
        reach: Reach | None = None,
    ) -> None:
        self._policy, self.watch, self._tools = policy, watch, tools
        self._tag, self._reach = tag, reach
        self.regularizers = tools.regularizers
        self.moves: list[dict[str, float]] = []
        self.is_monitored = self.has_other_edits = False
        self._controller: Controller | None = None
        self._found, self._tally, self._strengths = Findings(), settled.Tally(), Strengths()
        self._calibration: Calibration | None = None
        self._extra: ExtraPass | None = None
        self._sample: ValidationSample | None = None
        self._decided_at = 0
        self._first_score: float | None = None
        self._measured: list[CleanScores] = []
        self._noisy_rate = 0.0
        self._problem: str | None = None
        self._can_measure = self._can_add_noise = True

    @property
    def is_settling(self) -> bool:
        """Whether it has made a large move whose effect has yet to show."""
        return self._controller is not None and self._controller.is_settling

    def check_host(self) -> None:
        if self._tools.decay:  # it could not tell biases and norms from the rest
            self.refuse_hidden_weights("Steer only the dropout.")

    def start_with(self, extra: ExtraPass) -> None:
        self._extra = extra

    def start(self) -> None:
        host, policy = self.host, self._policy
        self._require_something()
        if self._controller is None:
            gentle = (
                looks_pretrained(host.model) if policy.pretrained is None else policy.pretrained
            )
            self._controller = Controller(ranks.of_first_rank(host, gentle))
            self._decided_at = host.steps_done
        if dropout := self._tools.dropout:
            dropout.expect(np.linspace(0, policy.max_dropout, COMPILED_LEVELS).tolist)
        self._tools.place(host, self._found.places or Places())
        self._apply(self._controller)

    def introduce(self) -> None:
        self._require_something()
        is_gentle = self._controller is not None and self._controller.gentle
        if claimed := "; ".join(x.describe() for x in self.regularizers if x.claims()):
            self.say(f"setting {claimed}{', gently, as the weights are pretrained' * is_gentle}.")

    def measure(self) -> None:
        """Score the training side with dropout off and on, if a decision is due."""
        self._measured, periods = [], self._periods_passed()
        if not self._can_measure or periods < _NEARLY_A_PERIOD:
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
        self._measured, rate = [clean], self._tools.dropout_rate
        if rate is None or not (self._controller and self._can_add_noise):
            return
        if noisy_rate := self._controller.dropout_to_measure(self._policy, rate, periods):
            switch_on = partial(self._tools.switch_dropout_on, self.host.model)
            with suppress(NotIsolatedError), self._tools.dropout_at(noisy_rate) as self._noisy_rate:
                self._measured.append(self.clean_pass.scores_after(switch_on, self.watch.loader))
            self._can_add_noise = len(self._measured) > 1

    def decide(self, reading: Reading) -> None:
        periods, controller = self._periods_passed(), self._controller
        # Decisions keep their own clock, so validating more often does not change them.
        if periods < _NEARLY_A_PERIOD or controller is None:
            return
        host = self.host
        self._tally.add(asdict(self._strengths) | self._totals(), periods)
        controller.update(self._policy, self._feedback(reading, periods))
        self._decided_at = host.steps_done
        if self._reach:
            self._survey(controller, has_gap=controller.train is not None)
        self._apply(controller)
        settings = self._settings()
        self.moves.append({"epoch": host.epoch, "step": host.global_step, **settings})
        charts = settings | {"share": controller.share}
        host.output.write_scalars({f"adaptive/{name}": x for name, x in charts.items()})

    def on_best_kept(self) -> None:
        self._tally.keep()

    def calibrate(self, stopper: History) -> Calibration | None:
        host, choice, self._calibration = self.host, self.watch.choice, None
        if not (self._reach and self._reach.calibrates and self._extra and choice):
            return None
        head = layers_by_name(host.model).get(self._found.head) if self._found.head else None
        is_loss = choice.is_loss or names.is_loss(choice.key)
        if head is not None and is_loss and not shards.is_spread(host.model):
            with suppress(NotIsolatedError):
                calibrator = Calibrator(host, self._validation_sample(), head, self._value)
                self._calibration = calibrator.calibrate(choice.key, stopper)
        return self._calibration if self._calibration and self._calibration.is_kept else None

    def finish(self, ending: Ending) -> dict[str, str]:
        if not self.moves or self.host.interrupted or self._controller is None:
            return {}
        if not ending.best_of:
            self._tally.best = None
        weights = "the best weights" if ending.best_of else "the last weights"
        is_changed = any(move["step"] < ending.step for move in self.moves)
        lines = {
            "Settled on": settled.in_words(self._tally.settled() if is_changed else {}, weights)
        }
        if tried := settled.trials(self._found, self._controller.easing, self._calibration):
            lines["Tried"] = tried
        if self._reach and (arguments := self.fixed_arguments()):
            lines["To repeat"] = settled.as_code(arguments, self.host.run_length(), ending.step)
        self.host.output.write_text(f"adaptive/{self._tag}_summary", as_block(lines.items()))
        return lines

    def fixed_arguments(self) -> dict[str, Any]:
        assert self._reach is not None
        places = self._found.places or Places()
        return settled.as_arguments(self._tally.settled(), places, self._reach.selection)

    def add_to(self, known: Circumstances) -> Circumstances:
        """With what this steers, and how far it has gone."""
        highest, now = self._tally.highest, self._totals()
        steered = {name: x for name, x in _CHARTED.items() if x in now}
        levels: dict[str, Any] = {
            name: max(now[x], highest.get(x, 0.0)) for name, x in steered.items()
        }
        if "dropout" in steered and self._controller:
            levels["max_dropout"] = self._controller.dropout_cap(self._policy)
        used = (words for x, words in settled.NAMES.items() if highest.get(x))
        remedies = (*used, *known.remedies)
        return replace(known, steered=(*known.steered, *steered), remedies=remedies, **levels)

    def release(self) -> None:
        self._extra = self._sample = None
        super().release()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"bases": self._tools.own_rates}
        if self._controller is not None:
            state["adaptive"] = super().state_dict() | {
                "controller": asdict(self._controller),
                "tools": self._tools.state_dict(),
                "findings": asdict(self._found),
                "tally": asdict(self._tally),
                "calibration": self._calibration and list(self._calibration),
                "moves": list(self.moves),
                "decided_at": self._decided_at,
                "first_score": self._first_score,
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tools.own_rates = state["bases"]
        if adaptive := state.get("adaptive"):
            super().load_state_dict(adaptive)
            kept = copy.deepcopy({x: adaptive[x] for x in ("controller", "findings", "tally")})
            easing = Easing(**kept["controller"]["easing"])
            self._controller = Controller(**kept["controller"] | {"easing": easing})
            self._found = Findings.from_dict(kept["findings"])
            self._tally = settled.Tally(**kept["tally"])
            self._calibration = adaptive["calibration"] and Calibration(*adaptive["calibration"])
            self.moves = unpacked_rows(adaptive["moves"])
            self._decided_at, self._first_score = adaptive["decided_at"], adaptive["first_score"]
            self._tools.load_state_dict(adaptive["tools"])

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
        self._first_score = self._first_score or reading.check.val
        val, train, noisy = map(self._as_loss, (reading.check.val, train, noisy))
        assert val is not None
        planned = self.host.run_length().planned("step")
        return Feedback(
            periods,
            val,
            train,
            noisy,
            reading.check.running,
            self._tools.dropout_rate or 0.0,
            self._noisy_rate,
            is_confirmed=bool(measured) and measured[0].audit.is_confirmed,
            left=1 - self.host.steps_done / planned if planned else 1.0,
            moves_help=self._found.moves_help,
            is_classifier=self._found.head is not None,
        )

    def _as_loss(self, score: float | None) -> float | None:
        assert self.watch.choice is not None
        mode, first = self.watch.choice.mode, self._first_score or 0.0
        return None if score is None else as_loss(score, mode, first)

    def _value(self, scores: Scores, key: str) -> float | None:
        is_returned = self.watch.choice is not None and key == self.watch.choice.returned_key
        return scores.logged.get(key, scores.returned if is_returned else None)

    def _validation_sample(self) -> ValidationSample:
        assert self._extra is not None
        self._sample = self._sample or ValidationSample(self.host, self._extra, self.watch.loader)
        return self._sample

    def _survey(self, controller: Controller, has_gap: bool) -> None:
        """Find out what the policy now needs to know of the model and the data."""
        host, tools, found, choice = self.host, self._tools, self._found, self.watch.choice
        assert choice is not None
        sample = self._validation_sample()
        survey = Survey(
            host, sample, tools, found, lambda x: self._as_loss(self._value(x, choice.key))
        )
        with sample.extra.from_one_snapshot():
            if found.places is None:
                # Without a gap there is no telling how much dropout the model can take.
                may_add = has_gap and bool(tools.added_dropout) and not tools.has_own_dropout
                tools.place(host, survey.find_places(may_add_dropout=may_add))
            for move in ("shifts", "flips") if self._wanted(controller).shifts else ():
                survey.vet(move, self.has_other_edits)
            if controller.has_dropped_moves:
                found.drop(("shifts", "flips"), "the run did better with less of them")
            noise = controller.noise_to_measure()
            if noise and survey.vet("noise", self.has_other_edits):
                controller.note_noise(noise, survey.rise_under("noise", noise))

    def _wanted(self, controller: Controller) -> Strengths:
        places = self._found.places or Places()
        is_grid = places.grid is not None and (places.grid[1] > 1 or "shifts" in self._found.safe)
        decay = self._tools.decay
        pace = self.host.run_length().steps_per_pass * (decay.peak_rate if decay else 1.0)
        return controller.strengths(
            self._policy, pace, is_grid=is_grid, is_augmented=bool(self._found.is_augmented)
        )

    def _apply(self, controller: Controller) -> None:
        self._strengths = self._tools.apply(
            self.host, self._found.allowed(self._wanted(controller))
        )

    def _totals(self) -> dict[str, float]:
        """The dropout rate and weight decay in force, with the model's own."""
        totals, decay = {}, self._tools.decay
        if (rate := self._tools.dropout_rate) is not None:
            totals[settled.RATE] = rate
        if decay and decay.claims():
            totals[settled.WEIGHT_DECAY] = decay.total
        return totals

    def _settings(self) -> dict[str, float]:
        totals, tools = self._totals(), self._tools
        settings = {name: totals[x] for name, x in _CHARTED.items() if x in totals}
        others = (x for x in settled.NAMES if tools.can_act(x))
        return settings | {name: getattr(self._strengths, name) for name in others}

    def _require_something(self) -> None:
        tools = self._tools
        others = tools.added_dropout or tools.noise or tools.shifts or tools.flips
        if not (others or any(regularizer.claims() for regularizer in self.regularizers)):
            raise ValueError(
                f"{self.label} has nothing to steer: it found no dropout layer to set, and no "
                "weights to decay. Add nn.Dropout layers; p=0 will do."
            )

    def _periods_passed(self) -> float:
        steps = self.host.steps_done - self._decided_at
        return steps / self.host.run_length().steps_per_decision
