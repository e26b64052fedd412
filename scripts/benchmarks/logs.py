"""Check the log readers against real logs, and time the command beside its peers.

python -m scripts.benchmarks.logs FOLDER [--sizes 100000 1000000]

FOLDER holds the logs and an INDEX.tsv with the columns file, train_col, val_col, n_checks,
best_index and best_val. The log linters are timed if they are installed.
Each time is that of a whole process, from its start to its answer.
"""

import argparse
import csv
import json
import math
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

import overfit_lightning as ol

PEER_LIMIT = 60
STEPS_A_CHECK = 1000
SCRIPTS = Path(sys.executable).parent
# These two only load the file and find the lowest value, which is less than the command does.
PANDAS = """import sys, pandas
path = sys.argv[1]
table = pandas.read_csv(path) if path.endswith("csv") else pandas.read_json(path, lines=True)
print(table.filter(regex="val.*loss").idxmin())"""
ACCUMULATOR = """import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1], {"scalars": 0}).Reload()
print(min(event.value for event in events.Scalars("val_loss")))"""
# A process counts its parent's memory as its own peak, so a small one starts it. The cap
# protects the machine from a peer whose memory grows with the square of the log's length.
MEASURE = """import resource, subprocess, sys, time
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, 8 * 10**9))
start = time.perf_counter()
done = subprocess.run(sys.argv[2:], capture_output=True, timeout=float(sys.argv[1]))
assert done.stdout and b"Traceback" not in done.stderr, done.stderr
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
TOOLS = {
    "overfit-lightning": ([sys.executable, "-m", "overfit_lightning", "diagnose"], None),
    "pandas": ([sys.executable, "-c", PANDAS], (".csv", ".jsonl")),
    "EventAccumulator": ([sys.executable, "-c", ACCUMULATOR], ("",)),
    "runmedic": ([SCRIPTS / "runmedic", "diagnose"], None),
    "finetune-doctor": ([SCRIPTS / "finetune-doctor"], (".json",)),
}


def check_answers(folder):
    with (folder / "INDEX.tsv").open() as file:
        index = list(csv.DictReader(file, delimiter="\t"))
    wrong = [entry["file"] for entry in index if not is_right(folder / entry["file"], entry)]
    print(f"Right on {len(index) - len(wrong)} of {len(index)} logs.", *wrong, "\n")


def is_right(path, entry):
    try:
        (run,) = ol.read_runs(path)
    except ValueError as error:
        return entry["n_checks"] == "0" and "no validation loss" in str(error)
    read = run.train_column, run.val_column, str(len(run.history)), str(run.history.best_index)
    expected = tuple(entry[key] for key in ("train_col", "val_col", "n_checks", "best_index"))
    best = float(entry["best_val"] or "nan")
    return read == expected and math.isclose(run.history.best_value, best, rel_tol=1e-6)


def curves(size):
    progress, noise = np.linspace(0, 1, size), np.random.default_rng(0).normal(1, 0.01, (2, size))
    train = np.exp(-5 * progress)
    return zip(
        (train * noise[0]).tolist(), ((train + progress / 2) * noise[1]).tolist(), strict=True
    )


def records(size):
    for step, (train, val) in enumerate(curves(size)):
        values = {"train_loss": train} if (step + 1) % STEPS_A_CHECK else {"val_loss": val}
        yield {"epoch": step // STEPS_A_CHECK, "step": step} | values


def write_sparse(path, size):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["epoch", "step", "train_loss", "val_loss"])
        writer.writeheader()
        writer.writerows(records(size))


def write_dense(path, size):
    rows = (f"{epoch},{train},{val}\n" for epoch, (train, val) in enumerate(curves(size)))
    path.write_text("epoch,train_loss,val_loss\n" + "".join(rows))


def write_lines(path, size):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records(size)))


def write_state(path, size):
    text = json.dumps({"global_step": size, "log_history": list(records(size))})
    path.write_text(text.replace("train_loss", "loss").replace("val_loss", "eval_loss"))


@cache
def record_header(length):
    packed = struct.pack("<Q", length)
    return packed + struct.pack("<I", masked_crc32c(packed))


def write_events(path, size):
    path.mkdir()
    with (path / "events.out.tfevents.0.benchmark").open("wb") as file:
        for record in records(size):
            event = Event(wall_time=1e9 + record["step"], step=record["step"])
            tag, value = record.popitem()
            event.summary.value.add(tag=tag, simple_value=value)
            data = event.SerializeToString()
            file.write(record_header(len(data)) + data + struct.pack("<I", masked_crc32c(data)))


WRITERS = {
    "Lightning CSV": ("metrics.csv", write_sparse),
    "CSV, each row a check": ("history.csv", write_dense),
    "JSON lines": ("log.jsonl", write_lines),
    "trainer_state.json": ("trainer_state.json", write_state),
    "Event file": ("events", write_events),
}


def measure(command, repeats):
    results = []
    for _ in range(repeats):
        launch = [sys.executable, "-c", MEASURE, str(PEER_LIMIT), *command]
        done = subprocess.run(launch, capture_output=True, text=True)
        if done.returncode:
            causes = {"TimeoutExpired": f"over {PEER_LIMIT} s", "MemoryError": "over 8 GB"}
            return next((causes[x] for x in causes if x in done.stderr), "no answer")
        results.append([float(x) for x in done.stdout.split()])
    seconds, peak = np.median(results, axis=0)
    return f"{seconds:.2f} s, {peak / (1e6 if sys.platform == 'darwin' else 1e6 / 1024):.0f} MB"


def time_tools(label, path, tools, repeats=1):
    cells = [
        measure([*command, path], repeats) if suffixes is None or path.suffix in suffixes else "-"
        for command, suffixes in tools.values()
    ]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    options = parser.parse_args()
    tools = {name: TOOLS[name] for name in options.tools if shutil.which(TOOLS[name][0][0])}
    check_answers(options.folder)
    print(f"| Log | {' | '.join(tools)} |\n|---|{'---|' * len(tools)}")
    with tempfile.TemporaryDirectory() as scratch:
        write_dense(usual := Path(scratch, "usual.csv"), 100)
        time_tools("CSV of 100 epochs", usual, tools, repeats=5)
        write_state(usual := Path(scratch, "usual.json"), 10_000)
        time_tools("trainer_state.json, 10,000", usual, tools)
        for label in options.formats:
            for size in options.sizes:
                name, write = WRITERS[label]
                (folder := Path(scratch, str(size))).mkdir(exist_ok=True)
                write(folder / name, size)
                time_tools(f"{label}, {size:,}", folder / name, tools)


if __name__ == "__main__":
    main()
