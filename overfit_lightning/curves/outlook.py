"""A run as it looked at some of its checks.

Everything here has a row for each check asked about, so that a live run, a replay and the fit of
the forecast share one definition.
"""

import numpy as np

from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.progress import HALF, Progress

# BatchNorm's statistics have caught up after so many times their memory.
NORM_MEMORIES = 6
_HIGHEST = 4.0


class Outlook:
    """Heights are logs of a value's ratio to the best so far.

    Attributes:
        now, at_best, start: What was noted at each check, at its best, and at the first four.
        end: The check up to which the forecast looks: the budget, unless that is very far off.
        lowest, typical, highest: Heights, with a column for each window, as are the next four.
        slope: The mean height in the later half of the window, less that in the earlier.
        gain: How far the best has improved within the window.
        noise, train_noise: The deviation of a check from its neighbours, as a share.
    """

    def __init__(self, progress: Progress, plan: Plan, checks: np.ndarray) -> None:
        self.plan, self.checks, self.is_score = plan, checks, progress.is_score
        self.now, self.windows = now, windows = progress.at(checks), progress.windows(checks)
        self.best_index = now.best_index.astype(int)
        self.at_best = progress.at(self.best_index)
        self.start = progress.at(np.minimum(np.arange(4), checks[:, None]))
        self.count, self.since_best = checks + 1, checks - self.best_index
        farthest = 20 * self.count + 1500
        self.end = np.minimum(plan.budget or farthest, farthest)
        self.knows_end = self.end == (plan.budget or 0)

        # A loss that passes through zero has no size of its own there.
        least = np.where(now.best <= 0, 0.1 * (self.start.val[:, 0] - now.best), 0)
        self._scale = _or_one(np.maximum(np.abs(now.best), least))
        heights = self.height(windows.val.T).T
        ordered = np.sort([heights, windows.bend, windows.train_bend])
        self.lowest, self.highest = ordered[0, ..., 0], ordered[0, ..., -1]
        # The median bend of white noise is 1.65 times its deviation.
        self.typical, self.noise, self.train_noise = (
            ordered[..., HALF] / np.array([1, 1.65, 1.65])[:, None, None]
        )
        self.slope = (heights[..., HALF:] - heights[..., :HALF]).sum(-1) / HALF
        self.gain = self.height(windows.best[..., 0].T).T

    def height(self, values: np.ndarray) -> np.ndarray:
        """The last axis of ``values`` is the checks."""
        return np.minimum(np.log1p((values - self.now.best) / self._scale), _HIGHEST)


def fall(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    return (before - now) / _or_one(np.maximum(np.abs(before), np.abs(now)))


def _or_one(sizes: np.ndarray) -> np.ndarray:
    return sizes + (sizes == 0)
