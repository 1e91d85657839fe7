"""One accepted request: watch its stream, and close the thinking in time for the answer."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from thinkclock.core.budgets import UNLIMITED
from thinkclock.core.policy import Step
from thinkclock.core.units import TOLERANCE_S, format_duration
from thinkclock.govern.calls import Call
from thinkclock.govern.pace import Pace
from thinkclock.models.protocol import Answer, Model, ModelError, Request, Thinking
from thinkclock.models.tags import separate

Emit: TypeAlias = Callable[[Thinking | Answer], None]

_LOOK_S = 0.05
_STOP_TOKENS = 8
"""A server that thinks on for this long after it was told to stop is hung up on."""


class DeadlineError(Exception):
    """No answer came in time. It was `refused` if nothing was sent, as nothing could have."""

    def __init__(self, message: str, *, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused


@dataclass(frozen=True)
class GovernedReply:
    """An answer, and an account of what happened. Token counts cover every upstream call.

    `forced`: the governor ended the thinking. `fallback`: the cheaper call answered first.
    `usage_estimated`: some call gave no counts, so its chunks were counted.
    """

    answer: str
    thinking: str
    budget: int | str
    forced: bool
    fallback: bool
    late: bool
    seconds: float
    time_left_s: float | None
    calls: int
    prompt_tokens: int | None
    output_tokens: int
    thinking_tokens: int
    usage_estimated: bool
    finish: str


@dataclass(frozen=True)
class Order:
    """What the governor decided. Times are on the event loop's clock."""

    request: Request
    budget: int | str
    step: Step
    cut: bool
    cheaper: Step | None
    arrived_s: float
    deadline_s: float


