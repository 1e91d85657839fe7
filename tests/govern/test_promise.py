"""The on-time promise: that it holds under noise, and that the governor says why when it cannot."""

import asyncio
import json
import math
import random
from contextlib import aclosing, suppress
from dataclasses import replace

import polars as pl
import pytest

import thinkclock
from tests import noisy
from tests.conftest import DATA
from tests.noisy import NOISES, Noise, NoisyServer, arrivals, calm_policy, score, through
from tests.scripted import Direct, Script, in_virtual_time, spend_cpu
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.policy import Step
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.promise import Cause, Promise
from thinkclock.models.protocol import Control

REQUEST = Request.of_prompt("need 10 say 7")


def served(noise, control, policy, requests, *, on_time=None, deadlines_s=noisy.DEADLINES_S):
    # Only a cut needs to see the thinking come.
    server = NoisyServer(noise, control, 32 if control.hangs_up else 10**6)
    governor = AsyncGovernor(server, policy, on_time=on_time)
    traffic = arrivals(noise, requests, seed=1, deadlines_s=deadlines_s)
    return in_virtual_time(score(server, traffic, through(governor)))


async def send(governor, count, deadline_s, *, every_s, scenario=None):
    """The replies to evenly spaced requests; None where there was none."""

    async def one(number):
        await asyncio.sleep(number * every_s)
        with suppress(thinkclock.DeadlineError):
            return await governor.ask(REQUEST, deadline_s, scenario)

    return await asyncio.gather(*map(one, range(count)))


def share_on_time(replies):
    return sum(reply is not None and not reply.late for reply in replies) / len(replies)


def codes(caplog):
    return [record.notice["code"] for record in caplog.records if hasattr(record, "notice")]


@pytest.mark.parametrize("control", Control)
@pytest.mark.parametrize("name", ["answers", "stalls", "bursts", "all"])
def test_the_default_promise_holds_under_noise_and_the_model_still_thinks(name, control):
    noise = NOISES[name]
    # The requests of a burst miss together, so it takes more of them to show a rate.
    result = served(noise, control, calm_policy(control), 600 if noise.burst == 1 else 1600)
    assert result.missed <= 1.5 * 0.05
    assert result.right > (0.35 if noise.burst == 1 else 0.2)  # with no thinking, none is right


def test_a_promise_is_spent_where_a_wider_margin_would_cost_a_whole_label():
    strict, loose = (
        served(NOISES["calm"], Control.EFFORT, calm_policy(Control.EFFORT), 600, on_time=on_time)
        for on_time in (0.99, 0.95)
    )
    assert loose.right > strict.right + 0.05


def plan_for(noise, **limits):
    """A plan for 8 s, on trials whose times are drawn as the noisy server's are."""
    rng = random.Random(0)
    rows = []
    for task in range(2000):
        needed = rng.lognormvariate(math.log(200), 0.8)
        answer = math.ceil(noisy.ANSWER_TOKENS * rng.lognormvariate(0, noise.answer_sigma))
        wait_s = noisy.FIRST_TOKEN_S * rng.lognormvariate(0, noise.first_token_sigma)
        for budget in (0, 128, 192, 256, 352):
            thinking = min(budget, round(1.5 * needed))
            row = {"task": task, "budget": budget, "correct": thinking >= needed}
            row |= {"thinking_tokens": thinking, "output_tokens": thinking + answer}
            rows.append(row | {"seconds": wait_s + (thinking + answer) * noisy.TOKEN_S})
    return thinkclock.plan(pl.DataFrame(rows), deadline="8s", **limits)


@pytest.mark.parametrize("name", ["answers", "first tokens"])
def test_a_policy_that_was_planned_for_99_percent_is_served_so(name):
    planned = plan_for(NOISES[name], on_time=0.99)
    result = served(NOISES[name], Control.CUT, planned.policy, 1500, deadlines_s=(8, 8))
    assert result.missed <= 0.015
    assert result.right > 0.4


def test_a_policy_stores_its_promise_as_the_sample_of_that_version_does(tmp_path):
    plan_for(NOISES["answers"], on_time=0.99).save_policy(tmp_path / "policy.json")
    document = json.loads((tmp_path / "policy.json").read_text())
    assert (document["version"], document["on_time"]) == (3, 0.99)
    assert read_policy(tmp_path / "policy.json").steps == read_policy(DATA / "policy-v3.json").steps
    assert read_policy(DATA / "policy-v3.json").on_time == 0.99


