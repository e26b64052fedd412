"""No job learns from another's rows, or changes what is the user's."""

from functools import partial
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.model_selection import GroupKFold, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

import overfit_lightning as ol
from tests.support.studied import Net, Rows, Spy, cross_validate, numbered, search, table, tensors

STOPPING = {"callbacks": [ol.DivergenceEarlyStopping()], "max_epochs": 1}


class Lookup(Net):
    """Learns each row's label by its number, in a table that the user handed in."""

    def __init__(self, hold):
        super().__init__()
        self.held = hold()

    def forward(self, inputs):
        held = self.held[0] if isinstance(self.held, list) else self.held
        return torch.as_tensor(getattr(held, "weight", held))[inputs[:, 0].long()] + 0 * self.net(
            inputs
        )

    def training_step(self, batch, batch_idx):
        held = self.held[0] if isinstance(self.held, list) else self.held
        values = torch.as_tensor(getattr(held, "weight", held)).data
        values[batch[0][:, 0].long()] = F.one_hot(batch[1], 3).float()
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("runner", ["auto", "trainer"])
@pytest.mark.parametrize(
    "hold",
    [
        lambda x: nn.Embedding.from_pretrained(x, freeze=False),
        lambda x: nn.Parameter(torch.from_numpy(x.numpy())),
        lambda x: x,
        lambda x: [x[:]],
        lambda x: x.numpy(),
        lambda x: SimpleNamespace(weight=x),
    ],
    ids=["embedding", "through an array", "attribute", "view in a list", "array", "holder"],
)
def test_jobs_share_no_storage(hold, runner):
    users = torch.zeros(60, 3)
    result = cross_validate(lambda: Lookup(partial(hold, users)), numbered(), runner=runner)
    assert not users.any()
    assert result.table.loc["val_acc", "train"] == 1
    assert result.table.loc["val_acc", "held_out"] < 0.5


def test_a_layer_that_setup_hands_to_every_job_is_refused():
    backbone = nn.Linear(6, 12)

    class Late(Net):
        def setup(self, stage):
            self.net[0] = backbone

    with pytest.raises(ValueError, match=r"setup gives every job the same net\.0\.weight"):
        cross_validate(Late)
    backbone.requires_grad_(False)
    assert not cross_validate(Late).failures


def test_a_sampler_that_strays_into_the_validation_rows_is_refused():
    class Straying(L.LightningDataModule):
        def __init__(self, train_rows, val_rows):
            super().__init__()
            self.weights, self.val_rows = 1.0 + table(300)[1][train_rows], val_rows

        def train_dataloader(self):
            sampler = WeightedRandomSampler(self.weights, len(self.weights))
            return DataLoader(tensors(300), 16, sampler=sampler)

        def val_dataloader(self):
            return DataLoader(Subset(tensors(300), self.val_rows), 16)

    with pytest.raises(ValueError, match="train_dataloader serves"):
        cross_validate(data=Straying, labels=table(300)[1])


@pytest.mark.parametrize("ignored", ["train", "val"])
def test_a_factory_that_ignores_its_rows_is_refused(ignored):
    class Fixed(L.LightningDataModule):
        def __init__(self, train_rows, val_rows):
            super().__init__()
            self.rows = {"train": train_rows, "val": val_rows, ignored: range(30)}

        def train_dataloader(self):
            return DataLoader(Subset(tensors(), self.rows["train"]), 16, shuffle=True)

        def val_dataloader(self):
            return DataLoader(Subset(tensors(), self.rows["val"]), 16)

    with pytest.raises(ValueError, match=f"{ignored}_dataloader serves the same"):
        cross_validate(data=Fixed, labels=table()[1])


@pytest.mark.parametrize(
    ("data", "test"),
    [
        (table(), table()),
        (table(), tuple(x[::-3].copy() for x in table())),
        (table(), tensors()),
        (Rows(), Rows()),
        (Rows(), Subset(Rows(), range(20))),
    ],
)
def test_a_test_set_that_is_the_training_data_is_refused(data, test):
    with pytest.raises(ValueError, match="is the training data"):
        search(data=data, test=test)


def test_rows_that_repeat_by_nature_may_be_in_the_test_set():
    def coarse(rows, seed):
        inputs, labels = table(rows, seed)
        return 1.0 * (inputs[:, :3] > 0), labels

    space = {"n_neighbors": [5]}
    assert search(KNeighborsClassifier, space, coarse(90, 0), test=coarse(60, 1)).test_score > 0.4


GROUPS = np.arange(60) % 20


@pytest.mark.parametrize(
    "cv", [list(GroupKFold(4).split(GROUPS, groups=GROUPS)), PredefinedSplit(GROUPS % 3)]
)
def test_groups_that_only_the_folds_show_are_kept_by_the_inner_split(cv):
    for model in cross_validate(Spy, numbered(), cv, trainer=STOPPING).models:
        assert model.validated
        assert set(GROUPS[model.trained]).isdisjoint(GROUPS[model.validated])


def test_where_the_folds_cannot_keep_them_it_asks_for_the_groups():
    cv = list(GroupKFold(2).split(GROUPS, groups=GROUPS))
    assert cross_validate(data=numbered(), cv=cv).mean > 0
    for study in (partial(cross_validate, trainer=STOPPING), partial(search, test=0.2)):
        with pytest.raises(ValueError, match="Pass `groups=`"):
            study(data=numbered(), cv=cv)
        assert not study(data=numbered(), cv=cv, groups=range(60)).failures


class StopsItself(Net):
    def on_validation_epoch_end(self):
        self.trainer.should_stop = self.current_epoch >= 1


class StopsInItsStep(Net):
    def validation_step(self, batch, batch_idx):
        self.trainer.should_stop = True
        super().validation_step(batch, batch_idx)


class ReadsMetrics(Net):
    def on_train_epoch_end(self):
        self.trainer.callback_metrics.get("val_loss")


class KeepsItsOwnPatience(Net):
    best, waited = np.inf, 0

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.latest = F.cross_entropy(self(batch[0]), batch[1]).item()

    def on_validation_end(self):
        self.best, self.waited = min(self.best, self.latest), self.waited + 1
        self.trainer.should_stop = self.waited > 1000


class OnlyScores(Net):
    def on_validation_epoch_start(self):
        self.losses = []

    def validation_step(self, batch, batch_idx):
        self.losses.append(F.cross_entropy(self(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.log("val_loss", torch.stack(self.losses).mean())


@pytest.mark.parametrize(
    "kind", [StopsItself, StopsInItsStep, ReadsMetrics, KeepsItsOwnPatience, OnlyScores, Spy, Net]
)
def test_a_module_gets_validation_only_if_it_may_act_on_it(kind):
    assert cross_validate(kind, cv=2).validated == (kind not in (OnlyScores, Spy, Net))


def test_the_trials_leave_nothing_behind():
    ends = []

    class Noting(StopsItself):
        def on_train_end(self):
            ends.append(self.current_epoch)

    cross_validate(Noting, cv=2, folder="study")
    assert ends == [2, 2]
