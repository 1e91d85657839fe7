import asyncio
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import thinkclock
from tests.scripted import Direct, Script, eventually, in_virtual_time
from thinkclock.core.chat import Request
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Control

PROMPT = [{"role": "user", "content": "need 40 say 7"}]


@pytest.fixture
def governed(policy):
    """A script at 10 ms a token, and its governor."""

    def governed(steps, control=Control.CUT, least_budget=1, fallback=False, **fields):
        script = Script(**{"length": 10**6, "first_s": 0.02, "token_s": 0.01} | fields)
        model = Direct(script, (control,), least_budget)
        return script, AsyncGovernor(model, read_policy(policy(steps)), hedge=fallback)

    return governed


def ask(governor, *deadlines_s, **fields):
    """The reply to each deadline in turn, in virtual time; None where there was none."""

    async def one(deadline_s):
        with suppress(thinkclock.DeadlineError):
            return await governor.ask(Request(PROMPT, **fields), deadline_s)

    async def each():
        return [await one(deadline_s) for deadline_s in deadlines_s]

    return in_virtual_time(each())


def test_endless_thinking_that_slows_midway_is_closed_in_time_and_kept(governed):
    script, governor = governed({0: "unlimited"})
    script.token_s = lambda _: 0.02 if script.generated > 150 else 0.01
    [reply] = ask(governor, 3)
    assert (reply.answer, reply.forced, reply.late, reply.calls) == ("7", True, False, 2)
    assert 2.7 < reply.seconds <= 3
    assert script.requests[1].thought == reply.thinking
    assert (reply.output_tokens, governor.miss_rate) == (script.generated, 0)


def test_thinking_that_ends_by_itself_is_not_forced(governed):
    [reply] = ask(governed({0: 500}, length=50)[1], 3)
    assert (reply.answer, reply.forced, reply.calls, reply.thinking_tokens) == ("7", False, 1, 50)


def test_the_budget_follows_the_time_left(governed):
    _, governor = governed({0: 0, 0.5: 30, 2: 150}, Control.BUDGET)
    assert [reply.budget for reply in ask(governor, 0.3, 1, 9)] == [0, 30, 150]


@pytest.mark.parametrize(
    ("deadline_s", "max_tokens", "least", "most"),
    [(99, 2000, 1024, 1999), (3, None, 0, 0), (99, 1024, 0, 0)],
)
def test_a_servers_least_budget_and_the_callers_limit_both_hold(
    governed, deadline_s, max_tokens, least, most
):
    script, governor = governed({0: 4096}, Control.BUDGET, least_budget=1024)
    [reply] = ask(governor, deadline_s, max_tokens=max_tokens)
    [sent] = script.requests
    assert least <= sent.budget.tokens <= most
    assert (sent.request.max_tokens, reply.finish, reply.late) == (max_tokens, "stop", False)


def test_the_callers_limit_covers_both_calls_of_a_cut(governed):
    _, governor = governed({0: "unlimited"}, answer=lambda *_: "word " * 500)
    assert ask(governor, 99, max_tokens=100)[0].output_tokens == 100


# A handover takes its speed from its second call, and test_handover.py has it under noise.
@pytest.mark.parametrize("control", [Control.CUT, Control.BUDGET, Control.EFFORT])
def test_it_recovers_within_20_requests_when_the_speed_halves(governed, control, caplog):
    steps = (
        {0: "low", 0.45: "medium", 1.05: "high"}
        if control is Control.EFFORT
        else {0: 10, 0.45: 40, 1.05: 100}
    )
    script, governor = governed(steps, control)
    before = ask(governor, *[1.3] * 100)  # so that the promise has room for a few misses
    assert all(reply.thinking_tokens == 100 and not reply.late for reply in before)
    script.token_s = 0.02
    with caplog.at_level(logging.WARNING):
        replies = ask(governor, *[1.3] * 60)
    assert all(reply.answer == "7" and not reply.late for reply in replies[20:])
    assert caplog.text.count("drifted") == 1
    script.token_s = 0.01
    assert ask(governor, *[1.3] * 10)[-1].thinking_tokens == 100


