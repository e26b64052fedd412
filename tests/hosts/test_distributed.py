import subprocess
import sys

import pytest
import torch
from lightning.pytorch import strategies

import overfit_lightning as ol
from tests.support.tiny import Net, dataset, evaluate, fit, loaders, make_trainer, same_weights


def launch(fits):
    command = [sys.executable, "-m", "tests.support.distributed_fit", fits]
    done = subprocess.run(command, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()


def reports(label):
    return [torch.load(f"{label}-{process}.pt") for process in (0, 1, "parent")]


def assert_ranks_agree_and_the_parent_knows(label):
    first, second, parent = reports(label)
    best = first["scored"][first["stop"][1]]
    assert first["logged"] != second["logged"]
    assert first["rates"] == second["rates"]
    assert not same_weights(best, first["scored"][-1])
    for report in (first, second, parent):
        for result in ("stop", "histories", "moves"):
            assert report[result] == first[result]
        assert same_weights(report["weights"], best)
    assert same_weights(parent["checkpoint"], best)
    return first


def assert_the_mean_decides_where_ranks_disagree():
    report = assert_ranks_agree_and_the_parent_knows("disagreeing")
    assert len(set(report["rates"][0])) > 10
    assert report["stop"][:3] == [3.5, 3, 5]


def assert_uneven_shards_count_by_their_rows():
    report = assert_ranks_agree_and_the_parent_knows("uneven")
    assert len({move["weight_decay"] for move in report["moves"]}) > 1
    for side, rows in (("val", dataset(24, seed=1)), ("train", dataset(32))):
        losses = torch.tensor([evaluate(weights, rows)[0] for weights in report["scored"]])
        assert report["history"][side] == pytest.approx(losses, rel=1e-5)
        assert report["histories"]["val_ce"][side] == pytest.approx(24 * losses, rel=1e-5)


def test_subprocess_launch():
    launch("by_subprocess")
    assert_the_mean_decides_where_ranks_disagree()
    assert_uneven_shards_count_by_their_rows()
    assert assert_ranks_agree_and_the_parent_knows("empty")["history"]["train_source"] == "clean"

    for watched, unwatched in zip(reports("watched")[:2], reports("unwatched")[:2], strict=True):
        assert watched["logged"] == unwatched["logged"]
        assert same_weights(watched["scored"][-1], unwatched["scored"][-1])
        clean = [evaluate(weights, dataset(32))[0] for weights in watched["scored"]]
        assert watched["history"]["train"] == pytest.approx(clean, rel=1e-5)

    first, second, _ = reports("rejecting")
    assert first["history"] == second["history"]
    assert first["history"]["train_source"] == "running"


def test_results_reach_the_parent_under_fork_and_spawn():
    launch("by_fork_and_spawn")
    assert_the_mean_decides_where_ranks_disagree()
    assert_uneven_shards_count_by_their_rows()


def named_like(strategy):
    """These need a GPU, so a strategy for one CPU takes their name."""
    return type(strategy.__name__, (strategies.SingleDeviceStrategy,), {})()


@pytest.mark.parametrize("strategy", [strategies.FSDPStrategy, strategies.DeepSpeedStrategy])
@pytest.mark.parametrize(
    "make",
    [
        ol.DivergenceEarlyStopping,
        ol.WeightAverager,
        ol.AutoRegularizer,
        lambda: ol.WeightPenalty(1),
    ],
)
def test_flat_shards_are_refused_before_a_step(strategy, make):
    trainer = make_trainer(make(), strategy=named_like(strategy))
    with pytest.raises(ValueError, match=f"{strategy.__name__} shards.*ModelParallelStrategy"):
        trainer.fit(Net(), *loaders())
    assert trainer.global_step == 0


def test_what_the_refusals_advise_runs_on_flat_shards():
    monitor, *_ = callbacks = ol.guard(
        regularizer=ol.AutoRegularizer(weight_decay=False),
        averaging=False,
        stopper=ol.DivergenceEarlyStopping(restore_best_weights=False),
    )
    with pytest.warns(ol.OverfitWarning, match="FSDPStrategy holds the weights"):
        trainer = fit(Net(), *callbacks, strategy=named_like(strategies.FSDPStrategy))
    assert (len(monitor.history), monitor.history.train_source) == (4, "running")
    assert "regularization/weight_norm" not in trainer.callback_metrics


def test_ranks_that_do_not_use_torch_distributed_are_refused_before_a_step():
    strategy = named_like(strategies.XLAStrategy)
    strategy.world_size = 2
    trainer = make_trainer(*ol.guard(), strategy=strategy)
    with pytest.raises(ValueError, match="XLAStrategy does not use"):
        trainer.fit(Net(), *loaders())
    assert trainer.global_step == 0
