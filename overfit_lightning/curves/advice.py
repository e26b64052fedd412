"""The next step for a run, from its own numbers and from what was already tried."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from overfit_lightning.curves.history import History
from overfit_lightning.curves.trend import Trend, gap_width, has_jumped, is_near_perfect

# As a share of the validation loss, a narrower gap is not worth closing.
_NO_GAP = 0.15
_NOISY, _COOLED, _DEAD, _HIGH_DROPOUT = 0.01, 0.3, 2e-3, 0.5
_ENOUGH_CHECKS = 20
_LARGER = 'ol.search(make_model, {"width": [width, 2 * width]}, dataset)'


@dataclass(frozen=True)
class Circumstances:
    """What a live fit knows beyond its curves. A recorded run has the defaults.

    Attributes:
        dropout: The typical rate, or the highest that steering reached; ``None`` without layers.
        weight_decay: Likewise.
        max_dropout: The cap of the policy that steers dropout, if one does.
        steered: The settings that a policy steers.
        remedies: The other callbacks that regularise.
        planned_checks: The budget.
        limit: The unit and the size of the limit that sets it.
        stopped_on: The metric for which a stopper ended the run.
        is_own_stop: That was this package's stopper.
    """

    dropout: float | None = None
    weight_decay: float | None = None
    max_dropout: float | None = None
    steered: tuple[str, ...] = ()
    remedies: tuple[str, ...] = ()
    is_averaged: bool = False
    restores_best: bool = False
    planned_checks: int | None = None
    limit: tuple[str, int] | None = None
    stopped_on: str | None = None
    is_own_stop: bool = False


class Advice(NamedTuple):
    text: str
    code: str


class Adviser:
    def __init__(self, history: History, circumstances: Circumstances) -> None:
        self._history, self._known = history, circumstances
        rates = np.array(history.rates)
        self._rates = rates[np.isfinite(rates)]

    def validate_more(self) -> Advice:
        if self._known.stopped_on:
            return self._be_patient()
        share = min(self._epochs / _ENOUGH_CHECKS, 1.0)
        return Advice(
            "Validate more often.", f"L.Trainer(val_check_interval={float(f'{share:.2g}')})"
        )

    def go_on(self) -> Advice:
        history, known, count = self._history, self._known, len(self._history)
        if known.stopped_on not in (None, history.name):
            text = f"The stop was on {known.stopped_on}. If {history.name} matters more, use it."
            return Advice(text, f"ol.DivergenceEarlyStopping({history.name!r}, {history.mode!r})")
        if known.stopped_on:
            return self._be_patient()
        if count < (known.planned_checks or 0) - 1:
            text = f"It has had {count} of {known.planned_checks} planned checks. Let it go on."
            return Advice(
                text, "trainer.fit(model, ckpt_path=trainer.checkpoint_callback.best_model_path)"
            )
        by_steps = history.steps and (not history.epochs or self._epochs < 2)
        unit, size = known.limit or (
            ("step", history.steps[-1]) if by_steps else ("epoch", self._epochs)
        )
        stretch = ", and stretch the learning-rate schedule to match" * self._has_cooled
        text = f"Train longer than these {size} {unit}s{stretch}."
        return Advice(text, f"L.Trainer(max_{unit}s={2 * size})")

    def regularise(self, *, has_turned: bool = False) -> Advice:
        history, known, lead = self._history, self._known, ""
        if has_turned and not known.restores_best and history.best_index is not None:
            lead = f"Use the weights from {history.locate(history.best_index)}. "
        lead += self._tried()
        if not known.steered:
            is_high = (known.dropout or 0) >= _HIGH_DROPOUT
            settings = "weight decay" if is_high else "dropout and weight decay"
            schedules = [x for x in known.remedies if x.endswith("Scheduler")]
            instead = f", in place of {joined(schedules)}" if schedules else ""
            return Advice(
                f"{lead}Let one run tune {settings}{instead}.", "L.Trainer(callbacks=ol.guard())"
            )
        if not {"Augment", "InputNoise", "Mixup"} & set(known.remedies):
            text = "Add a transform that keeps the label, if you know one for this data."
            return Advice(lead + text, "L.Trainer(callbacks=[*ol.guard(), ol.Augment(transform)])")
        text = "What is left is more data. See first how much it would bring."
        return Advice(lead + text, "ol.learning_curve(make_model, dataset)")

    def polish(self, trend: Trend) -> Advice:
        """For a run that has levelled off well."""
        history, noise, width = self._history, trend.rise.noise, gap_width(self._history)
        if has_jumped(history, history.val) and not self._known.restores_best:
            text = f"Use the weights from {history.locate(history.best_index or 0)}, not the last."
            return Advice(text, "L.Trainer(callbacks=[ol.DivergenceEarlyStopping()])")
        if is_near_perfect(history, 0.005):
            text = "This validation set has no more to show. Confirm the score on other data."
            return Advice(text, "trainer.test(model, test_loader)")
        if slower := self._decay_slower():
            return slower
        if noise > _NOISY and not self._known.is_averaged and not self._has_cooled:
            text = f"Validation moves by {noise:.1%} from check to check. Average the weights."
            return Advice(text, "L.Trainer(callbacks=[ol.WeightAverager()])")
        if math.isnan(width):
            text = "Without a training value there is no telling what limits it. Measure the gap."
            return Advice(text, "L.Trainer(callbacks=[ol.GapMonitor()])")
        if width > _NO_GAP:
            text, code = self.regularise()
            return Advice(f"A gap of {history.gap_at(-1):.2g} is left to close. {text}", code)
        if len(self._rates) and not self._has_cooled:
            text = f"The learning rate ended at {self._rates[-1]:.3g}. Lower it towards the end."
            return Advice(text, self._cosine)
        return Advice("There is hardly a gap to close, so try a larger model.", _LARGER)

    def fit_harder(self) -> Advice:
        known = self._known
        if slower := self._decay_slower():
            return slower
        if known.dropout and "dropout" not in known.steered:
            text = f"Dropout of {known.dropout:.3g} holds training back. Halve it."
            return Advice(text, f"ol.DropoutScheduler({known.dropout / 2:.3g})")
        if gap_width(self._history) > _NO_GAP:
            text = "It falls short on training data and does not generalise. Look at the labels."
            return Advice(text, "ol.suspect_rows(make_model, dataset)")
        return Advice(f"{self._tried()}Try a larger model, or better features.", _LARGER)

    def find_the_fault(self) -> Advice:
        rate = f" of {self._rates[-1]:.3g}" if len(self._rates) else ""
        text = f"Check the labels and the learning rate{rate}: can the model learn one batch?"
        return Advice(text, "L.Trainer(overfit_batches=1)")

    def calm_down(self) -> Advice:
        if not len(self._rates):
            text = "Lower the learning rate or clip gradients, and check the inputs for NaN."
            return Advice(text, "L.Trainer(gradient_clip_val=1.0)")
        peak = self._rates.max()
        text = f"Lower the learning rate from {peak:.3g}, and check the inputs for NaN."
        return Advice(text, f"lr={peak / 3:.2g}  # in configure_optimizers")

    def mend_eval_mode(self) -> Advice:
        text = "Something that differs in eval mode is behind, as BatchNorm's statistics can be."
        if self._known.is_averaged:
            return Advice(f"{text} Try without the average.", "ol.guard(averaging=False)")
        return Advice(
            f"{text} Averaging measures those anew.", "L.Trainer(callbacks=[ol.WeightAverager()])"
        )

    def _be_patient(self) -> Advice:
        history, known = self._history, self._known
        patience = max(20, 3 * (len(history) - 1 - (history.best_index or 0)), len(history) // 2)
        text = f"The rule ended it after {len(history)} checks. A more patient one would gain more."
        if known.is_own_stop:
            return Advice(text, f"ol.DivergenceEarlyStopping(rule=ol.rules.Patience({patience}))")
        arguments = f"{history.name!r}, mode={history.mode!r}, patience={patience}"
        return Advice(text, f"L.pytorch.callbacks.EarlyStopping({arguments})")

    def _decay_slower(self) -> Advice | None:
        rates = self._rates
        if not len(rates) or rates[len(rates) // 2 :].max() >= _DEAD * rates.max():
            return None
        text = f"The learning rate fell from {rates.max():.3g} to almost 0 within half the run."
        return Advice(f"{text} Lower it more slowly.", self._cosine)

    @property
    def _epochs(self) -> int:
        history = self._history
        return history.epochs[-1] + 1 if history.epochs else max(len(history), 1)

    @property
    def _cosine(self) -> str:
        return f"torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {self._epochs})"

    @property
    def _has_cooled(self) -> bool:
        return bool(len(self._rates) and self._rates[-1] < _COOLED * self._rates.max())

    def _tried(self) -> str:
        known, tried = self._known, []
        for name, level in (("dropout", known.dropout), ("weight_decay", known.weight_decay)):
            if level:
                is_capped = name == "dropout" and level >= (known.max_dropout or math.inf) - 1e-6
                reach = "up to" if name in known.steered else "of"
                tried.append(
                    f"{name.replace('_', ' ')} {reach} {level:.3g}{' (its cap)' * is_capped}"
                )
        tried += ["averaging"] * known.is_averaged + list(known.remedies)
        return f"This run had {joined(tried)}. " if tried else ""


def joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
