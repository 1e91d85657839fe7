"""A model of the user's own: taking it in, and checking that it keeps the protocol."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Json, Request
from thinkclock.core.concurrency import run_to_end
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.reply import End
from thinkclock.models.protocol import (
    Answer,
    Call,
    Capabilities,
    Control,
    Event,
    Events,
    Model,
    Thinking,
)

_PROMPT = "How many days are there in six weeks?"
_ROOM_TOKENS = 2048
_FEW_TOKENS = 4
_THOUGHT = "Six times seven is forty-two."
_HANG_UP_S = 5.0
"""A stream that takes longer than this to close is assumed to be still generating."""


class OwnModel(Model):
    """A user's object, with the protocol's defaults for whatever it lacks.

    It is not closed after use: it stays the user's, who may use it again.

    Raises:
        InputError: The object is no model.
    """

    def __init__(self, model: Model) -> None:
        if isinstance(model, type):
            raise InputError(f"`model` is the class {model.__name__}; give an instance of it.")
        name = getattr(model, "name", None)
        if not (isinstance(name, str) and name and callable(getattr(model, "stream", None))):
            raise InputError(
                f"`model` is of the type {type(model).__name__}; give PROVIDER:NAME, or an object "
                "with a name and a method stream(call), as thinkclock.Model describes."
            )
        self._model = model
        self.name = name
        self.capabilities = _capabilities_of(model)

    async def stream(self, call: Call) -> Events:
        events: object = self._model.stream(call)
        if not isinstance(events, AsyncGenerator):
            if asyncio.iscoroutine(events):
                events.close()  # or Python warns that it was never awaited
            raise self.fault("stream must be an async generator: an async def that yields")
        has_ended = False
        async with aclosing(events):
            async for event in events:
                is_text = isinstance(event, Thinking | Answer) and isinstance(event.text, str)
                if not is_text and not isinstance(event, End):
                    raise self.fault(
                        f"stream gave {quoted(repr(event))}; yield Thinking(text), Answer(text) "
                        "and last End()"
                    )
                if isinstance(event, End):
                    event = replace(event, logprobs=tuple(event.logprobs or ()))
                yield event
                has_ended = isinstance(event, End)
        if not has_ended:
            raise self.fault("stream ended with no End; yield exactly one End, after the Answer")

    def preview(self, call: Call) -> Json:
        return getattr(self._model, "preview", super().preview)(call)

    async def render(self, call: Call) -> str | None:
        return await getattr(self._model, "render", super().render)(call)

    async def stop_thinking(self, handle: str) -> bool:
        return await getattr(self._model, "stop_thinking", super().stop_thinking)(handle)

    def fault(self, problem: str) -> InputError:
        """The error for a way in which it breaks the protocol."""
        return InputError(f"The model {quoted(self.name)}: {problem}.")


def _capabilities_of(model: Model) -> Capabilities:
    capabilities = getattr(model, "capabilities", Capabilities())
    try:
        # The loop compares controls by identity, and a user may well write them as words.
        return replace(capabilities, controls=tuple(map(Control, capabilities.controls)))
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            "`model`: its capabilities must be a thinkclock.Capabilities, whose controls are among "
            "cut, budget and effort."
        ) from None


def check_model(model: Model, prompt: str = _PROMPT) -> None:
    """Check that a model of your own keeps the `Model` protocol. It is called a few times.

    Thinking has to come first, then the answer, then one End. `max_tokens` has to cap them. A
    stream has to close when its reader hangs up, and the next call has to work. Under the control
    `cut`, a model that is handed a thought has to answer without thinking again; and under
    `budget`, it has to keep to the number that it is sent.

    Args:
        model: The model to check.
        prompt: A question that makes it think, and that it answers within 2,048 tokens.

    Raises:
        InputError: It breaks the protocol. The message says how.
        ModelError: One of its calls failed.

    Example:
        thinkclock.check_model(MyModel())
    """
    if isinstance(model, str):
        raise InputError("`model` is a name; check_model takes a model object of your own.")
    request = replace(Request.of_prompt(prompt), max_tokens=_ROOM_TOKENS, temperature=0)
    run_to_end(_check(OwnModel(model), request))


async def _check(model: OwnModel, request: Request) -> None:
    """Make the calls that `check_model` describes, and raise at the first breach."""
    controls = model.capabilities.controls
    await _check_hang_up(model, request)

    thinking, answer, _ = await _checked_call(model, Call(request))
    if not answer:
        raise model.fault("it gave no Answer; give `prompt` a question that it can answer")
    if Control.CUT in controls and not thinking:
        raise model.fault(
            "it gave no Thinking to cut; yield that, or give `prompt` a question that needs it"
        )

    thinking, answer, end = await _checked_call(
        model, Call(replace(request, max_tokens=_FEW_TOKENS))
    )
    if max(_tokens_in(thinking) + _tokens_in(answer), end.output_tokens or 0) > _FEW_TOKENS:
        raise model.fault("it wrote past call.request.max_tokens, which caps thinking and answer")

    if Control.CUT in controls:
        thinking, answer, _ = await _checked_call(model, Call(request, thought=_THOUGHT))
        if thinking or not answer:
            raise model.fault("given call.thought, it has to answer without thinking again")
    if Control.BUDGET in controls and not model.capabilities.budget_is_hint:
        budget = max(_FEW_TOKENS, model.capabilities.least_budget)
        thinking, _, end = await _checked_call(model, Call(request, Budget(budget)))
        if max(_tokens_in(thinking), end.thinking_tokens or 0) > budget:
            raise model.fault("it thought past call.budget.tokens")


async def _check_hang_up(model: OwnModel, request: Request) -> None:
    """Check that a stream closes promptly when its reader leaves after one event."""
    events = model.stream(Call(request))
    await anext(events, None)
    try:
        async with asyncio.timeout(_HANG_UP_S):
            await events.aclose()
    except (TimeoutError, RuntimeError):  # the latter is for a generator that yields on
        raise model.fault("its stream has to end when it is closed, as a cut does") from None


async def _checked_call(model: OwnModel, call: Call) -> tuple[list[Thinking], list[Answer], End]:
    """A call's thinking, answer and End, if they came in that order."""
    events: list[Event] = [event async for event in model.stream(call)]
    thinking = [event for event in events if isinstance(event, Thinking)]
    answer = [event for event in events if isinstance(event, Answer)]
    ends = [event for event in events if isinstance(event, End)]
    if len(ends) != 1 or events != [*thinking, *answer, *ends]:
        raise model.fault("stream has to give the Thinking, then the Answer, then exactly one End")
    return thinking, answer, ends[0]


def _tokens_in(chunks: list[Thinking] | list[Answer]) -> int:
    """A lower bound on the chunks' tokens: a chunk with text but no count is taken as one."""
    return sum(bool(chunk.text) if chunk.tokens is None else chunk.tokens for chunk in chunks)
