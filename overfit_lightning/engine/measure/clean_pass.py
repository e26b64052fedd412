"""Scores a fixed sample of training data with the weights that are being validated."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from overfit_lightning.curves import names
from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.measure.audit import RETURNED, Audit, Auditor
from overfit_lightning.engine.measure.extra_pass import Batch, ExtraPass, Scores
from overfit_lightning.engine.measure.train_sample import (
    TrainSample,
    load_on_all_ranks,
    sample_of_fit,
)
from overfit_lightning.engine.measure.watch import Reading

OWN_ROWS = "validation_step picks its own rows or labels, whatever batch it is given"


class SampleSource:
    """Draws the sample, and again whenever the training data changes. Call it on every rank."""

    def __init__(
        self,
        host: Host,
        loader: Iterable[Any] | None = None,
        rows: int | None = None,
        like_training: bool = False,
    ) -> None:
        self._host, self._loader = host, loader
        self._rows, self._like_training = rows, like_training
        self._drawn_for: tuple[int, int, int] | None = None

    @property
    def is_drawn(self) -> bool:
        return self._drawn_for is not None

    def draw(self, loader_index: int) -> None:
        host = self._host
        source = host.steps.train_loader if self._loader is None else self._loader
        drawn_for = (id(source), loader_index, _rows_of(source))
        if drawn_for == self._drawn_for and not self._is_outdated():
            return

        def load() -> TrainSample:
            if self._loader is not None:
                return TrainSample(self._loader)
            return sample_of_fit(host, loader_index, self._rows, self._like_training)

        failure = "the training sample could not be loaded"
        self._sample, self._length = load_on_all_ranks(host, failure, load)
        self._drawn_for, self._source = drawn_for, source  # held, so that its id stays its own
        self._is_outdated()  # the first look is the one that later ones are compared with

    def __iter__(self) -> Iterator[Batch]:
        assert self._drawn_for is not None
        for data in islice(self._sample, self._length):
            yield Batch(data, self._drawn_for[1])

    def first(self, count: int) -> list[Batch]:
        """Each with a seed of its own, so that it draws the same numbers in any order."""
        with private_randomness(self._host.device):
            return [batch._replace(seed=at) for at, batch in enumerate(islice(self, count))]

    def _is_outdated(self) -> bool:
        if self._loader is not None:
            return False
        is_outdated = True
        with private_randomness(self._host.device), suppress(Exception):
            is_outdated = self._sample.is_outdated()
        return any(ranks.gather(self._host, is_outdated))


def _rows_of(loader: Any) -> int:
    with suppress(AttributeError, TypeError):
        return len(loader.dataset)
    return 0


@dataclass(frozen=True)
class CleanScores:
    scores: Scores
    audit: Audit

    def is_of(self, key: str) -> bool:
        """Whether the pass stood in for the loader that logs this validation metric."""
        return names.split_loader(key)[1] == self.audit.loader

    def matching(self, reading: Reading) -> dict[str, float]:
        """The training value of each metric of that validation that has one."""
        scores, audit = self.scores, self.audit
        logged = {name: x for name, x in scores.logged.items() if name not in audit.unusable}
        values = {}
        for key in filter(lambda key: self.is_of(key) or key in logged, reading.values):
            name: str | None = names.split_loader(key)[0]
            if audit.picks_own_rows:
                name = names.training_twin(key, logged)
            if name is not None and name in logged:
                is_sum = name in scores.summed or name in audit.summed
                values[key] = logged[name] * (
                    reading.rows[key] / scores.rows[name] if is_sum else 1
                )
        losses = [reading.choice.returned_key or ""]
        if audit.picks_own_rows:
            losses += filter(names.is_whole_loss, reading.values)
        for key in losses if scores.returned is not None and RETURNED not in audit.unusable else ():
            is_usable = key in reading.values and self.is_of(key) and key not in audit.unusable
            # A module's own mean of what it returns seldom weighs the batches by their rows.
            is_own_mean = key in scores.at_end and key not in audit.summed
            if is_usable and (key not in values or is_own_mean):
                values[key] = scores.returned or 0.0
        is_in_doubt = reading.choice.is_loss and not (audit.is_confirmed or audit.picks_own_rows)
        repeats = (math.isclose(x, reading.values[key], rel_tol=1e-6) for key, x in values.items())
        if is_in_doubt and values.get(reading.choice.key) and all(repeats):
            audit.picks_own_rows = True  # no two sets of rows have the very same loss
            return {}
        return values


class CleanPass:
    """Makes each pass once for a check, however many parts ask. Call it on every rank.

    Args:
        loader: Batches to score instead of a sample.
        rows: The size of the sample.
        audit: What an earlier part of this run found out about the validation step.
    """

    def __init__(
        self, host: Host, loader: Iterable[Any] | None, rows: int | None, audit: Audit | None
    ) -> None:
        self._host, self.audit = host, audit
        self._source, self._extra = SampleSource(host, loader, rows), ExtraPass(host)
        self._validation_batch: Batch | None = None
        self._latest: dict[int, CleanScores] = {}
        self._problem: str | None = None

    @property
    def has_sample(self) -> bool:
        return self._source.is_drawn

    @contextmanager
    def at_check(self, validation_batch: Batch | None) -> Iterator[None]:
        self._validation_batch, self._latest = validation_batch, {}
        try:
            with self._extra.from_one_snapshot():
                yield
        finally:
            self._validation_batch = None

    def scores(self, loader: int) -> CleanScores:
        """Raises ``NotIsolatedError``, on all ranks at once, if the pass cannot be made."""
        if self._problem is None and loader not in self._latest:
            try:
                self._latest[loader] = self.scores_after(lambda: None, loader)
            except NotIsolatedError as error:
                self._problem = str(error)
        if self._problem is not None:
            raise NotIsolatedError(self._problem)
        return self._latest[loader]

    def scores_after(self, change: Callable[[], None], loader: int) -> CleanScores:
        """Another pass, after a change to the model that is undone with it."""
        steps = self._host.steps
        if obstacle := steps.obstacle():
            raise NotIsolatedError(obstacle)
        if loader not in self._latest:
            self._source.draw(loader)
        if self.audit is None or self.audit.loader != loader:
            auditor = Auditor(self._host, self._extra, self._source.first)
            self.audit = auditor.audit(loader, self._validation_batch)
        audit = self.audit
        if audit.picks_own_rows and not steps.has_pure_training_step:
            raise NotIsolatedError(OWN_ROWS)
        step = steps.training_step if audit.picks_own_rows else steps.validation_step
        with_end = audit.with_end and not audit.picks_own_rows
        with self._extra.isolated():
            change()
            return CleanScores(self._extra.run_steps(self._source, step, with_end=with_end), audit)

    def why_missing(self, key: str) -> str:
        """Why the pass gave no training value for this metric."""
        assert self.audit is not None
        if self.audit.picks_own_rows:
            return f"{OWN_ROWS}, and training_step logs nothing like {key}"
        if {names.split_loader(key)[0], RETURNED}.intersection(self.audit.unusable):
            return (
                f"{key} depends on the order or number of the batches, and not on their rows alone"
            )
        missing = f"validation_step neither logs nor returns {key}"
        return f"{missing}, and {self._extra.end_problem}" if self._extra.end_problem else missing
