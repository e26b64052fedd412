"""The callback that tunes dropout and weight decay during the run."""

from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from overfit_lightning.callbacks.decay_knob import GroupChoice
from overfit_lightning.callbacks.dropout_sites import find_dropout_sites, select_dropout_sites
from overfit_lightning.callbacks.patterns import Patterns, Selection
from overfit_lightning.callbacks.steerer import Steerer
from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.names import Mode


class AutoRegularizer(Steerer):
    """Raises and lowers dropout and weight decay from validation feedback.

    It starts from the model's own settings. It adds regularisation while training gains and
    validation does not follow, takes it back if both sides get worse, and lowers the model's
    own settings while it underfits.

    Args:
        monitor: The validation loss to steer by. By default it is found by name.
        mode: ``"max"`` to steer by a score instead; inferred where the name leaves no doubt.
        dropout: Steer the dropout rates, if the model has any.
        weight_decay: Steer the weight decay, sparing biases and norms.
        include: Glob patterns on the names of the dropout layers to steer. By default, all.
        exclude: Patterns to leave alone.
        max_dropout: The highest rate that it sets.
        strength: Scales the weight decay that it adds.
        pretrained: Go gently. By default this is read off the weights.
        verbose: Print what it steers, and the values that it settled on.
    """

    _NAME = "regularizer"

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
        if not (dropout or weight_decay):
            raise ValueError("With dropout=False and weight_decay=False there is nothing to steer.")
        self.dropout, self.weight_decay = dropout, weight_decay
        self.selection = Selection.of(include, exclude)
        policy = Adaptive(
            monitor, mode, max_dropout=max_dropout, strength=strength, pretrained=pretrained
        )
        super().__init__(policy, "epoch", False, verbose)

    def _identity(self) -> dict[str, Any]:
        return {"dropout": self.dropout, "decay": self.weight_decay, **asdict(self.selection)}

    def _attach(self, trainer: Trainer, module: LightningModule) -> None:
        is_choosy = self.selection != Selection.of("*", ())
        if self.dropout and (is_choosy or find_dropout_sites(module)):
            self._take_dropout(trainer, select_dropout_sites(module, self.selection), None)
        if self.weight_decay:
            self._take_decay(trainer, GroupChoice())
        if not self._knobs.held():
            raise ValueError(
                "AutoRegularizer has nothing to steer: it found no dropout layer, and no "
                "optimiser with a weight decay. Add nn.Dropout layers; p=0 will do."
            )
