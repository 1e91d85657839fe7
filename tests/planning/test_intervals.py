from math import prod

import numpy as np
import pytest

from thinkclock.planning.estimators import indistinguishable, interval, out_of_bag, pass_all


@pytest.mark.parametrize("tasks", [20, 50, 200])
@pytest.mark.parametrize(("a", "b"), [(0.2, 5), (1, 3), (0.3, 0.3), (2, 2), (5, 0.2), (30, 0.2)])
@pytest.mark.parametrize("attempts", [3, 8])
def test_intervals_cover_the_truth(tasks, a, b, attempts):
    rng, runs = np.random.default_rng(1), 2000
    truth = prod((a + i) / (a + b + i) for i in range(3))  # the third moment of Beta(a, b)
    right = rng.random((runs * tasks, attempts)) < rng.beta(a, b, (runs * tasks, 1))
    scores = pass_all(right.astype(float), 3, independent=False).reshape(runs, tasks)
    assert np.mean([low <= truth <= high for low, high in map(interval, scores)]) >= 0.93


def test_an_interval_has_width_when_every_task_agrees():
    assert interval(np.zeros(20))[1] > 0.1
    assert interval(np.ones(20))[0] < 0.9


def test_the_tied_set_holds_the_true_best_and_drops_the_worst():
    rng, truth = np.random.default_rng(2), np.array([0.1, 0.45, 0.5, 0.48, 0.45])
    sweeps = (rng.random((1000, 50, 5)) < truth).astype(float)
    kept = np.mean([indistinguishable(s, s.mean(axis=0).argmax()) for s in sweeps], axis=0)
    assert kept[2] >= 0.946
    assert kept[0] < 0.05


def test_the_estimate_for_new_tasks_removes_the_winners_luck():
    sweeps = (np.random.default_rng(3).random((200, 50, 8)) < 0.5).astype(float)
    assert sweeps.mean(axis=1).max(axis=1).mean() > 0.58
    assert np.mean([out_of_bag(s, 100, 0) for s in sweeps]) == pytest.approx(0.5, abs=0.015)
