"""A few of validation's batches, for trying a change out on."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation.snapshot import Snapshot
from overfit_lightning.engine.measure.extra_pass import Batch, ExtraPass, Scores, Step
from overfit_lightning.engine.measure.step_values import rows_in
from overfit_lightning.engine.measure.train_sample import (
    TrainSample,
    bytes_in,
    load_on_all_ranks,
    read_aside,
)

_ROWS, _MAX_BATCHES, _MAX_STREAMED_BYTES = 512, 128, 2**28


class ValidationSample:
    """Call it on every rank. Its methods raise ``NotIsolatedError`` where no pass can be made."""

    def __init__(self, host: Host, extra: ExtraPass, loader: int) -> None:
        self._host, self.extra, self.loader = host, extra, loader
        self._sample: TrainSample | None = None
        self._length = 0

    def scores(
        self,
        edit: Callable[[Any], Any] = lambda batch: batch,
    ) -> Scores:
        """``edit`` gets each prepared batch."""

        def validation_step(batch: Any, index: int, loader: int) -> Any:
            return self._host.steps.validation_step(edit(batch), index, loader)

        return self.extra.score_validation(step=validation_step, seed=0, batches=self._batches())

    def visit(self, step: Step, batches: int | None = None) -> None:
        """Hand the prepared batches to ``step``, with the model ready for validation."""
        source = self._batches(batches)
        with self.extra.isolated():
            self.extra.run_fenced("validation could not start", self._host.steps.start_validation)
            self.extra.run_steps(source, step)

    def _batches(self, count: int | None = None) -> Iterator[Batch]:
        if self._sample is None:
            failure = "validation could not be read again"
            self._sample, self._length = load_on_all_ranks(self._host, failure, self._load)
        taken = islice(self._sample, min(count or self._length, self._length))
        return (Batch(data, self.loader) for data in taken)

    def _load(self) -> TrainSample:
        """Batches from all over validation where it can be indexed, since it is often sorted."""
        steps = self._host.steps
        loader, limit = steps.validation_loaders[self.loader], steps.validation_batches[self.loader]
        is_plain = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        if is_plain and loader.batch_sampler is not None and math.isfinite(limit):
            with Snapshot([loader.sampler, loader.batch_sampler], is_data=True).restoring():
                groups = list(islice(loader.batch_sampler, int(limit)))
            count = min(math.ceil(_ROWS / len(groups[0])), _MAX_BATCHES, len(groups))
            chosen = [groups[at] for at in np.arange(count) * len(groups) // count]
            return TrainSample(
                DataLoader(loader.dataset, batch_sampler=chosen, collate_fn=loader.collate_fn)
            )
        first, rows, size = [], 0, 0
        with closing(read_aside(loader)) as batches:
            for batch in islice(batches, int(min(limit, _MAX_BATCHES))):
                first.append(batch)
                rows, size = rows + rows_in(batch), size + bytes_in(batch)
                if rows >= _ROWS or size > _MAX_STREAMED_BYTES:
                    break
        return TrainSample(first)
