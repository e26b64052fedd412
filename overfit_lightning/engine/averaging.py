"""The part that has validation, checkpoints and the final model get averaged weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from overfit_lightning.engine import ranks
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.interrupts import uninterrupted
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.layers import tensors_of
from overfit_lightning.engine.part import Part
from overfit_lightning.engine.patterns import listed
from overfit_lightning.engine.weights import shards, sparsity
from overfit_lightning.engine.weights.average import MovingAverage, Tensors
from overfit_lightning.engine.weights.best import has_modes
from overfit_lightning.engine.weights.folding import Folding
from overfit_lightning.engine.weights.norm_statistics import NormStatistics
from overfit_lightning.engine.weights.samples import same_values, sample_of
from overfit_lightning.engine.weights.shards import Weights

_UPDATES_PER_WINDOW, _MAX_STRIDE = 8, 32


class _Run:
    """What averaging holds of a running fit."""

    def __init__(self, host: Host, folding: Folding) -> None:
        self._model, self.folding = host.model, folding
        self.average = MovingAverage(host.model)
        self.planned_steps = host.run_length().planned("step")
        self.statistics: NormStatistics | None = NormStatistics(host)
        self.norms: dict[str, _BatchNorm] | None = None
        self.norms_are_fresh = True

    def follow_what_trains(self) -> None:
        """A frozen layer keeps its weights and statistics."""
        self.norms = {
            name: layer
            for name, layer in self._model.named_modules()
            if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
        }
        shards.reshard(self._model)
        tensors = tensors_of(self._model)
        moving = [name for name, x in tensors.items() if x.requires_grad]
        moving += [f"{name}.running_{kind}" for name in self.norms for kind in ("mean", "var")]
        self.average.follow({name: tensors[name] for name in moving if name in tensors})

    def samples_of_the_rest(self) -> Tensors:
        """A teacher's weights, say, or a quantiser's ranges. They must not follow the average."""
        known = set(map(id, (*self.average.live.values(), *self.folding.tensors)))
        # Buffers of the module itself are mostly its records, and DDP shares those of norms.
        known.update(map(id, self._model.buffers(recurse=False)))
        norms = (layer for layer in self._model.modules() if isinstance(layer, _NormBase))
        known.update(id(buffer) for layer in norms for buffer in layer.buffers())
        saved = self._model.state_dict(keep_vars=True).keys()
        return {
            name: sample_of(x)
            for name, x in tensors_of(self._model).items()
            if id(x) not in known and name in saved and x.is_floating_point()
        }


class Averaging(Part):
    """The average looks back over the share ``window`` of the steps taken so far."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._updated_at = 0
        self._has_given_up = False
        # The weights to go on training from, where a checkpoint or the model holds the average.
        self._raw: Tensors | None = None
        self._run: _Run | None = None

    @property
    def is_active(self) -> bool:
        """Whether there is an average, which the model does not hold just now."""
        return self._run is not None and bool(self._run.average.live) and not self._run.average.raw

    @property
    def is_in_use(self) -> bool:
        return not self._has_given_up

    def check_host(self) -> None:
        self.refuse_hidden_weights("Leave it out, as in guard(averaging=False).")

    def start_with(self, folding: Folding) -> None:
        if own := next(filter(has_modes, self.host.optimizers), None):
            self._has_given_up = True
            self.say(f"not averaging, since {type(own).__name__} keeps an average of its own.")
        if not self._has_given_up:
            self._run = _Run(self.host, folding)

    def start_epoch(self) -> None:
        self.start_batch()

    def start_batch(self) -> None:
        """A checkpoint has put the average in the model. Not earlier: the best weights go first."""
        if self._raw is None or (run := self._run) is None:
            return
        with uninterrupted():
            shards.reshard(model := self.host.model)
            raw, tensors = shards.spread_like(self._raw, model), tensors_of(model)
            run.average.raw = {name: x for name, x in raw.items() if name in tensors}
            run.average.follow({name: tensors[name] for name in run.average.raw})
            with run.folding.unfolded():
                run.average.swap_out()
            self._raw = None

    def end_batch(self) -> None:
        if (run := self._run) is None:
            return
        steps = self.host.steps_done
        if run.norms is None:
            run.follow_what_trains()
        stride = min(self._span(run, steps) / _UPDATES_PER_WINDOW, _MAX_STRIDE)
        if steps - self._updated_at >= max(stride, 1):
            self._update(run)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """For a validation. Afterwards the model is as that would have left its own weights."""
        if not self.is_active or (run := self._run) is None:
            yield
            return
        edited: list[str] = []

        def take_back() -> None:
            edited.extend(run.average.carry_over_edits())
            run.average.swap_out()
            sparsity.apply_masks(self.host.model)

        run.norms_are_fresh, before = False, run.samples_of_the_rest()
        with run.folding.borrowed(partial(self._swap_in, run), take_back):
            yield
        after = run.samples_of_the_rest()
        edited += [name for name, x in before.items() if not same_values(x, after.get(name, x))]
        run.norms = None  # layers may be frozen or thawed before the next check
        if anywhere := next(filter(None, ranks.gather(self.host, edited)), None):
            self.give_up(f"validation leaves {listed(anywhere)} changed for training to use")

    @contextmanager
    def lent(self) -> Iterator[None]:
        """For code that saves a checkpoint from what it finds in the model."""
        if not self.is_active or (run := self._run) is None:
            yield
            return
        with uninterrupted(), run.folding.unfolded(exactly=True):
            run.average.swap_in()
            try:
                yield
            finally:
                run.average.swap_out()

    def hand_over(self) -> None:
        """Put the average in the model for good."""
        if self.is_active and (run := self._run) is not None:
            with run.folding.unfolded():
                self._swap_in(run)

    def measure_norms(self, *, is_last_chance: bool) -> None:
        """The step may need what validation's own hooks set up, and then has to wait for them."""
        run = self._run
        if run is None or run.norms_are_fresh or not run.norms or run.statistics is None:
            return
        try:
            measured = run.statistics.measure(run.norms)
        except NotIsolatedError as error:
            if is_last_chance:
                run.statistics = None
                self.say(f"averaging BatchNorm statistics too, because {error}.")
            return
        run.norms_are_fresh = True
        for name, statistic in measured.items():
            run.average.live[name].copy_(statistic)
            run.average.values[name].copy_(statistic)

    def give_up(self, reason: str) -> None:
        """Call it while the model holds its own weights."""
        if not self._has_given_up:
            self._has_given_up, self._run = True, None
            self.warn(f"no longer averaging, because {reason}.")

    def in_state_dict(self, get_state: Callable[[], Weights]) -> Weights:
        """The state that ``get_state`` gives, with the average in it."""
        if not self.is_active or (run := self._run) is None:
            return get_state()
        average = run.average
        if any(map(shards.is_sharded, average.live.values())):
            # Only the strategy knows the form in which it saves them.
            with self.lent():
                return copy.deepcopy(get_state())
        state = get_state()
        averages = {id(tensor): average.values[name] for name, tensor in average.live.items()}
        # By identity, since tied weights appear under several names.
        for name, tensor in self.host.model.state_dict(keep_vars=True).items():
            if id(tensor) in averages and name in state:
                state[name] = averages[id(tensor)].to(tensor.dtype, copy=True)
        return state

    def release(self) -> None:
        if self._run is not None and (raw := self._run.average.raw):
            self._raw = {name: tensor.cpu() for name, tensor in raw.items()}
        self._run = None
        super().release()

    def state_dict(self) -> dict[str, Any]:
        raw = self._raw
        if self._run is not None and (average := self._run.average).live:
            raw = average.raw or {name: x.detach() for name, x in average.live.items()}
        return {"updated_at": self._updated_at, "raw": raw, "has_given_up": self._has_given_up}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updated_at, self._raw = state["updated_at"], state["raw"]
        self._has_given_up = state["has_given_up"]

    def for_checkpoint(self, state: dict[str, Any], is_first_rank: bool) -> dict[str, Any]:
        return {"raw": shards.gathered(state["raw"], is_first_rank)}

    def results(self) -> dict[str, Any]:
        return self.state_dict() | {"raw": None}

    def _swap_in(self, run: _Run) -> None:
        self._update(run)
        run.average.keep_zeros()
        run.average.swap_in()

    def _span(self, run: _Run, steps: int) -> float:
        span, total = self._window * steps, run.planned_steps
        return span if total is None else min(span, 0.01 * total + 0.5 * max(total - steps, 0))

    def _update(self, run: _Run) -> None:
        steps = self.host.steps_done
        weight = min((steps - self._updated_at) / (self._span(run, steps) + 1), 1.0)
        self._updated_at = steps
        if weight > 0 and run.average.live:
            run.average.update(weight)
