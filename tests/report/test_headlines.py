"""What the first screen says: limits, scenarios, loads, failures, and what a policy is worth."""

import json
import random
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import thinkclock
from tests.conftest import DATA
from tests.probe_tables import probe_rows
from thinkclock.api.demo import TRIALS
from thinkclock.planning import study
from thinkclock.planning.estimators import sign_flip_p
from thinkclock.planning.simulator import Simulator


def opening(result):
    """The headline and the paragraph that follows it, each on one line."""
    return [" ".join(each.split()) for each in repr(result).split("\n\n")[:2]]


def table(columns, rows):
    return pl.DataFrame(list(rows), columns.split(), orient="row")


SHORT_OR_RIGHT = table(
    "task budget correct output_tokens",
    ((t, n, n > 50 or t == 0, n) for t in range(4) for n in (50, 400)),
)


def test_the_share_right_and_on_time_leads_and_pass_k_follows():
    headline, _ = opening(thinkclock.plan(TRIALS, deadline="8s", latency="20ms"))
    assert headline.index("74.2% are right and on time") < headline.index("pass^3 is 60.0%")


def test_a_budget_that_is_right_more_often_than_the_steadiest_is_named():
    rows = [(t, 1, t < 2) for t in range(4) for _ in range(3)]
    rows += [(t, 2, attempt > 0) for t in range(4) for attempt in range(3)]
    headline, details = opening(thinkclock.plan(table("task budget correct", rows)))
    assert headline.startswith("Use a budget of 1 tokens: 50.0% are right")
    assert "In single attempts 2 does better, at 66.7%" in details


def test_the_public_traces_get_one_rule_with_its_own_cost_saving_and_capacity(public):
    files = sorted(public.glob("probes_governor_qwen3-8b_*"))
    server = {"deadline": "20s..120s", "latency": "10ms", "per_stream": "0.25ms"}
    result = thinkclock.plan(files, capacity=0.75, **server)
    headline, details = opening(result)
    assert (result.budget, result.threshold) == (6208, 0.9)
    assert "above 0.9, or 6,208 tokens" in headline
    assert "1.88 requests a second" in headline
    assert "for 2,107 tokens a request. That is 61% fewer" in details
    assert "Expect about" not in details  # the folds would choose other rules
    assert result.policy.frontier[-1].mean_tokens > 2107  # an idle server still thinks longer


def test_a_capacity_that_no_rule_reaches_is_said_first():
    probes = pl.DataFrame(probe_rows(0, tasks=5), infer_schema_length=None)
    result = thinkclock.plan(probes, capacity=0.9, deadline=1, latency="10ms", per_stream="1ms")
    assert opening(result)[0].startswith("No rule gets 90% right and on time within 1 s")


def test_a_budget_that_reaches_no_capacity_says_so_and_still_has_its_policy():
    server = {"deadline": "1s", "latency": "10ms", "per_stream": "1ms"}
    result = thinkclock.plan(SHORT_OR_RIGHT, capacity=0.9, **server)
    assert "No budget reaches that share, at any load." in opening(result)[0]
    assert result.met


def test_a_capacity_that_no_rule_reaches_is_not_met_and_saves_no_policy(cli):
    pl.DataFrame(probe_rows(0, tasks=5), infer_schema_length=None).write_csv("data.csv")
    server = {"deadline": "1s", "latency": "10ms", "per_stream": "1ms"}
    result = thinkclock.plan("data.csv", capacity=0.9, **server)
    assert not result.met
    with pytest.raises(thinkclock.InputError, match=r"No policy can be saved.* at any load"):
        result.save_policy("policy.json")
    told = cli(
        "plan data.csv --capacity 0.9 --deadline 1s --latency 10ms --per-stream 1ms --save p.json"
    )
    assert (told.code, Path("p.json").exists()) == (1, False)
    assert "--capacity" in told.err
    assert thinkclock.plan("data.csv", capacity=0.2, **server | {"deadline": "60s"}).met


def run(server, rate, token_ms, **settings):
    """A line of vllm bench serve."""
    times = {
        f"{kind}_{time}_ms": token_ms for kind in ("mean", "median") for time in ("ttft", "tpot")
    }
    sizes = {"completed": 10, "total_output_tokens": 1000, "output_throughput": 100 * rate}
    rates = {"request_rate": rate, "request_throughput": rate}
    return json.dumps({"backend": server} | settings | times | sizes | rates)


