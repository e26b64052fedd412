"""The callback that repeats what AutoRegularizer settled on, in a fit without validation."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from overfit_lightning.curves.arguments import require_count
from overfit_lightning.curves.strengths import Strengths
from overfit_lightning.engine.fixed_settings import FixedSettings
from overfit_lightning.engine.patterns import Patterns, Selection
from overfit_lightning.engine.regularizers.batch_edit import Key
from overfit_lightning.engine.regularizers.toolkit import Places, Toolkit
from overfit_lightning.hosts.callback import PartCallback


class FixedRegularizer(PartCallback[FixedSettings]):
    """Applies the remedies of ``AutoRegularizer`` at set strengths, and checks none for safety.

    ``AutoRegularizer.settings`` has the arguments that match a finished run.

    Args:
        dropout: The least rate for the model's dropout layers, or the rate of added dropout.
        own_dropout: The share of the model's own rates to keep.
        decay: The share that an epoch at the peak learning rate takes off the weights.
        sparsity: The step towards zero that such an epoch moves each weight of ``first_layer``,
            as a share of that layer's typical weight.
        embedding_decay: As ``decay``, and on top of it, for embeddings.
        noise: The deviation of noise on the inputs, as a share of their own.
        shifts: The share of the rows to shift, stretch and turn a little.
        flips: The share of the rows to mirror.
        dropout_before: The names of the layers whose inputs get added dropout.
        first_layer: The name of the layer for ``sparsity``.
        key: Where the inputs are in a batch.
        grid: For shifts and flips, a row's channels, height, width and trailing channels.
        include: Glob patterns on the names of the model's dropout layers to set.
        exclude: Patterns to leave alone.
    """

    def __init__(
        self,
        *,
        dropout: float = 0.0,
        own_dropout: float = 1.0,
        decay: float = 0.0,
        sparsity: float = 0.0,
        embedding_decay: float = 0.0,
        noise: float = 0.0,
        shifts: float = 0.0,
        flips: float = 0.0,
        dropout_before: Sequence[str] | None = None,
        first_layer: str | None = None,
        key: Key = 0,
        grid: Sequence[int] | None = None,
        include: Patterns = "*",
        exclude: Patterns = (),
    ) -> None:
        self.strengths = Strengths(
            dropout, own_dropout, decay, sparsity, embedding_decay, noise, shifts, flips
        )
        if sparsity and first_layer is None:
            raise ValueError("`sparsity` needs the name of a layer in `first_layer`.")
        if dropout_before and not dropout:
            raise ValueError("`dropout_before` needs a rate in `dropout`.")
        if (shifts or flips or grid) and not (isinstance(grid, Sequence) and len(grid) == 4):
            raise ValueError(
                "Shifts and flips need a `grid` of four sizes, such as (3, 32, 32, 1) for images "
                f"or (3, 1, 500, 1) for signals, got {grid!r}."
            )
        for size in grid or ():
            require_count("grid", size)
        layers = (
            (dropout_before,) if isinstance(dropout_before, str) else tuple(dropout_before or ())
        )
        self.places = Places(layers, first_layer, key, tuple(grid) if grid else None)
        self.selection = Selection.of(include, exclude)
        super().__init__(verbose=False)

    def _identity(self) -> dict[str, Any]:
        return asdict(self.selection)

    def _new_part(self) -> FixedSettings:
        used = set(self.strengths.changed())
        if self.places.dropout_before:
            used = used - {"dropout"} | {"added_dropout"}
        if "own_dropout" in used:
            used.add("dropout")
        if used & {"sparsity", "embedding_decay"}:
            used.add("decay")
        return FixedSettings(Toolkit.of(used, self.selection), self.strengths, self.places)
