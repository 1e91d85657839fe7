"""A modelled server that replays recorded traces, and slows as more of them stream at once."""

import asyncio
import heapq
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from thinkclock.core.reply import End
from thinkclock.core.time import loop_time_s
from thinkclock.models.protocol import Answer, Call, Events, Model, Thinking

RIGHT = "right"
_SAME_TOKEN = 1e-4
"""Progress this near to a goal has reached it, but for rounding."""


class Batch:
    """Streams that all advance at one speed, which falls with their number.

    Args:
        alone_s: The time per token of a single stream.
        per_stream_s: What each other stream adds to that.

    Attributes:
        slowdown: How many times its usual time each token takes.
    """

    def __init__(self, alone_s: float, per_stream_s: float) -> None:
        self._alone_s = alone_s
        self._per_stream_s = per_stream_s
        self.slowdown = 1.0
        self._streams = 0
        self._progress = 0.0
        self._progress_at_s = 0.0
        self._goals: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = count()
        self._timer: asyncio.TimerHandle | None = None

    def progress(self) -> float:
        """The tokens that a stream would have got, had it run from the very start."""
        now_s = loop_time_s()
        if self._streams:
            self._progress += (now_s - self._progress_at_s) / self._token_s
        self._progress_at_s = now_s
        return self._progress

    def change_streams(self, change: int) -> None:
        """Have streams join the batch, or leave it."""
        self.progress()
        self._streams += change
        self._set_timer()

    def slow_down(self, slowdown: float) -> None:
        """From now on, each token takes this many times its usual time."""
        self.progress()
        self.slowdown = slowdown
        self._set_timer()

    async def reach(self, goal: float) -> None:
        """Wait until `progress` has got so far."""
        reached = asyncio.get_running_loop().create_future()
        heapq.heappush(self._goals, (goal, next(self._order), reached))
        if self._goals[0][2] is reached:
            self._set_timer()
        await reached

    @property
    def _token_s(self) -> float:
        return self.slowdown * (self._alone_s + self._per_stream_s * (self._streams - 1))

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._goals and self._streams:
            wait_s = (self._goals[0][0] - self.progress()) * self._token_s
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._wake)

    def _wake(self) -> None:
        progress = self.progress()
        while self._goals and self._goals[0][0] <= progress + _SAME_TOKEN:
            _, _, reached = heapq.heappop(self._goals)
            if not reached.done():
                reached.set_result(None)
        self._set_timer()


class RecordedAnswer(NamedTuple):
    """What a model answered after so much of its thinking."""

    thinking_tokens: int
    correct: bool
    answer_tokens: int


class ReplayedServer(Model):
    """A prompt names a trace. Thinking that stops between two recorded answers gets the earlier.

    Args:
        traces: Each trace's answers, from that with no thinking to that at its end.
        batch: Its speed.
        first_token_s: The wait before each call joins the batch.
        chunk_tokens: How much thinking it streams at a time.
    """

    name = "replayed"

    def __init__(
        self,
        traces: Mapping[str, Sequence[RecordedAnswer]],
        batch: Batch,
        first_token_s: float,
        chunk_tokens: int,
    ) -> None:
        self._traces = traces
        self._batch = batch
        self._first_token_s = first_token_s
        self._chunk_tokens = chunk_tokens

    async def stream(self, call: Call) -> Events:
        answers = self._traces[call.request.prompt]
        thinking = 0
        if call.may_think:
            thinking = answers[-1].thinking_tokens
            if call.budget.tokens is not None:
                thinking = min(thinking, call.budget.tokens)
        # A token is one character here, so a prefilled thought shows how far the thinking got.
        reached = thinking + len(call.thought or "")
        answer = [each for each in answers if each.thinking_tokens <= reached][-1]
        step = self._chunk_tokens
        sizes = [min(left, step) for left in range(thinking, 0, -step)]
        chunks: list[Thinking | Answer] = [Thinking("." * size, size) for size in sizes]
        chunks += [Answer(RIGHT if answer.correct else "wrong", 1)]
        chunks += [Answer("", answer.answer_tokens - 1)]

        await asyncio.sleep(self._first_token_s)
        self._batch.change_streams(+1)
        try:
            goal = self._batch.progress()
            for chunk in chunks:
                goal += chunk.tokens or 0
                await self._batch.reach(goal)
                yield chunk
        finally:
            self._batch.change_streams(-1)
        yield End(thinking_tokens=thinking, output_tokens=thinking + answer.answer_tokens)
