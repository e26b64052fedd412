"""The base of the callbacks that move one of the model's own settings along a schedule."""

from overfit_lightning.curves.adaptive import Adaptive
from overfit_lightning.curves.arguments import require_choice, require_switches
from overfit_lightning.curves.schedules import ScheduleLike, as_schedule
from overfit_lightning.engine.adaptation import Adaptation
from overfit_lightning.engine.run_length import Interval
from overfit_lightning.engine.scheduling import SettingSchedule
from overfit_lightning.hosts.callback import PartCallback


class Scheduler(PartCallback[Adaptation | SettingSchedule]):
    def __init__(
        self, schedule: ScheduleLike | Adaptive, interval: Interval, relative: bool, verbose: bool
    ) -> None:
        require_choice("interval", interval, "epoch", "step")
        require_switches(relative=relative)
        if isinstance(schedule, Adaptive) and relative:
            raise ValueError("Adaptive() starts from the model's own values; drop `relative`.")
        self.schedule = schedule if isinstance(schedule, Adaptive) else as_schedule(schedule)
        self.interval, self.relative = interval, relative
        super().__init__(verbose)

    @property
    def value(self) -> float | None:
        """A fixed schedule's current value; ``None`` while the model keeps its own."""
        return self.part.regularizer.strength if isinstance(self.part, SettingSchedule) else None

    @property
    def moves(self) -> list[dict[str, float]]:
        """Under the adaptive policy, the epoch, step and settings after each decision."""
        return self.part.moves if isinstance(self.part, Adaptation) else []
