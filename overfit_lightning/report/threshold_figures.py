"""Pictures of a tuned decision rule, and of calibration."""

from typing import Any, Protocol

import numpy as np
from matplotlib.figure import Figure

from overfit_lightning.report.canvas import HELD_OUT, TRAIN, chart

_UNTUNED = "0.45"
_MOST_NAMED = 30


class Tuned(Protocol):
    """A score without tuning and with it, and the table behind them."""

    @property
    def default_score(self) -> float: ...

    @property
    def score(self) -> float: ...

    @property
    def table(self) -> Any: ...


def plot_threshold(
    result: Tuned,
    metric: str,
    curve: dict[str, Any],
    thresholds: tuple[float, float],
    interval: tuple[float, float],
) -> Figure:
    """The score at each threshold, with the cross-fitted score at the chosen one.

    ``thresholds`` are the default and the chosen one.
    """
    default, chosen = thresholds
    figure, axes = chart(f"Threshold {chosen:.4g}", "threshold", metric)
    tried = curve["threshold"]
    axes.plot(tried, curve["score"], color=TRAIN, label="on the tuning rows")
    for held in curve.keys() & {"precision", "recall"}:
        axes.plot(tried, curve[held], "--", color="#009e73", label=f"their {held}")
    label = f"untuned: {result.default_score:.3g}"
    axes.plot(default, result.default_score, "s", color=_UNTUNED, label=label)
    low, high = interval
    axes.errorbar(
        min(chosen, tried[-1]),
        result.score,
        [[result.score - low], [high - result.score]],
        fmt="o",
        color=HELD_OUT,
        capsize=4,
        label=f"cross-fitted: {result.score:.3g} ({low:.3g} to {high:.3g})",
    )
    axes.legend(edgecolor="0.85", fontsize="small")
    return figure


def plot_classes(result: Tuned, metric: str) -> Figure:
    """Each class's score before tuning and after it."""
    table = result.table
    title = f"{metric}: {result.default_score:.3g} untuned, {result.score:.3g} tuned"
    figure, axes = chart(title, "class", "score of each class")
    positions = np.arange(len(table))
    axes.vlines(positions, table["default_score"], table["score"], color="0.8")
    axes.plot(positions, table["default_score"], "s", color=_UNTUNED, label="untuned")
    axes.plot(positions, table["score"], "o", color=HELD_OUT, label="tuned, cross-fitted")
    if len(table) <= _MOST_NAMED:
        names = [str(name)[:20] for name in table.index]
        rotation = 90 if len(names) * max(map(len, names)) > 45 else 0
        axes.set_xticks(positions, names, rotation=rotation, parse_math=False)
    axes.legend(edgecolor="0.85", fontsize="small")
    return figure


def plot_reliability(result: Tuned, temperature: float) -> Figure:
    """How often a predicted probability came true, before scaling and after it."""
    title = f"Temperature {temperature:.3g}"
    figure, axes = chart(title, "predicted probability", "share that came true")
    axes.plot([0, 1], [0, 1], ":", color="0.3", linewidth=1)
    for scaling, style, colour, loss in (
        ("before", "s-", _UNTUNED, result.default_score),
        ("after", "o-", HELD_OUT, result.score),
    ):
        bins = result.table.query("scaling == @scaling")
        label = f"{scaling}: log loss {loss:.3g}"
        axes.plot(bins["predicted"], bins["observed"], style, color=colour, label=label)
    axes.legend(edgecolor="0.85", fontsize="small")
    return figure
