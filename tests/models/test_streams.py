"""Faults of real servers, in what they stream and count."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.test_conformance import PROMPT, run, scripted
from thinkclock.models.protocol import Answer, Control, Request, Thinking
from thinkclock.models.replies import Limits, ask, call
from thinkclock.models.tags import Splitter


def reply_of(script, provider="openai"):
    model = scripted(provider, script)
    return run(model, call(model, Request(PROMPT)))


@pytest.mark.parametrize("usage", ["total", "zero"])
def test_streamed_thinking_that_is_not_counted_is_estimated_and_never_zero(script, usage):
    script.length, script.usage, script.answer = 40, usage, lambda *_: "a b c d e"
    reply = reply_of(script)
    assert (reply.output_tokens, reply.thinking_tokens, reply.estimated) == (45, 40, True)


def test_hidden_thinking_that_is_not_counted_stays_unknown(script):
    script.thinking_field, script.usage = "hidden", "total"
    assert reply_of(script).thinking_tokens is None


@pytest.mark.parametrize(
    ("provider", "usage"),
    [("openai", "apart"), ("openai", "inside"), ("gemini", "apart"), ("anthropic", "inside")],
)
def test_output_includes_thinking_however_the_server_counts(script, provider, usage):
    script.length, script.usage, script.answer = 405, usage, lambda *_: "w " * 198
    reply = reply_of(script, provider)
    assert (reply.output_tokens, reply.thinking_tokens, reply.estimated) == (603, 405, False)


@given(st.sampled_from(["42", "x <", "a </th"]), st.sets(st.integers(1, 26)))
def test_tags_are_found_wherever_the_chunks_split(answer, cuts):
    text, splitter, edges = f"<think>try 7</think>{answer}", Splitter(), sorted(cuts)
    chunks = [text[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]
    events = [event for chunk in chunks for event in splitter.feed(chunk)] + splitter.flush()
    said = ["".join(e.text for e in events if isinstance(e, kind)) for kind in (Thinking, Answer)]
    assert said == ["try 7", answer]


def test_inline_thinking_is_told_from_the_answer(script):
    script.thinking_field, script.length, script.answer = "content", 2, lambda *_: "x <"
    reply = reply_of(script)
    assert (reply.thinking, reply.answer) == ("t1 t2 ", "x <")


@pytest.mark.parametrize(("cap", "tokens", "finish"), [(1024, 317, "stop"), (50, 66, "length")])
def test_deliberation_after_a_forced_close_is_charged_but_not_graded(script, cap, tokens, finish):
    script.answer, model = lambda *_: "7? " * 300 + "</think>42", scripted("vllm", script)
    reply = run(model, ask(model, Request(PROMPT, 16), Limits(Control.CUT, cap)))
    assert (reply.output_tokens, reply.finish) == (tokens, finish)
    assert (reply.answer == "42") == (finish == "stop")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_the_first_token_is_timed_apart_from_the_role_and_the_answer(script, field):
    script.thinking_field, model = field, scripted("openai", script)

    async def work():
        await call(model, Request(PROMPT))  # opens the connection
        script.first_s, script.token_s = 0.2, 1 / 50
        return await call(model, Request(PROMPT))

    reply = run(model, work())
    assert 0.2 <= reply.first_token_s < 0.7
    assert 2.2 <= reply.first_answer_s < 2.7
    rate = reply.thinking_tokens / (reply.first_answer_s - reply.first_token_s)
    assert rate == pytest.approx(50, rel=0.2)
