"""Points a bare ``trainer.test()`` at the best weights, and not at the last epoch's."""

import re
from itertools import count
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from overfit_lightning.hosts.namespaces import is_lightnings


def save(trainer: Trainer) -> None:
    """Save the module as the best file of a ``ModelCheckpoint`` that ranks none itself."""
    if (saver := _unranked_saver(trainer)) is None:
        return
    versions = (f"-v{number}" if number else "" for number in count())
    paths = (f"{saver.dirpath}/best{version}{saver.FILE_EXTENSION}" for version in versions)
    unused = next(path for path in paths if not get_filesystem(path).exists(path))
    # Set first, because loading the file restores this attribute from it.
    saver.best_model_path = path = trainer.strategy.broadcast(unused)
    try:
        trainer.save_checkpoint(path, weights_only=saver.save_weights_only)
        # The Trainer has already waited for a plugin that writes in the background.
        trainer.strategy.checkpoint_io.teardown()
        trainer.strategy.barrier()
    except BaseException:
        # No path is better than the last epoch's, which would be tested as if it were the best.
        saver.best_model_path = ""
        if trainer.is_global_zero and get_filesystem(path).isfile(path):
            get_filesystem(path).rm(path)
        raise


def protect_earlier(trainer: Trainer) -> None:
    """The callback deletes the file at its ``best_model_path`` when it saves the next."""
    saver = _unranked_saver(trainer)
    if saver is not None and re.search(r"[/\\]best(-v\d+)?\.\w+$", saver.best_model_path):
        saver.best_model_path = ""


def _unranked_saver(trainer: Trainer) -> Any:
    saver: Any = trainer.checkpoint_callback
    is_unranked = is_lightnings(saver, "ModelCheckpoint") and not saver.monitor
    return saver if is_unranked and saver.save_top_k != 0 else None
