"""OpenAI's Chat Completions. Our own requests are in its terms, so most fields pass through."""

import time
import uuid
from collections.abc import Sequence
from functools import cached_property

from thinkclock.core.chat import Json, Request
from thinkclock.models.protocol import Answer, Thinking
from thinkclock.proxy.wires.base import (
    HttpOutcome,
    Refusal,
    Wire,
    Writer,
    governor_facts,
    invalid,
    json_bytes,
    prompt_tokens,
    request_of,
    server_sent,
    take,
    take_max_tokens,
    without_nulls,
)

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
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}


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

    def whole(self, outcome: HttpOutcome) -> Json:
        reply = outcome.answered
        message: Json = {"role": "assistant", "content": reply.answer, **reply.fields}
        if reply.fields and not reply.answer:
            message["content"] = None  # as OpenAI has it, beside a tool call or a refusal
        if "tool_calls" in message:
            message["tool_calls"] = [_whole_call(call) for call in message["tool_calls"]]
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
            if event.text:
                delta["content"] = event.text
        return server_sent(self._chunk_body(delta, finish=None))

    def last_chunks(self, outcome: HttpOutcome) -> bytes:
        finishing = self._chunk_body({}, _finish(outcome)) | _facts(outcome)
        events = server_sent(finishing)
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


def _whole_call(tool_call: Json) -> Json:
    """A tool call for a non-streamed message: no `index`, and `arguments` always present."""
    call = {name: value for name, value in tool_call.items() if name != "index"}
    if "function" in call:
        call["function"] = {"arguments": "", **call["function"]}
    return call


def _usage(outcome: HttpOutcome) -> Json:
    reply = outcome.answered
    usage: Json = {
        "prompt_tokens": prompt_tokens(outcome),
        "completion_tokens": reply.output_tokens,
        "total_tokens": prompt_tokens(outcome) + reply.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
    }
    if outcome.answered.usage.cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": outcome.answered.usage.cached_tokens}
    return usage
