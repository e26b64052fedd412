"""Two kinds of decay that act on particular layers, beside any on all the weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.layers import layers_by_name
from overfit_lightning.engine.regularizers.decay import Decay
from overfit_lightning.engine.regularizers.optimizer_contents import OptimizerCopies
from overfit_lightning.engine.regularizers.parameter_groups import GroupChoice
from overfit_lightning.engine.weights import shards


class LayerDecay(Decay, ABC):
    """``general`` is the decay of all the weights, which knows the optimisers' copies of them."""

    def __init__(self, general: Decay) -> None:
        super().__init__(GroupChoice())
        self._general = general
        self._chosen: set[int] = set()

    def attach(self, host: Host, own: dict[str, float]) -> None:
        layers = self._layers_in(host.model)
        self._chosen = {id(x) for layer in layers for x in layer.parameters() if x.requires_grad}
        super().attach(host, own)

    def copies(self, host: Host) -> OptimizerCopies:
        return self._general.copies(host)

    def claims(self) -> set[str]:
        return set()

    @abstractmethod
    def _layers_in(self, model: nn.Module) -> Iterable[nn.Module]: ...

    def _takes(self, weight: Tensor, in_model: set[int]) -> bool:
        is_chosen = id(weight) in self._chosen and weight.is_floating_point()
        return is_chosen and super()._takes(weight, in_model)


class EmbeddingDecay(LayerDecay):
    """The vectors of rare tokens otherwise keep their random start, by which rows are memorised."""

    name = "embedding_decay"

    def _layers_in(self, model: nn.Module) -> Iterable[nn.Module]:
        return (x for x in model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))


class Sparsity(LayerDecay):
    """Moves each weight of one layer a fixed step towards zero, as the lasso does."""

    name = "sparsity"

    def __init__(self, general: Decay) -> None:
        super().__init__(general)
        self._layer: str | None = None

    def place(self, host: Host, layer: str | None) -> None:
        self._layer = layer
        self.attach(host, dict(self.own))

    def _layers_in(self, model: nn.Module) -> Iterable[nn.Module]:
        return [x for name, x in layers_by_name(model).items() if name == self._layer]

    def _take_off(self, weight: Tensor, share: Any) -> None:
        norm = weight.norm(dtype=torch.promote_types(weight.dtype, torch.float32))
        step = share * shards.whole(norm) / max(weight.numel(), 1) ** 0.5
        weight = shards.local(weight)
        # Smaller weights stay, since exact zeros would look like pruning.
        weight.sub_(weight.abs().gt_(step).mul_(step).copysign_(weight))
