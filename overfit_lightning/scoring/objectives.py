"""What a threshold is tuned for, as a function of the counts of its decisions."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from overfit_lightning.curves.arguments import require_choice, require_number
from overfit_lightning.scoring.arrays import Floats, as_numbers, ratio

_METRICS = ("f1", "fbeta", "balanced_accuracy", "accuracy", "cost", "recall", "precision")
_SETTING_OF = {
    "fbeta": "beta",
    "cost": "costs",
    "recall": "min_precision",
    "precision": "min_recall",
}


class Counts(NamedTuple):
    """For each class, on the last axis.

    Attributes:
        hits: Its cases that were flagged as such.
        flagged: The rows flagged as this class.
        cases: The rows that are of this class.
        cost: What the decisions on its cases cost. Only multiclass tasks need it.
    """

    hits: Any
    flagged: Any
    cases: Any
    rows: Any
    cost: Any = 0.0

    @property
    def precision(self) -> Floats:
        return ratio(self.hits, self.flagged)

    @property
    def recall(self) -> Floats:
        return ratio(self.hits, self.cases)


@dataclass(frozen=True, eq=False)
class Objective:
    """A metric with its setting. ``exclusive`` says that each row gets exactly one class."""

    metric: str
    beta: float = 1.0
    costs: Any = None
    min_precision: float = 0.0
    min_recall: float = 0.0
    exclusive: bool = False

    @property
    def name(self) -> str:
        return {
            "fbeta": f"F{self.beta:g}",
            "recall": f"recall at precision {self.min_precision:g}",
            "precision": f"precision at recall {self.min_recall:g}",
            "cost": "cost per row",
        }.get(self.metric, self.metric.replace("_", " "))

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return -1 if self.metric == "cost" else 1

    @property
    def bounds(self) -> tuple[float, float]:
        return (self.costs.min(), self.costs.max()) if self.metric == "cost" else (0.0, 1.0)

    @property
    def constraint(self) -> str | None:
        """The measure that is held at a least value, if one is."""
        return {"recall": "precision", "precision": "recall"}.get(self.metric)

    @property
    def is_per_row(self) -> bool:
        return self.metric in ("accuracy", "cost")

    def require_classes(self, count: int) -> None:
        if self.costs is not None and len(self.costs) != count:
            raise ValueError(f"`costs` must be {count} by {count}, got shape {self.costs.shape}.")
        if self.exclusive and self.constraint:
            raise ValueError(
                "A least precision or recall applies to a yes-or-no decision. Tune one class "
                "against the rest, as in tune_threshold(y == 3, scores[:, 3], ...)."
            )

    def by_class(self, counts: Counts) -> Floats:
        hits, flagged, cases, rows, cost = counts
        if self.metric == "fbeta":
            return ratio((1 + self.beta**2) * hits, self.beta**2 * cases + flagged)
        if self.metric == "precision":
            return counts.precision
        if self.exclusive or self.metric == "recall":
            return ratio(cost, cases) if self.metric == "cost" else counts.recall
        cleared = rows - cases - flagged + hits
        if self.metric == "balanced_accuracy":
            return (counts.recall + ratio(cleared, rows - cases)) / 2
        if self.metric == "accuracy":
            return ratio(hits + cleared, rows)
        cells = (cleared, flagged - hits, cases - hits, hits)
        return ratio(sum(c * n for c, n in zip(self.costs.flat, cells, strict=True)), rows)

    def weights(self, counts: Counts) -> Floats:
        """Each class's share in the overall score. One without cases has none."""
        weights = counts.cases if self.exclusive and self.is_per_row else counts.cases > 0
        return ratio(weights, weights.sum(-1, keepdims=True))

    def overall(self, counts: Counts) -> Floats:
        return (self.by_class(counts) * self.weights(counts)).sum(-1)

    def merit(self, counts: Counts) -> Floats:
        """What the best yes-or-no threshold maximises."""
        values = self.sign * self.by_class(counts)
        if self.metric == "recall":
            # Flagging nothing is the way out when no threshold is precise enough.
            allowed = (counts.precision >= self.min_precision) | (counts.flagged == 0)
            return np.where(allowed, values, -np.inf)
        if self.metric == "precision":
            return np.where(counts.recall >= self.min_recall, values, -np.inf)
        return values

    def chance(self, counts: Counts) -> float:
        """The no-information rate: what these decisions would score on shuffled labels."""
        shares = ratio(counts.flagged, counts.rows)
        priced = self.exclusive and self.metric == "cost"
        cost = counts.cases * (self.costs @ shares) if priced else 0.0
        return float(self.overall(counts._replace(hits=shares * counts.cases, cost=cost)))


def objective_of(metric: str | None, **settings: Any) -> Objective:
    """Check a metric against its setting. Without a metric, the setting implies it."""
    given = {name: value for name, value in settings.items() if value is not None}
    if metric is None:
        metric = next((metric for metric, name in _SETTING_OF.items() if name in given), "f1")
    shorthand = re.fullmatch(r"f(\d+(\.\d+)?)", str(metric))
    if not shorthand:
        require_choice("metric", metric, *_METRICS)
    needed = [_SETTING_OF[metric]] if metric in _SETTING_OF else []
    if list(given) != needed:
        raise ValueError(
            f"metric={metric!r} takes {f'{needed[0]}=' if needed else 'no setting'}, and got "
            f"{', '.join(f'{name}=' for name in given) or 'none'}."
        )
    if shorthand:
        metric, given = "fbeta", {"beta": float(shorthand[1])}
    for name, value in given.items():
        if name == "costs":
            given[name] = _cost_matrix(value)
        else:
            require_number(name, value, low=1e-6, high=1e6 if name == "beta" else 1)
    return Objective(metric, **given)


def _cost_matrix(values: Any) -> Floats:
    costs = as_numbers("costs", values)
    if costs.ndim != 2 or len(costs) != costs.shape[1] or not costs.size or not np.ptp(costs):
        raise ValueError(
            "`costs` must be a square matrix of true by predicted class, whose entries are not "
            f"all equal, got {costs.tolist()}."
        )
    return costs
