"""The governor: it admits each request, has it answered, and learns from how that went."""

import asyncio
import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from thinkclock.core.budgets import BOXED_PREFIX, Budget, most_tokens, take_ceiling
from thinkclock.core.chat import Form, Json, Request
from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.policy import Policy, Segment, Step, StopReason
from thinkclock.core.probes import Above, StopRule
from thinkclock.core.tasks import FinalAnswer
from thinkclock.core.time import DeadlineFor, format_duration, loop_time_s
from thinkclock.formats.policies import policy_hash
from thinkclock.govern.attempt import Chunks, GovernedAttempt
from thinkclock.govern.decide import Admission, Situation
from thinkclock.govern.enforcement import Enforcement, Staleness
from thinkclock.govern.frontier import FrontierPosition, ProbeHealth
from thinkclock.govern.latency import LatencyModel, LatencySample, Traffic
from thinkclock.govern.load import DeadlineQueue, LoopLag, QueueEntry
from thinkclock.govern.outcome import (
    DeadlineError,
    GovernedReply,
    Outcome,
    OverloadedError,
    Slo,
    Status,
)
from thinkclock.govern.promise import DEFAULT_ON_TIME, Cause, Promise
from thinkclock.models import signed_thinking
from thinkclock.models.protocol import Answer, Control, Model, ModelError, Thinking
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.loop import Limits
from thinkclock.thinking.probing import CurrentRule

if TYPE_CHECKING:
    from thinkclock.govern.tuning import SelfTuning

NO_POLICY = Policy(steps=(Step(0.0, Budget(), 0.0, 0.0),), probed_forms=frozenset(Form))
"""What is followed if a user gives no policy: think until the deadline."""
DRIFT = 1.5
"""A server this many times slower or faster than the policy's trials has drifted: budgets are
usually measured in doublings, so it would then often call for another step."""
_SLOTS_FOR_PROBES = 1 / 8
"""The share of a server's slots that is kept free, since a probe needs one beside its thinking."""
_WAIT_FOR_NEW_POLICY_S = 3.0
"""A new policy waits this long for its forcing check, which then continues in the background."""
_LATEST_THOUGHTS = 10
"""A warning is logged if the model skips its thinking in over half of this many requests."""

_log = logging.getLogger("thinkclock")