class Turn:
    def __init__(self, model: Model, pace: Pace, order: Order, emit: Emit | None) -> None:
        self._model, self._pace, self._order, self._emit = model, pace, order, emit
        self._now = asyncio.get_running_loop().time
        self._due_s = order.arrived_s + order.deadline_s
        self._limit = asyncio.timeout_at(self._due_s if self._due_s < math.inf else None)
        self._calls: list[Call] = []
        self._winner: Call | None = None
        self._answer: list[str] = []
        self._forced = False

    async def run(self) -> GovernedReply:
        """An answer that has begun by the deadline may finish late, within as long again."""
        try:
            async with self._limit:
                await (self._cut() if self._order.cut else self._native())
        except TimeoutError:
            self._learn(missed=True)
            within = format_duration(self._order.deadline_s)
            raise DeadlineError(f"The model gave no answer within {within}.") from None
        else:
            self._learn(missed=False)
            return self._account()
        finally:
            for call in self._calls:
                call.task.cancel()
            for call in self._calls:
                await call.hang_up()

    async def _cut(self) -> None:
        request, budget = replace(self._order.request, budget=UNLIMITED), self._order.budget
        thought, spent = "", 0
        if budget:
            call = self._start(replace(request, stoppable=True), budget)
            while (
                self._thinks(call)
                and call.trace.tokens < call.cap
                and (s := self._spare_s(call)) > TOLERANCE_S
            ):
                await call.wait(min(s, _LOOK_S))
            self._forced = not call.answer_chunks
            if self._thinks(call) and call.handle:
                await self._ask_to_stop(call, call.handle)
            if call.answer_chunks or call.task.done():
                await call.task
            if call.answer_chunks:
                return
            await call.hang_up()
            thought, spent = call.trace.text, call.output_tokens
        self._forced = True
        room = request.max_tokens and max(1, request.max_tokens - spent)
        # Greedy, as in the trials that the policy was fitted to, unless the caller says otherwise.
        request = replace(request, temperature=request.temperature or 0)
        await self._start(replace(request, thought=thought, max_tokens=room), UNLIMITED).task

    def _thinks(self, call: Call) -> bool:
        return not (call.answer_chunks or call.task.done())

    def _spare_s(self, call: Call) -> float:
        """How much longer the call may think."""
        token_s = call.token_s(max(16, self._pace.answer_tokens)) or self._pace.token_s
        return self._due_s - self._now() - self._pace.reserve_s(token_s, call.first_s or 0)

    async def _ask_to_stop(self, call: Call, handle: str) -> None:
        if await self._model.stop_thinking(handle):
            call.cap = call.trace.tokens + _STOP_TOKENS
            while self._thinks(call) and call.trace.tokens < call.cap:
                await call.wait(_LOOK_S)

    async def _native(self) -> None:
        order = self._order
        first = self._start(replace(order.request, budget=order.budget), UNLIMITED)
        if order.cheaper:
            await first.wait(
                self._due_s - self._now() - order.cheaper.slow_s * self._pace.slowdown * 1.1
            )
            if self._thinks(first):
                self._start(replace(order.request, budget=order.cheaper.budget), UNLIMITED)
        await asyncio.wait([call.task for call in self._calls])
        await (self._winner or first).task

    def _start(self, request: Request, cap: int | str) -> Call:
        tokens = cap if isinstance(cap, int) else math.inf
        self._calls.append(Call(self._model, request, self._on_event, tokens))
        return self._calls[-1]

    def _on_event(self, call: Call, event: Thinking | Answer) -> None:
        if isinstance(event, Answer):
            if self._winner is None:
                self._win(call)
                if call.request.thought is not None and event.text:
                    event = replace(event, text=call.request.answer_prefix + event.text)
            if call is not self._winner:
                return
            self._answer.append(event.text)
        if self._emit and (call is self._calls[0] or isinstance(event, Answer)):
            self._emit(event)

    def _win(self, call: Call) -> None:
        self._winner = call
        for other in self._calls:
            if other is not call:
                other.task.cancel()
        if self._limit.when() is not None and not self._limit.expired():
            self._limit.reschedule(self._due_s + self._order.deadline_s)

    def _learn(self, *, missed: bool) -> None:
        pace, first, step = self._pace, self._calls[0], self._order.step
        hidden = first.thinking_tokens > 0 and not first.trace.pieces
        if first.first_s is not None and (first.counted or self._order.cut):
            pace.saw_call(
                self._now(), first.output_tokens, 0 if hidden else first.first_s, first.last_s
            )
        if step.typical_s and not self._order.cut and not (first.counted and pace.by_tokens):
            # A call that did not end only shows that the server is slower than was thought.
            unfinished = missed or first is not self._winner
            pace.saw_slowdown(max(first.age_s / step.typical_s, pace.slowdown * 1.25 * unfinished))
        if (call := self._winner) and not missed:
            forcing_s = None if call.request.thought is None else call.first_s
            pace.saw_answer(max(1, call.output_tokens - call.thinking_tokens), forcing_s)

    def _account(self) -> GovernedReply:
        calls, last, now_s = self._calls, self._winner or self._calls[-1], self._now()
        if last.usage is None:
            raise ModelError("The stream ended before the reply did.", 502)
        more, answer = separate("".join(self._answer))
        prompt = last.usage.prompt_tokens
        if prompt is not None and len(calls) > 1:
            # The other call read the same prompt, without the thinking that a forced one is given.
            given = calls[0].trace.tokens if last.request.thought else 0
            prompt += max(0, prompt - given)
        fallback = not self._order.cut and last is not calls[0]
        return GovernedReply(
            answer=answer,
            thinking=calls[0].trace.text + more,
            budget=(last.request.budget or 0) if fallback else self._order.budget,
            forced=self._forced,
            fallback=fallback,
            late=now_s > self._due_s,
            seconds=now_s - self._order.arrived_s,
            time_left_s=self._due_s - now_s if self._due_s < math.inf else None,
            calls=len(calls),
            prompt_tokens=prompt,
            output_tokens=sum(call.output_tokens for call in calls),
            thinking_tokens=sum(call.thinking_tokens for call in calls),
            usage_estimated=not all(call.counted for call in calls),
            finish=last.usage.finish,
        )
