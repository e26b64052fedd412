"""Has the engine make a ``DivergenceEarlyStopping``'s decisions for one member."""

import copy
from collections.abc import Container, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from overfit_lightning.callbacks.early_stopping import DivergenceEarlyStopping
from overfit_lightning.curves import names
from overfit_lightning.curves.names import Mode
from overfit_lightning.curves.plan import Plan
from overfit_lightning.engine.guarded_fit import GuardedFit
from overfit_lightning.engine.host import Host
from overfit_lightning.engine.measure.step_values import as_scalar
from overfit_lightning.engine.rate_plan import Paced, plan_without_rates, with_rates
from overfit_lightning.engine.run_length import RunLength
from overfit_lightning.runners.fast.scores import PassScores


class Stopper:
    """``twin_of`` is the watched metric, if its training side is not the loss."""

    def __init__(self, settings: DivergenceEarlyStopping, member: Any) -> None:
        (settings := copy.copy(settings)).start_afresh()
        self.twin_of = None if names.is_whole_loss(settings.monitor or "loss") else settings.monitor
        self._host = _MemberHost(member)
        self.engine = GuardedFit(cast(Host, self._host), [settings.part])
        self.engine.start()

    def add_step(self, loss: Tensor | None, rows: int, logged: Mapping[str, Any]) -> None:
        def twin(name: str) -> Tensor | None:
            return as_scalar(logged.get(names.training_twin(name, logged) or ""))

        self.engine.end_batch(as_scalar(loss), rows, 1, twin)

    def says_stop(self, validation: PassScores) -> bool:
        self._host.latest = validation
        self.engine.start_validation()
        if validation.returned:
            returned = torch.tensor(validation.scores[validation.returned], dtype=torch.float64)
            self.engine.after_validation_batch(0, 1, returned)
        self.engine.end_validation(validation.scores)
        return self.engine.should_stop

    def restore(self) -> None:
        self.engine.restore()
        self.engine.release()


class _MemberHost:
    """As much of a ``Host`` as stopping asks for. It is its own silent output."""

    world_size, rank, interrupted, weights_hidden_by = 1, 0, False, None
    latest: PassScores

    def __init__(self, member: Any) -> None:
        self._member, self.model, self.optimizers = member, member.model, [member.optimizer]
        self.output = self

    @property
    def epoch(self) -> int:
        return self.model.trainer.current_epoch

    @property
    def global_step(self) -> int:
        return self.model.trainer.global_step

    def plans(self) -> list[Plan]:
        member, batches = self._member, len(self._member.loader)
        length = RunLength(member.options["max_epochs"], batches, batches)
        paced = [
            Paced.of(x.scheduler, x.interval, x.frequency, length, 0) for x in member.schedulers
        ]
        bare = plan_without_rates(length, paced, self.model)
        return [with_rates(bare, paced, self.model.modules())]

    def may_stop(self, *, is_at_start: bool = False) -> bool:
        return self.epoch + 1 >= (self._member.options.get("min_epochs") or 0)

    def is_validation_due(self) -> bool:
        """The least length is counted in epochs, so it never falls between two checks."""
        return True

    def may_swap_after_scoring(self) -> bool:
        return False

    def advice_on_logging(self) -> str:
        return ""

    def logged_names(self) -> Container[str]:
        return ()

    def modes(self) -> Mapping[str, Mode | None]:
        return self.latest.modes

    def publish(self, scalars: dict[str, float]) -> None: ...

    def say(self, message: str) -> None: ...
