import json

import numpy as np
import polars as pl
import pytest

import thinkclock
from tests.conftest import DATA
from thinkclock.formats.policies import policy_of, read_policy


def fitted(trials, tmp_path, **flags):
    result = thinkclock.plan(trials, **flags)
    result.save_policy(tmp_path / "policy.json")
    return read_policy(tmp_path / "policy.json"), result.to_dict()["policy_gain"]


def sweep(right, tasks=400):
    rows = [(task, b, right(task, b), b / 100) for task in range(tasks) for b in (100, 200, 400)]
    return pl.DataFrame(rows, ["task", "budget", "correct", "seconds"], orient="row")


def test_the_steps_and_the_gain_match_a_calculation_by_hand(tmp_path):
    """Right 25, 50 and 100% of the time in 1, 2 and 4 s, with deadlines of 0 to 5 s."""
    policy, gain = fitted(sweep(lambda task, b: task % 4 < b / 100), tmp_path, deadline="0s..5s")
    assert [policy.step(left_s).budget.value for left_s in (0.1, 1.99, 2, 3.99, 4, 60)] == [
        100,
        100,
        200,
        200,
        400,
        400,
    ]
    assert gain["policy"] == pytest.approx((0.25 * 1 + 0.5 * 2 + 1 * 1) / 5)
    assert gain["fixed"] == pytest.approx(0.5 * 3 / 5)


def test_noise_earns_nothing_on_tasks_that_were_held_out(tmp_path):
    rng = np.random.default_rng(0)
    noise = (sweep(lambda *_: bool(rng.random() < 0.5), tasks=20) for _ in range(40))
    rates = [fitted(trials, tmp_path, deadline="9s")[1]["policy"] for trials in noise]
    assert np.mean(rates) == pytest.approx(0.5, abs=0.05)  # on its own tasks it would score 0.59


def test_the_prototypes_data_gains_about_what_it_predicted(smollm2, tmp_path):
    policy, gain = fitted(smollm2, tmp_path, deadline="2s..6s")
    assert gain["low"] < 0.063 < gain["high"]
    assert policy.step(60, "short").budget < policy.step(60, "long").budget
    assert policy.step(4, "unheard of") == policy.step(4)


def test_a_policy_of_format_version_1_opens():
    policy = read_policy(DATA / "policy-v1.json")
    assert [policy.step(60, name).budget.value for name in ("short", "long")] == [96, 160]


@pytest.mark.parametrize(
    ("steps", "fields", "phrase"),
    [
        ({0: 1}, {"version": 4}, "upgrade"),
        ({2: 1, 1: 2}, {}, "rising order"),
        ({0: -1}, {}, "budget"),
    ],
)
def test_a_bad_policy_is_refused(policy, steps, fields, phrase):
    with pytest.raises(thinkclock.InputError, match=phrase):
        read_policy(policy(steps, **fields))


def test_the_gain_counts_a_scenarios_own_steps_beside_tasks_with_no_scenario(tmp_path):
    """Only 100 tokens are right in the scenario, and only 400 outside it."""
    short = sweep(lambda _, b: b == 100, tasks=40).with_columns(scenario=pl.lit("short"))
    others = sweep(lambda _, b: b == 400, tasks=80)
    _, gain = fitted([short, others], tmp_path, deadline="10s")
    assert gain["policy"] == 1


def test_a_policy_may_be_given_as_itself_a_plan_a_path_or_a_dict(tmp_path):
    result = thinkclock.plan(sweep(lambda task, b: task % 4 < b / 100), deadline="0s..5s")
    path = tmp_path / "policy.json"
    result.save_policy(path)
    saved = read_policy(path)
    assert isinstance(saved, thinkclock.Policy)
    for given in (saved, result, path, str(path), json.loads(path.read_text())):
        assert policy_of(given) == saved


@pytest.mark.parametrize(
    "given", [3, None, [], {}, {"steps": 3}, {"steps": [], 1: 2}, {"steps": [], "version": 9}]
)
def test_what_is_no_policy_is_refused_by_the_settings_name(given):
    with pytest.raises(thinkclock.InputError, match="`policy`"):
        policy_of(given)


def test_no_call_changes_what_a_plan_shows(tmp_path):
    result = thinkclock.plan(sweep(lambda task, b: task % 4 < b / 100), deadline="0s..5s")
    before = repr(result)
    shown = result.with_policy()
    result.save_policy(tmp_path / "policy.json")
    assert repr(result) == before
    assert "the policy's pass^1 is 45.0%" in " ".join(repr(shown).split())
    assert "policy's" not in before
    assert policy_of(shown.to_dict()["policy"]) == result.policy


def test_no_policy_is_fitted_until_one_is_asked_for(monkeypatch):
    monkeypatch.setattr("thinkclock.api.results.plan.Fit", None)
    result = thinkclock.plan(sweep(lambda *_: True), deadline="5s")
    assert repr(result)
    assert result.to_dict()["policy"] is None
    with pytest.raises(TypeError):
        result.with_policy()
