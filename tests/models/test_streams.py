"""Faults of real servers, in what they stream and count."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.test_conformance import PROMPT, run, scripted
from tests.scripted import Script, in_virtual_time, one_call, under_budget
from thinkclock.core.chat import Request
from thinkclock.models.chat_stream import ChunkReader
from thinkclock.models.protocol import Answer, Control, Model, ModelError, Thinking
from thinkclock.models.tags import Splitter
from thinkclock.thinking.loop import Limits


def reply_of(script, provider="openai"):
    model = scripted(provider, script)
    return run(model, one_call(model, Request(PROMPT)))


@pytest.mark.parametrize("usage", ["total", "zero"])
def test_streamed_thinking_that_is_not_counted_is_estimated_and_never_zero(script, usage):
    script.length, script.usage, script.answer = 40, usage, lambda *_: "a b c d e"
    reply = reply_of(script)
    assert (
        reply.usage.output_tokens,
        reply.usage.thinking_tokens,
        reply.usage.thinking_estimated,
    ) == (45, 40, True)


def test_hidden_thinking_that_is_not_counted_stays_unknown(script):
    script.thinking_field, script.usage = "hidden", "total"
    assert reply_of(script).usage.thinking_tokens is None


@pytest.mark.parametrize(
    ("provider", "usage"),
    [("openai", "apart"), ("openai", "inside"), ("gemini", "apart"), ("anthropic", "inside")],
)
def test_output_includes_thinking_however_the_server_counts(script, provider, usage):
    script.length, script.usage, script.answer = 405, usage, lambda *_: "w " * 198
    reply = reply_of(script, provider)
    assert (
        reply.usage.output_tokens,
        reply.usage.thinking_tokens,
        reply.usage.thinking_estimated,
    ) == (603, 405, False)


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
    reply = run(model, under_budget(model, Request(PROMPT), 16, Limits(Control.CUT, cap)))
    assert (reply.usage.output_tokens, reply.finish) == (tokens, finish)
    assert (reply.answer == "42") == (finish == "stop")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_the_first_token_is_timed_apart_from_the_role_and_the_answer(field):
    script = Script(thinking_field=field, first_s=0.2, token_s=1 / 50)

    class Unwired(Model):
        """The chunks of the scripted server, read with no socket, so that time can be virtual."""

        async def stream(self, call):
            reader = ChunkReader("", stoppable=False, needs_finish_reason=True)
            async for chunk in script.chat({"messages": call.request.messages}):
                for event in reader.read(chunk):
                    yield event
            for event in reader.end():
                yield event

    usage = in_virtual_time(one_call(Unwired(), Request(PROMPT))).usage
    assert (usage.first_token_s, usage.first_answer_s) == pytest.approx((0.2, 2.2))
    assert usage.thinking_tokens / (usage.first_answer_s - usage.first_token_s) == pytest.approx(50)


@pytest.mark.parametrize("provider", ["vllm", "llamacpp", "openai"])
def test_a_stream_that_closes_without_a_finish_reason_is_an_error(script, provider):
    def running_count_and_no_end(chunk):
        if chunk["choices"][0]["finish_reason"]:
            return None
        return chunk | {"usage": {"prompt_tokens": 200, "completion_tokens": script.generated}}

    script.rewrite = running_count_and_no_end
    with pytest.raises(ModelError, match="ended before the reply") as failure:
        reply_of(script, provider)
    assert failure.value.retryable


def test_a_server_that_names_no_reason_may_end_on_its_usage(script):
    def no_reason(chunk):
        return chunk | {"choices": [each | {"finish_reason": None} for each in chunk["choices"]]}

    script.rewrite = no_reason
    assert reply_of(script, "openai").answer == "7"
    with pytest.raises(ModelError):
        reply_of(script, "vllm")


@pytest.mark.parametrize("field", ["reasoning", "content"])
def test_a_field_that_we_do_not_know_does_not_end_the_thinking(script, field):
    def with_novel_field(chunk):
        for choice in chunk["choices"]:
            choice["delta"]["channel"] = "analysis"
        return chunk

    script.rewrite, script.thinking_field = with_novel_field, field
    model = scripted("vllm", script)
    reply = run(model, under_budget(model, Request(PROMPT), 45, Limits(Control.CUT)))
    assert (reply.answer, reply.usage.thinking_tokens, reply.forced) == ("7", 45, True)


def test_thinking_that_ends_with_no_answer_is_forced_whatever_fields_came_with_it(script):
    script.answer = lambda *_: "7" if len(script.requests) > 1 else ""
    script.rewrite = lambda chunk: json.loads(json.dumps(chunk).replace('"role"', '"novel"'))
    model = scripted("vllm", script)
    reply = run(model, under_budget(model, Request(PROMPT), 500, Limits(Control.CUT)))
    assert (reply.answer, reply.forced) == ("7", True)


def test_cached_prompt_tokens_are_read(script):
    def with_cache(chunk):
        if "usage" in chunk:
            chunk["usage"]["prompt_tokens_details"] = {"cached_tokens": 150}
        return chunk

    script.rewrite = with_cache
    usage = reply_of(script).usage
    assert (usage.prompt_tokens, usage.cached_tokens) == (200, 150)
