"""The base of the callbacks that edit a copy of each training batch, in the order listed."""

from abc import abstractmethod

from overfit_lightning.curves.arguments import require_choice
from overfit_lightning.curves.schedules import ScheduleLike, as_schedule
from overfit_lightning.engine.regularizers.batch_edit import BatchEdit, Key
from overfit_lightning.engine.run_length import Interval
from overfit_lightning.engine.scheduling import Scheduling
from overfit_lightning.hosts.callback import PartCallback


class BatchEditor(PartCallback[Scheduling]):
    def __init__(self, p: ScheduleLike, key: Key | None, interval: Interval) -> None:
        require_choice("interval", interval, "epoch", "step")
        self.p, self.key, self.interval = as_schedule(p, "p"), key, interval
        super().__init__(verbose=False)

    @abstractmethod
    def _new_edit(self) -> BatchEdit: ...

    def _new_part(self) -> Scheduling:
        return Scheduling([(self._new_edit(), self.p)], self.interval)
