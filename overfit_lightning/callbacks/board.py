"""Writes the monitor's values to the Trainer's loggers, and the extras to TensorBoard."""

import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from overfit_lightning.callbacks.base import callbacks_like, is_a
from overfit_lightning.callbacks.run_length import logger_step


def write_scalars(trainer: Trainer, scalars: dict[str, float]) -> None:
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        # Table-like loggers need the epoch in each row; TensorBoard has it from Lightning.
        epoch = {} if is_a(logger, "TensorBoardLogger") else {"epoch": trainer.current_epoch}
        logger.log_metrics(scalars | epoch, step=logger_step(trainer))


def write_schedule(trainer: Trainer, owner: Callback, values: dict[str, float]) -> None:
    """Later callbacks of one class number their tags, so that each has its own chart."""
    position = callbacks_like(trainer, type(owner)).index(owner)
    suffix = f"_{position + 1}" if position else ""
    write_scalars(trainer, {f"schedule/{name}{suffix}": value for name, value in values.items()})


def write_layout(trainer: Trainer, metrics: Iterable[str]) -> None:
    """Put each metric's training and validation curves on one chart."""

    def chart(pattern: str) -> list[Any]:
        # The optional start is a logger's own prefix.
        return ["Multiline", [f"(.*-)?{pattern}$"]]

    charts = {name: chart(f"curves/{re.escape(name)}/[a-z_]+") for name in metrics}
    layout = {"Training and validation": charts | {"gap": chart("gap/.+")}}
    for writer in _writers(trainer):
        writer.add_custom_scalars(layout)


def shows_text(trainer: Trainer) -> bool:
    return bool(_writers(trainer))


def write_text(trainer: Trainer, tag: str, text: str) -> None:
    for writer in _writers(trainer):
        # Indented, so that TensorBoard does not read a metric's name as Markdown.
        writer.add_text(tag, textwrap.indent(text, "    "), logger_step(trainer))


def write_figure(trainer: Trainer, tag: str, draw: Callable[[], Figure]) -> None:
    if writers := _writers(trainer):
        # add_figure would start pyplot, and with it perhaps a window system.
        canvas = FigureCanvasAgg(draw())
        canvas.draw()
        pixels = np.asarray(canvas.buffer_rgba())[..., :3]
        for writer in writers:
            writer.add_image(tag, pixels, logger_step(trainer), dataformats="HWC")


def _writers(trainer: Trainer) -> list[Any]:
    loggers: list[Any] = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if is_a(logger, "TensorBoardLogger")]
