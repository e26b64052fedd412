"""Collects a classifier's outputs and labels while its own ``validation_step`` runs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torch.utils.hooks import RemovableHandle

from overfit_lightning.curves.names import LABEL_KEYS
from overfit_lightning.engine import ranks
from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.measure.extra_pass import ExtraPass
from overfit_lightning.engine.measure.step_values import rows_in
from overfit_lightning.engine.regularizers.batch_edit import Key, guess_key, items_of
from overfit_lightning.hosts import internals
from overfit_lightning.hosts.namespaces import overrides
from overfit_lightning.hosts.trainer_host import TrainerHost
from overfit_lightning.scoring.arrays import as_array

Predict = Callable[[LightningModule, Any], Any]
Columns = dict[str, NDArray[Any]]

MAX_SCORES = 2**27
_IGNORE_INDEX = -100
_SCORE_KEYS = ("logits", "probs", "probabilities", "scores")
_ADVICE = (
    "Pass predict=, a function of the module and a batch that returns (scores, labels), with the "
    "scores as rows by classes."
)


class ValidationOutputs:
    """One pass's rows. Call ``listen`` before each step and ``add`` after it.

    What the step gets from the module's ``forward`` is overheard, which costs no second pass and
    keeps whatever the step did to the inputs.
    """

    def __init__(self, loader_index: int, predict: Predict | None, keys: dict[str, Key]) -> None:
        self._loader_index, self._predict, self._keys = loader_index, predict, keys
        self._batches: list[Columns] = []
        self._heard: list[Tensor | None] = []
        self._hook: RemovableHandle | None = None
        self._size = 0

    def listen(self, module: LightningModule, is_the_step: Callable[[], bool]) -> None:
        def hear(_module: nn.Module, _inputs: Any, output: Any) -> None:
            if is_the_step():
                scores = _scores_in(output)
                self._heard.append(None if scores is None else scores.detach().clone())

        if self._predict is None and (network := _network_of(module)) is not None:
            self._hook = network.register_forward_hook(torch.compiler.disable(hear))

    def stop_listening(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    def add(self, trainer: Trainer, module: LightningModule, batch: Any, returned: Any) -> None:
        self.stop_listening()
        heard, self._heard = self._heard, []
        scores, labels = _agreed(heard), None
        if scores is None and self._predict is None and isinstance(returned, Mapping):
            scores = _scores_in(returned)
        if scores is None:
            with (
                private_randomness(trainer.strategy.root_device),
                trainer.precision_plugin.val_step_context(),
            ):
                scores = (self._predict or _forward)(module, batch)
            if isinstance(scores, tuple):
                scores, labels = scores
        columns = {"y_score": scores, "y_true": _labels_in(batch) if labels is None else labels}
        columns |= {name: _item(batch, name, key) for name, key in self._keys.items()}
        self._keep(
            {name: np.array(as_array(x), ndmin=1) for name, x in columns.items()}, batch, trainer
        )

    def validate(self, trainer: Trainer, module: LightningModule) -> None:
        """Make a pass outside Lightning's loop, which leaves no trace on the module or the logs."""
        host = TrainerHost(trainer)

        def validation_step(batch: Any, index: int, loader: int) -> Any:
            if loader != self._loader_index:
                return None
            self.listen(module, lambda: True)
            returned = host.steps.validation_step(batch, index, loader)
            self.add(trainer, module, batch, returned)
            return returned

        self.loader(trainer)
        try:
            ExtraPass(host).score_validation(step=validation_step)
        finally:
            self.stop_listening()

    def loader(self, trainer: Trainer) -> Any:
        loaders = internals.validation_loaders(trainer)
        if self._loader_index >= len(loaders):
            raise ValueError(
                f"`dataloader_idx` is {self._loader_index}, and there are {len(loaders)} "
                "validation loaders."
            )
        return loaders[self._loader_index]

    def gather(self, trainer: Trainer) -> Columns | None:
        """The rows of all ranks, each once. All ranks must call this together."""
        shares = [
            _joined(share) for share in ranks.gather(TrainerHost(trainer), self._batches) if share
        ]
        if not shares:
            return None
        columns, sampler = _joined(shares), getattr(self.loader(trainer), "sampler", None)
        lengths = {len(share["y_score"]) for share in shares}
        if isinstance(sampler, DistributedSampler) and lengths == {len(sampler)}:
            # It deals the rows in turn, and repeats some to give every rank as many.
            order = np.arange(len(columns["y_score"])).reshape(len(shares), -1).T.ravel()
            order = order[: len(sampler.dataset)]  # type: ignore[arg-type]
            columns = {name: values[order] for name, values in columns.items()}
        if ((batches := columns.pop("batch")) >= 0).any():
            columns.setdefault("groups", batches)
        labelled = np.column_stack([columns["y_true"] != _IGNORE_INDEX]).any(1)
        return {name: values[labelled] for name, values in columns.items()}

    def _keep(self, columns: Columns, batch: Any, trainer: Trainer) -> None:
        scores, labels = columns["y_score"], columns["y_true"]
        if scores.ndim > 2 or labels.ndim > 2 or len(scores) != len(labels):
            raise ValueError(
                f"ThresholdTuner found scores of shape {scores.shape} and labels of shape "
                f"{labels.shape}. {_ADVICE}"
            )
        self._size += scores.size
        if self._size > MAX_SCORES:
            raise ValueError(
                f"ThresholdTuner keeps at most {MAX_SCORES:,} scores of a validation. Have "
                "predict= return a sample of each batch's rows."
            )
        # Pixels of one image, or tokens of one text, must stay on one side of a fold.
        number = len(self._batches) * trainer.world_size + trainer.global_rank
        columns["batch"] = np.full(len(scores), number if len(scores) > rows_in(batch) else -1)
        self._batches.append(columns)


