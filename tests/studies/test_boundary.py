import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC
from torch import nn

import overfit_lightning as ol

# The class is whether the first feature is above 1, and the rows are symmetric about that.
X = np.array([[-1.0, 10], [0, 20], [0, 10], [2, 10], [2, 20], [3, 10]])
Y = np.array([0, 0, 0, 1, 1, 1])
FRAME, WORDS = pd.DataFrame(X, columns=["age", "$\\cost$"]), np.array(["no", "yes"])[Y]


def linear(weights, biases):
    layer = nn.Linear(2, len(biases))
    layer.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(biases)})
    return layer


def draw(*arguments, **options):
    return ol.plot_decision_boundary(*arguments, resolution=60, **options).axes[0]


@pytest.mark.parametrize(
    ("model", "rows", "labels"),
    [
        (linear([[1, 0]], [-1]), X, Y),
        (linear([[1, 0]], [-1]).bfloat16(), torch.tensor(X), torch.tensor(Y)[:, None]),
        (nn.Sequential(linear([[1, 0]], [-1]), nn.Sigmoid()).double(), X.tolist(), WORDS),
        (linear([[0, 0], [1, 0], [0, 0]], [0, -1, -9]), X, Y),
        (LogisticRegression(tol=1e-8).fit(FRAME, WORDS), FRAME, WORDS),
        (LinearSVC(C=100, intercept_scaling=100).fit(X, Y + 1), X, Y + 1),
        (lambda rows: np.where(rows["age"] > 1, "yes", "no"), FRAME, WORDS),
        (lambda rows: rows[:, 0].sub(1).sigmoid(), torch.tensor(X), Y),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_line_lies_where_the_class_changes(model, rows, labels):
    axes = draw(model, rows, labels)
    (line,) = (x for x in axes.collections if isinstance(x, ContourSet))
    assert line.get_paths()[0].vertices[:, 0] == pytest.approx(1, abs=0.1)
    left, right = axes.collections[0].get_array()[0, [0, -1]]
    assert left[2] > left[0], "the first class is blue"
    assert right[0] > right[2], "the second is orange"


def test_each_part_gets_its_mode_back_and_statistics_stay():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.5).eval(), nn.Linear(2, 2))
    draw(model, X, Y)
    assert [part.training for part in model.modules()] == [True, True, False, True]
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("model", "values"),
    [(LinearRegression().fit(X, X[:, 0]), X[:, 0]), (linear([[1, 0]], [0]), X[:, 0] + 0.5)],
)
def test_values_are_drawn_as_they_are(model, values):
    axes = draw(model, X, values)
    assert axes.collections[0].get_array()[0, [0, -1]].tolist() == pytest.approx(axes.get_xlim())


def test_panels_take_titles_and_names_as_text():
    figure = Figure()
    left, right = figure.subplots(1, 2)
    draw(linear([[1, 0]], [-1]), FRAME, WORDS, ax=right, title="$\\depth$")
    figure.draw_without_rendering()
    assert (right.get_title("left"), right.get_xlabel()) == ("$\\depth$", "age")
    assert not left.collections


@pytest.mark.parametrize(
    ("model", "rows", "labels", "message"),
    [
        (np.sum, np.ones((6, 3)), Y, "two features"),
        (np.sum, X, Y, "outputs of shape"),
        (nn.Linear(2, 1), X, [0, 1, 2, 0, 1, 2], "for 2 classes"),
        (nn.Linear(2, 2), X, Y / 3, "one value for each row"),
    ],
)
def test_bad_input(model, rows, labels, message):
    with pytest.raises(ValueError, match=message):
        draw(model, rows, labels)
