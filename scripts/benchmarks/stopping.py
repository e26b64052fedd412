"""Score the default stopping rule against patience and Prechelt's rules, and draw the result.

    python -m scripts.benchmarks.stopping [CURVES.jsonl ...] [--picture docs/stopping.png]

The forecast is fitted anew for each of three folds, and scored on the groups left out.
"""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure

import overfit_lightning as ol
from overfit_lightning.curves.forecast import DEFAULT_TOLERANCE
from scripts.fitting.curve_sets import flat_curves, read_curves
from scripts.fitting.forecast import describe, describe_for_fitting, fit
from scripts.fitting.stopping_scores import (
    Frontier,
    by_family,
    oriented,
    patience_stops,
    plans,
    score,
)

FOLDS = 3
TOLERANCES = (0.02, 0.01, 0.005, DEFAULT_TOLERANCE, 0.001, 0.0005)
CLASSICS = {
    **{f"Patience({n})": ol.rules.Patience(n) for n in (3, 10, 20)},
    **{"GL(5)": ol.rules.GL(), "PQ(1)": ol.rules.PQ(), "UP(3)": ol.rules.UP()},
    "Divergence()": ol.rules.Divergence(),
}


def held_out_stops(curves):
    """Where the forecast stops each curve, by setting and tolerance."""
    described, stops = describe_for_fitting(curves), {}
    for fold in range(FOLDS):
        weights = fit([item for item in described if item.curve.fold(FOLDS) != fold])
        for curve in (curve for curve in curves if curve.fold(FOLDS) == fold):
            for item in describe(curve, plans(curve)):
                gain = np.exp(np.minimum(item.features @ weights, 0)).sum(1)
                for tolerance in TOLERANCES:
                    ends = np.flatnonzero(item.may_stop & (item.hopeless | (gain < tolerance)))
                    stops[id(curve), item.setting, tolerance] = (
                        ends[0] if len(ends) else len(gain) - 1
                    )
    return lambda family, setting, tolerance=DEFAULT_TOLERANCE: [
        stops[id(curve), setting, tolerance] for curve in family
    ]


def cell(frontier, cost, regret):
    rival = frontier.regret_at(cost)
    return f"{cost:.2f}, {regret:.2%} ({rival:.2%})"


def regret_on_test(curves, stops):
    """How much higher test loss is at the check chosen than at the whole run's choice."""

    def one(curve, stop):
        values = oriented(curve)
        return curve.test[values[: stop + 1].argmin()] / curve.test[values.argmin()] - 1

    return np.mean([min(one(*pair), 0.25) for pair in zip(curves, stops, strict=True)])


def print_families(families, frontiers, forecast):
    print(
        "| Family | Curves | Patience 20 | In a Trainer | Budget only | No budget | Test regret |"
    )
    print("|---" * 7 + "|")
    for name, family in families.items():
        frontier = frontiers[name]
        cells = [cell(frontier, *score(family, forecast(family, x))) for x in plans(family[0])]
        test = ""
        if all(curve.test for curve in family):
            twenty = [patience_stops(curve)[19] for curve in family]
            ours, theirs = (
                regret_on_test(family, x) for x in (forecast(family, "trainer"), twenty)
            )
            test = f"{ours:.2%} ({theirs:.2%})"
        twenty = "{:.2f}, {:.2%}".format(*frontier.patience(20))
        print(f"| {name} | {len(family)} | {twenty} | {' | '.join(cells)} | {test} |")
    curves = [curve for family in families.values() for curve in family]
    scores = [
        Frontier(curves).patience(20),
        *(score(curves, forecast(curves, x)) for x in plans(curves[0])),
    ]
    print(f"| all | {len(curves)} | {' | '.join('{:.2f}, {:.2%}'.format(*x) for x in scores)} | |")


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
        sweep = np.array([score(family, forecast(family, "trainer", x)) for x in TOLERANCES]) * [
            1,
            100,
        ]
        axes.plot(*sweep.T, ".-", color="#d55e00", label="forecast, tolerance 2% to 0.05%")
        axes.plot(
            *sweep[TOLERANCES.index(DEFAULT_TOLERANCE)],
            "*",
            color="#d55e00",
            markersize=15,
            label="default",
        )
        for (label, (cost, regret)), marker in zip(classics[name].items(), "osD^v<P", strict=True):
            axes.plot(cost, 100 * regret, marker, color="#0072b2", fillstyle="none", label=label)
        axes.set(title=name, xlabel="cost (share of checks trained)", ylabel="mean regret, %")
        axes.set(yscale="log", ylim=(0.02, 20), xlim=(0.25, 1))
        axes.yaxis.set_major_formatter("{x:g}")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(path, dpi=100)


def print_time_per_check():
    for checks in (100, 100_000):
        [curve] = flat_curves(1, checks, 0, seed=0)
        history = curve.history()
        start = time.perf_counter()
        ol.replay(history, budget=checks, warmup=checks)
        print(f"{checks:,} checks: {1000 * (time.perf_counter() - start) / checks:.2f} ms each")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", nargs="*")
    parser.add_argument("--picture")
    options = parser.parse_args()
    curves = read_curves(options.curves)
    families = by_family(curves)
    frontiers = {name: Frontier(family) for name, family in families.items()}
    forecast = held_out_stops(curves)
    print_families(families, frontiers, forecast)

    shown = {name: families[name] for name in ("recorded", "github", "step") if name in families}
    classics = {name: classic_scores(family) for name, family in shown.items()}
    print(f"\n| Rule | {' | '.join(shown)} |\n" + "|---" * (len(shown) + 1) + "|")
    for rule in CLASSICS:
        print(f"| `{rule}` | {' | '.join(cell(frontiers[x], *classics[x][rule]) for x in shown)} |")
    if options.picture:
        draw(options.picture, shown, frontiers, forecast, classics)
    print_time_per_check()


if __name__ == "__main__":
    main()
