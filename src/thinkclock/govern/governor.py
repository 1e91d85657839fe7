"""The governor: it admits each request, has it answered, and learns from how that went."""

import asyncio
import logging
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from enum import StrEnum
from numbers import Integral
from pathlib import Path

from thinkclock.core.budgets import Budget, most_tokens, take_ceiling
from thinkclock.core.chat import Json, Request
from thinkclock.core.errors import InputError, check_range
from thinkclock.core.policy import Policy, StopReason
from thinkclock.core.reply import NO_THINKING_REMEDY
from thinkclock.core.time import format_duration
from thinkclock.formats.policies import read_policy
from thinkclock.govern.attempt import GovernedAttempt
from thinkclock.govern.decide import Admission, Budgeting
from thinkclock.govern.enforcement import Enforcement, SecondCallCheck
from thinkclock.govern.frontier import FrontierPosition
from thinkclock.govern.latency import Forecast, Lesson, Pace, Traffic, length_class
from thinkclock.govern.outcome import DeadlineError, GovernedReply, OverloadedError, Terms
from thinkclock.govern.queue import Line, Place
from thinkclock.models import signed_thinking
from thinkclock.models.protocol import Call, Control, Model, ModelError
from thinkclock.models.providers import ModelSpec
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.loop import Limits, Listener

DRIFT = 1.5
"""A server that is this many times slower or faster than the policy's trials has drifted."""
_SLOTS_FOR_PROBES = 1 / 8
"""The share of a server's slots that is kept free, since a probe needs one beside its thinking."""
_WAIT_FOR_NEW_POLICY_S = 3.0
"""A new policy waits this long for its check of forcing, which then goes on behind the traffic."""
_LATEST_THOUGHTS = 10
"""The model is said not to think once it has skipped that in most of this many requests."""


_MOST_AT_ONCE = 1000

_log = logging.getLogger("thinkclock")


class Outcome(StrEnum):
    """How a request ended."""

    ON_TIME = "on_time"
    LATE = "late"
    """Its answer began in time, but had to end by the deadline too, and did not."""
    MISSED = "missed"
    """It got no answer in time."""
    REFUSED = "refused"
    """It was not sent, because no answer could have come in time."""
    ERROR = "error"


