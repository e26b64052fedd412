"""Score the default stopping rule against patience and Prechelt's rules, and draw the result.

    python -m scripts.benchmarks.stopping [CURVES.jsonl ...] [--picture docs/stopping.png]
        [--unseen CURVES.jsonl ...]

The forecast is fitted anew for each of five folds, and scored on the families and repositories
that were left out. Unseen curves are in no fit, and are scored with the shipped weights.
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

import overfit_lightning as ol
from overfit_lightning.curves.forecast import DEFAULT_TOLERANCE
from overfit_lightning.curves.rule_runner import RuleRunner
from scripts.fitting.curve_sets import flat_curves, read_curves, read_files
from scripts.fitting.forecast import examples_of, fit
from scripts.fitting.stopping_scores import (
    Frontier,
    by_family,
    oriented,
    patience_stops,
    plans,
    score,
    seen_in,
)

FOLDS = 5
TOLERANCES = (0.02, 0.01, 0.005, DEFAULT_TOLERANCE, 0.001, 0.0005)
CLASSICS = {
    **{f"Patience({n})": ol.rules.Patience(n) for n in (3, 10, 20)},
    **{"GL(5)": ol.rules.GL(), "PQ(1)": ol.rules.PQ(), "UP(3)": ol.rules.UP()},
    "Divergence()": ol.rules.Divergence(),
}


@dataclass
class Refitted(ol.rules.Forecast):
    layers: list | None = None

    def network(self):
        return self.layers


def fold_finder(curves):
    """A family goes whole into one fold, with its derived curves; GitHub logs by repository."""
    names = sorted({curve.family for curve in curves if curve.plan and not curve.origin})
    folds = {name: number % FOLDS for number, name in enumerate(names)}
    return lambda curve: (
        folds.get(curve.origin or curve.family) if curve.plan else curve.fold(FOLDS)
    )


def stop_of(curve, setting, rule):
    stop = rule.first_stop(seen_in(curve, setting).history(), plans(curve)[setting])
    return len(curve.val) - 1 if stop is None else stop


def held_out_stops(curves):
    """A function for where the forecast stops each curve of a family."""
    examples, fold_of = examples_of(curves), fold_finder(curves)
    networks = [fit([x for x in examples if fold_of(x.source) != fold]) for fold in range(FOLDS)]
    stops = {}

    def stop(curve, setting, tolerance):
        if (key := (id(curve), setting, tolerance)) not in stops:
            stops[key] = stop_of(curve, setting, Refitted(tolerance, networks[fold_of(curve)]))
        return stops[key]

    return lambda family, setting, tolerance=DEFAULT_TOLERANCE: [
        stop(curve, setting, tolerance) for curve in family
    ]


def cell(frontier, cost, regret, ruined):
    return f"{cost:.2f}, {regret:.2%} ({frontier.regret_at(cost):.2%}), {ruined:.1%}"


def regret_on_test(curves, stops):
    """How much higher test loss is at the check chosen than at the whole run's choice."""

    def one(curve, stop):
        values = oriented(curve)
        return curve.test[values[: stop + 1].argmin()] / curve.test[values.argmin()] - 1

    return np.mean([min(one(*pair), 0.25) for pair in zip(curves, stops, strict=True)])


def print_families(families, frontiers, forecast):
    print("| Family | Curves | Patience 20 | In a Trainer | Budget only | No budget |")
    print("|---" * 6 + "|")
    for name, family in families.items():
        frontier = frontiers[name]
        cells = [cell(frontier, *score(family, forecast(family, x))) for x in plans(family[0])]
        twenty = "{:.2f}, {:.2%}, {:.1%}".format(*frontier.patience(20))
        print(f"| {name} | {len(family)} | {twenty} | {' | '.join(cells)} |")


