"""How much a request may think: its budget when it is admitted, and when its stream is cut.

Both come from `affordable_tokens`, under the one forecast error that `choose_margin` picks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from thinkclock.core.budgets import Budget, Ending, effort_within, most_tokens
from thinkclock.core.chat import Request
from thinkclock.core.policy import Policy, Step, StopReason
from thinkclock.core.reply import Chunk, Trace
from thinkclock.core.time import TOLERANCE_S
from thinkclock.govern.frontier import FrontierPosition
from thinkclock.govern.latency import Forecast, Traffic, planned_answer_tokens
from thinkclock.govern.outcome import Slo
from thinkclock.govern.promise import Calibration, ErrorHistory, Number, Residual
from thinkclock.models.protocol import TIMEOUT_S, Capabilities, Control, Prefill
from thinkclock.thinking.forcing import LEAST_ANSWER_SHARE, Forcing
from thinkclock.thinking.rules import STOP, Cutoff

DELIVERY_S = 0.04
"""The reply's way to its client, which the governor cannot see: a round trip within a region."""

_UNTRIED_THINKING_RATIO = 1.1
"""Until errors are known, a budget that is sent allows for a server that is a tenth slower."""
_RISK_KEPT_FOR_THINKING = 0.25
"""Where requests would be late even with no thinking, thinking may still add this share of the
allowed misses. Otherwise one outage would stop all thinking for as long as it is remembered."""

_SHARE_FOR_FIRST_ANSWER = 1 / 3
"""With no policy, and no answer seen, this share of the time is kept for the answer."""
_SHARE_BEFORE_TIMEOUT = 0.5
"""The same under a client's timeout, where an answer that is too long is cut off."""
_SHARE_FOR_EARLY_ANSWERS = 0.75
"""After that, it is the time of twice the longest answer so far, up to this share."""

_SHARE_FOR_UNTRIED_HANDOVER = 0.25
"""Until a handover has been timed, this share of the time is kept for its first token."""
_ROOM_IN_CAPPED_CALL = 4096
"""A call that may be abandoned has room for twice the tokens that fit, and for this many more."""
_CAPS = (8192, 16_384, 32_000)
"""Its cap is one of these few, since Claude's budget may follow from it, and a new budget empties
the prompt cache. Most hosted models refuse a far higher one."""

_FEW_TOKENS = 16
"""Too few to matter: a delay of so many tokens, or a stretch too short to tell a speed from."""
_MOST_FORCING_SHARE = 0.5
"""Forcing is avoided if its prefill takes more of the time than it leaves for thinking."""

_LOOK_S = (0.05, 0.5)
"""The least and the most time between two looks at a stream. A look at each token would be most
of the CPU that a token costs."""
_LOOKS_IN_SPARE_TIME = 4
"""Within those limits, the next look comes after this fraction of the spare time, so that a
stream which slows fourfold meanwhile is still cut in time."""


def affordable_tokens(
    time_left_s: float, wait_s: float, token_s: float, error: Residual[Number]
) -> Number:
    """The most thinking after which an answer is still on time; negative if even none is too much.

    Args:
        time_left_s: The time until the deadline.
        wait_s: The forecast time to first token of the calls that are still to be made.
        token_s: The forecast time per token.
        error: How far the call is taken to stray from that forecast.

    >>> round(affordable_tokens(3.04, 0.25, 0.01, Residual(0.25, 2.0, 50.0)))
    100
    """
    writing_s = time_left_s - DELIVERY_S - wait_s - error.extra_wait_s
    return (writing_s / token_s - error.answer_tokens) / error.thinking_ratio


