"""The base of callbacks that change training batches on their way to ``training_step``."""

from abc import abstractmethod
from collections.abc import Mapping, MutableMapping
from copy import copy
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from overfit_lightning.callbacks import run_length
from overfit_lightning.callbacks.base import StatelessCallback, callbacks_like
from overfit_lightning.callbacks.run_length import Interval
from overfit_lightning.curves.arguments import require_choice, require_number
from overfit_lightning.curves.schedules import ScheduleLike, as_schedule

Key = int | str

_INPUT_KEYS = (
    *("x", "image", "images", "img", "pixel_values", "input", "inputs", "input_values"),
    *("features", "data"),
)


class BatchEditor(StatelessCallback):
    """Edits a copy of each training batch, in the order of the Trainer's callbacks.

    Lightning ignores what its batch hooks return, and editing in place would corrupt a dataset
    that serves views. So the strategy's ``training_step`` is wrapped for the length of the fit.
    """

    def __init__(self, p: ScheduleLike, key: Key | None, interval: Interval) -> None:
        require_choice("interval", interval, "epoch", "step")
        self.p, self.key, self.interval = as_schedule(p, "p"), key, interval
        for value in self.p.landmarks():
            require_number("p", value, high=1)
        self._total: int | None = None
        super().__init__(verbose=False)

    @abstractmethod
    def _edit(self, batch: Any, p: float) -> Any:
        """A new batch in which each row has been edited with probability ``p``."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_param_in_hook_signature(pl_module.training_step, "dataloader_iter", explicit=True):
            raise ValueError(f"{type(self).__name__} cannot reach batches that the step fetches.")
        self._total = run_length.planned(trainer, self.interval)
        self._probability(trainer, pl_module)
        editors = callbacks_like(trainer, BatchEditor)
        if editors[0] is not self:
            return
        strategy, step = trainer.strategy, trainer.strategy.training_step

        def edited_step(batch: Any, *arguments: Any, **options: Any) -> Any:
            for editor in editors:
                if p := editor._probability(trainer, pl_module):
                    batch = editor._edit(batch, p)
            return step(batch, *arguments, **options)

        self._patch(strategy, "training_step", edited_step)

    def _probability(self, trainer: Trainer, module: LightningModule) -> float:
        p = self.p(run_length.count(trainer, module, self.interval), self._total) or 0.0
        if not 0 <= p <= 1:
            require_number("p", p, high=1)
        return p

    def _inputs(self, batch: Any) -> tuple[Key | None, Tensor]:
        """Where the inputs are in the batch, and the inputs."""
        if isinstance(batch, Tensor) and self.key is None:
            return None, batch
        items = items_of(batch)
        key = self.key if self.key is not None else guess_key(items)
        if key is None or not isinstance(items.get(key), Tensor):
            tensors = [key for key, item in items.items() if isinstance(item, Tensor)]
            problem = "which are the inputs" if self.key is None else f"a tensor at {self.key!r}"
            raise ValueError(
                f"{type(self).__name__} cannot find {problem} in a {type(batch).__name__} batch "
                f"with tensors at {tensors}. Name one with key=."
            )
        return key, items[key]


def items_of(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    return dict(enumerate(batch)) if isinstance(batch, list | tuple) else {}


def with_items(batch: Any, changes: dict[Any, Any]) -> Any:
    """A batch of the same type with some items replaced. The key ``None`` is the whole batch."""
    if None in changes:
        return changes[None]
    if isinstance(batch, MutableMapping | list):
        edited = copy(batch)
        for key, item in changes.items():
            edited[key] = item
        return edited
    items = items_of(batch) | changes
    if isinstance(batch, Mapping):
        return items
    return getattr(batch, "_make", type(batch))(items.values())


def rows_chosen(like: Tensor, p: float) -> Tensor:
    """A mask that picks each row with probability ``p``, shaped to broadcast against them."""
    return torch.rand(len(like), *[1] * (like.ndim - 1), device=like.device) < p


def guess_key(items: dict[Any, Any]) -> Key | None:
    if 0 in items:
        return 0
    named = [key for key in items if str(key).lower() in _INPUT_KEYS]
    floating = [key for key, x in items.items() if isinstance(x, Tensor) and x.is_floating_point()]
    targets = ("y", "label", "labels", "target", "targets", "attention_mask", "mask", "weight")
    candidates = named or [key for key in floating if str(key).lower() not in targets]
    return candidates[0] if len(candidates) == 1 else None