class AsyncGovernor:
    """Holds the requests of one event loop to their deadlines.

    Args:
        model: The model to call.
        policy: The budgets to give it.
        control: How to enforce them, if not as the policy's trials did.
        fallback: Whether to start a cheaper call when one that is not cut looks like being late.
        limits: A run's own caps and answer prefix, for an agent that plays under this governor.
        slots: How many calls the server runs at once, if it queues the others.
        max_in_flight: How many requests may run at once. As many more may wait.
    """

    def __init__(
        self,
        model: Model,
        policy: Policy,
        control: Control | None = None,
        fallback: bool = False,
        limits: Limits | None = None,
        *,
        slots: int | None = None,
        max_in_flight: int | None = None,
    ) -> None:
        self.model = model
        self.policy = policy
        self.pace = Pace(policy)
        self._enforcement = Enforcement(model, policy, control, limits)
        self._slots = slots
        self._max_in_flight = max_in_flight
        most_present = None if max_in_flight is None else 2 * max_in_flight
        self.line = Line(self._most_running(), most_present, shares_time=slots is not None)
        self._position = self._position_on_frontier()
        self.outcomes: Counter[Outcome] = Counter()
        self.drifted = False
        self._fallback = fallback
        self._limits = limits
        self._second_call_check = SecondCallCheck(model)
        self._skipped_thinking: deque[bool] = deque(maxlen=_LATEST_THOUGHTS)
        self._has_warned_of_no_thinking = False

    def start(self) -> None:
        """Begin the check that answers can be forced. It runs behind the requests."""
        self._enforcement.start_check()

    async def checked(self, most_s: float) -> None:
        """Begin that check, and wait this long at most for its first try to end."""
        await self._enforcement.wait_for_check(most_s)

    async def adopt(self, policy: Policy) -> None:
        """Follow another policy from the next request on. Those that run keep their budgets.

        Raises:
            InputError: The server cannot be held to its budgets. Nothing has changed then.
        """
        earlier = self._enforcement
        successor = earlier.for_policy(policy)
        await successor.wait_for_check(_WAIT_FOR_NEW_POLICY_S)
        if successor.obstacle is not None and earlier.obstacle is None:
            await successor.aclose()
            raise InputError(successor.obstacle)
        if successor.control is not earlier.control:
            _log.warning("The control changes from %s to %s.", earlier.control, successor.control)
        self._enforcement = successor
        self.policy = policy
        self.pace.adopt(policy)
        self.drifted = False
        self._position = self._position_on_frontier()
        self.line.resize(self._most_running())
        await earlier.aclose()

    async def aclose(self) -> None:
        """Release the model."""
        await self._enforcement.aclose()
        await self._second_call_check.aclose()
        await self.model.aclose()

    @property
    def control(self) -> Control:
        """How its budgets are enforced."""
        return self._enforcement.control

    @property
    def obstacle(self) -> str | None:
        """Why it can serve no request, if that is so."""
        return self._enforcement.obstacle

    @property
    def is_checking(self) -> bool:
        """Whether the check of forcing has yet to reach a finding."""
        return self._enforcement.is_checking

    @property
    def misses(self) -> int:
        """How many requests that ran did not meet their deadlines."""
        return self.outcomes[Outcome.LATE] + self.outcomes[Outcome.MISSED]

    @property
    def miss_rate(self) -> float | None:
        """Their share of the requests that ran; None before the first."""
        ran = self.misses + self.outcomes[Outcome.ON_TIME]
        return self.misses / ran if ran else None

    def estimates(self) -> Json:
        """What it believes of the server and the load now, for a person to read."""
        rule = None if self._position is None else self._position.rule()
        return self.pace.estimates(_now_s()) | {
            "rule": None if rule is None else {"cap": rule.cap, "threshold": rule.threshold}
        }

    async def ask(
        self,
        request: Request,
        deadline_s: float,
        scenario: str | None = None,
        arrived_s: float | None = None,
        listener: Listener | None = None,
        calls_left: int = 1,
    ) -> GovernedReply:
        """Admit a request and answer it. By default it has only just arrived. See `Terms`."""
        terms = Terms(
            arrived_s=_now_s() if arrived_s is None else arrived_s,
            deadline_s=deadline_s,
            scenario=scenario,
            calls_left=calls_left,
        )
        async with self.admit(request, terms) as admission:
            return await self.answer(admission, listener)

    @asynccontextmanager
    async def admit(self, request: Request, terms: Terms) -> AsyncIterator[Admission]:
        """Wait for a slot, pick the request's budget, and keep the slot within the block.

        Raises:
            DeadlineError: The queue is full, the deadline passed in it, or nothing could meet it.
        """
        traffic = Traffic(terms.scenario, length_class(request))
        async with AsyncExitStack() as held:
            try:
                self._refuse_if_hopeless(traffic, terms.due_s)  # before any other makes way for it
                place = await held.enter_async_context(self.line.hold(terms.due_s))
                self._refuse_if_hopeless(traffic, terms.due_s)
            except DeadlineError as error:
                self.outcomes[Outcome.REFUSED if error.refused else Outcome.MISSED] += 1
                if not isinstance(error, OverloadedError):
                    self.pace.learn(traffic, Lesson(), _now_s())
                raise
            self._enforcement.start_check()
            if self._must_foresee_load and terms.aim_s < math.inf:
                await self.line.let_burst_arrive(terms.aim_s)
            yield self._admission(request, terms, traffic, place)

    async def answer(
        self,
        admission: Admission,
        listener: Listener | None = None,
        on_lesson: Callable[[Lesson], None] | None = None,
    ) -> GovernedReply:
        """Get an admitted request's reply, and count how it ended.

        Args:
            admission: What `admit` gave.
            listener: Is told each chunk.
            on_lesson: Is told what the calls showed of the server's speed.
        """
        try:
            if self.obstacle is not None:
                raise ModelError(self.obstacle, 502)
            reply = await self._run(admission, listener, on_lesson)
            _refuse_empty(reply, admission.forcing)
        except DeadlineError:
            self.outcomes[Outcome.MISSED] += 1
            raise
        except ModelError:
            self.outcomes[Outcome.ERROR] += 1
            raise
        self.outcomes[Outcome.LATE if reply.late else Outcome.ON_TIME] += 1
        return reply

    async def _run(
        self,
        admission: Admission,
        listener: Listener | None,
        on_lesson: Callable[[Lesson], None] | None,
    ) -> GovernedReply:
        """Make a request's calls, and learn from them unless they failed or their caller left."""
        attempt = GovernedAttempt(self.model, admission, self._position, listener)
        policy = self.policy
        started_s = _now_s()
        stream_seconds_before = self.line.stream_seconds()

        def learn() -> None:
            now_s = _now_s()
            streams = float(self.line.running)
            if now_s > started_s:
                streams = (self.line.stream_seconds() - stream_seconds_before) / (now_s - started_s)
            lesson = attempt.lesson(max(1.0, streams), compares_tokens=self.pace.compares_tokens)
            if policy is not self.policy:
                lesson = replace(lesson, slowdown=None)  # it is against a step that is gone
            self.pace.learn(admission.traffic, lesson, now_s)
            if self._position is not None:
                self._position.saw_probes(attempt.probes, now_s)
            self._watch_drift()
            self._watch_thinking(attempt.skipped_thinking)
            if on_lesson is not None:
                on_lesson(lesson)

        try:
            reply = await attempt.run()
        except DeadlineError:
            learn()
            raise
        learn()
        if admission.avoids_second_call:
            second_call = admission.forcing.call(admission.request, reply.thinking, 0)
            self._note_avoided(admission, second_call)
        return reply

    def _note_avoided(self, admission: Admission, second_call: Call) -> None:
        def on_timed(wait_s: float) -> None:
            self.pace.waits.checked_forcing(admission.traffic.length, wait_s, _now_s())

        self._second_call_check.avoided(second_call, on_timed)

    def _admission(
        self, request: Request, terms: Terms, traffic: Traffic, place: Place
    ) -> Admission:
        """Pick the budget of a request that may now run."""
        request, ceiling = take_ceiling(request)
        steps = self.policy.steps_of(traffic.scenario)
        budgeting = Budgeting(
            model=self.model,
            control=self.control,
            request=request,
            ceiling=ceiling,
            forecast=self._forecast(traffic, terms),
            steps=steps,
            max_thinking=math.inf if self._limits is None else self._limits.max_thinking,
        )
        cap = math.inf
        if self._position is not None:
            self._position.saw_deadline(terms.share_s)
            cap = self._position.rule().cap

        time_left_s = min(terms.aim_s, place.leave_by_s) - _now_s()
        step = self.policy.step(budgeting.forecast.policy_time_s(time_left_s), traffic.scenario)
        budget, cut, is_lowered, avoids_second_call = budgeting.choose(step, time_left_s, cap)
        limited_by = StopReason.BUDGET
        if is_lowered:
            is_crowded = place.leave_by_s < terms.aim_s or budget.tokens == cap
            limited_by = StopReason.LOAD if is_crowded else StopReason.DEADLINE

        has_cheaper = step != steps[0]
        if ceiling is not None and most_tokens(ceiling) <= most_tokens(steps[0].budget):
            has_cheaper = False
        may_fall_back = self._fallback and not cut and has_cheaper and terms.due_s < math.inf
        forcing = self._enforcement.forcing()
        return Admission(
            request=self._with_output_cap(request, budget),
            terms=terms,
            ceiling=ceiling,
            traffic=traffic,
            place=place,
            forecast=budgeting.forecast,
            deadline_for=self.policy.deadline_for,
            step=step,
            budget=budget,
            limited_by=limited_by,
            cut=cut,
            forcing=replace(forcing, brief_prefix=self.policy.brief_prefix, ending=budget.ending),
            latest_prefill=self._enforcement.prefill,
            avoids_second_call=avoids_second_call,
            fallback_step=steps[0] if may_fall_back else None,
        )

    def _forecast(self, traffic: Traffic, terms: Terms) -> Forecast:
        streams = self.line.running
        forecast = self.pace.forecast(traffic, streams, _now_s())
        if terms.calls_left > 1:
            # The next call cannot start until this answer has ended.
            forecast = replace(forecast, times_whole_answer=True)
        # A user who gives the slots says that the server can run that many.
        if self._must_foresee_load and self._slots is None:
            return forecast.slowed(self.pace.feared_slowdown(streams, _now_s()))
        return forecast

    @property
    def _must_foresee_load(self) -> bool:
        """Whether a budget cannot be taken back once other requests turn out to slow it."""
        return self.control is not Control.CUT and not self.model.capabilities.is_hosted

    def _most_running(self) -> int | None:
        """What keeps requests out of the server's own queue, where nothing can reach them."""
        slots = self._slots
        if slots is not None and slots > 1 and self.policy.stops_when_sure:
            slots -= math.ceil(slots * _SLOTS_FOR_PROBES)
        limits = [limit for limit in (slots, self._max_in_flight) if limit is not None]
        return min(limits, default=None)

    def _position_on_frontier(self) -> FrontierPosition | None:
        if not self.policy.frontier:
            return None
        return FrontierPosition(self.policy.frontier, self.line, self.pace)

    def _refuse_if_hopeless(self, traffic: Traffic, due_s: float) -> None:
        time_left_s = due_s - _now_s()
        by_labels = self.control is Control.EFFORT
        quickest_s = self.pace.quickest_reply_s(traffic, _now_s(), by_labels=by_labels)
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
            _log.warning(
                "The model did not think in %d of the last %d requests, so the policy's budgets "
                "make no difference to those. %s",
                skipped,
                len(self._skipped_thinking),
                NO_THINKING_REMEDY,
            )

    def _watch_drift(self) -> None:
        """Note whether the live speed has left the policy's, and warn when it first does."""
        slowdown = self.pace.slowdown
        # It clears nearer to the policy's speed than it trips, so that it does not flap.
        limit = math.sqrt(DRIFT) if self.drifted else DRIFT
        drifted = self.pace.settled and not 1 / limit <= slowdown <= limit
        if drifted and not self.drifted:
            _log.warning(
                "Live speed has drifted: calls take %.2g times as long as the policy's trials. "
                "Budgets follow the live speed; measure and plan again to refit the policy.",
                slowdown,
            )
        self.drifted = drifted


