"""The classes that an ``nn.Dropout`` takes on while its rate is being set."""

from typing import Any

import torch
from torch import Tensor, nn


class TensorRateDropout(nn.Dropout):
    """Reads its rate from a tensor, so that compiled code need not change."""

    rate: float
    rate_tensor: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        kept = (1 - self.rate_tensor).clamp(min=1e-12)
        return dropped(input, self.rate_tensor, kept, self.inplace)


class CpuDropout(nn.Dropout):
    """torch's own masks cost a CPU three times as much, and more the nearer the rate is to 0.5."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and 0 < self.p < 1 and is_plain(input) and input.is_cpu:
            return dropped(input, self.p, 1 - self.p, self.inplace)
        return super().forward(input)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy that is made during the fit is of the user's own class."""
        return nn.Dropout, (), self.__getstate__()


def is_plain(values: Tensor) -> bool:
    return type(values) is Tensor and values.layout == torch.strided and not values.is_nested


def dropped(input: Tensor, rate: Any, kept: Any, in_place: bool = False) -> Tensor:
    factors = torch.rand_like(input, dtype=torch.float32).ge_(rate).div_(kept).to(input.dtype)
    return input.mul_(factors) if in_place else input * factors