def choose_margin(
    history: ErrorHistory,
    prior: Residual[float],
    risk: float,
    time_left_s: float,
    wait_s: float,
    token_s: float,
    forcing_s: float = 0.0,
    label_tokens: Sequence[float] = (),
) -> Residual[float]:
    """The past error that a request allows for, so that at most `risk` of them would make it late.

    Within that limit it takes only the risk that pays. Thinking has diminishing returns, taken as
    its square root, so it picks the most (chance to be on time) x sqrt(tokens). On a steady server
    that is the worst error of all, since a few tokens more are not worth a miss.

    Args:
        history: The errors of calls like this one.
        prior: The policy's figures, which join those while they are too few for such a quantile.
        risk: The share of them that may be exceeded.
        time_left_s: The time until the deadline.
        wait_s: The forecast time to first token.
        token_s: The forecast time per token.
        forcing_s: The time to first token of a second call, if it makes one.
        label_tokens: The usual thinking of each effort label, if it has only those to choose from.
    """
    # The conformal rank, counted from the worst: a new error exceeds the k-th worst of n with
    # probability k / (n + 1).
    last_rank = math.floor(risk * (len(history) + 1)) - 1
    errors = history.errors() if last_rank >= 0 else history.errors(prior)
    tokens = affordable_tokens(time_left_s, wait_s + forcing_s, token_s, errors)
    count = len(tokens)

    late_anyway = np.count_nonzero(affordable_tokens(time_left_s, wait_s, token_s, errors) < 0)
    if late_anyway <= count / 2:
        last_rank = max(last_rank, int(late_anyway + _RISK_KEPT_FOR_THINKING * risk * count))
    last_rank = min(max(last_rank, 0), count - 1)

    candidates = np.argpartition(tokens, last_rank)[: last_rank + 1]
    worst_first = candidates[np.argsort(tokens[candidates])]
    on_time = 1 - np.arange(len(worst_first)) / count
    thinking = tokens[worst_first].clip(0)
    if label_tokens:  # a few tokens of margin may then cost a whole step
        thinking = np.max([each * (each <= thinking) for each in label_tokens], axis=0)
    chosen = worst_first[np.argmax(on_time * np.sqrt(thinking))]
    return Residual(*(float(part[chosen]) for part in errors))


@dataclass(frozen=True, kw_only=True)
class Decision:
    """A request's budget, and who enforces it.

    Attributes:
        step: The policy's step that it follows.
        budget: That step's budget, fitted to the time left and the caller's own limit.
        margin: The forecast error that it allows for.
        is_cut: Whether the governor enforces it itself, by cutting, and not the server.
        is_lowered: Whether the time or the load holds it below the step's own.
        avoids_second_call: Whether the request makes one call because a second is too slow.
        is_also_sent: Whether the server gets the budget, and the governor cuts only for time.
    """

    step: Step
    budget: Budget
    margin: Residual[float]
    is_cut: bool
    is_lowered: bool
    avoids_second_call: bool = False
    is_also_sent: bool = False


