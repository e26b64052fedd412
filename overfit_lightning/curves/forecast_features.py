"""The scale-free description of a run from which its further improvement is forecast."""

import numpy as np

from overfit_lightning.curves.outlook import NORM_MEMORIES, Outlook, fall
from overfit_lightning.curves.progress import LATEST, POINTS, RECENT, SINCE_BEST

# Relative changes below this are all the same to the forecast.
_TINY = 3e-4
# The runs that the forecast was fitted on go no further than these.
_LONGEST, _MANY_STEPS = 2000, 1000
_THIRD = POINTS // 3


def feature_matrix(run: Outlook) -> np.ndarray:
    """A row for each check. A feature is a column, or a column for each window."""
    return np.column_stack([*_curve_features(run).values(), *_plan_features(run).values()])


def _curve_features(run: Outlook) -> dict[str, np.ndarray]:
    now, windows, first = run.now, run.windows, run.start
    noise, knows_train = run.noise[:, RECENT, None] + _TINY, now.train != 0
    early, late = windows.train[..., :_THIRD].sum(-1), windows.train[..., -_THIRD:].sum(-1)
    has_gap = knows_train & (not run.is_score)
    return {
        "lowest": _size(run.lowest[:, :SINCE_BEST]),
        "typical": _size(run.typical),
        "highest": _size(run.highest),
        "slope": _size(run.slope),
        "noise": _size(run.noise),
        "gain": _size(run.gain[:, :SINCE_BEST]),
        "direction": windows.direction.sum(-1) / POINTS,
        "lowest_in_noise": np.arcsinh(run.lowest[:, :SINCE_BEST] / noise),
        "slope_in_noise": np.arcsinh(run.slope / noise),
        "train_fall": np.arcsinh(fall(early, late) / 0.02),
        "train_noise": _size(run.train_noise[:, RECENT]),
        "height": _size(run.height(now.val)),
        "peak": run.height(now.peak),
        "below_peak": run.height(now.peak) - run.typical[:, LATEST],
        "gain_total": _size(run.height(first.val[:, 0])),
        "against_start": np.tanh(run.height(first.val[:, 0]) - run.typical[:, LATEST]),
        "train_fall_to_best": fall(first.train[:, 0], run.at_best.train),
        "train_fall_total": fall(first.train[:, 0], now.train),
        "gap": has_gap * fall(now.val, now.train),
        "gap_at_best": has_gap * fall(now.best, run.at_best.train),
        "checks": np.log(np.minimum(run.count, _LONGEST)),
        "checks_since_best": np.log1p(np.minimum(run.since_best, _LONGEST)),
        "share_since_best": run.since_best / run.count,
        "knows_train": knows_train,
        "is_score": np.full(len(noise), run.is_score),
    }


def _plan_features(run: Outlook) -> dict[str, np.ndarray]:
    plan, count, table = run.plan, run.count, run.plan.table
    ratios = np.ones((4, len(count)))
    if len(table):
        row = table.row_of(run.checks)
        others = table.rates[
            table.row_of(np.array([np.full_like(row, table.first_peak), run.best_index]))
        ]
        floor = 1e-3 * others[0] + 1e-30
        ratios = (np.vstack([others, *(x[row] for x in table.ahead)]) + floor) / (
            table.rates[row] + floor
        )
    steps = plan.steps_per_check * count
    return {
        "knows_end": run.knows_end,
        "budget_left": run.knows_end * np.log((np.abs(run.end - count) + 0.5) / count),
        "budget_used": run.knows_end * count / run.end,
        "rates": np.arcsinh(np.log(ratios.T)),
        "reacts": np.full(len(count), plan.plateau_wait > 0),
        "knows_steps": steps > 0,
        "few_steps": (steps > 0) * np.log(_MANY_STEPS / np.clip(steps, 1, _MANY_STEPS)),
        "norm_lag": np.log1p(NORM_MEMORIES * plan.norm_memory / count),
    }


def _size(change: np.ndarray) -> np.ndarray:
    return np.arcsinh(change / _TINY)