def plan_on(write, runs, capacity=0.5):
    speed = write("\n".join(runs), "speeds.jsonl")
    return thinkclock.plan(SHORT_OR_RIGHT, deadline="5s", speed=speed, capacity=capacity)


def test_each_server_has_the_capacity_of_its_own_budget(write, tmp_path):
    servers = {
        "zed": [run("zed", 4, 5), run("zed", 20, 10)],
        "alp": [run("alp", 4, 20), run("alp", 20, 50)],
    }
    result = plan_on(write, [*servers["zed"], *servers["alp"]], capacity=0.2)
    headline, _ = opening(result)
    found = result.to_dict()["capacity_by_server"]
    assert [each["server"] for each in found] == ["zed", "alp"]
    assert result.to_dict()["best_capacity"] == found[0]["best_capacity"]
    for each, budget in zip(found, (400, 50), strict=True):
        alone = plan_on(write, servers[each["server"]], capacity=0.2)
        assert (alone.budget, alone.to_dict()["best_capacity"]) == (budget, each["best_capacity"])
        said = headline.partition(f"one {each['server']} server carries ")[2]
        assert said.partition(" requests a second at ")[2].startswith(str(budget))
    result.save_report(tmp_path / "report.html")
    assert "Capacity on alp" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("servers", [["zed"], ["zed", "alp"]])
def test_a_label_for_each_run_names_no_server(write, servers):
    loads = [(server, rate, 4 + rate / 4) for server in servers for rate in (4, 20)]
    labelled = plan_on(write, [run(*load, label=f"rate{load[1]}") for load in loads])
    plain = plan_on(write, [run(*load) for load in loads])
    assert opening(labelled)[0] == opening(plain)[0]


def test_a_label_that_groups_several_loads_names_a_server(write):
    runs = [run("vllm", rate, 4 + rate / 4, label=name) for name in "ab" for rate in (4, 20)]
    found = plan_on(write, runs).to_dict()["capacity_by_server"]
    assert [each["server"] for each in found] == ["a", "b"]


def test_loads_are_given_in_the_users_own_requests_for_each_server(write):
    runs = [run("zed", 4, 5), run("zed", 20, 10), run("alp", 4, 5), run("alp", 20, 50)]
    result = plan_on(write, runs)
    headline, _ = opening(result)
    # Replies of 400 tokens are four times the benchmark's; those of 50 still need their prefill.
    assert result.best["requests_per_s"].to_list() == [1, 5, 1, 20]
    assert "on zed is 400 at 1 of your requests a second" in headline
    assert "400 at 5 of your requests" in headline
    assert "on alp is 400 at 1 of your requests" in headline
    assert "one zed server carries" in headline
    assert "replies had 100 tokens" in " ".join(result.to_dict()["notes"])


@pytest.mark.parametrize("clock", ["wall", "wall,token:100"])
def test_a_limit_that_rules_out_all_that_works_is_named_with_its_cost(clock):
    rows = [(t, 0, False, 1, 100) for t in range(10)]
    rows += [(t, 64, t < 3, 1 + t, 100 + 100 * t) for t in range(10)]
    trials = table("task budget correct seconds output_tokens", rows)
    headline, details = opening(thinkclock.plan(trials, deadline="5s", on_time=0.9, clock=clock))
    assert headline.startswith("No budget works")
    assert "(90% on time)" in headline
    assert "64 would reach 30.0% right and on time, but it is on time for 50.0%" in details


def priced_plan(**flags):
    """Budgets of 256 and 1024, of which the better costs too much."""
    rows = ((t, n, t < 7 or n > 256, n / 256, n) for t in range(10) for n in (256, 1024))
    trials = table("task budget correct seconds output_tokens", rows)
    return thinkclock.plan(trials, deadline="5s", price="0,10", max_cost=0.005, **flags)


def test_the_recommended_budgets_figures_come_before_what_a_limit_costs():
    _, details = opening(priced_plan())
    assert details.startswith("It is on time for 100.0% of requests. Half of its replies end")
    assert details.endswith(
        "Without the limits, 1024 would reach 100.0% right and on time, but it costs $0.0102 a "
        "request."
    )


def test_a_requirement_names_the_cost_limit_that_puts_it_out_of_reach():
    [requirement] = priced_plan(require=0.8).to_dict()["requirements"]
    assert "would reach it at $0.005 a request" in requirement["advice"]
    assert "Without `max_cost`, 1024 would then reach 100.0%" in requirement["advice"]


