"""Draws what a model of two features predicts, behind its data."""

from itertools import chain
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.special import expit, softmax
from sklearn.base import is_classifier, is_regressor

from overfit_lightning.curves.arguments import require_choice, require_count
from overfit_lightning.engine.layers import evaluating
from overfit_lightning.report.canvas import COLOURS
from overfit_lightning.runners.data.columns import in_order
from overfit_lightning.scoring.arrays import (
    Floats,
    as_array,
    as_numbers,
    look_like_probabilities,
)

_MOST_CLASSES = 20
_BATCH_ROWS = 4096
_MARGIN = 0.08


def plot_decision_boundary(
    model: Any,
    X: Any,
    y: Any,
    *,
    ax: Axes | None = None,
    title: str | None = None,
    task: Literal["classification", "regression"] | None = None,
    resolution: int = 250,
    legend: bool = True,
) -> Figure:
    """Draw a model's classes, or its values, over the plane of two features.

    A class's colour is deeper where the model is surer, and a line marks where the class changes.

    Args:
        model: A torch module, which is run in eval mode and left as it was; a fitted
            scikit-learn estimator; or a function that takes rows of the same type as ``X``. For
            each row it gives a label, one logit or probability of the second class, a logit or
            probability for each class in sorted order, or a value.
        X: Rows of two features, as the model takes them. A data frame's columns name the axes.
        y: Each row's label or value.
        ax: Where to draw, such as one of several panels. By default, a new figure.
        title: Shown above the picture.
        task: By default an estimator's own. For other models it is regression if ``y`` has
            fractions or more than 20 distinct numbers.
        resolution: The points along each axis at which the model is asked.
        legend: Show the classes' names, or the colour bar.

    Returns:
        The figure. Save it with ``.savefig(path)``.
    """
    require_choice("task", task, "classification", "regression", None)
    require_count("resolution", resolution, minimum=2)
    fitted_on = getattr(model, "feature_names_in_", None)
    X = in_order(X, None if fitted_on is None else list(fitted_on))
    points, targets = as_numbers("X", X), as_array(y).ravel()
    if not len(targets) or points.shape != (len(targets), 2):
        raise ValueError(
            "`X` must be rows of two features and `y` one value for each row. Their shapes are "
            f"{points.shape} and {as_array(y).shape}."
        )
    margins = _MARGIN * np.where(np.ptp(points, 0), np.ptp(points, 0), 1)
    edges = np.linspace(points.min(0) - margins, points.max(0) + margins, resolution)
    mesh = np.meshgrid(*edges.T)
    outputs = _outputs(model, np.stack(mesh, -1).reshape(-1, 2), X)
    if ax is None:
        ax = Figure(figsize=(4.8, 4), dpi=122, layout="constrained").subplots()
    if task == "regression" or (task is None and _predicts_values(model, targets)):
        _draw_values(ax, mesh, outputs, points, targets, legend)
    else:
        classes, probabilities = _class_probabilities(model, outputs, targets)
        _draw_classes(ax, mesh, probabilities, classes, points, targets, legend)
    names = getattr(X, "columns", ("feature 1", "feature 2"))
    ax.set_xlabel(str(names[0]), parse_math=False)
    ax.set_ylabel(str(names[1]), parse_math=False)
    ax.set(xlim=edges[[0, -1], 0], ylim=edges[[0, -1], 1])
    if title is not None:
        ax.set_title(title, loc="left", parse_math=False)
    return ax.figure.figure


def _outputs(model: Any, grid: Floats, like: Any) -> NDArray[Any]:
    """What the model says of each point, as rows by outputs."""
    outputs: Any
    if isinstance(model, torch.nn.Module):
        outputs = _run_module(model, grid)
    elif hasattr(model, "predict"):
        names = getattr(model, "feature_names_in_", None)
        rows = (
            grid if names is None else pd.DataFrame(grid, columns=getattr(like, "columns", names))
        )
        outputs = getattr(model, "predict_proba", model.predict)(rows)
    elif not callable(model):
        raise TypeError(f"`model` must be a module, an estimator or a function, got {model!r}.")
    elif isinstance(like, torch.Tensor):
        with torch.no_grad():
            dtype = like.dtype if like.is_floating_point() else torch.float32
            outputs = model(torch.as_tensor(grid).to(like.device, dtype))
    else:
        is_frame = isinstance(like, pd.DataFrame)
        outputs = model(pd.DataFrame(grid, columns=like.columns) if is_frame else grid)
    outputs = as_array(outputs)
    if outputs.shape[:1] != grid.shape[:1] or outputs.ndim > 2:
        raise ValueError(f"For {len(grid)} rows the model gave outputs of shape {outputs.shape}.")
    return outputs.reshape(len(grid), -1)


