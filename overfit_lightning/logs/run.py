"""A run as a log recorded it."""

from dataclasses import dataclass
from pathlib import Path

from overfit_lightning.curves.history import Check, History
from overfit_lightning.curves.plan import Plan


@dataclass(frozen=True)
class Run:
    """One run in a log, with how it was read.

    Attributes:
        name: A short name that tells it from the runs read with it.
        path: Its file, or the folder of its event files.
        format: The kind of log, in words.
        history: Its curves. ``history.name`` is the validation column.
        train_column: The training column, if there is one.
        plan: Its length and learning rates, as a stopper would have known them.
        notes: What was left out, joined or assumed.
        part: Which of its file's runs it is, if there are several.
        breakdown: Where the training loss ended up not finite, with no validation to show it.
    """

    name: str
    path: Path
    format: str
    history: History
    train_column: str | None
    plan: Plan
    notes: tuple[str, ...] = ()
    part: str = ""
    breakdown: Check | None = None

    @property
    def val_column(self) -> str:
        return self.history.name
