"""The thinking loop: the one path from a request to a reply.

`measure`, the governor and the agents all go through it, and differ only in the stop rule that
they hand it. So the replies that a policy is fitted to are the replies that get served.

    think until the rule stops it --> force an answer from the thinking so far --> reply
                  |                                                                  ^
                  +-- the model ends its thinking first --> read its own answer -----+

Probes may run beside the thinking. One that is sure stops it, and is itself a brief answer.
"""

from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from thinkclock.core import defaults
from thinkclock.core.budgets import LINE_PREFIX, Budget
from thinkclock.core.chat import Request
from thinkclock.core.reply import End, Reply, Trace
from thinkclock.models.protocol import Answer, Call, Control, Model, Prefill, Thinking, ended_early
from thinkclock.models.tags import split_off_deliberation
from thinkclock.thinking.calls import Arrival, LiveStream, Replay, Stream, Transcript, usage_of
from thinkclock.thinking.forcing import Forcing, as_end_of_thinking, closed_answer
from thinkclock.thinking.probing import Probe, Threshold, WhenSure
from thinkclock.thinking.rules import STOP, ChunksAfter, FirstOf, StopRule, TokenCap

Listener: TypeAlias = Callable[[Thinking | Answer], None]
"""Is told each chunk of a reply as it arrives."""

_CHUNKS_TO_OBEY = 8
"""A server that thinks on for this long after it agreed to stop is hung up on."""


@dataclass(frozen=True, kw_only=True)
class Restraint:
    """How one reply's thinking is held in: by a stop rule here, or by the server.

    Attributes:
        rule: What cuts the thinking. With None, the reply is one call, read to its end.
        forcing: What happens when that rule stops it.
        latest_prefill: Gives the way to hand a thought over, if that may still be found out
            while the model thinks. It then overrides the one in `forcing`.
        sure: With a rule, the confidence of a probe at which to stop before that rule does.
        server_budget: A budget for the server itself to enforce.
        default_thinking: Whether the server is told nothing of thinking, not even `unlimited`.
    """

    rule: StopRule | None = None
    forcing: Forcing = field(default_factory=Forcing)
    latest_prefill: Callable[[], Prefill] | None = None
    sure: Threshold | None = None
    server_budget: Budget = field(default_factory=Budget)
    default_thinking: bool = False


