"""The outputs of a fitted model on some rows."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing
from torch import Tensor, nn
from torch.utils.data import RandomSampler, WeightedRandomSampler

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.layers import evaluating
from overfit_lightning.hosts.internals import attach_data, attached, prepared_batch
from overfit_lightning.hosts.namespaces import overrides
from overfit_lightning.runners.data.conversion import as_array, inputs_taken, split_item
from overfit_lightning.runners.data.factories import opened
from overfit_lightning.runners.job import Job, Outcome, Rows
from overfit_lightning.runners.outputs import watch_last_layer
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.sklearn_runner import class_probabilities, estimator_rows
from overfit_lightning.runners.trainer_runner import make_trainer, quiet_lightning

Predict = Callable[[Any, Any], Any]
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


def forward_on_inputs(model: Any, batch: Any) -> Tensor:
    """``model(x)`` on a batch's first item or items, or ``model(**batch)`` without its labels."""
    inputs = split_item(batch)[0]
    if isinstance(inputs, Mapping):
        return output_tensor(model(*inputs.values()) if len(inputs) == 1 else model(**inputs))
    if isinstance(batch, list | tuple) and (count := inputs_taken(model)) > 1:
        return output_tensor(
            model(*(inputs if isinstance(inputs, list | tuple) else batch[:count]))
        )
    return output_tensor(model(inputs))


def output_tensor(output: Any) -> Tensor:
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if not isinstance(output, Tensor):
        raise TypeError(f"the model returns a {type(output).__name__}, not a tensor")
    return output


def predict_rows(
    setup: Setup, job: Job, outcome: Outcome, rows: Rows, part: str = ""
) -> tuple[np.ndarray, bool]:
    """The outputs, and whether they are unbounded.

    ``outcome.model`` must be at hand. ``setup.predict`` takes it, and a batch or ``X``.
    """
    model, job = outcome.model, replace(job, targets=None)
    device, predict = setup.device, setup.predict
    if not isinstance(model, nn.Module):
        inputs = estimator_rows(setup.data_of(part), job, model, rows, scoring=True)[0]
        if predict is not None:
            return as_array(predict(model, inputs)), False
        classes = np.unique(setup.data.arrays[1]) if is_classifier(model) else None
        return estimator_outputs(model, inputs, classes), False
    datamodule = None
    with private_randomness(device):
        if setup.data.factory is None:
            loader = setup.score_loader(job, rows, part)
        else:
            train = setup.fit_rows(job, outcome.validated)[0]
            datamodule, _, loader = opened(setup, job, model, train, rows)
            if isinstance(getattr(loader, "sampler", None), RandomSampler | WeightedRandomSampler):
                raise ValueError("Predictions need a val_dataloader that does not shuffle.")
        options = setup.trainer_options(job)
        try:
            batches, is_linear = _outputs(model, loader, datamodule, options, device, predict)
        except Exception as error:
            if predict is not None:
                raise
            raise ValueError(
                f"The model cannot predict from a batch's first item ({error}). Pass "
                "predict=lambda model, batch: ..."
            ) from error
    # squeeze() takes the rows' dimension from a batch of one.
    batches = [x if x.ndim == max(b.ndim for b in batches[:2]) else x[None] for x in batches]
    if len({x.shape[1:] for x in batches}) > 1 or sum(map(len, batches)) != len(rows):
        raise ValueError(
            f"The model must give one prediction of one shape for each of {len(rows)} rows, and "
            f"its batches gave {', '.join(str(x.shape) for x in batches[:3])}."
        )
    return np.concatenate(batches), is_linear


def estimator_outputs(estimator: Any, inputs: Any, classes: np.ndarray | None) -> np.ndarray:
    if classes is None:
        return np.asarray(estimator.predict(inputs))
    if np.ndim(estimator.predict(_safe_indexing(inputs, [0]))) == 1:
        return class_probabilities(estimator, inputs, classes)
    # Several labels, with a matrix or else a list of one for each.
    chances = getattr(estimator, "predict_proba", estimator.predict)(inputs)
    if not isinstance(chances, list):
        return np.asarray(chances, float)
    pairs = zip(chances, estimator.classes_, strict=True)
    return np.stack([own[:, known == 1].sum(1) for own, known in pairs], 1)


def _outputs(
    model: Any,
    loader: Iterable[Any],
    datamodule: Any,
    options: dict[str, Any],
    device: torch.device,
    predict: Predict | None,
) -> tuple[list[np.ndarray], bool]:
    predict, home = predict or forward_on_inputs, model.device
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(evaluating(model))
        stack.callback(model.to, home)
        model.to(device)
        if datamodule is None and "precision" not in options and not _has_transfer_hooks(model):
            batches = (move_data_to_device(batch, device) for batch in loader)
        else:
            batches = _as_a_trainer_would(model, loader, datamodule, options, device, stack)
        first, is_linear = watch_last_layer(partial(predict, model, next(batches)))
        return [as_array(first), *(as_array(predict(model, x)) for x in batches)], is_linear


def _as_a_trainer_would(
    model: Any, loader: Any, datamodule: Any, options: dict[str, Any], device: Any, stack: ExitStack
) -> Any:
    """Transfer hooks often scale the inputs, and ask the Trainer whether it is training."""
    with quiet_lightning():
        trainer: Any = make_trainer(model, options | {"callbacks": [], "logger": False}, device)
    trainer.strategy.connect(model)
    attach_data(trainer, model, loader, datamodule)
    trainer.validating, model.trainer = True, None
    stack.enter_context(attached(model, trainer))
    stack.enter_context(trainer.precision_plugin.val_step_context())
    for batch in loader:
        yield prepared_batch(trainer, batch)


def _has_transfer_hooks(model: Any) -> bool:
    return any(overrides(model, hook) for hook in _TRANSFER_HOOKS)