def _network_of(module: LightningModule) -> nn.Module | None:
    """The module if it has a ``forward``, or else its only part with parameters."""
    if overrides(module, "forward"):
        return module
    parts = [part for part in module.children() if next(part.parameters(), None) is not None]
    return parts[0] if len(parts) == 1 else None


def _agreed(heard: list[Tensor | None]) -> Tensor | None:
    """A step that asks about several views of a batch leaves it open which one counts."""
    if not heard or (first := heard[0]) is None:
        return None
    return first if all(x is not None and torch.equal(x, first) for x in heard[1:]) else None


def _forward(module: LightningModule, batch: Any) -> Tensor:
    items, network = items_of(batch), _network_of(module)
    if network is None or (key := guess_key(items)) is None:
        raise ValueError(f"ThresholdTuner cannot tell how to run this module on a batch. {_ADVICE}")
    try:
        output = network(items[key])
    except Exception as error:
        error.add_note(f"ThresholdTuner ran the module on item {key!r} of a batch. {_ADVICE}")
        raise
    if (scores := _scores_in(output)) is None:
        raise ValueError(
            f"ThresholdTuner finds no scores in the {type(output).__name__} that the module "
            f"returns. {_ADVICE}"
        )
    return scores


def _scores_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = next((output[key] for key in _SCORE_KEYS if key in output), None)
    output = getattr(output, "logits", output)
    return output if isinstance(output, Tensor) and output.is_floating_point() else None


def _labels_in(batch: Any) -> Any:
    items = items_of(batch)
    keys = [1] if 1 in items else [key for key in items if str(key).lower() in LABEL_KEYS]
    if len(keys) != 1:
        raise ValueError(
            f"ThresholdTuner cannot find the labels in a {type(batch).__name__} batch with items "
            f"{list(items)}. {_ADVICE}"
        )
    return items[keys[0]]


def _item(batch: Any, name: str, key: Key) -> Any:
    if key not in (items := items_of(batch)):
        raise ValueError(f"`{name}` must name an item of the batch, {list(items)}, got {key!r}.")
    return items[key]


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
