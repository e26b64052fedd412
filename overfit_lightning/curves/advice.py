"""The next step for a run, from its own numbers and from what was already tried."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from overfit_lightning.curves.history import History
from overfit_lightning.curves.trend import Trend, training_share

# As a share of the validation loss, a training loss above this leaves no gap to close.
_NO_GAP = 0.85
_NOISY, _COOLED, _HIGH_DROPOUT = 0.01, 0.3, 0.5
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
        stopped_on: The metric for which a stopper ended the run.
    """

    dropout: float | None = None
    weight_decay: float | None = None
    max_dropout: float | None = None
    steered: tuple[str, ...] = ()
    remedies: tuple[str, ...] = ()
    is_averaged: bool = False
    restores_best: bool = False
    planned_checks: int | None = None
    stopped_on: str | None = None


class Advice(NamedTuple):
    text: str
    code: str


class Adviser:
    def __init__(self, history: History, circumstances: Circumstances) -> None:
        self._history, self._known = history, circumstances
        rates = np.array(history.rates)
        self._rates = rates[np.isfinite(rates)]

    def validate_more(self) -> Advice:
        return Advice("Validate more often.", "L.Trainer(val_check_interval=0.25)")

    def go_on(self) -> Advice:
        history, known = self._history, self._known
        count, name = len(history), history.name
        if known.stopped_on not in (None, name):
            text = f"The stop followed {known.stopped_on}. If {name} matters more, stop on that."
            return Advice(text, f"ol.DivergenceEarlyStopping({name!r}, {history.mode!r})")
        if known.stopped_on:
            since = count - 1 - (history.best_index or 0)
            rule = f"ol.rules.Patience({max(20, 3 * since, count // 2)})"
            text = f"The rule gave up after {count} checks, which looks too soon. Be more patient."
            return Advice(text, f"ol.DivergenceEarlyStopping(rule={rule})")
        if count < (known.planned_checks or 0) - 1:
            text = f"It has had {count} of {known.planned_checks} planned checks. Let it go on."
            return Advice(text, 'trainer.fit(model, ckpt_path="last")')
        epochs = history.epochs[-1] + 1 if history.epochs else 0
        if history.steps and epochs < 2:
            length, code = f"{history.steps[-1]} steps", f"max_steps={2 * history.steps[-1]}"
        else:
            length, code = f"{epochs or count} epochs", f"max_epochs={2 * (epochs or count)}"
        stretch = ", and stretch the learning-rate schedule to match" * self._has_cooled
        return Advice(f"Train longer than these {length}{stretch}.", f"L.Trainer({code})")

    def regularise(self, *, has_turned: bool = False) -> Advice:
        history, known, lead = self._history, self._known, ""
        if has_turned and not known.restores_best and history.best_index is not None:
            lead = f"Use the weights from {history.locate(history.best_index)}. "
        lead += self._tried()
        if not known.steered:
            is_high = (known.dropout or 0) >= _HIGH_DROPOUT
            settings = "weight decay" if is_high else "dropout and weight decay"
            schedules = [x for x in known.remedies if x.endswith("Scheduler")]
            instead = f", in place of {_and(schedules)}" if schedules else ""
            return Advice(
                f"{lead}Let one run tune {settings}{instead}.", "L.Trainer(callbacks=ol.guard())"
            )
        if known.dropout is None:
            text = "The model has no dropout layers. Add some, and their rate will be steered."
            return Advice(lead + text, "nn.Dropout(0.0)")
        if not {"Augment", "InputNoise", "Mixup"} & set(known.remedies):
            text = "If you do not augment yet, add a transform that keeps the label."
            return Advice(lead + text, "L.Trainer(callbacks=[*ol.guard(), ol.Augment(transform)])")
        text = "What is left is more data. See first how much it would bring."
        return Advice(lead + text, "ol.learning_curve(make_model, dataset)")

    def polish(self, trend: Trend) -> Advice:
        """For a run that has levelled off well."""
        noise, share = trend.rise.noise, training_share(self._history)
        if noise > _NOISY and not self._known.is_averaged and not self._has_cooled:
            text = f"Validation moves by {noise:.1%} from check to check. Average the weights."
            return Advice(text, "L.Trainer(callbacks=[ol.WeightAverager()])")
        if math.isnan(share):
            text = "Without a training value there is no telling what limits it. Measure the gap."
            return Advice(text, "L.Trainer(callbacks=[ol.GapMonitor()])")
        if share < _NO_GAP:
            text, code = self.regularise()
            return Advice(f"Training is {1 - share:.0%} better than validation. {text}", code)
        if len(self._rates) and not self._has_cooled:
            text = f"The learning rate ended at {self._rates[-1]:.3g}. Lower it towards the end."
            epochs = self._history.epochs[-1] + 1 if self._history.epochs else len(self._history)
            return Advice(text, f"torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {epochs})")
        gap = f"only {1 - share:.0%} better" if share < 0.995 else "no better"
        return Advice(f"Training is {gap} than validation. Try a larger model.", _LARGER)

    def fit_harder(self) -> Advice:
        known = self._known
        if known.dropout and "dropout" not in known.steered:
            text = f"Dropout of {known.dropout:.3g} holds training back. Halve it."
            return Advice(text, f"ol.DropoutScheduler({known.dropout / 2:.3g})")
        if training_share(self._history) < _NO_GAP:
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
        return f"This run had {_and(tried)}. " if tried else ""


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
