"""Finds out, by experiment, whether the validation step really scores the rows it is given.

A step may pick its own rows by a mask, look its labels up by position, or add up where another
would average. Each would give a gap that looks true and is not.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from overfit_lightning.curves import names
from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.isolation import fence
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.measure.agreement import on_all_ranks
from overfit_lightning.engine.measure.calls import After, Before, floating_tensors, outermost_calls
from overfit_lightning.engine.measure.extra_pass import Batch, ExtraPass, Scores, Step
from overfit_lightning.engine.measure.train_sample import copied, twin_of_validation
from overfit_lightning.engine.weights import shards
from overfit_lightning.engine.weights.samples import same_values, sample_of

_FEW_BATCHES = 4
# Gradients of two losses on the same rows and labels are nearly parallel, and else orthogonal.
_LEAST_COSINE = 0.25
# Stands among the logged names for the loss that the step returns.
RETURNED = ""


@dataclass
class Audit:
    """What the experiments found.

    Attributes:
        loader: The validation loader that they stood in for.
        picks_own_rows: The validation step does not score the rows and labels that train.
        is_confirmed: It does, as a comparison with the training step has shown.
        with_end: The code after the last batch gives metrics too.
        summed: Names among those whose values grow with the number of rows.
        unusable: Names whose values depend on the order or number of the batches otherwise.
    """

    loader: int
    picks_own_rows: bool = False
    is_confirmed: bool = False
    with_end: bool = False
    summed: list[str] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)


@dataclass
class _Trial:
    """A pass, and samples of the network's outputs in it."""

    scores: Scores
    outputs: list[Tensor]


