"""Finds the logs under a path, one for each run however many loggers recorded it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from overfit_lightning.curves import names
from overfit_lightning.logs.columns import respell

# A folder with one of these is one run, and any event files beside it record the same.
RUN_FILES = ("metrics.csv", "results.csv", "summary.csv", "trainer_state.json")
_TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".log", ".txt")
_SAVED_STEP = re.compile(r"checkpoint-(\d+)")
# add_hparams files a run's final scores in a subfolder named after the time.
_HPARAMS = re.compile(r"\d{10}\.\d+")


@dataclass(frozen=True)
class Source:
    """A file, or a folder of event files.

    Attributes:
        path: The file or the folder.
        events: The event files, by the prefix that their subfolder gives their tags.
        is_guess: Whether only its suffix suggests that the file is a log.
    """

    path: Path
    events: dict[str, list[Path]] = field(default_factory=dict)
    is_guess: bool = False


def find_sources(path: Path) -> list[Source]:
    if not path.is_dir():
        return [Source(path, {"": [path]} if _is_events(path) else {})]
    return list(_search(path, set()))


def find_checkpoints(folder: Path) -> list[Source]:
    """The latest checkpoint in each folder, for runs that left no other log."""
    by_age = sorted(filter(Path.is_file, folder.rglob("*.ckpt")), key=os.path.getmtime)
    return [Source(path) for _, path in sorted({x.parent: x for x in by_age}.items())]


def natural_order(path: Path) -> list[tuple[int, str]]:
    """Puts ``version_10`` after ``version_9``."""
    return [(int(digits or 0), text) for digits, text in re.findall(r"(\d*)(\D*)", str(path))]


def _search(folder: Path, seen: set[Path]) -> Iterator[Source]:
    if (real := folder.resolve()) in seen:  # links can form a loop
        return
    seen.add(real)
    try:
        entries = sorted((x for x in folder.iterdir() if x.name[0] != "."), key=natural_order)
    except OSError:
        yield Source(folder)  # reading it will report the cause
        return
    files, folders = list(filter(Path.is_file, entries)), list(filter(Path.is_dir, entries))
    saved = [x / "trainer_state.json" for x in folders if _SAVED_STEP.fullmatch(x.name)]
    main = [x for x in files if x.name in RUN_FILES] or list(filter(Path.is_file, saved))[-1:]
    if any(x.name == "trainer_state.json" for x in main):
        # Each of Hugging Face's checkpoints repeats the log so far, and so do its event files.
        folders = [x for x in folders if x.name != "runs" and not _SAVED_STEP.fullmatch(x.name)]
        files = []
    yield from (Source(x, is_guess=x.stat().st_size > 0 and x.name == "results.csv") for x in main)
    for file in files:
        if file.suffix.lower() in _TEXT_SUFFIXES and file not in main and not _is_events(file):
            yield Source(file, is_guess=True)

    own = list(filter(_is_events, files))
    sides = _sides(folders, has_own_events=bool(own))
    events = {"": own} | {f"{side.name}/": found for side, found in sides.items()}
    if any(events.values()) and not main:
        yield Source(folder, events)
    for subfolder in folders:
        if subfolder not in sides and not (own and _HPARAMS.fullmatch(subfolder.name)):
            yield from _search(subfolder, seen)


def _sides(folders: list[Path], *, has_own_events: bool) -> dict[Path, list[Path]]:
    """Subfolders that each hold one side of a run, as Keras and ``add_scalars`` write them."""
    # The end of the name comes first, for "Training vs. Validation Loss_Validation".
    splits = {
        x: names.split_of(respell(x.name.rpartition("_")[2])) or names.split_of(respell(x.name))
        for x in folders
    }
    events = {x: list(filter(Path.is_file, x.glob("*tfevents*"))) for x in folders if splits[x]}
    events = {x: found for x, found in events.items() if found}

    def has_partner(folder: Path) -> bool:
        core = names.core(folder.name) - {"test"}
        if has_own_events and not core and splits[folder] != "train":
            return True
        return any(
            splits[other] != splits[folder] and names.core(other.name) - {"test"} == core
            for other in events
        )

    return {folder: found for folder, found in events.items() if has_partner(folder)}


def _is_events(path: Path) -> bool:
    return "tfevents" in path.name and not path.name.endswith(".profile-empty")
