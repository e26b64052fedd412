"""Words for stock callbacks that would work against the stopper."""

from collections.abc import Collection, Iterator

from lightning.pytorch import Trainer

from overfit_lightning.callbacks.base import callbacks_of, is_a
from overfit_lightning.curves.names import Mode


def unscored_average(trainer: Trainer) -> str | None:
    if not any(is_a(other, "StochasticWeightAveraging") for other in callbacks_of(trainer)):
        return None
    return (
        "StochasticWeightAveraging does not validate its average as it goes, so the best "
        "validated weights will replace it. Use WeightAverager to have the average "
        "scored, or pass restore_best_weights=False."
    )


def other_metrics(
    trainer: Trainer, key: str, mode: Mode, spellings: Collection[str | None]
) -> Iterator[str]:
    """One message for each that ranks weights by something other than the stopper's metric."""
    for other in callbacks_of(trainer):
        if not is_a(other, "ModelCheckpoint", "EarlyStopping") or other.monitor is None:
            continue
        if other.monitor not in spellings or other.mode != mode:
            effect = (
                "trainer.test() without a model loads that callback's best"
                if is_a(other, "ModelCheckpoint")
                else "whichever stops first ends the fit"
            )
            yield (
                f"this callback watches {key} ({mode}) and {type(other).__name__} watches "
                f"{other.monitor} ({other.mode}); {effect}."
            )
