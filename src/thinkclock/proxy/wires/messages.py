"""Anthropic's Messages API: its requests read into ours, and our replies written as its own."""

import json
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from thinkclock.core.budgets import EFFORT_FIELD, TOKENS_FIELD, tokens_in
from thinkclock.core.chat import CACHE_MARK, Json, Request, without_nulls
from thinkclock.core.errors import quoted
from thinkclock.core.reply import PromptCounts
from thinkclock.govern.outcome import Status
from thinkclock.models import signed_thinking
from thinkclock.models.protocol import Answer, Thinking
from thinkclock.proxy.wires.base import (
    AssistantMessage,
    HttpOutcome,
    Refusal,
    Wire,
    Writer,
    cache_write_tokens,
    cached_tokens,
    content_of,
    estimated_prompt_tokens,
    function_tool,
    governor_facts,
    inside,
    invalid,
    prompt_tokens,
    request_of,
    take,
    take_max_tokens,
    text_part,
    unknown,
    unread,
    unsupported,
)
from thinkclock.proxy.wires.segments import (
    Kind,
    Segment,
    SegmentWriter,
    open_envelope,
    seal_envelope,
)

_HOSTED = ("container", "mcp_servers")
_DROPPED = (
    *("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics"),
    *("context_management", "user_profile_id", "workspace_id"),
)
"""Fields for Anthropic's own service, which another server has no use for. A reply names them."""
_READ_OF_BLOCKS = (
    *("type", "text", "source", "thinking", "signature", "data"),
    *("id", "name", "input", "tool_use_id", "content", "is_error"),
)
_TAKES_CACHE_MARKS = "anthropic/"
"""In a model's name, the sign of Claude behind a gateway such as OpenRouter. Other servers may
refuse a marked part, or a content that is a list."""

_ERROR_TYPES: "dict[int, ErrorType]" = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    504: "timeout_error",
}
_DELTAS = {
    Kind.THINKING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.REFUSAL: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
"""The type of a segment's deltas, and the field that has their text."""


def read_request(body: Json, *, keeps_cache_marks: bool = False) -> Request:
    """Read a body. Fields that this API does not define pass through to the server."""
    for name in _HOSTED:
        if body.pop(name, None):
            raise unsupported(f'"{name}"', "it has no hosted tools, so run them in the client")
    for name in _DROPPED:
        body.pop(name, None)
    system_parts = _parts(take(body, "system", str, list) or [])
    if any(part["type"] != "text" for part in system_parts):
        raise invalid('"system" must be a text, or a list of text blocks.')
    messages = _messages(take(body, "messages", list))
    if keeps_cache_marks and any(CACHE_MARK in part for part in system_parts):
        messages.insert(0, {"role": "system", "content": system_parts})
        system_parts = []
    elif not keeps_cache_marks:
        messages = [_without_cache_marks(message) for message in messages]
    system = "\n\n".join(part["text"] for part in system_parts)
    max_tokens = take_max_tokens(body, "max_tokens")
    output = take(body, "output_config", dict) or {}
    tools = [_tool(tool) for tool in take(body, "tools", list) or ()]
    choice = take(body, "tool_choice", dict)
    is_serial = bool(tools and choice and choice.get("disable_parallel_tool_use"))
    translated = {
        "tools": tools or None,
        "tool_choice": _tool_choice(choice) if tools else None,
        "parallel_tool_calls": False if is_serial else None,
        "response_format": _response_format(output.get("format")),
        "stop": take(body, "stop_sequences", list) or None,
        TOKENS_FIELD: tokens_in(take(body, "thinking", dict) or {}),
        EFFORT_FIELD: output.get("effort"),
    }
    request = request_of(messages, without_nulls(body) | without_nulls(translated), max_tokens)
    return request.with_system(system) if system else request


def _without_cache_marks(message: Json) -> Json:
    if isinstance(message["content"], str):
        return message
    for part in message["content"]:
        part.pop(CACHE_MARK, None)
    return message | {"content": content_of(message["content"])}


def _messages(written: list[object] | None) -> list[Json]:
    """Anthropic's messages, translated to Chat Completions messages."""
    messages: list[Json] = []
    for message in written or ():
        match message:
            case {"role": "user", "content": content}:
                messages += _user_messages(_blocks(content))
            case {"role": "assistant", "content": content}:
                messages.append(_assistant_message(_blocks(content)))
            case {"role": "system", "content": content}:
                messages.append({"role": "system", "content": content_of(_parts(content))})
            case _:
                raise invalid('Each of "messages" needs content, and the role user or assistant.')
    if not messages:
        raise invalid('"messages" must be a list of one or more messages.')
    if messages[-1]["role"] == "assistant":
        raise unsupported(
            "a reply that the caller has begun", "a model thinks first, so end on a user's message"
        )
    return messages


def _user_messages(blocks: list[object]) -> list[Json]:
    """Split a user's turn into a tool message for each result, then a message for the rest."""
    messages: list[Json] = []
    parts = []
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id), **rest}:
                result = _parts(rest.get("content") or [])
                if rest.get("is_error"):
                    result.insert(0, text_part("The tool failed."))
                if result:
                    result[-1] |= _cache_mark(block)
                content = content_of(result)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case _:
                parts.append(_part(block) | _cache_mark(block))
    if parts or not messages:
        messages.append({"role": "user", "content": content_of(parts)})
    return messages


