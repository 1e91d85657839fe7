"""Reading an audit: what each threshold would have done to a request that thought on.

Stopping changes an answer in two ways. The probe may differ from the answer that the model came
to. Or the full reply, which is forced from the probe's step, may not commit to the probe's answer.
To see the second, that reply is rehearsed: it is made after the caller has its own, and only read.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from thinkclock.core.chat import Request
from thinkclock.core.reply import Trace
from thinkclock.core.tasks import FinalAnswer, Task
from thinkclock.models.protocol import TIMEOUT_S, Model
from thinkclock.tasks.graders.built_in import grade_agreement
from thinkclock.thinking.calls import Calls, ProbeCall, Transcript
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop
from thinkclock.thinking.rules import FirstOf

_LONGEST_REHEARSAL = 2
"""A rehearsal may write this many times the audit's own tokens. Nobody is there to hang up."""
_SLOWEST_CACHE = 0.02
"""With a prefix cache, a probe waits no longer for having more thinking to read. Without one, the
wait grows by more than this share of the time that the thinking took."""


class WhatIf(NamedTuple):
    """What one threshold would have done to one audit.

    Attributes:
        stops: Whether a probe was above it.
        changes: Whether the caller would then have got another answer.
        skipped_tokens: The tokens that the stop would have saved, before probes.
        probe_tokens: The tokens of the probes up to the stop, or of all if there is none.
    """

    stops: bool
    changes: bool
    skipped_tokens: int
    probe_tokens: int

    @property
    def harmless_gain(self) -> int:
        """The tokens saved, net of probes, with no credit for a stop that changes the answer."""
        return (0 if self.changes else self.skipped_tokens) - self.probe_tokens


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What one audit has shown.

    Attributes:
        what_ifs: By threshold. If it got no answer, only the thresholds that stop it are here.
        tokens: The tokens of its thinking and its answer.
        probes: How many of its probes had a confidence.
        missed_cache: Whether they read the thinking anew; None if that cannot be told.
    """

    what_ifs: Mapping[float, WhatIf]
    tokens: int
    probes: int
    missed_cache: bool | None = None


async def commits_to(reply: FinalAnswer, probe: FinalAnswer, request: Request) -> bool:
    """Whether a reply gives a probe's answer, as the default grader would have it."""
    try:
        grade = await grade_agreement(reply, probe, Task("audit", request, answer=None))
    except (TimeoutError, ValueError, RuntimeError):  # they cannot be compared
        return False
    return grade.correct


