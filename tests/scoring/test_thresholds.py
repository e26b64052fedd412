import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.model_selection import KFold

import overfit_lightning as ol
from overfit_lightning.scoring.cross_fit import CrossFit


def binary(rows=200, seed=0, share=0.25):
    rng = np.random.default_rng(seed)
    y = (rng.random(rows) < share).astype(int)
    return y, expit(rng.normal(size=rows) + 1.5 * y - 2)


def multiclass(rows=150, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.choice(3, rows, p=[0.7, 0.2, 0.1])
    return y, rng.normal(size=(rows, 3)) + 1.5 * np.eye(3)[y] + [2, 0, 0]


def precision(y, flags):
    return y[flags].mean() if flags.any() else 0.0


def recall(y, flags):
    return flags[y == 1].mean()


COSTS = np.array([[0, 1], [7, -1]])
# The settings, and what they should maximise.
GOALS = [
    ({"metric": "f1"}, lambda y, f: 2 * y[f].sum() / (y.sum() + f.sum())),
    ({"metric": "f2"}, lambda y, f: 5 * y[f].sum() / (4 * y.sum() + f.sum())),
    ({"metric": "balanced_accuracy"}, lambda y, f: (recall(y, f) + recall(1 - y, ~f)) / 2),
    ({"metric": "accuracy"}, lambda y, f: (y == f).mean()),
    ({"costs": COSTS}, lambda y, f: -COSTS[y, f.astype(int)].mean()),
    ({"min_precision": 0.6}, lambda y, f: recall(y, f) * (precision(y, f) >= 0.6)),
    ({"min_recall": 0.7}, lambda y, f: precision(y, f) * (recall(y, f) >= 0.7)),
]


@pytest.mark.parametrize(("goal", "merit"), GOALS)
@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(-5, 5)), max_size=30))
def test_no_threshold_is_better(goal, merit, rows):
    y, scores = np.array([*rows, (0, 0), (1, 6)]).T
    found = ol.tune_threshold(y, scores, **goal)
    best = max(merit(y, scores >= cut) for cut in [*scores, np.inf])
    assert merit(y, scores >= found.threshold) == pytest.approx(best)
    assert found.tuned_score == pytest.approx(-best if "costs" in goal else best)
    assert found.interval[0] <= found.score <= found.interval[1]


@pytest.mark.parametrize(
    ("goal", "metric"),
    [
        ({"metric": "fbeta", "beta": 0.5}, partial(metrics.fbeta_score, beta=0.5)),
        ({"metric": "balanced_accuracy"}, metrics.balanced_accuracy_score),
        ({"metric": "recall", "min_precision": 0.5}, metrics.recall_score),
    ],
)
def test_the_score_is_of_rows_that_did_not_tune(goal, metric):
    (y, scores), folds, decided = binary(), KFold(4), np.zeros(200)
    for tuning, scoring in folds.split(y):
        rule = ol.tune_threshold(y[tuning], scores[tuning], **goal)
        decided[scoring] = rule.predict(scores[scoring])
    found = ol.tune_threshold(y, scores, cv=folds, **goal)
    assert found.score == pytest.approx(metric(y, decided))
    assert found.default_score == pytest.approx(metric(y, scores >= 0.5))
    assert found.table.loc[1, "precision"] == pytest.approx(metrics.precision_score(y, decided))


def noise_in_groups(rng):
    groups = np.repeat(np.arange(30), 8)
    scores = rng.random(30)[groups] + 0.01 * rng.random(240)
    return rng.permutation(30)[groups] % 2, scores, {"groups": groups, "cv": 3}


def plain_noise(rng, **options):
    return rng.random(150) < 0.3, rng.random(150), options


@pytest.mark.parametrize(
    ("draw", "goal", "chance"),
    [
        (plain_noise, {"metric": "balanced_accuracy"}, 0.5),
        (plain_noise, {"metric": "f1"}, 0.6 / 1.3),
        (plain_noise, {"min_recall": 0.2}, 0.3),
        (plain_noise, {"costs": [[0, 0.3], [0.7, 0]]}, 0.21),
        (partial(plain_noise, times=np.arange(150)), {"metric": "balanced_accuracy"}, 0.5),
        (noise_in_groups, {"metric": "balanced_accuracy"}, 0.5),
        (lambda r: (r.random((80, 2)) < 0.5, r.random((80, 2)), {}), {"metric": "accuracy"}, 0.5),
        (lambda r: (r.integers(3, size=60), r.random((60, 3)), {"cv": 2}), {}, 1 / 3),
    ],
)
def test_noise_seldom_beats_chance(draw, goal, chance):
    rng, sign = np.random.default_rng(0), -1 if "costs" in goal else 1
    draws = (draw(rng) for _ in range(80))
    results = [ol.tune_threshold(y, s, confidence=0.8, **goal, **more) for y, s, more in draws]
    beats = [min(sign * np.array(found.interval)) > sign * chance for found in results]
    assert np.mean(beats) <= 0.1
    assert sign * np.mean([found.tuned_score for found in results]) > sign * chance


