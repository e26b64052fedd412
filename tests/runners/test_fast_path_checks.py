"""Modules with awkward habits get from the fast path what they get from a Trainer."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.runners.test_fast_path import run
from tests.support.studied import Net, table

CONFIG = SimpleNamespace(strength=0.0)


def freeze(model, frozen):
    for parameter in model.net[0].parameters():
        parameter.requires_grad = not frozen
    return 0


def fixed_noise(model):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return (model.net[0].weight * torch.randn(12, 6)).sum() / 10


# Each is a term of the loss, given the module and the inputs.
HABITS = {
    "none": lambda m, x: 0,
    "cached list": lambda m, x: 1e-4 * sum(w.abs().sum() for w in m.cached),
    "detached alias": lambda m, x: (m.net[0].weight - m.cached[0].detach() / 2).square().sum(),
    "anchor": lambda m, x: (m.cached[0] - m.anchor).square().sum(),
    "freezes": lambda m, x: freeze(m, True),
    "shared config": lambda m, x: CONFIG.strength * m(x).square().mean(),
    "held config": lambda m, x: m.config.strength * m(x).square().mean(),
    "environment": lambda m, x: (
        m.is_from_the_start * float(os.environ["STRENGTH"]) * m(x).square().mean()
    ),
    "own setting": lambda m, x: m.strength * m(x).square().mean(),
    "type of a setting": lambda m, x: isinstance(m.strength, float) * m(x).square().mean(),
    "unregistered layer": lambda m, x: m(m.hidden[0](x)).square().mean(),
    "last gradient": lambda m, x: (m.net[0].weight.grad is None) * m(x).square().mean(),
    "fixed noise": lambda m, x: fixed_noise(m),
    "checkpointing": lambda m, x: checkpoint(m.net, x, use_reentrant=False).square().mean(),
}


class Habitual(Net):
    def __init__(self, habit, first_epoch, strength, has_tensor_rate, is_tied):
        super().__init__(dropout=0.2)
        CONFIG.strength, os.environ["STRENGTH"] = strength * ("config" in habit), "0"
        if habit == "environment":
            os.environ["STRENGTH"] = str(strength)
        self.habit, self.first_epoch, self.strength = habit, first_epoch, strength
        self.has_tensor_rate, self.is_from_the_start = has_tensor_rate, first_epoch == 0
        self.cached, self.config = [self.net[0].weight], CONFIG
        self.register_buffer("anchor", self.net[0].weight.detach().clone())
        if habit == "unregistered layer":
            self.hidden = [nn.Linear(6, 6).requires_grad_(False)]
        if is_tied:
            self.back = nn.Parameter(self.net[0].weight.t())

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        if hasattr(self, "back"):
            inputs = inputs + self.net[0](inputs).tanh() @ self.back.T
        loss = F.cross_entropy(self(inputs), labels)
        return loss + (
            HABITS[self.habit](self, inputs) if self.current_epoch >= self.first_epoch else 0
        )

    def configure_optimizers(self):
        rate = 0.03 + 4e-5 * self.strength
        return torch.optim.SGD(
            self.parameters(), torch.tensor(rate) if self.has_tensor_rate else rate
        )


@pytest.mark.parametrize("habit", HABITS)
@settings(max_examples=3)
@given(
    first_epoch=st.integers(0, 2),
    has_tensor_rate=st.booleans(),
    is_tied=st.sampled_from([False, False, False, True]),
    threads=st.sampled_from([2, 1]),
)
def test_generated_modules(habit, threads, **habits):
    jobs = [{"habit": habit, "strength": strength, **habits} for strength in (0.1, 0.9)]
    torch.set_num_threads(threads)
    try:
        fast, reference = (run(Habitual, runner, jobs, table()) for runner in ("auto", "trainer"))
    finally:
        torch.set_num_threads(1)
        del os.environ["STRENGTH"]
    for ours, theirs in zip(fast, reference, strict=True):
        assert ours.runner == "stacked", ours.reason
        torch.testing.assert_close(
            ours.model.state_dict(), theirs.model.state_dict(), atol=3e-6, rtol=1e-5
        )
    assert type(CONFIG.strength) is float
    if habit == "none" and not habits["is_tied"]:
        assert "stacked under" in fast[0].reason


def test_a_config_among_the_settings_is_left_as_it_was():
    class Configured(Net):
        def __init__(self, config):
            super().__init__(lr=config.lr)
            self.config = config

    configs = [SimpleNamespace(lr=0.01), SimpleNamespace(lr=0.05)]
    run(Configured, "stacked", [{"config": config} for config in configs], table())
    assert [config.lr for config in configs] == [0.01, 0.05]


def test_a_stacked_validation_is_held_to_a_plain_one():
    class Aliased(Net):
        def __init__(self):
            super().__init__()
            self.cached = [self.net[0].weight]

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.cached[0].norm() + 0 * self(batch[0]).sum())

    fast, reference = (run(Aliased, runner, [{}], table()) for runner in ("stacked", "trainer"))
    for ours, theirs in zip(fast, reference, strict=True):
        assert ours.scores["held_out"] == pytest.approx(theirs.scores["held_out"], rel=1e-4)
