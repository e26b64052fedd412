"""The colours and the frame that all figures share."""

from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's, which people with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
TRAIN, HELD_OUT = COLOURS[:2]


def chart(
    title: str,
    across: str,
    up: str,
    size: tuple[float, float] = (5.4, 3.6),
    layout: Literal["constrained"] | None = "constrained",
) -> tuple[Figure, Axes]:
    """Made without pyplot, which could start a window system. Users' names stay text."""
    figure = Figure(figsize=size, dpi=122, layout=layout)
    axes = figure.subplots()
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(up, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
