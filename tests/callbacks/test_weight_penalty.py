from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from sklearn.datasets import make_regression
from sklearn.linear_model import ElasticNet, Lasso, MultiTaskLasso, Ridge
from torch import nn

import overfit_lightning as ol
from tests.support.tiny import Manual, Net, fit

INPUTS, TARGETS = make_regression(80, 12, n_informative=4, n_targets=2, noise=20, random_state=0)
TARGETS = TARGETS / 100 + 1


class Linear(L.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.optimizer = nn.Linear(12, 2), optimizer

    def training_step(self, batch, batch_idx):
        return (self.layer(batch[0]) - batch[1]).square().sum(1).mean() / 2

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)]


@pytest.mark.parametrize(
    "optimizer",
    [partial(torch.optim.SGD, lr=0.1, momentum=0.8), partial(torch.optim.Adam, lr=0.03)],
    ids=["SGD", "Adam"],
)
@pytest.mark.parametrize(
    ("penalty", "reference"),
    [
        ({"l1": 0.1, "exact_zeros": True}, Lasso(0.1)),
        ({"l1": 0.1}, Lasso(0.1)),
        ({"l2": 0.2}, Ridge(2 * 80 * 0.2)),
        ({"l1": 0.1, "l2": 0.05, "exact_zeros": True}, ElasticNet(0.2, l1_ratio=0.5)),
        ({"group_lasso": 0.1, "exact_zeros": True}, MultiTaskLasso(0.1)),
    ],
    ids=str,
)
def test_reaches_scikit_learns_coefficients(penalty, reference, optimizer):
    module, batch = Linear(optimizer), tuple(torch.tensor(x).float() for x in (INPUTS, TARGETS))
    train = torch.utils.data.DataLoader([batch] * 50, batch_size=None)
    fit(module, ol.WeightPenalty(**penalty), data=[train], max_epochs=8)
    weights, expected = module.layer.weight.detach().numpy(), reference.fit(INPUTS, TARGETS).coef_
    assert weights == pytest.approx(expected, abs=0.02 if "group_lasso" in penalty else 3e-3)
    assert module.layer.bias.tolist() == pytest.approx(reference.intercept_, abs=5e-3)
    if penalty.get("exact_zeros"):
        assert np.array_equal(weights == 0, expected == 0)
        assert (weights == 0).any()


def penalty_of(weight, strength=1.0):
    return strength * (
        0.01 * weight.abs().sum() + 0.02 * weight.square().sum() + 0.03 * weight.norm(dim=0).sum()
    )


def scaling():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024.0))]


@pytest.mark.parametrize(
    ("base", "optimizer", "options"),
    [
        (Net, {}, dict),
        (Net, {}, lambda: {"accumulate_grad_batches": 2}),
        (Net, {}, lambda: {"gradient_clip_val": 0.1}),
        (Net, {}, lambda: {"plugins": scaling()}),
        (Net, {"fused": True}, lambda: {"plugins": scaling()}),
        (Manual, None, dict),
    ],
    ids=["plain", "accumulated", "clipped", "scaled", "fused and scaled", "manual"],
)
def test_equals_the_penalty_written_into_the_loss(base, optimizer, options):
    class Reference(base):
        penalised = False

        def loss(self, batch):
            weights = (self.net[0].weight, self.net[4].weight) if self.penalised else ()
            return super().loss(batch) + sum(map(penalty_of, weights))

        def configure_optimizers(self):
            if optimizer is None:
                return [
                    torch.optim.SGD(part.parameters(), 0.1) for part in (self.net[:2], self.net[2:])
                ]
            return torch.optim.SGD(self.parameters(), 0.1, **optimizer)

    weights = []
    for penalised, callbacks in (
        (True, []),
        (False, [ol.WeightPenalty(0.01, 0.02, 0.03)]),
        (False, []),
    ):
        module = Reference()
        module.penalised = penalised
        fit(module, *callbacks, **options())
        weights.append(module.net[0].weight)
    assert torch.allclose(weights[0], weights[1], atol=2e-4)
    assert not torch.allclose(weights[0], weights[2], atol=5e-3)


def test_patterns_and_a_schedule():
    class Still(Net):
        def training_step(self, batch, batch_idx):
            return 0 * self.loss(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, start = Still(), Net()
    fit(module, ol.WeightPenalty(l2={1: 0.5, 3: 1.0}, include="net.4"))
    assert torch.allclose(module.net[4].weight, start.net[4].weight * 0.9**8 * 0.8**4)
    assert torch.equal(module.net[4].bias, start.net[4].bias)
    assert torch.equal(module.net[0].weight, start.net[0].weight)


def test_sparse_and_missing_gradients():
    class Embedding(Net):
        def __init__(self):
            super().__init__()
            self.table, self.unused = nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2)

        def training_step(self, batch, batch_idx):
            return 0 * self.table(batch[1]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, start = Embedding(), Embedding()
    fit(module, ol.WeightPenalty(l2=0.5))
    assert torch.allclose(module.unused.weight, start.unused.weight * 0.9**16)
    assert module.table.weight[:3].norm() < 0.5 * start.table.weight[:3].norm()
    assert torch.equal(module.table.weight[3:], start.table.weight[3:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "would do nothing"),
        ({"l1": -1}, "`l1` must be"),
        ({"l2": 1, "exact_zeros": True}, "makes no zeros"),
        ({"l1": 1, "include": "head"}, "'head' matches no parameter.*net.0.weight"),
        ({"l1": 1, "include": "*.bias"}, "only biases and norms"),
        ({"group_lasso": 1, "group_dim": 2}, "makes no groups"),
    ],
)
def test_says_what_is_wrong(options, message):
    with pytest.raises(ValueError, match=message):
        fit(Net(), ol.WeightPenalty(**options))
