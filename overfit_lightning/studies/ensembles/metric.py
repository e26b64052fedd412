"""The metric by which an ensemble's predictions are judged."""

import numpy as np

from overfit_lightning.curves import names
from overfit_lightning.runners import row_scores
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.scorers import is_scorer, score_predictions
from overfit_lightning.scoring.intervals import Estimate, corrected_mean, mean_of_rows, range_of

_SYNONYMS = {
    "acc": "accuracy",
    **dict.fromkeys(("auc", "auroc"), "roc_auc"),
    **dict.fromkeys(("ce", "bce", "nll", "crossentropy", "logloss"), "log_loss"),
    "mae": "neg_mean_absolute_error",
    "rmse": "neg_root_mean_squared_error",
    "mcc": "matthews_corrcoef",
}
_BY_ROW = ("accuracy", "log_loss", "mse")
_BLOCKS = 20


def metric_name(monitor: str | None) -> str | None:
    """An ensemble lacks the user's ``validation_step``, so a logged name goes by its meaning."""
    if monitor is None or is_scorer(monitor):
        return monitor
    name = _SYNONYMS.get(stem := names.stem(monitor), stem)
    if not (name in ("loss", *_BY_ROW) or is_scorer(name)):
        raise ValueError(
            f"An ensemble is scored by its predictions, and {monitor!r} is no score of those. Pass "
            "as `monitor` 'val_loss', 'val_acc' or a scikit-learn scorer such as 'roc_auc'."
        )
    return name


class EnsembleMetric:
    """``sign`` is the factor that makes lower values better."""

    def __init__(self, monitor: str | None, task: TaskKind) -> None:
        name, is_regression = metric_name(monitor), task == "regression"
        if name in (None, "loss"):
            name = "mse" if is_regression else "log_loss" if name else "accuracy"
        if name in _BY_ROW and (name == "mse") != is_regression:
            raise ValueError(f"monitor={monitor!r} does not suit a {task} task.")
        self.name, self._task = str(name), task
        self.sign = 1 if name in ("log_loss", "mse") else -1

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        if self.name in _BY_ROW:
            return float(self._by_row(predictions, targets).mean())
        return score_predictions(self.name, predictions, targets, self._task)

    def estimate(
        self,
        predictions: np.ndarray,
        targets: np.ndarray,
        units: np.ndarray,
        variance_factor: float = 1.0,
    ) -> Estimate:
        """Rows of one unit count as one draw."""
        mean, low, high = self._by_spread(predictions, targets, units, variance_factor)
        if high - low < 1e-12 and range_of(self.name, []) == (0, 1):
            # A perfect score has no spread, and is no surer than the rule of three allows.
            low, high = (mean + sign * 3 / len(np.unique(units)) for sign in (-1, 1))
        return self.bounded(Estimate(mean, low, high))

    def _by_spread(
        self,
        predictions: np.ndarray,
        targets: np.ndarray,
        units: np.ndarray,
        variance_factor: float,
    ) -> Estimate:
        if self.name in _BY_ROW:
            values = self._by_row(predictions, targets)
            return mean_of_rows(values, units, variance_factor=variance_factor)
        # The jackknife, over blocks of units.
        whole, blocks = (
            self.score(predictions, targets),
            np.unique(units, return_inverse=True)[1] % _BLOCKS,
        )
        kept = [blocks != block for block in range(blocks.max() + 1)] if blocks.any() else []
        without = np.array([self.score(predictions[rows], targets[rows]) for rows in kept])
        shares = whole + (len(kept) - 1) * (whole - without)
        return corrected_mean(shares, (variance_factor - 1) / max(len(kept), 1)).around(whole)

    def bounded(self, estimate: Estimate) -> Estimate:
        return estimate.within(*range_of(self.name, []))

    def _by_row(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if self.name == "accuracy":
            return 1 - row_scores.row_errors(predictions, targets, self._task).numpy()
        return row_scores.row_losses(predictions, targets, self._task).numpy()
