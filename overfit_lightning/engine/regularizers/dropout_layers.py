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
        return _dropped(self, input, self.rate_tensor, (1 - self.rate_tensor).clamp(min=1e-12))


class CpuDropout(nn.Dropout):
    """torch's own masks cost a CPU three times as much, and more the nearer the rate is to 0.5."""

    def forward(self, input: Tensor) -> Tensor:
        is_plain = type(input) is Tensor and input.layout == torch.strided and not input.is_nested
        if self.training and 0 < self.p < 1 and is_plain and input.is_cpu:
            return _dropped(self, input, self.p, 1 - self.p)
        return super().forward(input)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy that is made during the fit is of the user's own class."""
        return nn.Dropout, (), self.__getstate__()


def _dropped(layer: nn.Dropout, input: Tensor, rate: Any, kept: Any) -> Tensor:
    factors = torch.rand_like(input, dtype=torch.float32).ge_(rate).div_(kept).to(input.dtype)
    return input.mul_(factors) if layer.inplace else input * factors
