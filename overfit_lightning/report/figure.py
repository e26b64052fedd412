"""Pictures of runs: both curves, the gap between them and the best check."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from overfit_lightning.curves.diagnosis import Diagnosis, diagnose
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import stem
from overfit_lightning.report.canvas import COLOURS, HELD_OUT, TRAIN, chart

_RUN_COLOURS = (HELD_OUT, TRAIN, *COLOURS[2:])
MOST_COMPARED = len(_RUN_COLOURS)
_TRAIN_LABELS = {
    "clean": "training (eval mode)",
    "running": "training (running mean)",
    "recorded": "training",
}
# More points than a chart has pixels would only make its file large.
_MOST_DRAWN = 1500
# Beyond this multiple of the best value, a peak would flatten the rest of a linear chart.
_TALL = 10
# Axis arithmetic overflows near the largest float, which a diverging loss can reach.
_LARGEST_DRAWN = 1e100


def plot_history(
    history: History, diagnosis: Diagnosis | None = None, *, stop_index: int | None = None
) -> Figure:
    """Draw a run, titled with its verdict. Save the result with ``.savefig(path)``.

    ``stop_index``, such as :func:`replay` gives, marks where a stopper would have ended the run.
    """
    verdict = (diagnosis or diagnose(history)).verdict.replace("_", " ")
    unit, (positions,) = _axis([history])
    figure, axes = _frame(unit, [history])
    drawn = _drawn(history)
    train, val = (_values(side)[drawn] for side in (history.train, history.val))
    marker = "." if len(history) < 30 else None
    if (known := np.isfinite(train)).any():
        at, label = positions[drawn][known], _TRAIN_LABELS[history.train_source]
        axes.plot(at, train[known], color=TRAIN, marker=marker, label=label)
        axes.fill_between(at, train[known], val[known], color="0.93", label="gap")
    axes.plot(positions[drawn], val, color=HELD_OUT, marker=marker, label="validation")
    if (best := history.best_index) is not None:
        label = f"best: {history.val[best]:.4g} at {unit.split()[-1]} {positions[best]}"
        axes.axvline(positions[best], color="0.3", linestyle=":", linewidth=1)
        axes.plot(positions[best], history.val[best], "k*", markersize=11, label=label)
    if stop_index is not None:
        label = "stopper would stop"
        axes.axvline(positions[stop_index], color="#009e73", linestyle="--", lw=1.2, label=label)
    axes.set_title(f"Verdict: {verdict}", loc="left", y=1.0)
    axes.legend(edgecolor="0.85")
    return figure


def plot_runs(histories: Mapping[str, History]) -> Figure:
    """Draw the validation curves of a few runs, by name, on one chart."""
    unit, all_positions = _axis(list(histories.values()))
    figure, axes = _frame(unit, list(histories.values()))
    axes.set_prop_cycle(color=_RUN_COLOURS)
    for (name, history), positions in zip(histories.items(), all_positions, strict=True):
        drawn, label = _drawn(history), name if len(name) <= 28 else f"{name[:11]}...{name[-14:]}"
        (line,) = axes.plot(positions[drawn], _values(history.val)[drawn], lw=1.3, label=label)
        if (best := history.best_index) is not None:
            axes.plot(positions[best], history.val[best], "*", ms=11, color=line.get_color())
    put_legend_above(figure, columns=2)
    return figure


def put_legend_above(figure: Figure, *, columns: int) -> None:
    """Give the title's place to the legend, where it hides nothing."""
    (axes,) = figure.axes
    axes.set_title("", loc="left")
    figure.subplots_adjust(
        top=0.98 - 0.052 * -(-len(axes.get_legend_handles_labels()[1]) // columns)
    )
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (-0.1, 1), "borderaxespad": 0.1}
    legend = axes.legend(ncols=columns, frameon=False, fontsize=9, columnspacing=1.2, **place)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _frame(unit: str, histories: list[History]) -> tuple[Figure, Axes]:
    # A fixed layout is drawn sooner, which counts at the end of a short fit.
    figure, axes = chart("", unit, "", layout=None)
    figure.subplots_adjust(left=0.14, right=0.97, bottom=0.14, top=0.91)
    label = "summed loss" if "+" in histories[0].name else stem(histories[0].name)
    if _needs_log_scale(histories):
        label += " (log scale)"
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        if max(_height(history) for history in histories) < 10 * _TALL:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set_ylabel(label, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=(1, 2, 5, 10)))
    return figure, axes


def _needs_log_scale(histories: list[History]) -> bool:
    is_loss = all(x.mode == "min" and not (_values(x.train + x.val) <= 0).any() for x in histories)
    return is_loss and any(_height(history) > _TALL for history in histories)


def _height(history: History) -> float:
    """The highest value of either curve, as a multiple of the best."""
    peak = np.nanmax(_values(history.train + history.val), initial=0)
    return peak / history.best_value if history.best_value else 0.0


def _values(side: Sequence[float]) -> np.ndarray:
    values = np.array(side, dtype=float)
    return np.where(np.abs(values) < _LARGEST_DRAWN, values, np.nan)


def _drawn(history: History) -> np.ndarray:
    spaced = np.linspace(0, len(history) - 1, min(len(history), _MOST_DRAWN)).astype(int)
    return spaced if history.best_index is None else np.union1d(spaced, [history.best_index])


def _axis(histories: list[History]) -> tuple[str, list[np.ndarray]]:
    for unit in ("epoch", "step"):
        positions = [np.array(getattr(history, f"{unit}s")) for history in histories]
        if all(len(x) and (np.diff(x) > 0).all() for x in positions):
            return unit, positions
    return "validation check", [np.arange(len(history)) for history in histories]
