import copy

import lightning as L
import pytest
import torch
from torch import nn

import overfit_lightning as ol
from overfit_lightning.engine.regularizers.dropout_layers import CpuDropout
from tests.support.tiny import Net, fit


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inplace", [False, True])
def test_it_drops_and_scales_as_torch_does(dtype, inplace):
    torch.manual_seed(0)
    inputs = torch.ones(100_000, dtype=dtype, requires_grad=True)
    ours, stock = (kind(0.25, inplace)(inputs.clone()) for kind in (CpuDropout, nn.Dropout))
    torch.testing.assert_close(ours.unique(), stock.unique())
    assert (ours == 0).double().mean() == pytest.approx(0.25, abs=0.005)
    ours.sum().backward()
    assert torch.equal(inputs.grad, ours)
    assert CpuDropout(0.25).eval()(inputs) is inputs


def test_neither_the_model_nor_a_copy_of_it_keeps_the_class():
    class Copier(L.Callback):
        def on_train_end(self, trainer, module):
            self.kind, self.copy = type(module.net[3]), copy.deepcopy(module.net[3])

    module, copier = Net(), Copier()
    fit(module, ol.AutoRegularizer(), copier, max_epochs=12)
    assert copier.kind is CpuDropout
    assert type(module.net[3]) is type(copier.copy) is nn.Dropout
    assert copier.copy.p == module.net[3].p != 0.2
