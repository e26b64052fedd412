"""Keeps the weights that scored best, and puts them back in the model."""

from contextlib import ExitStack

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.interrupts import uninterrupted
from overfit_lightning.engine.weights import copies, shards
from overfit_lightning.engine.weights.folding import Folding
from overfit_lightning.engine.weights.frozen import FrozenWeights
from overfit_lightning.engine.weights.predictions import Predictions
from overfit_lightning.engine.weights.shards import Weights


class BestWeights:
    """One copy on the CPU, without the frozen weights.

    Attributes:
        weights: The best or, once the model holds those, the last. So a checkpoint that is saved
            after the fit can still resume it exactly. ``None`` if there are none.
    """

    def __init__(
        self, host: Host, folding: Folding, weights: Weights | None, model_holds_best: bool
    ) -> None:
        self._host, self._folding = host, folding
        shards.reshard(host.model)
        self.weights = weights and shards.spread_like(weights, host.model)
        self.model_holds_best = model_holds_best
        self._frozen = FrozenWeights(host.model, weights)
        self._copies_early = host.may_swap_after_scoring()
        self._candidate: Weights | None = None
        self._recording = ExitStack()
        self._latest = self._best = Predictions(host)

    def before_step(self) -> None:
        if self._frozen and (thawed := self._frozen.take_thawed()) and self.weights is not None:
            self.weights = thawed | self.weights

    def account_for_changes(self) -> None:
        """Add the frozen weights that have been written to, or give up a copy that lacks them."""
        changed = self._frozen.take_changed(self._folding.tensors) if self._frozen else {}
        if changed and self.weights is not None:
            is_lost = any(former is None for former in changed.values())
            self.weights = None if is_lost else changed | self.weights

    def before_first_batch(self) -> None:
        self._latest = Predictions(self._host)
        self._recording.enter_context(self._latest.recording())

    def after_first_batch(self) -> None:
        """Only now has DDP shared its buffers."""
        self.stop_recording()
        self.account_for_changes()
        # An average that other code has swapped in may be gone before its score is known.
        if self._copies_early:
            self._candidate = self._copy()

    def stop_recording(self) -> None:
        self._recording.close()

    def end_check(self, *, is_best: bool) -> None:
        if is_best:
            self.weights = None  # freed before the next copy is made
            self.weights, self._best = self._candidate or self._copy(), self._latest
        self._candidate, self._latest = None, self._best

    @uninterrupted()
    def exchange(self) -> None:
        """Raises ``WeightsDoNotFitError`` if the model's structure has changed."""
        assert self.weights is not None
        model = self._host.model
        # An optimiser that moves the weights on eval() must do so now, and not to the best.
        for optimizer in self._host.optimizers if not self.model_holds_best else ():
            if has_modes(optimizer):
                optimizer.eval()  # type: ignore[attr-defined]
        with self._folding.unfolded():
            self.weights = copies.exchange_weights(model, self.weights, self._frozen)
        self._folding.follow_modes()
        self.model_holds_best = not self.model_holds_best

    def reproduce(self, score: tuple[str, float] | None) -> list[str] | None:
        """As ``Predictions.reproduce``, for the check that was best."""
        return self._best.reproduce(self._folding, score)

    def _copy(self) -> Weights:
        with self._folding.unfolded(exactly=True):
            return copies.copy_weights(self._host.model, self._frozen)


def has_modes(optimizer: object) -> bool:
    """Schedule-free optimisers do: they train at one point and are validated at another."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
