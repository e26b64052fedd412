"""Cross-validation, search, ensembles and the other studies that train many models."""

import overfit_lightning.hosts  # noqa: F401  (it imports Lightning without undoing any set-up)
