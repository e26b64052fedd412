"""Reference LightningModules and a data module of real images, for trying the callbacks."""

from overfit_lightning.demo.data import DigitsDataModule
from overfit_lightning.demo.models import CNN, MLP

__all__ = ["CNN", "MLP", "DigitsDataModule"]