class Auditor:
    """``sample`` gives so many batches of training data. Call it on every rank."""

    def __init__(self, host: Host, extra: ExtraPass, sample: Callable[[int], list[Batch]]) -> None:
        self._host, self._extra, self._sample = host, extra, sample

    def audit(self, loader: int, validation_batch: Batch | None) -> Audit:
        """Raises ``NotIsolatedError`` if the validation step cannot be run without a trace."""
        steps = self._host.steps
        with_end = steps.has_validation_end and len(steps.validation_loaders) == 1
        # Hooks reach every layer only in eager mode, and no experiment is worth a compilation.
        with torch.compiler.set_stance("force_eager"):
            rehearsal = None
            if self._on_all(validation_batch is not None):
                assert validation_batch is not None
                rehearsal, with_end = self._rehearse(validation_batch, with_end)
            audit = Audit(loader, with_end=with_end)
            scored = self._trial(self._sample(_FEW_BATCHES), steps.validation_step, with_end)
            audit.with_end = bool(scored.scores.at_end)
            self._compare_with_training(audit, scored)
            if not (audit.is_confirmed or audit.picks_own_rows) and rehearsal is not None:
                audit.picks_own_rows = self._repeats(rehearsal, loader, with_end)
            if not audit.picks_own_rows:
                self._vary_the_batches(audit, scored.scores)
        return audit

    def _rehearse(self, batch: Batch, with_end: bool) -> tuple[_Trial, bool]:
        """On validation rows first, since a library's own code can write past the fence."""
        if with_end:
            with suppress(NotIsolatedError):
                return self._trial_without_writes(batch, with_end=True), True
        return self._trial_without_writes(batch, with_end=False), False

    def _trial_without_writes(self, batch: Batch, *, with_end: bool) -> _Trial:
        for _ in range(2):  # the first time may fill a driver's cache
            before = fence.bytes_written()
            again = batch._replace(data=copied(batch.data), seed=0)
            trial = self._trial([again], self._host.steps.validation_step, with_end)
            after = fence.bytes_written()
            has_written = before and after and after[0] > before[0] and after[1] == before[1]
            # Talking to the other ranks counts as writing too.
            if not has_written or self._host.world_size > 1:
                return trial
        raise NotIsolatedError("validation writes to a file")

    def _compare_with_training(self, audit: Audit, scored: _Trial) -> None:
        steps = self._host.steps
        if not steps.has_pure_training_step:
            return
        with suppress(NotIsolatedError):
            trained = self._trial(self._sample(_FEW_BATCHES), steps.training_step)
            if _is_close(_loss_of(scored.scores), trained.scores.returned, 1e-4):
                audit.is_confirmed = True
                return
            # Gradients can be compared only if both steps give the network the same inputs. And
            # a backward pass would set off the hooks that shard a model.
            is_same = self._on_all(_are_same(scored.outputs, trained.outputs))
            if not is_same or shards.is_spread(self._host.model):
                return
            sides = (self._gradients(step) for step in (steps.validation_step, steps.training_step))
            cosines = ranks.gather(self._host, _cosine(*sides))
            if None not in cosines:
                audit.is_confirmed = max(x or 0.0 for x in cosines) >= _LEAST_COSINE
                audit.picks_own_rows = not audit.is_confirmed

    def _repeats(self, rehearsal: _Trial, loader: int, with_end: bool) -> bool:
        """Whether the step ignores its batch, or picks from data that both loaders serve."""
        host = self._host
        batches = self._sample(1)
        with suppress(NotIsolatedError), private_randomness(host.device):
            twin = on_all_ranks(host, "", partial(twin_of_validation, host, loader))
            batches.append(Batch(twin, loader, seed=0))
        for batch in batches:
            with suppress(NotIsolatedError):
                trial = self._trial([batch], host.steps.validation_step, with_end)
                if self._is_repeat(trial, rehearsal):
                    return True
        return False

    def _is_repeat(self, on_training: _Trial, on_validation: _Trial) -> bool:
        """Whether the step did the very same with training rows as with validation rows."""
        one, other = _values_of(on_training.scores), _values_of(on_validation.scores)
        is_same = bool(one) and all(_is_close(x, other.get(name), 1e-6) for name, x in one.items())
        return self._on_all(is_same and _are_same(on_training.outputs, on_validation.outputs))

    def _vary_the_batches(self, audit: Audit, usual: Scores) -> None:
        def score(batches: list[Batch]) -> dict[str, float]:
            step = self._host.steps.validation_step
            return _values_of(self._trial(batches, step, audit.with_end).scores)

        with suppress(NotIsolatedError):
            backwards = score(self._sample(_FEW_BATCHES)[::-1])
            audit.unusable = [
                name
                for name, value in _values_of(usual).items()
                if math.isfinite(value) and not _is_close(value, backwards.get(name), 1e-3)
            ]
        if not usual.at_end:
            return
        twice = {}
        with suppress(NotIsolatedError):
            twice = score(self._sample(_FEW_BATCHES) + self._sample(_FEW_BATCHES))
        for name in sorted(usual.at_end):
            value = usual.logged[name]
            if math.isfinite(value) and not _is_close(value, twice.get(name), 0.1):
                is_sum = _is_close(2 * value, twice.get(name), 0.05)
                (audit.summed if is_sum else audit.unusable).append(name)

    def _trial(self, batches: list[Batch], step: Step, with_end: bool = False) -> _Trial:
        outputs: list[Tensor] = []

        def note(_path: str, _keywords: Any, output: Any) -> None:
            outputs.extend(map(sample_of, floating_tensors(output)[:1]))

        with self._listening(lambda *_: None, note):
            return _Trial(self._extra.run_steps(batches, step, with_end=with_end), outputs)

    def _gradients(self, step: Step) -> list[Tensor]:
        """For each batch, that of the step's loss with respect to the network's last output."""
        gradients: list[Tensor] = []
        leaves: list[Tensor] = []
        is_training = step == self._host.steps.training_step

        def start_graph(_path: str, _keywords: Any, output: Any) -> Any:
            if not (isinstance(output, Tensor) and output.is_floating_point()):
                return None
            leaves.append(output.detach().requires_grad_())
            torch.set_grad_enabled(True)
            return leaves[-1].clone()

        @wraps(step)
        def deriving_step(batch: Any, index: int, loader: int) -> None:
            leaves.clear()
            with torch.no_grad():
                returned = step(batch, index, loader)
            loss = _loss_tensor(returned, {} if is_training else self._extra.recorder.latest)
            if leaves and loss is not None:
                found = torch.autograd.grad(loss, leaves, allow_unused=True)
                gradients.extend([x.flatten().float() for x in found if x is not None][-1:])

        with self._listening(lambda *_: torch.set_grad_enabled(False), start_graph):
            self._extra.run_steps(self._sample(_FEW_BATCHES), deriving_step)
        return gradients

    @contextmanager
    def _listening(self, before: Before, after: After) -> Iterator[None]:
        host = self._host
        with (
            self._extra.isolated(),
            host.steps.undistributed(),
            outermost_calls(host.model, before, after),
        ):
            yield

    def _on_all(self, holds: bool) -> bool:
        return all(ranks.gather(self._host, holds))


def _values_of(scores: Scores) -> dict[str, float]:
    return scores.logged | ({} if scores.returned is None else {RETURNED: scores.returned})


def _loss_of(scores: Scores) -> float | None:
    losses = names.validation_losses(scores.logged)
    return scores.logged[losses[0]] if losses else scores.returned


def _loss_tensor(returned: Any, logged: dict[str, Any]) -> Tensor | None:
    losses = names.validation_losses(logged)
    loss = logged[losses[0]] if losses else returned
    loss = loss.get("loss") if isinstance(loss, dict) else loss
    return loss if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1 else None


def _cosine(one: list[Tensor], other: list[Tensor]) -> float | None:
    if not one or [x.shape for x in one] != [x.shape for x in other]:
        return None
    first, second = torch.cat(one), torch.cat(other)
    cosine = float(first @ second / (first.norm() * second.norm()))
    return abs(cosine) if math.isfinite(cosine) else None


def _are_same(one: list[Tensor], other: list[Tensor]) -> bool:
    """A step may run the network again for another metric, so repeats do not count."""
    return all(
        any(same_values(x, y) for y in theirs)
        for ours, theirs in ((one, other), (other, one))
        for x in ours
    )


def _is_close(one: float | None, other: float | None, tolerance: float) -> bool:
    return one is not None and other is not None and math.isclose(one, other, rel_tol=tolerance)
