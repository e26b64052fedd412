"""The callback that tunes regularisation during the run."""

from dataclasses import asdict
from typing import Any

from overfit_lightning.callbacks.watching import WatchingCallback
from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.arguments import require_switches
from overfit_lightning.curves.names import Mode
from overfit_lightning.engine.adaptation import Adaptation, Reach
from overfit_lightning.engine.patterns import Patterns, Selection
from overfit_lightning.engine.regularizers.toolkit import Toolkit


class AutoRegularizer(WatchingCallback[Adaptation]):
    """Raises and lowers regularisation from validation feedback.

    It starts from the model's own settings, and adds remedies as a gap opens. It edits inputs
    only where validation shows that to be safe, tries less from time to time, and takes back
    what does harm.

    Args:
        monitor: The validation loss to steer by. By default it is found by name.
        mode: ``"max"`` to steer by a score instead; inferred where the name leaves no doubt.
        dropout: Steer dropout. ``False`` also switches off ``add_dropout``.
        weight_decay: Add decoupled weight decay to the optimiser's own, sparing biases and norms.
            ``False`` also switches off ``sparsity`` and ``embedding_decay``.
        add_dropout: Put dropout before the hidden layers of a network that has none.
        sparsity: Move the weights of a linear first layer towards zero, as the lasso does.
        embedding_decay: Decay embeddings more than the other weights.
        noise: Add noise to continuous inputs.
        shifts: Shift, stretch and turn images a little, and shift and stretch signals.
        flips: Mirror images.
        calibrate: Scale a classifier's last layer once the best weights are restored.
        include: Glob patterns on the names of the dropout layers to steer. By default, all.
        exclude: Patterns to leave alone.
        max_dropout: The highest rate that it sets.
        strength: Scales the three kinds of decay.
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
        add_dropout: bool = True,
        sparsity: bool = True,
        embedding_decay: bool = True,
        noise: bool = True,
        shifts: bool = True,
        flips: bool = True,
        calibrate: bool = True,
        include: Patterns = "*",
        exclude: Patterns = (),
        max_dropout: float = 0.5,
        strength: float = 1.0,
        pretrained: bool | None = None,
        verbose: bool = True,
    ) -> None:
        edits = {"noise": noise, "shifts": shifts, "flips": flips}
        decays = {"sparsity": sparsity, "embedding_decay": embedding_decay}
        require_switches(dropout=dropout, weight_decay=weight_decay, add_dropout=add_dropout)
        require_switches(**edits, **decays, calibrate=calibrate)
        switches = edits | {name: x and weight_decay for name, x in decays.items()}
        switches |= {"dropout": dropout, "added_dropout": dropout and add_dropout}
        self._remedies = [x for x, is_on in (switches | {"decay": weight_decay}).items() if is_on]
        if not self._remedies:
            raise ValueError("With every remedy switched off there is nothing to steer.")
        self.calibrate = calibrate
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

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of a ``FixedRegularizer`` that regularises as this did on average."""
        return self.part.fixed_arguments()

    def _identity(self) -> dict[str, Any]:
        return {"dropout": self.dropout, "decay": self.weight_decay, **asdict(self.selection)}

    def _new_part(self) -> Adaptation:
        tools = Toolkit.of(self._remedies, self.selection)
        options = Reach(self.calibrate, self.selection)
        return Adaptation(self.policy, self._new_watch(), tools, "regularizer", options)
