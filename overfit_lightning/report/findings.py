"""What the command has to say about a run, worded once for the terminal, JSON and the page."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from overfit_lightning.curves.diagnosis import Diagnosis, diagnose
from overfit_lightning.curves.history import History
from overfit_lightning.curves.names import core
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.rule_runner import replay
from overfit_lightning.logs.columns import respell
from overfit_lightning.logs.run import Run

# The rule takes time at each check, so a longer run is replayed on evenly spaced checks.
MAX_REPLAYED = 10_000
TABLE_HEADINGS = ("Run", "Verdict", "Best", "At", "Last gap", "After best", "Stopper")


@dataclass(frozen=True)
class Findings:
    """A run, its verdict, and the check after which the default stopper would have ended it."""

    run: Run
    diagnosis: Diagnosis
    stop_index: int

    @property
    def history(self) -> History:
        return self.run.history

    @property
    def name(self) -> str:
        return printable(self.run.name)

    @property
    def verdict(self) -> str:
        return self.diagnosis.verdict.value

    @property
    def stops_early(self) -> bool:
        return self.stop_index < len(self.history) - 1

    @property
    def columns(self) -> str:
        train = self.run.train_column or "no training column"
        return printable(f"{self.run.val_column} against {train}")

    @property
    def notes(self) -> list[str]:
        notes = list(self.run.notes)
        if len(self.history) > MAX_REPLAYED:
            notes.append(f"The stopper was replayed on {MAX_REPLAYED:,} evenly spaced checks.")
        return list(map(printable, notes))

    def facts(self) -> dict[str, str]:
        """Sentences under short labels."""
        history, best = self.history, self.history.best_index
        facts = {}
        if best is not None:
            facts["Best"] = f"{history.val[best]:.4g} at {self.place(best)}."
            facts["Gap"] = self._describe_gap(best)
            after = len(history) - 1 - best
            share = f"{self.share_after(best):.0%} of the training"
            spent = f"{share}, {after:,} of {len(history):,} checks."
            facts["After best"] = spent if after else "Nothing: the last check is the best."
        facts["Stopper"] = self._describe_stop()
        count = f"{len(history):,} check{'s' * (len(history) > 1)}"
        return facts | {"Read": f"{self.columns} ({self.run.format}, {count})."}

    def row(self) -> tuple[str, ...]:
        """The cells under ``TABLE_HEADINGS``."""
        history, best = self.history, self.history.best_index
        stop = self.place(self.stop_index, brief=True) if self.stops_early else "no stop"
        if best is None:
            return self.name, self.verdict, "-", "-", "-", "-", stop
        gap = self._last_gap()
        return (
            *(self.name, self.verdict, f"{history.val[best]:.4g}", self.place(best, brief=True)),
            *("-" if gap is None else f"{gap:+.3g}", f"{self.share_after(best):.0%}", stop),
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values. Whatever is unknown or not finite is ``None``."""
        run, history, best = self.run, self.history, self.history.best_index
        stop = history.check_at(self.stop_index)
        fields = {
            "name": run.name,
            "path": str(run.path),
            "format": run.format,
            "train_column": run.train_column,
            "val_column": run.val_column,
            "mode": history.mode,
            "n_checks": len(history),
            "verdict": self.verdict,
            "evidence": self.diagnosis.evidence,
            "advice": self.diagnosis.advice,
            "code": self.diagnosis.code,
            "best_index": best,
            "best_epoch": history.best_epoch,
            "best_step": None if best is None else history.check_at(best).step,
            "best_value": history.best_value,
            "gap_at_best": None if best is None else history.gap_at(best),
            "gap": self._last_gap(),
            "checks_after_best": None if best is None else len(history) - 1 - best,
            "share_after_best": None if best is None else self.share_after(best),
            "stops_early": self.stops_early,
            "stop_index": self.stop_index,
            "stop_epoch": stop.epoch,
            "stop_step": stop.step,
            "stop_best_value": self._best_until(self.stop_index),
            "share_saved": self.share_after(self.stop_index),
            "notes": self.notes,
        }
        return {
            key: None if isinstance(x, float) and not math.isfinite(x) else x
            for key, x in fields.items()
        }

    def place(self, index: int, *, brief: bool = False) -> str:
        """Where a check lies, in the log's own numbers."""
        history = self.history
        where, step = history.locate(index), history.check_at(index).step
        if history.epochs and not any(map(_counts_up, (history.epochs, history.steps))):
            return f"check {index}" if brief else f"check {index} ({where})"
        if step is None or history.steps == history.epochs:
            return where
        if brief:
            return where if history.epochs and "step" not in where else f"step {step}"
        return where if "step" in where else f"{where}, step {step}"

    def share_after(self, index: int) -> float:
        """The share of the run's steps, or else of its epochs or checks, after this check."""
        history = self.history
        for counter in (history.steps, history.epochs):
            if len(counter) > 1 and _counts_up(counter):
                lead_in = min(np.median(np.diff(counter)), max(counter[0], 0) + 1)
                return float((counter[-1] - counter[index]) / (counter[-1] - counter[0] + lead_in))
        return 1 - (index + 1) / len(history)

    def _last_gap(self) -> float | None:
        # A log that is still being written may lack the training value of its last check.
        gaps = map(self.history.gap_at, range(len(self.history))[:-3:-1])
        return next(filter(math.isfinite, gaps), None)

    def _describe_gap(self, best: int) -> str:
        gaps = {"at the best": self.history.gap_at(best), "at the end": self._last_gap()}
        known = [
            f"{x:+.3g} {when}" for when, x in gaps.items() if x is not None and math.isfinite(x)
        ]
        if not known:
            return "Unknown without training values."
        return f"{' and '.join(known)}; positive is worse on validation."

    def _best_until(self, index: int) -> float | None:
        history = self.history
        finite = filter(math.isfinite, history.val[: index + 1])
        return (min if history.mode == "min" else max)(finite, default=None)

    def _describe_stop(self) -> str:
        if not self.stops_early:
            is_warming_up = self.run.plan.is_warming_up(len(self.history) // 2)
            cause = ": it waits out a learning-rate warm-up, and that took most of the run"
            return f"Would have let it run to the end{cause * is_warming_up}."
        saving = self.share_after(self.stop_index)
        too_soon = " too soon," * (self.verdict == "improving")
        stop = f"Would have stopped{too_soon} at {self.place(self.stop_index)}, saving {saving:.0%}"
        kept, best = self._best_until(self.stop_index), self.history.best_value
        if kept is None or best is None:
            return f"{stop}."
        if kept == best:
            return f"{stop} and keeping the best."
        worse = f", {abs(kept / best - 1):.2%} short of the best" if best else ""
        return f"{stop} and keeping {kept:.4g}{worse}."


def examine(run: Run, *, target: float | None = None, baseline: float | None = None) -> Findings:
    judged = run.history
    if run.breakdown is not None:
        judged = History.from_dict(judged.to_dict())
        judged.append(run.breakdown)
    with np.errstate(all="ignore"):  # a diverging loss can overflow
        return Findings(run, diagnose(judged, target=target, baseline=baseline), _stop_index(run))


def ranked(findings: list[Findings]) -> list[Findings]:
    """Best value first, and last the runs that have none."""

    def standing(item: Findings) -> tuple[bool, str, float]:
        best = item.history.best_value
        return best is None, item.history.mode, item.history.sign * (best or 0.0)

    return sorted(findings, key=standing)


def share_a_metric(findings: list[Findings]) -> bool:
    return len({core(respell(x.run.val_column)) - {"test"} for x in findings}) == 1


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that a name cannot steer a terminal."""
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)


def _counts_up(counter: list[int]) -> bool:
    return bool(counter) and bool((np.diff(counter) > 0).all())


def _stop_index(run: Run) -> int:
    history = run.history
    if len(history) <= MAX_REPLAYED:
        return replay(history, plan=run.plan)
    picks = np.linspace(0, len(history) - 1, MAX_REPLAYED).astype(int).tolist()
    spaced = history.emptied()
    for index in picks:
        spaced.append(history.check_at(index))
    return picks[replay(spaced, plan=Plan(MAX_REPLAYED))]
