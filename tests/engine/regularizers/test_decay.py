"""The adaptive decay means the same for every optimiser, and leaves the optimiser alone."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.optim import ZeroRedundancyOptimizer

import overfit_lightning as ol
from overfit_lightning.curves.adaptive import Controller
from overfit_lightning.curves.strengths import Strengths
from tests.support.awkward import Lookahead, MasterWeights, Plain, SparseBins
from tests.support.tiny import make_trainer

SHARE, STEPS = 0.002, 100


@pytest.fixture(autouse=True)
def _fixed_share(monkeypatch):
    monkeypatch.setattr(Controller, "strengths", lambda *_, **__: Strengths(decay=4 * SHARE))


class Idle(Plain):
    """Every gradient is zero, so only decay moves the weights."""

    def training_step(self, batch, batch_idx):
        return 0 * self.loss(batch)


def shrinkage(module, *callbacks, **options):
    """What is left of the first layer's weight, and of the last one's bias."""
    first, last = next(module.parameters()), module.net[-1].bias
    before = first.norm().item(), last.norm().item()
    make_trainer(*callbacks, max_epochs=STEPS // 4, **options).fit(module)
    return first.float().norm().item() / before[0], last.float().norm().item() / before[1]


def decay():
    return ol.AutoRegularizer(dropout=False)


@pytest.mark.parametrize(
    ("first", "optimizer"),
    [
        (None, partial(torch.optim.AdamW, lr=0.05, weight_decay=0.1)),
        (None, partial(torch.optim.Adam, lr=1e-3)),
        (None, torch.optim.Rprop),
        (None, partial(torch.optim.Adafactor, lr=0.01)),
        (None, partial(MasterWeights, weight_decay=1e-3)),
        (None, Lookahead),
        (SparseBins, partial(torch.optim.SGD, lr=0.1)),
    ],
    ids=["AdamW", "Adam", "Rprop", "Adafactor", "master weights", "Lookahead", "sparse"],
)
def test_the_same_share_comes_off_beside_the_optimisers_own(first, optimizer):
    own = shrinkage(Idle(first, optimizer))
    weight, bias = shrinkage(Idle(first, optimizer), decay())
    assert weight / own[0] == pytest.approx((1 - SHARE) ** STEPS, rel=0.01)
    assert bias == own[1]


def test_half_precision_does_not_round_it_away():
    module = Idle(optimizer=partial(torch.optim.SGD, lr=0.1))
    weight, _ = shrinkage(module, decay(), precision="bf16-true")
    assert weight == pytest.approx((1 - SHARE) ** STEPS, rel=0.03)


def test_it_follows_the_learning_rate_down():
    class Cooling(Idle):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [10], 0.5)]

    expected = (1 - SHARE) ** 40 * (1 - SHARE / 2) ** 60
    assert shrinkage(Cooling(), decay())[0] == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "make", [decay, partial(ol.WeightPenalty, 0.1, exact_zeros=True)], ids=["decay", "penalty"]
)
def test_a_step_that_the_scaler_skips_changes_nothing(make, fused):
    class Overflowing(Plain):
        def on_after_backward(self):
            self.net[0].weight.grad.fill_(torch.inf)

    module = Overflowing(optimizer=partial(torch.optim.AdamW, lr=0.05, fused=fused))
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert shrinkage(module, make(), plugins=plugin) == pytest.approx((1, 1), rel=1e-5)


def test_zero_redundancy(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, lr=0.1)
        weight, _ = shrinkage(Idle(optimizer=optimizer), decay())
    finally:
        dist.destroy_process_group()
    assert weight == pytest.approx((1 - SHARE) ** STEPS, rel=0.01)