@dataclass(frozen=True, kw_only=True)
class Situation:
    """All that one request's budget depends on. `decide` is a pure function of it.

    Attributes:
        policy: The policy.
        has_policy: Whether a user gave that. If not, nothing is known of answers but those seen.
        scenario: The request's scenario.
        calibration: That scenario's forecast errors, and the risk that it may take.
        capabilities: What the model can do.
        control: How its budgets are enforced.
        forecast: The latency that the request can expect.
        time_left_s: The time that it has.
        times_whole_answer: Whether the answer has to end in that time, and not only begin.
        is_timeout: Whether it is cut off then, and not merely late.
        max_tokens: The caller's limit on thinking and answer together.
        ceiling: The caller's limit on thinking.
        load_cap: The most thinking that the present load is worth.
        max_thinking: A run's own cap on an unlimited budget, if an agent is playing.
    """

    policy: Policy
    has_policy: bool = True
    scenario: str | None
    calibration: Calibration
    capabilities: Capabilities
    control: Control
    forecast: Forecast
    time_left_s: float
    times_whole_answer: bool
    is_timeout: bool = False
    max_tokens: int | None
    ceiling: Budget | None
    load_cap: float
    max_thinking: float

    def decide(self) -> Decision:
        """Pick the policy's step for the time left, and lower its budget to what will be on time.

        Effort labels go to the server. So do numbers, unless the control is `cut`, and even then
        if forcing an answer would be too slow and the server takes a number.
        """
        step = self.policy.step(self.forecast.policy_time_s(self.time_left_s), self.scenario)
        if self.control is Control.HANDOVER:
            return self._by_handover(step)
        if self.control is Control.EFFORT or step.budget.label is not None:
            return self._by_label(step)
        if self.control is not Control.CUT:
            return self._by_server(step, avoids_second_call=False)
        forcing_is_too_slow = self._forcing_is_too_slow(step)
        # A brief answer starts with our own words, so it always needs a second call.
        server_can_enforce = (
            Control.BUDGET in self.capabilities.controls and step.budget.ending is not Ending.BRIEF
        )
        # Some servers ignore a budget in silence, and with no policy nobody has tried this one.
        if forcing_is_too_slow and server_can_enforce and self.has_policy:
            return self._by_server(step, avoids_second_call=True)
        return self._by_cutting(step)

    def time_for(self, step: Step) -> float:
        """How long a hedge under a step needs: by its slow trials, or by the margin if longer."""
        forecast = self.forecast
        margin = self._margin(step, is_cut=False)
        thinking = step.budget.tokens
        tokens = forecast.thinking_tokens_of(step) if thinking is None else thinking
        writing_s = (tokens * margin.thinking_ratio + margin.answer_tokens) * forecast.token_s
        by_margin_s = forecast.first_token_s + margin.extra_wait_s + writing_s
        return DELIVERY_S + max(step.slow_s * forecast.slowdown, by_margin_s)

    def first_call_cap(self, decision: Decision) -> int | None:
        """A `max_tokens` for a paid call that may be abandoned; None if it needs none."""
        is_paid = self.capabilities.is_hosted or self.capabilities.ignores_hang_up
        tokens = self.time_left_s / self.forecast.best_token_s
        if self.control is Control.CUT:  # all of its thinking is seen, so its budget bounds that
            tokens = min(tokens, most_tokens(decision.budget))
        if not decision.is_cut or not is_paid or tokens == math.inf:
            return None
        wanted = 2 * tokens + _ROOM_IN_CAPPED_CALL
        if not self.times_whole_answer:
            wanted = math.inf  # an answer that has begun may go on for long
        cap = next((each for each in _CAPS if each >= wanted), self.max_tokens or _CAPS[-1])
        if decision.is_also_sent:
            cap = max(cap, (decision.budget.tokens or 0) + _ROOM_IN_CAPPED_CALL)
        return cap if self.max_tokens is None or cap < self.max_tokens else None

    def history(self, ending: Ending | None, *, is_cut: bool) -> ErrorHistory:
        """The errors of past calls like this request's."""
        return self.calibration.history(ending, is_cut=is_cut, is_whole=self.times_whole_answer)

    def _by_label(self, planned: Step) -> Decision:
        """The highest step up to the planned one whose usual thinking fits; or else the first."""
        steps = self.policy.steps_of(self.scenario)
        steps = steps[: steps.index(planned) + 1]
        label_tokens = [self.forecast.thinking_tokens_of(each) for each in steps]
        margin, tokens = self._in_one_call(planned, label_tokens)
        step = planned
        while step != steps[0] and self.forecast.thinking_tokens_of(step) > tokens:
            step = steps[steps.index(step) - 1]
        budget = step.budget if self.ceiling is None else effort_within(step.budget, self.ceiling)
        return Decision(
            step=step, budget=budget, margin=margin, is_cut=False, is_lowered=step != planned
        )

    def _by_server(self, step: Step, *, avoids_second_call: bool) -> Decision:
        """A number of tokens for the server to enforce. Once sent, it cannot be taken back."""
        margin, tokens = self._in_one_call(step)
        budget = self._clamped(step.budget, min(tokens, self.load_cap))
        return Decision(
            step=step,
            budget=budget,
            margin=margin,
            is_cut=False,
            is_lowered=budget < self._clamped(step.budget, math.inf),
            avoids_second_call=avoids_second_call,
        )

    def _by_handover(self, step: Step) -> Decision:
        """As `_by_cutting`, but a limit that the model can keep to itself is also sent to it."""
        decision = self._by_cutting(step)
        sent = self._limit_to_send(step.budget)
        if sent is None or decision.budget.is_off:
            return decision
        return replace(decision, budget=sent, is_lowered=False, is_also_sent=not sent.is_off)

    def _limit_to_send(self, planned: Budget) -> Budget | None:
        """A step's effort label, or the caller's own limit, in a form that the model takes."""
        ceiling, controls = self.ceiling, self.capabilities.controls
        if ceiling is None:
            return None if planned.label is None else planned
        if planned.tokens is not None:
            return None  # it is cut at the lower of the two
        is_number = ceiling.tokens is not None and planned.label is None
        if is_number and Control.BUDGET in controls:
            tokens = int(most_tokens(ceiling))
            if self.max_tokens is not None and tokens >= self.max_tokens:
                tokens = int(self.max_tokens * (1 - LEAST_ANSWER_SHARE))
            return Budget(tokens if tokens >= self.capabilities.least_budget else 0)
        return effort_within(planned, ceiling) if Control.EFFORT in controls else None

    def _by_cutting(self, step: Step) -> Decision:
        """An upper limit for a stream that `DeadlineCutoff` watches, and cuts sooner if it must.

        The limit can therefore assume the best speed, and leave out `load_cap`, which moves. A
        second call that has never been seen is taken as free, or it might never be tried.
        """
        forecast = self.forecast
        forcing_s = forecast.forcing_s or 0.0
        margin = self._margin(step, is_cut=True, forcing_s=forcing_s)
        waits_s = forecast.first_token_s + forcing_s
        tokens = affordable_tokens(self.time_left_s, waits_s, forecast.best_token_s, margin)
        if forecast.is_guess and tokens > 0:
            tokens = math.inf
        budget = self._clamped(self._aim(step), tokens)
        is_lowered = budget < self._clamped(step.budget, math.inf)
        return Decision(
            step=step,
            budget=budget,
            margin=margin,
            is_cut=True,
            is_lowered=is_lowered,
            avoids_second_call=is_lowered and budget.is_off,
        )

    def _aim(self, step: Step) -> Budget:
        """The budget of the next step up, where that lets the time between two steps be used."""
        if self.policy.on_time is not None:
            return step.budget  # the plan has ruled the next step out, at this time left
        steps = self.policy.steps_of(self.scenario)
        above = steps[min(steps.index(step) + 1, len(steps) - 1)].budget
        ending = step.budget.ending
        # A full answer with no thinking is a mode of its own, which a few tokens do not improve.
        if above.ending is not ending or (ending is Ending.FULL and step.budget.is_off):
            return step.budget
        return above

    def _in_one_call(
        self, step: Step, label_tokens: Sequence[float] = ()
    ) -> tuple[Residual[float], float]:
        """The margin of a call that is not cut, and the thinking that it leaves time for."""
        margin = self._margin(step, is_cut=False, label_tokens=label_tokens)
        wait_s, token_s = self.forecast.first_token_s, self.forecast.token_s
        return margin, affordable_tokens(self.time_left_s, wait_s, token_s, margin)

    def _margin(
        self,
        step: Step,
        *,
        is_cut: bool,
        forcing_s: float = 0.0,
        label_tokens: Sequence[float] = (),
    ) -> Residual[float]:
        """`choose_margin` for this request."""
        ending = step.budget.ending
        history = self.history(ending, is_cut=is_cut)
        ratio = 1.0 if is_cut else _UNTRIED_THINKING_RATIO
        prior = self._planned_error(ending) if self.has_policy else self._guessed_error(history)
        prior = prior._replace(thinking_ratio=ratio)
        risk = self.calibration.risk
        wait_s, token_s = self.forecast.first_token_s, self.forecast.token_s
        return choose_margin(
            history, prior, risk, self.time_left_s, wait_s, token_s, forcing_s, label_tokens
        )

    def _planned_error(self, ending: Ending | None) -> Residual[float]:
        """The prior of the margin, by the policy: a long answer, after twice the wait."""
        wait_s = self.policy.speed.first_token_s if self.policy.speed else 0.0
        long_answer = planned_answer_tokens(self.policy, ending) if self.times_whole_answer else 0
        return Residual(wait_s, 1.0, float(long_answer))

    def _guessed_error(self, history: ErrorHistory) -> Residual[float]:
        """The same with no policy. It is a time, since the speed is a guess too."""
        if self.time_left_s == math.inf:
            return Residual(0.0, 1.0, 0.0)
        if not history:
            share = _SHARE_BEFORE_TIMEOUT if self.is_timeout else _SHARE_FOR_FIRST_ANSWER
            return Residual(share * self.time_left_s, 1.0, 0.0)
        long_answer_s = 2 * self.forecast.answers[None].long * self.forecast.token_s
        return Residual(min(long_answer_s, _SHARE_FOR_EARLY_ANSWERS * self.time_left_s), 1.0, 0.0)

    def _forcing_is_too_slow(self, step: Step) -> bool:
        """Whether a forced call's prefill would cost much thinking, as with no prefix cache."""
        cost_in_tokens = (self.forecast.forcing_s or 0.0) / self.forecast.token_s
        if cost_in_tokens <= _FEW_TOKENS:
            return False
        _, in_one_call = self._in_one_call(step)
        if cost_in_tokens <= _MOST_FORCING_SHARE * in_one_call:
            return False
        return most_tokens(step.budget) > in_one_call - cost_in_tokens

    def _clamped(self, budget: Budget, tokens: float) -> Budget:
        """A budget, lowered to `tokens` and to what the caller's own limits leave."""
        tokens = min(tokens, self.max_thinking if budget.tokens is None else budget.tokens)
        if self.ceiling is not None:
            tokens = min(tokens, most_tokens(self.ceiling))
        if self.max_tokens is not None:
            share = int(self.max_tokens * LEAST_ANSWER_SHARE)
            answer_tokens = max(self.forecast.answers[budget.ending].long, share)
            tokens = min(tokens, self.max_tokens - answer_tokens)

        if tokens == math.inf:
            return Budget(ending=budget.ending)
        if self.control is Control.HANDOVER:
            tokens = max(0, tokens)  # the model is never sent this number
        elif tokens < self.capabilities.least_budget:
            tokens = 0 if self.capabilities.can_skip_thinking else self.capabilities.least_budget
        return Budget(int(tokens), ending=budget.ending)


