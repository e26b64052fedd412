import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

import overfit_lightning as ol
from overfit_lightning.schedules import EarlyDropout, Linear
from tests.support.tiny import Manual, Net, Stream, Witness, fit, loaders


def rates(schedule, interval="epoch", module=None, **options):
    witness = Witness()
    fit(module or Net(), ol.DropoutScheduler(schedule, interval), witness, **options)
    return witness.dropouts


def carrying(**layers):
    module = Net()
    for name, layer in layers.items():
        module.add_module(name, layer)
    return module


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Linear(0.0, 0.3), [0.0, 0.1, 0.2, 0.3]),
        (0.4, [0.4] * 4),
        ({1: 0.5, 3: 0.0}, [0.2, 0.5, 0.5, 0.0]),
        (lambda epoch: epoch / 5, [0.0, 0.2, 0.4, 0.6]),
        (EarlyDropout(0.1, 0.5), [0.1, 0.1, 0.0, 0.0]),
    ],
)
def test_by_epoch(schedule, expected):
    assert rates(schedule) == pytest.approx([rate for rate in expected for _ in range(4)])


@pytest.mark.parametrize(
    ("module", "options", "steps"),
    [
        (Net, {}, 16),
        (Net, {"max_steps": 6}, 6),
        (Net, {"accumulate_grad_batches": 3}, 8),
        (Net, {"limit_train_batches": 2}, 8),
        (Manual, {}, 16),
        (Manual, {"max_steps": 12}, 6),
    ],
)
def test_by_step_a_schedule_spans_the_planned_run(module, options, steps):
    seen = rates(Linear(0.0, 0.5), "step", module(), **options)
    assert sorted(set(seen)) == pytest.approx(torch.linspace(0, 0.5, steps).tolist())


def test_by_epoch_max_steps_sets_the_span():
    assert rates(Linear(0.0, 0.5), max_epochs=None, max_steps=10)[::4] == [0.0, 0.25, 0.5]


def test_a_run_of_unknown_length_needs_a_span():
    stream = DataLoader(Stream(), 8), loaders()[1]
    with pytest.raises(ValueError, match=r"length is unknown.*over="):
        rates(Linear(0.0, 0.5), "step", data=stream)
    assert rates(Linear(0.0, 0.5, over=3), "step", data=stream)[:4] == [0.0, 0.25, 0.5, 0.5]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.Dropout, (100, 100)),
        (nn.Dropout1d, (100, 100, 1)),
        (nn.Dropout2d, (100, 100, 1, 1)),
        (nn.Dropout3d, (100, 100, 1, 1, 1)),
        (nn.AlphaDropout, (100, 100)),
        (nn.FeatureAlphaDropout, (100, 100, 1, 1)),
    ],
)
def test_the_share_really_dropped(kind, shape):
    module = carrying(layer=kind(0.0))
    fit(module, ol.DropoutScheduler(0.3), max_epochs=1)
    output = module.layer.train()(torch.ones(shape))
    assert (output == output.min()).float().mean().item() == pytest.approx(0.3, abs=0.02)


def attention():
    layer = nn.MultiheadAttention(8, 2)
    return layer, lambda x: layer(x, x, x)[0]


def lstm():
    layer = nn.LSTM(8, 8, num_layers=2)
    return layer, lambda x: layer(x)[0]


def hugging_face(name, **options):
    transformers = pytest.importorskip("transformers")

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=1, **sizes, **options)
    layer = transformers.AutoModel.from_config(config)
    return layer, lambda x: layer(inputs_embeds=x).last_hidden_state


class DropPath(nn.Module):
    """Keeps its rate where timm's does; timm itself needs torchvision."""

    drop_prob = None

    def __init__(self):
        super().__init__()
        self.drop_prob = 0.0

    def forward(self, x):
        return x * x.new_empty(len(x), 1, 1).bernoulli_(1 - self.drop_prob)


