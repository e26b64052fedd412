"""The devices that a study's Trainer options name. Each job runs on one of them."""

from collections.abc import Mapping
from typing import Any

import torch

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
