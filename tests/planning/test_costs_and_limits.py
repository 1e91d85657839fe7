"""Costs, percentiles and constrained choices, beside plain sums."""

import json
import math
import random
from fractions import Fraction
from statistics import NormalDist, fmean

import polars as pl
import pytest

import thinkclock
from thinkclock.formats.policies import read_policy

PRICES = {"a": (1.0, 4.0, 0.25), "b": (3.0, 9.0, 3.0)}
BUDGETS = (0, 50, 200)
SEEDS = range(15)


def random_trials(seed, models="ab", tasks=12):
    """Tasks with unequal numbers of attempts, and coarse times, so that many are equal."""
    rng = random.Random(seed)
    rows = []
    for model in models:
        for budget in BUDGETS:
            for task in range(tasks):
                for attempt in range(rng.randint(1, 3)):
                    thinking = rng.randint(budget // 2, budget)
                    prompt = rng.randint(20, 400)
                    first_answer_s = round(0.1 + thinking * rng.uniform(0.005, 0.03), 1)
                    row = {
                        "model": model,
                        "task": task,
                        "budget": budget,
                        "attempt": attempt,
                        "correct": rng.random() < 0.3 + budget / 350,
                        "prompt_tokens": prompt,
                        "cached_tokens": rng.randint(0, prompt),
                        "thinking_tokens": thinking,
                        "output_tokens": thinking + rng.randint(1, 90),
                        "first_answer_seconds": first_answer_s,
                        "seconds": round(first_answer_s + rng.uniform(0, 2), 1),
                    }
                    rows.append(row)
    return rows


def dollars(trial):
    price_in, price_out, price_cached = PRICES[trial["model"]]
    fresh = trial["prompt_tokens"] - trial["cached_tokens"]
    reading = fresh * price_in + trial["cached_tokens"] * price_cached
    return (reading + trial["output_tokens"] * price_out) / 1e6


def task_mean(trials, value):
    """The mean over tasks of each task's mean, with no rounding."""
    tasks = {trial["task"] for trial in trials}
    by_task = [[Fraction(value(t)) for t in trials if t["task"] == task] for task in tasks]
    return sum(sum(values) / len(values) for values in by_task) / len(tasks)


def percentile(trials, time_of, share):
    def share_within(limit):
        return task_mean(trials, lambda trial: time_of(trial) <= limit)

    return next(limit for limit in sorted(map(time_of, trials)) if share_within(limit) >= share)


def of_arm(trials, model, budget):
    return [trial for trial in trials if (trial["model"], trial["budget"]) == (model, budget)]


def plan(trials, **arguments):
    models = {trial["model"] for trial in trials}
    price = {model: PRICES[model] for model in models}
    return thinkclock.plan(pl.DataFrame(trials), price=price, k=1, **arguments)


@pytest.mark.parametrize("seed", SEEDS[:4])
@pytest.mark.parametrize(
    ("arguments", "time_of"),
    [
        ({}, lambda t: t["seconds"]),
        ({"clock": "token:64"}, lambda t: t["output_tokens"] / 64),
        ({"deadline_for": "first-answer"}, lambda t: t["first_answer_seconds"]),
        (
            {"deadline_for": "first-answer", "clock": "token:64"},
            lambda t: t["thinking_tokens"] / 64,
        ),
        (
            {"deadline_for": "first-answer", "latency": "15.625ms", "first_token": "250ms"},
            lambda t: 0.25 + t["thinking_tokens"] / 64,
        ),
    ],
)
def test_each_row_agrees_with_plain_sums(seed, arguments, time_of):
    trials = random_trials(seed)
    rows = plan(trials, deadline="2.5s", **arguments).to_dict()["rows"]
    assert len(rows) == 6
    for row in rows:
        own = of_arm(trials, row["model"], row["budget"])
        passes = task_mean(own, lambda t: t["correct"] and time_of(t) <= 2.5)
        expected = {
            "pass_1": passes,
            "on_time": task_mean(own, lambda t: time_of(t) <= 2.5),
            "p50_seconds": percentile(own, time_of, Fraction(1, 2)),
            "p95_seconds": percentile(own, time_of, Fraction(19, 20)),
            "mean_cost": task_mean(own, dollars),
            "cost_per_success": task_mean(own, dollars) / passes if passes else None,
            "mean_seconds": task_mean(own, lambda t: t["seconds"]),
        }
        assert {key: row[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_constrained_choice_and_the_frontier_are_those_of_a_search(seed):
    rng = random.Random(seed)
    trials = random_trials(seed)
    on_time = rng.choice([0.5, 0.75, 0.95, 1])
    max_cost = rng.choice([0.0002, 0.0006, 0.0012, 0.01])
    result = plan(trials, deadline="2.5s", on_time=on_time, max_cost=max_cost)
    rows = result.to_dict()["rows"]

    scores = {}
    counts = []
    for row in rows:
        own = of_arm(trials, row["model"], row["budget"])
        score = task_mean(own, lambda t: t["correct"] and t["seconds"] <= 2.5)
        is_prompt = task_mean(own, lambda t: t["seconds"] <= 2.5) >= Fraction(str(on_time))
        if is_prompt and task_mean(own, dollars) <= max_cost:
            scores[row["model"], row["budget"]] = score
        counts.append((-score, row["mean_cost"], row["p95_seconds"]))

    assert {(row["model"], row["budget"]) for row in rows if row["qualifies"]} == set(scores)
    assert result.met == bool(scores)
    if scores:
        assert scores[result.model, result.budget] == max(scores.values())
    else:
        assert result.budget is None
    beaten = [
        any(other != own and all(map(lambda a, b: a <= b, other, own)) for other in counts)
        for own in counts
    ]
    assert [row["dominated"] for row in rows] == beaten


@pytest.mark.parametrize("seed", SEEDS)
def test_a_saved_policy_keeps_the_limits_at_every_time_left(seed, tmp_path):
    trials = random_trials(seed, models="a", tasks=30)
    max_cost = [0.0006, 0.01][seed % 2]
    plan(trials, deadline="6s", on_time=0.9, max_cost=max_cost).save_policy(tmp_path / "p.json")
    policy = read_policy(tmp_path / "p.json")
    assert len(policy.steps) > 1
    for tenths in range(1, 90):
        deadline_s = tenths / 10

        def share_on_time(budget, deadline_s=deadline_s):
            return task_mean(of_arm(trials, "a", budget), lambda t: t["seconds"] <= deadline_s)

        affordable = [b for b in BUDGETS if task_mean(of_arm(trials, "a", b), dollars) <= max_cost]
        budget = policy.step(deadline_s).budget.tokens
        assert budget in affordable
        if max(map(share_on_time, affordable)) >= Fraction(9, 10):
            assert share_on_time(budget) >= Fraction(9, 10)


def test_percentiles_under_jitter_agree_with_a_closed_form_and_with_sampling():
    modelled = {"deadline": "5s", "latency": "10ms", "jitter": 0.4}
    [row] = thinkclock.simulate("saturating:192", budgets=[200], **modelled).to_dict()["rows"]
    assert row["p50_seconds"] == pytest.approx(2)
    assert row["p95_seconds"] == pytest.approx(2 * math.exp(0.4 * NormalDist().inv_cdf(0.95)))

    tokens = [20, 100, 400]
    trials = pl.DataFrame({"task": [1, 2, 3], "correct": True, "output_tokens": tokens})
    [row] = thinkclock.plan(trials, **modelled).to_dict()["rows"]
    rng = random.Random(0)
    times_s = [0.01 * count * rng.lognormvariate(0, 0.4) for count in tokens * 20_000]
    assert fmean(each <= row["p95_seconds"] for each in times_s) == pytest.approx(0.95, abs=0.004)


def test_simulate_finds_the_largest_budget_that_keeps_the_promise():
    # 95% of deadlines from 2 to 12 s are at least 2.5 s, which is 125 tokens.
    result = thinkclock.simulate("saturating:192", deadline="2s..12s", latency="20ms", on_time=0.95)
    assert result.budget == 125


def test_under_jitter_a_policy_steps_up_just_when_the_promise_allows(tmp_path):
    rows = [
        {"task": task, "budget": budget, "correct": task < solved, "output_tokens": budget + 10}
        for budget, solved in [(0, 4), (100, 8), (400, 18)]
        for task in range(20)
    ]
    result = thinkclock.plan(
        pl.DataFrame(rows), deadline=7, latency="10ms", jitter=0.3, on_time=0.95
    )
    result.save_policy(tmp_path / "p.json")
    slow = math.exp(0.3 * NormalDist().inv_cdf(0.95))
    starts_s = [step.from_s for step in read_policy(tmp_path / "p.json").steps]
    assert starts_s == pytest.approx([0, 1.1 * slow, 4.1 * slow], rel=1e-5)
    # At 7 s it takes the best fixed budget, so the two are scored alike.
    assert result.to_dict()["policy_gain"]["gain"] == pytest.approx(0, abs=1e-12)


def test_a_quick_failure_keeps_no_promise_and_a_reply_that_never_came_has_no_percentile(cli, write):
    path = write("task,correct,error,seconds\na,1,,0.5\nb,,overloaded,0.1\n")
    [row] = json.loads(cli("plan --deadline 1s --on-time 0.95 --json", path).out)["rows"]
    assert (row["on_time"], row["p50_seconds"], row["p95_seconds"]) == (0.5, 0.5, None)
    assert not row["qualifies"]


def test_a_policy_goes_by_the_costs_that_the_plan_shows(tmp_path):
    # The expensive task has too few attempts to be scored.
    costs = [0.001] * 6 + [0.05] * 2
    trials = pl.DataFrame({"task": list("aaabbbcc"), "budget": 64, "correct": True, "cost": costs})
    result = thinkclock.plan(trials, deadline=5, latency="1ms", k=3, max_cost=0.005)
    result.save_policy(tmp_path / "p.json")
    assert read_policy(tmp_path / "p.json").steps[0].budget.tokens == result.budget == 64


@pytest.mark.parametrize(("unknown", "mean"), [(1, 0.01), (2, None)])
def test_a_mean_cost_may_lack_a_tenth_of_its_trials(unknown, mean):
    costs = [0.01] * (10 - unknown) + [None] * unknown
    trials = pl.DataFrame({"task": range(10), "correct": True, "cost": costs})
    assert thinkclock.plan(trials).table["mean_cost"][0] == pytest.approx(mean)


def test_every_cause_of_failure_still_fits_in_one_table(cli, write):
    outcomes = ["1,1,,1", "1,1,,9", "0,1,,1", "0,0,,1", ",,lost,1"]
    rows = (
        f"{n % 2},{budget},{outcomes[n % 5]}\n" for budget in (8, "unlimited") for n in range(10)
    )
    path = write("task,budget,correct,answered,error,seconds\n" + "".join(rows))
    lines = cli("plan --deadline 5s", path).out.splitlines()
    [header] = [line for line in lines if "pass@3" in line]
    assert header.split()[-3:] == ["late", "answer", "error"]
    assert max(map(len, lines)) <= 80


HEADER = "task,budget,correct,seconds,prompt_tokens,output_tokens\n"
TWO_BUDGETS = HEADER + "a,0,0,3,900,10\nb,0,1,1,900,10\na,64,1,1,9000,70\nb,64,1,1,9000,70\n"


@pytest.mark.parametrize(
    ("flags", "cause", "nearest"),
    [
        ("--deadline 0.5s --on-time 0.9", "The on-time limit binds", 64),  # it takes 1 s, not 3
        ("--deadline 2s --max-cost 0.0001", "the cheapest costs $0.00091", 0),
        ("--deadline 2s --max-cost 0.008 --on-time 1", "The limits bind together", 64),
    ],
)
def test_if_nothing_qualifies_it_says_what_binds_and_saves_no_policy(
    cli, write, flags, cause, nearest
):
    path = write(TWO_BUDGETS)
    outcome = cli(f"plan --price 1,1 --save p.json {flags}", path)
    assert outcome.code == 1
    assert cause in outcome.words
    assert f"The nearest is {nearest}," in outcome.words
    assert not path.with_name("p.json").exists()
    [best] = json.loads(cli(f"plan --price 1,1 --json {flags}", path).out)["best"]
    assert (best["budget"], best["nearest"]["budget"]) == (None, nearest)


@pytest.mark.parametrize(("tasks", "is_in_doubt"), [(20, True), (200, False)])
def test_a_limit_that_is_met_only_within_sampling_error_is_warned_of(tasks, is_in_doubt):
    costs = [0.001, 0.007] * (tasks // 2)
    trials = pl.DataFrame({"task": range(tasks), "correct": True, "seconds": 1, "cost": costs})
    warnings = " ".join(thinkclock.plan(trials, deadline=2, on_time=0.95, max_cost=0.005).warnings)
    assert ("on-time limit only within sampling error" in warnings) == is_in_doubt
    assert ("cost limit only within sampling error" in warnings) == is_in_doubt


def test_unknown_tokens_give_an_unknown_cost_and_never_qualify(cli, write):
    path = write(HEADER + "a,0,0,1,100,10\na,64,1,1,,70\na,128,1,1,100,\na,256,1,99,100,0\n")
    document = cli("plan --price 1,1 --max-cost 1 --json", path).json
    assert [row["mean_cost"] for row in document["rows"]] == [0.00011, None, None, None]
    assert document["best"][0]["budget"] == 0
    assert "The cost of 3 of 4 trials is unknown" in " ".join(document["warnings"])
    assert cli("plan --price 0,1 --json", path).json["rows"][1]["mean_cost"] == 0.00007


def test_a_trials_own_cost_is_kept_and_a_column_of_words_refuses_nothing(cli, write):
    own = write(
        "task,correct,cost,prompt_tokens,output_tokens\na,1,$0.50,1,1\nb,1,,500000,500000\n"
    )
    assert cli("plan --price 1,2 --json", own).json["rows"][0]["mean_cost"] == 1
    document = cli("plan --json", write("task,correct,cost\na,1,0.5\nb,1,high\n")).json
    assert document["rows"][0]["mean_cost"] is None
    assert 'row 3: "cost" is "high"' in document["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--price=-1,4", "--price 1.25,10"),
        ("--price 4", "--price 1.25,10"),
        ("--price nan,4", "--price 1.25,10"),
        ("--price 0.1,4,1", "in that order"),
        ("--price 1,4 --price 2,4", "twice"),
        ("--price gpt=1,4", "give only the figures"),
        ("--deadline 1s --on-time 95", "--on-time 0.95"),
        ("--on-time 0.9", "--deadline 5s"),
        ("--max-cost 0.1", "--price 1.25,10"),
        ("--max-cost=-1", "--max-cost 0.005"),
        ("--deadline-for first", "first-answer"),
        ("--deadline 1s --deadline-for first-answer", '"first_answer_seconds"'),
    ],
)
def test_a_mistake_gets_a_message_that_says_what_to_type(cli, write, flags, remedy):
    outcome = cli(f"plan {flags}", write(TWO_BUDGETS))
    assert outcome.code == 2
    assert remedy in outcome.words
