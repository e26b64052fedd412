from collections import namedtuple

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import overfit_lightning as ol
from tests.support.tiny import fit

Pair = namedtuple("Pair", "inputs labels")
FORMS = {
    "tuple": lambda x, y: (x, y),
    "list": lambda x, y: [x, y],
    "namedtuple": Pair,
    "dict": lambda x, y: {"label": y, "image": x},
    "unusual dict": lambda x, y: {"y": y, "spectrum": x},
}
EDITORS = {
    "Augment": lambda: ol.Augment(torch.Tensor.neg_),
    "InputNoise": ol.InputNoise,
    "Mixup": lambda: ol.Mixup(4.0),
    "CutMix": lambda: ol.Mixup(4.0, "cutmix"),
}


def batches_seen(batch, *callbacks, **options):
    """What each kind of step is given, when the loader serves ``batch`` itself."""
    seen = {"train": [], "other": []}

    class Noting(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch, batch_idx):
            seen["train"].append(batch)
            return self.weight.sum()

        def validation_step(self, batch, batch_idx):
            seen["other"].append(batch)

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    torch.manual_seed(0)
    module, loader = Noting(), DataLoader([0], None, collate_fn=lambda _: batch)
    trainer = fit(module, *callbacks, data=(loader, loader), **{"max_epochs": 1} | options)
    trainer.test(module, loader, verbose=False)
    assert "training_step" not in vars(trainer.strategy)
    return seen


def split(batch):
    items = list(batch.values())[::-1] if isinstance(batch, dict) else batch
    return items[0], items[1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("editor", EDITORS)
def test_edits_training_inputs_only_and_never_the_dataset(editor, form):
    inputs, labels = torch.rand(16, 1, 6, 6), torch.arange(16)
    batch = FORMS[form](inputs.clone(), labels)
    seen = batches_seen(batch, EDITORS[editor]())
    [trained] = seen["train"]
    assert type(trained) is type(batch)
    assert not torch.equal(split(trained)[0], inputs)
    assert torch.equal(split(trained)[1], labels)
    assert len(seen["other"]) == 3
    assert all(torch.equal(split(other)[0], inputs) for other in [batch, *seen["other"]])


def test_probability_is_by_row_and_follows_its_schedule():
    augment = ol.Augment(torch.ones_like, p=ol.schedules.Linear(0.0, 1.0))
    seen = batches_seen(torch.zeros(4000, 2), augment, max_epochs=5)["train"]
    assert [x.mean().item() for x in seen] == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.03)
    assert all(torch.equal(x[:, 0], x[:, 1]) for x in seen)


def test_editors_apply_in_the_order_listed():
    editors = ol.Augment(lambda x: x + 1), ol.Augment(lambda x: x * 10)
    assert batches_seen(torch.ones(2), *editors)["train"][0].tolist() == [20, 20]


def test_whole_batch_and_a_named_key():
    batch = {"a": torch.zeros(2), "b": torch.zeros(2)}
    both = ol.Augment(lambda batch: {key: x.add_(1) for key, x in batch.items()}, whole_batch=True)
    [seen] = batches_seen(batch, both, ol.Augment(torch.neg, key="b"))["train"]
    assert (seen["a"].tolist(), seen["b"].tolist(), batch["a"].sum()) == ([1, 1], [-1, -1], 0)


def test_noise_has_the_deviation_asked_for():
    [seen] = batches_seen(torch.zeros(100, 100), ol.InputNoise(0.3))["train"]
    assert seen.std().item() == pytest.approx(0.3, rel=0.03)


def test_hard_labels_give_the_expected_loss_of_soft_label_mixup():
    torch.manual_seed(0)
    labels = torch.randint(3, [200_000])
    inputs, weight = F.one_hot(labels).float() + 0.3 * torch.randn(len(labels), 3), 3 * torch.eye(3)
    share, partners = (
        torch.distributions.Beta(0.4, 0.4).sample([len(labels), 1]),
        torch.randperm(len(labels)),
    )
    soft = share * F.one_hot(labels) + (1 - share) * F.one_hot(labels[partners])
    expected = F.cross_entropy((share * inputs + (1 - share) * inputs[partners]) @ weight, soft)
    [(mixed, kept)] = batches_seen((inputs, labels), ol.Mixup(0.4))["train"]
    assert F.cross_entropy(mixed @ weight, kept).item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize("extent", [(20,), (12, 16), (6, 6, 6)])
def test_cutmix_pastes_the_right_share_and_moves_masks_with_it(extent):
    numbers = torch.arange(3000).view(-1, 1, *[1] * len(extent))
    masks = numbers.expand(-1, 1, *extent)
    batch = masks.expand(-1, 2, *extent).float(), masks
    [(images, moved)] = batches_seen(batch, ol.Mixup(1.0, "cutmix"))["train"]
    assert (images == numbers).float().mean().item() == pytest.approx(2 / 3, abs=0.02)
    assert torch.equal(images[:, :1].long(), moved)
    assert max(len(image.unique()) for image in images) == 2


@pytest.mark.parametrize(
    ("batch", "editor", "message"),
    [
        ({"a": torch.ones(2), "b": torch.ones(2)}, ol.Mixup, r"which are the inputs.*\['a', 'b'\]"),
        ((torch.ones(2),), lambda: ol.Mixup(key=3), "a tensor at 3"),
        ((torch.arange(2),), ol.Mixup, "floating-point"),
        ((torch.arange(2),), ol.InputNoise, "floating-point"),
        ((torch.ones(2, 5),), lambda: ol.Mixup(mode="cutmix"), "rows, channels"),
        ((torch.ones(2),), lambda: ol.Augment(print), "must return 2 rows"),
        ((torch.ones(2),), lambda: ol.Augment(torch.neg, p=2), "`p` must be"),
    ],
)
def test_says_what_is_wrong(batch, editor, message):
    with pytest.raises(ValueError, match=message):
        batches_seen(batch, editor())
