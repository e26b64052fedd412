"""Every split keeps groups, time order and class shares."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import model_selection as ms

from overfit_lightning.runners.data.splits import Splitter

ROWS = np.arange(200)
RARE = (ROWS % 10 == 0).astype(int)


def every_split(splitter, rows, seed):
    yield splitter.holdout(rows, 0.25, seed)
    yield from splitter.folds(3, rows, seed)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(12, 60), st.integers(1, 6), st.integers(0, 99))
def test_no_split_parts_a_group(groups, classes, seed):
    generator = np.random.default_rng(seed)
    group_of = np.r_[np.arange(groups), generator.integers(groups, size=200 - groups)]
    splitter = Splitter(200, generator.integers(classes, size=200), group_of)
    for train, held in (*every_split(splitter, ROWS, seed), splitter.bootstrap(ROWS, seed)):
        assert set(group_of[train]).isdisjoint(group_of[held])
        assert set(train) | set(held) == set(ROWS)
    blocks = splitter.blocks(ROWS, 5, seed)
    assert sum(len(set(group_of[block])) for block in blocks) == groups
    assert sorted(np.concatenate(blocks)) == list(ROWS)


def test_class_shares_are_kept():
    splitter = Splitter(200, RARE)
    for train, held in every_split(splitter, ROWS, 1):
        assert RARE[held].mean() == pytest.approx(0.1, abs=0.012)
        assert RARE[train].mean() == pytest.approx(0.1, abs=0.012)
    drawn, missed = splitter.bootstrap(ROWS, 1)
    assert (len(drawn), RARE[drawn].sum()) == (200, 20)
    assert 55 < len(missed) < 95
    assert [RARE[block].sum() for block in splitter.blocks(ROWS, 5, 0)] == [4] * 5


def test_classes_smaller_than_the_folds_are_served():
    folds = Splitter(200, np.minimum(ROWS, 3)).folds(5, ROWS, 0)
    assert sorted(np.concatenate([held for _, held in folds])) == list(ROWS)


def test_copies_of_a_row_stay_on_one_side():
    splitter = Splitter(200, RARE)
    train, held = splitter.holdout(splitter.bootstrap(ROWS, 0)[0], 0.2, 0)
    assert set(train).isdisjoint(held)
    assert len(train) + len(held) == 200


def test_time_order_and_its_gap_follow_from_the_splitter():
    splitter = Splitter(200, RARE).following(ms.TimeSeriesSplit(3, gap=4))
    for train, held in every_split(splitter, ROWS, 0):
        assert held.min() - train.max() == 5
    assert list(splitter.sample(ROWS, 0.1, 0)) == list(range(180, 200))
    assert not Splitter(200).following(ms.KFold(3)).ordered


def test_a_group_that_straddles_the_cut_in_time_does_not_train():
    train, held = Splitter(200, groups=ROWS // 30, ordered=True).holdout(ROWS, 0.2, 0)
    assert (train.max(), held.min()) == (149, 160)


@pytest.mark.parametrize(
    ("splitter", "cv", "message"),
    [
        (Splitter(200, groups=ROWS % 7), ms.ShuffleSplit(2), "group on both sides"),
        (Splitter(200, groups=ROWS % 3), 5, r"number of groups \(3\)"),
        (Splitter(200, ordered=True), ms.KFold(3), "later than those it scores"),
        (Splitter(200), [([0, 1, 2], [2, 3])], "trains on and scores row 2"),
        (Splitter(200), [([0, 1], [500])], "must name rows"),
        (Splitter(200), 1, "pass the held-out share"),
        (Splitter(200), 1.5, "between 0 and 1"),
        (Splitter(200), "kfold", "must be a number of folds"),
    ],
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_bad_splits_are_refused(splitter, cv, message):
    with pytest.raises(ValueError, match=message):
        splitter.folds(cv, ROWS, 0)
