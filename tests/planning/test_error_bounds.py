"""A plan says when failed calls could change its choice, and only then."""

from itertools import product

import numpy as np
import polars as pl
import pytest

from thinkclock import plan
from thinkclock.planning.choose import worst_case

WARNING = "Errors could change the choice"
CLAIM = "beats every other budget"


def trials(results, attempts=1, **constant):
    """From {budget: "10e "}: a character for each attempt. It is right, wrong, an error or none."""
    rows = [
        {
            "task": index // attempts,
            "budget": budget,
            "correct": None if mark == "e" else mark == "1",
            "error": "429" if mark == "e" else None,
            "seconds": None if mark == "e" else 1.0,
            **constant,
        }
        for budget, marks in results.items()
        for index, mark in enumerate(marks)
        if mark != " "
    ]
    return pl.DataFrame(rows, infer_schema_length=None)


def text(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize(
    "options",
    [{}, {"deadline": "5s"}, {"deadline": "2s..9s", "latency": "10ms", "jitter": 0.3}],
    ids=["paused", "recorded", "modelled"],
)
def test_a_lead_that_comes_from_a_rivals_errors_is_not_trusted(options):
    result = plan(trials({64: "1" * 30 + "0" * 10, 128: "1" * 4 + "e" * 36}), **options)
    assert result.budget == 64
    assert f"{WARNING}: 36 of 80 trials ended in an error." in result.warnings[0]
    assert "64 could lose to 128" in result.warnings[0]
    assert result.best["ties"].to_list() == [[64, 128]]
    assert CLAIM not in text(result)
    assert "flat" not in text(result)


def test_it_warns_when_every_budget_has_the_same_share_of_errors():
    """Counting all errors as passes, or all as failures, would keep the same winner here."""
    result = plan(trials({64: "1" * 20 + "e" * 40, 128: "0" * 20 + "e" * 40}))
    assert WARNING in text(result)
    assert CLAIM not in text(result)


def test_it_warns_when_every_call_failed():
    result = plan(trials({64: "eee", 128: "eee"}), deadline="5s")
    assert "every call failed (429)" in text(result)
    assert WARNING not in text(result)


def test_a_few_errors_that_cannot_close_the_gap_change_nothing():
    result = plan(trials({0: "e" + "0" * 39, 64: "ee" + "1" * 38, 128: "ee" + "0" * 38}))
    assert result.warnings == []
    assert CLAIM in text(result)


def test_the_winners_own_errors_cannot_unseat_it():
    result = plan(trials({64: "1" * 20 + "e" * 20, 128: "0" * 40}))
    assert WARNING not in text(result)
    assert CLAIM in text(result)


def test_errors_that_only_make_a_lead_look_sure_give_a_tie_and_no_warning():
    result = plan(trials({64: "1" * 40, 128: "1" * 20 + "e" * 19 + "0"}))
    assert WARNING not in text(result)
    assert "The data cannot tell it from 128." in text(result)


def test_it_warns_exactly_when_some_outcome_of_the_errors_changes_the_choice():
    """Against an enumeration of the outcomes, with pass^2 of 2 attempts at 3 tasks."""

    def winner(right):
        return right.reshape(3, 3, 2).all(axis=2).sum(axis=1).argmax()

    rng = np.random.default_rng(0)
    seen = []
    for _ in range(60):
        marks = rng.choice(list("10e"), size=(3, 6), p=[0.6, 0.25, 0.15])
        right = marks == "1"
        winners = set()
        for outcome in product([False, True], repeat=int((marks == "e").sum())):
            right[marks == "e"] = outcome
            winners.add(winner(right))
        result = plan(trials(dict(zip((16, 32, 64), marks, strict=True)), attempts=2))
        seen.append(WARNING in text(result))
        assert seen[-1] == (len(winners) > 1), marks
    assert 10 < sum(seen) < 50


def test_budgets_with_no_task_in_common_are_bounded_too():
    result = plan(trials({64: "1" * 15 + "0" * 5, 128: " " * 20 + "e" * 20}))
    assert WARNING in text(result)
    assert CLAIM not in text(result)


def test_a_scenario_whose_own_choice_could_change_is_named():
    chat = trials({64: "1" * 40, 128: "0" * 40}, scenario="chat")
    search = trials({64: "1100", 128: "eeee"}, scenario="search")
    result = plan([chat, search])
    assert WARNING not in text(result)
    assert 'scenario "search" is in doubt' in text(result)


@pytest.mark.parametrize(("dropped_at_best", "could_win"), [(1.0, True), (0.25, False)])
def test_a_budget_that_was_dropped_for_its_errors_could_win(dropped_at_best, could_win):
    pass_k = np.array([[0.5, 0.0]] * 4 + [[0.5, np.nan]] * 20)
    upper_bound = pass_k.copy()
    upper_bound[:4, 1] = dropped_at_best
    worst = worst_case(pass_k, upper_bound, compared=np.array([True, False]), chosen=0)
    assert worst.wins.tolist() == [False, could_win]
    assert worst.ties.tolist() == [True, could_win]
