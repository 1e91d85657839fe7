"""For random small inputs and flags, the headline beside a replay of what it recommends."""

import math
import random
import re
from itertools import combinations, pairwise, product
from statistics import fmean

import polars as pl
import pytest

import thinkclock
from tests.planning.test_stopping import walk
from tests.probe_tables import probe_rows
from tests.replayed import recordings_of

TOKEN_S = 0.01
PER_STREAM_S = 0.002
SERVER = {"latency": "10ms", "per_stream": "2ms"}
LOADS = [0.01 * 1.02**step for step in range(698)]
"""Numbers of other streams, up to the 10,000 that the planner tries."""
LOAD_STEP = 1.04
"""The planner's loads are almost this far apart, so its capacity may be that much too low."""


def headline_of(result):
    return " ".join(repr(result).split("\n\n")[0].split())


def figure(pattern, headline):
    return float(re.search(pattern, headline)[1].replace(",", ""))


def is_printed_as(rate, pattern, headline):
    return figure(pattern, headline) == pytest.approx(100 * rate, abs=0.0501)


def under_load(reply_within, deadline_s, others):
    """The arrival rate, success and tokens beside other streams, by Little's law."""
    token_s = TOKEN_S + PER_STREAM_S * others
    success, tokens = reply_within(deadline_s / token_s)
    return others / (tokens * token_s), success, tokens


def assert_is_capacity(printed, found, reply_within, deadline_s, target):
    """The reported load gives the reported rate and keeps the target, and no other does better."""
    loads = (under_load(reply_within, deadline_s, others) for others in LOADS)
    most = max((rate for rate, success, _ in loads if success >= target - 1e-9), default=0)
    assert most <= found["requests_per_s"] * LOAD_STEP
    assert printed == pytest.approx(found["requests_per_s"], rel=0.005)
    if found["setting"] is not None:
        rate, success, tokens = under_load(reply_within, deadline_s, found["streams"])
        assert (found["requests_per_s"], found["mean_tokens"]) == pytest.approx((rate, tokens))
        assert success >= target - 1e-9


def uncut(tasks):
    """Replies as (right, tokens), by task. A late one fails, and its caller hangs up."""

    def reply_within(allowed):
        success = fmean(fmean(right and n <= allowed for right, n in task) for task in tasks)
        return success, fmean(fmean(min(n, allowed) for _, n in task) for task in tasks)

    return reply_within


# Budgets


