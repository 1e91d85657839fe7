"""The thinking loop: the one path from a request to a reply.

`measure`, the governor and the agents all go through it, and differ only in the cutoff that they
hand it. So the replies that a policy is fitted to are the replies that get served.

    think until the cutoff --> force an answer from the thinking so far --> reply
              |                                                               ^
              +-- the model ends its thinking first --> read its own answer --+

The answer is forced by a prefill, or for a model that takes none, by a handover.

Probes may run beside the thinking. A stop rule may end the thinking at one of them. That probe is
then the answer under a brief ending, and for a tool call or a schema.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from thinkclock.core import defaults
from thinkclock.core.budgets import LINE_PREFIX, Budget
from thinkclock.core.chat import Request
from thinkclock.core.reply import End, Reply, Trace
from thinkclock.models.protocol import Answer, Call, Control, Model, Prefill, Thinking, ended_early
from thinkclock.models.tags import split_off_deliberation
from thinkclock.thinking.calls import (
    SAME_MOMENT_S,
    Arrival,
    Calls,
    CallStarted,
    LiveStream,
    LoopEvent,
    ProbeCall,
    ProbeStarted,
    ReplayStream,
    StoppedAtProbe,
    Stream,
    Transcript,
)
from thinkclock.thinking.forcing import Forcing, as_end_of_thinking, closed_answer
from thinkclock.thinking.probing import CurrentRule, Prober
from thinkclock.thinking.rules import STOP, ChunksAfter, Cutoff, FirstOf, TokenCap

LoopEvents: TypeAlias = AsyncGenerator[LoopEvent, None]

_CHUNKS_TO_OBEY = 8
"""A server that agreed to stop thinking gets this many more chunks before its call is closed."""


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """How one reply's thinking is limited: by a cutoff here, or by the server.

    Attributes:
        cutoff: What cuts the thinking. With None, the reply is one call, read to its end.
        forcing: How the answer is forced after a cut.
        latest_prefill: Gives the prefill to force with, if that may still be found out while the
            model thinks. It then overrides the one in `forcing`.
        stop_rule: With a cutoff, gives the rule by which a probe may end the thinking sooner.
        server_budget: A budget for the server itself to enforce.
        first_call_cap: A `max_tokens` for the first call alone, in case it is hung up on in vain.
        token_s: The model's time per token, if known, to estimate thinking that it does not show.
        default_thinking: Whether the server is told nothing of thinking, not even `unlimited`.
        end_by_s: When an answer that has begun is cut off, on the event loop's clock.
    """

    cutoff: Cutoff | None = None
    forcing: Forcing = field(default_factory=Forcing)
    latest_prefill: Callable[[], Prefill] | None = None
    stop_rule: CurrentRule | None = None
    server_budget: Budget = field(default_factory=Budget)
    first_call_cap: int | None = None
    token_s: float | None = None
    default_thinking: bool = False
    end_by_s: float = math.inf


class ThinkingLoop:
    """Takes one request through its thinking to its answer. Each loop is run once."""

    def __init__(self, model: Model, request: Request, settings: LoopSettings) -> None:
        self._model = model
        self._request = request
        self._settings = settings
        self._forcing = settings.forcing
        self._is_brief = settings.forcing.is_brief(request)
        self._open_streams = AsyncExitStack()
        self._calls = Calls()
        self._was_cut = False
        self._thinking_s = 0.0

    async def events(self, replay: Trace | None = None, *, forces: bool = True) -> LoopEvents:
        """Think and answer, and yield all that happens. Closing this hangs up.

        Args:
            replay: Thinking that was recorded for this request, to go through in place of a
                first call. The reply's times are then that trace's, plus the forced answer's.
            forces: With False, no answer is forced, and there is no Reply at the end.
        """
        async with self._open_streams:
            stages = [self._think(replay)]
            if forces:
                stages.append(self._force_answer())
            for stage in stages:
                async with aclosing(stage):
                    async for event in stage:
                        self._calls.add(event)
                        yield event
        if forces:
            yield self._reply()

    async def run(self, replay: Trace | None = None, calls: Calls | None = None) -> Reply:
        """The reply alone. Its calls are added to `calls`, for a caller that wants those too."""
        async for event in self.events(replay):
            if calls is not None:
                calls.add(event)
        assert isinstance(event, Reply)
        return event

    async def record(self, calls: Calls | None = None) -> Trace:
        """Think, and force nothing. The trace can be replayed under any stricter cutoff."""
        calls = Calls() if calls is None else calls
        async for event in self.events(forces=False):
            calls.add(event)
        if not calls.transcripts:
            return Trace()
        return replace(calls.thinking, sequel=calls.transcripts[0].sequel())

    async def _think(self, replay: Trace | None) -> LoopEvents:
        """The first call, with any answer that the model goes on to give in it."""
        settings = self._settings
        cutoff = settings.cutoff
        if cutoff is not None and cutoff.wait_s(Trace(), 0.0) <= STOP:
            return
        request = self._request
        if settings.first_call_cap is not None:
            request = replace(request, max_tokens=settings.first_call_cap)
        call = Call(
            request,
            settings.server_budget,
            stoppable=self._forcing.server_may_stop,
            default_thinking=settings.default_thinking,
        )
        stream, transcript = self._start(call, replay)
        yield CallStarted(transcript)

        answer_cap = None
        if cutoff is not None:
            async with aclosing(self._read_and_probe(stream, transcript, cutoff)) as events:
                async for event in events:
                    yield event
            self._was_cut = not transcript.answering and transcript.end is None
            # After a sure probe, the answer comes from that probe's step, and not from here.
            is_sure = self._calls.stop is not None
            if self._was_cut and not is_sure and await self._server_agrees_to_stop(transcript):
                grace = ChunksAfter(_CHUNKS_TO_OBEY, after_s=stream.elapsed_s)
                async for chunk in self._read_thinking(stream, transcript, grace):
                    yield chunk
            if not transcript.answering:
                await stream.aclose()
                self._thinking_s = stream.elapsed_s
                self._bill_abandoned(transcript, settings.token_s)
                return
            answer_cap = self._forcing.answer_tokens
        async for chunk in self._read_to_end(stream, transcript, answer_cap):
            yield chunk

    def _bill_abandoned(self, first: Transcript, token_s: float | None) -> None:
        """Estimate what a call that was hung up on will be billed for, beyond what it showed."""
        capabilities = self._model.capabilities
        if first.end is not None:
            return
        first.may_run_on = capabilities.ignores_hang_up
        is_hidden = capabilities.is_hosted or (self._forcing.hands_over and not first.trace.chunks)
        if is_hidden and token_s:
            cap = first.call.request.max_tokens or math.inf
            first.estimated_tokens = round(min(self._thinking_s / token_s, cap))

    async def _read_and_probe(
        self, stream: Stream, transcript: Transcript, cutoff: Cutoff
    ) -> LoopEvents:
        """The thinking, with any probes beside it."""
        stop_rule = self._settings.stop_rule
        if stop_rule is None:
            async for event in self._read_thinking(stream, transcript, cutoff):
                yield event
            return
        prober = Prober(self._model, self._latest_forcing, self._request, stop_rule)
        async with aclosing(prober):
            either = FirstOf((prober, cutoff))
            async for event in self._read_thinking(stream, transcript, either, prober):
                yield event
        if prober.stopped_at is not None:
            yield StoppedAtProbe(prober.stopped_at, self._forcing.probe_is_answer(self._request))

    async def _read_thinking(
        self, stream: Stream, transcript: Transcript, cutoff: Cutoff, prober: Prober | None = None
    ) -> LoopEvents:
        """Read until the answer begins, the call ends, or the cutoff says to stop."""
        while not transcript.answering and transcript.end is None:
            wait_s = cutoff.wait_s(transcript.trace, stream.elapsed_s)
            if wait_s <= STOP:
                return
            if prober is not None and (probe := prober.probe_if_due(transcript.trace)):
                yield ProbeStarted(probe)
            arrival = await stream.next(wait_s)
            if arrival is None:
                continue
            if self._is_brief:
                arrival = as_end_of_thinking(arrival, transcript)
            if chunk := _take(arrival, transcript):
                yield chunk

    async def _server_agrees_to_stop(self, transcript: Transcript) -> bool:
        """Where the server can close the thinking itself, which saves a call, ask it to."""
        return transcript.handle is not None and await self._model.stop_thinking(transcript.handle)

    async def _force_answer(self) -> LoopEvents:
        """Force an answer from the thinking so far, unless the first call has answered."""
        calls = self._calls
        first = next(iter(calls.transcripts), None)
        if self._settings.cutoff is None or (first is not None and first.answering):
            return
        if first is not None and first.end is not None and first.end.finish == "content_filter":
            return  # a refusal is the reply, and is not to be got round by asking again
        if calls.stop is not None and calls.stop.is_answer:
            for event in self._answer_of(calls.stop.probe):
                yield event
            return

        thought = calls.thinking.text
        if calls.stop is not None:
            # The thinking went on for a few tokens while the probe ran, into half a sentence.
            thought = calls.stop.probe.transcript.call.thought or thought
        spent_tokens = 0
        if first is not None:
            spent_tokens = first.output_tokens if first.counted else first.streamed_tokens
        forcing = self._latest_forcing()
        if forcing.hands_over:
            call = forcing.handover(self._request, thought, spent_tokens, self._model.capabilities)
        else:
            call = forcing.call(self._request, thought, spent_tokens)
        stream, transcript = self._start(call)
        yield CallStarted(transcript)
        async for chunk in self._read_to_end(stream, transcript):
            yield chunk
        if first is not None and self._settings.token_s is None:
            self._bill_abandoned(first, transcript.steady_token_s)

    def _latest_forcing(self) -> Forcing:
        latest_prefill = self._settings.latest_prefill
        if latest_prefill is None:
            return self._forcing
        return replace(self._forcing, prefill=latest_prefill())

    def _answer_of(self, probe: ProbeCall) -> list[LoopEvent]:
        """The events that emit a probe's answer as the reply's, in one chunk."""
        probed = probe.transcript
        assert probed.end is not None  # a rule sees only probes that have ended
        transcript = Transcript(probed.call, started_s=self._thinking_s)
        answer = Answer(probe.answer, probed.answer_tokens, probed.answer_fields or None)
        transcript.add(answer, 0.0)
        transcript.add(probed.end, 0.0)
        return [CallStarted(transcript), answer]

    def _start(self, call: Call, replay: Trace | None = None) -> tuple[Stream, Transcript]:
        """Start a call, live or replayed from a trace, with an empty transcript."""
        transcript = Transcript(call, started_s=self._thinking_s)
        stream: Stream
        if replay is None:
            stream = LiveStream(self._model, call)
        else:
            stream = ReplayStream(replay)
            transcript.trace.estimated = replay.estimated
            transcript.trace.prompt = replay.prompt
        self._open_streams.push_async_callback(stream.aclose)
        return stream, transcript

    async def _read_to_end(
        self, stream: Stream, transcript: Transcript, answer_cap: int | None = None
    ) -> LoopEvents:
        """Read the rest of a call, or end it here if its answer runs out of tokens or of time."""
        now = asyncio.get_running_loop().time
        while transcript.end is None:
            time_left_s = self._settings.end_by_s - now() if transcript.answering else math.inf
            if time_left_s < SAME_MOMENT_S:
                transcript.add(_cut_off(transcript), stream.elapsed_s)
                return
            arrival = await stream.next(time_left_s)
            if arrival is None:
                continue
            is_full = answer_cap is not None and transcript.answer_tokens >= answer_cap
            if is_full and not isinstance(arrival.event, End):
                # The server's own limit also covers thinking that the model did not use.
                arrival = Arrival(_cut_off(transcript), arrival.at_s)
            for each in closed_answer(arrival, transcript) or [arrival]:
                if chunk := _take(each, transcript):
                    yield chunk

    def _reply(self) -> Reply:
        """Assemble the Reply from the transcripts, once the last call has ended."""
        transcripts = self._calls.transcripts
        last = transcripts[-1]
        if last.end is None:
            raise ended_early()
        deliberation = ""
        answer = "".join(last.answer_parts)
        # A call that showed its thinking has closed that itself, and so has a hosted service.
        # Any later tag is then just text.
        if not last.trace.chunks and not self._model.capabilities.is_hosted:
            deliberation, answer = split_off_deliberation(answer)
        return Reply(
            thinking="".join(each.trace.text for each in transcripts) + deliberation,
            answer=answer,
            usage=self._calls.usage(),
            finish=last.end.finish,
            forced=self._was_cut or last.is_forced,
            fields=last.answer_fields,
            logprobs=last.end.logprobs,
            identity=self._calls.identity,
        )


def _cut_off(transcript: Transcript) -> End:
    """The End of a call whose answer is not read any further."""
    return End(finish="length", output_tokens=transcript.streamed_tokens)


def _take(arrival: Arrival, transcript: Transcript) -> Thinking | Answer | None:
    """Write an event into its transcript. Returns it as a chunk of the reply, unless it is End."""
    event = transcript.with_prefix(arrival.event)
    transcript.add(event, arrival.at_s)
    return None if isinstance(event, End) else event


@dataclass(frozen=True)
class Limits:
    """How a run holds replies to their budgets.

    Attributes:
        control: How a number of tokens is enforced.
        answer_tokens: The answer's own cap.
        max_thinking: The cap on thinking under budgets that set none: `unlimited`, and labels.
        answer_prefix: The words with which a forced answer starts.
        prefill: How the thought is handed to the server for that.
        brief_prefix: The words with which a brief answer starts.
        has_switch: Whether the model can turn its thinking off.
        budget_is_hint: Whether the server may think past a number that it is sent.
    """

    control: Control
    answer_tokens: int = defaults.ANSWER_TOKENS
    max_thinking: int = defaults.MAX_THINKING
    answer_prefix: str = ""
    prefill: Prefill = Prefill.CONTENT
    brief_prefix: str = LINE_PREFIX
    has_switch: bool = False
    budget_is_hint: bool = False

    def cuts(self, budget: Budget) -> bool:
        """Whether this budget is enforced here, by cutting. A label is always sent instead."""
        return self.control.hangs_up and budget.label is None

    def thinking_cap(self, budget: Budget) -> int:
        """The most thinking tokens that a budget allows."""
        if budget.is_off:
            return 0
        if budget.tokens is not None:
            return budget.tokens
        return self.max_thinking

    def output_cap(self, budget: Budget) -> int:
        """The most tokens that a reply under a budget may have, thinking and answer together."""
        thinking_tokens = self.thinking_cap(budget)
        if self.budget_is_hint and not budget.is_off:
            # In serving, such a model may overshoot its budget, so a run must let it too.
            thinking_tokens = max(thinking_tokens, self.max_thinking)
        return thinking_tokens + self.answer_tokens

    def capped(self, request: Request, budget: Budget) -> Request:
        """A request with `output_cap` as its `max_tokens`."""
        return replace(request, max_tokens=self.output_cap(budget))

    @property
    def forcing(self) -> Forcing:
        """How the run's answers are forced."""
        return Forcing(
            answer_prefix=self.answer_prefix,
            answer_tokens=self.answer_tokens,
            prefill=self.prefill,
            brief_prefix=self.brief_prefix,
            has_switch=self.has_switch,
            hands_over=self.control is Control.HANDOVER,
        )

    def loop(self, model: Model, request: Request, budget: Budget) -> ThinkingLoop:
        """The loop that answers a request under a budget."""
        if self.cuts(budget):
            forcing = replace(self.forcing, ending=budget.ending)
            settings = LoopSettings(cutoff=TokenCap(self.thinking_cap(budget)), forcing=forcing)
        else:
            settings = LoopSettings(server_budget=budget)
        return ThinkingLoop(model, self.capped(request, budget), settings)
