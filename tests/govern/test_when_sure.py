"""Probes from the measurement to the reply, against a server that replays traces."""

import asyncio
import json
import logging
import random
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import httpx2
import polars as pl
import pytest

import thinkclock
from tests.conftest import DATA
from tests.probe_tables import probe_rows
from tests.replayed import Recording, Replaying, Row, is_right, recordings_of
from tests.scripted import heard, in_virtual_time, serving
from thinkclock.core.budgets import BOXED_PREFIX, Budget, Ending
from thinkclock.core.chat import Request
from thinkclock.core.policy import FittedRule, Policy, Step
from thinkclock.core.probes import confidence_of
from thinkclock.formats.policies import read_policy
from thinkclock.formats.runs.folder import read_run
from thinkclock.formats.serve_config import ProxySettings
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.providers import ModelSpec
from thinkclock.proxy.app import ProxyApp
from thinkclock.proxy.backends import Backend

# Unsure at 100, too soon for a probe at 120, and sure at 200.
STEPS = {100: Row(False, 4, 0.4), 120: Row(False, 4, 0.99), 200: Row(True, 4, 0.95)}
TRACE = {"q": Recording({64: Row(False, 4), 1000: Row(True, 4)}, STEPS)}
REQUEST = Request.of_prompt("q")


def policy_of(ending=Ending.BRIEF):
    step = Step(0, Budget(2000, ending=ending), 0, 0, 4)
    return Policy((step,), brief_prefix=BOXED_PREFIX, frontier=(FittedRule(2000, 0.9, 1, 300),))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A plan, and the policy that it saves."""
    path = tmp_path_factory.mktemp("fitted") / "policy.json"
    table = pl.DataFrame(probe_rows(0, tasks=100), infer_schema_length=None)
    asked = {"deadline": "8s..30s", "latency": "10ms", "per_stream": "1ms", "capacity": 0.7}
    plan = thinkclock.plan(table, **asked)
    plan.save_policy(path)
    return plan.to_dict(), read_policy(path)


def test_a_sure_probe_is_the_answer_and_the_thinking_never_waited():
    server = Replaying(TRACE, chunk_tokens=1)
    governor = AsyncGovernor(server, policy_of())
    reply, chunks = in_virtual_time(heard(governor, REQUEST, 60))
    assert reply.answer == chunks[-1][0].text == BOXED_PREFIX + "right}"
    assert (reply.stopped_by, reply.confidence) == ("sure", pytest.approx(0.95))
    assert (reply.calls, reply.probes, reply.probe_tokens) == (3, 2, 8)
    assert reply.seconds == pytest.approx(2.05, abs=0.015)
    assert reply.output_tokens == reply.usage.output_tokens
    assert reply.output_tokens == pytest.approx(sum(server.written.values()), abs=1)


def test_under_a_full_ending_the_model_replies_from_the_probed_step():
    governor = AsyncGovernor(Replaying(TRACE, chunk_tokens=1), policy_of(Ending.FULL))
    reply = in_virtual_time(governor.ask(REQUEST, 60))
    assert (reply.answer, reply.stopped_by, reply.calls) == ("right}", "sure", 4)


def test_a_server_that_runs_one_call_at_a_time_still_answers():
    governor = AsyncGovernor(Replaying(TRACE, slots=1), policy_of())
    reply = in_virtual_time(governor.ask(REQUEST, 60))
    assert (is_right(reply.answer), reply.stopped_by) == (True, "model")


def test_a_server_with_no_logprobs_keeps_caps_alone(caplog):
    governor = AsyncGovernor(Replaying(TRACE, gives_logprobs=False), policy_of())

    async def several():
        return [await governor.ask(REQUEST, 60) for _ in range(5)]

    with caplog.at_level(logging.WARNING):
        replies = in_virtual_time(several())
    assert [reply.probes for reply in replies] == [2, 2, 2, 0, 0]
    assert caplog.text.count("no logprobs") == 1


@pytest.mark.parametrize("logprob", [float("nan"), None, 0.3])
def test_what_is_no_logarithm_of_a_probability_is_never_sure(logprob):
    assert confidence_of([-0.01, logprob], "stop") is None


def test_the_proxy_says_why_thinking_stopped_and_what_it_believes():
    with serving(Replaying(TRACE, 0.003).app()) as upstream:
        governor = AsyncGovernor(ModelSpec("vllm:m", f"{upstream}/v1").open(), policy_of())
        with serving(ProxyApp([Backend("m", governor)], ProxySettings())) as url:
            body = {"messages": list(REQUEST.messages)}
            reply = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()
            estimates = httpx2.get(f"{url}/health").json()["estimates"]
    account = reply["thinkclock"]
    assert (account["stopped_by"], is_right(reply["choices"][0]["message"]["content"])) == (
        "sure",
        True,
    )
    assert (
        reply["usage"]["completion_tokens"] == account["thinking_tokens"] + account["probe_tokens"]
    )
    assert estimates["rule"] == {"cap": 2000, "threshold": 0.9}
    assert estimates["calls_seen"] == 1


def test_what_is_served_is_what_was_fitted(fitted):
    _, policy = fitted
    recordings = recordings_of(probe_rows(0, tasks=100))
    server = Replaying(recordings, chunk_tokens=8)
    governor = AsyncGovernor(server, policy)

    async def every():
        asked = (governor.ask(Request.of_prompt(name), float("inf")) for name in recordings)
        return await asyncio.gather(*asked)

    replies = in_virtual_time(every())
    rule = policy.frontier[-1]
    assert fmean(is_right(reply.answer) for reply in replies) == pytest.approx(
        rule.success, abs=0.01
    )
    assert sum(server.written.values()) / len(replies) == pytest.approx(rule.mean_tokens, rel=0.03)


def under_load(policy, rate, count=400):
    """The replies to the fitted traces, which come at random moments."""
    recordings = recordings_of(probe_rows(0, tasks=100))
    names = islice(cycle(recordings), count)
    governor = AsyncGovernor(Replaying(recordings, 0.01, 0.001, chunk_tokens=32), policy)
    rng = random.Random(0)

    async def one(name, at_s, deadline_s):
        await asyncio.sleep(at_s)
        return await governor.ask(Request.of_prompt(name), deadline_s)

    async def every():
        asked = [one(name, rng.uniform(0, count / rate), rng.uniform(8, 30)) for name in names]
        return await asyncio.gather(*asked, return_exceptions=True)

    return [
        each for each in in_virtual_time(every()) if not isinstance(each, thinkclock.DeadlineError)
    ]


def success(replies, count=400):
    return sum(is_right(reply.answer) and not reply.late for reply in replies) / count


def test_the_planned_capacity_holds_and_the_cut_alone_falls_short_of_it(fitted):
    plan, policy = fitted
    rate = plan["capacity"][2]["requests_per_s"]
    served = under_load(policy, rate)
    assert success(served) == pytest.approx(0.7, abs=0.07)
    assert sum(not reply.late for reply in served) >= 0.95 * 400
    assert success(served) > success(under_load(replace(policy, frontier=()), rate)) + 0.05


def test_it_stops_sooner_as_requests_pile_up_and_not_when_idle(fitted):
    _, policy = fitted
    assert not any(reply.stopped_by == "load" for reply in under_load(policy, 0.01, 30))
    assert any(reply.stopped_by == "load" for reply in under_load(policy, 4))


@pytest.fixture
def measure_replayed(cli, write, monkeypatch):
    """Runs `measure` on a replaying server, which it returns with what the command said."""
    recordings = recordings_of(probe_rows(4, tasks=30, attempts=1))
    write("prompt,answer\n" + "".join(f"{name},right\n" for name in recordings), "tasks.csv")
    monkeypatch.setattr(asyncio, "run", in_virtual_time)

    def measure(flags, **fields):
        server = Replaying(recordings, **fields)
        monkeypatch.setattr(ModelSpec, "open", lambda _: server)
        words = "measure --model vllm:m --tasks tasks.csv --budgets 256,512,4096 --endings brief"
        words += " --attempts 1 --grader regex --answer-prefix { --out run"
        return server, cli(f"{words} {flags}")

    return measure


def test_a_runs_probes_are_a_frame_of_the_answers_that_a_served_rule_sees(measure_replayed):
    measure_replayed("")
    assert thinkclock.grade("run").probes.is_empty()
    measure_replayed("--probes")
    run = thinkclock.grade("run")
    assert set(run.probes["answer"]) == {"right", "wrong"}
    rules = {"knows": lambda probes: probes[-1].answer == "right"}
    replayed = thinkclock.plan(run, stop_rule=rules).own_rules
    assert replayed.equals(thinkclock.plan(run.probes, stop_rule=rules).own_rules)
    assert replayed["gain"][0] > 0


def test_probes_are_added_to_a_stored_run_without_thinking_again(measure_replayed, cli):
    measure_replayed("")
    trials = cli("plan run --json").json["rows"]
    assert "there are none" in cli("plan run --mean-tokens 600").words

    server, told = measure_replayed("--probes")
    assert server.written["thinking"] < 100, "only the check thinks"
    assert "as many tokens as the thinking" in told.words
    assert not measure_replayed("--probes")[0].written
    assert cli("plan run --json").json["rows"] == trials

    [best] = cli("plan run --mean-tokens 600 --json --save policy.json").json["best"]
    assert best["threshold"] >= 0.8
    assert json.loads(Path("policy.json").read_text())["brief_prefix"] == "{"
    timed = cli("plan run --deadline 9s --json --save policy.json").json["policy"]
    assert (len(timed["steps"]) > 1, timed["frontier"][-1]["success"]) == (True, 1)


def test_a_probed_run_that_gets_a_larger_budget_has_the_fit_of_one_that_always_had_it(
    measure_replayed,
):
    measure_replayed("--probes --out whole")
    measure_replayed("--probes --budgets 256,512")
    measure_replayed("--probes")
    whole, extended = (thinkclock.plan(run, mean_tokens=600) for run in ("whole", "run"))
    assert extended.table.equals(whole.table)


def test_stored_probes_and_a_stored_frontier_open():
    [probe] = read_run(DATA / "probes-v2").probes.values()
    assert (round(probe.facts.confidence, 2), probe.facts.verdict.extracted) == (0.72, "8")
    frontier = read_policy(DATA / "policy-v2-frontier.json").frontier
    assert frontier[-1] == FittedRule(4096, 0.9, 0.84, 1800)


def test_a_dry_run_bounds_the_probes_too(measure_replayed):
    [without] = measure_replayed("--dry-run --json")[1].json["rows"]
    [bound] = measure_replayed("--dry-run --json --probes")[1].json["rows"]
    server, _ = measure_replayed("--probes --no-check")
    assert without["calls"] < server.calls <= bound["calls"]


def test_the_check_tells_of_a_server_with_no_logprobs(measure_replayed, cli):
    _, told = measure_replayed("--probes", gives_logprobs=False)
    assert (told.code, "gives no logprobs" in told.words) == (0, True)
    assert cli("plan run --json").json["stopping"] is None
