"""Making probes: each is a call of its own, beside the one that thinks."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeAlias

from thinkclock.core.chat import Request
from thinkclock.core.probes import confidence_of, ends_step, next_probe_from
from thinkclock.core.reply import End, Trace
from thinkclock.models.protocol import Model, ModelError
from thinkclock.thinking.calls import Aside, LiveStream, Transcript
from thinkclock.thinking.check import QUESTION, THOUGHT
from thinkclock.thinking.forcing import Forcing, closed_answer
from thinkclock.thinking.rules import STOP, UNTIL_NEXT_CHUNK, StopRule

Threshold: TypeAlias = Callable[[], float | None]
"""Gives the confidence above which to stop now; None while no probe is wanted."""

_MOST_AT_ONCE = 2
"""A server that runs one call at a time holds probes back, and they must not pile up there."""
_THINKING_PER_READING = 4
"""Thinking goes on for this many times a probe's wait before the next. Without a prefix cache,
each probe reads everything again, and this keeps that to a fifth of the request's work."""


@dataclass
class Probe(Aside):
    """What a model would answer after some of its thinking.

    Attributes:
        confidence: How sure it is of that; None until it has ended, or if the server does not say.
        error: How its call failed, if that was passed over.
    """

    confidence: float | None = None
    error: ModelError | None = None

    @property
    def answer(self) -> str:
        """The brief answer, with its prefix."""
        return "".join(self.transcript.answer_parts)

    async def read(self, model: Model) -> None:
        """Make its call, and hang up as soon as the answer closes."""
        transcript = self.transcript
        stream = LiveStream(model, transcript.call)
        async with aclosing(stream):
            while transcript.end is None:
                arrival = await stream.next()
                if arrival is None:
                    continue
                for event, at_s in closed_answer(arrival, transcript) or [arrival]:
                    transcript.add(transcript.with_prefix(event), at_s)
            self.confidence = self._confidence(transcript.end)

    def _confidence(self, end: End) -> float | None:
        written = self.answer.removeprefix(self.transcript.call.answer_prefix)
        # The brace that closes an empty box can be very likely.
        if end.logprobs and not written.strip("}` \n"):
            return 0.0
        return confidence_of(end.logprobs, end.finish)


class WhenSure(StopRule):
    """Stops once a probe is sure. The probes run beside the thinking, and never hold it up.

    Args:
        model: The model that is thinking.
        forcing: How its answers are forced.
        request: What it thinks about.
        threshold: The confidence that counts as sure.

    Attributes:
        probes: Those that have been started.
        sure: The one that stopped the thinking, if any has.
    """

    def __init__(
        self, model: Model, forcing: Forcing, request: Request, threshold: Threshold
    ) -> None:
        self._model = model
        self._forcing = forcing
        self._request = request
        self._threshold = threshold
        self._reading: set[asyncio.Task[None]] = set()
        self.probes: list[Probe] = []
        self.sure: Probe | None = None

    def grant_s(self, trace: Trace, elapsed_s: float) -> float:
        threshold = self._threshold()
        if threshold is None:
            return UNTIL_NEXT_CHUNK
        for probe in self.probes:
            if probe.confidence is not None and probe.confidence > threshold:
                self.sure = probe
                return STOP
        return UNTIL_NEXT_CHUNK

    def probe_if_due(self, trace: Trace) -> None:
        """Start a probe, if the trace's newest chunk calls for one."""
        if not self._is_due(trace):
            return
        call = self._forcing.probe(self._request, trace.text)
        probe = Probe(trace.tokens, Transcript(call, started_s=trace.chunks[-1].at_s))
        self.probes.append(probe)
        reading = asyncio.create_task(self._read(probe))
        self._reading.add(reading)
        reading.add_done_callback(self._reading.discard)

    async def aclose(self) -> None:
        """Hang up on the probes that are still running."""
        for reading in self._reading:
            reading.cancel()
        await asyncio.gather(*self._reading, return_exceptions=True)

    def _is_due(self, trace: Trace) -> bool:
        if not trace.chunks or not ends_step(trace.chunks, len(trace.chunks) - 1):
            return False
        if self._threshold() is None or len(self._reading) >= _MOST_AT_ONCE:
            return False
        if not self.probes:
            return trace.tokens >= next_probe_from(0)
        last = self.probes[-1]
        thought_s = trace.chunks[-1].at_s - last.transcript.started_s
        is_paid_for = thought_s >= _THINKING_PER_READING * (last.transcript.first_token_s or 0.0)
        return is_paid_for and trace.tokens >= next_probe_from(last.thinking_tokens)

    async def _read(self, probe: Probe) -> None:
        try:
            await probe.read(self._model)
        except ModelError as error:
            probe.error = error  # a probe only saves tokens, so it must not fail the request


async def probe_trace(model: Model, forcing: Forcing, request: Request, trace: Trace) -> Probe:
    """Probe a model after the whole of a trace."""
    probe = Probe(trace.tokens, Transcript(forcing.probe(request, trace.text)))
    await probe.read(model)
    return probe


async def obstacle_to_probing(model: Model, forcing: Forcing) -> str | None:
    """Why a server that takes a prefilled thought still gives no probes; None if it does."""
    trace = Trace()
    trace.add(THOUGHT, tokens=None, at_s=0.0)
    probe = await probe_trace(model, forcing, Request.of_prompt(QUESTION), trace)
    if probe.confidence is None:
        return "the server gives no logprobs for a forced answer"
    return None
