"""The part that records both sides of each validation metric, and gives a verdict."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

from overfit_lightning.curves import names
from overfit_lightning.curves.advice import Advice, Circumstances
from overfit_lightning.curves.diagnosis import Diagnosis, diagnose_fit, summary_lines
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import Mode
from overfit_lightning.curves.trend import MAX_POINTS
from overfit_lightning.engine.closing import Ending
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.measure.clean_pass import OWN_ROWS, CleanScores
from overfit_lightning.engine.measure.metric_choice import MetricChoice
from overfit_lightning.engine.measure.watch import MetricWatch, Reading
from overfit_lightning.engine.part import MeasuringPart
from overfit_lightning.engine.stored_state import packed_columns
from overfit_lightning.report.figure import plot_history


@dataclass(frozen=True)
class GapSettings:
    """As the arguments of ``GapMonitor``."""

    train_source: Literal["clean", "running"]
    train_loader: Iterable[Any] | None
    sample_size: int | None
    modes: dict[str, Mode]
    target: float | None
    baseline: float | None


class Gap(MeasuringPart):
    def __init__(self, watch: MetricWatch, settings: GapSettings) -> None:
        self.watch, self.settings = watch, settings
        self.history = History(train_source=settings.train_source)
        self.histories: dict[str, History] = {}
        self.fallback_reason: str | None = None
        # The scores of this check's pass, or why there are none.
        self._measured: CleanScores | str | None = None
        self._verdict: str | None = None
        self._charted: set[str] = set()
        self._levels: dict[str, float] = {}
        # The engine's account of a running fit, and the last that it gave.
        self.ask: Callable[[dict[str, float]], Circumstances] | None = None
        self._known = Circumstances()

    @property
    def diagnosis(self) -> Diagnosis:
        settings = self.settings
        return diagnose_fit(self.history, settings.target, settings.baseline, self._circumstances())

    @property
    def _prefix(self) -> str:
        return f"monitor{self.position + 1}/" if self.position else ""

    def measure(self) -> None:
        if self.history.train_source != "clean":
            return
        try:
            self._measured = self.clean_pass.scores(self.watch.loader)
        except NotIsolatedError as error:
            # Not final yet: a step that fails in validation too ends the fit, which may resume.
            self._measured = str(error)

    def start_watching(self, choice: MetricChoice) -> None:
        source = self.history.train_source
        self.history = History(mode=choice.mode, name=choice.key, train_source=source)
        self.histories[choice.key] = self.history
        if isinstance(self._measured, CleanScores) and self._measured.audit.picks_own_rows:
            self.say(f"scoring training data with training_step in eval mode, because {OWN_ROWS}.")

    def record(self, reading: Reading, regularization: dict[str, float]) -> dict[str, float]:
        """Add a check, and give the values that were logged for it."""
        train, self._levels = self._training_side(reading), regularization
        short = _short_names(train)
        scalars = {}
        for key, train_value in train.items():
            name, val_value = short[key], reading.values[key]
            scalars[f"curves/{name}/val"] = val_value
            scalars[f"curves/{name}/train_{self.history.train_source}"] = train_value
            if (history := self._history_of(key)) is not None:
                history.append(reading.check._replace(train=train_value, val=val_value))
                scalars[f"gap/{name}"] = history.gap_at(-1)
                scalars[f"relative_gap/{name}"] = history.relative_gap_at(-1)
        scalars |= {f"regularization/{name}": x for name, x in regularization.items()}
        scalars = {self._prefix + tag: value for tag, value in scalars.items()}
        output = self.host.output
        output.publish(scalars)
        output.write_scalars(scalars)

        if unseen := train.keys() - self._charted:
            self._charted |= unseen
            self._chart(sorted(unseen), short.values())
        # A verdict reads no more points than this, so in a long run it changes only slowly.
        is_due = len(self.history) % (len(self.history) // MAX_POINTS + 1) == 0
        if is_due and output.has_dashboard and (now := self.diagnosis).verdict != self._verdict:
            self._verdict = now.verdict.value
            output.write_text(f"{self._prefix}diagnosis/verdict", now.summary)
        return scalars

    def finish(self, ending: Ending) -> dict[str, str]:
        output, history = self.host.output, self.history
        if not history or self.host.interrupted or not (self.verbose or output.has_dashboard):
            return {}
        found = self.diagnosis
        output.write_text(f"{self._prefix}diagnosis/summary", found.summary)
        output.write_curves(
            f"{self._prefix}diagnosis/curves", partial(plot_history, history, found)
        )
        advice = Advice(found.advice, found.code)
        lines = summary_lines(history, found.verdict, found.evidence, advice)
        if ending.best_of == history.name:
            lines.pop("Best", None)
        return lines

    def release(self) -> None:
        self._known, self.ask = self._circumstances(), None
        super().release()

    def state_dict(self) -> dict[str, Any]:
        histories = {key: history.to_dict() for key, history in self.histories.items()}
        return super().state_dict() | {
            "histories": histories,
            "fallback_reason": self.fallback_reason,
            "circumstances": asdict(self._circumstances()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.histories = {key: History.from_dict(x) for key, x in state["histories"].items()}
        choice, empty = self.watch.choice, History(train_source=self.settings.train_source)
        self.history = self.histories[choice.key] if choice else empty
        self.fallback_reason = state["fallback_reason"]
        self._known = Circumstances(**state.get("circumstances", {}))

    def for_checkpoint(self, state: dict[str, Any], is_first_rank: bool) -> dict[str, Any]:
        return {"histories": {key: packed_columns(x) for key, x in state["histories"].items()}}

    def _circumstances(self) -> Circumstances:
        return self.ask(self._levels) if self.ask and self._levels else self._known

    def _training_side(self, reading: Reading) -> dict[str, float]:
        """The training value of each validation metric that has one."""
        monitored = self.history.name
        measured, self._measured = self._measured, None
        if isinstance(measured, str):
            self._fall_back(measured, reading.choice)
        elif measured is not None:
            if not measured.is_of(monitored):  # the first check has only now named the loader
                return {monitored: math.nan}
            train = measured.matching(reading)
            if monitored in train:
                return train
            self._fall_back(self.clean_pass.why_missing(monitored), reading.choice)
        if math.isnan(reading.check.train) and not self.history:
            self.warn(
                f"there is no gap to show: training_step gives nothing to compare {monitored} "
                "with. Log the same metric there with on_step=True, or watch the plain loss and "
                "return that from it."
            )
        return {monitored: reading.check.train}

    def _fall_back(self, reason: str, choice: MetricChoice) -> None:
        self.fallback_reason = reason
        # One curve must not mix two kinds of value.
        history = self.history
        history.train_source = "running"
        history.train = list(history.running) if choice.is_loss else [math.nan] * len(history)
        advice = "Pass" if self.clean_pass.has_sample else "Pass train_loader= for a true one, or"
        self.warn(
            f"using the running training loss, because {reason}. Dropout and lag distort that "
            f"gap. {advice} train_source='running' to accept it."
        )

    def _history_of(self, key: str) -> History | None:
        if key not in self.histories:
            name = names.split_loader(key)[0]
            known = self.settings.modes.get(name) or self.host.modes().get(name)
            if (mode := known or names.infer_mode(key)) is None:
                return None
            self.histories[key] = History(mode=mode, name=key, train_source="clean")
        return self.histories[key]

    def _chart(self, new: list[str], charts: Iterable[str]) -> None:
        if not self._prefix:  # TensorBoard keeps one layout for each run
            self.host.output.write_layout(charts)
        if unsigned := [key for key in new if key not in self.histories]:
            self.say(
                f"no gap for {', '.join(unsigned)}, since it is not clear which way is better. "
                f"Pass modes={{{unsigned[0]!r}: 'min'}} or 'max'."
            )


def _short_names(keys: Collection[str]) -> dict[str, str]:
    """``val_loss`` becomes ``loss``, unless two metrics would then share a name."""
    stems = {key: names.stem(key) for key in keys}
    uses = Counter(stems.values())
    return {key: x if uses[x] == 1 else names.split_loader(key)[0] for key, x in stems.items()}
