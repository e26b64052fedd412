"""Reference LightningModules and a data module of real images, for trying the callbacks."""

import overfit_lightning.hosts  # noqa: F401  (it imports Lightning without undoing any set-up)
from overfit_lightning.demo.data import DigitsDataModule
from overfit_lightning.demo.models import CNN, MLP

__all__ = ["CNN", "MLP", "DigitsDataModule"]
