"""A Trainer's fit, in the terms that the engine asks about."""

import math
from collections.abc import Container, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from overfit_lightning.curves.names import Mode
from overfit_lightning.curves.plan import Plan
from overfit_lightning.engine.measure.metric_choice import mode_of_metric
from overfit_lightning.engine.rate_plan import MainGroup
from overfit_lightning.engine.run_length import RunLength
from overfit_lightning.hosts import internals
from overfit_lightning.hosts.namespaces import Callback, is_lightnings, overrides
from overfit_lightning.hosts.output import TrainerOutput
from overfit_lightning.hosts.schedulers import main_group, possible_plans
from overfit_lightning.hosts.steps import TrainerSteps, flat_sharding_of

_LEAVE_WEIGHTS_ALONE = ("ProgressBar", "Checkpoint", "EarlyStopping")


class TrainerHost:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.model = trainer, trainer.lightning_module
        self.output, self.steps = TrainerOutput(trainer), TrainerSteps(trainer)
        self.device = trainer.strategy.root_device
        self.world_size, self.rank = trainer.world_size, trainer.global_rank
        self.weights_hidden_by = flat_sharding_of(trainer)
        self._main_group: MainGroup | None = None

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._trainer.optimizers

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return self._trainer.scaler

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    @property
    def steps_done(self) -> int:
        return internals.steps_done(self._trainer)

    @property
    def global_step(self) -> int:
        return self._trainer.global_step

    @property
    def interrupted(self) -> bool:
        return self._trainer.interrupted

    def run_length(self) -> RunLength:
        trainer = self._trainer
        epochs, steps = trainer.max_epochs, trainer.max_steps
        return RunLength(
            epoch_limit=math.inf if epochs is None or epochs == -1 else epochs,
            batches=trainer.num_training_batches,
            batches_per_check=self._batches_per_check(),
            step_limit=math.inf if steps == -1 else steps / max(len(trainer.optimizers), 1),
            accumulation=trainer.accumulate_grad_batches,
        )

    def plans(self) -> list[Plan]:
        return possible_plans(self._trainer, self)

    def learning_rate(self) -> torch.Tensor | float:
        if self._main_group is None or self._main_group.optimizer not in self.optimizers:
            self._main_group = main_group(self._trainer)
        return self._main_group.rate() if self._main_group else math.nan

    def stopped_on(self) -> str | None:
        callbacks = internals.callbacks_of(self._trainer)
        stoppers = (x for x in callbacks if is_lightnings(x, "EarlyStopping") and x.stopped_epoch)
        return next((x.monitor for x in stoppers), None)

    def plateau_schedulers(self) -> list[tuple[Any, str | None]]:
        found: dict[int, tuple[Any, str | None]] = {
            id(x): (x, None) for x in vars(self.model).values() if isinstance(x, ReduceLROnPlateau)
        }
        for config in self._trainer.lr_scheduler_configs:
            if config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau):
                found[id(config.scheduler)] = config.scheduler, config.monitor
        return list(found.values())

    def may_stop(self, *, is_at_start: bool = False) -> bool:
        """A stop that the Trainer holds back could not be withdrawn, so none is asked for."""
        trainer = self._trainer
        epochs = internals.epochs_done(trainer) + (trainer.is_last_batch and not is_at_start)
        return epochs >= (trainer.min_epochs or 0) and self.global_step >= (trainer.min_steps or 0)

    def is_validation_due(self) -> bool:
        return internals.is_validation_due(self._trainer)

    def may_swap_after_scoring(self) -> bool:
        hooks = ("on_validation_epoch_end", "on_validation_end")
        others = self._other_callbacks()
        return overrides(self.model, hooks[0]) or any(
            overrides(x, h) for x in others for h in hooks
        )

    def has_own_saving(self) -> bool:
        """Whether the user's code has a say in what a checkpoint holds."""
        return any(
            overrides(x, "on_save_checkpoint") for x in (self.model, *self._other_callbacks())
        )

    def ranks_checkpoints(self) -> bool:
        return any(getattr(x, "monitor", None) for x in self._trainer.checkpoint_callbacks)

    def advice_on_logging(self) -> str:
        note = " Trainer(barebones=True) turns self.log off, so the step must return its loss."
        return note * self._trainer.barebones

    def logged_names(self) -> Container[str]:
        return self._trainer.callback_metrics

    def modes(self) -> Mapping[str, Mode | None]:
        return logged_modes(self._trainer)

    def _other_callbacks(self) -> list[Any]:
        return [
            other
            for other in internals.callbacks_of(self._trainer)
            if not (isinstance(other, Callback) or is_lightnings(other, *_LEAVE_WEIGHTS_ALONE))
        ]

    def _batches_per_check(self) -> float:
        trainer = self._trainer
        interval, batches = trainer.val_check_batch, trainer.num_training_batches
        if interval is None:  # validation by the clock
            return math.inf
        if (every := trainer.check_val_every_n_epoch) is None or math.isinf(batches):
            return interval
        return every * batches / max(batches // interval, 1)


def logged_modes(trainer: Trainer) -> dict[str, Mode | None]:
    return {name: mode_of_metric(x) for name, x in internals.logged_metric_objects(trainer).items()}
