"""Making probes: each is a call of its own, beside the one that thinks."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from typing import TypeAlias

from thinkclock.core.chat import Request
from thinkclock.core.probes import (
    Probe,
    StopRule,
    confidence_of,
    ends_step,
    logprobs_of_values,
    next_probe_from,
    says_stop,
)
from thinkclock.core.reply import End, Trace
from thinkclock.models.protocol import Model, ModelError
from thinkclock.thinking.calls import LiveStream, ProbeCall, Transcript
from thinkclock.thinking.check import QUESTION, THOUGHT
from thinkclock.thinking.forcing import Forcing, closed_answer
from thinkclock.thinking.rules import STOP, UNTIL_NEXT_CHUNK, Cutoff

CurrentRule: TypeAlias = Callable[[], StopRule | None]
"""Returns the current stop rule, which may change with the load; None to make no probes."""

_MOST_PROBES_AT_ONCE = 2
"""Limits the probes that can pile up in the queue of a server that runs one call at a time."""
_THINKING_PER_READING = 4
"""Before the next probe, the model thinks for this many times the last probe's prefill time.
Without a prefix cache each probe reads everything again, and this holds that to a fifth of the
request's work."""


class Prober(Cutoff):
    """Makes probes beside the thinking, which they never hold up, and applies a stop rule to them.

    Args:
        model: The model that is thinking.
        forcing: Gives how its answers are forced, which a running check may change.
        request: What it thinks about.
        current_rule: Gives the stop rule.

    Attributes:
        stopped_at: The probe at which the rule said to stop, if it has.
    """

    def __init__(
        self,
        model: Model,
        forcing: Callable[[], Forcing],
        request: Request,
        current_rule: CurrentRule,
    ) -> None:
        self._model = model
        self._forcing = forcing
        self._request = request
        self._current_rule = current_rule
        self._reading: set[asyncio.Task[None]] = set()
        self._probes: list[ProbeCall] = []
        self._rule: StopRule | None = None
        self._judged = 0
        """How many of the probes `_rule` has been applied to."""
        self.stopped_at: ProbeCall | None = None

    def wait_s(self, trace: Trace, elapsed_s: float) -> float:
        rule = self._current_rule()
        if rule is None:
            return UNTIL_NEXT_CHUNK
        if rule != self._rule:
            self._rule = rule
            self._judged = 0  # a looser rule may accept an earlier probe
        while self._judged < len(self._probes) and self._probes[self._judged].has_ended:
            probe = self._probes[self._judged]
            self._judged += 1
            judged = self._probes[: self._judged]
            if probe.confidence is not None and says_stop(rule, _results(judged)):
                self.stopped_at = probe
                return STOP
        return UNTIL_NEXT_CHUNK

    def probe_if_due(self, trace: Trace) -> ProbeCall | None:
        """Start a probe, if the trace's newest chunk calls for one."""
        if not self._is_due(trace):
            return None
        call = self._forcing().probe(self._request, trace.text)
        probe = ProbeCall(trace.tokens, Transcript(call, started_s=trace.chunks[-1].at_s))
        self._probes.append(probe)
        reading = asyncio.create_task(self._read(probe))
        self._reading.add(reading)
        reading.add_done_callback(self._reading.discard)
        return probe

    async def aclose(self) -> None:
        """Hang up on the probes that are still running."""
        for reading in self._reading:
            reading.cancel()
        await asyncio.gather(*self._reading, return_exceptions=True)

    def _is_due(self, trace: Trace) -> bool:
        """Whether to probe now: a reasoning step just ended, far enough from the last probe."""
        if not trace.chunks or not ends_step(trace.chunks, len(trace.chunks) - 1):
            return False
        if self._current_rule() is None or len(self._reading) >= _MOST_PROBES_AT_ONCE:
            return False
        if not self._probes:
            return trace.tokens >= next_probe_from(0)
        last = self._probes[-1]
        if self._request.is_structured and _ran_out(last):
            return False  # the answer is too long to probe with, and will not get shorter
        thought_s = trace.chunks[-1].at_s - last.transcript.started_s
        is_affordable = thought_s >= _THINKING_PER_READING * (last.transcript.first_token_s or 0.0)
        return is_affordable and trace.tokens >= next_probe_from(last.thinking_tokens)

    async def _read(self, probe: ProbeCall) -> None:
        try:
            await _read_probe(self._model, probe)
        except ModelError as error:
            probe.error = error  # a probe only saves tokens, so it must not fail the request


async def probe_trace(model: Model, forcing: Forcing, request: Request, trace: Trace) -> ProbeCall:
    """Probe a model after the whole of a trace."""
    probe = ProbeCall(trace.tokens, Transcript(forcing.probe(request, trace.text)))
    await _read_probe(model, probe)
    return probe


async def why_probes_fail(model: Model, forcing: Forcing) -> str | None:
    """Why a server that takes a prefilled thought still gives no probes; None if it does."""
    trace = Trace()
    trace.add(THOUGHT, tokens=None, at_s=0.0)
    probe = await probe_trace(model, forcing, Request.of_prompt(QUESTION), trace)
    if probe.confidence is None:
        return "the server gives no logprobs for a forced answer"
    return None


async def _read_probe(model: Model, probe: ProbeCall) -> None:
    """Make a probe's call, and hang up as soon as its answer closes."""
    transcript = probe.transcript
    async with aclosing(LiveStream(model, transcript.call)) as stream:
        while transcript.end is None:
            arrival = await stream.next()
            if arrival is None:
                continue
            for event, at_s in closed_answer(arrival, transcript) or [arrival]:
                transcript.add(transcript.with_prefix(event), at_s)
        probe.confidence = _confidence(probe, transcript.end)


def _confidence(probe: ProbeCall, end: End) -> float | None:
    """How sure the model is of a probe's answer; None if the server does not show it."""
    call = probe.transcript.call
    if not call.request.is_structured:
        # An empty answer, such as a bare closing brace, can have a high probability.
        is_empty = not probe.answer.removeprefix(call.answer_prefix).strip("}` \n")
        return 0.0 if is_empty and end.logprobs else confidence_of(end.logprobs, end.finish)
    if not probe.tool_calls and not call.request.is_constrained:
        return 0.0  # it chose to answer in words
    if not end.logprobs or len(end.token_texts) != len(end.logprobs):
        return None
    values = logprobs_of_values(end.logprobs, end.token_texts)
    return confidence_of(values, end.finish) if values else 0.0


def _ran_out(probe: ProbeCall) -> bool:
    end = probe.transcript.end
    return end is not None and end.finish == "length"


def _results(calls: list[ProbeCall]) -> list[Probe]:
    """The probes that have a confidence, in the form that a stop rule takes."""
    return [
        Probe(each.thinking_tokens, each.bare_answer, each.confidence)
        for each in calls
        if each.confidence is not None
    ]
