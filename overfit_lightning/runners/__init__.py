"""Turns jobs into fitted and scored models."""

import overfit_lightning.hosts  # noqa: F401  (it imports Lightning without undoing any set-up)
