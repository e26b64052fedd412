"""The callback that tunes dropout and weight decay during the run."""

from dataclasses import asdict
from typing import Any

from overfit_lightning.callbacks.watching import WatchingCallback
from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.arguments import require_switches
from overfit_lightning.curves.names import Mode
from overfit_lightning.engine.adaptation import Adaptation
from overfit_lightning.engine.patterns import Patterns, Selection
from overfit_lightning.engine.regularizers.decay import Decay
from overfit_lightning.engine.regularizers.dropout import Dropout
from overfit_lightning.engine.regularizers.parameter_groups import GroupChoice


class AutoRegularizer(WatchingCallback[Adaptation]):
    """Raises and lowers dropout and weight decay from validation feedback.

    It starts from the model's own settings. It adds regularisation while training gains and
    validation does not follow, takes it back if both sides get worse, and lowers the model's
    own dropout while it underfits.

    Args:
        monitor: The validation loss to steer by. By default it is found by name.
        mode: ``"max"`` to steer by a score instead; inferred where the name leaves no doubt.
        dropout: Steer the dropout rates, if the model has any.
        weight_decay: Add decoupled weight decay to the optimiser's own, sparing biases and norms.
        include: Glob patterns on the names of the dropout layers to steer. By default, all.
        exclude: Patterns to leave alone.
        max_dropout: The highest rate that it sets.
        strength: Scales the weight decay that it adds.
        pretrained: Go gently. By default this is read off the weights.
        verbose: Print what it steers, and the values that it settled on.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: Mode | None = None,
        *,
        dropout: bool = True,
        weight_decay: bool = True,
        include: Patterns = "*",
        exclude: Patterns = (),
        max_dropout: float = 0.5,
        strength: float = 1.0,
        pretrained: bool | None = None,
        verbose: bool = True,
    ) -> None:
        require_switches(dropout=dropout, weight_decay=weight_decay)
        if not (dropout or weight_decay):
            raise ValueError("With dropout=False and weight_decay=False there is nothing to steer.")
        self.dropout, self.weight_decay = dropout, weight_decay
        self.selection = Selection.of(include, exclude)
        self.policy = Adaptive(
            monitor, mode, max_dropout=max_dropout, strength=strength, pretrained=pretrained
        )
        super().__init__(monitor, mode, verbose)

    @property
    def moves(self) -> list[dict[str, float]]:
        """The epoch, step and settings after each decision."""
        return self.part.moves

    def _identity(self) -> dict[str, Any]:
        return {"dropout": self.dropout, "decay": self.weight_decay, **asdict(self.selection)}

    def _new_part(self) -> Adaptation:
        is_optional = self.selection == Selection.of("*", ())
        dropout = (
            Dropout(self.selection, "least", is_optional=is_optional) if self.dropout else None
        )
        decay = Decay(GroupChoice()) if self.weight_decay else None
        return Adaptation(self.policy, self._new_watch(), dropout, decay, "regularizer")
