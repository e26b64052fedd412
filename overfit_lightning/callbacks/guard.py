"""The recommended set of callbacks."""

from typing import Any, TypeVar

from lightning.pytorch import Callback

from overfit_lightning.callbacks.auto_regularizer import AutoRegularizer
from overfit_lightning.callbacks.averaging import WeightAverager
from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
from overfit_lightning.callbacks.gap_monitor import GapMonitor
from overfit_lightning.curves.names import Mode, is_loss
from overfit_lightning.engine.stored_state import versioned
from overfit_lightning.hosts.callback import HostedCallback, PartCallback

Member = TypeVar("Member", bound=Callback)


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


class Guard(HostedCallback):
    """:func:`guard` as one callback, for Hydra and YAML. It takes the same arguments.

    Attributes:
        gap_monitor, regularizer, averaging, stopper: The four callbacks, with their results.
            One that was left out is ``None``.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: Mode | None = None,
        *,
        steer_on: str | None = None,
        gap_monitor: bool | GapMonitor = True,
        regularizer: bool | AutoRegularizer = True,
        averaging: bool | WeightAverager = True,
        stopper: bool | DivergenceEarlyStopping = True,
        verbose: bool = True,
    ) -> None:
        self.monitor, self.mode = monitor, mode
        self._members: list[Any] = guard(
            monitor,
            mode,
            steer_on=steer_on,
            gap_monitor=gap_monitor,
            regularizer=regularizer,
            averaging=averaging,
            stopper=stopper,
            verbose=verbose,
        )
        self.gap_monitor, self.regularizer = self._find(GapMonitor), self._find(AutoRegularizer)
        self.averaging, self.stopper = (
            self._find(WeightAverager),
            self._find(DivergenceEarlyStopping),
        )
        super().__init__(verbose)

    @property
    def members(self) -> list[PartCallback[Any]]:
        return self._members

    @property
    def best_score(self) -> float | None:
        return self.stopper.best_score if self.stopper else None

    @property
    def best_epoch(self) -> int | None:
        return self.stopper.best_epoch if self.stopper else None

    def state_dict(self) -> dict[str, Any]:
        return versioned({"members": {x.state_key: x.state_dict() for x in self.members}})

    def _results(self) -> dict[str, Any]:
        return versioned(
            {"members": {x.state_key: versioned(x.part.results()) for x in self.members}}
        )

    def _load(self, state: dict[str, Any]) -> None:
        for member in self.members:
            member.load_state_dict(state["members"].get(member.state_key, {}))

    def _identity(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "mode": self.mode}

    def _find(self, kind: type[Member]) -> Member | None:
        return next((member for member in self._members if isinstance(member, kind)), None)


def _chosen(name: str, choice: bool | Member, default: Member) -> list[Member]:
    if isinstance(choice, bool):
        return [default] if choice else []
    if not isinstance(choice, type(default)):
        raise TypeError(f"`{name}` must be a bool or a {type(default).__name__}, got {choice!r}.")
    return [choice]
