"""Train small networks to a fixed budget and record their curves, a family at a time.

    python -m scripts.fitting.record_curves FASHION_MNIST_FOLDER OUT.jsonl [--runs 120] [FAMILY...]

Every run is seeded by its family and number. Runs that share a data split share a group.
"""

import argparse
import json
import math
import random
import zlib
from pathlib import Path

import torch

from scripts.fitting.families import FAMILIES
from scripts.fitting.hard_families import HARD_FAMILIES, HardTasks
from scripts.fitting.training import facts_of, record

RUNS_PER_GROUP = 3


def draw(fashion_folder, family, number):
    """The run, and its line without the curves."""
    name, group = f"{family}-{number}", f"{family}-{number // RUNS_PER_GROUP}"
    torch.manual_seed(zlib.crc32(group.encode()))
    tasks = HardTasks(fashion_folder, random.Random(group), random.Random(f"run {name}"))
    run = getattr(tasks, family)()
    return run, {"id": name, "set": family, "group": group} | facts_of(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion_folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("families", nargs="*", default=FAMILIES + HARD_FAMILIES)
    parser.add_argument("--runs", type=int, default=120)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with options.out.open("w") as out:
        for number in range(options.runs):
            for family in options.families:
                run, line = draw(options.fashion_folder, family, number)
                curves = record(run)
                if all(math.isfinite(value) for curve in curves.values() for value in curve):
                    print(json.dumps(line | curves, separators=(",", ":")), file=out, flush=True)


if __name__ == "__main__":
    main()
