"""OpenAI's Chat Completions. Our own requests are in its terms, so most fields pass through."""

import time
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property

from thinkclock.core.chat import Json, Request, parse_strictly, without_nulls
from thinkclock.models.answers import whole_fields
from thinkclock.models.protocol import Answer, Thinking
from thinkclock.proxy.wires.base import (
    HttpOutcome,
    Refusal,
    Wire,
    Writer,
    cached_tokens,
    governor_facts,
    invalid,
    json_bytes,
    prompt_tokens,
    request_of,
    server_sent,
    take,
    take_max_tokens,
)

NO_ARGUMENTS = "{}"
"""Servers write null or an empty text instead, which clients fail to parse."""
_FINISHES = ("stop", "length", "tool_calls", "content_filter", "function_call")


class OpenAIWire(Wire):
    """What OpenAI's two APIs have in common."""

    def error(self, refusal: Refusal) -> Json:
        return error_body(refusal)

    def model_list(self, names: Sequence[str]) -> Json:
        facts = {"object": "model", "created": 0, "owned_by": "upstream"}
        return {"object": "list", "data": [{"id": name, **facts} for name in names]}


def error_body(refusal: Refusal) -> Json:
    """An error in OpenAI's shape."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    facts = {"param": refusal.param, "code": refusal.code}
    return {"error": {"message": str(refusal), "type": kind, **facts}}


class ChatCompletions(OpenAIWire):
    """POST /v1/chat/completions."""

    name = "chat"
    path = "/v1/chat/completions"

    def read(self, body: Json, model: str) -> tuple[Request, Writer]:
        messages = take(body, "messages", list) or []
        if take(body, "n", int) not in (None, 1):
            raise invalid('"n" must be 1: each reply is held to its own deadline.')
        stream_options = take(body, "stream_options", dict) or {}
        max_tokens = take_max_tokens(body, "max_tokens", "max_completion_tokens")
        writer = _ChatWriter(model, bool(stream_options.get("include_usage")))
        return request_of(messages, body, max_tokens), writer


class _ChatWriter(Writer):
    """Writes one reply. A stream ends with a chunk of usage only if its client asks."""

    def __init__(self, model: str, include_usage: bool) -> None:
        self._model = model
        self._include_usage = include_usage
        self.id = f"chatcmpl-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._role_sent = False
        self._sequencer = CallSequencer()

    def whole(self, outcome: HttpOutcome) -> Json:
        reply = outcome.answered
        message: Json = {"role": "assistant", "content": reply.answer, **reply.fields}
        if reply.fields and not reply.answer:
            message["content"] = None  # as OpenAI has it, beside a tool call or a refusal
        if "tool_calls" in message:
            message["tool_calls"] = [
                _whole_call(call, reply.finish) for call in message["tool_calls"]
            ]
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        body = self._body("chat.completion", _choice("message", message, _finish(outcome)))
        return body | {"usage": _usage(outcome)} | _facts(outcome)

    def chunk(self, event: Thinking | Answer) -> bytes:
        if isinstance(event, Thinking) and self._role_sent:
            before, after = self._around_thinking
            return before + json_bytes(event.text) + after
        delta: Json = {}
        if isinstance(event, Thinking):
            delta["reasoning_content"] = event.text
        else:
            delta.update(event.fields or {})
            if calls := self._sequencer.take(delta.pop("tool_calls", None) or ()):
                delta["tool_calls"] = calls
            if event.text:
                delta["content"] = event.text
        return server_sent(self._chunk_body(delta, finish=None))

    def last_chunks(self, outcome: HttpOutcome) -> bytes:
        events = b""
        for call in self._sequencer.rest(outcome.answered.finish):
            events += server_sent(self._chunk_body({"tool_calls": [call]}, finish=None))
        finishing = self._chunk_body({}, _finish(outcome)) | _facts(outcome)
        events += server_sent(finishing)
        if self._include_usage:
            events += server_sent(finishing | {"choices": [], "usage": _usage(outcome)})
        return events + b"data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> bytes:
        return server_sent(error_body(refusal))

    @cached_property
    def _around_thinking(self) -> tuple[bytes, bytes]:
        """The bytes of a chunk of thinking, before and after its text. All chunks share them."""
        event = server_sent(self._chunk_body({"reasoning_content": ""}, finish=None))
        before, _, after = event.rpartition(b'""')
        return before, after

    def _chunk_body(self, delta: Json, finish: str | None) -> Json:
        """The body of a stream's chunk. The first one also carries the role."""
        if not self._role_sent:
            delta = {"role": "assistant", **delta}
            self._role_sent = True
        return self._body("chat.completion.chunk", _choice("delta", delta, finish))

    def _body(self, kind: str, choice: Json) -> Json:
        """The envelope around a choice. `kind` says whether it is a whole reply or a chunk."""
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": [choice],
        }


