"""What all the jobs of a study share, and how one job's model and loaders follow from it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from sklearn.base import clone
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader

from overfit_lightning.curves.arguments import require_count
from overfit_lightning.engine.isolation.randomness import private_randomness, seed_streams
from overfit_lightning.hosts.namespaces import is_lightnings, namespace_of
from overfit_lightning.runners.data.loaders import RowView, make_loader
from overfit_lightning.runners.data.source import Data
from overfit_lightning.runners.data.splits import Splitter
from overfit_lightning.runners.job import TEST, Job, Rows
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.sharing import unshare

TRAINER_PREFIX = "trainer__"
DEFAULT_VALIDATION_SIZE = 0.2


@dataclass(frozen=True, eq=False)
class Setup:
    """The fields are the options of ``JobRunner``, which describes them.

    Attributes:
        test_data: A test set that was given apart.
        width: The argument of ``make_model`` that is told how many columns a job keeps.
        shared: The paths of the layers and tensors that ``make_model`` does not build anew.
        writes_config: ``make_model`` puts its settings where every job's steps can read them.
        predict, task: As the study was given them.
        device: Where this process runs its jobs.
        sharers: How many processes use that device.
        is_saved: Each job goes to a folder as it ends.
    """

    make_model: Any
    data: Data
    splitter: Splitter
    trainer: Mapping[str, Any]
    batch_size: int
    loader: Mapping[str, Any]
    validation_size: float | None
    monitor: str | None
    test_data: Data | None = None
    width: str | None = None
    shared: frozenset[str] = frozenset()
    writes_config: bool = False
    predict: Callable[[Any, Any], Any] | None = None
    task: TaskKind | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    sharers: int = 1
    is_saved: bool = False

    def seed(self, job: Job) -> None:
        """Lightning's function also sets environment variables, which would outlive the job."""
        seed_streams(self.device, job.seed)

    def build(self, job: Job) -> Any:
        """The job's fresh model. This seeds the global streams, so isolate them first."""
        self.seed(job)
        params = self.model_params(job)
        if is_estimator(self.make_model):
            model = clone(self.make_model).set_params(**params)
        else:
            model = self.make_model(**params)
        if is_estimator(model):
            return _seeded_estimator(model, job.seed)
        if not is_lightnings(model, "LightningModule"):
            raise TypeError(
                "`make_model` must return a LightningModule or a scikit-learn estimator, got "
                f"{type(model).__name__}."
            )
        if self.shared:
            unshare(model, self.shared)
        return model

    def build_aside(self, job: Job) -> Any:
        """The same model, with the global streams left as they were."""
        with private_randomness(self.device):
            return self.build(job)

    def model_params(self, job: Job) -> dict[str, Any]:
        params = {
            name: value
            for name, value in job.params.items()
            if not name.startswith(TRAINER_PREFIX)
            and (name not in ("batch_size", "max_epochs") or self._model_names(name))
        }
        if self.width and job.columns is not None:
            params[self.width] = len(job.columns)
        return params

    def trainer_options(self, job: Job) -> dict[str, Any]:
        options = dict(self.trainer)
        for name, value in job.params.items():
            if name == "max_epochs" or name.startswith(TRAINER_PREFIX):
                options[name.removeprefix(TRAINER_PREFIX)] = value
        options["callbacks"] = as_callbacks(options.get("callbacks"))
        return options

    def batch_size_of(self, job: Job) -> int:
        require_count("batch_size", size := job.params.get("batch_size", self.batch_size))
        return int(size)

    def fit_rows(self, job: Job, validates: bool) -> tuple[Rows, Rows | None]:
        """The rows that train, and those that the fit validates on."""
        if not validates:
            return job.train, None
        if job.stop is not None:
            return job.train, job.stop
        share = self.validation_size or DEFAULT_VALIDATION_SIZE
        return self.splitter.inner.holdout(job.train, share, job.seed)

    def data_of(self, part: str) -> Data:
        return self.test_data if part == TEST and self.test_data else self.data

    def train_loader(self, job: Job, rows: Rows, model: nn.Module) -> DataLoader[Any]:
        size, options = self.batch_size_of(job), dict(self.loader)
        if len(rows) % size == 1 and any(isinstance(x, _BatchNorm) for x in model.modules()):
            options["drop_last"] = True  # BatchNorm cannot train on a lone row
        view = self._view(self.data.dataset(for_training=True), rows, job)
        loader = make_loader(view, size, options, job.seed, for_training=True)
        if not len(loader):
            raise ValueError(f"{len(rows)} training rows make no whole batch of {size}.")
        return loader

    def score_loader(self, job: Job, rows: Rows, part: str = "") -> DataLoader[Any]:
        view = self._view(self.data_of(part).dataset(for_training=False), rows, job)
        return make_loader(view, self.batch_size_of(job), self.loader, job.seed, for_training=False)

    def datamodule(self, job: Job, model: Any, train: Rows, validation: Rows | None) -> Any:
        """Seeded, so that each data module of a job fits the same scaler."""
        assert self.data.factory is not None
        self.seed(job)
        # Scalers refuse to transform no rows, and the fit does not read these.
        validation = train if validation is None else validation
        takes_size = "batch_size" in job.params and _names(self.data.factory, "batch_size")
        size = {"batch_size": job.params["batch_size"]} if takes_size else {}
        module = self.data.factory(train.copy(), validation.copy(), **size)
        if not is_lightnings(module, "LightningDataModule"):
            raise TypeError(f"The factory must return a data module, got {type(module).__name__}.")
        if not isinstance(module, namespace_of(model).LightningDataModule):
            raise TypeError(
                "Import the module and the data module from one package: lightning, or "
                "pytorch_lightning."
            )
        return module

    def require_known_settings(self, job: Job) -> None:
        """Refuse a misspelt setting before any job runs."""
        factory = self.data.factory
        if "batch_size" in job.params and factory and not _names(factory, "batch_size"):
            raise ValueError("To vary batch_size, give the factory an argument of that name.")
        if is_estimator(self.make_model):
            self.build(job)
            return
        try:
            inspect.signature(self.make_model).bind(**self.model_params(job))
        except TypeError as error:
            raise TypeError(f"`make_model` cannot take these settings: {error}.") from None

    def _view(self, dataset: Any, rows: Rows, job: Job) -> RowView:
        return RowView(dataset, rows, job, self.width is not None, "collate_fn" not in self.loader)

    def _model_names(self, name: str) -> bool:
        return is_estimator(self.make_model) or _names(self.make_model, name)


def is_estimator(model: Any) -> bool:
    return hasattr(model, "get_params") and hasattr(model, "fit") and not isinstance(model, type)


def as_callbacks(given: Any) -> list[Any]:
    """Lightning takes none, one or several."""
    return list(given) if isinstance(given, list | tuple) else [given] if given else []


def _names(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def _seeded_estimator(estimator: Any, seed: int) -> Any:
    # Cloned, in case the factory hands out one object every time.
    estimator = clone(estimator)
    params = estimator.get_params()
    unseeded = [name for name in params if name.endswith("random_state") and params[name] is None]
    return estimator.set_params(**dict.fromkeys(unseeded, seed))