def print_test_regret(curves, forecast):
    tested = [curve for curve in curves if curve.test]
    ours = regret_on_test(tested, forecast(tested, "trainer"))
    theirs = regret_on_test(tested, [patience_stops(curve)[19] for curve in tested])
    print(f"\nTest regret on {len(tested)} curves: {ours:.2%}; patience 20: {theirs:.2%}")


def print_unseen(paths):
    families = by_family(read_files(paths))
    families["all"] = [curve for family in families.values() for curve in family]

    def shipped(family, setting):
        return [stop_of(curve, setting, ol.rules.Forecast()) for curve in family]

    print_families(families, {name: Frontier(x) for name, x in families.items()}, shipped)


def classic_scores(family):
    histories = [curve.history() for curve in family]
    return {
        name: score(family, [ol.replay(h, rule) for h in histories])
        for name, rule in CLASSICS.items()
    }


def draw(path, shown, frontiers, forecast, classics):
    figure = Figure(figsize=(4.2 * len(shown), 4), layout="constrained")
    for axes, (name, family) in zip(
        np.atleast_1d(figure.subplots(1, len(shown))), shown.items(), strict=True
    ):
        frontier = frontiers[name]
        costs = np.linspace(frontier.costs[0], 1, 300)
        axes.plot(
            costs,
            [100 * frontier.regret_at(x) for x in costs],
            "0.4",
            label="best patience, in hindsight",
        )
        scores = [score(family, forecast(family, "trainer", x))[:2] for x in TOLERANCES]
        sweep = np.array(scores) * [1, 100]
        axes.plot(*sweep.T, ".-", color="#d55e00", label="forecast, tolerance 2% to 0.05%")
        axes.plot(
            *sweep[TOLERANCES.index(DEFAULT_TOLERANCE)],
            "*",
            color="#d55e00",
            markersize=15,
            label="default",
        )
        for (label, (cost, regret, _)), marker in zip(
            classics[name].items(), "osD^v<P", strict=True
        ):
            axes.plot(cost, 100 * regret, marker, color="#0072b2", fillstyle="none", label=label)
        axes.set(title=name, xlabel="cost (share of checks trained)", ylabel="mean regret, %")
        axes.set(yscale="log", ylim=(0.02, 20), xlim=(0.1, 1))
        axes.yaxis.set_major_formatter("{x:g}")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(path, dpi=100)


def print_time_per_check():
    for checks in (100, 100_000):
        # A run that goes on gaining, in noise, so that the forecast is made at nearly every check.
        [curve] = flat_curves(1, checks, 0, seed=0)
        history = ol.History(curve.train, curve.val + np.linspace(0.5, 0, checks))
        start = time.perf_counter()
        runner, plan = RuleRunner(None, history), ol.rules.Plan(checks)
        for index in range(checks):
            if runner.add(history.check_at(index), plan):
                break
        print(
            f"{checks:,} checks: {1000 * (time.perf_counter() - start) / (index + 1):.2f} ms each"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", nargs="*")
    parser.add_argument("--picture")
    parser.add_argument("--unseen", nargs="+")
    options = parser.parse_args()
    curves = read_curves(options.curves)
    families = by_family(curves) | {"all": curves}
    frontiers = {name: Frontier(family) for name, family in families.items()}
    forecast = held_out_stops(curves)
    print_families(families, frontiers, forecast)
    print_test_regret(curves, forecast)
    if options.unseen:
        print_unseen(options.unseen)

    shown = {
        name: families[name] for name in ("recorded", "github", "recurrent") if name in families
    }
    classics = {name: classic_scores(family) for name, family in shown.items()}
    print(f"\n| Rule | {' | '.join(shown)} |\n" + "|---" * (len(shown) + 1) + "|")
    for rule in CLASSICS:
        print(f"| `{rule}` | {' | '.join(cell(frontiers[x], *classics[x][rule]) for x in shown)} |")
    if options.picture:
        draw(options.picture, shown, frontiers, forecast, classics)
    print_time_per_check()


if __name__ == "__main__":
    main()
