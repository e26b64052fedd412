"""A moving average of some of a model's tensors, which can take their place for a while."""

import torch
from torch import Tensor, nn

from overfit_lightning.engine.interrupts import uninterrupted
from overfit_lightning.engine.weights import shards, sparsity
from overfit_lightning.engine.weights.samples import same_values

Tensors = dict[str, Tensor]


class MovingAverage:
    """Follows tensors by name.

    Attributes:
        live: The model's own tensors.
        raw: Their values in training, while they hold the average instead.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.live: Tensors = {}
        self.values: Tensors = {}
        self.raw: Tensors | None = None

    def follow(self, tensors: Tensors) -> None:
        names = {id(tensor): name for name, tensor in self.live.items()}
        for name, tensor in tensors.items():
            if self.live.get(former := names.get(id(tensor), name)) is tensor:
                # Pruning gives a parameter another name.
                self.live[name], self.values[name] = self.live.pop(former), self.values.pop(former)
            else:
                # In half precision most updates to an average would round away.
                dtype = torch.promote_types(tensor.dtype, torch.float32)
                self.live[name], self.values[name] = tensor, tensor.detach().to(dtype, copy=True)

    @torch.no_grad()
    def update(self, weight: float) -> None:
        averages = list(map(shards.local, self.values.values()))
        pairs = zip(map(shards.local, self.live.values()), averages, strict=True)
        current = [x if x.dtype == average.dtype else x.to(average.dtype) for x, average in pairs]
        torch._foreach_lerp_(averages, current, weight)

    @torch.no_grad()
    def keep_zeros(self) -> None:
        """An average would fill in the weights that pruning has only lately set to zero."""
        for name, tensor in self.live.items():
            if tensor.ndim > 1 and sparsity.zero_share(tensor) > sparsity.NOTABLE:
                shards.local(self.values[name]).masked_fill_(shards.local(tensor) == 0, 0)

    @uninterrupted()
    def swap_in(self) -> None:
        self.raw = {name: tensor.detach().clone() for name, tensor in self.live.items()}
        self._write(self.values)

    @uninterrupted()
    def swap_out(self) -> None:
        self._write(self.raw or {})
        self.raw = None

    @torch.no_grad()
    def carry_over_edits(self) -> list[str]:
        """Pass on to training what has been written into swapped-in parameters, and name them."""
        assert self.raw is not None
        edited = []
        for name, tensor in self.live.items():
            now, average = shards.local(tensor), shards.local(self.values[name]).to(tensor.dtype)
            if isinstance(tensor, nn.Parameter) and not same_values(now, average):
                raw = shards.local(self.raw[name])
                raw.copy_(torch.where(now == average, raw, now))
                edited.append(name)
        return edited

    @torch.no_grad()
    def _write(self, values: Tensors) -> None:
        shards.reshard(self._model)  # or the next forward would use the copies gathered before
        for name, value in values.items():
            self.live[name].copy_(value)
