"""What a folder remembers of a study's model and data, to tell whether they are the same."""

import hashlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.hosts.stand_in import trial_optimization
from overfit_lightning.runners.data import Data, is_tensors
from overfit_lightning.runners.describing import arguments_of, describe, differs, digest
from overfit_lightning.runners.setup import Setup

# These change where or how fast a job runs, so a folder can be resumed under others.
_INCIDENTAL = {"accelerator", "devices", "logger", "default_root_dir", "enable_progress_bar"}
_INCIDENTAL |= {"num_workers", "pin_memory", "persistent_workers", "prefetch_factor"}


def describe_study(
    setup: Setup, settings: dict[str, Any], model: Any, reseeded: Any
) -> dict[str, Any]:
    """By the words that name each part to the user."""
    settings = settings | {
        "make_model": setup.make_model,
        "trainer": {name: x for name, x in setup.trainer.items() if name not in _INCIDENTAL},
        "loader": {name: x for name, x in setup.loader.items() if name not in _INCIDENTAL},
        "batch_size": setup.batch_size,
        "validation_size": setup.validation_size,
        "monitor": setup.monitor,
        "groups": setup.splitter.groups,
        "ordered": setup.splitter.ordered,
        "stratify": setup.splitter.strata is not None,
    }
    return describe(settings) | {
        "the model": describe_model(model, reseeded),
        "the data": describe_data(setup.data),
        "the test data": describe_data(setup.test_data),
    }


def describe_model(model: Any, reseeded: Any) -> Any:
    """Of a fresh model and another from a different seed, whose first weights differ."""
    if not isinstance(model, nn.Module):
        return digest(describe(model))
    layers = {path: x for path, x in model.named_modules() if not isinstance(x, Metric)}
    classes = dict.fromkeys(map(type, layers.values()))
    others = reseeded.state_dict()
    weights = {
        # Those that no seed decides were loaded or written by the user.
        name: describe(x) if _is_same(x, others.get(name)) else list(x.shape)
        for name, x in model.state_dict().items()
        if isinstance(x, Tensor) and not nn.parameter.is_lazy(x)
    }
    settings = {
        path: [type(layer).__name__, describe(arguments_of(layer), (id(model), id(layer)))]
        for path, layer in layers.items()
    }
    optimizers = [_describe_optimizer(x) for x in (trial_optimization(model) or ([], []))[0]]
    return digest([describe(list(classes)), settings, weights, optimizers])


def describe_data(data: Data | None) -> Any:
    if data is None:
        return None
    source = data.source
    if data.factory is not None:
        rows = describe(data.factory)
    elif isinstance(source, tuple):
        rows = describe(source[0])
    elif is_tensors(source):
        rows = describe(source.tensors)
    else:
        rows = _rows_of(source)
    return digest([data.count, rows, describe(data.targets), describe_data(data.view)])


def _describe_optimizer(optimizer: Any) -> Any:
    defaults = inspect.signature(type(optimizer)).parameters
    groups = [
        {
            k: x
            for k, x in group.items()
            if k in defaults and k != "params" and differs(x, defaults[k].default)
        }
        for group in optimizer.param_groups
    ]
    return describe([type(optimizer), groups])


def _is_same(weights: Tensor, others: Any) -> bool:
    return isinstance(others, Tensor) and torch.equal(weights.to_dense(), others.to_dense())


def _rows_of(dataset: Any) -> str | None:
    """``None`` where augmentation follows no seed, so that only the labels can be compared."""

    def read(count: int) -> str:
        total = hashlib.sha256()
        with private_randomness(torch.device("cpu")):
            for row in range(count):
                total.update(digest(describe(dataset[row])).encode())
        return total.hexdigest()

    trial = min(len(dataset), 64)
    return read(len(dataset)) if read(trial) == read(trial) else None