def test_a_cheaper_call_stands_in_for_one_that_looks_late(governed, write):
    script, governor = governed({0.15: "low", 1.05: "high"}, Control.EFFORT, fallback=True)
    assert (ask(governor, 1.5)[0].fallback, len(script.requests)) == (False, 1)
    script.token_s = lambda counts: 9 if counts["thinking"] > 50 else 0.01
    [reply] = ask(governor, 1.5)
    assert (reply.budget, reply.fallback, reply.late, reply.calls) == ("low", True, False, 2)
    assert (reply.output_tokens, script.open) == (51 + 11, 0)


def test_misses_are_reported_and_refusals_send_nothing(governed):
    script, governor = governed({0: 10})
    assert (ask(governor, 0.001), script.requests, governor.miss_rate) == ([None], [], None)
    ask(governor, 1)
    script.first_s = 99
    assert (ask(governor, 1), script.open, governor.miss_rate) == ([None], 0, 0.5)


@pytest.mark.parametrize(("can_stop", "calls"), [(True, 1), (False, 2)])
def test_a_servers_own_stop_is_used_where_it_has_one(script, policy, can_stop, calls):
    script.length, script.token_s, script.can_stop = 10**6, 0.02, can_stop
    with thinkclock.Governor("llamacpp:m", policy({0: 45}), base_url=script.url) as governor:
        reply = governor.ask("need 40 say 7", "30s")
    assert (reply.answer, reply.forced, reply.calls) == ("7", True, calls)


def test_a_reply_holds_the_tools_that_the_model_called(script, policy):
    tools = [{"type": "function", "function": {"name": "add"}}]
    rules = policy({0: 20}, answer_prefix="The answer is")
    with thinkclock.Governor("vllm:m", rules, base_url=script.url) as governor:
        reply = governor.ask(PROMPT, "30s", tools=tools)
    assert reply.tool_calls == (thinkclock.ToolCall("add", '{"a": 1, "b": 2}', "call_1"),)
    assert (reply.answer, reply.finish) == ("", "tool_calls")
    assert "The answer is" not in str(script.requests)


def test_a_policy_that_was_measured_by_forcing_is_served_by_forcing(script, policy):
    script.can_stop, script.token_s = True, 0.002
    rules = policy({0: 45}, control="cut")
    with thinkclock.Governor("llamacpp:m", rules, base_url=script.url) as governor:
        assert governor.ask(PROMPT, "30s").calls == 2
    assert not script.stopped


def test_closing_waits_for_running_requests_and_refuses_later_ones(script, policy):
    script.token_s = 0.01
    governor = thinkclock.Governor("vllm:m", policy({0: 45}), base_url=script.url)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(governor.ask, PROMPT, "30s")
        eventually(lambda: script.open)
        governor.close()
        assert reply.result().answer == "7"
    governor.close()
    with pytest.raises(thinkclock.InputError, match="closed"):
        governor.ask(PROMPT, "30s")


def test_a_program_that_never_closes_its_governor_still_ends(script, policy):
    program = (
        "import sys, thinkclock\n"
        "governor = thinkclock.Governor('vllm:m', sys.argv[1], base_url=sys.argv[2])\n"
        "print(governor.ask('need 40 say 7', '30s').answer)"
    )
    command = [sys.executable, "-c", program, policy({0: 45}), script.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("7\n", "")


def test_it_can_be_called_from_threads_and_coroutines(script, policy):
    with thinkclock.Governor("vllm:m", policy({0: 60}), base_url=script.url) as governor:

        async def many():
            return await asyncio.gather(
                *(governor.ask_async(f"need 9 say {n}", 30) for n in range(8))
            )

        assert [reply.answer for reply in asyncio.run(many())] == list("01234567")
        assert governor.ask(PROMPT, "30s").answer == "7"
        with pytest.raises(thinkclock.InputError, match="no unit"):
            governor.ask(PROMPT, "30")
        with pytest.raises(thinkclock.InputError, match="JSON"):
            governor.ask(PROMPT, "30s", tools=[print])
