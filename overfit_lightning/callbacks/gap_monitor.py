"""The callback that measures the gap between training and validation."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch.utils.data import Dataset

from overfit_lightning.callbacks.watching import WatchingCallback
from overfit_lightning.curves.arguments import require_choice, require_count
from overfit_lightning.curves.diagnosis import Diagnosis, require_references
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import Mode
from overfit_lightning.engine.gap import Gap, GapSettings


class GapMonitor(WatchingCallback[Gap]):
    """Measures how much worse the model does on validation than on training data.

    At each validation it runs the module's ``validation_step`` on a fixed sample of training
    data, with the weights being validated and in eval mode, and undoes all that this changed.
    Where that cannot be done it warns once and uses the running training loss.

    Args:
        monitor: The validation metric to diagnose. By default, the loss.
        mode: ``"min"`` or ``"max"``; inferred where the name or the metric leaves no doubt.
        train_source: ``"running"`` skips the extra pass and uses the running training loss.
        train_loader: Batches to score instead of the sample, such as un-augmented data.
        sample_size: Rows in the sample. By default 2% of those trained on between two
            checks, from 512 to 4,096.
        modes: Which way is better for other metrics whose names do not say.
        target: A score that would count as good, for the verdict; see :func:`diagnose`.
        baseline: The score of a trivial model, likewise.
        verbose: Print which metric was chosen, and the closing summary.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: Mode | None = None,
        *,
        train_source: Literal["clean", "running"] = "clean",
        train_loader: Any = None,
        sample_size: int | None = None,
        modes: dict[str, Mode] | None = None,
        target: float | None = None,
        baseline: float | None = None,
        verbose: bool = True,
    ) -> None:
        require_references(target, baseline)
        require_choice("train_source", train_source, "clean", "running")
        if sample_size is not None:
            require_count("sample_size", sample_size)
        if train_loader is not None and (
            isinstance(train_loader, Iterator | Dataset) or not isinstance(train_loader, Iterable)
        ):
            raise TypeError(
                "`train_loader` must be a DataLoader or a list of batches, got "
                f"{type(train_loader).__name__}."
            )
        if (train_source == "running") + (train_loader is not None) + bool(sample_size) > 1:
            raise ValueError(
                "Pass only one of train_source='running', `train_loader` and `sample_size`."
            )
        for name, direction in (modes or {}).items():
            require_choice(f"modes[{name!r}]", direction, "min", "max")
        self.train_source, self.train_loader = train_source, train_loader
        self.sample_size, self.modes = sample_size, modes or {}
        self.target, self.baseline = target, baseline
        super().__init__(monitor, mode, verbose)

    @property
    def history(self) -> History:
        """The checks of the monitored metric."""
        return self.part.history

    @property
    def histories(self) -> dict[str, History]:
        """Those of every metric that has a gap, by logged name."""
        return self.part.histories

    @property
    def fallback_reason(self) -> str | None:
        """Why the running loss took the place of the clean pass, if it did."""
        return self.part.fallback_reason

    @property
    def diagnosis(self) -> Diagnosis:
        """The verdict on the run so far."""
        return self.part.diagnosis

    def _identity(self) -> dict[str, Any]:
        own_loader = self.train_loader is not None
        return {
            "monitor": self.monitor,
            "train_source": "loader" if own_loader else self.train_source,
            "sample_size": self.sample_size,
        }

    def _new_part(self) -> Gap:
        sample = self.train_source, self.train_loader, self.sample_size
        return Gap(self._new_watch(), GapSettings(*sample, self.modes, self.target, self.baseline))
