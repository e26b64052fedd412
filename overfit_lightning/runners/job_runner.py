"""The one runner to which every study hands its jobs."""

import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from overfit_lightning.curves.arguments import (
    OverfitWarning,
    require_choice,
    require_count,
    require_number,
)
from overfit_lightning.curves.names import Mode
from overfit_lightning.engine.measure.metric_choice import choose_scored
from overfit_lightning.runners.data.source import Data, number_groups
from overfit_lightning.runners.data.splits import Splitter
from overfit_lightning.runners.job import Job, Outcome, Watched, last_line
from overfit_lightning.runners.options import require_factory, require_options
from overfit_lightning.runners.router import Router
from overfit_lightning.runners.setup import Setup
from overfit_lightning.runners.sklearn_runner import ACCURACY
from overfit_lightning.runners.store.saved_study import SavedStudy
from overfit_lightning.runners.tasks import (
    Route,
    RunnerChoice,
    run_here,
    sort_into_tasks,
)
from overfit_lightning.runners.trial import CPU
from overfit_lightning.runners.workers import Workers

MOST_JOBS = 1_000_000


class JobRunner:
    """Runs jobs on one dataset, and remembers those that have finished.

    Args:
        make_model: Returns a fresh LightningModule or scikit-learn estimator for some settings.
            A class will do, and so will an estimator.
        dataset: A map-style dataset, a pair ``(X, y)``, or a function of ``(train_rows,
            val_rows)`` that returns a data module.
        trainer: Keyword arguments of ``Trainer``. Its callbacks are copied for every job.
        batch_size: For training and scoring.
        loader: Other keyword arguments of ``DataLoader``, such as ``collate_fn``.
        score_dataset: The same rows without augmentation, for validating and scoring.
        labels: Each row's label, which saves reading them from the dataset.
        groups: Each row's group. No split puts a group on both sides.
        ordered: The rows are in time order, so every split holds out later rows.
        stratify: Keep the shares of the classes in every split.
        validation_size: The share of a job's training rows that its fit validates on. By
            default 0.2 where the module or a callback acts on validation, and otherwise none.
        monitor: The metric to go by. A logged name, or one of scikit-learn's scorers. By
            default the loss, or an estimator's accuracy.
        mode: ``"min"`` or ``"max"``; inferred where the name or the metric leaves no doubt.
        seed: Fixes the splits, the first weights and every other draw.
        n_jobs: The number of processes, as in joblib.
        runner: ``"trainer"`` or ``"stacked"`` to insist on one.
        folder: Where to save each finished job, and to resume from.
        progress: Show a progress bar.
    """

    def __init__(
        self,
        make_model: Any,
        dataset: Any,
        *,
        trainer: Mapping[str, Any] | None = None,
        batch_size: int = 64,
        loader: Mapping[str, Any] | None = None,
        score_dataset: Any = None,
        labels: Any = None,
        groups: Any = None,
        ordered: bool = False,
        stratify: bool = True,
        validation_size: float | None = None,
        monitor: str | None = None,
        mode: Mode | None = None,
        seed: int = 0,
        n_jobs: int | None = None,
        runner: RunnerChoice = "auto",
        folder: str | PathLike[str] | None = None,
        progress: bool = True,
    ) -> None:
        require_count("batch_size", batch_size)
        require_count("seed", seed, minimum=0)
        require_choice("runner", runner, "auto", "trainer", "stacked")
        require_choice("mode", mode, "min", "max", None)
        if validation_size is not None:
            require_number("validation_size", validation_size, 0, 0.9)
        require_factory(make_model)
        require_options(trainer, loader)
        data = Data(dataset, score_dataset, labels)
        if data.factory is not None and (loader or score_dataset is not None):
            raise ValueError(
                "A data module makes its own loaders: drop loader= and score_dataset=."
            )
        splitter = Splitter(
            data.count,
            data.strata if stratify else None,
            None if groups is None else number_groups(groups, data.count),
            ordered,
            labels=data.targets,
        )
        setup = Setup(
            make_model, data, splitter, dict(trainer or {}), batch_size, dict(loader or {}),
            validation_size, monitor, is_saved=folder is not None,
        )  # fmt: skip
        self.router = Router(setup, runner)
        self.seed, self.folder = int(seed), None if folder is None else Path(folder).expanduser()
        self._mode, self.n_jobs, self._progress = mode, n_jobs, progress
        self._watched: Watched | None = None
        self._study: dict[str, Any] = {}
        self._saved: SavedStudy | None = None
        self._bar: Any = None
        self._workers = Workers(n_jobs, runner)
        self._has_finished_one = False

    @property
    def setup(self) -> Setup:
        return self.router.setup

    @property
    def data(self) -> Data:
        return self.setup.data

    @property
    def splitter(self) -> Splitter:
        return self.setup.splitter

    @property
    def watched(self) -> Watched:
        """The metric to go by. It is known once a job has been scored."""
        assert self._watched is not None
        return self._watched

    def amend(self, **changes: Any) -> None:
        """Change fields of the setup."""
        self.router.amend(**changes)

    @contextmanager
    def study(self, name: str, jobs: int, **settings: Any) -> Iterator[None]:
        """Show one bar for about ``jobs`` jobs. A folder is tied to the name and the settings."""
        if jobs > MOST_JOBS:
            raise ValueError(f"{name} would run {jobs:,} jobs, and the limit is {MOST_JOBS:,}.")
        self._study = {"kind of study": name, **settings}
        self._bar = tqdm(desc=name, total=jobs, unit="job", disable=not self._progress)
        try:
            with self._bar, closing(self._workers):
                yield
                self._bar.total = self._bar.n
        finally:
            self._bar = None

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """An outcome for each job. A job that fails gives a warning, and the rest go on.

        If no job of the study has finished by the end of these, that is an error.
        """
        for job in jobs:
            self._route(job)  # bad settings, and the wrong folder, are refused before any work
        outcomes: dict[Job, Outcome] = {}
        for job in jobs:
            if self._saved and (saved := self._saved.load(self.setup, job)) is not None:
                outcomes[job] = self._counted(saved)
        with closing(self._execute([job for job in jobs if job not in outcomes])) as results:
            for job, outcome in results:
                outcomes[job] = self._counted(outcome)
                if self._saved and not outcome.error:
                    self._saved.save(job, outcome)
        self._report_failures([(job, outcomes[job]) for job in jobs])
        return [outcomes[job] for job in jobs]

    def with_models(self, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Jobs whose model was not kept, or was an estimator in a folder, are fitted again."""
        again = {
            job: replace(job, keeps_model=True, scored={})
            for job, outcome in zip(jobs, outcomes, strict=True)
            if outcome.model is None and not outcome.error
        }
        refitted = dict(self._execute(list(again.values())))
        return [
            replace(outcome, model=refitted[again[job]].model) if job in again else outcome
            for job, outcome in zip(jobs, outcomes, strict=True)
        ]

    def build(self, job: Job) -> Any:
        return self.setup.build_aside(job)

    def validates(self, job: Job) -> bool:
        """Whether the job's fit keeps some of its rows aside to validate on."""
        return self._route(job).validates

    def _execute(self, jobs: list[Job]) -> Generator[tuple[Job, Outcome], None, None]:
        routes = list(map(self._route, jobs))
        pairs = zip(jobs, routes, strict=True)
        settled = {replace(job, validates=route.validates): job for job, route in pairs}
        tasks = sort_into_tasks(list(settled), routes, by_setting=self.setup.writes_config)
        try:
            with closing(
                self._workers.run(self.setup, tasks, self.router.devices or [CPU])
            ) as results:
                yield from ((settled[job], outcome) for job, outcome in results)
        finally:
            if self._bar is None:  # models fitted again after the study
                self._workers.close()

    def _run_here(self, setup: Setup, job: Job) -> Outcome:
        route = self._route(job)
        job = replace(job, validates=route.validates)
        [(_, outcome)] = run_here(setup, sort_into_tasks([job], [route], False), "auto")
        return outcome

    def _route(self, job: Job) -> Route:
        if (route := self.router.route(job)) is None:
            return Route("trainer")  # the job will meet the error again, and report it
        if self.folder and self._study and not self._saved:
            settings = self._study | {"mode": self._mode, "seed": self.seed}
            self._saved = SavedStudy(self.folder, self.setup, settings, job, self._run_here)
        return route

    def _counted(self, outcome: Outcome) -> Outcome:
        self._has_finished_one |= not outcome.error
        if self._watched is None and outcome.scores:
            self._watched = self._choose_metric(outcome)
        if self._bar is not None:
            self._bar.update()
        return outcome

    def _choose_metric(self, outcome: Outcome) -> Watched:
        scores, monitor = next(iter(outcome.scores.values())), self.setup.monitor
        if monitor is None and outcome.runner == "sklearn" and ACCURACY in scores:
            monitor = ACCURACY
        choice = choose_scored(monitor, self._mode, scores, outcome.returned, outcome.modes)
        return Watched(choice.key, choice.mode)

    def _report_failures(self, results: list[tuple[Job, Outcome]]) -> None:
        failed = [(job, outcome.error) for job, outcome in results if outcome.error]
        if not failed:
            return
        job, error = failed[0]
        which = f"with {dict(job.params)}" if job.params else "of them"
        if not self._has_finished_one:
            raise RuntimeError(f"Every job failed. The first {which} gave:\n\n{error}")
        warnings.warn(
            f"{len(failed)} of {len(results)} jobs failed. The first {which} gave "
            f"{last_line(error)}",
            OverfitWarning,
            stacklevel=4,
        )
