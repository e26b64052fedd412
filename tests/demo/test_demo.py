import gzip
import hashlib
import re
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch

from overfit_lightning.cli import main
from overfit_lightning.demo import CNN, MLP, DigitsDataModule, sources

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 4, 4), dtype=np.uint8)
LABELS = np.arange(24, dtype=np.uint8) % 10


def write_idx_files(folder, rename=lambda name: f"{name}.gz"):
    folder = Path(folder)
    folder.mkdir()
    arrays = PIXELS, LABELS, PIXELS[:5], LABELS[:5]
    for name, array in zip(sources.IDX_FILES, arrays, strict=True):
        content = (
            struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        )
        path = folder / rename(name)
        path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return folder


def prepared(*arguments, **options):
    data = DigitsDataModule(*arguments, **options)
    data.prepare_data()
    data.setup()
    return data


def test_default_data_is_5000_distinct_real_digits():
    splits = prepared().splits
    assert [len(splits[name]) for name in ("train", "val", "test")] == [3000, 1000, 1000]
    pixels = torch.cat([split.tensors[0] for split in splits.values()])
    assert pixels.shape == (5000, 1, 28, 28)
    assert len({image.numpy().tobytes() for image in pixels}) == 5000
    assert splits["val"].tensors[1].bincount().min() > 70


@pytest.mark.parametrize(
    "rename",
    [lambda x: f"{x}.gz", str, lambda x: x.replace("-idx", ".idx"), lambda x: f"{x}.gz".upper()],
)
def test_idx_folder(rename):
    splits = prepared("fashion", write_idx_files("idx", rename)).splits
    assert [len(splits[name]) for name in ("train", "val", "test")] == [22, 2, 5]
    assert (splits["test"].tensors[0][:, 0] * 255).round().tolist() == PIXELS[:5].tolist()
    assert splits["test"].tensors[1].tolist() == LABELS[:5].tolist()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "length does not match"),
        (lambda content: b"<html>", "does not start as"),
        (lambda content: content[:6], "Cannot read"),
        (lambda content: content[:4] + b"\xff" * 12, "the limit is"),
    ],
)
def test_damaged_idx_file(damage, message):
    path = write_idx_files("idx", str) / sources.IDX_FILES[0]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        prepared("mnist", "idx")


def test_download_keeps_only_files_with_the_right_checksum():
    served = write_idx_files("served")
    sums = [hashlib.md5((served / f"{x}.gz").read_bytes()).hexdigest() for x in sources.IDX_FILES]
    handler = partial(SimpleHTTPRequestHandler, directory=served.resolve())
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        try:
            with pytest.raises(OSError, match="checksum"):
                sources.download(sources.Download(url, (*sums[:3], "0" * 32)), Path("got"))
            assert len(list(Path("got").iterdir())) == 3
            sources.download(sources.Download(url, tuple(sums)), Path("got"))
        finally:
            server.shutdown()
    assert len(sources.load_idx_folder(Path("got"))[0].labels) == 24


@pytest.mark.parametrize("model", [MLP(hidden=8), CNN(channels=2)], ids=["mlp", "cnn"])
def test_models_rebuild_from_their_hyperparameters(model):
    rebuilt = type(model)(**model.hparams)
    rebuilt.load_state_dict(model.state_dict())
    assert rebuilt(torch.rand(3, 1, 28, 28)).shape == (3, 10)


def test_demo_prints_both_runs_and_the_callbacks_win(capsys):
    assert main(["demo", "--train-size", "400", "--epochs", "40", "--log-dir", "my logs"]) == 0
    printed = capsys.readouterr().out
    without, with_callbacks = map(
        float, re.search(r"Test loss\D+([\d.]+)\D+([\d.]+)", printed).groups()
    )
    assert with_callbacks < without
    accuracies = re.search(r"Test accuracy\D+([\d.]+)\D+([\d.]+)", printed).groups()
    assert float(accuracies[1]) > float(accuracies[0]) + 1
    assert "tensorboard --logdir 'my logs'" in printed
    assert len(list(Path("my logs").glob("*/version_0/events.*"))) >= 2


def test_demo_names_a_missing_folder_without_a_traceback(capsys):
    assert main(["demo", "--data", "fashion", "--folder", "nowhere"]) == 2
    assert "nowhere lacks train-images" in capsys.readouterr().err
