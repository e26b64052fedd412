"""Names each job's log by its setting and its fold."""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from overfit_lightning.hosts.internals import set_logger_version
from overfit_lightning.hosts.namespaces import is_lightnings
from overfit_lightning.runners.job import Job

_LONGEST_SETTING = 100


def name_logs(loggers: list[Any], job: Job) -> None:
    """As ``lr=0.01,dropout=0.2/fold_3``. A name that is taken gets a number."""
    setting = re.sub(r"[^\w=,.+-]+", "_", show_params(job.params, ","))[:_LONGEST_SETTING]
    name = "/".join(filter(None, [setting, job.label]))
    for logger in loggers:
        if is_lightnings(logger, "TensorBoardLogger", "CSVLogger"):
            for number in count():
                set_logger_version(logger, f"{name}-v{number}" if number else name)
                try:
                    get_filesystem(logger.log_dir).makedirs(logger.log_dir, exist_ok=False)
                    break
                except FileExistsError:
                    continue


def show_params(params: Mapping[str, Any], separator: str = ", ") -> str:
    return separator.join(f"{name}={show_value(value)}" for name, value in params.items())


def show_value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else getattr(value, "__name__", str(value))
