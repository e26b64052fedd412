"""Has plateau schedulers go on reading the weights in training, while an average is validated."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils._pytree import tree_map

from overfit_lightning.curves import names
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation import fence
from overfit_lightning.engine.measure.extra_pass import ExtraPass
from overfit_lightning.engine.measure.metric_choice import find_metric
from overfit_lightning.engine.measure.step_values import as_scalar
from overfit_lightning.engine.patches import Patches


class PlateauInputs(Patches):
    """Validates the weights in training too, unseen, and gives each scheduler that score instead.

    Args:
        give_up: Called with the reason, if a scheduler needs a score that cannot be had.
    """

    def __init__(self, host: Host, extra: ExtraPass, give_up: Callable[[str], None]) -> None:
        super().__init__()
        self._extra, self._give_up = extra, give_up
        self._averaged: dict[str, float] = {}
        self._raw: dict[str, float] | None = None
        # What the user's own validation hooks gave each scheduler, in the unseen pass.
        self._given: dict[int, Any] = {}
        self._is_needed = False
        for scheduler, monitor in host.plateau_schedulers():
            if monitor is None or not names.is_training(monitor):
                self._is_needed = True
                self._intercept(scheduler, monitor)

    def start_validation(self, *, is_averaged: bool) -> None:
        """Call it while the model still holds the weights in training."""
        self._raw, self._given, self._averaged = None, {}, {}
        if not (is_averaged and self._is_needed):
            return
        try:
            self._raw = self._extra.score_validation().logged
        except fence.NotIsolatedError as error:
            self._give_up(
                f"ReduceLROnPlateau needs the score of the weights in training, and {error}"
            )

    def end_validation(self, logged: dict[str, float]) -> None:
        self._averaged = logged

    def _intercept(self, scheduler: Any, monitor: str | None) -> None:
        cls: Any = type(scheduler)

        def step(scheduler: Any, *arguments: Any, **options: Any) -> Any:
            given = arguments, options
            if fence.is_up():
                self._given[id(scheduler)] = given
            elif self._raw is not None:
                substitute = partial(self._raw_for, self._raw, monitor)
                given = self._given.pop(id(scheduler), None) or tree_map(substitute, given)
            return cls.step(scheduler, *given[0], **given[1])

        # Not an attribute of its own, since those are what a checkpoint saves of it.
        self.replace_class(scheduler, type(cls.__name__, (cls,), {"step": step}))

    def _raw_for(self, raw: dict[str, float], monitor: str | None, value: Any) -> Any:
        if isinstance(value, int) or (scalar := as_scalar(value)) is None:
            return value
        # Where the user's code steps the scheduler, only the value tells which metric it is.
        alike = [k for k, x in self._averaged.items() if math.isclose(x, scalar, rel_tol=1e-6)]
        key = next(iter(alike), None) if monitor is None else find_metric(monitor, alike)
        if key is None:
            return value
        if key not in raw:
            self._give_up(
                f"ReduceLROnPlateau reads {key}, which the module does not compute itself"
            )
        return raw.get(key, value)