def _assistant_message(blocks: list[Any]) -> Json:
    turn = AssistantMessage()
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                turn.texts.append(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                turn.add_call(call_id, name, json.dumps(given, ensure_ascii=False))
            case {"type": "thinking", "thinking": str(thinking), **rest}:
                turn.thinking.append(thinking)
                _add_signed(turn, block, rest.get("signature"))
            case {"type": "redacted_thinking", "data": str(data)}:
                _add_signed(turn, block, data)
            case _:
                raise unknown("block", block, "text, thinking and tool_use from an assistant")
    return turn.message()


def _add_signed(turn: AssistantMessage, block: Json, signature: object) -> None:
    """Add a block's signed thinking to a turn. The signature is Anthropic's, or our envelope."""
    if not signature:
        return
    details = open_envelope(signature)
    if details is None:
        details = [signed_thinking.of_anthropic_block(block, len(turn.signed))]
    turn.signed += details


def _blocks(content: object) -> list[object]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        raise invalid("Content must be a text, or a list of blocks.")
    return content


def _parts(content: object) -> list[Json]:
    return [_part(block) | _cache_mark(block) for block in _blocks(content)]


def _cache_mark(block: Any) -> Json:
    return without_nulls({CACHE_MARK: block.get(CACHE_MARK)})


def _part(block: object) -> Json:
    """A text, document or image block, as a Chat Completions content part."""
    match block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text_part(text)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    raise unknown("block", block, "text, image and tool_result from a user")


def _tool(tool: Json) -> Json:
    match tool:
        case {"name": str(name), "input_schema": dict(schema)}:
            return function_tool(name, tool, schema)
    raise unknown("tool", tool, "tools with an input_schema, and no hosted or built-in ones")


def _tool_choice(choice: object) -> str | Json | None:
    match choice:
        case None:
            return None
        case {"type": "auto" | "none" as word}:
            return str(word)
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    raise unknown("tool_choice", choice, "auto, none, any and tool")


def _response_format(output_format: object) -> Json | None:
    match output_format:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    raise unknown("output_config.format", output_format, "json_schema")


if TYPE_CHECKING:  # the proxy does not need Anthropic's SDK to speak its API
    from anthropic.types import ContentBlockParam, ErrorType, StopReason


class Messages(Wire):
    """POST /v1/messages."""

    name = "messages"
    path = "/v1/messages"

    def read(self, body: Json, model: str) -> tuple[Request, Writer]:
        request = read_request(body, keeps_cache_marks=_TAKES_CACHE_MARKS in model)
        return request, _MessageWriter(model, request)

    def left_out(self, body: Json, model: str) -> set[str]:
        turns = body["messages"]
        own = inside((each for each in turns if each["role"] == "assistant"), "content")
        others = inside((each for each in turns if each["role"] != "assistant"), "content")
        others += inside(others, "content") + inside([body], "system")
        marks = [CACHE_MARK] if _TAKES_CACHE_MARKS in model else []
        read_of_tools = ("type", "name", "description", "input_schema", "strict")
        return {
            *(name for name in _DROPPED if body.get(name)),
            *unread(own, _READ_OF_BLOCKS, "content"),
            *unread(others, (*_READ_OF_BLOCKS, *marks), "content"),
            *unread(inside([body], "tools"), read_of_tools, "tools"),
            *unread([body.get("thinking")], ("type", "budget_tokens"), "thinking"),
            *unread([body.get("output_config")], ("effort", "format"), "output_config"),
        }

    def error(self, refusal: Refusal) -> Json:
        return _error_body(refusal)

    def model_list(self, names: Sequence[str]) -> Json:
        facts = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
        models = [{"id": name, "display_name": name, **facts} for name in names]
        return {"data": models, "has_more": False, "first_id": names[0], "last_id": names[-1]}


class _MessageWriter(SegmentWriter):
    """Writes one message, with a content block for each segment."""

    def __init__(self, model: str, request: Request) -> None:
        super().__init__()
        self._request = request
        self._prompt = PromptCounts()
        self.id = f"msg_{uuid.uuid4().hex}"
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}

    def chunk(self, event: Thinking | Answer) -> bytes:
        if isinstance(event, Thinking) and event.prompt is not None:
            self._prompt = event.prompt
        return super().chunk(event)

    def started(self) -> list[Json]:
        # Some clients read the prompt's count only here, and many servers give it only at the end.
        prompt = self._prompt
        tokens = prompt.tokens or estimated_prompt_tokens(self._request)
        usage = _input_usage(tokens, prompt.cached_tokens, prompt.cache_write_tokens)
        usage["output_tokens"] = 0
        so_far: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | so_far}]

    def opened(self, segment: Segment) -> list[Json]:
        block = _block(segment)
        return [{"type": "content_block_start", "index": segment.index, "content_block": block}]

    def grew(self, segment: Segment, piece: str) -> list[Json]:
        kind, field = _DELTAS[segment.kind]
        return [_delta(segment, {"type": kind, field: piece})]

    def closed(self, segment: Segment) -> list[Json]:
        stop = {"type": "content_block_stop", "index": segment.index}
        if segment.kind is not Kind.THINKING:
            return [stop]
        signature = {"type": "signature_delta", "signature": _signature(segment)}
        return [_delta(segment, signature), stop]

    def ended(self, outcome: HttpOutcome) -> list[Json]:
        delta = {"stop_reason": self._stop_reason(outcome), "stop_sequence": None}
        facts = {"usage": _usage(outcome), "thinkclock": governor_facts(outcome)}
        return [{"type": "message_delta", "delta": delta, **facts}, {"type": "message_stop"}]

    def body(self, outcome: HttpOutcome) -> Json:
        return self._head | {
            "content": [_block(segment) for segment in self.segments],
            "stop_reason": self._stop_reason(outcome),
            "stop_sequence": None,
            "usage": _usage(outcome),
            "thinkclock": governor_facts(outcome),
        }

    def failure(self, refusal: Refusal) -> bytes:
        return self.encoded([_error_body(refusal)])

    def _stop_reason(self, outcome: HttpOutcome) -> "StopReason":
        """The `stop_reason`. A tool call with malformed arguments raises, so no client runs it."""
        kinds = {segment.kind for segment in self.segments}
        if outcome.answered.finish == "length":
            return "max_tokens"
        if outcome.answered.finish == "content_filter" or Kind.REFUSAL in kinds:
            return "refusal"
        for segment in self.segments:
            if segment.kind is Kind.CALL and segment.arguments is None:
                message = f"The model called {quoted(segment.name)} with no JSON object as input."
                raise Refusal(502, "upstream_error", message, Status.ERROR)
        return "tool_use" if Kind.CALL in kinds else "end_turn"