class AsyncGovernor:
    """Holds the requests of one event loop to their deadlines.

    Args:
        model: The model to call.
        policy: The budgets to give it. With None, it thinks until each deadline.
        control: How to enforce them, if not as the policy's trials did.
        hedge: Whether to race a cheaper call against one that cannot be cut and may be late.
        limits: A run's own caps and answer prefix, for an agent that plays under this governor.
        slots: How many calls the server runs at once, if it queues the others.
        max_in_flight: How many requests may run at once. As many more may wait.
        stop_rule: A user's own, which takes the place of the policy's threshold.
        on_time: The share of requests that is promised to be on time, if not the policy's.
        tuning: What learns when to stop early, in place of the policy's thresholds.
    """

    def __init__(
        self,
        model: Model,
        policy: Policy | None,
        control: Control | None = None,
        hedge: bool = False,
        limits: Limits | None = None,
        *,
        slots: int | None = None,
        max_in_flight: int | None = None,
        stop_rule: StopRule | None = None,
        on_time: float | None = None,
        tuning: "SelfTuning | None" = None,
    ) -> None:
        self.model = model
        self.tuning = tuning
        self._has_policy = policy is not None
        self.policy_hash = None if policy is None else policy_hash(policy)
        self.staleness = Staleness(model.name, model.capabilities.is_hosted, policy)
        self.policy = policy = self._with_probe_prefix(policy or NO_POLICY)
        self.latency = LatencyModel(policy)
        self.lag = LoopLag()
        self._own_on_time = on_time
        self.promise = Promise(self._on_time)
        self._enforcement = Enforcement(model, policy, control, limits, tunes=tuning is not None)
        if stop_rule is not None:
            if self.control is not Control.CUT:
                raise InputError(
                    f"`stop_rule` needs probes, and so the control cut; here it is {self.control}."
                )
            self._enforcement.keep_control()
        self._own_stop_rule = stop_rule
        self._probe_health: defaultdict[Form, ProbeHealth] = defaultdict(ProbeHealth)
        self._slots = slots
        self._max_in_flight = max_in_flight
        most_present = None if max_in_flight is None else 2 * max_in_flight
        self.queue = DeadlineQueue(
            self._most_running(), most_present, shares_time=slots is not None
        )
        self._position = self._position_on_frontier()
        self.outcomes: Counter[Status] = Counter()
        self.drifted = False
        self._hedge = hedge
        self._limits = limits
        self._skipped_thinking: deque[bool] = deque(maxlen=_LATEST_THOUGHTS)
        self._has_warned_of_no_thinking = False
        if self.tuning is not None:
            self.tuning.follow(policy)

    def start(self) -> None:
        """Start, in the background, the check that answers can be forced."""
        self._enforcement.start_check()

    async def checked(self, most_s: float) -> None:
        """Start the forcing check, and wait up to `most_s` for its first try to end."""
        await self._enforcement.wait_for_check(most_s)

    async def adopt(self, policy: Policy) -> None:
        """Follow another policy from the next request on. Those that run keep their budgets.

        Raises:
            InputError: The server cannot be held to its budgets. Nothing has changed then.
        """
        given, policy = policy, self._with_probe_prefix(policy)
        earlier = self._enforcement
        successor = earlier.for_policy(policy)
        await successor.wait_for_check(_WAIT_FOR_NEW_POLICY_S)
        if successor.failure is not None and earlier.failure is None:
            await successor.aclose()
            raise InputError(successor.failure)
        if successor.control is not earlier.control:
            _log.warning(Notice("control_changed", earlier=earlier.control, now=successor.control))
        self._enforcement = successor
        self.policy = policy
        self.policy_hash = policy_hash(given)
        self.staleness.adopt(policy)
        self.latency.adopt(policy)
        self.promise.change(self._on_time)
        self.drifted = False
        self._position = self._position_on_frontier()
        self.queue.resize(self._most_running())
        if self.tuning is not None:
            self.tuning.follow(policy)
        await earlier.aclose()

    async def aclose(self) -> None:
        """Release the model."""
        await self._enforcement.aclose()
        if self.tuning is not None:
            await self.tuning.aclose()
        self.lag.close()
        await self.model.aclose()

    @property
    def control(self) -> Control:
        """How its budgets are enforced."""
        return self._enforcement.control

    @property
    def failure(self) -> str | None:
        """Why no request can be served; None if they can."""
        return self._enforcement.failure

    @property
    def is_checking(self) -> bool:
        """Whether the check of forcing has yet to reach a finding."""
        return self._enforcement.is_checking

    @property
    def misses(self) -> int:
        """How many requests that ran did not meet their deadlines."""
        return self.outcomes[Status.LATE] + self.outcomes[Status.MISSED]

    @property
    def miss_rate(self) -> float | None:
        """The share of the requests that ran which missed their deadlines; None before any ran."""
        ran = self.misses + self.outcomes[Status.ON_TIME]
        return self.misses / ran if ran else None

    def estimates(self) -> Json:
        """The current latency estimates and stop rule, for a person to read."""
        rule = None if self._position is None else self._position.rule()
        return self.latency.estimates() | {
            "rule": None if rule is None else {"cap": rule.cap, "threshold": rule.threshold}
        }

    def learnt_policy(self) -> Policy:
        """The policy, with all that has been learnt, for a governor that is to learn no more."""
        # What the policy was measured on stays, or saving it would pass for measuring again.
        measured_on = (self.policy.upstream_model, self.policy.fingerprint)
        upstream_model, fingerprint = self.staleness.latest.updated(*measured_on)
        policy = replace(
            self.latency.as_prior_of(self.policy),
            model=self.model.name,
            upstream_model=upstream_model,
            fingerprint=fingerprint,
        )
        if self.tuning is None:
            return policy
        # The frontier's own thresholds were not in force, and must not come back.
        caps = tuple(replace(rule, threshold=None) for rule in policy.frontier)
        return replace(policy, frontier=caps, thresholds=self.tuning.thresholds())

    def under_policy(self, slo: Slo) -> Slo:
        """An SLO, with what the policy says its deadline is for. A timeout is for the whole."""
        is_for_start = self.policy.deadline_for is DeadlineFor.FIRST_ANSWER and not slo.is_timeout
        return replace(slo, is_for_start=is_for_start)

    async def ask(
        self, request: Request, deadline_s: float, scenario: str | None = None, calls_left: int = 1
    ) -> GovernedReply:
        """Answer a request that has only just arrived. `Slo` describes the arguments."""
        slo = Slo(
            arrived_s=loop_time_s(), deadline_s=deadline_s, scenario=scenario, calls_left=calls_left
        )
        return await self.answer(Outcome(slo=slo, request=request))

    async def answer(self, outcome: Outcome, chunks: Chunks | None = None) -> GovernedReply:
        """Queue a request, answer it, and fill in its outcome. Cancelling this hangs up.

        Raises:
            DeadlineError: The queue is full, or no answer came in time, or none could have.
            ModelError: The server failed, or gave an empty answer.
        """
        outcome.slo = replace(self.under_policy(outcome.slo), lost_to_lag_s=self.lag.lost_to_lag_s)
        try:
            with self.lag.watching():
                async with AsyncExitStack() as slot:
                    admission = await self._admit(outcome, slot)
                    outcome.reply = await self._run_tuned(admission, outcome, chunks, slot)
            return outcome.reply
        except Exception as error:  # a user's own model or stop rule may raise anything
            outcome.error = error
            raise
        finally:
            outcome.ended_s = loop_time_s()
            self._count(outcome)

    async def stream(self, outcome: Outcome) -> AsyncGenerator[list[Thinking | Answer], None]:
        """As `answer`, but yields the reply's chunks: each time, all those that are waiting.

        The request runs in a task of its own, so a slow reader holds no slot of the model.
        Closing this hangs up.
        """
        chunks = Chunks()
        answering = asyncio.create_task(self.answer(outcome, chunks))
        answering.add_done_callback(lambda _: chunks.end())
        try:
            while batch := await chunks.take():
                yield batch
            answering.result()  # raises what the request raised
        finally:
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)

    async def _admit(self, outcome: Outcome, slot: AsyncExitStack) -> Admission:
        """Wait for a slot, which `slot` then holds, and pick the request's budget."""
        slo = outcome.slo
        traffic = Traffic(slo.scenario, outcome.request.characters)
        try:
            # Before it is queued too, since queueing it would cut running requests short.
            self._refuse_if_hopeless(traffic, slo.due_s)
            entry = await slot.enter_async_context(self.queue.hold(slo.due_s))
            self._refuse_if_hopeless(traffic, slo.due_s)
        except DeadlineError as error:
            if self._is_promised(slo) and not isinstance(error, OverloadedError):
                self.latency.learn(traffic, LatencySample())
            raise
        self._enforcement.start_check()
        if self._must_foresee_load and slo.aim_s < math.inf:
            await self.queue.let_burst_arrive(slo.aim_s)
        admission = self._admission(outcome.request, slo, traffic, entry)
        outcome.admitted_s = loop_time_s()
        outcome.step = admission.decision.step
        outcome.budget = admission.decision.budget
        outcome.ceiling = admission.situation.ceiling
        return admission

    async def _run_tuned(
        self, admission: Admission, outcome: Outcome, chunks: Chunks | None, slot: AsyncExitStack
    ) -> GovernedReply:
        """Run a request under the stop rule that self-tuning gives it, or else a fixed one."""
        if self.tuning is None:
            return await self._run(admission, outcome, chunks, self._fixed_stop_rule(admission))
        tuned = self.tuning.begin(admission, outcome.calls)
        answer = None
        try:
            reply = await self._run(admission, outcome, chunks, tuned.stop_rule)
            answer = FinalAnswer(reply.answer, reply.tool_calls, reply.finish == "length")
        finally:
            outcome.tuning = self.tuning.end(tuned, answer, slot)
            outcome.rehearsed = self.tuning.take_rehearsed()
        return replace(reply, tuning=outcome.tuning)

    async def _run(
        self,
        admission: Admission,
        outcome: Outcome,
        chunks: Chunks | None,
        stop_rule: CurrentRule | None,
    ) -> GovernedReply:
        """Make a request's calls, and learn from them unless they failed or were left early."""
        if self.failure is not None:
            raise ModelError(self.failure, 502)
        attempt = GovernedAttempt(
            self.model,
            admission,
            outcome,
            position=self._position,
            stop_rule=stop_rule,
            chunks=chunks,
        )
        policy = self.policy
        started_s = loop_time_s()
        stream_seconds_before = self.queue.stream_seconds()

        def learn() -> None:
            now_s = loop_time_s()
            streams = float(self.queue.running)
            if now_s > started_s:
                stream_seconds = self.queue.stream_seconds() - stream_seconds_before
                streams = stream_seconds / (now_s - started_s)
            observation = attempt.observation()
            sample = observation.sample(max(1.0, streams))
            if policy is not self.policy:
                sample = replace(sample, slowdown=None)  # it is relative to the old policy's step
            outcome.sample = sample
            self.latency.learn(admission.traffic, sample)
            if error := observation.error():
                situation, decision = admission.situation, admission.decision
                situation.history(decision.budget.ending, is_cut=decision.is_cut).add(error)
            if self._makes_probes and self.tuning is None:
                self._probe_health[admission.request.form].saw_request(outcome.calls.probes)
            self._watch_drift()
            self._watch_thinking(attempt.skipped_thinking)

        try:
            reply = await attempt.run()
        except DeadlineError:
            learn()
            raise
        except asyncio.CancelledError:
            # Otherwise callers that time out at their deadlines would hide every late answer.
            if attempt.is_overdue:
                outcome.was_given_up = True
                learn()
            raise
        learn()
        _refuse_empty(reply, admission.forcing)
        return reply

    def _fixed_stop_rule(self, admission: Admission) -> CurrentRule | None:
        """What gives the rule for a request's probes: the user's own, or else the policy's."""
        form = admission.request.form
        if not self._makes_probes or not self._probe_health[form].can_probe:
            return None
        if self._own_stop_rule is None and self.policy.thresholds:
            threshold = self.policy.thresholds.get(Segment(admission.slo.scenario, form))
            return None if threshold is None else lambda: Above(threshold)
        if form not in self.policy.probed_forms:
            return None
        if self._own_stop_rule is None and self._position is not None:
            return self._position.stop_rule
        return lambda: self._own_stop_rule

    @property
    def _makes_probes(self) -> bool:
        has_own_rule = self._own_stop_rule is not None or self.tuning is not None
        return has_own_rule or self.policy.stops_when_sure

    def _with_probe_prefix(self, policy: Policy) -> Policy:
        """A policy whose probes open a box, if no measurement has said how to word them.

        A box ends a short answer of any kind sharply, and leaves no doubt about its form.
        """
        is_unworded = not policy.has_brief_prefix and (self.tuning or not self._has_policy)
        return replace(policy, brief_prefix=BOXED_PREFIX) if is_unworded else policy

    @property
    def _on_time(self) -> float:
        """The promise: the user's own, or else the policy's, or else the default."""
        given = (self._own_on_time, self.policy.on_time, DEFAULT_ON_TIME)
        return next(share for share in given if share is not None)

    def _admission(
        self, request: Request, slo: Slo, traffic: Traffic, entry: QueueEntry
    ) -> Admission:
        """Pick the budget of a request that may now run."""
        request, ceiling = take_ceiling(request)
        started_s = loop_time_s()

        def end_by_s() -> float:
            shed_s = 0.0
            if self.lag.is_short_of_cpu and slo.aim_s < math.inf:
                shed_s = (1 - self.lag.thinking_share) * (slo.aim_s - started_s)
            return min(slo.aim_s - shed_s, entry.leave_by_s)

        situation = self._situation(request, slo, traffic, ceiling, end_by_s() - started_s)
        decision = situation.decide()
        budget = decision.budget
        limited_by = StopReason.BUDGET
        if decision.is_lowered:
            is_crowded = end_by_s() < slo.aim_s or budget.tokens == situation.load_cap
            limited_by = StopReason.LOAD if is_crowded else StopReason.DEADLINE

        cheapest = self.policy.steps_of(traffic.scenario)[0]
        has_cheaper = decision.step != cheapest
        if ceiling is not None and most_tokens(ceiling) <= most_tokens(cheapest.budget):
            has_cheaper = False
        may_hedge = self._hedge and not decision.is_cut and has_cheaper and slo.due_s < math.inf
        forcing = self._enforcement.forcing()
        return Admission(
            request=self._with_output_cap(request, budget),
            slo=slo,
            traffic=traffic,
            situation=situation,
            decision=decision,
            end_by_s=end_by_s,
            limited_by=limited_by,
            forcing=replace(forcing, brief_prefix=self.policy.brief_prefix, ending=budget.ending),
            latest_prefill=self._enforcement.prefill,
            hedge_step=cheapest if may_hedge else None,
        )

    def _situation(
        self,
        request: Request,
        slo: Slo,
        traffic: Traffic,
        ceiling: Budget | None,
        time_left_s: float,
    ) -> Situation:
        """Gather all that a request's budget depends on."""
        load_cap = math.inf
        if self._position is not None:
            self._position.saw_deadline(slo.share_s)
            load_cap = self._position.rule().cap
        # A user who gives the slots says that the server can run that many.
        guesses_load = self._must_foresee_load and self._slots is None
        # An agent's next call cannot start until this answer has ended.
        is_whole = not slo.is_for_start or slo.calls_left > 1
        return Situation(
            policy=self.policy,
            has_policy=self._has_policy,
            scenario=traffic.scenario,
            calibration=self.promise.calibration(traffic.scenario),
            capabilities=self.model.capabilities,
            control=self.control,
            forecast=self.latency.forecast(traffic, self.queue.running, guesses_load=guesses_load),
            time_left_s=time_left_s,
            times_whole_answer=is_whole,
            is_timeout=slo.is_timeout,
            max_tokens=request.max_tokens,
            ceiling=ceiling,
            load_cap=load_cap,
            max_thinking=math.inf if self._limits is None else self._limits.max_thinking,
        )

    def _count(self, outcome: Outcome) -> None:
        """Count a request that has ended, and hold it against the promise if that covers it."""
        self.staleness.saw_identity(outcome.calls.identity)
        if outcome.reply is not None and outcome.step is not None:
            reply = outcome.reply
            self.staleness.saw_thinking(outcome.step, reply.thinking_tokens, reply.stopped_by)
        status = outcome.status
        if status is not None:
            self.outcomes[status] += 1
        was_left_early = status is None and not outcome.was_given_up
        if was_left_early or status is Status.ERROR or not self._is_promised(outcome.slo):
            return
        cause = None if status is Status.ON_TIME else self._cause_of_miss(outcome)
        self.promise.count(outcome.slo.scenario, cause, steers=outcome.admitted_s is not None)
        outcome.missed_by = cause
        outcome.promise_broken_by = self.promise.broken_by

    def _is_promised(self, slo: Slo) -> bool:
        """Whether the promise covers a deadline. Impossible ones must not cost others thinking."""
        return self.latency.planned_quickest_s <= slo.deadline_s < math.inf

    def _cause_of_miss(self, outcome: Outcome) -> Cause:
        """What is most to blame for a request that was not on time."""
        if self.lag.is_short_of_cpu or outcome.slo.lost_to_lag_s > outcome.slo.deadline_s / 2:
            return Cause.CPU
        assert outcome.ended_s is not None
        queued_s = (outcome.admitted_s or outcome.ended_s) - outcome.slo.arrived_s
        if isinstance(outcome.error, OverloadedError) or queued_s > outcome.slo.deadline_s / 2:
            return Cause.QUEUE
        if outcome.first_answer_s is None or self.latency.slowdown > DRIFT:
            return Cause.SERVER
        waited_s = (outcome.first_token_s or outcome.first_answer_s) - outcome.slo.arrived_s
        answer_s = outcome.ended_s - outcome.first_answer_s
        return Cause.ANSWERS if answer_s > waited_s else Cause.SERVER

    @property
    def _must_foresee_load(self) -> bool:
        """Whether load must be predicted, since a budget that is sent cannot be lowered later."""
        return not self.control.hangs_up and not self.model.capabilities.is_hosted

    def _most_running(self) -> int | None:
        """The limit on running requests. It keeps them out of the server's own, hidden queue."""
        slots = self._slots
        if slots is not None and slots > 1 and self._makes_probes:
            slots -= math.ceil(slots * _SLOTS_FOR_PROBES)
        limits = [limit for limit in (slots, self._max_in_flight) if limit is not None]
        return min(limits, default=None)

    def _position_on_frontier(self) -> FrontierPosition | None:
        if not self.policy.frontier:
            return None
        return FrontierPosition(self.policy.frontier, self.queue, self.latency)

    def _refuse_if_hopeless(self, traffic: Traffic, due_s: float) -> None:
        """Raise DeadlineError if even the quickest possible reply would miss the deadline."""
        time_left_s = due_s - loop_time_s()
        by_labels = self.control is Control.EFFORT
        quickest_s = self.latency.quickest_reply_s(traffic, by_labels=by_labels)
        if time_left_s < quickest_s:
            raise DeadlineError(
                f"{format_duration(max(0, time_left_s))} is left, and the quickest reply takes "
                f"about {format_duration(quickest_s)}.",
                refused=True,
            )

    def _with_output_cap(self, request: Request, budget: Budget) -> Request:
        """The request, under the same cap on output as a run's other agents have."""
        if self._limits is None:
            return request
        return self._limits.capped(request, budget)

    def _watch_thinking(self, was_skipped: bool | None) -> None:
        """Warn once if the model leaves its thinking empty. That may depend on the prompts."""
        if was_skipped is None or self._has_warned_of_no_thinking:
            return
        self._skipped_thinking.append(was_skipped)
        skipped = sum(self._skipped_thinking)
        if 2 * skipped > _LATEST_THOUGHTS:
            self._has_warned_of_no_thinking = True
            requests = len(self._skipped_thinking)
            _log.warning(Notice("serving_without_thinking", empty=skipped, requests=requests))

    def _watch_drift(self) -> None:
        """Note whether the live speed has left the policy's, and warn when it first does."""
        slowdown = self.latency.slowdown
        # Hysteresis: the flag clears at a tighter limit than it trips, so that it does not flap.
        limit = math.sqrt(DRIFT) if self.drifted else DRIFT
        drifted = self.latency.settled and not 1 / limit <= slowdown <= limit
        if drifted and not self.drifted:
            _log.warning(Notice("speed_drifted", slowdown=slowdown))
        self.drifted = drifted


def _refuse_empty(reply: GovernedReply, forcing: Forcing) -> None:
    """Raise ModelError if the model wrote no answer, unless a content filter stopped it."""
    written = reply.answer
    if reply.forced:
        written = written.removeprefix(forcing.prefix_for_prose)
    has_fields = bool(reply.fields.keys() - {signed_thinking.FIELD})
    if written.strip() or has_fields or reply.finish == "content_filter":
        return
    if reply.finish == "length" and not reply.forced:
        raise ModelError("The model gave an empty answer: it spent max_tokens on thinking.", 400)
    raise ModelError("The model gave an empty answer.", 502)
