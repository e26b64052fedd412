"""Measures the training side for the adaptive policy, with dropout off and on."""

from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks.base import callbacks_like
from overfit_lightning.callbacks.clean_pass import CleanPass, CleanScores
from overfit_lightning.callbacks.dropout_knob import DropoutKnob
from overfit_lightning.callbacks.gap_monitor import GapMonitor
from overfit_lightning.callbacks.isolation import NotIsolatedError
from overfit_lightning.callbacks.watcher import Reading


class Probe:
    """Shares the first clean monitor's sample and scores, if there is one."""

    def __init__(self, trainer: Trainer) -> None:
        clean = [
            monitor
            for monitor in callbacks_like(trainer, GapMonitor)
            if monitor.train_source == "clean"
        ]
        self._monitor = clean[0] if clean else None
        self._pass: CleanPass | None = self._monitor.clean_pass if self._monitor else CleanPass()
        self._scores: list[CleanScores] = []
        self._can_add_noise = True
        self._problem: str | None = None

    def measure(
        self, trainer: Trainer, module: LightningModule, loader: int, dropout: DropoutKnob | None
    ) -> None:
        """Score the sample, for ``read`` to report."""
        self._scores = []
        if self._pass is None:
            return
        try:
            self._scores.append(self._pass.scores(trainer, module, loader))
        except NotIsolatedError as error:
            self._give_up(str(error))
            return
        if dropout is not None and self._can_add_noise:
            try:
                noisy = self._pass.run(trainer, module, loader, before=dropout.switch_on)
                self._scores.append(noisy)
            except NotIsolatedError:
                self._can_add_noise = False

    def read(self, reading: Reading) -> tuple[float | None, float | None, str | None]:
        """The training loss with dropout off and on, and a new cause for having neither."""
        key, measured, self._scores = reading.choice.key, self._scores, []
        values = [scores.matching(reading).get(key) for scores in measured]
        if values and values[0] is None and measured[0].is_of(key):
            self._give_up(f"validation_step neither logs nor returns {key}")
        train, noisy, *_ = *values, None, None
        problem, self._problem = self._problem, None
        return train, noisy, problem

    def _give_up(self, problem: str) -> None:
        self._pass = None
        self._problem = None if self._monitor else problem  # the monitor says it
