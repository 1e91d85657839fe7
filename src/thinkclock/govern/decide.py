"""How much a request may think: its budget when it is admitted, and when its stream is cut."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from thinkclock.core.budgets import Budget, Ending, effort_within, most_tokens
from thinkclock.core.chat import Request
from thinkclock.core.policy import Step, StopReason
from thinkclock.core.probes import PROBE_TOKENS
from thinkclock.core.reply import Trace
from thinkclock.core.time import TOLERANCE_S, DeadlineFor
from thinkclock.govern.frontier import FrontierPosition
from thinkclock.govern.latency import AnswerTime, Forecast, Traffic
from thinkclock.govern.outcome import Slo
from thinkclock.govern.queue import QueueEntry
from thinkclock.models.protocol import Control, Model, Prefill
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.rules import STOP, UNTIL_NEXT_CHUNK, Cutoff

_LEAST_ANSWER_SHARE = 0.25
"""The part of a caller's `max_tokens` that is always kept for the answer."""
_FEW_TOKENS = 16
"""Forcing is never too slow if its prefill takes no longer than decoding this many tokens."""
_MOST_FORCING_SHARE = 0.5
"""Forcing is avoided if its prefill takes more than this share of the thinking time."""

_LOOK_S = 0.05
"""The shortest polling interval. A stalled stream's speed keeps falling, so it has to be polled."""
_LOOKS_IN_SPARE_TIME = 8
"""Far from the deadline, the polling interval is the spare time divided by this."""
_LEAST_CHUNKS = 4
"""The fewest chunks from which a stream's speed is estimated."""
_LEAST_WINDOW = 16
"""The fewest tokens in the sliding window over which that speed is measured."""

_SHARE_FOR_LONG_ANSWERS = 0.02
"""The share of the deadline that is reserved for a brief answer that runs longer than usual."""


@dataclass(frozen=True, kw_only=True)
class Admission:
    """A request, with the budget and the deadline that it will be held to.

    Attributes:
        request: What the caller sent.
        slo: Its deadline.
        ceiling: The caller's own limit on thinking, if there is one.
        traffic: Its scenario and prompt length.
        entry: Its entry in the queue.
        forecast: The latency that it can expect.
        deadline_for: The moment of its reply that has to come by the deadline.
        step: The policy's step for its time left.
        budget: That step's budget, fitted to the live speed and the caller's own limit.
        limited_by: The stop reason to report if the budget is used up.
        cut: Whether the governor enforces the budget itself, and not the server.
        forcing: How its answer is forced then.
        latest_prefill: Gives the prefill to force with, which a running check may change.
        avoids_second_call: Whether it makes one call because a second is thought too slow.
        hedge_step: A cheaper step to start as well, if the call is on course to be late.
    """

    request: Request
    slo: Slo
    ceiling: Budget | None
    traffic: Traffic
    entry: QueueEntry
    forecast: Forecast
    deadline_for: DeadlineFor
    step: Step
    budget: Budget
    limited_by: StopReason
    cut: bool
    forcing: Forcing
    latest_prefill: Callable[[], Prefill]
    avoids_second_call: bool
    hedge_step: Step | None


class Choice(NamedTuple):
    """A request's budget.

    Attributes:
        budget: The budget.
        cut: Whether the governor enforces it itself, by cutting.
        is_lowered: Whether the time or the cap holds it below the step's own.
        avoids_second_call: Whether the request makes one call because a second is too slow.
    """

    budget: Budget
    cut: bool
    is_lowered: bool = False
    avoids_second_call: bool = False