@pytest.mark.parametrize(("fields", "budget"), [({}, 128), ({"version": 3, "on_time": 0.9}, 32)])
def test_a_step_that_a_promise_has_ruled_out_is_not_aimed_at(policy, fields, budget):
    script = Script(length=10**6, token_s=0.01)
    governor = AsyncGovernor(Direct(script), read_policy(policy({0: 32, 5: 128}, **fields)))
    assert in_virtual_time(governor.ask(REQUEST, 4)).thinking_tokens == budget


@pytest.mark.parametrize(
    ("own", "stored", "promised"), [(None, None, 0.95), (None, 0.9, 0.9), (0.99, 0.9, 0.99)]
)
def test_the_users_promise_comes_before_the_policys(policy, own, stored, promised):
    rules = read_policy(policy({0: 8}, version=3, on_time=stored))
    assert AsyncGovernor(Direct(Script()), rules, on_time=own).promise.on_time == promised


def test_a_promise_that_is_written_as_a_percentage_gets_a_hint(policy, script):
    with pytest.raises(thinkclock.InputError, match="for 99% of replies, use `on_time=0"):
        thinkclock.Governor("vllm:m", policy({0: 8}), base_url=script.url, on_time=99)


@pytest.mark.parametrize(
    ("noise", "deadline_s"),
    [(Noise(first_token_sigma=0.3), 2), (Noise(burst=32), 8), (Noise(restarts=True), 8)],
    ids=["jitter", "bursts", "restart"],
)
def test_a_budget_that_is_sent_keeps_a_margin(noise, deadline_s):
    policy = replace(calm_policy(Control.BUDGET), steps=(Step(0, Budget(400), 0, 0),))
    deadlines_s = (deadline_s, deadline_s)
    result = served(noise, Control.BUDGET, policy, 2000, on_time=0.99, deadlines_s=deadlines_s)
    assert result.missed <= 0.015


def test_a_request_to_an_idle_server_does_not_wait_for_a_burst(policy):
    script = Script(first_s=0.1, length=0)
    governor = AsyncGovernor(Direct(script, (Control.EFFORT,)), read_policy(policy({0: "low"})))
    replies = in_virtual_time(send(governor, 5, 10, every_s=1))
    assert [reply.seconds for reply in replies] == pytest.approx([0.1] * 5)


def test_one_scenarios_misses_do_not_widen_anothers_margin(policy):
    script = Script(length=10**6, token_s=0.01)
    governor = AsyncGovernor(Direct(script), read_policy(policy({0: "unlimited"})))

    async def story():
        before = await send(governor, 20, 3, every_s=4, scenario="short")
        lengths = random.Random(0)
        script.answer = lambda *_: "word " * lengths.choice([1, 1, 1, 150])
        long = await send(governor, 40, 3, every_s=5, scenario="long")
        script.answer = lambda *_: "7"
        after = await send(governor, 1, 3, every_s=4, scenario="short")
        return [replies[-1].thinking_tokens for replies in (before, long, after)]

    before, long, after = in_virtual_time(story())
    assert after == pytest.approx(before, abs=2)
    assert long < before - 140


@pytest.mark.parametrize(
    ("cause", "script", "slots"),
    [
        (Cause.ANSWERS, Script(token_s=0.01, answer=lambda *_: "word " * 300), None),
        (Cause.SERVER, Script(token_s=0.01, first_s=5), None),
        (Cause.QUEUE, Script(token_s=0.01, answer=lambda *_: "word " * 60), 1),
    ],
)
def test_a_promise_that_no_thinking_would_break_too_is_said_to_be_broken(
    policy, caplog, cause, script, slots
):
    governor = AsyncGovernor(Direct(script), read_policy(policy({0: 50})), slots=slots)
    in_virtual_time(send(governor, 60, 2, every_s=0.2))
    assert governor.promise.broken_by is cause
    assert codes(caplog).count(f"promise_broken_by_{cause}") == 1


@pytest.mark.parametrize("on_time", [0.95, 0.99])
def test_misses_at_the_promised_rate_seldom_raise_the_alarm_and_thrice_as_many_do(on_time):
    def share_of_time_broken(miss_rate):
        rng = random.Random(0)
        promise = Promise(on_time)
        broken = 0
        for _ in range(20_000):
            promise.count(None, Cause.SERVER if rng.random() < miss_rate else None, steers=False)
            broken += promise.broken_by is not None
        return broken / 20_000

    assert share_of_time_broken(1 - on_time) < 0.02
    assert share_of_time_broken(3 * (1 - on_time)) > 0.9


