"""Jobs in other processes give what they give in this one."""

import os
import tempfile

import joblib
import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from overfit_lightning.runners.devices import claim_device
from overfit_lightning.runners.workers import _Parcel
from tests.support.studied import Net, cross_validate, search, table

ONCE = {"max_epochs": 1}
SPACE = {"hidden": [4, 8], "dropout": [0.0, 0.3]}


def test_results_do_not_depend_on_the_number_of_processes():
    class Local(Net):
        def on_train_start(self):
            inputs = self.trainer.train_dataloader.dataset.dataset.tensors[0]
            with open("/proc/self/maps") as maps:
                spans = [line.split()[0].split("-") for line in maps if "joblib" in line]
            is_mapped = any(int(a, 16) <= inputs.data_ptr() < int(b, 16) for a, b in spans)
            self.found = os.getpid(), torch.get_num_threads(), is_mapped

    alone, spread = (search(space=SPACE, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert spread.results.equals(alone.results)
    big = {"data": table(50_000), "cv": [(range(64), range(64, 96)), (range(32, 96), range(32))]}
    alone = cross_validate(Local, **big, trainer=ONCE)
    spread = cross_validate(Local, **big, n_jobs=2, loader={"num_workers": 1}, trainer=ONCE)
    assert list(spread.scores) == pytest.approx(list(alone.scores), rel=1e-6)
    for model in spread.models:
        process, threads, is_mapped = model.found
        assert type(model) is Local
        assert process != os.getpid()
        assert threads <= max(joblib.cpu_count() // 2, 1)
        assert is_mapped


def test_large_arrays_travel_once_and_beside_the_pickle():
    inputs = np.zeros((1000, 1000), np.float32)
    parcel = _Parcel.of([inputs, TensorDataset(torch.from_numpy(inputs))])
    assert (len(parcel.arrays), len(parcel.pickled) < 1000) == (1, True)
    array, dataset = parcel.open()
    assert np.shares_memory(array, dataset.tensors[0].numpy())


def test_threads_are_refused():
    with joblib.parallel_config("threading"), pytest.raises(ValueError, match="one random stream"):
        search(space=SPACE, n_jobs=2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_same_call_runs_on_ray(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, on any system
    ray = pytest.importorskip("ray")
    from ray.util.joblib import register_ray

    # That server asks cloud metadata addresses where it runs, even with usage stats off.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)

    class Remote(Net):
        def configure_optimizers(self):
            self.process = os.getpid()
            return super().configure_optimizers()

    options = {"include_dashboard": False, "object_store_memory": 2**27}
    context = ray.init("local", num_cpus=2, _node_ip_address="127.0.0.1", **options)
    try:
        assert context.address_info["node_ip_address"] == "127.0.0.1"
        register_ray()
        with joblib.parallel_config("ray"):
            found = search(Remote, SPACE, n_jobs=2, folder="study")
    finally:
        ray.shutdown()
    assert found.best_model.process != os.getpid()
    assert list(found.results["mean"]) == pytest.approx(list(search(Remote, SPACE).results["mean"]))


@pytest.mark.gpu
def test_jobs_are_spread_over_the_gpus():
    class Placed(Net):
        def on_train_start(self):
            self.gpu = self.device.index

    count = torch.cuda.device_count()
    result = cross_validate(Placed, cv=2 * count, n_jobs=2, trainer={"accelerator": "cuda"})
    assert {model.gpu for model in result.models} == set(range(count))


def test_each_worker_keeps_one_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gpus, claimed = [torch.device("cuda", index) for index in range(2)], []
    for process in (11, 11, 12, 11, 13, 12):
        monkeypatch.setattr(os, "getpid", lambda process=process: process)
        claimed.append(claim_device("study", gpus).index)
    assert claimed == [0, 0, 1, 0, 0, 1]


@pytest.mark.gpu
def test_seeds_reach_the_gpu_and_the_callers_stream_comes_back():
    torch.cuda.manual_seed(5)
    before, trainer = torch.cuda.get_rng_state(), {"accelerator": "cuda", "devices": 1}
    scores = [
        cross_validate(params={"dropout": 0.5}, trainer=trainer, runner="trainer").mean
        for _ in range(2)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)
    assert torch.equal(torch.cuda.get_rng_state(), before)