@dataclass(frozen=True, kw_only=True)
class Budgeting:
    """Works out budgets for one request.

    Attributes:
        model: The model that it goes to.
        control: How the model's budgets are enforced.
        request: What the caller sent.
        ceiling: The caller's own limit on thinking, if there is one.
        forecast: The latency that it can expect.
        steps: The policy's steps for its scenario.
        max_thinking: A run's own cap on an unlimited budget, if an agent is playing.
    """

    model: Model
    control: Control
    request: Request
    ceiling: Budget | None
    forecast: Forecast
    steps: tuple[Step, ...]
    max_thinking: float = math.inf

    def choose(self, step: Step, time_left_s: float, cap: float = math.inf) -> Choice:
        """The budget under a step, and at most `cap`."""
        if self.control is Control.EFFORT or step.budget.label is not None:
            return Choice(self._effort(step), cut=False)
        at_ease = self._within(step.budget, math.inf)
        is_cut = self.control is Control.CUT
        is_too_slow = is_cut and self._forcing_is_too_slow(step, time_left_s)
        can_send = (
            Control.BUDGET in self.model.capabilities.controls
            and step.budget.ending is not Ending.BRIEF
        )
        if not is_cut or (is_too_slow and can_send):
            budget = self._to_send(step, time_left_s, cap)
            return Choice(budget, False, budget < at_ease, avoids_second_call=is_too_slow)
        # `cap` is left out: it moves with the load, so DeadlineCutoff applies it at each chunk.
        budget = self._to_cut_at(step, time_left_s)
        return Choice(budget, True, budget < at_ease, is_too_slow and budget.is_off)

    def _effort(self, step: Step) -> Budget:
        """The step's budget as an effort label, lowered to the caller's ceiling."""
        if self.ceiling is None:
            return step.budget
        return effort_within(step.budget, self.ceiling)

    def _forcing_is_too_slow(self, step: Step, time_left_s: float) -> bool:
        """Whether a forced call's prefill would cost much thinking, as with no prefix cache."""
        forecast = self.forecast
        if forecast.forcing_s is None:
            return False
        cost_in_tokens = forecast.forcing_s / forecast.token_s
        in_one_call = forecast.tokens_in_one_call(time_left_s, step.budget.ending)
        if cost_in_tokens <= max(_FEW_TOKENS, _MOST_FORCING_SHARE * in_one_call):
            return False
        return step.budget.tokens is None or step.budget.tokens > in_one_call - cost_in_tokens

    def _to_cut_at(self, step: Step, time_left_s: float) -> Budget:
        """The budget of a stream that the governor cuts itself.

        It aims at the next step up: the time between two steps is then used and not wasted,
        and the cutoff still ends the thinking in time.
        """
        ending = step.budget.ending
        aim = self.steps[min(self.steps.index(step) + 1, len(self.steps) - 1)].budget
        # Do not aim at a step with another ending. Nor aim above a full answer with no thinking,
        # which is a mode of its own that a few tokens of thinking do not improve on.
        if aim.ending is not ending or (ending is Ending.FULL and step.budget.is_off):
            aim = step.budget
        return self._within(aim, self.forecast.tokens_before_forcing(time_left_s, ending))

    def _to_send(self, step: Step, time_left_s: float, cap: float) -> Budget:
        """The budget to send to a server that enforces it itself."""
        if step.from_s > 0:
            # Any step but the first was chosen because it fits in the time left.
            return self._within(step.budget, cap)
        affordable = self.forecast.tokens_in_one_call(time_left_s, step.budget.ending)
        return self._within(step.budget, min(affordable, cap))

    def _within(self, budget: Budget, tokens: float) -> Budget:
        """A budget, lowered to `tokens` and to what the caller's own limits leave."""
        own_limit = self.max_thinking if budget.tokens is None else budget.tokens
        tokens = min(tokens, own_limit)
        if self.ceiling is not None:
            tokens = min(tokens, most_tokens(self.ceiling))
        max_tokens = self.request.max_tokens
        if max_tokens is not None:
            share = int(max_tokens * _LEAST_ANSWER_SHARE)
            answer_tokens = max(self.forecast.answer_tokens[budget.ending], share)
            tokens = min(tokens, max_tokens - answer_tokens)

        if tokens == math.inf:
            return Budget(ending=budget.ending)
        if tokens < self.model.capabilities.least_budget:
            tokens = (
                0
                if self.model.capabilities.can_skip_thinking
                else self.model.capabilities.least_budget
            )
        return Budget(int(tokens), ending=budget.ending)


