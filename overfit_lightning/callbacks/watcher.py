"""The base of callbacks that read the validation metric and the running training loss."""

import math
from abc import abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from overfit_lightning.callbacks import ranks, run_length
from overfit_lightning.callbacks.base import OverfitCallback, callbacks_like
from overfit_lightning.callbacks.interrupts import uninterrupted
from overfit_lightning.callbacks.metric_choice import MetricChoice, choose_metric
from overfit_lightning.callbacks.step_values import BatchMean, as_scalar, returned_loss, rows_in
from overfit_lightning.callbacks.tags import is_own_tag
from overfit_lightning.curves import names
from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.curves.history import Check
from overfit_lightning.curves.names import Mode


@dataclass(frozen=True)
class Reading:
    """What one validation gave, the same on every rank.

    Attributes:
        choice: The watched metric.
        values: Every scalar logged during it.
        check: The monitored one among them, against its running training value.
        rows: For each value, the rows of the monitored loader that it would be a sum over.
    """

    choice: MetricChoice
    values: dict[str, float]
    check: Check
    rows: dict[str, float]


class Watcher(OverfitCallback):
    """Finds the monitored metric, and calls ``_on_check`` once for each real validation."""

    _LIVE: ClassVar[tuple[str, ...]] = ("_stale", "_sharers")
    # The logged values from before this validation; None unless a check is under way.
    _stale: dict[str, Tensor] | None
    # The fit's first watcher reads each training step for all, which saves hook calls.
    _sharers: list["Watcher"] | None

    def __init__(self, monitor: str | None, mode: Mode | None, verbose: bool) -> None:
        if monitor is not None and not (isinstance(monitor, str) and monitor):
            raise ValueError(f"`monitor` must be the name of a logged metric, got {monitor!r}.")
        require_choice("mode", mode, "min", "max", None)
        self.monitor, self.mode = monitor, mode
        # The metric and mode to watch if validation turns out to have no loss.
        self.without_a_loss: tuple[str, Mode | None] | None = None
        self._follows_twin = monitor is not None and not names.is_whole_loss(monitor)
        super().__init__(verbose)

    def _on_first_check(self, trainer: Trainer, key: str, mode: Mode) -> None:
        """Called once the metric is known, before its first ``_on_check``."""

    def _before_scoring(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Called on every rank as a check begins, with the weights that it scores in place."""

    def _after_first_batch(self, pl_module: LightningModule) -> None:
        """As ``_before_scoring``, but late enough for DDP to have shared its buffers."""

    def _is_watching(self) -> bool:
        return True

    def _is_idle(self, hook: str) -> bool:
        is_for_watching = getattr(type(self), hook) is getattr(Watcher, hook)
        has_work = self._sharers if hook == "on_train_batch_end" else self._is_watching()
        return super()._is_idle(hook) or (is_for_watching and not has_work)

    @abstractmethod
    def _on_check(self, trainer: Trainer, pl_module: LightningModule, reading: Reading) -> None: ...

    def _reset(self) -> None:
        self._choice: MetricChoice | None = None
        self._start_interval()
        self._returned: dict[int, BatchMean] = {}
        self._val_rows: dict[int, int] = {}

    def _start_interval(self) -> None:
        self._trained = False
        self._loss, self._twin = BatchMean(), BatchMean()

    def _save(self) -> dict[str, Any]:
        means = {"loss": self._loss.to_dict(), "twin": self._twin.to_dict()}
        choice = asdict(self._choice) if self._choice else None
        return {"choice": choice, "interval": {"trained": self._trained, **means}}

    def _load(self, state: dict[str, Any]) -> None:
        self._choice = MetricChoice(**state["choice"]) if state["choice"] else None
        interval = state["interval"]
        self._trained = interval["trained"]
        self._loss = BatchMean.from_dict(interval["loss"])
        self._twin = BatchMean.from_dict(interval["twin"])

    def _join(self, trainer: Trainer) -> None:
        watchers = [other for other in callbacks_like(trainer, Watcher) if other._is_watching()]
        self._sharers = watchers if watchers[:1] == [self] else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_watching():
            return
        ranks.require_process_group(trainer, type(self).__name__)
        if not trainer.enable_validation:
            raise ValueError(
                f"{type(self).__name__} needs validation, and this fit has none. Give the module "
                "a validation_step and the fit a validation loader, with limit_val_batches > 0."
            )
        if run_length.planned_checks(trainer) == 0:
            self._warn(
                trainer,
                "the fit ends before its first validation. Lower val_check_interval or "
                "check_val_every_n_epoch.",
            )
        elif trainer.val_check_batch == math.inf:
            # A run that is limited by epochs alone presumably has a stream that ends.
            by_epochs = trainer.max_steps == -1 and run_length.planned_epochs(trainer)
            (self._say if by_epochs else self._warn)(
                trainer,
                "validation runs only when the training stream ends. If it is endless, set "
                "val_check_interval to a number of batches.",
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        rows, loss = rows_in(batch), returned_loss(outputs)
        # Lightning has divided a returned loss by this, even in a short last window.
        factor = trainer.accumulate_grad_batches
        if loss is None:
            loss, factor = _logged_in_this_step(trainer, "loss"), 1
        for watcher in self._sharers or ():
            watcher._trained = True
            if loss is not None:
                watcher._loss.add(loss, rows, factor)
            if watcher._follows_twin and watcher.monitor:
                twin = _logged_in_this_step(trainer, watcher.monitor)
                if twin is not None:
                    watcher._twin.add(twin, rows)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_watching():
            return
        # A stop or a resume can validate the same weights twice; that is one check.
        if self._stage == "fit" and self._trained and not trainer.sanity_checking:
            self._stale = dict(trainer.callback_metrics)
            self._returned, self._val_rows = {}, {}

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # Only batch hooks are sure to see averaged weights swapped in.
        if self._at_first_batch:
            self._before_scoring(trainer, pl_module)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._stale is None:
            return
        if self._at_first_batch:
            self._after_first_batch(pl_module)
        rows = rows_in(batch)
        self._val_rows[dataloader_idx] = self._val_rows.get(dataloader_idx, 0) + rows
        if (loss := returned_loss(outputs)) is not None:
            if dataloader_idx not in self._returned:
                self._returned[dataloader_idx] = BatchMean()
            # CUDA graphs write the next batch's loss into the same tensor.
            self._returned[dataloader_idx].add(loss.clone(), rows)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This rank's share of a stream was empty, and the others are waiting for it.
        if self._at_first_batch and trainer.world_size > 1:
            self._before_scoring(trainer, pl_module)
            self._after_first_batch(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_check(trainer, pl_module)

    @property
    def _at_first_batch(self) -> bool:
        """Whether a check is under way, and none of its batches has been counted yet."""
        return self._stale is not None and not self._val_rows

    @property
    def _loader_index(self) -> int:
        return names.split_loader(self._choice.key if self._choice else self.monitor or "")[1]

    def _end_check(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stale is not None:
            with uninterrupted():
                stale, self._stale = self._stale, None
                self._read(trainer, pl_module, stale)

    def _read(self, trainer: Trainer, pl_module: LightningModule, stale: dict[str, Tensor]) -> None:
        values, means, rows = self._collect(trainer, stale)
        choice = self._choice or self._choose(trainer, values, means)
        if choice.returned_key and not choice.logs_returned and "returned" in means:
            values[choice.returned_key] = means["returned"]
        if choice.key not in values:  # some modules score only every few validations
            return
        moment = trainer.global_step, trainer.current_epoch
        check = choice.check(values, means["loss"], means["twin"], *moment)
        self._start_interval()
        self._on_check(trainer, pl_module, Reading(choice, values, check, rows))

    def _collect(
        self, trainer: Trainer, stale: dict[str, Tensor]
    ) -> tuple[dict[str, float], dict[str, float], dict[str, float]]:
        """What validation logged, the means kept here and ``Reading.rows``, over all ranks."""
        # Lightning keeps old values for ever, but makes a new tensor whenever one is logged.
        logged = {
            key: float(scalar)
            for key, value in trainer.callback_metrics.items()
            if value is not stale.get(key)
            and (key == self.monitor or not is_own_tag(key))
            and (scalar := as_scalar(value)) is not None
        }
        means = {"loss": self._loss.training_mean(), "twin": self._twin.training_mean()}
        if returned := self._returned.get(self._loader_index):
            means |= {"returned": returned.mean(), "unweighted": returned.unweighted_mean()}
        reports = ranks.gather(trainer, (logged, means, self._val_rows.get(self._loader_index, 0)))
        values = [(logged, rows) for logged, _, rows in reports]
        return (
            _without_epoch_twins(ranks.pooled(values)),
            ranks.pooled([(means, rows) for _, means, rows in reports]),
            ranks.rows_behind(values),
        )

    def _choose(
        self, trainer: Trainer, logged: dict[str, float], means: dict[str, float]
    ) -> MetricChoice:
        returned = [means[kind] for kind in ("returned", "unweighted") if kind in means]
        try:
            choice = choose_metric(trainer, self.monitor, self.mode, logged, returned)
        except ValueError:
            if self.without_a_loss is None:
                raise
            choice = choose_metric(trainer, *self.without_a_loss, logged, returned)
        self._choice = choice
        if choice.key != self.monitor or self.mode is None or choice.key not in logged:
            better = "lower" if choice.mode == "min" else "higher"
            origin = "" if choice.key in logged else ", which validation_step returns"
            self._say(trainer, f"watching {choice.key}{origin} ({better} is better).")
        self._on_first_check(trainer, choice.key, choice.mode)
        return choice


def _logged_in_this_step(trainer: Trainer, like: str) -> Tensor | None:
    # callback_metrics would also offer the mean of the epoch before, and Lightning's own
    # summary of the step waits for the GPU to fetch the progress bar's values.
    results: Any = trainer._results
    logged = {x.meta.name: x._forward_cache for _, x in results.valid_items() if x.meta.on_step}
    twin = names.training_twin(like, logged)
    return None if twin is None else as_scalar(logged[twin])


def _without_epoch_twins(values: dict[str, float]) -> dict[str, float]:
    """Lightning also files a value logged per step under ``name_epoch``."""

    def is_twin(key: str) -> bool:
        name = names.split_loader(key)[0]
        return name.endswith("_epoch") and name.removesuffix("_epoch") + key[len(name) :] in values

    return {key: value for key, value in values.items() if not is_twin(key)}
