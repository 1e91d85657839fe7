"""One upstream call, read in the background so that the governor can watch the time."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from thinkclock.models.protocol import Answer, Model, Request, Thinking, Usage
from thinkclock.models.replies import Trace


class Call:
    """`turned` is set when the answer starts, the thinking reaches `cap`, or the call ends."""

    def __init__(
        self,
        model: Model,
        request: Request,
        on_event: Callable[["Call", Thinking | Answer], None],
        cap: float,
    ) -> None:
        self.request, self.cap = request, cap
        self.trace, self.answer_chunks = Trace(), 0
        self.usage: Usage | None = None
        self.handle: str | None = None
        self.first_s: float | None = None
        self.last_s = 0.0
        self.turned = asyncio.Event()
        self._now = asyncio.get_running_loop().time
        self._start_s = self._now()
        self.task = asyncio.create_task(self._read(model, on_event))
        self.task.add_done_callback(lambda _: self.turned.set())

    @property
    def age_s(self) -> float:
        return self._now() - self._start_s

    @property
    def counted(self) -> bool:
        return self.usage is not None and self.usage.output_tokens is not None

    @property
    def output_tokens(self) -> int:
        """As reported; a call that was hung up on reports nothing, so its chunks are counted."""
        return (self.usage and self.usage.output_tokens) or self.trace.tokens + self.answer_chunks

    @property
    def thinking_tokens(self) -> int:
        return (self.usage and self.usage.thinking_tokens) or self.trace.tokens

    def token_s(self, window: int) -> float | None:
        """The time per token over the last chunks, with any stall since."""
        pieces = self.trace.pieces[-window:]
        if len(pieces) < 4:
            return None
        tokens = max(1, pieces[-1].tokens - pieces[0].tokens)
        return max(
            (pieces[-1].at_s - pieces[0].at_s) / tokens,
            (self.age_s - pieces[0].at_s) / (tokens + 1),
        )

    async def wait(self, seconds: float) -> None:
        """Until it turns, or for that long."""
        timer = asyncio.get_running_loop().call_later(seconds, self.turned.set)
        await self.turned.wait()
        timer.cancel()
        self.turned.clear()

    async def hang_up(self) -> None:
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)

    async def _read(
        self, model: Model, on_event: Callable[["Call", Thinking | Answer], None]
    ) -> None:
        async with aclosing(model.stream(self.request)) as events:
            async for event in events:
                if isinstance(event, Usage):
                    self.usage = event
                    continue
                self.last_s = self.age_s
                self.first_s = self.last_s if self.first_s is None else self.first_s
                if isinstance(event, Thinking):
                    self.trace.add(event, self.last_s)
                    self.handle = event.handle
                else:
                    self.answer_chunks += 1
                    self.turned.set()
                on_event(self, event)
                if self.trace.tokens >= self.cap and not self.answer_chunks:
                    self.turned.set()
                    if not self.handle:
                        return
