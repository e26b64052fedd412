"""When the default rule waits, and when it stops, whatever its forecast says."""

import numpy as np

from overfit_lightning.curves.outlook import NORM_MEMORIES, Outlook, fall
from overfit_lightning.curves.progress import FAR, HALF, LATEST, RECENT, SINCE_BEST
from overfit_lightning.curves.rates import SHARP_DROP, TIME_TO_ACT
from overfit_lightning.curves.trend import MIN_CHECKS

_FIRST_STEPS, _SHORT_MEMORY = 200, 5
_COOL, _DRIFT, _SMALL_GAP = 0.2, 0.01, 0.2
_WILD_SWING, _WILD_NOISE = 1.0, 0.1


def must_wait(run: Outlook) -> np.ndarray:
    """Whether it is too soon to stop, whatever the forecast."""
    plan, count, since_best = run.plan, run.count, run.since_best
    longest_plateau = np.where(run.knows_end, 300, 100)
    # A best from before the statistics meant anything says little of the weights.
    memories = NORM_MEMORIES * np.where(run.best_index < 2 * plan.norm_memory, 2, 1)
    steps = plan.steps_per_check * count
    return np.logical_or.reduce(
        [
            count < MIN_CHECKS,
            # A stop at the last check saves nothing, and would bind a run resumed for longer.
            count == (plan.budget or 0),
            np.maximum(run.checks - TIME_TO_ACT, 0) < plan.table.first_peak,
            # A warm-up or restart that no scheduler has announced.
            (run.now.rate > run.windows.rate[:, LATEST, 0]) & (not len(plan.table)),
            (since_best == 0) & (run.gain[:, LATEST] > 0.01),
            since_best < (plan.plateau_wait and plan.plateau_wait + TIME_TO_ACT),
            (count < longest_plateau) & ~_has_started(run),
            count < memories * plan.norm_memory,
            (steps > 0) & (steps < _FIRST_STEPS) & (count < run.end // 4),
            _awaits_a_rate(run),
            _is_erratic(run) & ~is_hopeless(run),
        ]
    )


def is_hopeless(run: Outlook) -> np.ndarray:
    """Whether to stop whatever the forecast, which is unreliable far from the fitted runs."""
    plan, windows, since_best = run.plan, run.windows, run.since_best
    has_doubled = (since_best >= 20) & (run.lowest[:, LATEST] > np.log(2))
    train, train_at_best = windows.train[:, LATEST], run.at_best.train
    is_running_away = (windows.direction[:, SINCE_BEST].mean(-1) > 0.5) & (
        fall(train.min(-1), train_at_best) > 0.5
    )
    # Only a live run can rule out that this is the hump of lagging statistics.
    has_overfitted = (
        (plan.steps_per_check > 0 and plan.norm_memory < _SHORT_MEMORY)
        & (since_best >= run.best_index)
        & (run.slope[:, FAR] > 0)
        & (run.noise[:, FAR] < _WILD_NOISE / 2)
        & (fall(train_at_best, train.max(-1)) > 0.5)
    )
    is_long_past = ~run.knows_end & (since_best > 4 * run.best_index + 500)
    return (has_doubled & (is_running_away | has_overfitted)) | is_long_past


def _awaits_a_rate(run: Outlook) -> np.ndarray:
    """Whether a drop or restart has yet to show its effect."""
    table, checks = run.plan.table, run.checks
    starts, dues = (np.append(x, -1) for x in table.chances)
    first = np.searchsorted(starts[:-1], run.best_index, side="right")
    is_ahead = (checks < dues[first]) & (starts[first] < run.end)
    recent = np.searchsorted(table.drops, [checks - TIME_TO_ACT, checks], side="right")
    val, train = run.windows.val[:, FAR].sum(-1), run.windows.train[:, FAR].sum(-1)
    has_no_gap = (fall(val, train) < _SMALL_GAP) & (not run.is_score)
    # Another rate rescues a level run, and seldom one that is overfitting.
    is_overfitting = (
        (run.lowest[:, LATEST] > np.maximum(0.1, 4 * run.noise[:, RECENT]))
        & (run.slope[:, FAR] > np.where(has_no_gap, 4, 1) * run.noise[:, FAR])
        & (fall(run.at_best.train, run.windows.train[:, LATEST].max(-1)) > 0.1)
    )
    is_ahead |= _gains_by_cooling(run, has_no_gap)
    return (recent[1] > recent[0]) | (is_ahead & ~is_overfitting)


def _gains_by_cooling(run: Outlook, has_no_gap: np.ndarray) -> np.ndarray:
    """Whether a decay is still to come, and validation drifts down or has no gap."""
    if not len(table := run.plan.table):
        return np.zeros(len(run.count), bool)
    row = table.row_of(run.checks)
    rate, lowest = table.rates[row], table.ahead[0][row]
    is_hot = (rate > _COOL * table.rates.max()) & (lowest < _COOL * rate)
    # A run that is still noisy gains until the very end of the decay.
    is_noisy = (run.noise[:, RECENT] > 2 * _DRIFT) & (lowest < SHARP_DROP * rate)
    may_gain = (run.slope[:, FAR] < -_DRIFT) | has_no_gap
    return run.knows_end & may_gain & (is_hot | is_noisy)


def _is_erratic(run: Outlook) -> np.ndarray:
    """Whether validation swings so far, and down again, that any check may be a new best."""
    swing = run.highest[:, FAR] - run.lowest[:, RECENT]
    return (swing > _WILD_SWING) & (run.noise[:, FAR] > _WILD_NOISE)


def _has_started(run: Outlook) -> np.ndarray:
    """Whether either curve has left the level at which the run began."""
    windows, first = run.windows, run.start
    starts = np.array([first.val, first.train])
    # The first check is left out: a network learns its biases at once, and may then stall.
    level = np.sort(starts[..., 1:])[..., 1]
    now = np.sort([windows.val[:, LATEST], windows.train[:, LATEST]])[..., HALF]
    noise = np.array([run.noise[:, FAR], run.train_noise[:, FAR]])
    has_leapt = np.abs(fall(starts[..., 0], now)) > np.maximum(0.25, 8 * noise)
    has_moved = np.abs(fall(level, now)) > np.maximum([[0.03], [0.05]], 5 * noise)
    return (has_leapt | has_moved).any(0)
