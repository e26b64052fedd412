"""95% intervals for scores."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from overfit_lightning.curves import names

_SHARES = {
    *("acc", "accuracy", "auc", "auroc", "auprc", "aupr", "ap", "map", "f1", "fbeta", "precision"),
    *("recall", "sensitivity", "specificity", "dice", "iou", "miou", "jaccard", "top1", "top5"),
    *("ndcg", "mrr", "bleu", "rouge"),
}
_CORRELATIONS = {"mcc", "matthews", "kappa", "pearson", "spearman", "corr", "corrcoef", "ssim"}

CONFIDENCE = 0.95
# Where scored rows also train, or choose, the models that score the others, their errors are
# correlated in pairs. That at most doubles the variance of the mean.
SHARED_TRAINING_ROWS = 2.0


class Estimate(NamedTuple):
    """A score and its interval. The ends are NaN where there is no spread to go by."""

    mean: float
    low: float
    high: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    def around(self, centre: float) -> "Estimate":
        return Estimate(centre, centre + self.low - self.mean, centre + self.high - self.mean)

    def within(self, lowest: float, highest: float) -> "Estimate":
        return Estimate(*np.clip(self, lowest, highest).tolist())

    def __str__(self) -> str:
        return f"{self.mean:.4g} (95% interval {self.low:.4g} to {self.high:.4g})"


def range_of(name: str, values: Any) -> tuple[float, float]:
    """The values that a metric can take, as far as its name and the values seen agree on that."""
    words, values = set(names.words_of(name)), np.asarray(values, float)
    values = values[np.isfinite(values)]
    low, high = values.min(initial=math.inf), values.max(initial=-math.inf)
    ranges = [(0.0, math.inf)] * (names.infer_mode(name) == "min")
    if "neg" in words:
        ranges = [(-math.inf, 0.0)]
    elif words & _CORRELATIONS and not ranges:
        ranges = [(-1.0, 1.0)]
    elif words & {"r2", "d2", "explained"} and not ranges:
        ranges = [(-math.inf, 1.0)]
    elif words & _SHARES and not names.is_loss(name):
        ranges = [(0.0, 1.0), (0.0, 100.0)]
    return next((x for x in ranges if x[0] <= low and high <= x[1]), (-math.inf, math.inf))


def corrected_mean(scores: Any, held_out_per_training_row: float = 0.0) -> Estimate:
    """The mean of fold scores, with the corrected resampled t interval (Nadeau and Bengio 2003).

    Folds share training rows, so their mean has variance ``(1/J + n_held_out/n_train) * s**2``.
    With the ratio at 0 this is the plain t interval, for independent scores.
    """
    scores = np.asarray(scores, float)
    with np.errstate(invalid="ignore"):
        mean = float(scores.mean()) if len(scores) else math.nan
        if len(scores) < 2:
            return Estimate(mean, math.nan, math.nan)
        variance = (1 / len(scores) + held_out_per_training_row) * scores.var(ddof=1)
    margin = float(special.stdtrit(len(scores) - 1, (1 + CONFIDENCE) / 2) * np.sqrt(variance))
    return Estimate(mean, mean - margin, mean + margin)


def mean_of_rows(values: Any, groups: Any = None, *, variance_factor: float = 1.0) -> Estimate:
    """The mean of a value per row. Rows of one group count as one draw."""
    values = np.asarray(values, float)
    units = np.arange(len(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
    mean, sizes = float(values.mean()), np.bincount(units)
    # Each group's share in the error of the mean, scaled so that these average to the mean.
    shares = mean + np.bincount(units, values - mean) / sizes.mean()
    return corrected_mean(shares, (variance_factor - 1) / len(shares)).around(mean)
