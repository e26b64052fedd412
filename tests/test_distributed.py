import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny import dataset, evaluate, same_weights


def launch(strategy):
    script = Path(__file__).with_name("distributed_fit.py")
    done = subprocess.run([sys.executable, script, strategy], capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()


def reports(label):
    return [torch.load(f"{label}-{process}.pt") for process in (0, 1, "parent")]


def assert_ranks_agree_and_the_parent_knows():
    first, second, parent = reports("disagreeing")
    assert first["logged"] != second["logged"]
    assert first["rates"] == second["rates"]
    assert len(set(first["rates"][0])) > 10
    for report in (first, second, parent):
        assert report["stop"][:3] == [3.5, 3, 5]
        assert report["history"] == first["history"]
        assert same_weights(report["weights"], first["scored"][3])
    assert same_weights(parent["checkpoint"], first["scored"][3])


def test_subprocess_launch():
    launch("ddp")
    assert_ranks_agree_and_the_parent_knows()

    for watched, unwatched in zip(reports("watched")[:2], reports("unwatched")[:2], strict=True):
        assert watched["logged"] == unwatched["logged"]
        assert same_weights(watched["scored"][-1], unwatched["scored"][-1])
        clean = [evaluate(weights, dataset(32))[0] for weights in watched["scored"]]
        assert watched["history"]["train"] == pytest.approx(clean, rel=1e-5)

    first, second = (torch.load(f"guarded-{rank}.pt") for rank in (0, 1))
    assert (first["moves"], first["stop"]) == (second["moves"], second["stop"])
    assert len({move["weight_decay"] for move in first["moves"]}) > 1
    for report in (first, second):
        assert same_weights(report["weights"], first["scored"][first["stop"][1]])

    first, second, _ = reports("rejecting")
    assert first["history"] == second["history"]
    assert first["history"]["train_source"] == "running"


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_results_reach_the_parent(strategy):
    launch(strategy)
    assert_ranks_agree_and_the_parent_knows()
