"""The recommended set of callbacks."""

from typing import TypeVar

from lightning.pytorch import Callback

from overfit_lightning.callbacks.auto_regularizer import AutoRegularizer
from overfit_lightning.callbacks.averaging import WeightAverager
from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
from overfit_lightning.callbacks.gap_monitor import GapMonitor
from overfit_lightning.curves.names import Mode, is_loss

Part = TypeVar("Part", bound=Callback)


def guard(
    monitor: str | None = None,
    mode: Mode | None = None,
    *,
    steer_on: str | None = None,
    gap_monitor: bool | GapMonitor = True,
    regularizer: bool | AutoRegularizer = True,
    averaging: bool | WeightAverager = True,
    stopper: bool | DivergenceEarlyStopping = True,
    verbose: bool = True,
) -> list[Callback]:
    """Callbacks that measure the gap, tune regularisation, average the weights and stop.

    Each of the four parts takes ``False`` to leave it out, or a callback of your own making.

    Args:
        monitor: The validation metric that picks the best weights and the stop. By default,
            the loss.
        mode: ``"min"`` or ``"max"``; inferred where the name or the metric leaves no doubt.
        steer_on: The metric for the gap and the regulariser. By default it is ``monitor`` if
            that is named as a loss, and otherwise the validation loss.
        verbose: Print what the callbacks chose, and their closing summaries.
    """
    if steer_on is None and monitor is not None and is_loss(monitor):
        steer_on = monitor
    steer_mode = mode if steer_on == monitor else None
    watchers = (
        GapMonitor(steer_on, steer_mode, verbose=verbose),
        AutoRegularizer(steer_on, steer_mode, verbose=verbose),
    )
    if steer_on is None and monitor is not None:
        for watcher in watchers:
            watcher.without_a_loss = (monitor, mode)
    return [
        *_chosen("gap_monitor", gap_monitor, watchers[0]),
        *_chosen("regularizer", regularizer, watchers[1]),
        *_chosen("averaging", averaging, WeightAverager(verbose=verbose)),
        *_chosen("stopper", stopper, DivergenceEarlyStopping(monitor, mode, verbose=verbose)),
    ]


def _chosen(name: str, choice: bool | Part, default: Part) -> list[Part]:
    if isinstance(choice, bool):
        return [default] if choice else []
    if not isinstance(choice, type(default)):
        raise TypeError(f"`{name}` must be a bool or a {type(default).__name__}, got {choice!r}.")
    return [choice]
