"""What a fit's parts say together when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from overfit_lightning.curves.diagnosis import as_block
from overfit_lightning.engine.host import Output

_ORDER = (
    "Stopped",
    "Restored",
    "Settled on",
    "Tried",
    "To repeat",
    "Verdict",
    "Best",
    "Gap",
    "Next",
    "",
)


@dataclass(frozen=True)
class Ending:
    """The weights that the model is left with.

    Attributes:
        step: The step up to which they were trained.
        best_of: The metric on which they are the best, if they were restored.
    """

    step: int
    best_of: str | None = None


def say_closing(output: Output, sections: Sequence[dict[str, str]]) -> None:
    """The parts' lines in one order. A second monitor or stopper follows the first."""
    blocks: list[dict[str, str]] = []
    for section in sections:
        if (block := next((x for x in blocks if x.keys().isdisjoint(section)), None)) is None:
            blocks.append(block := {})
        block.update(section)
    if lines := [(label, x[label]) for x in blocks for label in _ORDER if label in x]:
        output.say(f"overfit_lightning\n{as_block(lines)}")
