"""Splits the loss of models trained on different samples into bias and variance."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from scipy.stats import mode

from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.scoring.arrays import (
    Floats,
    are_distributions,
    are_probabilities,
    as_array,
    as_numbers,
    log_of,
)

Loss = Literal["squared_error", "cross_entropy", "zero_one"]


@dataclass(frozen=True, eq=False)
class Decomposition:
    """One value per row in each field, with ``loss = bias + net_variance``.

    Attributes:
        loss: The members' mean loss.
        bias: The loss of the members' central prediction. It includes the noise in the targets.
        variance: How far the members lie from that prediction.
        net_variance: What variance adds to the loss. It is ``variance`` itself, but for 0-1 loss:
            there, straying from a wrong vote to the right class lowers the loss.
    """

    loss: Floats
    bias: Floats
    variance: Floats
    net_variance: Floats


def decompose(predictions: Any, targets: Any, loss: Loss) -> Decomposition:
    """The bias and variance of each row.

    The central prediction is the mean for squared error, the normalised geometric mean for
    cross-entropy (Yang et al. 2020), and the commonest class for 0-1 loss (Domingos 2000).

    Args:
        predictions: Members first, then rows. With the targets' shape after the first axis, they
            are values, labels, or probabilities that a target of 0 or 1 is 1. With one more axis
            they are class probabilities, and the targets index that axis.
        targets: One per row, or rows by outputs. Outputs are averaged.
        loss: ``"squared_error"``, ``"cross_entropy"`` or ``"zero_one"``.
    """
    require_choice("loss", loss, *_TERMS)
    predictions, targets = as_array(predictions), as_array(targets)
    if targets.ndim == 2 and targets.shape[1] == 1:
        targets = targets[:, 0]
    if predictions.shape[1:] == (*targets.shape, 1):
        predictions = predictions[..., 0]
    by_class = loss != "squared_error" and predictions.shape[1:-1] == targets.shape
    if not (
        targets.ndim and predictions.size and (by_class or predictions.shape[1:] == targets.shape)
    ):
        raise ValueError(
            f"`predictions` must be members by rows (by classes or outputs), got shape "
            f"{predictions.shape} for targets of shape {targets.shape}."
        )
    terms = _TERMS[loss](predictions, targets)
    return Decomposition(*(term.reshape(len(targets), -1).mean(1) for term in terms))


def _squared_error(predictions: NDArray[Any], targets: NDArray[Any]) -> tuple[Floats, ...]:
    values, truth = as_numbers("predictions", predictions), as_numbers("targets", targets)
    variance = values.var(0)
    return np.square(values - truth).mean(0), np.square(values.mean(0) - truth), variance, variance


def _cross_entropy(predictions: NDArray[Any], targets: NDArray[Any]) -> tuple[Floats, ...]:
    probabilities = as_numbers("predictions", predictions)
    if probabilities.ndim == targets.ndim + 1:
        probabilities = np.stack([1 - probabilities, probabilities], -1)
    if not are_distributions(probabilities):
        raise ValueError("Cross-entropy needs probabilities. Apply softmax or sigmoid to logits.")
    index = _class_index(targets, probabilities.shape[-1])[..., None]
    members = log_softmax(log_of(probabilities), -1).mean(0)
    centre = log_softmax(members, -1)
    loss, bias = (-np.take_along_axis(x, index, -1)[..., 0] for x in (members, centre))
    variance = np.maximum((np.exp(centre) * (centre - members)).sum(-1), 0)
    return loss, bias, variance, variance


def _zero_one(predictions: NDArray[Any], targets: NDArray[Any]) -> tuple[Floats, ...]:
    if predictions.ndim == targets.ndim + 2:
        targets = _class_index(targets, predictions.shape[-1])
        predictions = as_numbers("predictions", predictions).argmax(-1)
    elif predictions.dtype.kind == "f" and (as_numbers("predictions", predictions) % 1).any():
        if not are_probabilities(predictions):
            raise ValueError("0-1 loss needs labels or probabilities. Apply sigmoid to logits.")
        targets, predictions = _class_index(targets, 2), predictions > 0.5
    labels, codes = np.unique(predictions, return_inverse=True)
    vote = labels[mode(codes.reshape(predictions.shape), axis=0).mode]
    loss, bias = (predictions != targets).mean(0), (vote != targets).astype(np.float64)
    return loss, bias, (predictions != vote).mean(0), loss - bias


def _class_index(targets: NDArray[Any], classes: int) -> NDArray[np.intp]:
    if len(strays := targets[~np.isin(targets, np.arange(classes))]):
        raise ValueError(
            f"`targets` must be class indices from 0 to {classes - 1}, got {strays.tolist()[0]!r}."
        )
    return targets.astype(np.intp)


_TERMS = {"squared_error": _squared_error, "cross_entropy": _cross_entropy, "zero_one": _zero_one}
