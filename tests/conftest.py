import os

import pytest
import torch
from hypothesis import settings

from tests.support import ROOT

# Two test processes share the machine, and so do the scripts that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Those scripts import the shared modules too.
os.environ["PYTHONPATH"] = str(ROOT)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
