"""The devices that a study's Trainer options name. Each job runs on one of them."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.runners.trainer_runner import make_trainer, quiet_lightning


def devices_for(model: Any, options: Mapping[str, Any]) -> list[torch.device]:
    """Building a Trainer also has Lightning check the options, before any job starts."""
    limits = ("max_epochs", "max_steps", "max_time", "fast_dev_run", "callbacks")
    if not any(options.get(name) for name in limits):
        raise ValueError("Say how long each job trains, as in trainer={'max_epochs': 20}.")
    with quiet_lightning():
        strategy = make_trainer(model, {**options, "devices": 1}, None).strategy
        if not is_lightnings(strategy, "SingleDeviceStrategy"):
            raise ValueError(
                f"Each job runs on one device, so {type(strategy).__name__} cannot be used. "
                "Pass n_jobs= to spread the jobs over processes and GPUs."
            )
        if strategy.root_device.type != "cuda":
            return [strategy.root_device]
        wanted = options.get("devices", "auto")
        accelerator: Any = strategy.accelerator
        return accelerator.get_parallel_devices(
            accelerator.parse_devices(-1 if wanted == "auto" else wanted)
        )


def claim_device(claims: str, devices: Sequence[torch.device]) -> torch.device:
    """The workers on one machine take the devices in turn, and each keeps its own."""
    if len(devices) == 1:
        return devices[0]
    (folder := Path(tempfile.gettempdir(), claims)).mkdir(0o700, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (own := folder / f"{os.getpid()}.worker").exists():
            own.write_text(str(len(list(folder.glob("*.worker")))))
        return devices[int(own.read_text()) % len(devices)]


def release_devices(claims: str) -> None:
    shutil.rmtree(Path(tempfile.gettempdir(), claims), ignore_errors=True)
