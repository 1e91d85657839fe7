"""Where the loop's events come from: a live call, or the replay of a stored trace."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple, Protocol

from thinkclock.core.traces import Trace, split_into_lines
from thinkclock.core.usage import End
from thinkclock.models.errors import ended_early
from thinkclock.models.protocol import Answer, Call, Event, Model, Thinking

_CHUNKS_PER_TURN = 64
"""A replay hands the event loop back this often, so that it holds up no call that is timed."""


class Arrival(NamedTuple):
    """An event, and how long after the start of its call it came."""

    event: Event
    at_s: float


class Stream(Protocol):
    """The events of one call, which its reader need not wait for without end."""

    @property
    def elapsed_s(self) -> float:
        """The time since the call was made."""
        ...

    async def next(self, patience_s: float = math.inf) -> Arrival | None:
        """The next event, or None if none comes in that time. A failed call raises ModelError."""
        ...

    async def aclose(self) -> None:
        """Hang up, unless the call has ended. It may be called more than once."""
        ...


class LiveStream(Stream):
    """Makes a call, and reads it in the background.

    A model's stream dies with a read that is cancelled. Reading in a task of its own lets the
    loop stop waiting, look at the time, and wait again.
    """

    def __init__(self, model: Model, call: Call) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._started_s = self._event_loop.time()
        self._arrivals: deque[Arrival] = deque()
        self._wake = asyncio.Event()
        self._reader = asyncio.create_task(self._read(model, call))
        self._reader.add_done_callback(lambda _: self._wake.set())

    @property
    def elapsed_s(self) -> float:
        return self._event_loop.time() - self._started_s

    async def next(self, patience_s: float = math.inf) -> Arrival | None:
        if not self._arrivals and not self._reader.done():
            await self._wait(patience_s)
        if self._arrivals:
            return self._arrivals.popleft()
        if self._reader.done():
            self._reader.result()  # raises what the call raised
            raise ended_early()
        return None

    async def aclose(self) -> None:
        if not self._reader.cancelling():
            self._reader.cancel()
        # A failure after the reader of this stream has lost interest is of no concern.
        await asyncio.gather(self._reader, return_exceptions=True)

    async def _wait(self, patience_s: float) -> None:
        """Sleep until an event arrives, the call fails, or the time is up."""
        self._wake.clear()
        if patience_s == math.inf:
            await self._wake.wait()
            return
        timer = self._event_loop.call_later(patience_s, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            timer.cancel()

    async def _read(self, model: Model, call: Call) -> None:
        async with aclosing(model.stream(call)) as events:
            async for event in events:
                self._arrivals.extend(_line_by_line(event, self.elapsed_s))
                self._wake.set()


class Replay(Stream):
    """Gives a trace's events again, at once, each with the time at which it first came."""

    def __init__(self, trace: Trace) -> None:
        self._arrivals = _arrivals_of(trace)
        self._given = 0
        self._elapsed_s = 0.0

    @property
    def elapsed_s(self) -> float:
        return self._elapsed_s

    async def next(self, patience_s: float = math.inf) -> Arrival:
        self._given += 1
        if self._given % _CHUNKS_PER_TURN == 0:
            await asyncio.sleep(0)
        arrival = next(self._arrivals)
        self._elapsed_s = arrival.at_s
        return arrival

    async def aclose(self) -> None:
        return


def _line_by_line(event: Event, at_s: float) -> list[Arrival]:
    """An event's arrivals. Thinking comes a line at a time, so that rules see each step's end."""
    if not isinstance(event, Thinking) or "\n" not in event.text:
        return [Arrival(event, at_s)]
    lines = split_into_lines(event.text, event.tokens)
    return [Arrival(replace(event, text=text, tokens=tokens), at_s) for text, tokens in lines]


def _arrivals_of(trace: Trace) -> Iterator[Arrival]:
    """The events that made a trace, up to and including an End."""
    tokens_before = 0
    last_s = 0.0
    for chunk in trace.chunks:
        yield Arrival(Thinking(chunk.text, chunk.tokens - tokens_before), chunk.at_s)
        tokens_before = chunk.tokens
        last_s = chunk.at_s

    sequel = trace.sequel
    if sequel is None:
        yield Arrival(End(finish="length"), last_s)
        return
    if sequel.first_answer_s is not None:
        yield Arrival(Answer(sequel.answer, None, sequel.fields), sequel.first_answer_s)
    yield Arrival(sequel.end, sequel.seconds)
