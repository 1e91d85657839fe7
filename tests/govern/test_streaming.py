"""The governor from Python: streams, coroutines, options and a stop rule of one's own."""

import asyncio
import gc
import weakref
from contextlib import aclosing

import pytest

import thinkclock
from tests.replayed import Recording, Replaying, Row
from tests.scripted import eventually, serving
from tests.templated import TemplatedServer
from thinkclock import Answer, Probe, Thinking
from thinkclock.core.chat import Request
from thinkclock.models.protocol import Call
from thinkclock.models.providers import ModelSpec
from thinkclock.thinking.calls import LiveStream

PROMPT = "need 40 say 7"


@pytest.fixture
def governor(script, policy):
    with thinkclock.Governor("vllm:m", policy({0: 50}), base_url=script.url) as governor:
        yield governor


def assert_adds_up(events):
    *chunks, reply = events
    assert [type(chunk) for chunk in chunks] == [Thinking] * 50 + [Answer]
    assert "".join(chunk.text for chunk in chunks) == reply.thinking + reply.answer
    assert reply.answer == "7"


def test_a_stream_is_the_thinking_then_the_answer_then_the_reply(governor):
    assert_adds_up(list(governor.stream(PROMPT, "1m")))


def test_and_so_is_an_async_one(script, policy):
    async def stream():
        async with thinkclock.Governor("vllm:m", policy({0: 50}), base_url=script.url) as governor:
            return governor, [event async for event in governor.stream_async(PROMPT, "1m")]

    governor, events = asyncio.run(stream())
    assert_adds_up(events)
    with pytest.raises(thinkclock.InputError, match="closed"):
        governor.ask(PROMPT, "1m")


@pytest.mark.parametrize("is_async", [False, True])
def test_chunks_come_while_the_model_thinks_and_leaving_hangs_up(governor, script, is_async):
    script.token_s = lambda counts: 0 if counts["thinking"] < 2 else 3600

    async def first_chunk():
        async with aclosing(governor.stream_async(PROMPT, None)) as events:
            return await anext(events)

    first = asyncio.run(first_chunk()) if is_async else next(governor.stream(PROMPT, None))
    assert first.text == "t1 "
    eventually(lambda: script.open == 0, 10)


def test_a_stream_raises_what_ask_raises(governor, script):
    script.fail = lambda _: 503
    with pytest.raises(thinkclock.ModelError):
        list(governor.stream(PROMPT, "1m"))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"stream": True}, "Governor.stream"),
        ({"senario": "chat"}, 'Did you mean "scenario"'),
        ({"call_left": 2}, 'Did you mean "calls_left"'),
        ({"max_token": 9}, 'Did you mean "max_tokens"'),
        ({"scenario": 3}, "as a text"),
        ({"hedge": True}, "give it to Governor"),
        ({"budget": 9}, "reasoning_effort"),
    ],
)
def test_a_slip_in_an_option_names_its_remedy(governor, script, options, remedy):
    with pytest.raises(thinkclock.InputError, match=remedy):
        governor.ask(PROMPT, "1m", **options)
    assert script.requests == []


def test_a_servers_own_fields_pass(governor, script):
    fields = {"min_tokens": 1, "max_new_tokens": 99, "top_p": 1, "top_k": 3}
    governor.ask(PROMPT, "1m", stream=False, **fields)
    assert fields.items() <= script.requests[0].items()


@pytest.mark.parametrize("messages", [["Hi"], [{"content": "Hi"}], [], 7])
def test_what_is_no_conversation_is_refused(governor, messages):
    with pytest.raises(thinkclock.InputError, match="messages"):
        governor.ask(messages, "1m")


def test_a_stop_rule_of_ones_own_sees_the_probes_so_far_and_ends_the_thinking():
    steps = {100: Row(False, 2, 0.9), 200: Row(True, 2, 0.3), 300: Row(True, 2, 0.4)}
    server = Replaying({"q": Recording({2000: Row(False, 2)}, steps)}, 0.0005, chunk_tokens=1)
    step = {"from_s": 0, "budget": 1000, "ending": "brief"}
    policy = {"format": "thinkclock.policy", "version": 2, "steps": [step], "brief_prefix": "{"}
    seen = []

    def same_answer_twice(probes):
        seen.append(probes)
        return len(probes) > 1 and probes[-1].answer == probes[-2].answer

    with thinkclock.Governor(server, policy, stop_rule=same_answer_twice) as governor:
        reply = governor.ask("q", None)
    assert (reply.answer, reply.stopped_by, reply.probes) == ("{right}", "sure", 3)
    assert [len(probes) for probes in seen] == [1, 2, 3]
    assert seen[0] == [Probe(100, "wrong", pytest.approx(0.9))]


@pytest.mark.parametrize(
    ("model", "rule", "cause"), [("vllm:m", 0.9, "plain function"), ("anthropic:m", len, "cut")]
)
def test_a_stop_rule_that_cannot_be_served_is_refused(policy, model, rule, cause):
    with pytest.raises(thinkclock.InputError, match=cause):
        thinkclock.Governor(model, policy({0: 2000}), stop_rule=rule)


def test_a_stop_rule_is_not_dropped_for_a_servers_own_budget_when_forcing_fails(policy):
    server = TemplatedServer("deepseek_r1_distill", shows_prompts=False)
    with serving(server.app()) as url:
        settings = {"base_url": f"{url}/v1", "budget_field": "thinking_token_budget"}
        with thinkclock.Governor("openai:m", policy({0: 8}, control="cut"), **settings) as governor:
            assert not governor.ask(PROMPT, "1m").forced
        with (
            thinkclock.Governor(
                "openai:m", policy({0: 8}, control="cut"), stop_rule=len, **settings
            ) as governor,
            pytest.raises(thinkclock.ModelError, match="Forcing an answer is unsupported"),
        ):
            governor.ask(PROMPT, "1m")


def test_no_call_runs_on_whenever_it_is_hung_up_on(script):
    """An HTTP client may lose a cancellation that lands just as it connects."""
    script.token_s = 3600
    script.first_s = 3600

    async def hang_up_at_every_turn():
        async with aclosing(ModelSpec("vllm:m", script.url).open()) as model:
            for turns in range(40):
                stream = LiveStream(model, Call(Request.of_prompt(PROMPT)))
                for _ in range(turns):
                    await asyncio.sleep(0)
                await asyncio.wait_for(stream.aclose(), 30)

    asyncio.run(hang_up_at_every_turn())
    eventually(lambda: script.open == 0, 10)


def test_a_stream_that_was_cut_is_freed_without_the_garbage_collector(script):
    """The proxy collects rarely, so a cycle for each cut would pile up."""
    script.token_s = 0.05

    async def cut():
        async with aclosing(ModelSpec("vllm:m", script.url).open()) as model:
            stream = LiveStream(model, Call(Request.of_prompt(PROMPT)))
            await stream.next()
            await stream.aclose()
            return weakref.ref(stream)

    gc.disable()
    try:
        assert asyncio.run(cut())() is None
    finally:
        gc.enable()
