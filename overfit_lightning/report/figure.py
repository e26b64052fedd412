"""The picture of a run: both curves, the gap between them and the best check."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from overfit_lightning.curves.diagnosis import Diagnosis, diagnose
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import stem

_TRAIN_COLOUR, _VAL_COLOUR = "#0072b2", "#d55e00"
_TRAIN_LABELS = {
    "clean": "training (eval mode)",
    "running": "training (running mean)",
    "recorded": "training",
}


def plot_history(history: History, diagnosis: Diagnosis | None = None) -> Figure:
    """Draw a run, titled with its verdict. Save the result with ``.savefig(path)``."""
    verdict = (diagnosis or diagnose(history)).verdict.replace("_", " ")
    unit, positions = _axis(history)
    figure = Figure(figsize=(5.4, 3.6), dpi=122)
    figure.subplots_adjust(left=0.14, right=0.97, bottom=0.14, top=0.91)
    axes = figure.subplots()
    marker = "." if len(history) < 30 else None
    if np.isfinite(history.train).any():
        label = _TRAIN_LABELS[history.train_source]
        axes.plot(positions, history.train, color=_TRAIN_COLOUR, marker=marker, label=label)
        axes.fill_between(positions, history.train, history.val, color="0.93", label="gap")
    axes.plot(positions, history.val, color=_VAL_COLOUR, marker=marker, label="validation")
    if (best := history.best_index) is not None:
        label = f"best: {history.val[best]:.4g} at {history.locate(best)}"
        axes.axvline(positions[best], color="0.3", linestyle=":", linewidth=1)
        axes.plot(positions[best], history.val[best], "k*", markersize=11, label=label)
    axes.set_title(f"Verdict: {verdict}", loc="left", y=1.0)
    axes.set_xlabel(unit)
    axes.set_ylabel(stem(history.name), parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(edgecolor="0.85")
    return figure


def _axis(history: History) -> tuple[str, list[int]]:
    for unit, positions in (("epoch", history.epochs), ("step", history.steps)):
        if positions and len(set(positions)) == len(positions):
            return unit, positions
    return "validation check", list(range(len(history)))