def test_simulate_finds_what_its_limit_costs_however_far_away_that_is():
    question = {"deadline": "0s..12s", "latency": "20ms"}
    free = thinkclock.simulate("saturating:192", **question).budget
    headline, details = opening(thinkclock.simulate("saturating:192", on_time=0.99, **question))
    assert "(99% on time)" in headline
    assert f"Without the limits, {free} would reach" in details


def test_an_average_over_unlike_scenarios_says_so():
    rows = ((name, t, name == "easy" and t < 9) for name in ("easy", "x", "y") for t in range(10))
    _, details = opening(thinkclock.plan(table("scenario task correct", rows)))
    assert 'from 90.0% on "easy" to 0.0% on "x", "y"' in details


# Policies


@pytest.mark.parametrize("rows", ["a,1,0,1\nb,1,0,1", "a,1,1,9\nb,1,1,9"], ids=["wrong", "late"])
def test_no_policy_is_saved_when_nothing_passed(cli, write, rows, caplog):
    trials = write(f"task,budget,correct,seconds\n{rows}\n")
    told = cli("plan --deadline 5s --save policy.json", trials)
    assert (told.code, Path("policy.json").exists()) == (1, False)
    assert "No policy was saved" in told.err
    assert len(thinkclock.plan(trials, deadline="5s").policy.steps) == 1
    assert "no evidence for this policy" in caplog.text


def test_steps_that_lose_on_held_out_tasks_give_way_to_the_headlines_budget():
    rng = np.random.default_rng(0)
    losses = 0
    for _ in range(8):
        rows = ((t % 3, t, b, bool(rng.random() < 0.5), b / 100) for t in range(30) for b in (1, 2))
        trials = table("scenario task budget correct seconds", rows)
        result = thinkclock.plan(trials, deadline="5s").with_policy()
        lost = result.to_dict()["policy_gain"]["gain"] < -1e-9
        assert ("its steps are dropped" in " ".join(repr(result).split())) == lost
        assert (not result.policy.scenarios) == lost
        if lost:
            assert [step.budget.value for step in result.policy.steps] == [result.budget]
        losses += lost
    assert 0 < losses < 8


def test_steps_that_lose_give_way_to_the_budget_that_beat_them_and_not_the_steadiest():
    rng = random.Random(5)
    rows = []
    for task, _ in product(range(40), range(3)):
        rows.append((task, 0, task % 10 < 4, 1.0))
        rows.append((task, 128, rng.random() < 0.65, 1.5))
        rows.append((task, 512, rng.random() < 0.68, rng.uniform(2, 4)))
    trials = table("task budget correct seconds", rows)
    result = thinkclock.plan(trials, deadline="2s..40s").with_policy()
    most_often_right = result.table.sort("pass_1")["budget"][-1]
    assert (result.budget, int(most_often_right)) == (0, 128)
    assert [step.budget.value for step in result.policy.steps] == [128]
    assert result.to_dict()["policy_gain"]["fixed_budget"] == 128
    assert "the policy is that budget alone: 128." in " ".join(repr(result).split())
    assert "gives 128, and not the recommended 0" in result.warnings[0]


def test_a_scenarios_steps_have_its_own_times_and_saving_says_where_they_depart(cli):
    rows = [(name, t, 0, t < 10, 0.5) for name in ("chat", "batch") for t in range(40)]
    rows += [("chat", t, 512, t < 36, 1.5 if t < 37 else 4.0) for t in range(40)]
    rows += [("batch", t, 512, t < 36, 5.0) for t in range(40)]
    table("scenario task budget correct seconds", rows).write_csv("trials.csv")
    command = "plan trials.csv --deadline chat=2s --deadline batch=20s --save policy.json"
    told = cli(f"{command} --on-time 0.95")
    scenarios = json.loads(Path("policy.json").read_text())["scenarios"]
    times = {name: (each[-1]["typical_s"], each[-1]["slow_s"]) for name, each in scenarios.items()}
    assert times == {"chat": (1.5, 1.5), "batch": (5, 5)}
    assert 'in policy.json gives 0 for "chat", and not the recommended 512' in told.words
    assert "not the recommended" not in cli(command).words


