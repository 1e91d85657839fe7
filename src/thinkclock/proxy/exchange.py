"""One request's way through the proxy: what is known of it so far."""

import math
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from thinkclock.core.chat import Json, Request
from thinkclock.core.records import ABANDONED, LoggedRequest, LoggedSpeed
from thinkclock.govern.decide import Admission
from thinkclock.govern.governor import Outcome
from thinkclock.govern.latency import Lesson
from thinkclock.govern.outcome import GovernedReply, Terms
from thinkclock.models.protocol import ModelError
from thinkclock.proxy.backends import Backend, without_quotes
from thinkclock.proxy.wires.base import Refusal

_FORWARDED = {
    "x-request-id": re.compile(r"[!-~][ -~]{0,199}"),
    "traceparent": re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}[!-~]{0,100}"),
    "tracestate": re.compile(r"[!-~][ -~]{0,511}"),
}
"""The headers that go on to the upstream server, if they have these forms."""
_LONGEST_SCENARIO = 200
_DIGITS = 6


@dataclass(kw_only=True)
class Exchange:
    """The facts that the reply, the log and the metrics are made from. Later ones start as None.

    Attributes:
        api: The API that it came by.
        arrived_s: When it came, on the event loop's clock. So are the other moments.
        forwarded: The headers that go upstream with it.
        id: The caller's X-Request-Id, or else a new one.
        backend: The model that it is for.
        request: What it asks, as Chat Completions has it.
        terms: Its deadline.
        scenario_known: Whether the policy has steps for its scenario; None if it names none.
        admission: Its budget.
        admitted_s: When it got that.
        first_token_s: When its first token came.
        first_answer_s: When its answer began.
        ended_s: When its answer ended, or it failed.
        lesson: What it showed of the server's speed.
        reply: Its answer.
        refusal: The error that it got in place of one.
        upstream_error: The server's failure that lay behind that.
    """

    api: str
    arrived_s: float
    forwarded: dict[str, str]
    id: str
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    backend: Backend | None = None
    request: Request | None = None
    terms: Terms | None = None
    scenario_known: bool | None = None
    admission: Admission | None = None
    admitted_s: float | None = None
    first_token_s: float | None = None
    first_answer_s: float | None = None
    ended_s: float | None = None
    lesson: Lesson | None = None
    reply: GovernedReply | None = None
    refusal: Refusal | None = None
    upstream_error: ModelError | None = None

    @classmethod
    def begin(cls, api: str, headers: Mapping[str, str], arrived_s: float) -> "Exchange":
        """That of a request of which only the headers are known."""
        forwarded = {
            name: headers[name]
            for name, form in _FORWARDED.items()
            if form.fullmatch(headers.get(name, ""))
        }
        request_id = forwarded.get("x-request-id") or uuid.uuid4().hex
        return cls(api=api, arrived_s=arrived_s, forwarded=forwarded, id=request_id)

    @property
    def outcome(self) -> str:
        """How it ended."""
        if self.refusal is not None:
            return str(self.refusal.outcome)
        if self.reply is None:
            return ABANDONED
        return str(Outcome.LATE if self.reply.late else Outcome.ON_TIME)

    def since_arrival(self, moment_s: float | None) -> float | None:
        """How long after it came one of its moments was."""
        return None if moment_s is None else round(moment_s - self.arrived_s, _DIGITS)

    def logged(self, *, with_bodies: bool) -> LoggedRequest:
        """Its line in the log."""
        traceparent = self.forwarded.get("traceparent")
        line = LoggedRequest(
            id=self.id,
            time=self.time.isoformat(timespec="milliseconds"),
            trace_id=None if traceparent is None else traceparent.split("-")[1],
            api=self.api,
            model=None if self.backend is None else self.backend.name,
            queued_s=self.since_arrival(self.admitted_s),
            first_token_s=self.since_arrival(self.first_token_s),
            first_answer_s=self.since_arrival(self.first_answer_s),
            seconds=self.since_arrival(self.ended_s) or 0.0,
            speed=_speed(self.lesson),
            outcome=self.outcome,
        )
        if self.terms is not None:
            _note_terms(line, self.terms)
        if self.admission is not None:
            _note_admission(line, self.admission)
        if self.reply is not None:
            _note_reply(line, self.reply)
        if self.refusal is not None:
            line.status = self.refusal.status
            line.error = self.refusal.code
        if self.upstream_error is not None:
            describe = str if with_bodies else without_quotes
            line.upstream_error = describe(self.upstream_error)
        if with_bodies and self.request is not None:
            # Other fields are left out: a client may have put a key in one.
            line.request = {"messages": self.request.messages, **self.request.answer_fields}
        if with_bodies and self.reply is not None:
            line.reply = _message(self.reply)
        return line


def _note_terms(line: LoggedRequest, terms: Terms) -> None:
    line.calls_left = terms.calls_left
    if terms.scenario is not None:
        line.scenario = terms.scenario[:_LONGEST_SCENARIO]
    if terms.deadline_s < math.inf:
        line.deadline_s = terms.deadline_s


def _note_admission(line: LoggedRequest, admission: Admission) -> None:
    line.budget = admission.budget.value
    line.ending = admission.budget.ending_name
    if admission.ceiling is not None:
        line.ceiling = admission.ceiling.value


def _note_reply(line: LoggedRequest, reply: GovernedReply) -> None:
    line.status = 200
    line.budget = reply.budget
    line.stopped_by = reply.stopped_by
    line.prompt_tokens = reply.prompt_tokens
    line.cached_tokens = reply.usage.cached_tokens
    line.thinking_tokens = reply.thinking_tokens
    line.output_tokens = reply.output_tokens
    line.usage_estimated = reply.usage_estimated


def _speed(lesson: Lesson | None) -> LoggedSpeed | None:
    if lesson is None or lesson.first_token_s is None or lesson.token_s is None:
        return None
    return LoggedSpeed(
        first_token_s=round(lesson.first_token_s, _DIGITS),
        token_s=round(lesson.token_s, _DIGITS),
        streams=round(lesson.streams, 2),
    )


def _message(reply: GovernedReply) -> Json:
    message: Json = {"content": reply.answer, "reasoning_content": reply.thinking}
    if reply.tool_calls:
        message["tool_calls"] = reply.fields["tool_calls"]
    return message
