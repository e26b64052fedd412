"""Writes to the terminal and the Trainer's loggers, and the extras to TensorBoard."""

import re
import textwrap
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from matplotlib.backends.backend_agg import FigureCanvasAgg
from tqdm import tqdm

from overfit_lightning.curves.arguments import OverfitWarning
from overfit_lightning.hosts.internals import logger_step
from overfit_lightning.hosts.namespaces import is_lightnings


class TrainerOutput:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def say(self, message: str) -> None:
        if self._trainer.is_global_zero:
            tqdm.write(message)  # unlike print, this does not tear a progress bar

    def warn(self, message: str) -> None:
        if self._trainer.is_global_zero:
            warnings.warn(message, OverfitWarning, stacklevel=2)

    def write_scalars(self, scalars: dict[str, float]) -> None:
        trainer = self._trainer
        for logger in trainer.loggers if trainer.is_global_zero else ():
            # Table-like loggers need the epoch in each row; TensorBoard has it from Lightning.
            epoch = {} if _is_tensorboard(logger) else {"epoch": trainer.current_epoch}
            logger.log_metrics(scalars | epoch, step=logger_step(trainer))

    def publish(self, scalars: dict[str, float]) -> None:
        self._trainer.callback_metrics.update({tag: torch.tensor(x) for tag, x in scalars.items()})

    @property
    def has_dashboard(self) -> bool:
        return bool(self._writers())

    def write_layout(self, metrics: Iterable[str]) -> None:
        """Put each metric's training and validation curves on one chart."""

        def chart(pattern: str) -> list[Any]:
            # The optional start is a logger's own prefix.
            return ["Multiline", [f"(.*-)?{pattern}$"]]

        charts = {name: chart(f"curves/{re.escape(name)}/[a-z_]+") for name in metrics}
        layout = {"Training and validation": charts | {"gap": chart("gap/.+")}}
        for writer in self._writers():
            writer.add_custom_scalars(layout)

    def write_text(self, tag: str, text: str) -> None:
        for writer in self._writers():
            # Indented, so that TensorBoard does not read a metric's name as Markdown.
            writer.add_text(tag, textwrap.indent(text, "    "), logger_step(self._trainer))

    def write_curves(self, tag: str, draw: Callable[[], Any]) -> None:
        if writers := self._writers():
            # add_figure would start pyplot, and with it perhaps a window system.
            canvas = FigureCanvasAgg(draw())
            canvas.draw()
            pixels = np.asarray(canvas.buffer_rgba())[..., :3]
            for writer in writers:
                writer.add_image(tag, pixels, logger_step(self._trainer), dataformats="HWC")

    def _writers(self) -> list[Any]:
        loggers: list[Any] = self._trainer.loggers if self._trainer.is_global_zero else []
        return [logger.experiment for logger in loggers if _is_tensorboard(logger)]


def _is_tensorboard(logger: object) -> bool:
    return is_lightnings(logger, "TensorBoardLogger")
