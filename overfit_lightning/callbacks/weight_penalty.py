"""The callback that adds L1, L2 and group-lasso penalties without a change to the loss."""

from overfit_lightning.curves.arguments import require_choice, require_count, require_switches
from overfit_lightning.curves.schedules import Constant, ScheduleLike, as_schedule
from overfit_lightning.engine.patterns import Patterns, Selection
from overfit_lightning.engine.regularizers.penalty import L1, L2, GroupLasso, PenaltyTarget
from overfit_lightning.engine.run_length import Interval
from overfit_lightning.engine.scheduling import Scheduling
from overfit_lightning.hosts.callback import PartCallback


class WeightPenalty(PartCallback[Scheduling]):
    """Trains as if the loss included ``l1 * sum|w| + l2 * sum(w**2) + group_lasso * sum|group|``.

    The penalty's gradient is added before each optimiser step, so logged losses stay free of it.
    ``l1`` and ``l2`` together make the elastic net. Each strength may be a schedule.

    Args:
        l1: Pulls single weights to zero.
        l2: Shrinks weights in proportion to their size.
        group_lasso: Pulls whole groups to zero, by their Euclidean norms.
        group_dim: A group is one index along this dimension of a weight. For linear and
            convolution layers 1 is an input feature, and 0 an output unit.
        exact_zeros: Apply ``l1`` and ``group_lasso`` as a proximal step, which sets weights to
            exactly zero. For SGD, Adam and AdamW.
        include: Glob patterns on parameter names. By default, all.
        exclude: Patterns to leave alone.
        spare_biases_and_norms: Leave those out, even where a pattern matches them.
        interval: The unit of the schedules: ``"epoch"``, or optimiser ``"step"``.
        verbose: Print which parameters were found.
    """

    def __init__(
        self,
        l1: ScheduleLike = 0.0,
        l2: ScheduleLike = 0.0,
        group_lasso: ScheduleLike = 0.0,
        *,
        group_dim: int = 1,
        exact_zeros: bool = False,
        include: Patterns = "*",
        exclude: Patterns = (),
        spare_biases_and_norms: bool = True,
        interval: Interval = "epoch",
        verbose: bool = True,
    ) -> None:
        require_choice("interval", interval, "epoch", "step")
        require_count("group_dim", group_dim, minimum=0)
        require_switches(exact_zeros=exact_zeros, spare_biases_and_norms=spare_biases_and_norms)
        given = {"l1": l1, "l2": l2, "group_lasso": group_lasso}
        self.strengths = {name: as_schedule(strength, name) for name, strength in given.items()}
        unused = [name for name, strength in self.strengths.items() if strength == Constant(0.0)]
        if len(unused) == 3:
            raise ValueError("WeightPenalty would do nothing. Give l1, l2 or group_lasso a value.")
        if exact_zeros and {"l1", "group_lasso"} <= set(unused):
            raise ValueError("exact_zeros=True needs l1 or group_lasso; L2 makes no zeros.")
        self.group_dim, self.exact_zeros, self.interval = group_dim, exact_zeros, interval
        self.selection = Selection.of(include, exclude)
        self.spare_biases_and_norms = spare_biases_and_norms
        super().__init__(verbose)

    def _new_part(self) -> Scheduling:
        target, zeros = PenaltyTarget(self.selection, self.spare_biases_and_norms), self.exact_zeros
        penalties = (L1(target, zeros), L2(target), GroupLasso(target, zeros, self.group_dim))
        used = [x for x in penalties if self.strengths[x.name] != Constant(0.0)]
        advice = "Add the penalty to the loss instead."
        return Scheduling(
            [(x, self.strengths[x.name]) for x in used], self.interval, "penalising", advice
        )
