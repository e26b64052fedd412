"""The callback that mixes training rows with each other."""

from typing import Literal

from overfit_lightning.callbacks.batch_editor import BatchEditor
from overfit_lightning.curves.arguments import require_choice, require_number
from overfit_lightning.curves.schedules import ScheduleLike
from overfit_lightning.engine.regularizers.batch_edit import Key
from overfit_lightning.engine.regularizers.mixup import Mixing
from overfit_lightning.engine.run_length import Interval


class Mixup(BatchEditor):
    """Mixup (Zhang et al. 2018) or CutMix (Yun et al. 2019), with the labels left as they are.

    Each row keeps its own label, and a share of its own input drawn from
    ``Beta(alpha + 1, alpha)``; the rest comes from another row. The expected gradient is that of
    mixing the labels with ``Beta(alpha, alpha)``, so ``training_step`` needs no soft labels.

    Args:
        alpha: Larger values mix more.
        mode: ``"mixup"`` blends whole inputs. ``"cutmix"`` pastes a box, in inputs of shape
            ``(rows, channels, ...)``, and in any mask of the same extent in the batch.
        p: The probability that a row is mixed: a number or a schedule.
        key: Where the inputs are in a batch, as for :class:`Augment`.
        interval: The unit of the schedule: ``"epoch"``, or optimiser ``"step"``.
    """

    def __init__(
        self,
        alpha: float = 0.2,
        mode: Literal["mixup", "cutmix"] = "mixup",
        p: ScheduleLike = 1.0,
        *,
        key: Key | None = None,
        interval: Interval = "epoch",
    ) -> None:
        require_number("alpha", alpha, low=1e-3)
        require_choice("mode", mode, "mixup", "cutmix")
        self.alpha, self.mode = alpha, mode
        super().__init__(p, key, interval)

    def _new_edit(self) -> Mixing:
        return Mixing(type(self).__name__, self.alpha, self.mode, self.key)
