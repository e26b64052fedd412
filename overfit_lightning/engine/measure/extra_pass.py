"""Runs the user's steps on batches of our choosing, and leaves no trace of it."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.interrupts import uninterrupted
from overfit_lightning.engine.isolation import fence
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.isolation.randomness import private_randomness, seed_streams
from overfit_lightning.engine.isolation.snapshot import Snapshot
from overfit_lightning.engine.measure.agreement import on_all_ranks
from overfit_lightning.engine.measure.log_recorder import LogRecorder, LogReport
from overfit_lightning.engine.measure.step_values import rows_in
from overfit_lightning.engine.measure.train_sample import read_aside
from overfit_lightning.engine.weights import shards

Step = Callable[[Any, int, int], Any]


class Batch(NamedTuple):
    """``is_prepared`` says that it has been through the transfer hooks already."""

    data: Any
    loader: int = 0
    is_prepared: bool = False
    seed: int | None = None


@dataclass(frozen=True)
class Scores:
    """What a pass logged and returned, the same on every rank.

    Attributes:
        rows: For each logged value, the rows that it would be a sum over.
        summed: The names that were logged as sums.
        at_end: The names that were logged after the last batch.
    """

    logged: dict[str, float]
    rows: dict[str, float]
    summed: frozenset[str]
    returned: float | None
    at_end: frozenset[str] = frozenset()


class ExtraPass:
    """Call it on every rank. Each use keeps its own, which learns what that use changes.

    Args:
        changing: Large tensors that the passes are known to change.
    """

    def __init__(self, host: Host, changing: Iterable[Tensor] = ()) -> None:
        self._host, self._changing = host, list(changing)
        self.recorder = LogRecorder()
        # The same object every time, or a compiled step would be compiled again.
        self._log = torch.compiler.disable(self.recorder.log)
        self._offered: dict[str, Tensor] = {}
        self._snapshot: Snapshot | None = None
        self._is_fresh, self._users = False, 0
        self.end_problem: str | None = None

    @contextmanager
    def from_one_snapshot(self) -> Iterator[None]:
        """For several passes with nothing else in between."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and self._snapshot is not None:
                self._snapshot.forget()
                self._is_fresh = False

    @contextmanager
    def isolated(self, seed: int | None = 0) -> Iterator[None]:
        """Whatever is changed within this is put back. Raises ``NotIsolatedError`` if it cannot."""
        host = self._host
        if obstacle := host.steps.obstacle():
            raise NotIsolatedError(obstacle)
        with uninterrupted(), self.from_one_snapshot(), ExitStack() as stack:
            shards.reshard(host.model)
            snapshot = on_all_ranks(host, "the module could not be isolated", self._take_snapshot)
            stack.enter_context(private_randomness(host.device, seed))
            stack.enter_context(_gradients_set_aside(list(host.model.parameters())))
            stack.enter_context(snapshot.restoring())
            stack.callback(shards.reshard, host.model)
            self._offered.clear()
            stack.enter_context(host.steps.redirected(self._log, self._offered))
            stack.enter_context(fence.silenced())
            stack.enter_context(torch.no_grad())
            for metric in snapshot.metrics:
                metric.reset()
            yield

    def score_validation(
        self,
        *,
        step: Step | None = None,
        seed: int | None = None,
        change: Callable[[], None] = lambda: None,
        afterwards: Callable[[], None] = lambda: None,
        batches: Iterable[Batch] | None = None,
    ) -> Scores:
        """Validate as the loop would now, unseen by it. ``change`` is undone with the pass."""
        steps = self._host.steps

        def every_batch() -> Iterator[Batch]:
            limits = zip(steps.validation_loaders, steps.validation_batches, strict=True)
            for index, (loader, limit) in enumerate(limits):
                with closing(read_aside(loader)) as read:
                    for data in islice(read, int(limit) if limit < float("inf") else None):
                        yield Batch(data, index)

        with self.isolated(seed):
            change()
            self.run_fenced("validation could not start", steps.start_validation)
            by_loader = len(steps.validation_loaders) > 1
            step, with_end = step or steps.validation_step, steps.has_validation_end
            source = every_batch() if batches is None else batches
            scores = self.run_steps(source, step, with_end=with_end, by_loader=by_loader)
            afterwards()
            return scores

    def run_steps(
        self,
        batches: Iterable[Batch],
        step: Step,
        *,
        with_end: bool = False,
        by_loader: bool = False,
    ) -> Scores:
        """Call it within ``isolated``. If the code after the last batch fails, the rest stands."""
        failure = f"{step.__name__} could not be run an extra time"
        on_all_ranks(
            self._host, failure, partial(self._step_through, batches, step, with_end, by_loader)
        )
        # Only now, since computing a metric waits for every other rank.
        report = self.run_fenced("a metric could not be computed", self.recorder.report)
        scores = self._pooled(report, report.rows)
        if not with_end:
            return scores
        self._offered |= {name: torch.tensor(x) for name, x in scores.logged.items()}
        self.recorder.start()
        try:
            self.run_fenced("validation could not end", self._host.steps.end_validation)
            ending = self.run_fenced("a metric could not be computed", self.recorder.report)
        except NotIsolatedError as error:
            self.end_problem = str(error)
            return scores
        end = self._pooled(ending, report.rows)
        logged, rows = scores.logged | end.logged, scores.rows | end.rows
        summed = scores.summed - end.logged.keys()
        return Scores(logged, rows, summed, scores.returned, frozenset(end.logged))

    def run_fenced(self, failure: str, work: Callable[[], Any]) -> Any:
        def fenced() -> Any:
            with fence.raised():
                return work()

        return on_all_ranks(self._host, failure, fenced)

    def _take_snapshot(self) -> Snapshot:
        if self._snapshot is None or not self._is_fresh:
            roots = self._host.steps.reachable()
            self._snapshot = Snapshot(roots, earlier=self._snapshot, changing=self._changing)
            self._is_fresh = True
        return self._snapshot

    def _step_through(
        self, batches: Iterable[Batch], step: Step, with_end: bool, by_loader: bool
    ) -> None:
        host, recorder, counts = self._host, self.recorder, Counter[int]()
        recorder.start()
        source = iter(batches)
        try:
            for data, loader, is_prepared, seed in source:
                if seed is not None:
                    seed_streams(host.device, seed)
                with fence.raised():
                    batch = data if is_prepared else host.steps.prepare(data, loader)
                    recorder.start_batch(rows_in(batch), f"/dataloader_idx_{loader}" * by_loader)
                    recorder.add_output(output := step(batch, counts[loader], loader))
                    if with_end:
                        host.steps.end_validation_batch(output, batch, counts[loader], loader)
                counts[loader] += 1
        finally:
            if isinstance(source, Generator):
                source.close()

    def _pooled(self, own: LogReport, rows: int) -> Scores:
        reports = ranks.gather(self._host, (own, rows))
        logged = [(report.logged, rows) for report, rows in reports]
        returned = ranks.pooled([(report.returned, rows) for report, rows in reports])
        summed = reports[0][0].summed
        return Scores(ranks.pooled(logged), ranks.rows_behind(logged), summed, returned.get("loss"))


@contextmanager
def _gradients_set_aside(parameters: list[Any]) -> Iterator[None]:
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
