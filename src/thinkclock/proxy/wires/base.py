"""What the three APIs share: their interface, their errors, and the reading of their fields."""

import json
import logging
import math
import traceback
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Protocol

import msgspec

from thinkclock.core.budgets import take_ceiling
from thinkclock.core.chat import (
    CACHE_MARK,
    CHARACTERS_A_TOKEN,
    Json,
    Request,
    check_request,
    without_nulls,
)
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.records import ABANDONED, INVALID, Arm, ShadowForecast
from thinkclock.core.reply import PromptCounts
from thinkclock.govern.outcome import DeadlineError, Outcome, OverloadedError, Status
from thinkclock.models import signed_thinking
from thinkclock.models.protocol import (
    Answer,
    ModelError,
    OutOfFiles,
    Thinking,
    exceeds_context,
    is_bad_request,
)

_MOST_TOKENS = 2**63
_ASCII_JSON = json.JSONEncoder(separators=(",", ":"))
_TYPE_NAMES = {
    str: "a text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}

_log = logging.getLogger("thinkclock")


class Refusal(Exception):
    """An error to send to the client.

    Args:
        status: The HTTP status.
        code: A fixed word that a program can tell this error by.
        message: What went wrong, for a person.
        outcome: The request's `outcome` in the log.
        retry: Whether the client's SDK may send the request again by itself.
        param: The field of the request that is at fault, where the API names one.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        outcome: str = INVALID,
        *,
        retry: bool = False,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.outcome = outcome
        self.param = param
        # By default an SDK retries twice, and so would spend its deadline three times.
        self.headers = {} if retry else {"x-should-retry": "false"}


@dataclass(kw_only=True)
class HttpOutcome(Outcome):
    """A request's outcome, with what only the proxy knows of it.

    Attributes:
        api: The API that it came by.
        id: The caller's X-Request-Id, or else a new one.
        traceparent: The header of that name.
        time: When it came.
        model: The name of the model that it is for.
        scenario_known: Whether the policy has steps for its scenario; None if it names none.
        refusal: The error that its client got.
        reply_id: The id in its reply's body.
        has_begun_reply: Whether a relayed reply's status has been sent.
        policy: The hash of its model's policy.
        arm: How it is treated.
        share: The share of its model's requests that are governed.
        session: A hash of who sent it, if it says.
        shadow: What governing would have done, under shadow.
        left_out: Its fields that were accepted, but that its model's server is not given.
        previous_response_id: The response that it continues.
    """

    api: str
    id: str
    traceparent: str | None
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    model: str | None = None
    scenario_known: bool | None = None
    refusal: Refusal | None = None
    reply_id: str | None = None
    has_begun_reply: bool = False
    policy: str | None = None
    arm: Arm = Arm.GOVERNED
    share: float = 1.0
    session: str | None = None
    shadow: ShadowForecast | None = None
    left_out: Sequence[str] = ()
    previous_response_id: str | None = None

    @property
    def label(self) -> str:
        """How it ended, in the words of the log: a Status, INVALID or ABANDONED."""
        if self.refusal is not None:
            return str(self.refusal.outcome)
        return str(self.status or ABANDONED)


def invalid(message: str) -> Refusal:
    """The error for a request that is not as its API defines."""
    return Refusal(400, "invalid_request", message)


def unsupported(what: str, remedy: str) -> Refusal:
    """The error for a part of an API that cannot be carried over to another server."""
    return Refusal(400, "unsupported", f"This proxy cannot carry over {what}; {remedy}.")


def refusal_for(error: Exception) -> Refusal:
    """What the client is told when its request fails, whether in the proxy or upstream."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OutOfFiles):
        return Refusal(503, "too_many_open_files", str(error), Status.ERROR)
    if isinstance(error, ModelError):
        return _upstream_refusal(error)
    if not isinstance(error, DeadlineError):
        # The error's own message is left out, since it may quote the request.
        place = "".join(traceback.format_tb(error.__traceback__))
        _log.error(Notice("proxy_fault", error=type(error).__name__, traceback=place))
        return Refusal(500, "proxy_error", "The proxy failed; its output says where.", Status.ERROR)
    if isinstance(error, OverloadedError):
        return Refusal(429, "too_many_requests", "The proxy's queue is full.", Status.REFUSED)
    if error.refused:
        return Refusal(422, "deadline_too_short", str(error), Status.REFUSED)
    return Refusal(504, "deadline_exceeded", str(error), Status.MISSED)


def _upstream_refusal(error: ModelError) -> Refusal:
    """The client's error for an upstream failure. A 4xx passes through; most else is a 502."""
    if error.denied:
        # A 401 would tell the client that its own key is wrong.
        message = "The upstream server refused the proxy's key."
        return Refusal(502, "upstream_error", message, Status.ERROR)
    status = 502
    if error.status is not None and 400 <= error.status < 500:
        status = error.status
    code = error.code or "upstream_error"
    if exceeds_context(error):
        code = "context_length_exceeded"  # agents shorten their history on this word
    outcome = INVALID if is_bad_request(error) else Status.ERROR
    refusal = Refusal(status, code, str(error), outcome, retry=error.retryable)
    if error.retry_after_s is not None:
        refusal.headers["retry-after"] = str(math.ceil(error.retry_after_s))
        refusal.headers["retry-after-ms"] = str(round(error.retry_after_s * 1000))
    return refusal


class Writer(Protocol):
    """Writes one reply: either whole, or as chunks and then their end.

    Attributes:
        id: The reply's own id.
    """

    id: str

    def whole(self, outcome: HttpOutcome) -> Json:
        """The body for a client that does not stream."""
        ...

    def chunk(self, event: Thinking | Answer) -> bytes:
        """The server-sent events for one chunk of thinking or answer."""
        ...

    def last_chunks(self, outcome: HttpOutcome) -> bytes:
        """The events that end a stream."""
        ...

    def failure(self, refusal: Refusal) -> bytes:
        """The events that end a stream in their place, if it fails after it has begun."""
        ...


class Wire(Protocol):
    """One API."""

    name: str
    """What the log calls it."""
    path: str

    def read(self, body: Json, model: str) -> tuple[Request, Writer]:
        """A request, and what writes its reply from the model of this name. It raises Refusal.

        The handler has already taken `model`, `stream` and `thinkclock` out of the body.
        """
        ...

    def left_out(self, body: Json, model: str) -> set[str]:
        """The fields of a body that `read` has accepted, but has not carried over."""
        return set()

    def error(self, refusal: Refusal) -> Json:
        """The body of an error."""
        ...

    def model_list(self, names: Sequence[str]) -> Json:
        """The body of GET /v1/models."""
        ...


def governor_facts(outcome: HttpOutcome) -> Json:
    """What the governor did with an answered request: a reply's `thinkclock` object."""
    reply = outcome.answered
    identity = outcome.calls.identity
    return {
        "arm": outcome.arm.value,
        "upstream_model": identity.model,
        "fingerprint": identity.fingerprint,
        "budget": reply.budget,
        "ceiling": reply.ceiling,
        "ending": reply.ending,
        "scenario_known": outcome.scenario_known,
        "thinking_tokens": reply.thinking_tokens,
        "abandoned_tokens": reply.usage.abandoned_tokens,
        "stopped_by": reply.stopped_by,
        "confidence": reply.confidence,
        "probes": reply.probes,
        "probe_tokens": reply.probe_tokens,
        "forced": reply.forced,
        "fallback": reply.fallback,
        "late": reply.late,
        "time_left_s": reply.time_left_s,
        "calls": reply.calls,
        "prompt_tokens": reply.prompt_tokens or prompt_tokens(outcome) * reply.calls,
        "cached_tokens": reply.usage.cached_tokens,
        "cache_write_tokens": reply.usage.cache_write_tokens,
        "usage_estimated": reply.usage_estimated or reply.prompt_tokens is None,
        "tuning": msgspec.to_builtins(reply.tuning),
        "left_out": list(outcome.left_out),
    }


def prompt_tokens(outcome: HttpOutcome) -> int:
    """The prompt of the call that answered. Every API needs a number, so it may be an estimate.

    It is not the sum over all calls, since agents take it for the size of their context.
    """
    tokens = _answering_prompt(outcome).tokens
    return estimated_prompt_tokens(outcome.request) if tokens is None else tokens


def cached_tokens(outcome: HttpOutcome) -> int | None:
    """Those of `prompt_tokens` that came from the server's cache, if it says."""
    return _answering_prompt(outcome).cached_tokens


def cache_write_tokens(outcome: HttpOutcome) -> int | None:
    """Those of `prompt_tokens` that were written to that cache at a premium, if it says."""
    return _answering_prompt(outcome).cache_write_tokens


def _answering_prompt(outcome: HttpOutcome) -> PromptCounts:
    reply = outcome.answered
    last = outcome.calls.transcripts[-1].prompt
    if not reply.fallback:
        return last

    # The hedge is not among `calls`. It read the same prompt, and has the rest of each sum.
    def rest(total: int | None, of_main_call: int | None) -> int | None:
        return total and total - (of_main_call or 0)

    return PromptCounts(
        reply.prompt_tokens and reply.prompt_tokens // reply.calls,
        rest(reply.usage.cached_tokens, last.cached_tokens),
        rest(reply.usage.cache_write_tokens, last.cache_write_tokens),
    )


def estimated_prompt_tokens(request: Request) -> int:
    """A rough count of a prompt that no server has counted."""
    characters = request.characters + len(json.dumps(request.tools or ""))
    characters += sum(len(call.arguments) for each in request.chat for call in each.tool_calls)
    return max(1, characters // CHARACTERS_A_TOKEN)


def server_sent(body: Json) -> bytes:
    """A JSON object as one server-sent event. If it has a `type`, the event is named so."""
    name = f"event: {body['type']}\n".encode() if "type" in body else b""
    return b"%sdata: %s\n\n" % (name, json_bytes(body))


def json_bytes(value: object) -> bytes:
    """Compact JSON. It is ASCII, since some clients split a stream's lines at U+2028 too."""
    return _ASCII_JSON.encode(value).encode()


def take(body: Json, name: str, *kinds: type) -> Any:
    """Remove a field from a body and return it; None if it is absent."""
    value = body.pop(name, None)
    # By exact type, since to `isinstance` true is an integer.
    if value is not None and type(value) not in kinds:
        raise invalid(f'"{name}" must be {_TYPE_NAMES[kinds[0]]}.')
    return value


def take_max_tokens(body: Json, *names: str) -> int | None:
    """The cap on output, under any of its names; the lowest, if several are given."""
    given = [take(body, name, int) for name in names]
    limits: list[int] = [limit for limit in given if limit is not None]
    if not all(1 <= limit <= _MOST_TOKENS for limit in limits):
        raise invalid(f'"{names[0]}" must be from 1 to {_MOST_TOKENS}.')
    return min(limits, default=None)


def request_of(messages: Sequence[Json], body: Json, max_tokens: int | None) -> Request:
    """A request from the rest of a body, whose unknown fields pass through to the server."""
    temperature = take(body, "temperature", float, int)
    seed = take(body, "seed", int)
    request = Request.of_fields(messages, body)
    try:
        check_request(request)
        take_ceiling(request)  # only to validate it; the governor takes it at admission
    except InputError as error:
        raise invalid(str(error)) from None
    return replace(request, max_tokens=max_tokens, temperature=temperature, seed=seed)


def unread(objects: Iterable[object], read: Container[str], prefix: str) -> set[str]:
    """The fields that are set in some objects, apart from those that are read.

    >>> unread([{"text": "Hi", "title": "A", "context": None}], ["text"], "content")
    {'content.title'}
    """
    return {
        f"{prefix}.{name}"
        for fields in objects
        if isinstance(fields, dict)
        for name, value in fields.items()
        if value and name not in read
    }


def inside(objects: Iterable[object], *names: str) -> list[object]:
    """The items of the lists that some objects have under these names."""
    fields = [each.get(name) for each in objects if isinstance(each, dict) for name in names]
    return [item for items in fields if isinstance(items, list) for item in items]


def unknown(kind: str, item: object, known: str) -> Refusal:
    """The error for a block, an item or a tool that is of another type, or lacks a field."""
    type_name = item.get("type") if isinstance(item, dict) else None
    what = f"this {kind}" if type_name is None else f"this {kind} of the type {quoted(type_name)}"
    return unsupported(what, f"it takes {known}, each with the fields that its API requires")


def text_part(text: str) -> Json:
    """A text, as a part of a message."""
    return {"type": "text", "text": text}


def content_of(parts: Sequence[Json]) -> str | list[Json]:
    """A message's content. Many chat templates take only one text, so plain texts are joined."""
    if all(part["type"] == "text" and CACHE_MARK not in part for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return list(parts)


def function_tool(name: str, tool: Json, parameters: object) -> Json:
    """A function that the model may call. `tool` has any `description` and `strict`."""
    function = {
        "name": name,
        "description": tool.get("description"),
        "parameters": parameters,
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": without_nulls(function)}


class AssistantMessage:
    """One turn of the assistant's, gathered from the blocks or items that an API splits it into.

    Attributes:
        texts: What it said.
        thinking: What it thought.
        signed: That thinking as its provider signed it.
    """

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.thinking: list[str] = []
        self.signed: list[Json] = []
        self._calls: list[Json] = []

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        """Add a call of a tool."""
        function = {"name": name, "arguments": arguments}
        self._calls.append({"id": call_id, "type": "function", "function": function})

    def message(self) -> Json:
        """The turn as Chat Completions has it."""
        message: Json = {"role": "assistant", "content": "".join(self.texts)}
        if not self._calls:
            return message
        # A model is shown its earlier thinking only amid a round of tool calls.
        message["tool_calls"] = self._calls
        if any(self.thinking):
            # vLLM reads the first name, and llama.cpp, SGLang and DeepSeek the second.
            message["reasoning"] = message["reasoning_content"] = "".join(self.thinking)
        if self.signed:
            message[signed_thinking.FIELD] = self.signed
        return message
