"""Count false alarms and catches of `overfitting`, beside two log linters.

python -m scripts.benchmarks.verdicts [CURVES.jsonl ...]
"""

import sys
import time

import finetune_doctor
import numpy as np
from finetune_doctor.history import from_trainer_state
from runmedic.checks import run_checks
from runmedic.model import Run

import overfit_lightning as ol
from scripts.fitting.curve_sets import flat_curves, has_overfitted, read_curves, rising_curves
from scripts.fitting.stopping_scores import seen_in


def ours(train, val):
    return ol.diagnose(ol.History(train, val)).verdict == "overfitting"


def runmedic(train, val):
    run = Run("run", "curve", "")
    for step, pair in enumerate(zip(train, val, strict=True)):
        for name, value in zip(("train_loss", "val_loss"), pair, strict=True):
            run.get(name).add(step, value)
    findings = run_checks(run, {name: [name] for name in run.series})
    return any(finding.check == "overfitting" for finding in findings)


def doctor(train, val):
    log = [
        {"step": step, name: value}
        for step, pair in enumerate(zip(train, val, strict=True), start=1)
        for name, value in zip(("loss", "eval_loss"), pair, strict=True)
    ]
    history = from_trainer_state({"log_history": log, "global_step": len(val)})
    alarms = (x for x in finetune_doctor.diagnose(history).findings if x.check == "overfitting")
    return any(finding.severity.name not in ("OK", "INFO") for finding in alarms)


JUDGES = {"overfit_lightning": ours, "runmedic": runmedic, "finetune-doctor": doctor}


def row(label, curves, says):
    shares = (np.mean([says(judge, curve) for curve in curves]) for judge in JUDGES.values())
    print(f"| {label} | {len(curves)} | {' | '.join(f'{x:.1%}' for x in shares)} |", flush=True)


def at_any_check(judge, curve):
    return any(judge(curve.train[:n], curve.val[:n]) for n in range(2, len(curve.val) + 1))


def at_the_end(judge, curve):
    return judge(curve.train, curve.val)


def main():
    print(f"| Says `overfitting` | Curves | {' | '.join(JUDGES)} |\n|---|---|---|---|---|")
    for checks, correlation in [(60, 0), (60, 0.5), (60, 0.8), (60, 0.9), (200, 0), (200, 0.8)]:
        curves = list(flat_curves(18000 // checks, checks, correlation, seed=1000 + checks))
        row(f"Flat, {checks} checks, correlation {correlation}", curves, at_any_check)
    for correlation in (0, 0.8):
        curves = list(flat_curves(300, 60, correlation, seed=2000, descent=1.0))
        row(f"Falls, then flat, correlation {correlation}", curves, at_any_check)
    held_out = [seen_in(x, "budget") for x in read_curves(sys.argv[1:]) if x.fold(3) == 0]
    risen = [curve for curve in held_out if has_overfitted(curve, 3)]
    row("Ends 10% above its minimum", risen, at_the_end)
    row("The clear cases among those", [x for x in risen if has_overfitted(x, 3, True)], at_the_end)
    rising = [curve for curve in rising_curves(400, 60, seed=0) if has_overfitted(curve, 3)]
    row("Synthetic, rise of 10% to 20%", rising, at_the_end)
    for checks in (100, 5000):
        [curve] = flat_curves(1, checks, 0, seed=0)
        timings = []
        for judge in JUDGES.values():
            start = time.perf_counter()
            judge(curve.train, curve.val)
            timings.append(f"{1000 * (time.perf_counter() - start):.1f} ms")
        print(f"| Time to read and judge {checks:,} checks | 1 | {' | '.join(timings)} |")


if __name__ == "__main__":
    main()
