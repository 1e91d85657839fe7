"""Self-tuning at work: each request's part in it, the audits that are being read, and the state.

`govern.audit` reads one audit, `govern.tuner` has the statistics, and `govern.payoff` judges
whether probes pay.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from random import Random

from thinkclock.core.chat import Form
from thinkclock.core.notices import Notice
from thinkclock.core.policy import Policy, Segment, Unprobed
from thinkclock.core.probes import Probe, StopRule
from thinkclock.core.records import Rehearsed, Tuning
from thinkclock.core.reply import Identity
from thinkclock.core.tasks import FinalAnswer
from thinkclock.formats.policies import policy_hash
from thinkclock.formats.state import ModelState, SegmentState, StateFile
from thinkclock.govern.audit import AuditReader
from thinkclock.govern.decide import Admission
from thinkclock.govern.latency import LONGEST_SCENARIO, MOST_SCENARIOS
from thinkclock.govern.payoff import WasteBudget
from thinkclock.govern.tuner import Ticket, Tuner
from thinkclock.models.keys import Redactor
from thinkclock.models.protocol import Control, Model
from thinkclock.tasks.graders.maths_process import require_math_verify
from thinkclock.thinking.calls import Calls

MOST_SEGMENTS = 2 * MOST_SCENARIOS
"""Callers name the scenarios, so only this many segments are tuned. Others think on, unprobed.
There is always room for requests that name none."""
_IDLE_REQUESTS = 20_000
"""A segment gives up its place only after so many requests to others. Otherwise a caller who makes
up scenarios would have all of its requests probed, and would push the others out."""
_IDENTITIES_KEPT = 200
"""A name that was in none of this many replies is new. Replicas of two builds may take turns."""
_MOST_IDENTITIES = 8
"""A part that takes more values than this among those replies tells nothing, and is ignored."""
_LONGEST_CLOSE_S = 5.0
"""How long closing waits for the audits that are still being read."""

_log = logging.getLogger("thinkclock")


class IdentityWatch:
    """Notices when the server's name for its model changes, or its fingerprint.

    The two are watched apart, since a call that is hung up on may show only one.

    Args:
        state: Keeps their latest values. It is changed in place.
    """

    def __init__(self, state: ModelState) -> None:
        self._stored = (state.models, state.fingerprints)
        self._latest = [deque(values, maxlen=_IDENTITIES_KEPT) for values in self._stored]

    def change_in(self, identity: Identity) -> tuple[str, str] | None:
        """The earlier and the new value of a part that has changed. The very first is no change."""
        for latest, value in zip(self._latest, identity, strict=True):
            is_new = bool(latest) and value not in latest
            if value is not None and is_new and len(set(latest)) <= _MOST_IDENTITIES:
                return latest[-1], value
        return None

    def saw(self, identity: Identity) -> None:
        """Take in the identity that a request has shown."""
        for stored, latest, value in zip(self._stored, self._latest, identity, strict=True):
            if value is not None:
                latest.append(value)
                stored[:] = dict.fromkeys(latest)


@dataclass(eq=False)
class TunedRequest:
    """One request's part in the tuning.

    Attributes:
        admission: The request.
        calls: Its calls so far.
        identities: What the server has been.
        tuner: That of its segment, if that has one.
        ticket: Its place among the audits, if it is one.
        unprobed: Why it cannot be probed, whatever its tuner has learnt.
        stopped_above: The threshold at which it stopped early, if it did.
    """

    admission: Admission
    calls: Calls
    identities: IdentityWatch
    tuner: Tuner | None
    ticket: Ticket | None = None
    unprobed: Unprobed | None = None
    stopped_above: float | None = None

    def stop_rule(self) -> StopRule | None:
        """The rule for its probes just now; None if it is to make none."""
        if self.tuner is None or self.tuner.state.unprobed is not None:
            return None
        if self.ticket is None and self.tuner.threshold is None:
            return None
        return self._is_sure

    def _is_sure(self, probes: Sequence[Probe]) -> bool:
        threshold = None if self.tuner is None else self.tuner.threshold
        if self.ticket is not None or threshold is None or probes[-1].confidence <= threshold:
            return False
        if self.identities.change_in(self.calls.identity):
            return False  # the threshold was learnt of another model
        self.stopped_above = threshold
        return True


class SelfTuning:
    """Stops thinking when sure, at thresholds that it learns from the requests themselves.

    Args:
        model: The model that is served.
        max_changed: The share of answers that stopping early may change.
        audit_share: The share of requests that are audits once a threshold has settled.
        file: Where what it learns is kept.
        name: The model's name in that file, if it is one of several.
        redact: Blots keys out of a scenario's name, which that file holds.
    """

    def __init__(
        self,
        model: Model,
        max_changed: float,
        audit_share: float,
        file: StateFile,
        name: str | None,
        redact: Redactor,
    ) -> None:
        require_math_verify()
        self.max_changed = max_changed
        self.audit_share = audit_share
        self._model = model
        self._name = name or model.name
        self._file = file
        self._redact = redact
        self._state = file.of_model(name)
        self._identities = IdentityWatch(self._state)
        self._waste = WasteBudget(self._state)
        self._tuners: dict[Segment, Tuner] = {}
        for stored in self._state.segments[: MOST_SEGMENTS + len(Form)]:
            self._add_tuner(stored)
        # Not a fixed seed, or every short-lived process would repeat the same draws.
        self._chance = Random(self._state.requests)
        self._reading: set[asyncio.Task[None]] = set()
        self._rehearsed = Rehearsed()
        self._has_warned_of: set[Unprobed] = set()

    def follow(self, policy: Policy) -> None:
        """Tune under a policy. What was learnt under another, or of another model, is forgotten."""
        setup = f"{self._model.name} {policy_hash(policy)}"
        if setup != self._state.setup:
            self._state.setup = setup
            self._start_again(Notice("setup_changed", model=self._name))

    def begin(self, admission: Admission, calls: Calls) -> TunedRequest:
        """Draw a request's part, before anything is known of how it will go."""
        self._state.requests += 1
        self._waste.saw_request()
        tuned = TunedRequest(admission, calls, self._identities, tuner=None)
        situation, decision = admission.situation, admission.decision
        if situation.control is not Control.CUT:
            tuned.unprobed = Unprobed.NO_FORCING
            self._warn_once(tuned.unprobed)
            return tuned
        tuner = tuned.tuner = self._tuner_for(situation.scenario, admission.request.form)
        if tuner is None:
            tuned.unprobed = Unprobed.TOO_MANY_SCENARIOS
            self._warn_once(tuned.unprobed)
        elif decision.is_cut and not decision.budget.is_off:
            may_try = tuner.has_gained or not self._waste.is_spent
            tuned.ticket = tuner.draw(self._chance, may_audit=may_try)
        return tuned

    def end(self, tuned: TunedRequest, answer: FinalAnswer | None, slot: AsyncExitStack) -> Tuning:
        """Learn from a request that has ended, and return its status.

        Args:
            tuned: The request.
            answer: What its caller got, if anything.
            slot: Holds its place among the running requests. An audit takes that over, so that
                its rehearsals count as load, and keep within the server's slots.
        """
        self._watch_identity(tuned.calls.identity)
        self._file.save_soon()
        tuner = tuned.tuner
        if tuner is None:
            return Tuning(learning=False, unprobed=tuned.unprobed)
        tuner.saw_probes(tuned.calls.probes)
        tuner.state.tokens_saved -= tuned.calls.probe_tokens
        if tuned.stopped_above is not None and answer is not None:
            tuner.count_stop(tuned.stopped_above)
        if tuned.ticket is not None:
            reading = asyncio.create_task(self._read(tuned, answer, slot.pop_all()))
            self._reading.add(reading)
            reading.add_done_callback(self._reading.discard)
        return tuner.status(is_audit=tuned.ticket is not None)

    def take_rehearsed(self) -> Rehearsed | None:
        """The tokens of the rehearsals that have ended since this was last called, if any have."""
        rehearsed, self._rehearsed = self._rehearsed, Rehearsed()
        return rehearsed if rehearsed.output_tokens else None

    def statuses(self) -> dict[Segment, Tuning]:
        """Where each segment stands."""
        return {segment: tuner.status() for segment, tuner in self._tuners.items()}

    def thresholds(self) -> dict[Segment, float]:
        """The thresholds that are in force."""
        return {
            segment: tuner.threshold
            for segment, tuner in self._tuners.items()
            if tuner.threshold is not None
        }

    async def aclose(self) -> None:
        """Give the audits that are being read a moment to end, and save the state."""
        if self._reading:
            await asyncio.wait(self._reading, timeout=_LONGEST_CLOSE_S)
        for reading in self._reading:
            reading.cancel()
        await asyncio.gather(*self._reading, return_exceptions=True)
        await self._file.flush()

    async def _read(
        self, tuned: TunedRequest, answer: FinalAnswer | None, slot: AsyncExitStack
    ) -> None:
        """Read an audit in the background, in its request's slot, and hand it to its tuner."""
        tuner, ticket, admission = tuned.tuner, tuned.ticket, tuned.admission
        assert tuner is not None and ticket is not None  # noqa: PT018
        forcing = replace(admission.forcing, prefill=admission.latest_prefill())
        reader = AuditReader(self._model, admission.request, forcing, tuned.calls, answer)
        async with slot:
            audit = await reader.read(ticket.thresholds)
        for rehearsal in reader.rehearsals:
            tuner.state.tokens_saved -= rehearsal.output_tokens
            self._rehearsed.prompt_tokens += rehearsal.prompt.tokens or 0
            self._rehearsed.cached_tokens += rehearsal.prompt.cached_tokens or 0
            self._rehearsed.output_tokens += rehearsal.output_tokens
        if not tuner.has_gained:
            self._waste.charge(audit)
        tuner.close(ticket, audit)
        self._file.save_soon()

    def _tuner_for(self, scenario: str | None, form: Form) -> Tuner | None:
        """A segment's tuner, which is made on first use; None if there is no room for one."""
        if scenario is not None and len(scenario) > LONGEST_SCENARIO:
            return None
        segment = Segment(scenario and self._redact(scenario), form)
        if segment not in self._tuners:
            if scenario is not None and not self._make_room():
                return None
            self._add_tuner(SegmentState(scenario=segment.scenario, form=form))
        tuner = self._tuners[segment]
        tuner.state.last_request = self._state.requests
        return tuner

    def _make_room(self) -> bool:
        """Whether there is room for another tuner, once one that has long been idle is dropped."""
        if len(self._tuners) < MOST_SEGMENTS:
            return True
        idle = [
            segment
            for segment, tuner in self._tuners.items()
            if self._state.requests - tuner.state.last_request >= _IDLE_REQUESTS
        ]
        if idle:
            # One with no threshold goes first, since it has the least to lose.
            del self._tuners[min(idle, key=lambda each: self._tuners[each].threshold is not None)]
        return bool(idle)

    def _add_tuner(self, state: SegmentState) -> None:
        segment = Segment(state.scenario, state.form)
        self._tuners[segment] = Tuner(state, self.max_changed, self.audit_share, self._name)
        self._state.segments = [tuner.state for tuner in self._tuners.values()]

    def _watch_identity(self, identity: Identity) -> None:
        if change := self._identities.change_in(identity):
            earlier, now = change
            self._start_again(Notice("model_changed", model=self._name, earlier=earlier, now=now))
        self._identities.saw(identity)

    def _start_again(self, cause: Notice) -> None:
        """Have every segment learn anew, and say why if that loses anything."""
        if any(status.audits or status.unprobed for status in self.statuses().values()):
            _log.warning(cause)
        self._state.waste = 0.0
        for tuner in self._tuners.values():
            tuner.start_again()

    def _warn_once(self, reason: Unprobed) -> None:
        if reason not in self._has_warned_of:
            self._has_warned_of.add(reason)
            _log.warning(Notice(f"unprobed_for_{reason}", model=self._name))
