"""Tells which weights stay as they are, and so need no copy."""

from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor, nn

from overfit_lightning.engine.weights import shards
from overfit_lightning.engine.weights.samples import SAMPLE_SIZE, same_values, sample_of
from overfit_lightning.engine.weights.shards import Weights

_LARGE_BUFFER = 2**18
# Small ones are remembered whole, up to this many values in all, in case they do change.
_REMEMBERED = 2**21


class FrozenWeights:
    """The entries of a state dict that need no gradient, for as long as they do not change.

    Args:
        copied: The names in a copy that exists already. All others were frozen when it was made.
    """

    def __init__(self, model: nn.Module, copied: Container[str] | None) -> None:
        self._model = model
        state = model.state_dict(keep_vars=True)
        frozen = {
            name: x
            for name, x in state.items()
            if isinstance(x, Tensor) and not nn.parameter.is_lazy(x)
            if (_looks_frozen(x) if copied is None else name not in copied)
        }
        self._samples: dict[str, tuple[int, Tensor]] = {}
        room = _REMEMBERED
        for name in sorted(frozen, key=lambda name: frozen[name].numel()):
            room -= frozen[name].numel()
            size = frozen[name].numel() if room >= 0 else SAMPLE_SIZE
            self._samples[name] = size, sample_of(frozen[name], size)
        self._parameters = {k: x for k, x in frozen.items() if isinstance(x, nn.Parameter)}

    def __contains__(self, name: object) -> bool:
        return name in self._samples

    def __bool__(self) -> bool:
        return bool(self._samples)

    def take_thawed(self) -> Weights:
        """Copies of those that are about to be trained. Ask before each step."""
        thawed = [name for name, x in self._parameters.items() if x.requires_grad]
        copies = {name: self._parameters[name].detach().to("cpu", copy=True) for name in thawed}
        self._drop(thawed)
        return copies

    def take_changed(self, folding: Iterable[Tensor]) -> Weights:
        """Those that other code has written to: their former values, or ``None`` if unknown."""
        state, ignored = self._model.state_dict(keep_vars=True), set(map(id, folding))
        changed: Weights = {}
        for name, (size, sample) in self._samples.items():
            now = state.get(name)
            if now is None or id(now) in ignored or same_values(sample_of(now, size), sample):
                continue
            is_whole = sample.numel() == now.numel() and not shards.is_sharded(now)
            changed[name] = sample.view(now.shape) if is_whole else None
        self._drop(changed)
        return changed

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            del self._samples[name]
            self._parameters.pop(name, None)


def _looks_frozen(tensor: Any) -> bool:
    if isinstance(tensor, nn.Parameter):
        return not tensor.requires_grad
    return sample_of(tensor, 1).numel() > 0 and tensor.numel() > _LARGE_BUFFER
