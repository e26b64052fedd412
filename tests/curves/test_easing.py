"""The policy finds out by trial when less would be better."""

import pytest

from overfit_lightning.curves.adaptive import Adaptive, Controller, Feedback


def steer(cost, epochs=60):
    """A run with a wide gap, whose loss follows what the policy's share costs or brings."""
    controller, val, shares = Controller(), 1.0, []
    for epoch in range(epochs):
        val += 0.3 * (1 + cost * controller.share - val)
        train = 0.3 if epoch else val
        controller.update(Adaptive(), Feedback(1, val, train, None, train, 0.0))
        shares.append((controller.share, controller.share_of_moves))
    return controller, shares


def test_a_wide_gap_does_not_keep_a_harmful_remedy_in_force():
    controller, shares = steer(cost=0.3)
    assert controller.easing.kept >= 2
    assert max(share for share, _ in shares[-20:]) < 0.4
    assert controller.has_dropped_moves
    assert shares[-1][1] == 0


def test_a_helpful_remedy_comes_back_after_each_trial():
    controller, shares = steer(cost=-0.3)
    assert (controller.easing.kept, controller.easing.tried > 2) == (0, True)
    assert max(share for share, _ in shares[-12:]) > 0.75


@pytest.mark.parametrize(("left", "share"), [(0.5, 1), (0.1, 0.5), (0.02, 0.1), (0, 1)])
def test_all_fades_towards_a_planned_end(left, share):
    controller = Controller()
    controller.update(Adaptive(), Feedback(1, 1.0, 1.0, None, 1.0, 0.0, left=left))
    assert controller.share == pytest.approx(share)
