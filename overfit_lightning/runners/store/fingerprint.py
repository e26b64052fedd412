"""What a folder remembers of a study's options and data, to tell whether they are the same."""

import hashlib
import re
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

from torch.utils._pytree import tree_leaves

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.runners.data.factories import opened
from overfit_lightning.runners.data.source import Data, is_tensors
from overfit_lightning.runners.job import Job
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.store.describing import describe, describe_contents, digest
from overfit_lightning.runners.trial import attempt

DATA, TEST_DATA = "the data", "the test data"
# These change where a job runs, how fast, or what it prints.
_INCIDENTAL = {
    *("accelerator", "devices", "logger", "default_root_dir", "enable_progress_bar", "profiler"),
    *("log_every_n_steps", "enable_model_summary", "verbose", "n_jobs", "dirpath"),
    *("num_workers", "pin_memory", "persistent_workers", "prefetch_factor"),
}
_ONLY_SHOW = ("ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor")
_DIGEST = re.compile("[0-9a-f]{24}")
_TRIAL_READS = 8


def describe_study(setup: Setup, settings: dict[str, Any], job: Job, model: Any) -> dict[str, Any]:
    """By the words that name each part to the user. ``job`` is the study's first."""
    settings = settings | {
        "trainer": {name: x for name, x in setup.trainer.items() if name not in _INCIDENTAL},
        "loader": setup.loader,
        "batch_size": setup.batch_size,
        "validation_size": setup.validation_size,
        "monitor": setup.monitor,
        "groups": setup.splitter.groups,
        "ordered": setup.splitter.ordered,
        "stratify": setup.splitter.strata is not None,
    }
    data = {DATA: setup.data, TEST_DATA: setup.test_data}
    return describe(settings) | {k: _describe_data(x, setup, job, model) for k, x in data.items()}


def comparable(description: Any) -> Any:
    """Without what is incidental, and without the digests of code that format 1 has."""
    if isinstance(description, dict):
        kept = {k: comparable(x) for k, x in description.items() if k not in _INCIDENTAL}
        callbacks = kept.pop("callbacks", None)
        if isinstance(callbacks, list):
            callbacks = [x for x in callbacks if not _only_shows(x)]
        return kept | ({"callbacks": callbacks} if callbacks else {})
    if not isinstance(description, list):
        return description
    is_pair = len(description) == 2 and all(isinstance(x, str) for x in description)
    is_code = is_pair and _DIGEST.fullmatch(description[1])
    return description[:1] if is_code else list(map(comparable, description))


def _only_shows(callback: Any) -> bool:
    return str(next(iter(tree_leaves(callback)), "")).endswith(_ONLY_SHOW)


def _describe_data(data: Data | None, setup: Setup, job: Job, model: Any) -> Any:
    if data is None:
        return None
    source, collate = data.source, setup.loader.get("collate_fn")

    def rows() -> Iterable[Any]:
        # A collate function may be what opens the files or decodes the pictures.
        return (collate([source[x]]) if collate else source[x] for x in range(len(source)))

    def batches() -> Iterable[Any]:
        return chain(*tree_leaves(opened(setup, job, model, job.train, setup.splitter.rows)[1:]))

    if isinstance(source, tuple):
        contents = describe(source[0])
    elif is_tensors(source):
        contents = describe(source.tensors)
    else:
        contents = attempt(_read, batches if data.factory else rows, setup)
    view = _describe_data(data.view, setup, job, model)
    return digest([data.count, contents, describe(data.targets), view])


def _read(items: Callable[[], Iterable[Any]], setup: Setup) -> str | None:
    """``None`` where augmentation follows no seed, so that only the labels can be compared."""

    def read(count: int) -> str:
        total = hashlib.sha256()
        with private_randomness(setup.device):
            for item in islice(items(), count):
                total.update(digest(describe_contents(item)).encode())
        return total.hexdigest()

    # A data module's stream may be endless.
    most = 2 * max(setup.data.count, setup.test_data.count if setup.test_data else 0)
    return read(most) if read(_TRIAL_READS) == read(_TRIAL_READS) else None
