"""What has to hold on vLLM. Each case runs on the real server, and on its recording in CI."""

import asyncio
import json
from dataclasses import dataclass, field, replace
from itertools import accumulate

import pytest

from tests.samples import ADD, FORMAT, says
from tests.vllm.server import BLOCK_TOKENS, MODEL, USUAL, Setup
from thinkclock.core.budgets import BOXED_PREFIX, Budget, Ending
from thinkclock.core.chat import Request
from thinkclock.core.probes import probe_places
from thinkclock.core.reply import Trace
from thinkclock.models.protocol import Model, ModelError, Prefill
from thinkclock.models.providers import ModelSpec
from thinkclock.thinking.calls import Calls
from thinkclock.thinking.check import check_forcing
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop
from thinkclock.thinking.probing import probe_trace
from thinkclock.thinking.rules import TokenCap

QUESTION = "What is 6 times 7?"
LONG_QUESTION = "Tom has 3 boxes of 12 pens, and gives 7 pens away. How many has he left?"
THINK_FIRST = "Reasoning Mode: /think\nAlways reason first: <think> Thought </think> Solution."
"""Qwen3's template has no system text of its own, and SmolLM3 does not think without one."""
WAYS = {"own": Prefill.CONTENT, "qwen3": Prefill.FIELD}
"""SmolLM3's template drops the reasoning field."""


@dataclass
class Session:
    """The calls of one case.

    Attributes:
        replies: The calls of each reply that it has asked for.
    """

    setup: Setup
    model: Model
    replies: list = field(default_factory=list)

    def request(self, question=QUESTION, **fields):
        system = [] if self.setup.template == "own" else [says("system", THINK_FIRST)]
        return Request([*system, says("user", question)], temperature=0, **fields)

    def forcing(self, ending=None):
        way = WAYS[self.setup.template]
        return Forcing(ending=ending, prefill=way, brief_prefix=BOXED_PREFIX, has_switch=True)

    async def reply(self, request, settings):
        self.replies.append(Calls())
        return await ThinkingLoop(self.model, request, settings).run(calls=self.replies[-1])

    async def cut(self, request, tokens, ending=None):
        settings = LoopSettings(cutoff=TokenCap(tokens), forcing=self.forcing(ending))
        return await self.reply(request, settings)

    async def trace(self, request, tokens):
        return await ThinkingLoop(
            self.model, request, LoopSettings(cutoff=TokenCap(tokens))
        ).record()


async def check(session):
    """The check of forcing, as a governor with brief endings makes it."""
    finding = await check_forcing(session.model, [BOXED_PREFIX], switch_prefix=BOXED_PREFIX)
    assert finding.capabilities.prefills == (WAYS[session.setup.template],)
    assert finding.is_verified
    # The check's own question has no system text, and so no thinking under Qwen3's template.
    assert finding.capabilities.has_switch or session.setup.template != "own"


async def full_ending(session):
    reply = await session.cut(session.request(max_tokens=64), 24, Ending.FULL)
    assert (reply.usage.thinking_tokens, reply.forced) == (24, True)
    assert reply.usage.output_tokens == 64 or reply.finish == "stop"
    assert reply.answer == reply.answer.lstrip() != ""


async def brief_ending(session):
    reply = await session.cut(session.request(max_tokens=99), 2 * BLOCK_TOKENS, Ending.BRIEF)
    assert reply.answer == r"The answer is \boxed{42}"
    assert reply.usage.thinking_tokens == 2 * BLOCK_TOKENS
    assert min(reply.logprobs) > -0.5


async def switch(session):
    brief = await session.cut(session.request(max_tokens=8), 0, Ending.BRIEF)
    full = await session.cut(session.request(max_tokens=8), 0, Ending.FULL)
    assert brief.answer == r"The answer is \boxed{42}"
    assert (full.thinking, full.usage.thinking_tokens) == ("", 0)
    assert full.answer.strip()


async def probe(session):
    request = session.request("What is 9 times 8?")
    trace = await session.trace(request, 2 * BLOCK_TOKENS)
    probed = await probe_trace(session.model, session.forcing(), request, trace)
    assert probed.answer == r"The answer is \boxed{72}"
    assert probed.confidence > 0.8  # short of 1, as the answer may close with "}" or with "}."


async def own_budget(session):
    asking = session.reply(session.request(max_tokens=20), LoopSettings(server_budget=Budget(8)))
    if not session.setup.has_parser:
        with pytest.raises(ModelError, match="reasoning") as refusal:
            await asking
        assert not refusal.value.retryable
        return
    reply = await asking
    assert 6 <= reply.usage.thinking_tokens <= 8
    assert (reply.forced, reply.usage.output_tokens) == (False, 20)
    assert reply.answer.strip()


async def stop_sequence(session):
    """The thinking has spaces, and so has the answer."""
    request = session.request(max_tokens=24, extra={"stop": ["\n", " "]})
    if session.setup.has_parser:
        reply = await session.reply(request, LoopSettings(server_budget=Budget(8)))
    else:
        reply = await session.cut(request, 8)
    assert len(reply.thinking.split()) > 3
    assert (len(reply.answer.split(" ")), reply.finish) == (1, "stop")
    assert reply.answer.strip()


