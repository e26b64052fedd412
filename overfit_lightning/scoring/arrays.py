"""Users' labels and scores as NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]


def as_array(values: Any) -> NDArray[Any]:
    """A list, array, pandas object or tensor, on any device, as an array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy has no bfloat16.
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    elif isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [as_array(item) for item in values]
    return np.asarray(values)


def as_numbers(name: str, values: Any) -> Floats:
    """Like :func:`as_array`, for values that must all be finite numbers."""
    try:
        numbers = as_array(values).astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be an array of numbers: {error}") from None
    if bad := np.count_nonzero(~np.isfinite(numbers)):
        raise ValueError(f"`{name}` must be finite, and {bad} of its values are NaN or infinite.")
    return numbers


def are_probabilities(scores: Floats) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def are_distributions(scores: Floats) -> bool:
    """Whether the last axis holds class probabilities, to within half precision."""
    return are_probabilities(scores) and bool(np.abs(scores.sum(-1) - 1).max() < 0.02)


def look_like_probabilities(scores: Floats, sum_to_one: bool) -> bool:
    """Scores that do not are taken for logits."""
    return are_distributions(scores) if sum_to_one else are_probabilities(scores)


def log_of(probabilities: Floats) -> Floats:
    """Bounded as in scikit-learn's ``log_loss``, since trees give probabilities of 0."""
    return np.log(np.maximum(probabilities, np.finfo(np.float64).eps))


def ratio(numerator: Any, denominator: Any) -> Floats:
    """The quotient, and 0 where the denominator is 0."""
    shape = np.broadcast_shapes(np.shape(numerator), np.shape(denominator))
    return np.divide(numerator, denominator, out=np.zeros(shape), where=denominator != 0)