def test_impossible_deadlines_are_not_held_against_the_promise(policy):
    governor = AsyncGovernor(Direct(Script(token_s=0.01)), read_policy(policy({0: 50})))
    assert in_virtual_time(send(governor, 60, 0.001, every_s=1)) == [None] * 60
    assert governor.promise.record()["recent_requests"] == 0


def test_nor_do_they_make_it_forget_a_slow_server(policy):
    model = Direct(Script(length=10**6, token_s=0.06), (Control.BUDGET,))
    governor = AsyncGovernor(model, read_policy(policy({0: 200}, speed={"latency_s": 0.02})))

    async def story():
        await send(governor, 10, 4, every_s=5)
        await send(governor, 30, 0.001, every_s=1)
        return await send(governor, 5, 4, every_s=5)

    assert share_on_time(in_virtual_time(story())) == 1


def test_callers_that_give_up_at_the_deadline_do_not_hide_the_misses(policy):
    lengths = random.Random(0)
    script = Script(length=10**6, token_s=0.01, answer=lambda *_: "7")
    rules = read_policy(policy({0: "unlimited"}, speed={"latency_s": 0.01}))
    governor = AsyncGovernor(Direct(script), rules)

    async def timeouts():
        await send(governor, 30, 2, every_s=3)
        script.answer = lambda *_: "word " * lengths.choice([3, 60])
        asking = (asyncio.wait_for(governor.ask(REQUEST, 2), 2.01) for _ in range(120))
        ends = [await asyncio.gather(each, return_exceptions=True) for each in asking]
        return sum(isinstance(end, TimeoutError) for [end] in ends)

    count = in_virtual_time(timeouts())
    assert 0 < count <= 1.5 * 0.05 * 120
    assert governor.promise.recent_on_time <= 1 - count / 150


def test_the_lag_of_a_busy_spell_is_not_held_against_a_later_request(policy):
    rules = read_policy(policy({0: 50}, speed={"latency_s": 0.01}))
    governor = AsyncGovernor(Direct(Script(length=10**6, token_s=0.01)), rules)

    async def story():
        asking = asyncio.create_task(governor.ask(REQUEST, 5))
        while not asking.done():
            spend_cpu(0.045)
            await asyncio.sleep(0)
        await asyncio.sleep(60)
        return await send(governor, 1, 0.4, every_s=0)

    assert share_on_time(in_virtual_time(story())) == 1


class Costly(Direct):
    """A script each of whose tokens takes this process some CPU."""

    cpu_s = 0.0002

    async def stream(self, call):
        async with aclosing(super().stream(call)) as events:
            async for event in events:
                spend_cpu(self.cpu_s)
                yield event


def test_a_governor_that_is_short_of_cpu_sheds_thinking_and_stays_on_time(policy):
    """Its core handles 500 tokens a second, and thinking to each deadline would bring 4,000."""
    model = Costly(Script(length=10**6, token_s=0.02))
    model.cpu_s = 0.002
    speed = {"latency_s": 0.02}
    governor = AsyncGovernor(model, read_policy(policy({0: "unlimited"}, speed=speed)))
    replies = in_virtual_time(send(governor, 600, 4, every_s=0.05))
    assert share_on_time(replies) >= 0.95
    assert "load" in {reply.stopped_by for reply in replies if reply}


def test_and_blames_its_own_cpu_if_the_answers_alone_are_too_much_for_that(policy, caplog):
    model = Costly(Script(token_s=0.02, answer=lambda *_: "word " * 40))
    model.cpu_s = 0.002
    speed = {"latency_s": 0.02}
    governor = AsyncGovernor(model, read_policy(policy({0: 50}, speed=speed)))
    in_virtual_time(send(governor, 300, 4, every_s=0.02))
    assert "promise_broken_by_cpu" in codes(caplog)


def test_a_hedge_starts_in_time_under_a_policy_whose_steps_state_no_times(policy):
    script = Script(first_s=0.3, length=10**6)
    script.token_s = lambda counts: 0.01 if counts["answer"] else 1
    steps = {0: "none", 1: "high"}
    rules = read_policy(policy(steps, speed={"latency_s": 0.01, "first_token_s": 0.3}))
    governor = AsyncGovernor(Direct(script, (Control.EFFORT,)), rules, hedge=True)
    reply = in_virtual_time(governor.ask(REQUEST, 3))
    assert (reply.fallback, reply.late) == (True, False)
