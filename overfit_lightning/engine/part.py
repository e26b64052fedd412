"""The base of the pieces that a fit is given: one for each public callback."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from overfit_lightning.engine.closing import Ending
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.measure.audit import Audit
from overfit_lightning.engine.measure.clean_pass import CleanPass
from overfit_lightning.engine.measure.metric_choice import MetricChoice
from overfit_lightning.engine.measure.watch import MetricWatch
from overfit_lightning.engine.regularizers.regularizer import Regularizer


class Part:
    """Holds the state of one job in one fit. Parts do not know of each other.

    Attributes:
        label: The name that its messages start with.
        position: How many parts of the same label come before it.
        host: There only while the fit runs, so that results do not hold on to the model.
        regularizers: Those whose strength it sets.
        needs_validated_weights: Its results hold only for the very weights that were validated.
    """

    label, position, verbose = "", 0, False
    needs_validated_weights = False
    host: Host
    regularizers: Sequence[Regularizer] = ()

    def check_host(self) -> None:
        """Refuse a fit that cannot work, before anything is built."""

    def start(self) -> None:
        """Called when training starts, after any state has been loaded."""

    def start_epoch(self) -> None:
        """A resumed run can skip this."""

    def start_batch(self) -> None: ...

    def end_batch(self) -> None: ...

    def introduce(self) -> None:
        """Called after the first batch, which has shown what the model really uses."""

    def on_best_kept(self) -> None:
        """The weights just validated are the best so far."""

    def on_best_restored(self) -> None: ...

    def finish(self, ending: Ending) -> dict[str, str]:
        """Called once when the fit ends, even by an exception. Gives its closing lines by label."""
        return {}

    def release(self) -> None:
        """Let go of everything that points into the fit."""
        for regularizer in self.regularizers:
            regularizer.detach()
        vars(self).pop("host", None)

    def state_dict(self) -> dict[str, Any]:
        """The state, as plain values and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def for_checkpoint(self, state: dict[str, Any], is_first_rank: bool) -> dict[str, Any]:
        """The entries of the state that a checkpoint holds in another form. Called on all ranks."""
        return {}

    def results(self) -> dict[str, Any]:
        """The state that a spawned fit hands back to its parent process."""
        return self.state_dict()

    def say(self, message: str) -> None:
        if self.verbose:
            self.host.output.say(f"{self.label}: {message}")

    def warn(self, message: str) -> None:
        self.host.output.warn(f"{self.label}: {message}")

    def refuse_hidden_weights(self, advice: str) -> None:
        if strategy := self.host.weights_hidden_by:
            raise ValueError(
                f"{self.label} cannot work on the weights that {strategy} shards. {advice} Or "
                "shard with FSDP2, through ModelParallelStrategy."
            )


class WatchingPart(Part):
    """Follows a validation metric."""

    watch: MetricWatch

    def start_watching(self, choice: MetricChoice) -> None:
        """Called once the metric is known, before its first check."""

    def state_dict(self) -> dict[str, Any]:
        return self.watch.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch.load_state_dict(state)


class MeasuringPart(WatchingPart):
    """Also needs the metric's value on training data.

    Attributes:
        clean_pass: There only while the fit runs, and perhaps shared with other parts.
    """

    clean_pass: CleanPass
    _audit: Audit | None = None

    @property
    def audit(self) -> Audit | None:
        return self.clean_pass.audit if hasattr(self, "clean_pass") else self._audit

    def measure(self) -> None:
        """Called on every rank as a check begins, with the weights that it scores in place."""

    def release(self) -> None:
        self._audit = self.audit
        vars(self).pop("clean_pass", None)
        super().release()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"audit": self.audit and asdict(self.audit)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._audit = state["audit"] and Audit(**state["audit"])
