"""Connects the engine to a training loop. Lightning's private API and its patches are all here."""

import logging
import sys
from importlib import import_module


def _import_both_namespaces() -> None:
    """Importing either resets its log level, and takes over the messages of the other."""
    loggers = logging.root.manager.loggerDict.values()
    levels = [(x, x.level) for x in loggers if isinstance(x, logging.Logger) and x.level]
    shared = sys.modules.get("lightning_utilities.core.rank_zero")
    log = getattr(shared, "log", None)
    import_module("pytorch_lightning")
    import_module("lightning.pytorch")
    for logger, level in levels:
        logger.setLevel(level)
    if shared is not None and log is not None and "lightning_utilities" not in log.name:
        vars(shared)["log"] = log


_import_both_namespaces()
