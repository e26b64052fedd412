import math
import pickle

import pytest
import torch

from overfit_lightning.curves.schedules import as_schedule
from overfit_lightning.schedules import (
    Constant,
    Cosine,
    EarlyDropout,
    Exponential,
    LateDropout,
    Linear,
    Piecewise,
)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Constant(0.2), [0.2] * 5),
        (Linear(0.4, 0.0), [0.4, 0.3, 0.2, 0.1, 0.0]),
        (Linear(0.0, 0.4, over=0.6), [0.0, 0.2, 0.4, 0.4, 0.4]),
        (Exponential(0.0, 0.5, rate=4), [0.5 * (1 - math.exp(-t)) for t in range(5)]),
        (Piecewise({3: 0.4, 1: 0.1}), [None, 0.1, 0.1, 0.4, 0.4]),
        (Piecewise({0: 0.0, 2: 0.4, 3: 0.1}, interpolate=True), [0.0, 0.2, 0.4, 0.1, 0.1]),
        (EarlyDropout(0.1, cutoff=2), [0.1, 0.1, 0, 0, 0]),
        (LateDropout(0.1, cutoff=0.4), [0, 0, 0.1, 0.1, 0.1]),
    ],
    ids=repr,
)
def test_values(schedule, expected):
    assert pickle.loads(pickle.dumps(schedule)).preview(5) == pytest.approx(expected)


def test_cosine_matches_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=9, eta_min=0.01)
    for value in Cosine(0.4, 0.01).preview(10):
        assert value == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Linear(-0.1, 0.5), "`start`"),
        (lambda: Linear(0, math.inf), "`end`"),
        (lambda: Linear(0, 1, over=2.5), "`over`"),
        (lambda: LateDropout(0.1, 0), "`cutoff`"),
        (lambda: Piecewise({}), "`points`"),
        (lambda: Piecewise({0.5: 0.1}), "whole number"),
        (lambda: as_schedule("linear"), "`schedule`"),
        (lambda: as_schedule(Linear), "`schedule`"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