@pytest.mark.parametrize(("differing", "is_clear"), [(4, False), (6, True)])
def test_a_few_differing_tasks_are_not_called_significant(differing, is_clear):
    rows = ((t, b, t >= differing or b == 2, b) for t in range(30) for b in (1, 2))
    trials = table("task budget correct seconds", rows)
    _, details = opening(thinkclock.plan(trials))
    assert ("more than chance would" in details) == is_clear
    gain = thinkclock.plan(trials, deadline="1s..3s").with_policy().to_dict()["policy_gain"]
    assert gain["gain"] > 0
    assert (gain["low"] > 0) == is_clear


def test_the_exact_test_counts_every_choice_of_signs():
    rng = np.random.default_rng(0)
    for _ in range(20):
        thirds = rng.integers(-2, 4, size=8)
        sums = [np.dot(signs, thirds) for signs in product((-1, 1), repeat=8)]
        assert sign_flip_p(thirds / 3) == pytest.approx(np.mean(sums >= thirds.sum()))


@pytest.mark.parametrize(("deadline", "gain"), [("1s..11s", 0.2), ("6s..11s", None), ("8s", None)])
def test_it_says_what_choosing_the_model_by_deadline_would_gain(deadline, gain):
    """Between 1 and 5 s, which is 40% of 1 to 11 s, only the small model answers, half rightly."""
    rows = [("small", t, 0, t % 2 == 0, 1) for t in range(40)]
    rows += [("large", t, 0, True, 5) for t in range(40)]
    result = thinkclock.plan(table("model task budget correct seconds", rows), deadline=deadline)
    found = [each["figures"] for each in result.notices if each["code"] == "best_model_by_deadline"]
    assert len(found) == (gain is not None)
    for figures in found:
        assert figures["models"] == ["small below 5 s", "large from 5 s"]
        assert (figures["model"], figures["points"]) == ("large", pytest.approx(100 * gain))


# Episodes


def episodes(rows):
    return table("played_clock task budget correct error", rows)


def test_a_run_of_nothing_but_errors_leads_with_the_message():
    result = thinkclock.plan(
        episodes(("wall", t, b, None, "401: bad key") for t in "ab" for b in (0, 8))
    )
    assert "401: bad key" in opening(result)[0]
    assert "the choice" not in " ".join(result.warnings)


def test_a_clock_with_nothing_but_errors_is_not_blamed(tmp_path):
    rows = [("paused", t, b, b > 0, None) for t in "ab" for b in (0, 8)]
    rows += [("token:5", t, b, None, "no usage") for t in "ab" for b in (0, 8)]
    result = thinkclock.plan(episodes(rows))
    headline, _ = opening(result)
    assert headline.startswith("Every episode under token:5 ended in an error. The first error: no")
    assert "Use a budget of 8 tokens" in headline
    result.save_report(tmp_path / "report.html")
    assert "hardest" not in (tmp_path / "report.html").read_text()


def test_the_hardest_clock_is_that_with_the_lowest_average(tmp_path):
    rows = [("paused", t, 0, True, None) for t in "ab"]
    rows += [("wall", t, b, t == "a", None) for t in "ab" for b in (0, 8, 16)]
    thinkclock.plan(episodes(rows)).save_report(tmp_path / "report.html")
    assert "Under wall, the hardest clock" in (tmp_path / "report.html").read_text()


def test_only_the_episodes_of_the_clock_that_was_asked_for_are_counted_and_listed(tmp_path):
    thinkclock.plan(DATA / "episodes-v1", clock="paused").save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "4 episodes of" in page
    assert "any (4)" in page


def test_no_cause_is_given_that_was_never_recorded():
    words = repr(thinkclock.plan(DATA / "episodes-v1"))
    assert "cause not recorded" in words
    assert "wrong" not in words
    assert "late" not in words


def test_the_studys_deadlines_are_not_called_observed():
    deadlines = study.question(study.WALLS).deadlines
    assert str(deadlines).startswith("2,000 generated deadlines")
    assert "generated" in str(deadlines.scaled(2))


def test_a_report_searches_once_for_the_deadline_that_each_clock_needs(monkeypatch, tmp_path):
    solved = []
    solve = Simulator.solve
    monkeypatch.setattr(Simulator, "solve", lambda *given: solved.append(1) or solve(*given))
    flags = {"deadline": "1s", "clock": "token:100", "require": 0.15}
    result = thinkclock.simulate("overthinking:192,512", **flags)
    before = len(solved)
    result.save_report(tmp_path / "report.html")
    assert len(solved) - before < 40  # a search at each of 10 deadlines would take about 200
