"""Requests that are not governed: serving them as they are, and what governing would have done.

The forecast makes no call. It replays a request's own speed and lengths through the governor's
own margin. It leaves out that governed traffic loads the server less, and any stopping when sure.
"""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from thinkclock.core.budgets import UNLIMITED, most_tokens
from thinkclock.core.chat import CHARACTERS_A_TOKEN, tool_calls_of
from thinkclock.core.records import ShadowForecast
from thinkclock.core.reply import Usage
from thinkclock.govern.attempt import Chunks
from thinkclock.govern.decide import DELIVERY_S, Situation, affordable_tokens, choose_margin
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.latency import TAIL, ByScenario, planned_answer_tokens
from thinkclock.govern.outcome import GovernedReply, Outcome
from thinkclock.govern.promise import ErrorHistory, Residual
from thinkclock.models.protocol import Control
from thinkclock.thinking.calls import Transcript


class PassiveGovernor(AsyncGovernor):
    """Lets a model think on, for a request in an API that its server does not speak.

    Args:
        governor: The model's real governor.
    """

    def __init__(self, governor: AsyncGovernor) -> None:
        controls = governor.model.capabilities.controls
        # With any control but a cut, there is no forcing to check.
        control = next((each for each in controls if each is not Control.CUT), Control.CUT)
        super().__init__(governor.model, None, control)
        self.staleness = governor.staleness

    async def answer(self, outcome: Outcome, chunks: Chunks | None = None) -> GovernedReply:
        slo = outcome.slo
        outcome.slo = replace(slo, deadline_s=math.inf, is_timeout=False)
        try:
            reply = await super().answer(outcome, chunks)
        finally:
            outcome.slo = slo
        outcome.reply = _held_against_deadline(reply, outcome)
        return outcome.reply

    def _situation(self, *arguments: Any) -> Situation:
        # It keeps no room under `max_tokens` for an answer, since the server would not.
        return replace(super()._situation(*arguments), max_tokens=None)


def untouched_reply(outcome: Outcome) -> GovernedReply:
    """The account of a reply that was relayed as it came, in one call that has ended."""
    [call] = outcome.calls.transcripts
    assert call.end is not None
    usage = outcome.calls.usage()
    reply = GovernedReply(
        # Half of a surrogate pair could not be logged.
        answer="".join(call.answer_parts).encode(errors="replace").decode(),
        thinking=call.trace.text.encode(errors="replace").decode(),
        budget=UNLIMITED,
        forced=False,
        fallback=False,
        late=False,
        seconds=outcome.since_arrival(outcome.ended_s) or 0.0,
        time_left_s=None,
        calls=1,
        prompt_tokens=usage.prompt_tokens,
        output_tokens=call.output_tokens,
        thinking_tokens=_thinking_tokens(call),
        usage_estimated=not call.counted,
        finish=call.end.finish,
        tool_calls=tool_calls_of(call.answer_fields),
        usage=usage,
        fields=call.answer_fields,
    )
    return _held_against_deadline(reply, outcome)


def _held_against_deadline(reply: GovernedReply, outcome: Outcome) -> GovernedReply:
    """A reply, marked late if it was, although nothing was done to prevent that."""
    slo = outcome.slo
    if slo.deadline_s == math.inf:
        return reply
    timed_s = outcome.since_arrival(outcome.first_answer_s) if slo.is_for_start else None
    time_left_s = slo.deadline_s - (reply.seconds if timed_s is None else timed_s)
    return replace(reply, late=time_left_s < 0, time_left_s=time_left_s)


def _thinking_tokens(call: Transcript) -> int:
    """A call's thinking: by the server's count, or else as its share of the text."""
    if not call.thinking_estimated:
        return call.thinking_tokens or 0
    thinking = len(call.trace.text)
    answer = len("".join(call.answer_parts)) + len(str(call.answer_fields or ""))
    return round(call.output_tokens * thinking / (thinking + answer))


class UsageEstimator:
    """Estimates the tokens of relayed requests whose replies give no counts, from those that do.

    A caller who gives up on a whole reply shows none, and those are the longest requests. Left
    out, they would make the control look cheaper than it was.

    Args:
        is_hosted: Whether the model hides its thinking, so that a stream's chunks count too little.
    """

    def __init__(self, *, is_hosted: bool) -> None:
        self._is_hosted = is_hosted
        self._token_s: deque[float] = deque(maxlen=TAIL)
        self._template_tokens: deque[int] = deque(maxlen=TAIL)
        """What the latest prompts had beyond the tokens that their characters suggest."""

    def learn(self, outcome: Outcome) -> None:
        """Take in a request of any arm that has ended."""
        if not outcome.calls.transcripts:
            return
        call = outcome.calls.transcripts[0]
        if call.prompt.tokens is not None and outcome.request.messages:
            self._template_tokens.append(call.prompt.tokens - _rough_tokens(outcome))
        if call.counted and call.output_tokens:
            self._token_s.append(call.latest_s / call.output_tokens)

    def estimate(self, outcome: Outcome) -> Usage | None:
        """A relayed request's usage with its gaps filled; None if it has none, or if it failed."""
        spent = outcome.spent
        is_counted = outcome.reply is not None and not outcome.reply.usage_estimated
        if is_counted or outcome.error is not None or outcome.admitted_s is None:
            return None
        if spent.output_tokens is None or self._is_hosted:
            seconds = outcome.since_arrival(outcome.ended_s) or 0.0
            token_s = median(self._token_s) if self._token_s else 0.0
            spent = replace(spent, output_tokens=round(seconds / token_s) if token_s else None)
        if spent.prompt_tokens is None and self._template_tokens:
            prompt_tokens = _rough_tokens(outcome) + round(median(self._template_tokens))
            spent = replace(spent, prompt_tokens=max(1, prompt_tokens))
        return spent