def _now_s() -> float:
    return asyncio.get_running_loop().time()


def _refuse_empty(reply: GovernedReply, forcing: Forcing) -> None:
    """A reply in which the model wrote nothing is a failure, unless a filter stopped it."""
    written = reply.answer
    if reply.forced:
        written = written.removeprefix(forcing.prefix_for_prose)
    has_fields = bool(reply.fields.keys() - {signed_thinking.FIELD})
    if written.strip() or has_fields or reply.finish == "content_filter":
        return
    if reply.finish == "length" and not reply.forced:
        raise ModelError("The model gave an empty answer: it spent max_tokens on thinking.", 400)
    raise ModelError("The model gave an empty answer.", 502)


def open_governor(
    spec: ModelSpec,
    policy_path: Path,
    control: Control | None,
    fallback: bool,
    *,
    slots: int | None,
    max_in_flight: int | None,
) -> AsyncGovernor:
    """Read the policy and open the model. See `AsyncGovernor` for the other arguments."""
    for name, count in (("`slots`", slots), ("`max_in_flight`", max_in_flight)):
        if count is not None and not isinstance(count, Integral):
            raise InputError(f"{name} is {count!r}; give a whole number, such as 4.")
        check_range(name, count, 1, _MOST_AT_ONCE)
    policy = policy_for(spec, policy_path)
    return AsyncGovernor(
        spec.open(), policy, control, fallback, slots=slots, max_in_flight=max_in_flight
    )


def policy_for(spec: ModelSpec, path: Path) -> Policy:
    """The policy in a file, with a warning if it was fitted to another model."""
    policy = read_policy(path)
    # The provider may differ: a policy measured on one server can be served from another.
    if policy.model and not policy.model.endswith(spec.name):
        _log.warning("The policy was fitted to %r, not %r.", policy.model, spec.model)
    if (policy.model or "").startswith("local:") and not spec.embedded:
        _log.warning(
            "The policy was measured on the embedded engine, which opens the thinking for the "
            "model. A server does not, and there the model may leave its thinking empty; measure "
            "on this server to be sure."
        )
    return policy