@dataclass(frozen=True, kw_only=True)
class Admission:
    """A request, with the budget and the deadline that it will be held to.

    Attributes:
        request: What the caller sent.
        slo: Its deadline.
        traffic: Its scenario and prompt length.
        situation: What was known when it got its budget.
        decision: That budget.
        end_by_s: Gives the moment by which it should end: its deadline, or sooner under load.
        limited_by: The stop reason to report if the budget is used up.
        forcing: How its answer is forced, if it is cut.
        latest_prefill: Gives the prefill to force with, which a running check may change.
        hedge_step: A cheaper step to start as well, if the call is on course to be late.
    """

    request: Request
    slo: Slo
    traffic: Traffic
    situation: Situation
    decision: Decision
    end_by_s: Callable[[], float]
    limited_by: StopReason
    forcing: Forcing
    latest_prefill: Callable[[], Prefill]
    hedge_step: Step | None


class DeadlineCutoff(Cutoff):
    """Cuts the thinking at the budget, in time for the answer, or to shed load.

    Args:
        admission: The request, with its budget and deadline.
        position: The rule that the load calls for, if the policy has a frontier.
        started_s: When its call is made, on the event loop's clock.

    Attributes:
        reason: Why it said to stop; None if it has not.
        stopped_s: When it did, counted from the call's start.
    """

    def __init__(
        self, admission: Admission, position: FrontierPosition | None, started_s: float
    ) -> None:
        self._admission = admission
        self._position = position
        self._started_s = started_s
        decision = admission.decision
        self._budget_tokens = math.inf if decision.is_also_sent else most_tokens(decision.budget)
        self._next_look_s = 0.0
        self.reason: StopReason | None = None
        self.stopped_s: float | None = None

    def wait_s(self, trace: Trace, elapsed_s: float) -> float:
        tokens = trace.tokens
        if tokens >= self._budget_tokens:
            return self._stop(self._admission.limited_by, elapsed_s)
        if self._position is not None and tokens >= self._position.rule().cap:
            reason = StopReason.LOAD if self._position.is_lowered else StopReason.BUDGET
            return self._stop(reason, elapsed_s)
        if elapsed_s < self._next_look_s - TOLERANCE_S:
            return self._next_look_s - elapsed_s
        return self._look(trace, elapsed_s)

    def forecast_answer(self, trace: Trace, elapsed_s: float) -> tuple[float, float]:
        """A forced answer's time to first token, and its time per token, as this stream goes."""
        situation = self._admission.situation
        forecast = situation.forecast
        forcing_s = forecast.forcing_s
        if situation.control is Control.HANDOVER:
            if forcing_s is None:
                forcing_s = _SHARE_FOR_UNTRIED_HANDOVER * min(situation.time_left_s, TIMEOUT_S)
            return forcing_s, forecast.token_s  # a summary says nothing of the model's speed
        if forcing_s is None:  # at worst, it reads the prompt again
            forcing_s = trace.chunks[0].at_s if trace.chunks else 0.0
        return forcing_s, _live_token_s(trace.chunks, elapsed_s) or forecast.token_s

    def _look(self, trace: Trace, elapsed_s: float) -> float:
        """Stop if a forced answer needs all the time that is left, or else set the next look."""
        admission = self._admission
        end_by_s = admission.end_by_s()
        time_left_s = end_by_s - self._started_s - elapsed_s
        forcing_s, token_s = self.forecast_answer(trace, elapsed_s)
        tokens = affordable_tokens(time_left_s, forcing_s, token_s, admission.decision.margin)
        spare_s = tokens * token_s
        if spare_s <= TOLERANCE_S:
            is_due = end_by_s == admission.slo.aim_s
            return self._stop(StopReason.DEADLINE if is_due else StopReason.LOAD, elapsed_s)
        least_s, most_s = _LOOK_S
        wait_s = min(spare_s, most_s, max(least_s, spare_s / _LOOKS_IN_SPARE_TIME))
        self._next_look_s = elapsed_s + wait_s
        return wait_s

    def _stop(self, reason: StopReason, elapsed_s: float) -> float:
        self.reason = reason
        self.stopped_s = elapsed_s
        return STOP


def _live_token_s(chunks: list[Chunk], elapsed_s: float) -> float | None:
    """A stream's time per token; None if it is too short to tell.

    It is the quicker of the two latest stretches, so that a single stall, which says nothing of
    the answer's speed, is not taken for a slowdown. Any silence since the last chunk counts.
    """
    if len(chunks) <= 2:
        return None
    tokens_a_chunk = chunks[-1].tokens / len(chunks)
    stretch = min(math.ceil(_FEW_TOKENS / max(tokens_a_chunk, 1)), (len(chunks) - 1) // 2)
    oldest, middle, newest = chunks[-1 - 2 * stretch], chunks[-1 - stretch], chunks[-1]
    earlier_s = (middle.at_s - oldest.at_s) / max(1, middle.tokens - oldest.tokens)
    later_tokens = max(1, newest.tokens - middle.tokens)
    later_s = (newest.at_s - middle.at_s) / later_tokens
    if_next_came_now_s = (elapsed_s - middle.at_s) / (later_tokens + tokens_a_chunk)
    later_s = max(later_s, if_next_came_now_s)
    # Chunks that were read together have no time between them, which is no speed at all.
    return min((each for each in (earlier_s, later_s) if each > TOLERANCE_S), default=None)
