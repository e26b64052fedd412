import numpy as np
import pytest
import torch
from mlxtend.evaluate import bias_variance_decomp
from scipy.special import softmax
from scipy.stats import entropy, gmean
from sklearn.datasets import load_diabetes, load_wine
from sklearn.metrics import log_loss
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from overfit_lightning.scoring.decomposition import decompose


class Recorded:
    """Keeps what the estimator predicted in each of mlxtend's rounds."""

    def __init__(self, estimator):
        self.estimator, self.predictions = estimator, []

    def fit(self, X, y):
        self.estimator.fit(X, y)
        return self

    def predict(self, X):
        self.predictions.append(self.estimator.predict(X))
        return self.predictions[-1]


@pytest.mark.parametrize(
    ("load", "tree", "theirs", "ours"),
    [
        (load_diabetes, DecisionTreeRegressor, "mse", "squared_error"),
        (load_wine, DecisionTreeClassifier, "0-1_loss", "zero_one"),
    ],
)
def test_agrees_with_mlxtend(load, tree, theirs, ours):
    X, y = load(return_X_y=True)
    model = Recorded(tree(max_depth=2, random_state=0))
    expected = bias_variance_decomp(model, X[::2], y[::2], X[1::2], y[1::2], theirs, 12, 0)
    parts = decompose(model.predictions, y[1::2], ours)
    assert min(expected) > 0
    assert [parts.loss.mean(), parts.bias.mean(), parts.variance.mean()] == pytest.approx(expected)
    assert parts.loss == pytest.approx(parts.bias + parts.net_variance)


def test_cross_entropy_is_the_geometric_mean_plus_divergence_from_it():
    rng = np.random.default_rng(0)
    members, y = softmax(3 * rng.normal(size=(5, 40, 4)), -1), rng.integers(4, size=40)
    centre = gmean(members) / gmean(members).sum(1, keepdims=True)
    parts = decompose(torch.tensor(members), torch.tensor(y), "cross_entropy")
    assert parts.loss.mean() == pytest.approx(np.mean([log_loss(y, p) for p in members]))
    assert parts.bias.mean() == pytest.approx(log_loss(y, centre))
    assert parts.variance == pytest.approx(
        np.mean([entropy(centre, p, axis=1) for p in members], 0)
    )
    assert parts.loss == pytest.approx(parts.bias + parts.variance, abs=1e-12)


def test_certain_mistakes_still_add_up():
    parts = decompose([[0.0, 1.0], [1.0, 1.0]], [1, 1], "cross_entropy")
    assert parts.bias == pytest.approx([np.log(2), 0])
    assert parts.loss == pytest.approx(parts.bias + parts.variance)
    assert np.isfinite(parts.loss).all()


def test_variance_helps_only_where_it_strays_to_the_right_class():
    votes = [["a", "a"], ["a", "a"], ["b", "b"], ["c", "c"]]
    parts = decompose(votes, ["a", "b"], "zero_one")
    assert (parts.bias.tolist(), parts.variance.tolist()) == ([0, 1], [0.5, 0.5])
    assert parts.net_variance.tolist() == [0.5, -0.25]


@pytest.mark.parametrize("loss", ["squared_error", "cross_entropy", "zero_one"])
def test_outputs_are_averaged(loss):
    rng = np.random.default_rng(0)
    members, y = rng.random((5, 20, 3)), rng.integers(2, size=(20, 3))
    each = [decompose(members[..., [at]], y[:, at], loss) for at in range(3)]
    assert decompose(members, y, loss).bias == pytest.approx(np.mean([x.bias for x in each], 0))


@pytest.mark.parametrize("loss", ["cross_entropy", "zero_one"])
def test_one_probability_is_two_classes(loss):
    rng = np.random.default_rng(0)
    members, y = rng.random((5, 20)), rng.integers(2, size=20)
    both = decompose(np.stack([1 - members, members], -1), y, loss)
    assert decompose(members, y, loss).variance == pytest.approx(both.variance)


@pytest.mark.parametrize(
    ("predictions", "targets", "loss", "message"),
    [
        ([[1.0, 2.0]], [1.0], "squared_error", "members by rows"),
        ([[np.nan]], [1.0], "squared_error", "finite"),
        ([[[2.0, -1.0]]], [0], "cross_entropy", "needs probabilities"),
        ([[[0.5, 0.5]]], [-1], "cross_entropy", "class indices"),
        ([[[0.5, 0.5]]], ["a"], "zero_one", "class indices"),
        ([[2.5]], [1], "zero_one", "sigmoid"),
        ([[1.0]], [1.0], "mse", "must be one of"),
    ],
)
def test_bad_input(predictions, targets, loss, message):
    with pytest.raises(ValueError, match=message):
        decompose(predictions, targets, loss)
