"""A tuned decision rule, with what it can be expected to score."""

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overfit_lightning.scoring.score_layout import ScoreLayout

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class ThresholdResult:
    """What :func:`tune_threshold` found. Call :meth:`predict` to apply it.

    Attributes:
        metric: What was tuned for, in words.
        score: The cross-fitted score: each row was decided by a threshold tuned without it.
        interval: Its interval, at the level ``confidence``.
        tuned_score: The score on the rows that tuned the threshold, which flatters it.
        default_score: The score without tuning, on the same rows as ``score``.
        helps: Whether ``score`` is the better of the two. ``None`` under a least precision or
            recall, which the untuned rule may not keep.
        chance: What the cross-fitted decisions would score if the labels were shuffled.
        by_class: The columns of :attr:`table`.
        curve: In a binary task, the ``score`` on all rows at a sample of thresholds.
    """

    metric: str
    score: float
    interval: tuple[float, float]
    tuned_score: float
    default_score: float
    helps: bool | None
    chance: float
    confidence: float
    layout: ScoreLayout = field(repr=False)
    by_class: dict[str, list[float]] = field(repr=False)
    curve: dict[str, list[float]] = field(repr=False)

    @property
    def threshold(self) -> Any:
        """A score at or above it is positive. One per label if multilabel; None if multiclass."""
        if self.layout.task == "multiclass":
            return None
        thresholds = self.by_class["threshold"]
        return thresholds[0] if self.layout.task == "binary" else np.array(thresholds)

    @property
    def offsets(self) -> NDArray[np.float64] | None:
        """In a multiclass task, what to add to each class's logit or log-probability."""
        return np.array(self.by_class["offset"]) if self.layout.task == "multiclass" else None

    @property
    def table(self) -> pd.DataFrame:
        """For each class: its threshold or offset, its cases, and cross-fitted scores."""
        return pd.DataFrame(self.by_class, pd.Index(self.layout.tuned_classes, name="class"))

    def predict(self, y_score: Any) -> NDArray[Any]:
        """The labels for new scores of the same kind, or 0 and 1 for each label if multilabel."""
        layout, scores = self.layout, self.layout.read(y_score)
        if layout.task == "multiclass":
            return np.array(layout.classes)[(scores + self.by_class["offset"]).argmax(1)]
        flags = scores >= self.threshold
        if layout.task == "multilabel":
            return flags.astype(int)
        return np.array(layout.classes)[np.where(flags[:, 0], layout.positive, 1 - layout.positive)]

    def plot(self) -> "Figure":
        """The score against the threshold, or for several classes each one's change."""
        from overfit_lightning.report import threshold_figures

        if self.layout.task == "binary":
            thresholds = self.layout.default_threshold, self.threshold
            return threshold_figures.plot_threshold(
                self, self.metric, self.curve, thresholds, self.interval
            )
        return threshold_figures.plot_classes(self, self.metric)

    def to_dict(self) -> dict[str, Any]:
        tuned = {"threshold": self.threshold, "offsets": self.offsets}
        return {name: np.array(value).tolist() for name, value in tuned.items()} | asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        fields = {key: x for key, x in values.items() if key not in ("threshold", "offsets")}
        layout, interval = ScoreLayout(**values["layout"]), tuple(values["interval"])
        return replace(cls(**fields), layout=layout, interval=interval)

    def __str__(self) -> str:
        layout, (low, high) = self.layout, self.interval
        count = len(layout.classes)
        rule = f"{'Offsets' if layout.task == 'multiclass' else 'Thresholds'} for {count} classes"
        details = ""
        if layout.task == "binary":
            rule = f"Threshold {self.threshold:.4g} for class {layout.tuned_classes[0]!r}"
            precision, recall = self.by_class["precision"][0], self.by_class["recall"][0]
            details = f", with precision {precision:.3f} and recall {recall:.3f}"
        verdict = "\nTuning did not help here." if self.helps is False else ""
        return (
            f"{rule}, on {layout.kind}.\n"
            f"Cross-fitted {self.metric}: {self.score:.4g} ({100 * self.confidence:g}% interval "
            f"{low:.4g} to {high:.4g}){details}.\n"
            f"Untuned {self.default_score:.4g}; chance {self.chance:.4g}; on the rows that tuned "
            f"it {self.tuned_score:.4g}.{verdict}"
        )