class ThinkingLoop:
    """Takes one request through its thinking to its answer. Each loop is run once.

    Args:
        model: The model to call.
        request: The caller's request.
        restraint: How the thinking is held in.
        listener: Is told each chunk as it arrives, for a caller that streams.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        restraint: Restraint,
        listener: Listener | None = None,
    ) -> None:
        self._model = model
        self._request = request
        self._restraint = restraint
        self._forcing = restraint.forcing
        self._listener = listener
        self._open_streams = AsyncExitStack()
        self._rule_stopped_it = False
        self._thinking_s = 0.0
        self.transcripts: list[Transcript] = []
        """One for each call so far. They outlast a run that fails or is cancelled."""
        self._when_sure: WhenSure | None = None
        # A tool call or a schema has no brief answer to probe with.
        if restraint.sure is not None and not request.is_structured:
            self._when_sure = WhenSure(model, self._forcing, request, restraint.sure)

    @property
    def probes(self) -> list[Probe]:
        """Those that were started beside the thinking."""
        return [] if self._when_sure is None else self._when_sure.probes

    @property
    def sure_probe(self) -> Probe | None:
        """The probe that stopped the thinking, if one did."""
        return None if self._when_sure is None else self._when_sure.sure

    @property
    def answering_probe(self) -> Probe | None:
        """That probe, if its answer is the reply's. It is then the last of `transcripts` too."""
        return self.sure_probe if self._forcing.is_brief(self._request) else None

    @property
    def asides(self) -> list[Probe]:
        """The probes that are not among `transcripts`."""
        return [probe for probe in self.probes if probe is not self.answering_probe]

    @property
    def given_tokens(self) -> int:
        """The thinking from which its answer was forced."""
        if self.sure_probe is not None:
            return self.sure_probe.thinking_tokens
        was_forced = bool(self.transcripts) and bool(self.transcripts[-1].call.thought)
        return self.thinking.tokens if was_forced else 0

    @property
    def thinking(self) -> Trace:
        """What the first call has thought, or has replayed; nothing if it was not made."""
        if not self.transcripts or self.transcripts[0].call.thought is not None:
            return Trace()
        return self.transcripts[0].trace

    async def run(self, replay: Trace | None = None) -> Reply:
        """Think and answer. Cancelling it hangs up.

        Args:
            replay: Thinking that was recorded for this request, to go through in place of a
                first call. The reply's times are then that trace's, plus the forced answer's.
        """
        async with self._open_streams:
            needs_forcing = await self._think(replay)
            if self.answering_probe is not None:
                self._give_answer_of(self.answering_probe)
            elif needs_forcing:
                await self._force_answer()
        return self._reply()

    async def record(self) -> Trace:
        """Think, and force nothing. The trace can be replayed under any stricter rule."""
        async with self._open_streams:
            await self._think(replay=None)
        if not self.transcripts:
            return Trace()
        transcript = self.transcripts[0]
        return replace(transcript.trace, sequel=transcript.sequel())

    async def _think(self, replay: Trace | None) -> bool:
        """Read the first call, with any answer that it gives. Returns whether to force one."""
        rule = self._restraint.rule
        if rule is not None and rule.grant_s(Trace(), 0.0) <= STOP:
            return True

        call = Call(
            self._request,
            self._restraint.server_budget,
            stoppable=self._forcing.server_may_stop,
            default_thinking=self._restraint.default_thinking,
        )
        stream, transcript = self._start(call, replay)
        if rule is None:
            await self._read_to_end(stream, transcript)
            return False

        self._rule_stopped_it = await self._read_and_probe(stream, transcript, rule)
        if self._rule_stopped_it:
            await self._ask_server_to_stop(stream, transcript)
        if transcript.answering:
            await self._read_to_end(stream, transcript, self._forcing.answer_tokens)
            return False
        await stream.aclose()
        self._thinking_s = stream.elapsed_s
        return True

    async def _read_and_probe(self, stream: Stream, transcript: Transcript, rule: StopRule) -> bool:
        """Read the thinking with any probes beside it. Returns whether a rule stopped it."""
        if self._when_sure is None:
            return await self._read_thinking(stream, transcript, rule)
        async with aclosing(self._when_sure) as when_sure:
            either = FirstOf((when_sure, rule))
            return await self._read_thinking(stream, transcript, either, when_sure.probe_if_due)

    async def _read_thinking(
        self,
        stream: Stream,
        transcript: Transcript,
        rule: StopRule,
        before_more: Callable[[Trace], None] | None = None,
    ) -> bool:
        """Read until the answer begins or the call ends; or return True if the rule stops first."""
        while not transcript.answering and transcript.end is None:
            patience_s = rule.grant_s(transcript.trace, stream.elapsed_s)
            if patience_s <= STOP:
                return True
            if before_more is not None:
                before_more(transcript.trace)
            arrival = await stream.next(patience_s)
            if arrival is None:
                continue
            if self._forcing.is_brief(self._request):
                arrival = as_end_of_thinking(arrival, transcript)
            self._take(arrival, transcript)
        return False

    async def _ask_server_to_stop(self, stream: Stream, transcript: Transcript) -> None:
        """Where the server can close the thinking itself, have it do so, and await the answer."""
        if transcript.handle is None:
            return
        agreed = await self._model.stop_thinking(transcript.handle)
        if agreed:
            grace = ChunksAfter(_CHUNKS_TO_OBEY, after_s=stream.elapsed_s)
            await self._read_thinking(stream, transcript, grace)

    async def _force_answer(self) -> None:
        """Give the model its thinking so far, closed, and read what it goes on to write."""
        thought = ""
        spent_tokens = 0
        if self.transcripts:
            thought = self.transcripts[0].trace.text
            spent_tokens = self.transcripts[0].output_tokens
        if self.sure_probe is not None:
            # The thinking went on for a few tokens while the probe ran, into half a sentence.
            thought = self.sure_probe.transcript.call.thought or thought

        forcing = self._forcing
        if self._restraint.latest_prefill is not None:
            forcing = replace(forcing, prefill=self._restraint.latest_prefill())
        stream, transcript = self._start(forcing.call(self._request, thought, spent_tokens))
        await self._read_to_end(stream, transcript)

    def _give_answer_of(self, probe: Probe) -> None:
        """Make a probe's answer the reply's. It comes whole, at the moment the thinking stopped."""
        probed = probe.transcript
        assert probed.end is not None  # only a probe that has ended is sure
        transcript = Transcript(probed.call, started_s=self._thinking_s)
        self.transcripts.append(transcript)
        written = probe.answer.removeprefix(probed.call.answer_prefix)
        self._take(Arrival(Answer(written, probed.answer_tokens), 0.0), transcript)
        self._take(Arrival(probed.end, 0.0), transcript)

    def _start(self, call: Call, replay: Trace | None = None) -> tuple[Stream, Transcript]:
        """Make a call, or stand a replay in for it, and begin its transcript."""
        transcript = Transcript(call, started_s=self._thinking_s)
        self.transcripts.append(transcript)
        stream: Stream
        if replay is None:
            stream = LiveStream(self._model, call)
        else:
            stream = Replay(replay)
            transcript.trace.estimated = replay.estimated
            transcript.trace.prompt = replay.prompt
        self._open_streams.push_async_callback(stream.aclose)
        return stream, transcript

    async def _read_to_end(
        self, stream: Stream, transcript: Transcript, answer_cap: int | None = None
    ) -> None:
        """Read the rest of a call, or end it here if its answer runs past `answer_cap`."""
        while transcript.end is None:
            arrival = await stream.next()
            if arrival is None:
                continue
            is_full = answer_cap is not None and transcript.answer_tokens >= answer_cap
            if is_full and not isinstance(arrival.event, End):
                # The server's own limit also covers thinking that the model did not use.
                end = End(finish="length", output_tokens=transcript.streamed_tokens)
                arrival = Arrival(end, arrival.at_s)
            for each in closed_answer(arrival, transcript) or [arrival]:
                self._take(each, transcript)

    def _take(self, arrival: Arrival, transcript: Transcript) -> None:
        """Write an event into its transcript, and pass it on to the listener."""
        event = transcript.with_prefix(arrival.event)
        transcript.add(event, arrival.at_s)
        if self._listener is not None and not isinstance(event, End):
            self._listener(event)

    def _reply(self) -> Reply:
        last = self.transcripts[-1]
        if last.end is None:
            raise ended_early()
        deliberation = ""
        answer = "".join(last.answer_parts)
        # A call that showed its thinking has closed that itself, and so has a hosted service.
        # Any later tag is then just text.
        if not last.trace.chunks and not self._model.capabilities.is_hosted:
            deliberation, answer = split_off_deliberation(answer)
        return Reply(
            thinking="".join(each.trace.text for each in self.transcripts) + deliberation,
            answer=answer,
            usage=usage_of(self.transcripts, self.asides, self.given_tokens),
            finish=last.end.finish,
            forced=self._rule_stopped_it or last.call.thought is not None,
            fields=last.answer_fields,
            logprobs=last.end.logprobs,
        )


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
        return self.control is Control.CUT and budget.label is None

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
            # When it is served, nothing stops such a model at its budget. Nor may anything here.
            thinking_tokens = max(thinking_tokens, self.max_thinking)
        return thinking_tokens + self.answer_tokens

    def capped(self, request: Request, budget: Budget) -> Request:
        """A request with that cap on its output."""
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
        )

    def loop(
        self, model: Model, request: Request, budget: Budget, listener: Listener | None = None
    ) -> ThinkingLoop:
        """The loop that answers a request under a budget."""
        if self.cuts(budget):
            forcing = replace(self.forcing, ending=budget.ending)
            restraint = Restraint(rule=TokenCap(self.thinking_cap(budget)), forcing=forcing)
        else:
            restraint = Restraint(server_budget=budget)
        return ThinkingLoop(model, self.capped(request, budget), restraint, listener)
