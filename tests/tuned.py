"""A replaying server that gives real answers, for self-tuning to compare, and traffic for it."""

import asyncio
import json
import math
import random
from dataclasses import dataclass, field, replace

from tests.replayed import Recording, Replaying, Row
from thinkclock.core.chat import Form, Request
from thinkclock.core.reply import End, Identity
from thinkclock.models.protocol import Answer

SCHEMA = {"type": "json_schema", "json_schema": {"name": "total", "schema": {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": "pay", "parameters": {"type": "object"}}}]
FIELDS = {"prose": {}, "schema": {"response_format": SCHEMA}, "tools": {"tools": TOOLS}}
BRACE_PROBABILITY = 0.3
"""Low, so that a confidence which counted braces would never be above any threshold."""


@dataclass
class Answering(Replaying):
    """Answers as its table does: in a box, a full reply, JSON or a tool call, as it is asked to.

    A full reply that is forced is as long as the model's own, and commits to the answer of its
    step, unless its prompt is in `strays`.
    """

    identity: Identity = field(default_factory=Identity)
    strays: frozenset = frozenset()
    counts_cache: bool = False

    def _answer(self, call, row, thinking_tokens):
        recording = self.recordings.get(call.request.prompt) or Recording()
        answer = row.answer
        if call.thought and not call.is_brief and call.request.prompt in self.strays:
            answer = "-7"
        chunks, texts, probabilities = self._written(call, row, answer, recording.reply_tokens)
        read = 100 + (call.thought or "").count("w")
        end = End(
            finish="tool_calls" if call.request.tools else "stop",
            prompt_tokens=read,
            thinking_tokens=thinking_tokens,
            output_tokens=thinking_tokens + sum(chunk.tokens for chunk in chunks),
            identity=self.identity,
        )
        if self.counts_cache:
            end = replace(end, cached_tokens=0 if self.reading_share else read)
        if call.is_brief and self.gives_logprobs:
            logprobs = tuple(math.log(max(each, 1e-9)) for each in probabilities)
            end = replace(end, logprobs=logprobs, token_texts=tuple(texts))
        yield from chunks[:-1]
        yield replace(chunks[-1], so_far=end)
        yield end

    def _written(self, call, row, answer, reply_tokens):
        """An answer's chunks, and the text and the probability of each token of a probe."""
        if call.request.form is not Form.PROSE:
            texts = ['{"', "total", '":', f" {answer}", "}"]
            probabilities = [
                row.confidence if answer in each else BRACE_PROBABILITY for each in texts
            ]
            chunk = Answer("".join(texts), len(texts))
            if call.request.tools:
                function = {"name": "pay", "arguments": chunk.text}
                calls = [{"index": 0, "id": "call_1", "type": "function", "function": function}]
                chunk = Answer("", len(texts), {"tool_calls": calls})
            return [chunk], texts, probabilities
        if call.is_brief:
            tokens = max(1, row.answer_tokens)
            chunks = [Answer(answer, 1), Answer("}", tokens - 1)]
            return chunks, [""] * tokens, [row.confidence] * tokens
        chunks = [Answer("So", 1), Answer(f" it is \\boxed{{{answer}}}.", reply_tokens - 1)]
        return chunks, [], []


def traces(seed, count=200, misled=0.2, misled_confidence=0.93):
    """Traces of 600 tokens, which are sure of their final answers from the 100th or the 200th.

    A share of them is `misled`: at their first step they are fairly sure of another answer.
    """
    draw = random.Random(seed)
    recordings = {}
    for number in range(count):
        final = str(draw.randrange(100, 1000))
        steps = {at: Row(True, 3, 0.9995, final) for at in range(100, 600, 100)}
        if number < misled * count:
            steps[100] = Row(False, 3, misled_confidence, "7")
        recordings[f"question {number}"] = Recording({600: Row(True, 3, answer=final)}, steps, 20)
    return recordings


def essays(count=50):
    """Open prose: every probe runs to its cap, and has nothing to be sure of."""
    steps = {at: Row(False, 24, 0.4, "an essay about it") for at in range(70, 600, 70)}
    recording = Recording({600: Row(True, 3, answer="many words")}, steps, 200)
    return {f"essay {number}": recording for number in range(count)}


def answer_in(reply):
    """The number that a governed reply gives, in any form."""
    if reply.tool_calls:
        return str(json.loads(reply.tool_calls[0].arguments)["total"])
    return "".join(each for each in reply.answer if each.isdigit())


def prompts_of(recordings, count, seed=0):
    return random.Random(seed).choices(sorted(recordings), k=count)


async def ask_all(ask, prompts, at_once=8):
    """What `ask` gives for each prompt, in the prompts' order, with so many running at once."""
    replies = [None] * len(prompts)
    remaining = iter(enumerate(prompts))

    async def client():
        for index, prompt in remaining:
            replies[index] = await ask(prompt)

    await asyncio.gather(*(client() for _ in range(at_once)))
    return replies


def asker(governor, form="prose", scenario=None, deadline_s=math.inf):
    def ask(prompt):
        request = Request.of_fields(Request.of_prompt(prompt).messages, FIELDS[form])
        return governor.ask(request, deadline_s, scenario)

    return ask