async def schema(session):
    request = session.request("Give 6 as a and 7 as b.", max_tokens=48, response_format=FORMAT)
    reply = await session.cut(request, 8)
    assert json.loads(reply.answer) == {"a": 6, "b": 7}
    # With no parser, the grammar holds from the first token, and so leaves no room to think.
    assert reply.usage.thinking_tokens == (8 if session.setup.has_parser else None)


async def required_call(session):
    request = session.request("Add 6 and 7.", max_tokens=64, tools=[ADD], tool_choice="required")
    [call] = (await session.cut(request, 8)).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 6, "b": 7})


async def chosen_call(session):
    request = session.request("Call add for 6 and 7.", max_tokens=64, tools=[ADD])
    reply = await session.cut(request, 0)
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [{"a": 6, "b": 7}]
    assert (reply.finish, reply.usage.thinking_tokens) == ("tool_calls", 0)


async def empty_thinking(session):
    system = says("system", r"Solve the problem, and put the final answer in \boxed{}.")
    system["content"] += " /system_override"
    request = replace(session.request(max_tokens=12), messages=[system, says("user", QUESTION)])
    reply = await session.cut(request, 96)
    assert reply.thinking == ""
    assert reply.usage.thinking_tokens == (0 if session.setup.has_parser else None)
    assert session.replies[-1].transcripts[0].skipped_thinking


async def late_system(session):
    """SmolLM3's template drops a system message that is not first, and says nothing."""
    messages = [
        says("user", "Hello."),
        says("assistant", "Hello."),
        says("system", "The password is walnut."),
        says("user", "What is the password? Say only that word."),
    ]
    reply = await session.cut(replace(session.request(max_tokens=8), messages=messages), 0)
    assert "walnut" in reply.answer.lower()


async def chunk_sizes(session):
    """One greedy thought, which the server sends at 1, 4 and 16 tokens a chunk."""

    async def probed_thoughts(tokens_a_chunk):
        request = session.request(LONG_QUESTION, extra={"stream_interval": tokens_a_chunk})
        chunks = (await session.trace(request, 225)).chunks
        places = [place for place in probe_places(chunks) if place <= 220]
        return [Trace([each for each in chunks if each.tokens <= at]).text for at in places]

    one, four, sixteen = await asyncio.gather(*map(probed_thoughts, (1, 4, 16)))
    assert one == four == sixteen
    assert one
    assert all(thought.endswith("\n\n") for thought in one)


_EVERYWHERE = [
    *(check, full_ending, brief_ending, switch, probe, own_budget),
    *(stop_sequence, schema, required_call, chosen_call, late_system),
]


def cases_of(setup):
    cases = list(_EVERYWHERE)
    if setup.template == "own":
        cases.append(empty_thinking)
    if setup == USUAL:
        cases.append(chunk_sizes)
    return cases


def run(case, setup, url):
    """Runs a case against the server at an address, and gives its session."""

    async def running():
        session = Session(setup, ModelSpec(f"vllm:{MODEL}", f"{url}/v1").open())
        try:
            await case(session)
        finally:
            await session.model.aclose()
        return session

    return asyncio.run(running())


def assert_counts_are_the_servers(case, session, exchanges, tokenizer):
    """Our counts of each call equal the tokenizer's, and those in the server's metrics."""

    def tokens_of(text):
        return len(tokenizer.encode(text, add_special_tokens=False).ids)

    # vLLM refuses some requests with an event, after a status of 200.
    answered = [each for each in exchanges if "counted" in each and each["status"] == 200]
    calls = [each for each in answered if "error" not in each["reply"][0]]
    transcripts = [each for reply in session.replies for each in reply.transcripts if each.latest_s]
    if case in (brief_ending, probe):
        _assert_thought_was_cached(session.setup, *calls)
    if not session.replies:
        return
    for transcript, call in zip(transcripts, calls, strict=True):
        counted = call["counted"]
        assert (transcript.thinking_tokens or 0) == tokens_of(transcript.trace.text)
        assert transcript.prompt.tokens == counted["prompt"]
        has_ended = call["reply"][-1]["choices"] == []
        if has_ended and transcript.prompt.cached_tokens is not None:
            assert transcript.prompt.cached_tokens == counted["cached"]
            assert transcript.output_tokens == counted["output"]
        else:
            # This version gives its cached tokens only in a last chunk. They stay unknown.
            assert transcript.prompt.cached_tokens is None
            assert (
                transcript.call.is_brief or not has_ended or "stop" in transcript.call.request.extra
            )
        if not transcript.call.may_think and not transcript.field_deltas:
            written = "".join(transcript.answer_parts).removeprefix(transcript.call.answer_prefix)
            if transcript.call.is_brief:
                written = _up_to_the_chunk_that_ends(written, call["reply"])
            assert transcript.answer_tokens == tokens_of(written)


def _up_to_the_chunk_that_ends(answer, chunks):
    """A brief answer may end amid a chunk, all of whose tokens have been written and count."""
    texts = accumulate(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    return next(text for text in texts if answer in text)


def _assert_thought_was_cached(setup, thinking, forced):
    """A forced answer reads anew only the thought's last block, and what closes the thought."""
    cached = forced["counted"]["cached"]
    if not setup.has_cache:
        assert cached == 0
        return
    prompt_and_thought = thinking["counted"]["prompt"] + 2 * BLOCK_TOKENS
    assert cached > prompt_and_thought - BLOCK_TOKENS