def spare_time_s(
    trace: Trace, elapsed_s: float, time_left_s: float, answer_time: AnswerTime
) -> float:
    """How long to wait for the next chunk; STOP once a forced answer needs all the time left.

    Args:
        trace: The thinking so far, whose own speed the answer is expected to have.
        elapsed_s: The time since its call was made.
        time_left_s: The time from then to when the answer has to be there.
        answer_time: What recent requests say of a forced answer.
    """
    first_token_s = trace.chunks[0].at_s if trace.chunks else 0.0
    token_s = _token_s(trace, elapsed_s, answer_time)
    spare_s = time_left_s - elapsed_s - answer_time.reserve_s(token_s, first_token_s)
    if spare_s <= TOLERANCE_S:
        return STOP
    return min(spare_s, max(_LOOK_S, spare_s / _LOOKS_IN_SPARE_TIME))


def _token_s(trace: Trace, elapsed_s: float, answer_time: AnswerTime) -> float:
    """The time per token over the stream's latest chunks, counting any stall since the last."""
    chunks = trace.chunks
    if len(chunks) < _LEAST_CHUNKS:
        return answer_time.usual_token_s
    tokens_a_chunk = max(1, round(trace.tokens / len(chunks)))
    # The speed is used to predict a whole answer, so the window is as long as an answer.
    window = max(max(answer_time.tokens, _LEAST_WINDOW) // tokens_a_chunk, _LEAST_CHUNKS)
    oldest = chunks[-min(window, len(chunks))]
    newest = chunks[-1]
    tokens = max(1, newest.tokens - oldest.tokens)
    so_far_s = (newest.at_s - oldest.at_s) / tokens
    if_next_came_now_s = (elapsed_s - oldest.at_s) / (tokens + tokens_a_chunk)
    return max(so_far_s, if_next_came_now_s)


class DeadlineCutoff(Cutoff):
    """Cuts the thinking at the budget, in time for the answer, or to free a slot under load.

    Args:
        admission: The request, with its budget, deadline and entry in the queue.
        position: The rule that the load calls for, if the policy has a frontier.
        started_s: When its call is made, on the event loop's clock.

    Attributes:
        reason: Why it said to stop; None if it has not.
    """

    def __init__(
        self, admission: Admission, position: FrontierPosition | None, started_s: float
    ) -> None:
        self._admission = admission
        self._position = position
        self._started_s = started_s
        self._answer_time = admission.forecast.answer_time(admission.budget.ending)
        if admission.budget.ending is Ending.BRIEF and self._answer_time.tokens:
            spare_tokens = (
                _SHARE_FOR_LONG_ANSWERS * admission.slo.share_s / admission.forecast.token_s
            )
            tokens = max(self._answer_time.tokens, int(min(spare_tokens, PROBE_TOKENS)))
            self._answer_time = replace(self._answer_time, tokens=tokens)
        self.reason: StopReason | None = None

    def wait_s(self, trace: Trace, elapsed_s: float) -> float:
        admission = self._admission
        budget_tokens = admission.budget.tokens
        if budget_tokens is not None and trace.tokens >= budget_tokens:
            return self._stop(admission.limited_by)
        if self._position is not None and trace.tokens >= self._position.rule().cap:
            return self._stop(StopReason.LOAD if self._position.is_lowered else StopReason.BUDGET)

        end_by_s = min(admission.slo.aim_s, admission.entry.leave_by_s)
        if end_by_s == math.inf:
            return UNTIL_NEXT_CHUNK
        wait_s = spare_time_s(trace, elapsed_s, end_by_s - self._started_s, self._answer_time)
        if wait_s <= STOP:
            is_due = end_by_s == admission.slo.aim_s
            return self._stop(StopReason.DEADLINE if is_due else StopReason.LOAD)
        return wait_s

    def _stop(self, reason: StopReason) -> float:
        self.reason = reason
        return STOP
