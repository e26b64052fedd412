"""The engine of one fit: a loop reports what happens, and this has each part act in its turn."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from overfit_lightning.curves.advice import Circumstances
from overfit_lightning.engine.adaptation import Adaptation
from overfit_lightning.engine.averaging import Averaging
from overfit_lightning.engine.closing import Ending, say_closing
from overfit_lightning.engine.gap import Gap
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.interrupts import uninterrupted
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.measure.clean_pass import CleanPass
from overfit_lightning.engine.measure.extra_pass import Batch, ExtraPass
from overfit_lightning.engine.measure.watch import Reading, StepLookup, Validation
from overfit_lightning.engine.part import MeasuringPart, Part, WatchingPart
from overfit_lightning.engine.plateau import PlateauInputs
from overfit_lightning.engine.regularizers.in_force import RegularizersInForce
from overfit_lightning.engine.run_length import RunLength
from overfit_lightning.engine.stopping import Stopping
from overfit_lightning.engine.weights.folding import Folding
from overfit_lightning.engine.weights.shards import Weights
from overfit_lightning.engine.weights.sparsity import sparsity

P = TypeVar("P", bound=Part)
W = TypeVar("W", bound=WatchingPart)


class GuardedFit:
    """A loop calls these methods in the order in which they stand, on every rank."""

    def __init__(self, host: Host, parts: list[Part]) -> None:
        self.host, self.parts = host, parts
        self.watching = self._of_kind(WatchingPart)
        self._gaps, self._adaptations = self._of_kind(Gap), self._of_kind(Adaptation)
        self.stoppings = self._of_kind(Stopping)
        self.averaging = next(iter(self._of_kind(Averaging)), None)
        self.regularizers = RegularizersInForce(host, parts)
        for index, part in enumerate(parts):
            part.host = host
            part.position = [other.label for other in parts[:index]].count(part.label)
        for part in parts:
            part.check_host()
        for stopping in self.stoppings:
            stopping.is_steered = bool(self._adaptations)
        for adaptation in self._adaptations:
            edits = self.regularizers.edits
            adaptation.has_other_edits = any(x not in adaptation.regularizers for x in edits)
        self.restoring = self._choose_restoring()
        self._folding = Folding(host.model)
        self._clean_passes: list[CleanPass] = []
        self._plateau: PlateauInputs | None = None
        self._validation: Validation | None = None
        self._checking: list[WatchingPart] = []
        self._sparsity, self._has_trained = 0.0, False
        self._rate: Tensor | float = math.nan

    @property
    def should_stop(self) -> bool:
        return any(stopping.reason for stopping in self.stoppings)

    @uninterrupted()
    def start(self) -> None:
        """Training starts, and any state has been loaded."""
        self._share_clean_passes()
        for gap in self._gaps:
            gap.ask = partial(self._circumstances, self.host.run_length())
        for adaptation in self._adaptations:
            adaptation.start_with(self._new_pass())
        for stopping in self.stoppings:
            stopping.start_with(self._folding)
        if self.averaging:
            self.averaging.start_with(self._folding)
        self.regularizers.attach()
        for part in self.parts:
            part.start()

    def start_epoch(self) -> None:
        self.regularizers.start_epoch()
        for part in self.parts:
            part.start_epoch()

    def start_batch(self) -> None:
        self.regularizers.start_batch()
        # By the end of a batch, schedulers have set the rate for the next.
        self._rate = self.host.learning_rate()
        for part in self.parts:
            part.start_batch()

    def before_step(self, optimizer: Optimizer) -> None:
        if self.restoring and self.restoring.best:
            self.restoring.best.before_step()
        self.regularizers.before_step(optimizer)

    def end_batch(self, loss: Tensor | None, rows: int, factor: float, logged: StepLookup) -> None:
        """The step's loss is ``loss`` times ``factor``."""
        self.regularizers.after_batch()
        for watching in self.watching:
            watching.watch.add_step(loss, rows, factor, logged)
        for part in self.parts:
            part.end_batch()
        if not self._has_trained:
            self._has_trained = True
            self.regularizers.after_first_batch()
            for part in self.parts:
                part.introduce()
        for stopping in self.stoppings:
            if stopping.held_reason and self.host.may_stop() and not self.host.is_validation_due():
                self._review(stopping)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Around all of a validation, while the model is still in training mode."""
        if (averaging := self.averaging) is None:
            yield
            return
        if self._plateau is None and averaging.is_active:
            self._plateau = PlateauInputs(self.host, self._new_pass(), averaging.give_up)
        if self._plateau is not None:
            self._plateau.start_validation(is_averaged=averaging.is_active)
        with averaging.swapped_in():
            yield

    def start_validation(self) -> None:
        """The model is in eval mode."""
        # A stop or a resume can validate the same weights twice; that is one check.
        self._checking = [part for part in self.watching if part.watch.has_trained]
        self._validation = Validation() if self._checking else None
        if self.averaging:
            self.averaging.measure_norms(is_last_chance=False)

    def before_first_batch(self, batch: Batch | None) -> None:
        """Only now are the scored weights sure to be in place. A rank may have no batch."""
        if self.averaging:
            self.averaging.measure_norms(is_last_chance=True)
        if self._validation is None:
            return
        with ExitStack() as stack:
            for clean_pass in self._clean_passes:
                stack.enter_context(clean_pass.at_check(batch))
            for part in self._checking:
                if isinstance(part, MeasuringPart):
                    part.measure()
        if self.restoring and self.restoring.best:
            self.restoring.best.before_first_batch()

    def after_first_batch(self) -> None:
        if self._validation is not None and self.stoppings:
            if self.restoring and self.restoring.best:
                self.restoring.best.after_first_batch()
            self._sparsity = self._measure_sparsity()

    def after_validation_batch(self, loader: int, rows: int, output: Any) -> None:
        if self._validation is not None:
            self._validation.add_batch(loader, rows, output)

    @uninterrupted()
    def end_validation(self, logged: dict[str, float]) -> None:
        """``logged`` is what this validation gave. Afterwards ``should_stop`` has the decision."""
        if self._plateau is not None:
            self._plateau.end_validation(logged)
        validation, self._validation = self._validation, None
        if validation is None:
            return
        validation.logged, validation.rate = logged, float(self._rate)
        derived: dict[str, float] = {}
        for monitor, reading in self._readings(self._gaps, validation, derived):
            derived |= monitor.record(reading, self.regularizers.levels())
        for adaptation, reading in self._readings(self._adaptations, validation, derived):
            adaptation.decide(reading)
        must_wait = any(adaptation.is_settling for adaptation in self._adaptations)
        is_best = False
        for stopping, reading in self._readings(self.stoppings, validation, derived):
            gaps = (gap.histories.get(reading.choice.key) for gap in self._gaps)
            gap = next(filter(None, gaps), None)
            is_its_best = stopping.decide(reading, gap, self._sparsity, must_wait)
            is_best |= is_its_best and stopping is self.restoring
        if self.restoring and self.restoring.best:
            self.restoring.best.end_check(is_best=is_best)
        for part in self.parts if is_best else ():
            part.on_best_kept()

    def weights_to_save(self, get_state: Callable[[], Weights]) -> Weights:
        """The state for a checkpoint: averaged, and in the form that a new model starts in."""
        with self._folding.unfolded(exactly=True):
            state = self.averaging.in_state_dict(get_state) if self.averaging else get_state()
            folding = {x.data_ptr() for x in self._folding.tensors}
            for name, value in state.items() if folding else ():
                if isinstance(value, Tensor) and value.data_ptr() in folding:
                    state[name] = value.clone()
        return state

    def end_training(self) -> None:
        if self.averaging:
            self.averaging.hand_over()

    def restore(self, *, is_averaged: bool = False) -> bool:
        """The fit has ended, perhaps by an exception. Tells whether the model holds its best.

        ``is_averaged`` says that the loop has had an average of its own validated.
        """
        if self.averaging and self.host.interrupted:
            self.averaging.hand_over()
        is_averaged |= self.averaging is not None and self.averaging.is_in_use
        if self.restoring is None:
            return False
        restored = self.restoring.restore(self._folding, self._measure_sparsity(), is_averaged)
        for part in self.parts if restored else ():
            part.on_best_restored()
        return restored

    def calibrate(self) -> None:
        """The model holds its best weights, on the device that it trained on."""
        stopping = self.restoring
        # A threshold or a file that came of the best check would no longer match the model.
        is_barred = self.host.ranks_checkpoints() or any(
            x.needs_validated_weights for x in self.parts
        )
        if stopping is None or stopping.is_calibrated or is_barred or self.host.interrupted:
            return
        for adaptation in self._adaptations:
            if calibration := adaptation.calibrate(stopping.history):
                stopping.note_calibration(calibration.score)
                return

    def finish(self) -> None:
        """Say how it went. A part that fails to, as on a full disk, stops no other."""
        ending = (self.restoring and self.restoring.ending()) or Ending(self.host.global_step)
        sections: list[dict[str, str]] = []

        def finish(part: Part) -> None:
            if (lines := part.finish(ending)) and part.verbose:
                sections.append(lines)

        with ExitStack() as stack:
            stack.callback(say_closing, self.host.output, sections)
            for part in reversed(self.parts):
                stack.callback(finish, part)

    def release(self) -> None:
        if self._plateau is not None:
            self._plateau.close()
        for part in self.parts:
            part.release()

    def _circumstances(self, length: RunLength, levels: dict[str, float]) -> Circumstances:
        others = (x for x in self.parts if x.regularizers and not isinstance(x, Adaptation))
        known = Circumstances(
            dropout=levels.get("dropout"),
            weight_decay=levels.get("weight_decay"),
            remedies=tuple(dict.fromkeys(part.label for part in others)),
            is_averaged=self.averaging is not None and self.averaging.is_in_use,
            restores_best=self.restoring is not None,
            planned_checks=length.planned_checks,
            limit=length.limit,
            stopped_on=next(
                (x.history.name for x in self.stoppings if x.reason), self.host.stopped_on()
            ),
            is_own_stop=self.should_stop,
        )
        for adaptation in self._adaptations:
            known = adaptation.add_to(known)
        return known

    def _of_kind(self, kind: type[P]) -> list[P]:
        return [part for part in self.parts if isinstance(part, kind)]

    def _choose_restoring(self) -> Stopping | None:
        restoring = [stopping for stopping in self.stoppings if stopping.restores]
        for other in restoring[1:]:
            other.restores = False
            other.warn(
                f"only the first stopper, on {restoring[0].watch.monitor or 'the loss'}, restores "
                "its best weights. Pass restore_best_weights=False to the others."
            )
        return next(iter(restoring), None)

    def _share_clean_passes(self) -> None:
        """Monitors of one sample share a pass, and the adaptive policy uses the first."""
        passes: dict[tuple[int, int | None], CleanPass] = {}
        for gap in self._gaps:
            loader, rows = gap.settings.train_loader, gap.settings.sample_size
            if gap.settings.train_source == "clean":
                new = CleanPass(self.host, loader, rows, gap.audit)
                gap.clean_pass = passes.setdefault((id(loader), rows), new)
        self._clean_passes, is_monitored = list(passes.values()), bool(passes)
        for adaptation in self._adaptations:
            if not self._clean_passes:
                self._clean_passes.append(CleanPass(self.host, None, None, adaptation.audit))
            adaptation.clean_pass, adaptation.is_monitored = self._clean_passes[0], is_monitored

    def _readings(
        self, parts: list[W], validation: Validation, derived: dict[str, float]
    ) -> Iterator[tuple[W, Reading]]:
        for part in filter(self._checking.__contains__, parts):
            is_new = part.watch.choice is None
            reading = part.watch.read(self.host, validation, derived)
            if is_new and (choice := part.watch.choice):
                if announcement := part.watch.announcement():
                    part.say(announcement)
                part.start_watching(choice)
            if reading is not None:  # some modules score only every few validations
                yield part, reading

    def _review(self, stopping: Stopping) -> None:
        """The run has reached its least length between two checks. Has it recovered since?"""
        history, score = stopping.history, None
        with ExitStack() as stack, suppress(NotIsolatedError):
            if self.averaging:
                stack.enter_context(self.averaging.swapped_in())
                self.averaging.measure_norms(is_last_chance=False)
            score = self._new_pass().score_validation().logged.get(history.name)
        best = history.best_value
        if score is not None and best is not None and history.sign * score < history.sign * best:
            stopping.held_reason = None
        stopping.stop()

    def _new_pass(self) -> ExtraPass:
        return ExtraPass(self.host, self._folding.tensors)

    def _measure_sparsity(self) -> float:
        if self.host.weights_hidden_by:
            return 0.0
        return sparsity(self.host.model, by_masks_alone=self.regularizers.make_zeros)
