"""One governed request: its deadline, its reply or its error, and all that happened on the way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request, ToolCall
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.policy import Step
from thinkclock.core.records import GAVE_UP_S, Rehearsed, Tuning
from thinkclock.core.reply import Usage
from thinkclock.govern.latency import LatencySample
from thinkclock.govern.promise import Cause
from thinkclock.thinking.calls import Calls

MOST_CALLS_LEFT = 1000
_BEFORE_TIMEOUT_S = 0.1
"""A client's timeout also runs while its request and its reply are on their way."""


class DeadlineError(Exception):
    """No answer came in time.

    Args:
        message: What happened.
        refused: Whether nothing was sent, because no reply could have come in time.
    """

    def __init__(self, message: str, *, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused


class OverloadedError(DeadlineError):
    """A request was refused, because as many as are allowed were running and waiting."""

    def __init__(self) -> None:
        super().__init__("The queue is full.", refused=True)


@dataclass(frozen=True)
class GovernedReply:
    """A model's answer to a request with a deadline, and an account of how it was reached.

    Attributes:
        answer: The text of the answer. It is empty if the model only called tools.
        thinking: The thinking, as far as the server showed it.
        budget: The budget that the request was given: a number of tokens, or a word.
        forced: Whether the governor ended the thinking.
        fallback: Whether the answer is that of the hedge: a cheaper call, made as the first lagged.
        late: Whether the answer ended after the deadline; or began after it, if the policy's
            deadline is for the first answer token.
        seconds: The time from the request's arrival to the end of the answer.
        time_left_s: What was left of the deadline at that end or start; None if there was none.
        calls: How many calls the server got, probes included.
        prompt_tokens: The tokens that those calls read, if the server says.
        output_tokens: The tokens that they wrote, thinking and probes included.
        thinking_tokens: The thinking among those.
        usage_estimated: Whether some call gave no counts, so that its chunks were counted.
        finish: Why the answer ended: `stop`, `length`, `tool_calls`, ...
        tool_calls: The tools that the model called.
        usage: The counts and times in full, with None for what is not known.
        fields: The rest of the assistant's message, as Chat Completions writes it.
        ending: `brief` or `full`, if the policy's step has an ending.
        stopped_by: Why the thinking ended: `model`, `budget`, `deadline`, `sure` or `load`.
            A stop rule of your own gives `sure`.
        probes: How many of the calls were probes.
        probe_tokens: The tokens that those wrote.
        confidence: That of the probe which stopped the thinking, if one did.
        ceiling: The caller's own limit on thinking, such as a `reasoning_effort`, if it set one.
        tuning: Under `max_changed`, what has been learnt of requests like this one.
    """

    answer: str
    thinking: str
    budget: int | str
    forced: bool
    fallback: bool
    late: bool
    seconds: float
    time_left_s: float | None
    calls: int
    prompt_tokens: int | None
    output_tokens: int
    thinking_tokens: int
    usage_estimated: bool
    finish: str
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = field(default_factory=Usage)
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    ending: str | None = None
    stopped_by: str = "model"
    probes: int = 0
    probe_tokens: int = 0
    confidence: float | None = None
    ceiling: int | str | None = None
    tuning: Tuning | None = None


@dataclass(frozen=True, kw_only=True)
class Slo:
    """A request's service-level objective: its deadline, and the class of traffic that it is in.

    Attributes:
        arrived_s: When it came, on the event loop's clock. The time since is already spent.
        deadline_s: How long it may take from then; infinite if there is no deadline.
        scenario: The class of traffic whose steps apply.
        calls_left: How many calls the deadline has to cover, this one included.
        lost_to_lag_s: The time that it loses, before and after the governor, to a busy event loop.
        is_timeout: Whether the deadline is the client's own timeout, so that nobody would read a
            late answer. One that is still going on then is cut off.
        is_for_start: Whether only the start of the answer has to come by the deadline.
    """

    arrived_s: float
    deadline_s: float = math.inf
    scenario: str | None = None
    calls_left: int = 1
    lost_to_lag_s: float = 0.0
    is_timeout: bool = False
    is_for_start: bool = False

    @property
    def due_s(self) -> float:
        """When the governor has to be done, for the deadline to be met."""
        return self.arrived_s + self.deadline_s - self._lost_s

    @property
    def share_s(self) -> float:
        """This call's equal share of the time, since thinking has diminishing returns."""
        return self.deadline_s / self.calls_left

    @property
    def aim_s(self) -> float:
        """When this call's share ends. Thinking aims at it, but only `due_s` makes a call late."""
        return self.arrived_s + self.share_s - self._lost_s

    @property
    def _lost_s(self) -> float:
        return self.lost_to_lag_s + (_BEFORE_TIMEOUT_S if self.is_timeout else 0.0)


def parse_calls_left(written: object, where: str) -> int:
    """A number of calls, from a header's text or from JSON."""
    text = str(written).strip()
    is_number = text.isascii() and text.isdigit() and len(text) <= len(str(MOST_CALLS_LEFT))
    if not is_number or not 1 <= int(text) <= MOST_CALLS_LEFT:
        raise InputError(
            f"{where} is {quoted(written)}; use a whole number from 1 to {MOST_CALLS_LEFT:,}, "
            "which counts this call too."
        )
    return int(text)


class Status(StrEnum):
    """How a request ended."""

    ON_TIME = "on_time"
    LATE = "late"
    """Its answer began in time, but had to end by the deadline too, and did not."""
    MISSED = "missed"
    """It got no answer in time."""
    REFUSED = "refused"
    """It was not sent, because no answer could have come in time."""
    ERROR = "error"


@dataclass(kw_only=True)
class Outcome:
    """All that happens to one request. The governor fills it in as it goes.

    The reply on the wire, the line in the log and the metrics are views of it. What has not come
    about is None, and its moments are on the event loop's clock.

    Attributes:
        slo: Its deadline.
        request: What the caller sent.
        step: The policy's step for the time that it had when it got a slot.
        budget: That step's budget, fitted to the live speed and the caller's own limit.
        ceiling: That limit.
        admitted_s: When it got its budget.
        calls: The calls that it has made, apart from any hedge.
        first_token_s: When its first token came.
        first_answer_s: When its answer began.
        ended_s: When its answer ended, or it failed.
        sample: What it showed of the server's latency.
        tuning: Where self-tuning stood when it ended.
        rehearsed: The rehearsals that have ended since the request before it did.
        estimated: Its tokens, if it was relayed and its reply gave no counts.
        reply: Its answer.
        error: Why it has none.
        was_given_up: Whether its caller left once it was overdue, as one with a timeout does.
        missed_by: The cause, if the on-time promise covers it and it was not on time.
        promise_broken_by: The cause, if that promise stood broken when it ended.
    """

    slo: Slo
    request: Request = field(default_factory=lambda: Request([]))
    step: Step | None = None
    budget: Budget | None = None
    ceiling: Budget | None = None
    admitted_s: float | None = None
    calls: Calls = field(default_factory=Calls)
    first_token_s: float | None = None
    first_answer_s: float | None = None
    ended_s: float | None = None
    sample: LatencySample | None = None
    tuning: Tuning | None = None
    rehearsed: Rehearsed | None = None
    estimated: Usage | None = None
    reply: GovernedReply | None = None
    error: Exception | None = None
    was_given_up: bool = False
    missed_by: Cause | None = None
    promise_broken_by: Cause | None = None

    @property
    def status(self) -> Status | None:
        """How it ended; None if it has not, or if its caller left."""
        if self.reply is not None:
            return Status.LATE if self.reply.late else Status.ON_TIME
        if isinstance(self.error, DeadlineError):
            return Status.REFUSED if self.error.refused else Status.MISSED
        return None if self.error is None else Status.ERROR

    @property
    def has_timed_out(self) -> bool:
        """Whether its caller left, with no answer, at about its deadline."""
        seconds = self.since_arrival(self.ended_s) or 0.0
        return self.status is None and seconds >= self.slo.deadline_s - GAVE_UP_S

    @property
    def spent(self) -> Usage:
        """The tokens that its calls are billed for. With no answer, as far as they got."""
        reply = self.reply
        if self.estimated is not None:
            return self.estimated
        if reply is None:
            usage = self.calls.spent()
        else:
            usage = replace(
                reply.usage,
                output_tokens=reply.output_tokens,
                thinking_tokens=reply.thinking_tokens,
            )
        if usage.output_tokens is None:
            return usage
        return replace(usage, output_tokens=usage.output_tokens + usage.abandoned_tokens)

    @property
    def answered(self) -> GovernedReply:
        """The reply of a request that is known to have one."""
        assert self.reply is not None
        return self.reply

    def since_arrival(self, moment_s: float | None) -> float | None:
        """The seconds from the request's arrival to a timestamp, to the microsecond."""
        return None if moment_s is None else round(moment_s - self.slo.arrived_s, 6)
