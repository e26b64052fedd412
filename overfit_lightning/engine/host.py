"""What the engine needs from a training loop."""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overfit_lightning.curves.names import Mode
from overfit_lightning.curves.plan import Plan
from overfit_lightning.engine.run_length import RunLength


class Output(Protocol):
    """Where messages and charts go. Every rank calls it, and only the first writes."""

    def say(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def write_scalars(self, scalars: dict[str, float]) -> None: ...

    def publish(self, scalars: dict[str, float]) -> None:
        """Offer values to the loop's other listeners, on every rank."""

    @property
    def has_dashboard(self) -> bool:
        """Whether the next three have anywhere to write."""

    def write_layout(self, metrics: Iterable[str]) -> None: ...

    def write_text(self, tag: str, text: str) -> None: ...

    def write_curves(self, tag: str, draw: Callable[[], Any]) -> None: ...


class Steps(Protocol):
    """The user's data and steps, for passes that the loop does not make itself."""

    @property
    def train_loader(self) -> Any: ...

    @property
    def validation_loaders(self) -> list[Any]: ...

    @property
    def validation_batches(self) -> list[float]:
        """How many batches validation takes from each loader."""

    @property
    def has_pure_training_step(self) -> bool:
        """Whether the training step only computes a loss, and leaves the update to the loop."""

    @property
    def has_validation_end(self) -> bool:
        """Whether the user's code may compute metrics after the last validation batch."""

    def obstacle(self) -> str | None:
        """Why no pass can be made, if none can."""

    def reachable(self) -> list[Any]:
        """The objects that the steps can reach through the loop."""

    def redirected(
        self, log: Callable[..., None], offered: dict[str, Tensor]
    ) -> AbstractContextManager[None]:
        """Within this, steps log to ``log``, and find ``offered`` among the latest metrics."""

    def undistributed(self) -> AbstractContextManager[None]:
        """Within this, steps go past any wrapper that synchronises the model."""

    def precision(self) -> AbstractContextManager[None]: ...

    def row_sampler(self, sampler: Any) -> Any:
        """The user's own sampler, from inside any that shards it."""

    def prepare(self, batch: Any, loader: int) -> Any:
        """A batch from a loader, as a step would get it."""

    def pretend_to_train(self) -> None:
        """For the rest of a redirected pass, have the user's code find training under way."""

    def start_validation(self) -> None: ...

    def validation_step(self, batch: Any, index: int, loader: int) -> Any: ...

    def end_validation_batch(self, output: Any, batch: Any, index: int, loader: int) -> None: ...

    def end_validation(self) -> None: ...

    def training_step(self, batch: Any, index: int, loader: int) -> Any: ...


class Host(Protocol):
    """One fit, as the engine sees it."""

    @property
    def output(self) -> Output: ...

    @property
    def steps(self) -> Steps: ...

    @property
    def model(self) -> nn.Module: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def optimizers(self) -> list[Optimizer]: ...

    @property
    def scaler(self) -> torch.amp.GradScaler | None: ...

    @property
    def world_size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def steps_done(self) -> int:
        """Optimiser steps so far; where the user's code makes them, batches."""

    @property
    def global_step(self) -> int:
        """The step that labels a check."""

    @property
    def interrupted(self) -> bool: ...

    @property
    def weights_hidden_by(self) -> str | None:
        """The name of a strategy that keeps the weights in flat shards, out of the model."""

    def run_length(self) -> RunLength: ...

    def plans(self) -> list[Plan]:
        """The plans that the fit may be following, the likeliest first. The last has no rates."""

    def learning_rate(self) -> Tensor | float:
        """The one that the plans speak of, or NaN."""

    def stopped_on(self) -> str | None:
        """The metric for which a stopper of the loop's own has ended the fit, if one has."""

    def plateau_schedulers(self) -> list[tuple[Any, str | None]]:
        """Each ``ReduceLROnPlateau``, and the metric that it is given, if that is known."""

    def may_stop(self, *, is_at_start: bool = False) -> bool:
        """Whether the run has reached its least length."""

    def is_validation_due(self) -> bool:
        """Whether one follows the training batch that has just ended."""

    def may_swap_after_scoring(self) -> bool:
        """Whether other code could change the weights between validation and its result."""

    def ranks_checkpoints(self) -> bool:
        """Whether the loop keeps a best checkpoint of its own choosing."""

    def advice_on_logging(self) -> str:
        """Words to add to the error for a metric that is missing."""

    def logged_names(self) -> Container[str]:
        """All that have a value, whether or not from a validation."""

    def modes(self) -> Mapping[str, Mode | None]:
        """Which way is better, for the logged names whose metric objects say."""