def _block(segment: Segment) -> "ContentBlockParam":
    """A segment as it stands. One that has just been opened gives an empty block."""
    match segment.kind:
        case Kind.THINKING:
            return {"type": "thinking", "thinking": segment.text, "signature": _signature(segment)}
        case Kind.SIGNED:
            return {"type": "redacted_thinking", "data": seal_envelope(segment.signed)}
        case Kind.CALL:
            given = segment.arguments or {}
            return {"type": "tool_use", "id": segment.call_id, "name": segment.name, "input": given}
        case Kind.TEXT | Kind.REFUSAL:
            return {"type": "text", "text": segment.text}


def _signature(thinking: Segment) -> str:
    """A thinking block's signature: Anthropic's if it covers this text, or else our envelope.

    Unsigned thinking gets an empty envelope, since clients send back only what has a signature.
    """
    if not thinking.pieces:
        return ""  # the block has just been opened, and its signature follows its text
    match signed_thinking.anthropic_blocks(thinking.signed):
        case [{"thinking": thinking.text, "signature": str(signature)}]:
            return signature
    return seal_envelope(thinking.signed)


def _delta(segment: Segment, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": segment.index, "delta": delta}


def _usage(outcome: HttpOutcome) -> Json:
    read = _input_usage(prompt_tokens(outcome), cached_tokens(outcome), cache_write_tokens(outcome))
    return read | {
        "output_tokens": outcome.answered.output_tokens,
        "output_tokens_details": {"thinking_tokens": outcome.answered.thinking_tokens},
    }


def _input_usage(tokens: int, cached: int | None, written: int | None) -> Json:
    """A prompt's part of `usage`. This API counts the cache's tokens outside `input_tokens`."""
    return {
        "input_tokens": max(0, tokens - (cached or 0) - (written or 0)),
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": written,
    }


def _error_body(refusal: Refusal) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    error = {"type": kind, "message": str(refusal), "code": refusal.code}
    return {"type": "error", "error": error}
