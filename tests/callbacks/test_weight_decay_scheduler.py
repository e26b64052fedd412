from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

import overfit_lightning as ol
from overfit_lightning.schedules import Linear
from tests.support.tiny import Manual, Net, Resumable, Witness, fit, same_weights


def optimised_by(build, base=Net):
    return type("Custom", (base,), {"configure_optimizers": build})()


def three_groups(module, decays=(0.1, 0.0, 0.02)):
    layers = zip((0, 1, 4), ("body", "norm", "head"), decays, strict=True)
    groups = [
        {"params": module.net[at].parameters(), "name": name, "weight_decay": decay}
        for at, name, decay in layers
    ]
    return torch.optim.AdamW(groups, 0.05)


def decays(module, *schedulers, **options):
    witness = Witness()
    fit(module, *schedulers, witness, **options)
    return witness.decays[::4]


def test_zero_decay_group_stays_exempt_even_when_the_schedule_passes_zero():
    seen = decays(optimised_by(three_groups), ol.WeightDecayScheduler({0: 0.0, 1: 0.5}))
    assert seen == [[0, 0, 0]] + [[0.5, 0, 0.5]] * 3


def test_relative_schedule_does_not_compound_on_resume():
    def scheduler():
        return ol.WeightDecayScheduler(Linear(1.0, 4.0), relative=True)

    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    whole = decays(optimised_by(three_groups), scheduler(), saver)
    assert whole[-1] == pytest.approx([0.4, 0, 0.08])
    assert (
        decays(optimised_by(three_groups), scheduler(), ckpt_path="saved/epoch=1.ckpt") == whole[2:]
    )


def test_groups_and_optimisers_can_have_schedules_of_their_own():
    by_group = ol.WeightDecayScheduler(0.3, groups="head"), ol.WeightDecayScheduler(0.2, groups=0)
    assert decays(optimised_by(three_groups), *by_group)[0] == [0.2, 0, 0.3]
    assert decays(Manual(), ol.WeightDecayScheduler(0.3))[0] == [0.3, 0.3]
    assert decays(Manual(), ol.WeightDecayScheduler(0.3, optimizers=1))[0] == [0.01, 0.3]


def test_a_group_added_during_the_fit_is_steered():
    class Unfreezing(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                trainer.optimizers[0].add_param_group({"params": module.net[0].parameters()})

    module = optimised_by(lambda self: torch.optim.AdamW(self.net[4].parameters()))
    assert decays(module, ol.WeightDecayScheduler(0.3), Unfreezing())[1:3] == [[0.3], [0.3, 0.3]]


def with_cosine_rate(optimizer):
    rate = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
    return [optimizer], [{"scheduler": rate, "interval": "step"}]


def scaling():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))]


@pytest.mark.parametrize(
    "kind",
    [
        partial(torch.optim.SGD, momentum=0.9),
        torch.optim.Adam,
        torch.optim.AdamW,
        partial(torch.optim.AdamW, fused=True),
    ],
    ids=["SGD", "Adam", "AdamW", "fused"],
)
@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        lambda: {"accumulate_grad_batches": 2},
        lambda: {"plugins": scaling()},
    ],
    ids=["plain", "clipped", "accumulated", "scaled"],
)
def test_without_built_in_decay_it_equals_groups_split_by_hand(kind, options):
    def by_hand(module, decay=0.3):
        matrices = [module.net[0].weight, module.net[4].weight]
        rest = [module.net[0].bias, *module.net[1].parameters(), module.net[4].bias]
        groups = [{"params": matrices, "weight_decay": decay}, {"params": rest}]
        return with_cosine_rate(kind(groups, 0.05, weight_decay=0))

    modules = []
    for build, callbacks in [
        (lambda m: with_cosine_rate(kind(m.parameters(), 0.05, weight_decay=0)), [0.3]),
        (by_hand, []),
        (lambda module: by_hand(module, decay=0), []),
    ]:
        modules.append(optimised_by(build))
        trainer = fit(modules[-1], *map(ol.WeightDecayScheduler, callbacks), **options())
        assert len(trainer.optimizers[0].param_groups) == (1 if callbacks else 2)
    assert same_weights(modules[0], modules[1])
    assert not same_weights(modules[0], modules[2])


def test_with_all_groups_at_zero_the_group_of_norms_is_spared():
    module = optimised_by(lambda self: three_groups(self, (0, 0, 0)))
    assert decays(module, ol.WeightDecayScheduler(0.3))[0] == [0.3, 0, 0.3]


def test_lazy_biases_and_norms_are_spared():
    class Lazy(Net):
        def training_step(self, batch, batch_idx):
            return 0 * self.loss(batch)

    module = Lazy(weight_decay=0)
    module.net[1] = torch.nn.LazyBatchNorm1d()
    fit(module, ol.WeightDecayScheduler(2.0), num_sanity_val_steps=0)
    assert module.net[1].weight.tolist() == [1] * 16
    assert module.net[0].weight.norm() < 0.5 * Net().net[0].weight.norm()


def test_biases_stay_spared_after_a_resume():
    def run(*callbacks, **options):
        module = Resumable(weight_decay=0)
        fit(module, ol.WeightDecayScheduler(Linear(0.5, 1.0)), *callbacks, **options)
        return module

    whole = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    assert same_weights(run(ckpt_path="saved/epoch=1.ckpt"), whole)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (lambda: optimised_by(lambda m: torch.optim.Rprop(m.parameters())), {}, "Rprop.*not supp"),
        (lambda: optimised_by(three_groups), {"groups": "norm"}, "nothing to decay"),
        (lambda: optimised_by(three_groups), {"groups": "tail"}, "no group is 'tail'.*'head'"),
        (Net, {"optimizers": 1}, "no optimiser 1"),
        (lambda: Net(weight_decay=0), {"relative": True}, "needs a decay to multiply"),
    ],
)
def test_says_when_there_is_nothing_to_decay(module, options, message):
    with pytest.raises(ValueError, match=message):
        fit(module(), ol.WeightDecayScheduler(0.1, **options))


def test_two_schedulers_may_not_share_a_group():
    with pytest.raises(ValueError, match="both set optimiser 0 group 0"):
        fit(Net(), ol.WeightDecayScheduler(0.1), ol.WeightDecayScheduler(0.2, groups=0))