def random_trials(rng):
    """For each model and budget, each task's replies. Tasks differ in their number of attempts."""
    attempts = [rng.randint(2, 4) for _ in range(rng.randint(3, 7))]
    trials = {}
    for model, budget in product("ab"[: rng.randint(1, 2)], rng.sample([40, 100, 200, 400], 3)):
        skill = rng.uniform(0.2, 0.6) + budget / 1000
        trials[model, budget] = [
            [(rng.random() < skill, rng.randint(budget // 2, budget)) for _ in range(count)]
            for count in attempts
        ]
    return trials


def replay(tasks, deadlines_s, k):
    """One budget's figures, over every deadline and every k attempts at each task."""

    def mean(holds, size):
        return fmean(
            fmean(
                all(holds(right, n * TOKEN_S <= deadline_s + 1e-9) for right, n in replies)
                for deadline_s, replies in product(deadlines_s, combinations(task, size))
            )
            for task in tasks
        )

    return {
        "pass_1": mean(lambda right, on_time: right and on_time, 1),
        "pass_k": mean(lambda right, on_time: right and on_time, k),
        "on_time": mean(lambda _, on_time: on_time, 1),
        "mean_cost": fmean(fmean(n for _, n in task) for task in tasks) * 10 / 1e6,
    }


@pytest.mark.parametrize("seed", range(40))
def test_a_budgets_headline_is_what_a_replay_of_that_budget_gives(seed, write):
    rng = random.Random(seed)
    trials = random_trials(rng)
    rows = [
        (model, budget, task, right, tokens)
        for (model, budget), tasks in trials.items()
        for task, replies in enumerate(tasks)
        for right, tokens in replies
    ]
    table = pl.DataFrame(
        rows, ["model", "budget", "task", "correct", "output_tokens"], orient="row"
    )
    deadlines_s = [rng.choice([0.6, 1.5, 2.5, 5]) for _ in range(rng.choice([1, 1, 3]))]
    flags = {
        "deadline": write("deadline\n" + "".join(f"{each}s\n" for each in deadlines_s)),
        "k": rng.randint(1, 2),
        "on_time": rng.choice([None, None, 0.6, 0.9]),
        "max_cost": rng.choice([None, None, 0.0002, 0.001, 0.002]),
        "latency": "10ms",
    }
    if len(deadlines_s) == 1:
        flags |= SERVER | {"deadline": deadlines_s[0], "capacity": rng.choice([0.2, 0.4, 0.6])}
    result = thinkclock.plan(table, price="0,10", **flags)
    headline = headline_of(result)
    document = result.to_dict()

    replayed = {arm: replay(tasks, deadlines_s, flags["k"]) for arm, tasks in trials.items()}
    within = {
        arm: own
        for arm, own in replayed.items()
        if own["on_time"] >= (flags["on_time"] or 0) - 1e-9
        and own["mean_cost"] <= (flags["max_cost"] or math.inf) + 1e-15
    }
    for row in document["rows"]:
        arm = row["model"], row["budget"]
        assert {name: row[name] for name in replayed[arm]} == pytest.approx(replayed[arm])
        assert row["qualifies"] == (arm in within)
    assert ("% on time" in headline.replace("and on time", "")) == bool(flags["on_time"])
    assert (" a request)" in headline) == bool(flags["max_cost"])
    if not any(own["pass_k"] for own in within.values()):
        assert headline.startswith("No budget")
        return

    model, budget = re.match(r"Use (?:(\w) at|a budget of) (\d+)", headline).groups()
    chosen = (model or "a", int(budget))
    own = within[chosen]
    assert chosen == (result.model, result.budget)
    assert own["pass_k"] == pytest.approx(max(each["pass_k"] for each in within.values()))
    assert is_printed_as(own["pass_1"], r": ([\d.]+)% are right and on time", headline)
    assert flags["k"] == 1 or is_printed_as(own["pass_k"], r"pass\^2 is ([\d.]+)%", headline)
    cost = figure(r"A request costs \$([\d.]+\d)", " ".join(repr(result).split()))
    assert cost == pytest.approx(own["mean_cost"], rel=0.005)
    if "capacity" in flags:
        printed = figure(r"carries ([\d.e+]+?)\+? requests", headline)
        reply_within = uncut(trials[chosen])
        assert_is_capacity(
            printed, document["best_capacity"], reply_within, *deadlines_s, flags["capacity"]
        )


# Stop rules


def walked(recordings, cap, threshold):
    """A rule's success and mean tokens."""
    right, tokens, _ = zip(*(walk(each, cap, threshold) for each in recordings), strict=True)
    return fmean(right), fmean(tokens)


def cut_in_time(recordings, caps, threshold):
    """A rule that is also cut to leave 8 tokens for the answer, between the caps on either side."""
    points = [(cap + 8, *walked(recordings, cap, threshold)) for cap in caps]

    def reply_within(allowed):
        if allowed < points[0][0]:
            return 0, allowed
        for (start, *below), (end, *above) in pairwise(points):
            if allowed < end:
                share = (allowed - start) / (end - start)
                return [low + share * (high - low) for low, high in zip(below, above, strict=True)]
        return points[-1][1:]

    return reply_within


@pytest.mark.parametrize("seed", range(18))
def test_a_stop_rules_headline_is_what_a_walk_under_that_rule_gives(seed):
    rng = random.Random(seed)
    rows = probe_rows(seed, tasks=rng.randint(8, 24), attempts=1, informative=seed % 4 > 0)
    recordings = list(recordings_of(rows).values())
    flags = {"mean_tokens": rng.choice([None, 500, 800])}
    if seed % 3:
        flags |= SERVER | {"deadline": rng.choice([8, 30]), "capacity": rng.choice([0.3, 0.5])}
    result = thinkclock.plan(pl.DataFrame(rows, infer_schema_length=None), **flags)
    headline = headline_of(result)
    opening = " ".join(repr(result).split())
    document = result.to_dict()

    pattern = r"(?:a cap of|a confidence above ([\d.]+), or) ([\d,]+) tokens"
    threshold, cap = re.search(pattern, headline).groups()
    threshold, cap = threshold and float(threshold), int(cap.replace(",", ""))
    success, tokens = walked(recordings, cap, threshold)
    assert (cap, threshold) == (result.budget, result.threshold)
    assert is_printed_as(success, r"([\d.]+)% are right \(", opening)
    assert figure(r"\), for ([\d,]+) tokens", opening) == pytest.approx(tokens, abs=0.501)
    assert tokens <= (flags["mean_tokens"] or math.inf)
    assert ("within a mean of" in headline) == bool(flags["mean_tokens"])

    for row in document["rows"]:
        own = walked(recordings, row["budget"], row["threshold"])
        assert (row["replayed_success"], row["replayed_mean_tokens"]) == pytest.approx(own)
        assert "capacity" in flags or not row["qualifies"] or own[0] <= success + 1e-9
    if "capacity" not in flags:
        return
    found = document["best_capacity"]
    caps = [each["budget"] for each in document["stopping"]["fixed"] if each["budget"] <= cap]
    reply_within = cut_in_time(recordings, caps, threshold)
    is_reached = headline.startswith("Stop thinking at")
    if is_reached and "in time for the deadline" not in headline:
        reply_within = uncut([[walk(each, cap, None)[:2]] for each in recordings])
    printed = figure(r"carries ([\d.e+]+?)\+? requests", headline) if is_reached else 0
    assert_is_capacity(printed, found, reply_within, flags["deadline"], flags["capacity"])
    # Thinking with no cap is shown as a baseline, even where it is over the limit.
    rivals = [
        each for each in document["capacity"] if each["way"] != "cut" or not flags["mean_tokens"]
    ]
    assert found["requests_per_s"] == max(each["requests_per_s"] for each in rivals)
