"""A server that replays recorded traces, and slows as more of them stream at once.

It reads tables of probes with plain Python, so that it shares nothing with the planner. A prompt
names a trace. Each token of thinking is a "w", and a blank line follows wherever the table has a
probe with a confidence. A forced answer is "right" or "wrong", as the table has it there.
"""

import asyncio
import csv
import gzip
import json
import math
from bisect import bisect_right
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.reply import End
from thinkclock.models.protocol import Answer, Call, Model, Thinking
from thinkclock.models.replayed import Batch

FINAL_ANSWER_TOKENS = 8
"""A table holds the model's own long reply at a trace's end. A brief one takes this many."""


class Row(NamedTuple):
    correct: bool
    answer_tokens: int
    confidence: float = 0.0
    answer: str = ""


@dataclass
class Recording:
    """One trace: its answers where it was cut, and at the ends of its steps."""

    cuts: dict = field(default_factory=dict)
    steps: dict = field(default_factory=dict)
    reply_tokens: int = FINAL_ANSWER_TOKENS
    """The length of the model's own reply."""

    @property
    def length(self):
        return max(self.cuts)

    def answer_after(self, tokens):
        if tokens in self.steps:
            return self.steps[tokens]
        return self.cut_after(tokens)

    def cut_after(self, tokens):
        places = sorted(self.cuts)
        reached = bisect_right(places, tokens)
        return self.cuts[places[reached - 1]] if reached else Row(False, FINAL_ANSWER_TOKENS)


def read_rows(*paths):
    rows = []
    for path in paths:
        with gzip.open(path, "rt") as file:
            rows += csv.DictReader(file)
    return rows


def recordings_of(rows):
    """The traces of a table's rows, by the prompt that asks for each."""
    recordings = defaultdict(Recording)
    for row in rows:
        recording = recordings[f"{row['task']} {row['attempt']}"]
        tokens = int(row["thinking_tokens"])
        correct = int(row["correct"]) == 1
        answer = row["answer"] or ""
        if int(row["finished"]):
            recording.cuts[tokens] = Row(correct, FINAL_ANSWER_TOKENS, answer=answer)
            recording.reply_tokens = int(row["answer_tokens"])
        elif row["confidence"] in ("", None):
            recording.cuts[tokens] = Row(correct, int(row["answer_tokens"]), answer=answer)
        else:
            confidence = float(row["confidence"]) if row["answer"] else 0.0
            recording.steps[tokens] = Row(correct, int(row["answer_tokens"]), confidence, answer)
    return dict(recordings)


@dataclass
class Replaying(Model):
    """The server as a model, which runs in virtual time too.

    With `reading_share` it has no prefix cache: each token of a thought that is handed back
    takes that share of a written token's work.
    """

    recordings: dict
    alone_s: float = 0.01
    per_stream_s: float = 0.0
    slots: int | None = None
    reading_share: float = 0.0
    chunk_tokens: int = 16
    gives_logprobs: bool = True
    name: str = "m"

    def __post_init__(self):
        self.batch = Batch(self.alone_s, self.per_stream_s)
        self.free_slots = None if self.slots is None else asyncio.Semaphore(self.slots)
        self.calls = 0
        self.written = defaultdict(float)
        """The tokens of `thinking`, of `answers`, and of `probes`, also of calls that hung up."""

    async def stream(self, call):
        self.calls += 1
        async with AsyncExitStack() as held:
            if self.free_slots is not None:
                await held.enter_async_context(self.free_slots)
            self.batch.change_streams(+1)
            held.callback(self.batch.change_streams, -1)
            reading = (call.thought or "").count("w") * self.reading_share
            origin = self.batch.progress() + reading
            kind = "thinking" if call.thought is None else "answers"
            if call.is_brief and call.request.max_tokens is not None:
                kind = "probes"
            planned = 0
            try:
                for event in self._events(call):
                    planned += 0 if isinstance(event, End) else event.tokens
                    await self.batch.reach(origin + planned)
                    yield event
            finally:
                self.written[kind] += min(planned, max(0, self.batch.progress() - origin))

    def _events(self, call):
        # The check of forcing asks a question of its own.
        recording = self.recordings.get(call.request.prompt) or Recording({16: Row(True, 2)})
        if call.thought is not None:
            yield from self._answer(call, recording.answer_after(call.thought.count("w")), 0)
            return
        length = recording.length
        if call.budget.tokens is not None:
            length = min(length, call.budget.tokens)
        edges = {*range(self.chunk_tokens, length, self.chunk_tokens), 1, length, *recording.steps}
        sent = 0
        for edge in sorted(edge for edge in edges if 0 < edge <= length):
            ending = "\n\n" if edge in recording.steps else ""
            yield Thinking("w " * (edge - sent) + ending, edge - sent)
            sent = edge
        yield from self._answer(call, recording.cut_after(length), length)

    def _answer(self, call, row, thinking_tokens):
        tokens = max(1, row.answer_tokens)
        logprobs = (math.log(max(row.confidence, 1e-9)),) * tokens if self.gives_logprobs else ()
        end = End(
            prompt_tokens=100,
            thinking_tokens=thinking_tokens,
            output_tokens=thinking_tokens + tokens,
            logprobs=logprobs,
        )
        yield Answer("right" if row.correct else "wrong", 1)
        yield Answer("}", tokens - 1, so_far=end)
        yield end

    def app(self):
        """The same behind Chat Completions, as vLLM streams it. /written gives the counts."""

        async def chat(request):
            return StreamingResponse(
                self._chunks(await request.json()), media_type="text/event-stream"
            )

        async def written(_):
            return JSONResponse(self.written)

        routes = [Route("/v1/chat/completions", chat, methods=["POST"]), Route("/written", written)]
        return Starlette(routes=routes)

    async def _chunks(self, body):
        first, *prefilled = body["messages"]
        call = Call(
            replace(Request([first]), max_tokens=body.get("max_tokens")),
            Budget(body.get("thinking_token_budget")),
            thought=prefilled[0]["content"].partition("</think>")[0] if prefilled else None,
            is_brief=bool(body.get("logprobs")),
        )
        words = sum(len(message["content"].split()) for message in body["messages"])
        usage = {"prompt_tokens": words, "completion_tokens": 0}
        async with aclosing(self.stream(call)) as events:
            async for event in events:
                if isinstance(event, End):
                    choice = {"delta": {}, "finish_reason": "stop"}
                else:
                    usage["completion_tokens"] += event.tokens
                    part = "reasoning" if isinstance(event, Thinking) else "content"
                    choice = {"delta": {part: event.text}}
                if isinstance(event, Answer) and event.so_far and call.is_brief:
                    tokens = [{"logprob": each} for each in event.so_far.logprobs]
                    choice["logprobs"] = {"content": tokens}
                yield f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n"
        yield "data: [DONE]\n\n"


def is_right(answer):
    return answer.endswith("right}")
