"""From a path to its runs."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from overfit_lightning.curves.arguments import OverfitWarning
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import Mode
from overfit_lightning.logs.checkpoint import read_checkpoint
from overfit_lightning.logs.columns import Request
from overfit_lightning.logs.delimited import read_delimited
from overfit_lightning.logs.errors import LogError, NotALogError, listed
from overfit_lightning.logs.json_records import is_json, read_json
from overfit_lightning.logs.pairing import runs_in
from overfit_lightning.logs.run import Run
from overfit_lightning.logs.sources import RUN_FILES, Source, find_checkpoints, find_sources
from overfit_lightning.logs.table import Table
from overfit_lightning.logs.versions import join_resumed

MAX_BYTES = 2 * 10**9
_HEAD_SIZE = 1 << 16
_CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")


@dataclass
class Survey:
    """The runs under a path, and a line for each log there that could not be read."""

    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_log(
    path: str | os.PathLike[str],
    *,
    train: str | None = None,
    val: str | None = None,
    mode: Mode | None = None,
) -> History:
    """The history of the run that a log recorded, with the log's own steps and epochs.

    If several runs were appended to one file, this warns and gives the last.

    Args:
        path: A CSV, JSON or event file, a checkpoint with our monitor's state, or a run's folder.
        train: The training column. By default, the one that matches ``val``.
        val: The validation column, or a sum such as ``"a+b"``. By default, the loss.
        mode: ``"min"`` or ``"max"``, where the column's name leaves doubt.

    Raises:
        FileNotFoundError: If there is nothing at ``path``.
        ValueError: If the log cannot be read, the choice of columns is in doubt, or a folder
            holds several runs. The message lists what was found.
    """
    runs = read_runs(path, train=train, val=val, mode=mode)
    if len(runs) > 1:
        found = f"{path} holds {len(runs)} runs: {listed(run.name for run in runs)}."
        if len({run.path for run in runs}) > 1:
            raise LogError(f"{found} Pass one of them, or use read_runs().")
        message = f"{found} This is the last; read_runs() gives them all."
        warnings.warn(message, OverfitWarning, stacklevel=2)
    return runs[-1].history


def read_runs(
    path: str | os.PathLike[str],
    *,
    train: str | None = None,
    val: str | None = None,
    mode: Mode | None = None,
) -> list[Run]:
    """Every run in a file or under a folder, each with its ``history`` and how it was read.

    The arguments are those of :func:`read_log`. If only some logs can be read, the rest warn.
    """
    Path(path).stat()
    found = survey(Path(path), Request(train, val, mode))
    if not found.runs:
        raise LogError(found.problems[0])
    for problem in found.problems:
        warnings.warn(problem, OverfitWarning, stacklevel=2)
    return named_runs([found])


def survey(path: Path, request: Request) -> Survey:
    """Read all that can be read. If there are no runs, there is at least one problem."""
    found = Survey()
    try:
        _read_all(find_sources(path), request, found)
        if not found.runs and path.is_dir():
            checkpoints = Survey()
            _read_all(find_checkpoints(path), request, checkpoints)
            found = checkpoints if checkpoints.runs or not found.problems else found
    except OSError as error:
        found.problems.append(f"{path}: {error.strerror}.")
    if not found.runs and not found.problems:
        found.problems.append(
            f"{path}: found no event files, checkpoints, or CSV or JSON logs with a loss."
        )
    found.runs = join_resumed(found.runs)
    return found


def named_runs(surveys: Iterable[Survey]) -> list[Run]:
    """Each run once, named by as little of its path as tells it from the others."""
    named = (run for found in surveys for run in _with_short_names(found.runs))
    runs = list({(run.path.resolve(), run.part): run for run in named}.values())
    return runs if len({run.name for run in runs}) == len(runs) else _with_short_names(runs)


def _with_short_names(runs: list[Run]) -> list[Run]:
    paths = [Path(os.path.abspath(run.path)) for run in runs]
    folders = [x.parent if x.name in RUN_FILES else x for x in paths]
    if len(set(folders)) == len(set(paths)):
        paths = folders
    root = Path(os.path.commonpath([x.parent for x in paths])) if paths else Path()
    return [
        replace(run, name=path.relative_to(root).as_posix() + f" ({run.part})" * bool(run.part))
        for run, path in zip(runs, paths, strict=True)
    ]


def _read_all(sources: Iterable[Source], request: Request, found: Survey) -> None:
    for source in sources:
        try:
            # Losses may be infinite, and their sums undefined.
            with np.errstate(all="ignore"):
                _read_source(source, request, found)
        except NotALogError as error:
            found.problems += [f"{source.path}: {error}"] * (not source.is_guess)
        except OSError as error:
            found.problems.append(f"{source.path}: {error.strerror}.")
        except LogError as error:
            found.problems.append(f"{source.path}: {error}")
        except (ValueError, OverflowError, RecursionError) as error:  # absurd numbers or nesting
            found.problems.append(f"{source.path}: cannot be read as a log: {error}.")


def _read_source(source: Source, request: Request, found: Survey) -> None:
    if source.path.suffix in _CHECKPOINT_SUFFIXES and source.path.is_file():
        found.runs.append(read_checkpoint(source.path, request))
        return
    table = _read_events(source, request) if source.events else _read_text(source, request)
    if source.is_guess and table.length < 2:
        raise NotALogError("it holds one record, such as a final score.")
    runs: list[Run] = []
    failures = {}
    for label, curves in table.sheets():
        try:
            runs += runs_in(table, label, curves, source.path)
        except LogError as error:
            failures[label] = error
    if not runs:
        raise (
            LogError(table.damage[0])
            if table.damage and not table.length
            else next(iter(failures.values()))
        )
    found.runs += runs
    found.problems += [f"{source.path}: {damage}" for damage in table.damage]
    found.problems += [f"{source.path} ({label}): {error}" for label, error in failures.items()]


def _read_events(source: Source, request: Request) -> Table:
    # Imported here, so that a CSV need not wait for TensorBoard.
    from overfit_lightning.logs.events import read_events

    _require_within_limit(x for files in source.events.values() for x in files)
    return read_events(source.events, request)


def _read_text(source: Source, request: Request) -> Table:
    if source.path.exists() and not (source.path.is_file() or source.path.is_dir()):
        raise LogError("this is a pipe or a device. Save the log to a file first.")
    with source.path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(_HEAD_SIZE)
        if source.is_guess and not _mentions_a_curve(head.replace("\0", ""), request):
            raise NotALogError("it names no loss.")
        _require_within_limit([source.path])
        if not head.strip():
            raise LogError("the file is empty.")
        if "\0" in head.rstrip("\0") or head[0] == "\0":
            raise LogError(
                "this is not UTF-8 text. If it is UTF-16 or a workbook, save it as CSV UTF-8."
            )
        file.seek(0)
        return read_json(file, head, request) if is_json(head) else read_delimited(file, request)


def _mentions_a_curve(head: str, request: Request) -> bool:
    cues = ("loss", "mse", "mae", "nll", "entropy", "log_history", request.val or "loss")
    return any(cue.casefold() in head.casefold() for cue in cues)


def _require_within_limit(files: Iterable[Path]) -> None:
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise LogError(
            f"its size, {size / 1e9:.1f} GB, is over the limit of {MAX_BYTES / 1e9:g} GB."
        )
