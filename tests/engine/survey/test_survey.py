"""Inputs are edited where that keeps the target, and nowhere else."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import overfit_lightning as ol
from overfit_lightning.engine.regularizers.grid import Grid
from overfit_lightning.engine.survey.layout import grid_of
from tests.support.pictures import Plain, bumps, digits, fitted, split, trained_on

IMAGES, LABELS, MOVES = digits()
SIGNALS, KINDS, PLACES = bumps()
MIRRORED = torch.arange(len(IMAGES)).roll(1) % 2 == 0
EITHER_WAY = torch.where(MIRRORED[:, None, None, None], IMAGES.flip(-1), IMAGES)


def highest(regularizer, name):
    return max(move.get(name, 0) for move in regularizer.moves)


@pytest.mark.parametrize(
    "tensors",
    [(IMAGES, LABELS), (IMAGES.flatten(1), LABELS), (SIGNALS, KINDS), (SIGNALS.mT, KINDS)],
    ids=["images", "flat images", "signals", "signals with channels last"],
)
def test_shifts_are_found_and_pay(tensors):
    scores = []
    for shifts in (True, False):
        regularizer = ol.AutoRegularizer(shifts=shifts, calibrate=False)
        *_, stopper = callbacks = ol.guard(regularizer=regularizer)
        fitted(tensors, *callbacks, max_epochs=50)
        assert (highest(regularizer, "shifts") > 0.3) == shifts
        assert highest(regularizer, "flips") == 0
        scores.append(stopper.best_score)
    assert scores[0] < 0.95 * scores[1]


@pytest.mark.parametrize(
    "tensors",
    [
        (IMAGES, MOVES[:, 0] + 1),
        (IMAGES, MOVES.float()),
        (IMAGES, (IMAGES > 0.5).float()),
        (IMAGES, (IMAGES > 0.5).flatten(1).float()),
        (SIGNALS, (8 * PLACES).long()),
        (SIGNALS, PLACES),
        (SIGNALS, torch.full([len(KINDS)], 90), KINDS),
        (SIGNALS, SIGNALS[:, 0] > -9, KINDS),
        (IMAGES, torch.rand(len(IMAGES), 2), LABELS),
        (IMAGES, MOVES[:, 0] + 11, LABELS),
    ],
    ids=["place", "point", "map", "flat map", "when", "time", "lengths", "mask", "both", "widths"],
)
def test_nothing_is_moved_where_a_batch_holds_positions(tensors):
    regularizer = ol.AutoRegularizer(noise=False, flips=False)
    model = fitted(tensors, regularizer, max_epochs=20)
    assert "shifts" in regularizer.state_dict()["adaptive"]["findings"]["dropped"]
    assert (trained_on(model) == tensors[0][:192]).all()


@pytest.mark.parametrize(("labels", "is_safe"), [(LABELS, True), (LABELS + 10 * MIRRORED, False)])
def test_flips_are_used_only_where_the_side_does_not_matter(labels, is_safe):
    regularizer = ol.AutoRegularizer(shifts=False)
    fitted((EITHER_WAY, labels), regularizer)
    assert (highest(regularizer, "flips") > 0) == is_safe


def test_a_model_that_has_learnt_nothing_vouches_for_no_move():
    regularizer = ol.AutoRegularizer()
    fitted((IMAGES, LABELS.roll(700).flip(0) % 2), regularizer, max_epochs=10)
    assert highest(regularizer, "dropout") > 0
    assert highest(regularizer, "shifts") == highest(regularizer, "flips") == 0


def test_an_autoencoder_keeps_its_inputs(capsys):
    class Autoencoder(Plain):
        def __init__(self, features, _):
            super().__init__(features, features)

        def loss(self, batch):
            return super().loss(batch[:1])

    model = fitted((IMAGES, LABELS), ol.AutoRegularizer(), module=Autoencoder)
    assert (trained_on(model) == IMAGES[:192]).all()
    assert "the inputs are their own targets" in capsys.readouterr().out


def jitter(inputs):
    return inputs + 0.01 * torch.randn_like(inputs)


def jittering(rows):
    inputs, labels = default_collate(rows)
    return [jitter(inputs), labels]


class InTheStep(Plain):
    def training_step(self, batch, batch_idx):
        return super().training_step([jitter(batch[0]), batch[1]], batch_idx)


class AfterTransfer(Plain):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [jitter(batch[0]), batch[1]] if self.trainer.training else batch


@pytest.mark.parametrize("place", ["loader", "step", "transfer", "callback"])
def test_it_adds_little_where_the_user_augments(place):
    regularizer, (train, val) = ol.AutoRegularizer(), split(IMAGES, LABELS)
    if place == "loader":
        train = DataLoader(train.dataset, 48, collate_fn=jittering)
    module = {"step": InTheStep, "transfer": AfterTransfer}.get(place, Plain)
    own = [ol.Augment(jitter)] * (place == "callback")
    fitted((IMAGES, LABELS), regularizer, *own, module=module, data=(train, val), max_epochs=40)
    assert 0 < highest(regularizer, "shifts") <= 0.25


def test_noise_spares_codes_masks_lengths_and_padding():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(700, 12, generator=generator)
    inputs[:, 0] = torch.randint(40, [700], generator=generator) / 39
    inputs[:, 1] = (inputs[:, 1] > 0) * 1.7 - 0.3
    inputs[::2, 2] = 0
    labels = (inputs[:, 3] + 2 * torch.randn(700, generator=generator) > 0).long()
    lengths = torch.rand(700, generator=generator)
    model = fitted((inputs, lengths, labels), ol.AutoRegularizer())
    is_changed = (trained_on(model) != inputs[:192]).any(0)
    assert is_changed[:, 3:].all()
    assert not is_changed[:, :2].any()
    assert not is_changed[::2, 2].any()
    assert (trained_on(model, 1) == lengths[:192]).all()


@pytest.mark.parametrize(
    ("inputs", "grid"),
    [
        (IMAGES, (1, 12, 12, 1)),
        (IMAGES[:, 0], (1, 12, 12, 1)),
        (IMAGES.expand(-1, 3, -1, -1).movedim(1, -1), (1, 12, 12, 3)),
        (IMAGES.expand(-1, 3, -1, -1).flatten(1), (3, 12, 12, 1)),
        ((255 * IMAGES).byte(), (1, 12, 12, 1)),
        (SIGNALS[:, 0, :81], (1, 1, 81, 1)),
        ((9 * IMAGES).long(), None),
        (PLACES[:, None] + 0.1 * SIGNALS[:, 0, :64], None),
        (IMAGES.flatten(1)[:, torch.arange(144) * 55 % 144], None),
    ],
)
def test_the_layout_is_read_off_the_values(inputs, grid):
    assert grid_of(inputs) == grid


def test_a_grid_moves_all_channels_alike():
    grid, images = Grid(2, 6, 8, 3), torch.rand(5, 2, 6, 8, 3)
    assert torch.equal(grid.moved(images, grid.mirror()), images.flip(3))
    positions = torch.arange(48).view(1, 1, 6, 8, 1).expand(5, 2, -1, -1, 3)
    moved = grid.moved(positions, grid.maps()[:5])
    assert torch.equal(moved, grid.maps()[:5].view(5, 1, 6, 8, 1).expand_as(moved))
