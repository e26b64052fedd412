"""Gaussian noise on the inputs of training batches."""

from functools import partial

import torch
from torch import Tensor

from overfit_lightning.engine.regularizers.augment import Transform
from overfit_lightning.engine.regularizers.batch_edit import Key


class Noise(Transform):
    """``std`` is in the inputs' own units."""

    def __init__(self, label: str, std: float, key: Key | None) -> None:
        super().__init__(label, partial(_add_noise, std=std), key)


def _add_noise(inputs: Tensor, std: float) -> Tensor:
    if not inputs.is_floating_point():
        raise ValueError(f"InputNoise needs floating-point inputs, got {inputs.dtype}.")
    return inputs.add_(torch.randn_like(inputs), alpha=std)