@pytest.mark.parametrize(
    ("build", "include"),
    [
        (attention, "layer"),
        (lstm, "layer"),
        (lambda: hugging_face("llama", num_key_value_heads=2, vocab_size=9), "*.self_attn"),
        (
            lambda: hugging_face("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
            "*.attention.self",
        ),
        (lambda: (layer := DropPath(), layer), "layer"),
    ],
    ids=["attention", "lstm", "llama", "bert", "DropPath"],
)
def test_rates_held_as_numbers_take_effect(build, include):
    layer, forward = build()
    inputs = torch.randn(30, 5, 8)
    layer.train()
    assert torch.equal(forward(inputs), forward(inputs))
    module = carrying(layer=layer)
    fit(module, ol.DropoutScheduler(0.5, include=include), max_epochs=1)
    assert not torch.equal(forward(inputs), forward(inputs))
    assert module.net[3].p == 0.2


def test_patterns_choose_layers():
    def block():
        return nn.ModuleDict({"a": nn.Dropout(0.1), "b": nn.Dropout(0.2)})

    module = carrying(encoder=block(), decoder=block())
    fit(module, ol.DropoutScheduler(0.5, include=["encoder.*", "decoder"], exclude="*r.b"))
    assert [x.p for x in module.modules() if isinstance(x, nn.Dropout)] == [0.2, 0.5, 0.2, 0.5, 0.2]


def test_relative_schedule_keeps_proportions_and_does_not_compound():
    module, scheduler = Net(), ol.DropoutScheduler(Linear(0.5, 2.0), relative=True)
    for _ in range(2):
        witness = Witness()
        fit(module, scheduler, witness)
        assert witness.dropouts[::4] == pytest.approx([0.1, 0.2, 0.3, 0.4])


def test_says_when_there_is_nothing_to_schedule():
    with pytest.raises(ValueError, match=r"'encoder\.\*' matches no dropout.*net\.3"):
        fit(Net(), ol.DropoutScheduler(0.5, include="encoder.*"))
    module = carrying(rnn=nn.LSTM(2, 2))
    module.net[3], module.dropout = nn.Identity(), 0.2
    with pytest.raises(ValueError, match="no dropout in the model"):
        fit(module, ol.DropoutScheduler(0.5))


def test_two_schedulers_may_not_share_a_layer():
    with pytest.raises(ValueError, match=r"both set net\.3"):
        fit(Net(), ol.DropoutScheduler(0.5), ol.DropoutScheduler(0.1, include="net.3"))


def test_rates_out_of_range_are_refused():
    with pytest.raises(ValueError, match=r"from 0 to 1, got 1\.5"):
        ol.DropoutScheduler(Linear(0.0, 1.5))
    with pytest.raises(ValueError, match="got nan"):
        rates(lambda epoch: float("nan"))
    with pytest.raises(ValueError, match="`interval`"):
        ol.DropoutScheduler(0.1, "batch")


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.0)

    def forward(self, inputs):
        return self.dropout(inputs)


@pytest.mark.parametrize("how", ["wrapped", "in place", "method"])
def test_compiled_dropout_follows_every_step_with_one_compilation(how):
    dropped = []

    class Probing(Net):
        def training_step(self, batch, batch_idx):
            output = self.probe(torch.ones(200, 200))
            dropped.append((output == 0).float().mean().item())
            assert output.mean().item() == pytest.approx(1, abs=0.03)
            return self.loss(batch)

    torch.compiler.reset()
    module, probe, counter = Probing(), Probe(), CompileCounter()
    options = {"backend": counter, "fullgraph": True}
    module.probe = torch.compile(probe, **options) if how == "wrapped" else probe
    if how == "in place":
        probe.compile(**options)
    elif how == "method":
        probe.forward = torch.compile(probe.forward, **options)
    fit(module, ol.DropoutScheduler(Linear(0.0, 0.6), "step", include="probe.dropout"))
    assert dropped == pytest.approx(torch.linspace(0, 0.6, 16).tolist(), abs=0.01)
    assert counter.frame_count == 1
    assert (type(probe.dropout), probe.dropout.p) == (nn.Dropout, 0.6)


def test_compiled_attention_moves_in_a_few_levels():
    seen = []

    class Attending(Net):
        def forward(self, inputs):
            seen.append(round(encoder.self_attn.dropout, 6))
            return self.net(self.encoder(inputs[:, None])[:, 0])

    torch.compiler.reset()
    limit, counter = torch._dynamo.config.cache_size_limit, CompileCounter()
    module, encoder = Attending(), nn.TransformerEncoderLayer(6, 1, 8, 0.0, batch_first=True)
    module.encoder = torch.compile(encoder, backend=counter, fullgraph=True)
    fit(module, ol.GapMonitor(), ol.DropoutScheduler(Linear(0.0, 0.3), "step"), max_epochs=5)
    assert sorted(set(seen)) == pytest.approx([0.0, 0.1, 0.2, 0.3])
    assert counter.frame_count <= 12
    assert torch._dynamo.config.cache_size_limit == limit
