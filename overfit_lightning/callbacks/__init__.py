"""The public callbacks. Each holds settings, and the engine does the work."""

import overfit_lightning.hosts  # noqa: F401  (it imports Lightning without undoing any set-up)
