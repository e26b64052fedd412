"""Pictures of studies that train many models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from overfit_lightning.curves.names import stem
from overfit_lightning.report.canvas import HELD_OUT, TRAIN, chart

_LONGEST_LABEL = 60

# A mean, and the two ends of its interval.
Band = Sequence[Any]


def plot_folds(metric: str, train: np.ndarray, held_out: np.ndarray, estimate: Band) -> Figure:
    mean, low, high = estimate
    figure, axes = _chart(f"Held out: {mean:.4g} ({low:.4g} to {high:.4g})", "fold", stem(metric))
    folds = np.arange(len(held_out))
    axes.axhspan(low, high, color=HELD_OUT, alpha=0.12, lw=0, label="95% interval of the mean")
    axes.axhline(mean, color=HELD_OUT, lw=1)
    axes.vlines(folds, train, held_out, color="0.8", zorder=1)
    axes.plot(folds, train, "s", color=TRAIN, label="training")
    axes.plot(folds, held_out, "o", color=HELD_OUT, label="held out")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _with_legend(figure)


def plot_settings(
    metric: str, labels: list[str], table: Any, is_winner: np.ndarray, corrected: Band
) -> Figure:
    """``table`` has the columns of a search's results."""
    figure, axes = _chart("Settings, the best first", stem(metric), "", rows=len(labels))
    places, mean = np.arange(len(labels)), table["mean"].to_numpy()
    # The interval of two folds is so wide that it would hide the others.
    is_complete = table["status"] == "complete"
    margins = [x.where(is_complete) for x in (mean - table["low"], table["high"] - mean)]
    axes.errorbar(mean, places, None, margins, "o", color=HELD_OUT, label="held out, 95%")
    axes.plot(table["train"], places, "s", color=TRAIN, label="training")
    axes.plot(mean[is_winner], places[is_winner], "k*", markersize=12, label="winner", zorder=3)
    axes.axvline(corrected[0], color="0.3", ls=":", lw=1, label="winner, corrected")
    notes = ["" if status == "complete" else f" ({status})" for status in table["status"]]
    _name_rows(axes, [label + note for label, note in zip(labels, notes, strict=True)])
    return _with_legend(figure)


def plot_curve(
    title: str,
    axis: str,
    values: Sequence[Any],
    metric: str,
    bands: Mapping[str, Band],
    *,
    marked: tuple[int, str] | None = None,
    baseline: tuple[float, str] | None = None,
) -> Figure:
    """The last of ``bands`` is drawn as held out, and the point ``marked`` lies on it."""
    figure, axes = _chart(title, axis, stem(metric))
    positions = _place(axes, values)
    order = np.argsort(positions)
    styles = [(TRAIN, "s"), (HELD_OUT, "o")][-len(bands) :]
    for (label, band), (colour, marker) in zip(bands.items(), styles, strict=True):
        mean, low, high = (np.asarray(side, float)[order] for side in band)
        axes.fill_between(positions[order], low, high, color=colour, alpha=0.15, lw=0)
        size = 5 if len(values) <= 25 else 0
        axes.plot(positions[order], mean, color=colour, marker=marker, ms=size, label=label)
    if marked is not None:
        score = np.asarray(band[0])[marked[0]]
        axes.plot(positions[marked[0]], score, "k*", markersize=13, label=marked[1])
    if baseline is not None:
        (level, label), (bottom, top) = baseline, axes.get_ylim()
        if 2 * bottom - top < level < 2 * top - bottom:
            axes.axhline(level, color="0.4", ls="--", lw=1, label=label)
        else:  # so far off that drawing it would flatten the curves
            axes.plot([], [], " ", label=f"{label}: {level:.3g}")
    return _with_legend(figure)


def plot_bars(
    title: str, axis: str, labels: Sequence[str], values: Sequence[float], stressed: Sequence[bool]
) -> Figure:
    figure, axes = _chart(title, axis, "", rows=len(labels))
    colours = [HELD_OUT if is_stressed else "0.7" for is_stressed in stressed]
    axes.bar_label(axes.barh(range(len(labels)), values, color=colours), fmt="%.3g", padding=3)
    axes.margins(x=0.15)
    _name_rows(axes, labels)
    return figure


def _chart(title: str, across: str, up: str, rows: int = 0) -> tuple[Figure, Axes]:
    height = 1.5 + 0.26 * rows if rows else 4.0
    return chart(title, across, up, (6.4, max(height, 2.4)))


def _with_legend(figure: Figure) -> Figure:
    legend = figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _name_rows(axes: Axes, labels: Sequence[str]) -> None:
    short = [x if len(x) <= _LONGEST_LABEL else f"{x[: _LONGEST_LABEL - 3]}..." for x in labels]
    axes.set_yticks(range(len(labels)), short, parse_math=False, fontsize="small")
    axes.set_ylim(len(labels) - 0.4, -0.6)


def _place(axes: Axes, values: Sequence[Any]) -> np.ndarray:
    """Numbers by their size, on a log scale if they span one; anything else evenly."""
    if all(isinstance(x, int | float | np.number) and not isinstance(x, bool) for x in values):
        numbers = np.array(values, float)
        steps = np.diff(np.unique(numbers))
        if not len(steps) or steps.max() < 4 * steps.min():
            is_whole = not (numbers % 1).any()
            axes.xaxis.set_major_locator(MaxNLocator(integer=is_whole, steps=(1, 2, 5, 10)))
            return numbers
        if numbers.min() > 0:
            axes.set_xscale("log")
            if len(numbers) <= 12:
                axes.set_xticks(numbers, [f"{x:.4g}" for x in numbers])
                axes.set_xticks([], minor=True)
            return numbers
        positions, labels = np.argsort(np.argsort(numbers)), [f"{x:.3g}" for x in numbers]
    else:
        positions, labels = np.arange(len(values)), [getattr(x, "__name__", str(x)) for x in values]
    axes.set_xticks(positions, labels, parse_math=False)
    return positions
