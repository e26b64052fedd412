"""The tables of guard.py. Only seeds that every entrant has finished count."""

import numpy as np
import pandas

from scripts.benchmarks.guard_tasks import GROUPS, TASKS


def summarised(results, entrants):
    """A row for each task, and under each measure a column for each entrant."""
    frame = pandas.DataFrame(results).reindex(
        columns=["task", "seed", "entrant", "test_loss", "test_acc", "seconds"]
    )
    frame = frame.groupby(["task", "seed"]).filter(lambda x: set(x["entrant"]) == set(entrants))
    frame = frame.assign(log_loss=np.log(frame["test_loss"]), seeds=1)
    means = dict.fromkeys(("log_loss", "test_loss", "test_acc", "seconds"), "mean")
    return frame.groupby(["task", "entrant"]).agg(means | {"seeds": "sum"}).unstack()


def report(results, entrants):
    if (table := summarised(results, entrants)).empty:
        return
    gain = table["log_loss"].rsub(table["log_loss", "baseline"], axis=0)
    errors, seconds = 1 - table["test_acc"], table["seconds"]
    fewer = errors.rsub(errors["baseline"], axis=0)
    without = ["baseline", "no_regularizer"]
    harm = table["test_loss", "guard"] / table["test_loss"][without].min(axis=1) - 1
    points = 100 * (table["test_acc", "guard"] - table["test_acc"][without].max(axis=1))

    print("| Task | Seeds | Baseline loss | No regulariser | guard | Search | Loss | Accuracy |")
    print("|---" * 8 + "|")
    for name in filter(table.index.__contains__, TASKS):
        gains = " | ".join(f"{gain.at[name, x]:+.3f}" for x in entrants[1:])
        accuracy = "" if np.isnan(points[name]) else f"{points[name]:+.1f}"
        label = name + " (held out)" * TASKS[name].held_out
        seeds, loss = (table.at[name, (x, "baseline")] for x in ("seeds", "test_loss"))
        print(f"| {label} | {seeds} | {loss:.4f} | {gains} | {harm[name]:+.1%} | {accuracy} |")

    print("\n| Tasks | Count | Gain | Median gain | Drop in error | Time | Harmed |")
    print("|---" * 7 + "|")
    for group, tasks in GROUPS.items():
        for held_out, label in ((False, "for tuning"), (True, "held out")):
            names = [x for x in tasks if tasks[x].held_out == held_out and x in table.index]
            if not names:
                continue
            total, middle = gain.loc[names].sum(), gain.loc[names].median()
            drop, time = 100 * fewer.loc[names].mean(), seconds.loc[names].sum()
            harmed = ((harm[names] > 0.02) | (points[names] < -0.5)).sum()
            print(
                f"| {group}, {label} | {len(names)} | {total['guard'] / total['search']:.0%} "
                f"| {middle['guard']:.3f} ({middle['search']:.3f}) "
                f"| {drop['guard']:.1f} ({drop['search']:.1f}) "
                f"| {time['guard'] / time['search']:.0%} | {harmed} |"
            )