def test_the_interval_covers_the_score_on_new_rows_and_narrows():
    (fresh_y, fresh), (_, f1) = binary(20_000, seed=999), GOALS[0]
    results = [ol.tune_threshold(*binary(400, seed)) for seed in range(40)]
    covers = [x.interval[0] < f1(fresh_y, fresh >= x.threshold) < x.interval[1] for x in results]
    assert np.mean(covers) >= 0.95
    assert np.ptp(ol.tune_threshold(fresh_y, fresh).interval) < 0.04 < np.ptp(results[0].interval)


def test_a_perfect_score_on_few_cases_is_still_uncertain():
    found = ol.tune_threshold([0] * 50 + [1] * 4, [0.1] * 50 + [0.9] * 4)
    assert (found.threshold, found.score) == (0.5, 1)
    assert found.interval[0] < 0.6


def test_folds_keep_strata_groups_and_time_order():
    y, rng = np.repeat([0, 1], [90, 10]), np.random.default_rng(0)
    groups, times = np.arange(100) // 2, rng.integers(20, size=100)

    def folds(groups=None, times=None):
        return list(CrossFit(100, 5, groups, times, 0.95, 0).folds(y))

    for split in (folds(), folds(groups)):
        assert [y[scoring].sum() for _, scoring in split] == [2] * 5
        assert (sum(scoring for _, scoring in split) == 1).all()
    for tuning, scoring in folds(groups) + folds(groups, times):
        assert not set(groups[tuning]) & set(groups[scoring])
    for tuning, scoring in folds(times=times) + folds(groups, times):
        assert times[tuning].max() < times[scoring].min()


def test_every_container_and_shape_gives_the_same_decisions():
    y, p = binary()
    logits, words = np.log(p / (1 - p)), np.array(["ham", "spam"])[y]
    expected = ol.tune_threshold(y, p).predict(p)
    for labels, scores, options in [
        (y.tolist(), p.tolist(), {}),
        (pd.Series(y, index=np.arange(200)[::-1]), pd.Series(p), {}),
        (torch.tensor(y).float()[:, None], torch.tensor(logits, requires_grad=True)[:, None], {}),
        (list(torch.tensor(y)), list(torch.tensor(p)), {}),
        (y == 1, np.c_[1 - p, p], {}),
        (2 * y - 1, np.c_[p, p + logits], {}),
        (pd.Categorical(words), p, {}),
        (words, pd.DataFrame({"spam": p, "ham": 1 - p}), {}),
        (np.array(["legit", "fraud"])[y], p, {"pos_label": "fraud"}),
        (np.array(["legit", "fraud"])[y], np.c_[p, 1 - p], {"pos_label": "fraud"}),
        (np.eye(2)[y], np.c_[1 - p, p], {}),
    ]:
        found = ol.tune_threshold(labels, scores, **options)
        assert ((found.predict(scores) == found.table.index[0]) == expected).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_threshold_separates_neighbours_in_their_own_type(dtype):
    scores = torch.tensor([0.5, 0.5 + torch.finfo(dtype).eps / 2], dtype=dtype)
    assert (scores >= ol.tune_threshold([0, 1], scores).threshold).tolist() == [False, True]


def test_each_label_has_its_own_threshold():
    (y1, p1), (y2, p2) = binary(seed=1), binary(seed=2, share=0.1)
    y = pd.DataFrame({"cat": y1, "dog": y2, "yeti": 0})
    scores = pd.DataFrame({"yeti": p1 / 2, "dog": p2, "cat": p1})
    found, alone = (
        ol.tune_threshold(y, scores),
        [ol.tune_threshold(y1, p1), ol.tune_threshold(y2, p2)],
    )
    assert found.threshold.tolist() == [alone[0].threshold, alone[1].threshold, 0.5]
    assert found.score == pytest.approx((alone[0].score + alone[1].score) / 2)
    macro = metrics.f1_score(y, found.predict(scores), labels=[0, 1], average="macro")
    assert found.tuned_score == pytest.approx(macro)
    with pytest.warns(ol.OverfitWarning, match="dog"):
        ol.tune_threshold(y.iloc[:, :2], np.c_[p1, np.full(200, 0.5)], min_precision=0.6)


PRICES = np.array([[0, 1, 2], [5, 0, 1], [9, 3, 0]])


def macro_f1(y, chosen):
    return np.mean([GOALS[0][1](y == label, chosen == label) for label in range(3)])


@pytest.mark.parametrize("coarse", [False, True])
@pytest.mark.parametrize(
    ("goal", "merit"),
    [
        ({"metric": "f1"}, macro_f1),
        (
            {"metric": "balanced_accuracy"},
            lambda y, c: np.mean(np.bincount(y, y == c) / np.bincount(y)),
        ),
        ({"metric": "accuracy"}, lambda y, c: np.mean(y == c)),
        ({"costs": PRICES}, lambda y, c: -PRICES[y, c].mean()),
    ],
)
def test_no_single_offset_can_do_better(goal, merit, coarse):
    y, scores = multiclass()
    scores = scores.round() if coarse else scores
    found = ol.tune_threshold(y, scores, **goal)
    reached, shifted = merit(y, found.predict(scores)), scores + found.offsets
    assert found.tuned_score == pytest.approx(abs(reached))
    assert reached >= merit(y, scores.argmax(1))
    for label, unit in enumerate(np.eye(3)):
        for step in np.delete(shifted, label, 1).max(1) - shifted[:, label] + 1e-7:
            assert merit(y, (shifted + step * unit).argmax(1)) <= reached + 1e-9


