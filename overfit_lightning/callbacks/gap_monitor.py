"""The callback that measures the gap between training and validation."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import Dataset

from overfit_lightning.callbacks import board, shards
from overfit_lightning.callbacks.base import hides_weights
from overfit_lightning.callbacks.clean_pass import CleanPass, CleanScores
from overfit_lightning.callbacks.dropout_sites import DropoutSite, find_dropout_sites, mean_in_use
from overfit_lightning.callbacks.isolation import NotIsolatedError
from overfit_lightning.callbacks.metric_choice import mode_of
from overfit_lightning.callbacks.stored import packed_columns
from overfit_lightning.callbacks.tags import short_names
from overfit_lightning.callbacks.watcher import Reading, Watcher
from overfit_lightning.curves.arguments import require_choice, require_count
from overfit_lightning.curves.diagnosis import Diagnosis, diagnose, require_references
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import Mode, split_loader
from overfit_lightning.curves.trend import MAX_POINTS
from overfit_lightning.report.figure import plot_history


class GapMonitor(Watcher):
    """Measures how much worse the model does on validation than on training data.

    At each validation it runs the module's ``validation_step`` on a fixed sample of training
    data, with the weights being validated and in eval mode, and undoes all that this changed.
    Where that cannot be done it warns once and uses the running training loss.

    Args:
        monitor: The validation metric to diagnose. By default, the loss.
        mode: ``"min"`` or ``"max"``; inferred where the name or the metric leaves no doubt.
        train_source: ``"running"`` skips the extra pass and uses the running training loss.
        train_loader: Batches to score instead of the sample, such as un-augmented data.
        sample_size: Rows in the sample. By default 2% of those trained on between two
            checks, from 512 to 4,096.
        modes: Which way is better for other metrics whose names do not say.
        target: A score that would count as good, for the verdict; see :func:`diagnose`.
        baseline: The score of a trivial model, likewise.
        verbose: Print which metric was chosen, and the closing summary.

    Attributes:
        history: The monitored metric's :class:`History`.
        histories: The history of every metric that has a gap, by logged name.
        fallback_reason: Why the running loss took the place of the clean pass, if it did.
    """

    _LIVE: ClassVar[tuple[str, ...]] = (*Watcher._LIVE, "_pass", "_scores", "_dropouts")
    _pass: CleanPass | None
    # The scores of this check's pass, or why there are none.
    _scores: CleanScores | str | None
    _dropouts: list[DropoutSite] | None

    def __init__(
        self,
        monitor: str | None = None,
        mode: Mode | None = None,
        *,
        train_source: Literal["clean", "running"] = "clean",
        train_loader: Any = None,
        sample_size: int | None = None,
        modes: dict[str, Mode] | None = None,
        target: float | None = None,
        baseline: float | None = None,
        verbose: bool = True,
    ) -> None:
        require_references(target, baseline)
        require_choice("train_source", train_source, "clean", "running")
        if sample_size is not None:
            require_count("sample_size", sample_size)
        if train_loader is not None and (
            isinstance(train_loader, Iterator | Dataset) or not isinstance(train_loader, Iterable)
        ):
            raise TypeError(
                "`train_loader` must be a DataLoader or a list of batches, got "
                f"{type(train_loader).__name__}."
            )
        if (train_source == "running") + (train_loader is not None) + bool(sample_size) > 1:
            raise ValueError(
                "Pass only one of train_source='running', `train_loader` and `sample_size`."
            )
        for name, direction in (modes or {}).items():
            require_choice(f"modes[{name!r}]", direction, "min", "max")
        self.train_source, self.train_loader = train_source, train_loader
        self.sample_size, self.modes = sample_size, modes or {}
        self.target, self.baseline = target, baseline
        super().__init__(monitor, mode, verbose)

    @property
    def diagnosis(self) -> Diagnosis:
        """The verdict on the run so far."""
        return diagnose(self.history, target=self.target, baseline=self.baseline)

    @property
    def clean_pass(self) -> CleanPass:
        """The pass of the current fit, which other callbacks share."""
        self._pass = self._pass or CleanPass(self.train_loader, self.sample_size)
        return self._pass

    def _identity(self) -> dict[str, Any]:
        own_loader = self.train_loader is not None
        return {
            "monitor": self.monitor,
            "train_source": "loader" if own_loader else self.train_source,
            "sample_size": self.sample_size,
        }

    def _reset(self) -> None:
        super()._reset()
        self.history = self._empty_history()
        self.histories: dict[str, History] = {}
        self.fallback_reason: str | None = None
        self._verdict: str | None = None
        self._charted: set[str] = set()
        self._prefix = ""

    def _empty_history(self) -> History:
        return History(train_source=self.train_source)

    def _save(self) -> dict[str, Any]:
        histories = {key: history.to_dict() for key, history in self.histories.items()}
        return super()._save() | {"histories": histories, "fallback_reason": self.fallback_reason}

    def _for_checkpoint(self, state: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
        return {"histories": {key: packed_columns(x) for key, x in state["histories"].items()}}

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        self.histories = {key: History.from_dict(x) for key, x in state["histories"].items()}
        self.history = self.histories[self._choice.key] if self._choice else self._empty_history()
        self.fallback_reason = state["fallback_reason"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        position = self._peers(trainer).index(self)
        self._prefix = f"monitor{position + 1}/" if position else ""
        self._dropouts = find_dropout_sites(pl_module)

    def _before_scoring(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.history.train_source != "clean":
            return
        try:
            self._scores = self.clean_pass.scores(trainer, pl_module, self._loader_index)
        except NotIsolatedError as error:
            # Not final yet: a step that fails in validation too ends the fit, which may resume.
            self._scores = str(error)

    def _on_first_check(self, trainer: Trainer, key: str, mode: Mode) -> None:
        self.history = History(mode=mode, name=key, train_source=self.history.train_source)
        self.histories[key] = self.history

    def _on_check(self, trainer: Trainer, pl_module: LightningModule, reading: Reading) -> None:
        train = self._training_side(trainer, reading)
        names = short_names(train)
        scalars = {}
        for key, train_value in train.items():
            name, val_value = names[key], reading.values[key]
            scalars[f"curves/{name}/val"] = val_value
            scalars[f"curves/{name}/train_{self.history.train_source}"] = train_value
            if (history := self._history_of(trainer, key)) is not None:
                history.append(reading.check._replace(train=train_value, val=val_value))
                scalars[f"gap/{name}"] = history.gap_at(-1)
                scalars[f"relative_gap/{name}"] = history.relative_gap_at(-1)
        scalars |= self._regularization(trainer, pl_module)
        scalars = {self._prefix + tag: value for tag, value in scalars.items()}
        trainer.callback_metrics.update({tag: torch.tensor(x) for tag, x in scalars.items()})
        board.write_scalars(trainer, scalars)

        if unseen := train.keys() - self._charted:
            self._charted |= unseen
            self._introduce(trainer, sorted(unseen), names.values())
        # A verdict reads no more points than this, so in a long run it changes only slowly.
        is_due = len(self.history) % (len(self.history) // MAX_POINTS + 1) == 0
        if is_due and board.shows_text(trainer):
            self._write_new_verdict(trainer)

    def _write_new_verdict(self, trainer: Trainer) -> None:
        diagnosis = self.diagnosis
        if diagnosis.verdict != self._verdict:
            self._verdict = diagnosis.verdict.value
            board.write_text(trainer, f"{self._prefix}diagnosis/verdict", diagnosis.summary)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.history and not trainer.interrupted:
            diagnosis = self.diagnosis
            summary = diagnosis.summary
            self._say(trainer, f"after {len(self.history)} validation checks\n{summary}")
            board.write_text(trainer, f"{self._prefix}diagnosis/summary", summary)
            figure = partial(plot_history, self.history, diagnosis)
            board.write_figure(trainer, f"{self._prefix}diagnosis/curves", figure)

    def _training_side(self, trainer: Trainer, reading: Reading) -> dict[str, float]:
        """The training value of each validation metric that has one."""
        monitored = self.history.name
        measured, self._scores = self._scores, None
        if isinstance(measured, str):
            self._fall_back(trainer, measured)
        elif measured is not None:
            if not measured.is_of(monitored):  # the first check has only now named the loader
                return {monitored: math.nan}
            train = measured.matching(reading)
            if monitored in train:
                return train
            self._fall_back(trainer, f"validation_step neither logs nor returns {monitored}")
        if math.isnan(reading.check.train) and not self.history:
            self._warn(
                trainer,
                f"there is no gap to show: training_step gives nothing to compare {monitored} "
                "with. Log the same metric there with on_step=True, or watch the plain loss and "
                "return that from it.",
            )
        return {monitored: reading.check.train}

    def _fall_back(self, trainer: Trainer, reason: str) -> None:
        self.fallback_reason = reason
        # One curve must not mix two kinds of value.
        history = self.history
        history.train_source = "running"
        is_loss = self._choice is not None and self._choice.is_loss
        history.train = list(history.running) if is_loss else [math.nan] * len(history)
        self._warn(
            trainer,
            f"using the running training loss, because {reason}. Dropout and lag distort that "
            "gap. Pass train_loader= for a true one, or train_source='running' to accept it.",
        )

    def _history_of(self, trainer: Trainer, key: str) -> History | None:
        if key not in self.histories:
            mode = self.modes.get(split_loader(key)[0]) or mode_of(trainer, key)
            if mode is None:
                return None
            self.histories[key] = History(mode=mode, name=key, train_source="clean")
        return self.histories[key]

    def _introduce(self, trainer: Trainer, keys: list[str], charts: Iterable[str]) -> None:
        if not self._prefix:  # TensorBoard keeps one layout for each run
            board.write_layout(trainer, charts)
        if unsigned := [key for key in keys if key not in self.histories]:
            self._say(
                trainer,
                f"no gap for {', '.join(unsigned)}, since it is not clear which way is better. "
                f"Pass modes={{{unsigned[0]!r}: 'min'}} or 'max'.",
            )

    def _regularization(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        scalars = {} if hides_weights(trainer) else {"weight_norm": shards.weight_norm(module)}
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        settings = {
            "dropout": [site.rate for site in self._dropouts or []],
            "weight_decay": [float(g["weight_decay"]) for g in groups if "weight_decay" in g],
        }
        for name, values in settings.items():
            if values:
                scalars[name] = mean_in_use(values)
        return {f"regularization/{name}": value for name, value in scalars.items()}