def _run_module(module: torch.nn.Module, grid: Floats) -> torch.Tensor:
    tensors = chain(module.parameters(), module.buffers())
    like = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
    with evaluating(module), torch.no_grad():
        batches = torch.as_tensor(grid).to(like).split(_BATCH_ROWS)
        return torch.cat([module(batch).cpu() for batch in batches])


def _predicts_values(model: Any, targets: NDArray[Any]) -> bool:
    if hasattr(model, "__sklearn_tags__") and (is_classifier(model) or is_regressor(model)):
        return is_regressor(model)
    is_numeric = targets.dtype.kind in "iuf"
    return is_numeric and bool((targets % 1).any() or len(np.unique(targets)) > _MOST_CLASSES)


def _class_probabilities(
    model: Any, outputs: NDArray[Any], targets: NDArray[Any]
) -> tuple[NDArray[Any], Floats]:
    classes, count = np.asarray(getattr(model, "classes_", np.unique(targets))), outputs.shape[1]
    if count == 1:
        if len(classes) > 1 and (chosen := outputs == classes).any(1).all():
            return classes, chosen.astype(float)
        scores, count = as_numbers("model(X)", outputs), 2
        second = scores if look_like_probabilities(scores, False) else expit(scores)
        probabilities = np.hstack([1 - second, second])
    else:
        scores = as_numbers("model(X)", outputs)
        probabilities = scores if look_like_probabilities(scores, True) else softmax(scores, 1)
    if len(classes) != count:
        if not np.isin(classes, np.arange(count)).all():
            raise ValueError(
                f"The model's outputs are for {count} classes, and `y` has {len(classes)}. If "
                'they are values, pass task="regression".'
            )
        classes = np.arange(count)
    return classes, probabilities


def _draw_classes(
    ax: Axes,
    mesh: Any,
    probabilities: Floats,
    classes: NDArray[Any],
    points: Floats,
    targets: NDArray[Any],
    legend: bool,
) -> None:
    count = len(classes)
    few = count <= len(COLOURS)
    colours = to_rgba_array(COLOURS) if few else colormaps["turbo"](np.linspace(0, 1, count))
    surface = probabilities.reshape(*mesh[0].shape, count)
    winners, ranked = surface.argmax(-1), np.sort(surface, -1)
    depth = 0.06 + 0.28 * (ranked[..., -1:] - ranked[..., -2:-1])
    ax.pcolormesh(*mesh, 1 - depth * (1 - colours[winners, :3]), rasterized=True)
    for index in np.unique(winners)[:-1]:
        lead = surface[..., index] - np.delete(surface, index, -1).max(-1)
        lead += np.where(winners == index, 1e-9, -1e-9)  # a tree's leaf can be an exact tie
        ax.contour(*mesh, lead, [0], colors="0.15", linewidths=1)
    dots = [
        ax.scatter(*points[targets == label].T, color=colour, **_dot_style(points))
        for label, colour in zip(classes, colours, strict=False)
    ]
    if legend and count <= _MOST_CLASSES:
        key = ax.legend(dots, list(map(str, classes)), edgecolor="0.85", fontsize="small")
        for text in key.get_texts():
            text.set_parse_math(False)


def _draw_values(
    ax: Axes, mesh: Any, outputs: NDArray[Any], points: Floats, targets: NDArray[Any], legend: bool
) -> None:
    if outputs.shape[1] != 1:
        raise ValueError(
            f"Regression needs one value for each row, and the model gave {outputs.shape[1]}. If "
            'they are for classes, pass task="classification".'
        )
    values, truth = as_numbers("model(X)", outputs), as_numbers("y", targets)
    # The data's own scale, so that panels of different models can be compared.
    scale = Normalize(truth.min(), truth.max())
    surface = ax.pcolormesh(*mesh, values.reshape(mesh[0].shape), norm=scale, rasterized=True)
    ax.scatter(points[:, 0], points[:, 1], c=truth, norm=scale, **_dot_style(points))
    if legend:
        ax.figure.colorbar(surface, ax=ax)


def _dot_style(points: Floats) -> dict[str, Any]:
    return {
        "s": np.clip(5000 / len(points), 4, 22),
        "edgecolors": "white",
        "linewidths": 0.4,
        "zorder": 3,
    }