def _rough_tokens(outcome: Outcome) -> int:
    return outcome.request.characters // CHARACTERS_A_TOKEN


@dataclass
class _Scenario:
    """What the latest replies of one scenario were like."""

    errors: ErrorHistory = field(default_factory=ErrorHistory)
    answer_tokens: deque[int] = field(default_factory=lambda: deque(maxlen=TAIL))
    token_s: deque[float] = field(default_factory=lambda: deque(maxlen=TAIL))
    guesses: int = 0


class Shadow:
    """Forecasts what a governor would have done with requests that were left alone.

    Args:
        governor: The governor, for its policy, its promise and its control.
    """

    def __init__(self, governor: AsyncGovernor) -> None:
        self._governor = governor
        self._scenarios = ByScenario(_Scenario)

    def forecast(self, outcome: Outcome) -> ShadowForecast | None:
        """The forecast for a request that has ended; None if there is nothing to go by."""
        governor, slo, reply = self._governor, outcome.slo, outcome.reply
        if outcome.error is not None or governor.control is not Control.CUT or governor.failure:
            return None
        seen = self._scenarios[slo.scenario]
        seconds = outcome.since_arrival(outcome.ended_s) or 0.0
        wait_s = outcome.since_arrival(outcome.first_token_s) or 0.0
        long_answer = planned_answer_tokens(governor.policy, None)
        if reply is not None:
            token_s = (seconds - wait_s) / max(1, reply.output_tokens)
            thinking = reply.thinking_tokens
            answer = reply.output_tokens - thinking
            has_missed = reply.late
        elif seen.token_s:
            # Its caller has left, so it is taken to be like the others, as far as it got.
            token_s = median(seen.token_s)
            thought_s = outcome.since_arrival(outcome.first_answer_s) or seconds
            thinking = round((thought_s - wait_s) / token_s)
            # Each of the latest answers in turn: their median would always fit, and some do not.
            seen.guesses += 1
            answer = seen.answer_tokens[seen.guesses % len(seen.answer_tokens)]
            has_missed = outcome.has_timed_out
        else:
            return None
        if token_s <= 0:
            return None

        timed_answer = 0 if slo.is_for_start else answer
        prior = Residual(0.0, 1.0, 0.0 if slo.is_for_start else float(long_answer))
        allowed = self._allowed_thinking(outcome, seen.errors, prior, wait_s, token_s)
        if reply is not None:
            seen.errors.add(Residual(0.0, 1.0, float(timed_answer)))
        # A reply with no thinking is no guide to those that ran out of time.
        if reply is not None and thinking:
            seen.answer_tokens.append(answer)
            seen.token_s.append(token_s)
        if thinking <= allowed:
            return ShadowForecast()

        # A cut takes a second call, which is taken to wait as long as the first did.
        would_take_s = 2 * wait_s + (allowed + timed_answer) * token_s
        saved = round(thinking - allowed) - (0 if reply else answer)
        prompt_tokens = outcome.spent.prompt_tokens or _rough_tokens(outcome)
        return ShadowForecast(
            would_cut=True,
            would_rescue=has_missed and would_take_s <= slo.deadline_s - DELIVERY_S / 2,
            output_tokens_saved=saved,
            seconds_saved=round(saved * token_s - wait_s, 3),
            extra_prompt_tokens=prompt_tokens + round(allowed),
        )

    def _allowed_thinking(
        self,
        outcome: Outcome,
        errors: ErrorHistory,
        prior: Residual[float],
        wait_s: float,
        token_s: float,
    ) -> float:
        """The thinking that the policy's step and the deadline would have left a request."""
        slo, governor = outcome.slo, self._governor
        budget = most_tokens(governor.policy.step(slo.share_s, slo.scenario).budget)
        if slo.deadline_s == math.inf:
            return budget
        risk = 1 - governor.promise.on_time
        margin = choose_margin(errors, prior, risk, slo.share_s, wait_s, token_s, wait_s)
        return max(0.0, min(budget, affordable_tokens(slo.share_s, 2 * wait_s, token_s, margin)))