def test_multiclass_probabilities_names_and_absent_classes():
    y, logits = multiclass()
    expected, names = ol.tune_threshold(y, logits), np.array(["z", "y", "x", "never"])
    probabilities = np.c_[softmax(logits, 1), np.zeros(len(y))]
    found = ol.tune_threshold(names[y], probabilities, classes=names)
    assert (found.predict(probabilities) == names[expected.predict(logits)]).all()
    assert found.score > found.default_score
    assert found.helps
    assert found.threshold is None


@pytest.mark.parametrize("tune", ["tune_threshold", "fit_temperature"])
@pytest.mark.parametrize("data", [binary, multiclass])
def test_results_print_plot_and_survive_json(tune, data):
    found = getattr(ol, tune)(*data())
    assert type(found).from_dict(json.loads(json.dumps(found.to_dict()))) == found
    assert f"{found.score:.4g} (95% interval" in str(found)
    assert found.plot().axes[0].get_legend().get_texts()


@pytest.mark.parametrize(
    ("y", "scores", "options", "message"),
    [
        ([0, 1], [0.1], {}, "shapes are"),
        ([], [], {}, "shapes are"),
        ([0, 1], [0.1, np.nan], {}, "finite"),
        ([0, None], [0.1, 0.2], {}, "missing labels"),
        ([1, 1], [0.1, 0.2], {}, "same label"),
        ([0, 1, 2], [0.1, 0.2, 0.3], {}, "for 2 classes"),
        ([0, 1], [0.1, 0.2], {"metric": "auc"}, "must be one of"),
        ([0, 1], [0.1, 0.2], {"metric": "recall"}, "takes min_precision="),
        ([0, 1], [0.1, 0.2], {"metric": "f1", "beta": 2}, "takes no setting"),
        ([0, 1], [0.1, 0.2], {"costs": PRICES}, "2 by 2"),
        ([0, 1], [0.1, 0.2], {"pos_label": 7}, "pos_label"),
        ([0, 1], [0.1, 0.2], {"groups": [1]}, "one value for each"),
        ([0, 1], [0.1, 0.2], {"cv": 1}, "at least 2"),
        ([0, 1], [0.2, 0.1], {"min_precision": 0.9}, "No threshold reaches"),
        ([0, 1, 2], np.eye(3), {"min_recall": 0.9}, "against the rest"),
        (["fraud", "legit"] * 20, [0.9, 0.1] * 20, {}, "higher for 'fraud'"),
    ],
)
def test_bad_input(y, scores, options, message):
    with pytest.raises(ValueError, match=message):
        ol.tune_threshold(y, scores, **options)


def test_new_scores_must_be_of_the_same_kind():
    found = ol.tune_threshold(*binary())
    with pytest.raises(ValueError, match="must hold probabilities"):
        found.predict([-2.0, 3.0])
    with pytest.raises(ValueError, match="1 column"):
        found.predict([[0.2, 0.8]])


def test_temperature_minimises_the_log_loss():
    y, logits = multiclass()
    found = ol.fit_temperature(y, 4 * logits)
    best = minimize_scalar(
        lambda t: metrics.log_loss(y, softmax(4 * logits / t, 1)), bounds=(1, 20)
    )
    assert found.temperature == pytest.approx(best.x, rel=1e-3)
    assert metrics.log_loss(y, found.probabilities(4 * logits)) == pytest.approx(best.fun)
    assert best.fun < found.score < found.default_score
    from_probabilities = ol.fit_temperature(y, softmax(4 * logits, 1))
    assert from_probabilities.temperature == pytest.approx(found.temperature)


def test_temperature_recovers_the_scale_in_every_layout():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 2))
    y = rng.random(logits.shape) < expit(logits)
    sure = expit(3 * logits[:, 0])
    for labels, scores, truth in [
        (y, 3 * logits, expit(logits)),
        (y[:, 0], sure, expit(logits[:, 0])),
        (y[:, 0], np.c_[1 - sure, sure], expit(logits[:, :1] * [-1, 1])),
    ]:
        found = ol.fit_temperature(labels, scores)
        assert found.temperature == pytest.approx(3, rel=0.1)
        assert np.abs(found.probabilities(scores) - truth).max() < 0.03


def test_temperature_on_flawless_rows_and_on_noise():
    assert ol.fit_temperature([0, 1] * 5, [-1, 2] * 5).temperature == 1
    rng = np.random.default_rng(0)
    draws = ((rng.random(100) < 0.5, rng.normal(size=100)) for _ in range(80))
    beats = [ol.fit_temperature(*x, confidence=0.8).interval[1] < np.log(2) for x in draws]
    assert np.mean(beats) <= 0.1
