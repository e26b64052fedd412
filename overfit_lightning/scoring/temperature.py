"""Temperature scaling: one number that makes a classifier as sure as it is right."""

from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, log_expit, log_softmax, softmax

from overfit_lightning.scoring.arrays import Floats, Integers, log_of
from overfit_lightning.scoring.cross_fit import CrossFit
from overfit_lightning.scoring.score_layout import Kind, ScoreLayout, Task, read_labelled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TEMPERATURE = 1000.0
_BINS = 10


@dataclass(frozen=True)
class TemperatureResult:
    """What :func:`fit_temperature` found. Call :meth:`probabilities` to apply it.

    Attributes:
        temperature: What to divide the logits by. Above 1, the model was too sure.
        score: The cross-fitted log loss: each row was scaled by a temperature fitted without it.
        interval: Its interval, at the level ``confidence``.
        default_score: The log loss without scaling, on the same rows.
        bins: The columns of :attr:`table`.
    """

    temperature: float
    score: float
    interval: tuple[float, float]
    default_score: float
    confidence: float
    layout: ScoreLayout = field(repr=False)
    bins: dict[str, list[Any]] = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """In bins of predicted probability, before and after scaling: how often it came true.

        In a multiclass task that is the probability of the top class.
        """
        return pd.DataFrame(self.bins)

    def probabilities(self, y_score: Any) -> Floats:
        """Calibrated probabilities for new scores of the same kind, with the same columns."""
        layout = self.layout
        logits = _logits(layout.read(y_score), layout) / self.temperature
        if layout.task == "multiclass":
            return softmax(logits, 1)
        if layout.task == "binary" and layout.columns == 2:
            return expit(logits * ([-1, 1] if layout.positive else [1, -1]))
        return expit(logits).reshape(np.shape(y_score))

    def plot(self) -> "Figure":
        """The reliability diagram."""
        from overfit_lightning.report.threshold_figures import plot_reliability

        return plot_reliability(self, self.temperature)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        layout, interval = ScoreLayout(**values["layout"]), tuple(values["interval"])
        return replace(cls(**values), layout=layout, interval=interval)

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"Temperature {self.temperature:.4g}. Cross-fitted log loss: {self.score:.4g} "
            f"({100 * self.confidence:g}% interval {low:.4g} to {high:.4g}); unscaled "
            f"{self.default_score:.4g}."
        )


def fit_temperature(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    classes: Any = None,
    task: Task | None = None,
    kind: Kind | None = None,
    cv: Any = 5,
    groups: Any = None,
    times: Any = None,
    confidence: float = 0.95,
    seed: int = 0,
) -> TemperatureResult:
    """The temperature that minimises the log loss (Guo et al. 2017), from 0.001 to 1000.

    If no row is misclassified, the loss would only fall as the model grew ever surer, so the
    temperature stays 1. The arguments are those of :func:`tune_threshold`.
    """
    layout, targets, scores = read_labelled(
        y_true, y_score, pos_label=pos_label, classes=classes, task=task, kind=kind
    )
    cross_fit = CrossFit(len(scores), cv, groups, times, confidence, seed)
    logits, exclusive = _logits(scores, layout), layout.task == "multiclass"
    # How far each wrong answer's logit lies above the right one's.
    excess = (
        logits - np.take_along_axis(logits, targets, 1) if exclusive else logits * (1 - 2 * targets)
    )
    rarest_label = np.where(targets.any(0), targets.sum(0), np.inf).argmin()
    temperature, rows, scaled = _best_temperature(excess, exclusive), [], []
    for tuning, scoring in cross_fit.folds(targets[:, rarest_label]):
        rows.append(np.flatnonzero(scoring))
        without = _best_temperature(excess[tuning], exclusive, start=temperature)
        scaled.append(np.full(len(rows[-1]), without))
    scored, temperatures = np.concatenate(rows), np.concatenate(scaled)[:, None]
    losses = _losses(excess[scored] / temperatures, targets[scored], exclusive)
    counts, sums = (np.bincount(cross_fit.blocks[scored], x) for x in (None, losses))
    rest = (len(losses) - counts).clip(1)
    margin = cross_fit.margin(((losses.sum() - sums) / rest)[counts > 0])
    score = float(losses.mean())
    before = _bins("before", logits[scored], targets[scored], exclusive)
    after = _bins("after", logits[scored] / temperatures, targets[scored], exclusive)
    return TemperatureResult(
        temperature=temperature,
        score=score,
        interval=(max(score - margin, 0.0), score + margin),
        default_score=float(_losses(excess[scored], targets[scored], exclusive).mean()),
        confidence=float(confidence),
        layout=layout,
        bins={name: before[name] + after[name] for name in before},
    )


def _logits(scores: Floats, layout: ScoreLayout) -> Floats:
    if layout.kind == "logits" or layout.task == "multiclass":
        return scores
    return log_of(scores) - log_of(1 - scores)


def _best_temperature(excess: Floats, exclusive: bool, start: float = 1.0) -> float:
    if excess.max() <= 0:
        return 1.0
    below_top = excess - excess.max(1, keepdims=True) if exclusive else excess

    @cache
    def slope(log_temperature: float) -> float:
        """Of the loss against the inverse temperature, in which it is convex."""
        scaled = below_top * np.exp(-log_temperature)
        if not exclusive:
            return float(np.vdot(expit(scaled), excess))
        weights = np.exp(scaled, out=scaled)
        return float((np.einsum("ij,ij->i", weights, excess) / np.einsum("ij->i", weights)).sum())

    # Walk downhill in growing steps to the first change of sign. A fold starts close to it.
    limit, near = np.log(_MAX_TEMPERATURE), np.log(start)
    step = np.copysign(0.05, slope(near))
    while (far := np.clip(near + step, -limit, limit)) != near:
        if slope(far) * slope(near) <= 0:
            return float(np.exp(brentq(slope, near, far, xtol=1e-6)))
        near, step = far, 4 * step
    return float(np.exp(near))


def _losses(excess: Floats, targets: Integers, exclusive: bool) -> Floats:
    if exclusive:
        return -np.take_along_axis(log_softmax(excess, 1), targets, 1)[:, 0]
    return -log_expit(-excess).mean(1)


def _bins(scaling: str, logits: Floats, targets: Integers, exclusive: bool) -> dict[str, list[Any]]:
    predicted = softmax(logits, 1).max(1) if exclusive else expit(logits).ravel()
    came_true = logits.argmax(1) == targets[:, 0] if exclusive else targets.ravel()
    index = np.minimum(predicted * _BINS, _BINS - 1).astype(int)
    count, *sums = (np.bincount(index, weights) for weights in (None, predicted, came_true))
    used = count > 0
    return {
        "scaling": [scaling] * int(used.sum()),
        "predicted": (sums[0][used] / count[used]).tolist(),
        "observed": (sums[1][used] / count[used]).tolist(),
        "count": count[used].tolist(),
    }
