"""The calls of one reply: each one's stream, live or replayed, and its transcript."""

import asyncio
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

from thinkclock.core.chat import Json, ToolCall, tool_calls_of
from thinkclock.core.probes import bare_answer
from thinkclock.core.reply import (
    End,
    Identity,
    PromptCounts,
    Reply,
    Sequel,
    Trace,
    Usage,
    least_tokens,
    split_into_lines,
)
from thinkclock.models.answers import whole_fields
from thinkclock.models.protocol import Answer, Call, Event, Model, ModelError, Thinking, ended_early

_CANCEL_AGAIN_S = 0.25
"""How long a cancelled call gets to close its connection before it is cancelled again."""
SAME_MOMENT_S = 0.001
"""Event loops keep no finer time than this."""
_BURST_S = 0.1
"""Tokens that all come within this time say nothing of the speed at which they were written."""
_CHUNKS_PER_TURN = 64
"""A replay yields to the event loop after this many chunks, so as not to delay timed calls."""

_EMPTY_BLOCK_TOKENS = 5
"""The tokens of an empty thinking block: two tags with their padding, and the end token."""


class Arrival(NamedTuple):
    """An event, and how long after the start of its call it came."""

    event: Event
    at_s: float


class Stream(Protocol):
    """The events of one call, which can be read with a timeout."""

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
        self._waiter: asyncio.Future[None] | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_s = math.inf
        self._reader = asyncio.create_task(self._read(model, call))
        self._reader.add_done_callback(self._on_reader_done)
        self._next_cancel: asyncio.TimerHandle | None = None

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
        self._set_alarm(math.inf)
        if self._next_cancel is None:
            self._cancel_reader()
        # An error that comes after the stream was closed is ignored.
        await asyncio.gather(self._reader, return_exceptions=True)

    def _cancel_reader(self) -> None:
        """Cancel the reader until it ends. HTTP clients can swallow a cancel while connecting."""
        if self._reader.cancel():
            self._next_cancel = self._event_loop.call_later(_CANCEL_AGAIN_S, self._cancel_reader)

    def _on_reader_done(self, _: object) -> None:
        self._wake()
        if self._next_cancel is not None:
            self._next_cancel.cancel()

    async def _wait(self, patience_s: float) -> None:
        """Sleep until an event arrives, the call fails, or the time is up."""
        wake_s = self._event_loop.time() + patience_s
        # A cutoff asks for the same moment after every token, and setting a timer is costly.
        if not math.isclose(wake_s, self._alarm_s, rel_tol=0, abs_tol=SAME_MOMENT_S):
            self._set_alarm(wake_s)
        self._waiter = self._event_loop.create_future()
        await self._waiter

    def _set_alarm(self, wake_s: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_s = wake_s
        self._alarm = None if wake_s == math.inf else self._event_loop.call_at(wake_s, self._ring)

    def _ring(self) -> None:
        self._set_alarm(math.inf)
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def _read(self, model: Model, call: Call) -> None:
        """The background task: timestamp and queue the call's events, until it is cancelled."""
        try:
            async with aclosing(model.stream(call)) as events:
                async for event in events:
                    if self._next_cancel is not None:
                        return
                    self._arrivals.extend(_line_by_line(event, self.elapsed_s))
                    self._wake()
        except asyncio.CancelledError:
            # Our own cancel ends here. The task would keep the error, whose traceback leads back
            # to this stream, and that cycle would hold its memory until a full collection.
            if self._next_cancel is None:
                raise


class ReplayStream(Stream):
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


@dataclass
class Transcript:
    """All that one call has given so far. Its times run from the start of that call.

    Attributes:
        call: What was sent.
        started_s: When it was sent, counted from the reply's first call.
        trace: Its thinking.
        handle: What the server needs to end that thinking, if it can.
        answer_parts: The text of its answer, in chunks.
        field_deltas: The rest of its message, such as `tool_calls`, in chunks too.
        answer_tokens: The tokens of those chunks; a guess, where the server did not say.
        first_token_s: When its first chunk of either kind came.
        first_answer_s: When the first chunk of its answer came.
        last_token_s: When its latest chunk came.
        latest_s: When its latest event came, its End included.
        end: Its last event. None while it runs, and for a call that was hung up on.
        estimated_tokens: For such a call, an estimate of its output that counts what was not shown.
        may_run_on: Whether its server may have gone on to its cap, and billed all of that.
    """

    call: Call
    started_s: float = 0.0
    trace: Trace = field(default_factory=Trace)
    handle: str | None = None
    answer_parts: list[str] = field(default_factory=list)
    field_deltas: list[Mapping[str, Any]] = field(default_factory=list)
    answer_tokens: int = 0
    first_token_s: float | None = None
    first_answer_s: float | None = None
    last_token_s: float = 0.0
    latest_s: float = 0.0
    end: End | None = None
    estimated_tokens: int = 0
    may_run_on: bool = False

    def add(self, event: Event, at_s: float) -> None:
        """Take in the call's next event."""
        self.latest_s = at_s
        if isinstance(event, End):
            self.end = event
            return
        self.last_token_s = at_s
        if self.first_token_s is None:
            self.first_token_s = at_s
        if isinstance(event, Thinking):
            self.trace.add(event.text, event.tokens, at_s)
            self.handle = event.handle
            self.trace.prompt = event.prompt or self.trace.prompt
        else:
            self._add_answer(event, at_s)

    def with_prefix(self, event: Event) -> Event:
        """An event, with the call's answer prefix put back if this is the answer's first text."""
        prefix = self.call.answer_prefix
        if prefix and isinstance(event, Answer) and event.text and not any(self.answer_parts):
            return replace(event, text=prefix + event.text)
        return event

    def _add_answer(self, event: Answer, at_s: float) -> None:
        if self.first_answer_s is None:
            self.first_answer_s = at_s
        self.answer_parts.append(event.text)
        self.answer_tokens += least_tokens(event.text) if event.tokens is None else event.tokens
        if event.fields:
            self.field_deltas.append(event.fields)

    @property
    def answer_fields(self) -> Json:
        """The answer's other fields, such as its tool calls, put together from `field_deltas`."""
        return whole_fields(self.field_deltas) if self.field_deltas else {}

    @property
    def answering(self) -> bool:
        """Whether the answer has begun."""
        return self.first_answer_s is not None

    @property
    def skipped_thinking(self) -> bool:
        """Whether the model was free to think, and answered with no thinking, shown or hidden."""
        if not self.call.may_think or self.call.budget.is_off or not self.answering:
            return False
        hidden_tokens = self.thinking_tokens
        if hidden_tokens is None:
            hidden_tokens = self.output_tokens - self.answer_tokens
        return not self.trace.text.strip() and hidden_tokens <= _EMPTY_BLOCK_TOKENS

    @property
    def counted(self) -> bool:
        """Whether the server has said how many tokens it wrote."""
        return self.end is not None and self.end.output_tokens is not None

    @property
    def streamed_tokens(self) -> int:
        """The tokens in the chunks that have arrived."""
        return self.trace.tokens + self.answer_tokens

    @property
    def output_tokens(self) -> int:
        """The server's count of output tokens; failing that, the sum over the streamed chunks."""
        if self.end is not None and self.end.output_tokens:
            return self.end.output_tokens
        return max(self.streamed_tokens, self.estimated_tokens)

    @property
    def abandoned_tokens(self) -> int:
        """The most that it may have been billed for, after it was hung up on."""
        if not self.may_run_on:
            return 0
        return max(0, (self.call.request.max_tokens or 0) - self.output_tokens)

    @property
    def steady_token_s(self) -> float | None:
        """A whole call's time per token; None if it came in one burst, as a tool call may."""
        is_hidden = bool(self.thinking_tokens) and not self.trace.chunks
        writing_s = self.last_token_s - (0.0 if is_hidden else self.first_token_s or 0.0)
        if not self.counted or not self.output_tokens or writing_s < _BURST_S:
            return None
        return writing_s / self.output_tokens

    @property
    def is_forced(self) -> bool:
        """Whether its call is the one that gets an answer once the thinking is over."""
        return self.call.given_thinking is not None

    @property
    def prompt(self) -> PromptCounts:
        """What the server has said of its prompt: at its end, or else when its thinking began."""
        if self.end is None or self.end.prompt_tokens is None:
            return self.trace.prompt
        end = self.end
        return PromptCounts(
            end.prompt_tokens,
            end.cached_tokens,
            end.cache_write_tokens,
            end.long_cache_write_tokens,
        )

    @property
    def thinking_tokens(self) -> int | None:
        """The thinking tokens, from the server's usage or else the stream; None if unknown."""
        if self._believes_reported_thinking:
            return self._reported_thinking
        if self.estimated_tokens:
            return self.output_tokens
        if self.trace.chunks or self._reported_thinking is not None:
            return self.trace.tokens
        return None

    @property
    def thinking_estimated(self) -> bool:
        """Whether `thinking_tokens` rests on a guess at each chunk's tokens."""
        is_guessed = self.trace.estimated or self.estimated_tokens > 0
        return is_guessed and not self._believes_reported_thinking

    @property
    def _reported_thinking(self) -> int | None:
        return None if self.end is None else self.end.thinking_tokens

    @property
    def _believes_reported_thinking(self) -> bool:
        """Whether to use the server's count of thinking tokens rather than the stream's.

        Some servers report 0 for thinking that they have just streamed. vLLM reports a whole
        answer as thinking, if it was the prompt that closed the thinking.
        """
        reported = self._reported_thinking
        if not reported:
            return False
        if self.trace.chunks and not self.trace.estimated:
            return False  # the server has counted each chunk, and those counts leave the tags out
        if not self.trace.chunks and self.call.thought is not None:
            return False
        least_answer = max(sum(map(bool, self.answer_parts)), bool(self.field_deltas))
        return not self.counted or reported + least_answer <= self.output_tokens

    def sequel(self) -> Sequel | None:
        """All that followed the thinking, as a trace keeps it; None unless the call has ended."""
        if self.end is None:
            return None
        answer = "".join(self.answer_parts)
        return Sequel(answer, self.answer_fields, self.first_answer_s, self.latest_s, self.end)


@dataclass
class ProbeCall:
    """A call that asks for a brief answer after some of the thinking, while that goes on.

    Attributes:
        thinking_tokens: How much thinking it was given.
        transcript: The call, as far as it has got.
        confidence: How sure the model is; None until the call has ended, or if the server gives
            no logprobs.
        error: How the call failed, if it did.
    """

    thinking_tokens: int
    transcript: Transcript
    confidence: float | None = None
    error: ModelError | None = None

    @property
    def answer(self) -> str:
        """The brief answer, with its prefix."""
        return "".join(self.transcript.answer_parts)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tools that it calls."""
        return tool_calls_of(self.transcript.answer_fields)

    @property
    def bare_answer(self) -> str:
        """Its answer as a stop rule sees it."""
        return bare_answer(self.answer, self.transcript.call.answer_prefix, self.tool_calls)

    @property
    def has_ended(self) -> bool:
        """Whether its call has ended, well or not."""
        return self.transcript.end is not None or self.error is not None


class CallStarted(NamedTuple):
    """The loop has made a call. Its transcript grows as the call goes on."""

    transcript: Transcript


class ProbeStarted(NamedTuple):
    """The loop has started a probe beside the thinking."""

    probe: ProbeCall


class StoppedAtProbe(NamedTuple):
    """The stop rule has ended the thinking at a probe's step.

    Attributes:
        probe: That probe.
        is_answer: Whether its answer is the reply's. If so, it is also the next CallStarted.
    """

    probe: ProbeCall
    is_answer: bool


LoopEvent: TypeAlias = Thinking | Answer | CallStarted | ProbeStarted | StoppedAtProbe | Reply
"""What the thinking loop yields. The Reply comes last."""


@dataclass
class Calls:
    """All the calls of one reply, gathered from its loop's events.

    Attributes:
        transcripts: Those that make the reply, with the one that gives the answer last.
        probes: Those that were started beside the thinking.
        stop: The probe at which the thinking stopped, if it did.
    """

    transcripts: list[Transcript] = field(default_factory=list)
    probes: list[ProbeCall] = field(default_factory=list)
    stop: StoppedAtProbe | None = None

    def add(self, event: LoopEvent) -> None:
        """Take in the loop's next event."""
        if isinstance(event, CallStarted):
            self.transcripts.append(event.transcript)
        elif isinstance(event, ProbeStarted):
            self.probes.append(event.probe)
        elif isinstance(event, StoppedAtProbe):
            self.stop = event

    @property
    def is_answered_by_probe(self) -> bool:
        """Whether the last of `transcripts` is a probe's answer, and took no call of its own."""
        return self.stop is not None and self.stop.is_answer

    @property
    def thinking(self) -> Trace:
        """What the first call has thought, or has replayed; nothing if it was not made."""
        if not self.transcripts or self.transcripts[0].is_forced:
            return Trace()
        return self.transcripts[0].trace

    @property
    def every_call(self) -> list[Transcript]:
        """The transcript of each call that the server got, probes included."""
        return [*self.transcripts, *(probe.transcript for probe in self._other_probes)]

    @property
    def probe_tokens(self) -> int:
        """The tokens that the probes wrote."""
        return sum(probe.transcript.output_tokens for probe in self.probes)

    @property
    def identity(self) -> Identity:
        """What the server calls its model, in the calls that have ended."""
        identity = Identity()
        for transcript in self.every_call:
            if transcript.end is not None:
                identity = identity.updated(*transcript.end.identity)
        return identity

    def usage(self) -> Usage:
        """The tokens and the time of them all together."""
        last = self.transcripts[-1]
        first_tokens_s = [
            each.started_s + each.first_token_s
            for each in self.transcripts
            if each.first_token_s is not None
        ]
        first_answer_s = None
        if last.first_answer_s is not None:
            first_answer_s = last.started_s + last.first_answer_s
        # A cancelled call reports no usage, so its chunks are counted. But a server that
        # reports nothing for a whole call may hide tokens too, and then the total is unknown.
        output_tokens = None
        if last.counted:
            output_tokens = sum(each.output_tokens for each in self.every_call)
        thinking_tokens = _sum_of_known(each.thinking_tokens for each in self.transcripts)
        if thinking_tokens is None and last.is_forced:
            thinking_tokens = 0
        prompts = [each.prompt for each in self.every_call]
        return Usage(
            prompt_tokens=self._prompt_tokens(),
            cached_tokens=_sum_of_known(each.cached_tokens for each in prompts),
            cache_write_tokens=_sum_of_known(each.cache_write_tokens for each in prompts),
            long_cache_write_tokens=_sum_of_known(each.long_cache_write_tokens for each in prompts),
            abandoned_tokens=sum(each.abandoned_tokens for each in self.transcripts),
            thinking_tokens=thinking_tokens,
            output_tokens=output_tokens,
            thinking_estimated=any(each.thinking_estimated for each in self.transcripts),
            first_token_s=min(first_tokens_s, default=None),
            first_answer_s=first_answer_s,
            seconds=last.started_s + last.latest_s,
        )

    def spent(self) -> Usage:
        """As `usage`, but for any request: one with no answer is counted as far as it got."""
        if not any(
            each.first_token_s is not None or each.estimated_tokens for each in self.transcripts
        ):
            return Usage()
        output_tokens = sum(each.output_tokens for each in self.every_call)
        return replace(self.usage(), output_tokens=output_tokens)

    @property
    def _other_probes(self) -> list[ProbeCall]:
        """The probes that are not among `transcripts`."""
        answering = self.stop.probe if self.stop and self.stop.is_answer else None
        return [probe for probe in self.probes if probe is not answering]

    def _prompt_tokens(self) -> int | None:
        """The prompt tokens of all calls. Any that went unreported are inferred from the last."""
        *earlier, last = self.transcripts
        total = last.prompt.tokens
        if total is None:
            return None
        # Each read the same prompt, apart from the thinking that a forced call is given.
        given_tokens = self.thinking.tokens if last.call.given_thinking else 0
        if self.stop is not None:
            given_tokens = self.stop.probe.thinking_tokens
        without_thinking = max(0, total - given_tokens)
        for call in earlier:
            total += call.prompt.tokens or without_thinking
        for probe in self._other_probes:
            total += probe.transcript.prompt.tokens or without_thinking + probe.thinking_tokens
        return total


def _sum_of_known(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
