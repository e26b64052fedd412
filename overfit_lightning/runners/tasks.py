"""Sorts jobs into tasks, the units of work that one process takes, and carries a task out."""

import traceback
from collections.abc import Generator, Hashable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from overfit_lightning.engine.isolation.randomness import private_randomness
from overfit_lightning.engine.measure.metric_choice import find_metric
from overfit_lightning.hosts.stand_in import NotServed
from overfit_lightning.runners.data.source import is_tensors
from overfit_lightning.runners.fast.allow_list import refuse_module, refuse_options
from overfit_lightning.runners.fast.runner import FastRunner, even_parts, stack_size
from overfit_lightning.runners.job import Job, Outcome, RunnerName, settings_key
from overfit_lightning.runners.predictor import Predictor
from overfit_lightning.runners.scorers import is_scorer, score_predictions
from overfit_lightning.runners.setup import Setup, is_estimator
from overfit_lightning.runners.sklearn_runner import estimator_size, run_estimator
from overfit_lightning.runners.trainer_runner import run_with_trainer

RunnerChoice = Literal["auto", "trainer", "stacked"]


@dataclass(frozen=True)
class Task:
    """Jobs for one runner. ``reason`` says why that is not the fast path."""

    jobs: list[Job]
    runner: RunnerName
    reason: str = ""


@dataclass(frozen=True)
class Route:
    """Where the jobs of one setting go. Those with equal ``kind`` may fill stacks of ``size``."""

    runner: RunnerName
    reason: str = ""
    kind: Hashable = None
    size: int = 1
    reads_tensors: bool = False
    validates: bool = False


def route_of(setup: Setup, job: Job, model: Any, choice: RunnerChoice) -> Route:
    device = setup.device
    if is_estimator(model):
        return Route("sklearn")
    reason = (
        (choice == "trainer" and "runner='trainer' was asked for")
        or (setup.data.factory is not None and "a data module needs a Trainer")
        or (device.type not in ("cpu", "cuda") and f"the fast path does not run on {device.type}")
        or refuse_options(setup.trainer_options(job))
        or refuse_module(model)
    )
    if reason:
        return Route("trainer", reason)
    shapes = tuple(parameter.shape for parameter in model.parameters())
    kind, dataset = (shapes, setup.batch_size_of(job)), setup.data.dataset(for_training=True)
    return Route("stacked", "", kind, stack_size(model, device), is_tensors(dataset))


def sort_into_tasks(jobs: Sequence[Job], routes: Sequence[Route], by_setting: bool) -> list[Task]:
    """The tasks depend on the jobs alone, so that results do not depend on the workers."""
    tasks = []
    kinds: dict[Route, list[Job]] = {}
    for job, route in zip(jobs, routes, strict=True):
        if route.size > 1:
            route = replace(route, kind=settings_key(job.params)) if by_setting else route
            kinds.setdefault(route, []).append(job)
        else:
            tasks.append(Task([job], route.runner, route.reason))
    for route, alike in kinds.items():
        # Neighbours share batches and dropout masks if they have one seed, and an optimiser if
        # they have one setting, as they come. That saves more once a seed's jobs overfill a stack.
        seeds = len({job.seed for job in alike})
        if not (route.reads_tensors and len(alike) / seeds > route.size >= 4 * seeds):
            alike.sort(key=lambda job: (len(job.train), job.seed))
        tasks += [Task(part, route.runner) for part in even_parts(alike, route.size)]
    return tasks


def run_here(
    setup: Setup, tasks: Sequence[Task], choice: RunnerChoice
) -> Generator[tuple[Job, Outcome], None, None]:
    """Each job with its outcome, as soon as it has one."""
    device = setup.device
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    fast = FastRunner(setup).run([task.jobs for task in tasks if task.runner == "stacked"])
    # Lightning enables gradients for a fit, whatever the caller has set.
    with on_device, private_randomness(device), torch.inference_mode(False), torch.enable_grad():
        with closing(fast):
            for job, outcome in fast:
                if not isinstance(outcome, Outcome):
                    outcome = _run_plainly(setup, job, "stacked", choice, outcome)
                yield job, _finished(setup, job, outcome)
        for task in (task for task in tasks if task.runner != "stacked"):
            for job in task.jobs:
                outcome = _run_plainly(setup, job, task.runner, choice, NotServed(task.reason))
                yield job, _finished(setup, job, outcome)


def refuse_fast_path(reason: object) -> ValueError:
    return ValueError(f"runner='stacked' cannot be used: {reason}. Pass runner='auto'.")


def _finished(setup: Setup, job: Job, outcome: Outcome) -> Outcome:
    if isinstance(model := outcome.model, nn.Module):
        weights = (x for x in model.eval().parameters() if not nn.parameter.is_lazy(x))
        size = sum(weight.numel() for weight in weights if weight.requires_grad)
        outcome = _with_scorer(setup, job, outcome)
        if setup.data.names and job.columns is None:  # as an estimator notes them
            vars(model)["feature_names_in_"] = list(setup.data.names)
    else:
        size = estimator_size(model)
    return replace(outcome, size=size, model=model if job.keeps_model else None)


def _with_scorer(setup: Setup, job: Job, outcome: Outcome) -> Outcome:
    """A network's predictions are scored, if the monitor is a scorer that it does not log."""
    name, logged = setup.monitor, next(iter(outcome.scores.values()), None)
    if not is_scorer(name) or logged is None or find_metric(name, list(logged)):
        return outcome
    predictor, scores = Predictor(setup), {}
    try:
        for part, rows in job.scored.items():
            rows = setup.fit_rows(job, outcome.validated)[0] if rows is job.train else rows
            predictions = predictor.calibrated(job, outcome, rows, part)
            score = score_predictions(
                name, predictions, predictor.targets(part)[rows], predictor.task
            )
            scores[part] = outcome.scores[part] | {name: score}
    except Exception:
        return Outcome(outcome.runner, error=traceback.format_exc())
    return replace(outcome, scores=scores, modes=outcome.modes | {name: "max"})


def _run_plainly(
    setup: Setup,
    job: Job,
    runner: RunnerName,
    choice: RunnerChoice,
    obstacle: BaseException,
) -> Outcome:
    is_refusal = isinstance(obstacle, NotServed)
    if runner == "stacked" and choice == "stacked":
        if is_refusal:
            raise refuse_fast_path(obstacle) from None
        return Outcome(runner, error="".join(traceback.format_exception(obstacle)))
    reason = str(obstacle) if is_refusal else f"the fast path met {obstacle!r}"
    try:
        if runner == "sklearn":
            return run_estimator(setup, job)
        return run_with_trainer(setup, job, reason)
    except Exception:
        return Outcome(
            "sklearn" if runner == "sklearn" else "trainer", error=traceback.format_exc()
        )