def _finish(outcome: HttpOutcome) -> str:
    """The finish reason. A nonstandard one, such as `eos`, becomes `stop`."""
    return outcome.answered.finish if outcome.answered.finish in _FINISHES else "stop"


def _facts(outcome: HttpOutcome) -> Json:
    """What the governor did; and the server's fingerprint, which clients watch for upgrades."""
    fingerprint = without_nulls({"system_fingerprint": outcome.calls.identity.fingerprint})
    return fingerprint | {"thinkclock": governor_facts(outcome)}


def _choice(part: str, content: Json, finish: str | None) -> Json:
    """A choice whose `part` is a message or a delta. Logprobs belong beside that, not in it."""
    logprobs = content.pop("logprobs", None)
    return {"index": 0, part: content, "logprobs": logprobs, "finish_reason": finish}


def _whole_call(tool_call: Json, finish: str) -> Json:
    """A tool call for a non-streamed message: no `index`, and `arguments` always present."""
    call = {name: value for name, value in tool_call.items() if name != "index"}
    return _with_arguments(call, "" if finish == "length" else NO_ARGUMENTS)


def _usage(outcome: HttpOutcome) -> Json:
    reply = outcome.answered
    usage: Json = {
        "prompt_tokens": prompt_tokens(outcome),
        "completion_tokens": reply.output_tokens,
        "total_tokens": prompt_tokens(outcome) + reply.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
    }
    if cached_tokens(outcome) is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens(outcome)}
    return usage


class CallSequencer:
    """Passes the deltas of tool calls on one call after another, each opening with its name.

    A server may interleave calls, and a client runs each as soon as the next begins.
    """

    def __init__(self) -> None:
        self._held: dict[int, list[Json]] = {}
        self._arguments: dict[int, list[str]] = {}
        """For each call that has been opened, its arguments so far."""
        self._open_function: int | None = None
        """The index of the call that was opened last, if that is of a function."""

    def take(self, deltas: Iterable[Json]) -> list[Json]:
        """The deltas that may be sent, now that these have come."""
        ready = []
        for delta in deltas:
            index = delta.get("index", 0)
            function = delta.get("function") or {}
            if index in self._arguments:
                self._arguments[index].append(function.get("arguments") or "")
                ready.append(delta)
                continue
            self._held.setdefault(index, []).append(delta)
            is_named = function.get("name") or "custom" in delta
            if is_named and len(self._held) == 1 and self._is_open_call_whole():
                ready.append(self._open(index))
        return ready

    def rest(self, finish: str) -> list[Json]:
        """The deltas that are left when the reply ends, for this reason."""
        ready = []
        for index in sorted(self._held):
            ready += [*self._missing_arguments(), self._open(index)]
        # A call that was cut off must not pass for one that takes no arguments.
        return ready if finish == "length" else ready + self._missing_arguments()

    def _open(self, index: int) -> Json:
        """One delta with all that has been held back of a call."""
        deltas = self._held.pop(index)
        [call] = whole_fields({"tool_calls": [delta]} for delta in deltas)["tool_calls"]
        opening = _with_arguments(call, "")
        self._arguments[index] = [opening.get("function", {}).get("arguments", "")]
        self._open_function = None if "custom" in call else index
        return opening

    def _is_open_call_whole(self) -> bool:
        if self._open_function is None:
            return True
        return json_object("".join(self._arguments[self._open_function])) is not None

    def _missing_arguments(self) -> list[Json]:
        if self._open_function is None or any(self._arguments[self._open_function]):
            return []
        return [{"index": self._open_function, "function": {"arguments": NO_ARGUMENTS}}]


def _with_arguments(call: Json, default: str) -> Json:
    """A function's call whose arguments are a text. A custom tool's call has none."""
    if "custom" in call:
        return call
    function = call.get("function") or {}
    return call | {"function": function | {"arguments": function.get("arguments") or default}}


def json_object(text: str) -> Json | None:
    """A call's arguments as data; None if they are no JSON object, or are not one yet."""
    try:
        arguments = parse_strictly(text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None
