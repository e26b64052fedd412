"""Settles, at the first validation, which metric a callback watches and which way is better."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

from overfit_lightning.curves import names
from overfit_lightning.curves.history import Check
from overfit_lightning.curves.names import Mode

RETURNED_LOSS = "val_loss"


@dataclass(frozen=True)
class MetricChoice:
    """The watched metric.

    Attributes:
        key: Its name among the validation values.
        mode: Which way is better.
        returned_key: The name of the loss that ``validation_step`` returns, if it has one.
        logs_returned: Whether the module logs that loss itself.
    """

    key: str
    mode: Mode
    returned_key: str | None
    logs_returned: bool

    @property
    def is_loss(self) -> bool:
        return self.key == self.returned_key or names.is_whole_loss(self.key)

    def check(
        self, values: dict[str, float], loss: float, twin: float, step: int, epoch: int
    ) -> Check:
        """``loss`` and ``twin`` are the training steps' means of the loss and of this metric."""
        # An accuracy stays finite when the weights do not.
        losses = names.validation_losses(filter(names.is_whole_loss, values))
        is_broken = not self.is_loss and any(not math.isfinite(values[key]) for key in losses)
        running = math.inf if is_broken else loss
        return Check(loss if self.is_loss else twin, values[self.key], running, step, epoch)


def choose_metric(
    monitor: str | None,
    mode: Mode | None,
    logged: dict[str, float],
    returned_means: list[float],
    modes: Mapping[str, Mode | None],
    *,
    note: str = "",
    logged_elsewhere: Container[str] = (),
) -> MetricChoice:
    """Raises ``ValueError``, with ``note`` in it, if there is no such metric or several.

    ``returned_means`` are the ways to average what the step returned, and ``modes`` is what is
    known of each metric's direction.
    """
    returned_key = name_returned_loss(logged, returned_means, names.split_loader(monitor or "")[1])
    available = list(logged)
    if returned_key and returned_key not in logged:
        available.append(returned_key)
    found = f"Validation gave: {', '.join(available) or 'nothing'}.{note}"
    if monitor is None:
        candidates = names.validation_losses(available)
        scores = [x for x in available if modes.get(x) or names.infer_mode(x)]
        scores = [x for x in scores if not names.is_training(x)]
        if not candidates and len(scores) == 1:
            candidates = scores
        if len(candidates) != 1 and returned_key not in candidates:
            problem = f"several losses ({', '.join(candidates)})" if candidates else "no loss"
            raise ValueError(
                f"Found {problem} to watch. {found} Name a metric with monitor=, or log "
                "'val_loss' in validation_step."
            )
        key = returned_key if returned_key and returned_key in candidates else candidates[0]
    elif (match := find_metric(monitor, available)) is not None:
        key = match
    else:
        problem = "was not logged"
        if monitor in logged_elsewhere:
            problem = "is not logged during validation, so it scores no particular weights"
        raise ValueError(
            f"The metric {monitor!r} {problem}. {found} Pass one of these as monitor=, or log "
            "it in validation_step."
        )
    mode = mode or modes.get(key) or names.infer_mode(key)
    if mode is None:
        raise ValueError(
            f"It is not clear whether {key!r} should fall or rise. Pass mode='min' or mode='max'."
        )
    return MetricChoice(key, mode, returned_key, logs_returned=returned_key in logged)


def choose_scored(
    monitor: str | None,
    mode: Mode | None,
    scores: dict[str, float],
    returned: str | None,
    modes: Mapping[str, Mode | None],
) -> MetricChoice:
    """Among scores that already hold the step's returned loss, under the name ``returned``."""
    return choose_metric(monitor, mode, scores, [scores[returned]] if returned else [], modes)


def mode_of_metric(metric: object) -> Mode | None:
    higher = getattr(metric, "higher_is_better", None)
    return None if higher is None else "max" if higher else "min"


def find_metric(monitor: str, available: list[str]) -> str | None:
    name, loader = names.split_loader(monitor)
    wanted = [(name, loader), (name.removesuffix("_epoch"), loader)]
    return next(
        (key for form in wanted for key in available if names.split_loader(key) == form), None
    )


def name_returned_loss(logged: dict[str, float], means: list[float], loader: int = 0) -> str | None:
    def equal_to_it(tolerance: float) -> list[str]:
        return [
            key
            for key, value in logged.items()
            if any(math.isclose(value, mean, rel_tol=tolerance) for mean in means)
        ]

    if not means:
        return None
    # Loose enough for a mean that the module took in half precision.
    if same := names.validation_losses(equal_to_it(0.01)):
        return min(same, key=lambda key: min(abs(logged[key] - mean) for mean in means))
    returns_a_score = any(names.infer_mode(key) == "max" for key in equal_to_it(1e-5))
    if returns_a_score or any(map(names.is_whole_loss, names.validation_losses(logged))):
        return None
    return RETURNED_LOSS + (f"/dataloader_idx_{loader}" if loader else "")