class AuditReader:
    """Reads one audit that has ended.

    Args:
        model: The model, for rehearsals.
        request: What it was asked.
        forcing: How the answer would have been forced after a stop.
        calls: The calls that the audit made.
        answer: The answer that its caller got, be it the model's own or one forced at a deadline.
            None if it got none. Every stop then counts as a change, since requests that are given
            up are the long ones, and leaving them out would flatter each threshold.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        forcing: Forcing,
        calls: Calls,
        answer: FinalAnswer | None,
    ) -> None:
        self._model = model
        self._request = request
        self._forcing = forcing
        self._calls = calls
        self._answer = answer
        self._tokens = sum(each.output_tokens for each in calls.transcripts)
        # A stop rule sees probes in order, and none that was still running when the thinking ended.
        self._probes = list(takewhile(lambda probe: probe.has_ended, calls.probes))
        self._rehearsals: list[tuple[int, Transcript]] = []
        """Each with the thinking that it was given."""

    @property
    def rehearsals(self) -> list[Transcript]:
        """The calls that it has made."""
        return [transcript for _, transcript in self._rehearsals]

    async def read(self, thresholds: Sequence[float]) -> Audit:
        """Try each threshold. Those that stop at one probe share a rehearsal."""
        places = {threshold: self._first_above(threshold) for threshold in thresholds}
        if self._answer is None:
            places = {threshold: place for threshold, place in places.items() if place is not None}
        by_place = {place: await self._what_if(place) for place in dict.fromkeys(places.values())}
        return Audit(
            what_ifs={threshold: by_place[place] for threshold, place in places.items()},
            tokens=self._tokens,
            probes=sum(probe.confidence is not None for probe in self._probes),
            missed_cache=self._missed_cache(),
        )

    def _first_above(self, threshold: float) -> int | None:
        """The index of the probe at which a threshold stops, if it does."""
        confidences = enumerate(probe.confidence or 0.0 for probe in self._probes)
        return next((index for index, each in confidences if each > threshold), None)

    async def _what_if(self, place: int | None) -> WhatIf:
        """What would have come of stopping at the probe with this index, or at none."""
        if place is None:
            return WhatIf(False, False, 0, self._calls.probe_tokens)
        probe = self._probes[place]
        keeps_answer = self._answer is not None and await self._agrees(self._answer, probe)
        answer_tokens = 0  # if the probe is the answer, it is counted among the probes
        if not self._forcing.probe_is_answer(self._request):
            answer_tokens = self._tokens - self._calls.thinking.tokens
            if keeps_answer:
                keeps_answer, answer_tokens = await self._rehearse(probe)
        skipped_tokens = self._tokens - self._thought_by_end_of(probe) - answer_tokens
        probe_tokens = sum(each.transcript.output_tokens for each in self._probes[: place + 1])
        return WhatIf(True, not keeps_answer, skipped_tokens, probe_tokens)

    async def _agrees(self, reply: FinalAnswer, probe: ProbeCall) -> bool:
        return await commits_to(reply, FinalAnswer(probe.answer, probe.tool_calls), self._request)

    async def _rehearse(self, probe: ProbeCall) -> tuple[bool, int]:
        """Force the reply from a probe's step. Returns whether it commits, and its tokens."""
        thought = Trace()
        thought.add(probe.transcript.call.thought or "", probe.thinking_tokens, at_s=0.0)
        most = probe.thinking_tokens + _LONGEST_REHEARSAL * self._tokens
        request = replace(self._request, max_tokens=min(most, self._request.max_tokens or most))
        settings = LoopSettings(cutoff=FirstOf(()), forcing=self._forcing)
        calls = Calls()
        try:
            async with asyncio.timeout(TIMEOUT_S):
                reply = await ThinkingLoop(self._model, request, settings).run(thought, calls)
        except Exception:  # a user's own model may raise anything, and later audits wait for this
            return False, 0  # its caller would have got no answer at all
        transcript = calls.transcripts[-1]
        self._rehearsals.append((probe.thinking_tokens, transcript))
        rehearsed = FinalAnswer(reply.answer, reply.tool_calls, reply.finish == "length")
        return await self._agrees(rehearsed, probe), transcript.output_tokens

    def _thought_by_end_of(self, probe: ProbeCall) -> int:
        """The thinking by a stop at a probe. It goes on until the first chunk after that ends."""
        chunks = self._calls.thinking.chunks
        ended_s = probe.transcript.started_s + probe.transcript.latest_s
        arrived = bisect_right(chunks, ended_s, key=lambda chunk: chunk.at_s)
        return chunks[min(arrived, len(chunks) - 1)].tokens

    def _missed_cache(self) -> bool | None:
        """Whether probes read the thinking anew: by the server's counts, or else by their waits."""
        probes = [(each.thinking_tokens, each.transcript) for each in self._probes]
        # vLLM gives its counts only to a call that is read to its end, as a rehearsal is.
        for thinking_tokens, transcript in reversed([*self._rehearsals, *probes]):
            prompt = transcript.prompt
            if prompt.tokens is not None and prompt.cached_tokens is not None:
                return prompt.tokens - prompt.cached_tokens >= thinking_tokens
        answered = [transcript for _, transcript in probes if transcript.first_token_s is not None]
        if len(answered) < 2:
            return None
        first, *_, last = answered
        extra_wait_s = (last.first_token_s or 0.0) - (first.first_token_s or 0.0)
        return extra_wait_s > _SLOWEST_CACHE * (last.started_s - first.started_s)
