"""``search``: cross-validates many settings, picks one and fits the final model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, Literal, Unpack

import numpy as np

from overfit_lightning.curves.arguments import require_choice, require_count
from overfit_lightning.runners.job import TEST, TRAIN, Job, derive_seed, settings_key
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.log_names import show_params
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.predict import Predict
from overfit_lightning.runners.store.folder import Folder
from overfit_lightning.scoring import selection
from overfit_lightning.studies.final_split import set_test_aside
from overfit_lightning.studies.folds import (
    REFIT_SEED,
    Folds,
    Trial,
    everything_run,
    follow_folds,
)
from overfit_lightning.studies.hparams import write_hparams
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.predictions import StudyPredictor
from overfit_lightning.studies.result import how_it_ran
from overfit_lightning.studies.search.result import Search, tabulate
from overfit_lightning.studies.search.spaces import Proposer, Space, proposer_for
from overfit_lightning.studies.validation.cross_validation import summarise

_FOLDS_BEFORE_PRUNING = 2


@with_study_options
def search(
    make_model: Any,
    space: Space,
    dataset: Any,
    cv: Any = 5,
    *,
    trials: int | None = None,
    sampler: Any = None,
    prune: bool | int = False,
    pick: Literal["best", "simplest"] = "best",
    complexity: Callable[[dict[str, Any]], float] | None = None,
    refit: bool = True,
    test: Any = None,
    params: Mapping[str, Any] | None = None,
    predict: Predict | None = None,
    task: TaskKind | None = None,
    log_dir: str | PathLike[str] | None = None,
    **options: Unpack[StudyOptions],
) -> Search:
    """Cross-validate each setting, and fit the winner on all the training rows.

    Args:
        make_model: Takes a setting as keyword arguments, and returns a fresh model.
        space: The values to try, by name: lists, or SciPy's or Optuna's distributions. A list of
            such dicts is their union. ``batch_size``, ``max_epochs`` and ``trainer__<option>``
            go to the loaders and the Trainer.
        dataset: As for :func:`cross_validate`, as are ``cv``, ``params``, ``predict``, ``task``,
            ``log_dir`` and the other options.
        trials: Try this many settings at random, or from the sampler. By default, the whole grid.
        sampler: ``"tpe"``, or one of Optuna's samplers.
        prune: After this many folds (``True`` is 2), drop each setting whose mean is worse than
            the leader's worst fold.
        pick: The ``"best"`` mean, or the ``"simplest"`` setting within one standard error of it.
        complexity: How complex a setting is. By default, how well it fits its training rows.
        refit: Fit the final model.
        test: A test set, or a share of the rows to split off as one (``True`` is 0.2). It is
            scored once, by the final model.
    """
    require_choice("pick", pick, "best", "simplest")
    if not isinstance(prune, bool):
        require_count("prune", prune, minimum=_FOLDS_BEFORE_PRUNING)
    if complexity is not None and pick != "simplest":
        raise ValueError("`complexity` is used only with pick='simplest'.")
    runner = JobRunner(make_model, dataset, **options)
    predictor, fixed = StudyPredictor(runner, predict, task), dict(params or {})
    is_format_1 = runner.folder is not None and Folder(runner.folder).version == 1
    proposer = proposer_for(space, trials, sampler, runner.seed, is_format_1)
    cv = follow_folds(runner, cv)
    rows, test_rows = set_test_aside(runner, test)
    if test_rows is not None and not refit:
        raise ValueError("The final model scores the test set, so `test` needs refit=True.")
    folds = Folds(runner, cv, rows)
    first_folds = min(_FOLDS_BEFORE_PRUNING if prune is True else prune or len(folds), len(folds))
    settings = {"space": space, "trials": trials, "sampler": sampler, "prune": first_folds}
    settings |= {"pick": pick, "params": fixed, "cv": folds.description, "test": test_rows}
    with runner.study("search", proposer.count * len(folds) + refit, **settings):
        tried = _try_settings(folds, proposer, fixed, first_folds)
        write_hparams(folds, tried, log_dir)
        choose = _chooser(folds, tried, pick, complexity)
        best = pick_winner(folds, tried, choose)
        winner, (jobs, outcomes) = tried[best], everything_run(tried)
        final, refit_rows, holdout = None, None, None
        if refit:
            scored = {} if test_rows is None else {TEST: test_rows}
            job = Job(
                winner.params, derive_seed(runner.seed, REFIT_SEED), rows, scored, label="final"
            )
            # If it fails, the scores of the search are still worth having.
            final = job, runner.run([job])[0]
            if not final[1].error:
                refit_rows, holdout = runner.setup.fit_rows(job, final[1].validated)
            else:
                jobs, outcomes = [*jobs, job], [*outcomes, final[1]]
    watched, own = runner.watched, summarise(folds, winner, predictor)
    corrected = folds.corrected(tried, winner, watched, choose)
    return Search(
        monitor=watched.name,
        mode=watched.mode,
        results=tabulate(folds, tried),
        best_index=best,
        best_params=dict(winner.params),
        best_score=own.mean,
        corrected_score=corrected.mean,
        corrected_interval=corrected.interval,
        cv=own,
        refit_rows=refit_rows,
        refit_holdout=holdout,
        test_rows=test_rows,
        test_scores=final[1].scores.get(TEST, {}) if final else {},
        final=final,
        labels=[show_params({k: x for k, x in t.params.items() if k not in fixed}) for t in tried],
        **how_it_ran(jobs, outcomes),
    )


def pick_winner(folds: Folds, trials: Sequence[Trial], choose: selection.Chooser) -> int:
    watched = folds.runner.watched
    losses = folds.losses(trials, watched)
    if len(folds) == 1:
        # Blocks give the spread, but a metric such as F1 is not the mean of its blocks.
        whole = watched.sign * np.array([folds.estimate(x, watched.name).mean for x in trials])
        losses = np.nan_to_num(losses, posinf=0.0)
        losses += (whole - losses.mean(1))[:, None]
    if not np.isfinite(losses).all(1).any():
        errors = [trial.error for trial in trials if trial.error]
        usual = "The fits may diverge, or a fold may lack a class that the metric needs."
        cause = f"The first error was:\n\n{errors[0]}" if errors else usual
        raise RuntimeError(f"No setting gave a finite {watched.name} on every fold. {cause}")
    return choose(losses)


def _try_settings(
    folds: Folds, proposer: Proposer, fixed: dict[str, Any], first_folds: int
) -> list[Trial]:
    tried: dict[Hashable, Trial] = {}
    while proposed := proposer.next_round():
        if both := sorted(fixed.keys() & {name for own in proposed for name in own}):
            raise ValueError(f"{', '.join(both)} is both searched and fixed in `params`.")
        keys, earlier = list(map(settings_key, proposed)), list(tried.values())
        for key, own in zip(keys, proposed, strict=True):
            tried.setdefault(key, Trial(fixed | own, [], []))
        running = list(tried.values())[len(earlier) :]
        folds.extend(running, range(first_folds), keeps_model=False)
        for fold in range(first_folds, len(folds)):
            running = _still_hopeful(folds, running, earlier, fold)
            folds.extend(running, [fold], keeps_model=False)
        losses = folds.losses([tried[key] for key in keys], folds.runner.watched)
        proposer.tell(np.nanmean(losses, 1).tolist(), (~np.isnan(losses).any(1)).tolist())
    return list(tried.values())


def _still_hopeful(
    folds: Folds, running: list[Trial], earlier: list[Trial], folds_run: int
) -> list[Trial]:
    if not running:
        return []
    losses = folds.losses([*running, *earlier], folds.runner.watched)[:, :folds_run]
    dropped = selection.hopeless(losses[: len(running)], losses[len(running) :])
    return [trial for trial, is_dropped in zip(running, dropped, strict=True) if not is_dropped]


def _chooser(
    folds: Folds, trials: list[Trial], pick: str, complexity: Callable[..., float] | None
) -> selection.Chooser:
    if pick == "best":
        return selection.lowest_mean
    watched = folds.runner.watched
    if complexity is None:
        measures = [-watched.sign * folds.estimate(x, watched.name, TRAIN).mean for x in trials]
    else:
        measures = [complexity(dict(trial.params)) for trial in trials]
    return partial(selection.simplest_within_one_error, complexity=np.array(measures, float))
