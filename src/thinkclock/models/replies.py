"""Whole, timed replies from a model's stream: a thought, a forced answer, or both."""

import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from thinkclock.core.budgets import NO_THINKING, UNLIMITED
from thinkclock.models.protocol import Answer, Control, Model, Request, Thinking, Usage
from thinkclock.models.tags import separate

Now: TypeAlias = Callable[[], float]

TAG_TOKENS = 4
"""Room for the tag with which a server opens its thinking."""


class Piece(NamedTuple):
    """A chunk of thinking, with the tokens and seconds spent once it had arrived."""

    text: str
    tokens: int
    at_s: float


@dataclass
class Trace:
    """One stretch of thinking. It is `complete` if the model ended it itself."""

    pieces: list[Piece] = field(default_factory=list)
    complete: bool = False
    estimated: bool = False

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def tokens(self) -> int:
        return self.pieces[-1].tokens if self.pieces else 0

    def add(self, event: Thinking, at_s: float) -> None:
        """A chunk that the server did not count is taken as one token."""
        self.estimated |= event.tokens is None
        tokens = 1 if event.tokens is None else event.tokens
        self.pieces.append(Piece(event.text, self.tokens + tokens, at_s))

    def cut(self, budget: int) -> "Trace":
        pieces = [piece for piece in self.pieces if piece.tokens <= budget]
        return Trace(pieces, self.complete and len(pieces) == len(self.pieces), self.estimated)


@dataclass(frozen=True)
class Reply:
    """Times run from the request. `estimated` says that thinking was counted in chunks."""

    thinking: str
    answer: str
    thinking_tokens: int | None
    output_tokens: int | None
    estimated: bool
    first_token_s: float | None
    first_answer_s: float | None
    seconds: float
    finish: str
    forced: bool = False


async def call(model: Model, request: Request, now: Now = time.perf_counter) -> Reply:
    """One request, read to its end."""
    start, trace, text, usage = now(), Trace(), "", Usage()
    first_answer_s, forcing = None, request.thought is not None
    async with aclosing(model.stream(request)) as events:
        async for event in events:
            if isinstance(event, Thinking):
                trace.add(event, now() - start)
            elif isinstance(event, Answer):
                first_answer_s = now() - start if first_answer_s is None else first_answer_s
                text += event.text
            else:
                usage = event
    more, answer = separate(request.answer_prefix + text if text and forcing else text)
    # Some servers report 0 thinking tokens for thinking that they have just streamed.
    unreported = bool(trace.pieces) and not usage.thinking_tokens
    return Reply(
        thinking=trace.text + more,
        answer=answer,
        thinking_tokens=trace.tokens if unreported else usage.thinking_tokens,
        output_tokens=usage.output_tokens,
        estimated=unreported and trace.estimated,
        first_token_s=trace.pieces[0].at_s if trace.pieces else first_answer_s,
        first_answer_s=first_answer_s,
        seconds=now() - start,
        finish=usage.finish,
    )


async def think(model: Model, request: Request, cap: int, now: Now = time.perf_counter) -> Trace:
    """Read up to `cap` tokens of thinking, then hang up."""
    start, trace = now(), Trace()
    if not cap:
        return trace
    request = replace(request, budget=UNLIMITED, max_tokens=cap + TAG_TOKENS)
    async with aclosing(model.stream(request)) as events:
        async for event in events:
            if not isinstance(event, Thinking):
                trace.complete = isinstance(event, Answer) or event.finish != "length"
                break
            trace.add(event, now() - start)
            if trace.tokens >= cap:
                break
    return trace


async def force(
    model: Model, request: Request, trace: Trace, answer_tokens: int, now: Now = time.perf_counter
) -> Reply:
    """Close the thinking after `trace` and read a greedy answer. The times of both are added."""
    request = replace(
        request, budget=UNLIMITED, thought=trace.text, max_tokens=answer_tokens, temperature=0
    )
    reply = await call(model, request, now)
    thought_s = trace.pieces[-1].at_s if trace.pieces else 0.0
    answer_s, output = reply.first_answer_s, reply.output_tokens
    return replace(
        reply,
        thinking=trace.text + reply.thinking,
        thinking_tokens=trace.tokens + (reply.thinking_tokens or 0),
        output_tokens=None if output is None else trace.tokens + output,
        estimated=trace.estimated or reply.estimated,
        first_token_s=trace.pieces[0].at_s if trace.pieces else reply.first_token_s,
        first_answer_s=None if answer_s is None else thought_s + answer_s,
        seconds=thought_s + reply.seconds,
        forced=not trace.complete,
    )


@dataclass(frozen=True)
class Limits:
    """How a budget is enforced, and the caps that stand in where it sets none."""

    control: Control
    answer_tokens: int = 1024
    unlimited_tokens: int = 16_384

    def cuts(self, budget: object) -> bool:
        """An effort label is always sent, never cut."""
        return self.control is Control.CUT and (isinstance(budget, int) or budget == UNLIMITED)

    def thinking_cap(self, budget: object) -> int:
        if budget in NO_THINKING:
            return 0
        return budget if isinstance(budget, int) else self.unlimited_tokens


async def ask(
    model: Model, request: Request, limits: Limits, now: Now = time.perf_counter
) -> Reply:
    """A reply under the request's budget, by the given control."""
    cap = limits.thinking_cap(request.budget)
    if limits.cuts(request.budget):
        trace = await think(model, request, cap, now)
        return await force(model, request, trace.cut(cap), limits.answer_tokens, now)
    return await call(model, replace(request, max_tokens=cap + limits.answer_tokens), now)
