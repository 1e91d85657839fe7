from itertools import combinations
from math import prod
from statistics import fmean

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinkclock
from thinkclock.planning.estimators import pass_all


def only_row(correct, seconds=None, **options):
    frame = pl.DataFrame({"task": "a", "correct": correct, "seconds": seconds or 1})
    return thinkclock.plan(frame, **options).to_dict()["rows"][0]


@pytest.mark.parametrize(
    ("deadline", "redraw", "expected"),
    [("5s", False, 1 / 6), ("2s..12s", False, 13 / 60), ("2s..12s", True, 37 / 200)],
)
def test_worked_example(deadline, redraw, expected):
    row = only_row([1, 1, 0, 1], [3, 5, 6, 9], k=2, deadline=deadline, redraw_deadlines=redraw)
    assert row["pass_k"] == pytest.approx(expected)


def test_two_passes_in_four_attempts():
    row = only_row([1, 0, 1, 0], k=2)
    assert (row["pass_k"], row["pass_at_k"]) == pytest.approx((1 / 6, 5 / 6))


def test_one_attempt_has_no_pass_2():
    with pytest.raises(thinkclock.InputError, match=r"pass\^2 is not available.*2 attempts"):
        only_row([1], k=2)


attempts = st.lists(st.tuples(st.booleans(), st.integers(0, 14)), min_size=3, max_size=7)


@given(st.lists(attempts, min_size=1, max_size=5), st.integers(1, 3), st.booleans())
def test_estimates_equal_enumeration_with_uneven_attempts(tasks, k, redraw):
    # Whole charges against 2-12 s: ten equally likely midpoints stand for the whole range.
    deadlines = np.arange(2.5, 12)

    def chances(subset):
        wins = [[right and t <= deadline for deadline in deadlines] for right, t in subset]
        if redraw:
            return prod(map(fmean, wins)), 1 - prod(1 - fmean(each) for each in wins)
        return np.all(wins, axis=0).mean(), np.any(wins, axis=0).mean()

    expected = np.mean([np.mean([chances(s) for s in combinations(t, k)], 0) for t in tasks], 0)
    rows = [(i, *trial) for i, task in enumerate(tasks) for trial in task]
    frame = pl.DataFrame(rows, ["task", "correct", "seconds"], orient="row")
    result = thinkclock.plan(frame, deadline="2s..12s", k=k, redraw_deadlines=redraw)
    row = result.to_dict()["rows"][0]
    assert [row["pass_k"], row["pass_at_k"]] == pytest.approx(expected, abs=1e-12)
    assert row["pass_1"] + row["wrong"] + row["late"] == pytest.approx(1)


@pytest.mark.parametrize("independent", [False, True])
def test_many_attempts_do_not_overflow(independent):
    chance = np.ones((1, 3000))
    chance[0, 0] = 0
    assert pass_all(chance, 1000, independent=independent) == pytest.approx(2 / 3)


@pytest.mark.parametrize("redraw", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_jitter_agrees_with_sampling(redraw, shared):
    rng, size, tokens = np.random.default_rng(0), 400_000, np.array([150, 300])
    deadline = rng.uniform(2, 12, (size, 2 if redraw else 1))
    on_time = 0.02 * tokens * rng.lognormal(0, 0.5, (size, 1 if shared else 2)) <= deadline
    frame = pl.DataFrame({"task": "a", "correct": True, "output_tokens": tokens})
    options = {"jitter": 0.5, "shared_jitter": shared, "redraw_deadlines": redraw}
    row = thinkclock.plan(frame, deadline="2s..12s", latency="20ms", **options).to_dict()["rows"][0]
    assert row["pass_k"] == pytest.approx(on_time.all(axis=1).mean(), abs=0.003)
    assert row["pass_at_k"] == pytest.approx(on_time.any(axis=1).mean(), abs=0.003)
