"""OpenAI's Responses API: its requests read into ours, and our replies written as its own."""

import time
import uuid
from itertools import count
from typing import TYPE_CHECKING, Literal

from thinkclock.core.budgets import EFFORT_FIELD
from thinkclock.core.chat import Json, Request
from thinkclock.proxy.wires.base import (
    AssistantMessage,
    HttpOutcome,
    Refusal,
    Writer,
    content_of,
    function_tool,
    governor_facts,
    invalid,
    prompt_tokens,
    request_of,
    take,
    take_max_tokens,
    text_part,
    unknown,
    unsupported,
    without_nulls,
)
from thinkclock.proxy.wires.chat import OpenAIWire, error_body
from thinkclock.proxy.wires.segments import (
    Kind,
    Segment,
    SegmentWriter,
    open_envelope,
    seal_envelope,
)

if TYPE_CHECKING:  # importing the SDK takes a second
    from openai.types.responses import (
        ResponseFunctionToolCallParam,
        ResponseOutputMessageParam,
        ResponseOutputRefusalParam,
        ResponseOutputTextParam,
        ResponseReasoningItemParam,
    )

_NEED_STORAGE = ("previous_response_id", "conversation", "prompt", "background", "store")
_NOT_OFFERED = ("context_management", "moderation", "top_logprobs")
_DROPPED = (
    *("include", "metadata", "user", "safety_identifier", "service_tier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "max_tool_calls"),
    *("client_metadata", "truncation"),
)
"""Fields for OpenAI's own service, which do not change what a model writes."""

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "parallel_tool_calls": True,
    "temperature": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
"""The fields of a request that its response repeats, each with its default."""
_STREAMED_AS = {
    Kind.THINKING: ("response.reasoning_text", "text"),
    Kind.TEXT: ("response.output_text", "text"),
    Kind.REFUSAL: ("response.refusal", "refusal"),
    Kind.CALL: ("response.function_call_arguments", "arguments"),
}
"""How the names of a segment's events begin, and the field that has its text when it is done."""
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def read_request(body: Json) -> Request:
    """Read a body. Fields that this API does not define pass through to the server."""
    _refuse_what_is_not_offered(body)
    for name in _DROPPED:
        body.pop(name, None)
    instructions = take(body, "instructions", str)
    messages = _messages(take(body, "input", str, list))
    max_tokens = take_max_tokens(body, "max_output_tokens")
    text = take(body, "text", dict) or {}
    reasoning = take(body, "reasoning", dict) or {}
    tools = [_tool(tool) for tool in take(body, "tools", list) or ()]
    tool_choice = _tool_choice(take(body, "tool_choice", str, dict))
    is_serial = take(body, "parallel_tool_calls", bool) is False
    translated = {
        "tools": tools or None,
        "tool_choice": tool_choice if tools else None,
        "parallel_tool_calls": False if tools and is_serial else None,
        "response_format": _response_format(text.get("format")),
        "verbosity": text.get("verbosity"),
        EFFORT_FIELD: reasoning.get("effort"),
    }
    request = request_of(messages, without_nulls(body) | without_nulls(translated), max_tokens)
    return request.with_system(instructions) if instructions else request


def nothing_is_stored(what: str) -> Refusal:
    """The error for anything that rests on responses being kept."""
    return unsupported(what, 'it stores no responses, so send the whole conversation as "input"')


def _refuse_what_is_not_offered(body: Json) -> None:
    for name in _NEED_STORAGE:
        if body.pop(name, None):
            raise nothing_is_stored(f'"{name}"')
    for name in _NOT_OFFERED:
        if body.pop(name, None):
            raise unsupported(f'"{name}"', "leave it out")


def _messages(items: str | list[object] | None) -> list[Json]:
    """The `input` items, translated to Chat Completions messages."""
    if not items:
        raise invalid('"input" must be a text, or a list of one or more items.')
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    turns: list[Json | AssistantMessage] = []
    for item in items:
        message = _message_of_others(item)
        if message is not None:
            turns.append(message)
            continue
        # The API gives the thinking, the text and each call of one turn as items of their own.
        if not turns or not isinstance(turns[-1], AssistantMessage):
            turns.append(AssistantMessage())
        assert isinstance(turns[-1], AssistantMessage)
        _add_item(turns[-1], item)
    return [turn.message() if isinstance(turn, AssistantMessage) else turn for turn in turns]


def _message_of_others(item: object) -> Json | None:
    """The message for a user, system or tool item; None for any other item."""
    match item:
        case {"role": "user", "content": content}:
            return {"role": "user", "content": content_of(_parts(content))}
        case {"role": "system" | "developer", "content": content}:
            # Few chat templates know the role `developer`.
            return {"role": "system", "content": content_of(_parts(content))}
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": content_of(_parts(output))}
    return None


def _add_item(turn: AssistantMessage, item: object) -> None:
    """Add an item to the assistant's turn: its text, a function call or its reasoning."""
    match item:
        case {"role": "assistant", "content": content}:
            turn.texts += [part.get("text", "") for part in _parts(content)]
        case {
            "type": "function_call",
            "call_id": str(call_id),
            "name": str(name),
            "arguments": str(arguments),
        }:
            turn.add_call(call_id, name, arguments)
        case {"type": "reasoning", **rest}:
            turn.thinking += [part.get("text", "") for part in _parts(rest.get("content") or [])]
            turn.signed += open_envelope(rest.get("encrypted_content")) or []
        case {"type": "item_reference"}:
            raise nothing_is_stored("a reference to an earlier item")
        case _:
            raise unknown("item", item, "messages, reasoning, and function calls and their outputs")


def _parts(content: object) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        raise invalid("An item's content must be a text, or a list of parts.")
    return [_part(part) for part in content]


def _part(part: object) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text", "text": str(text)}:
            return text_part(text)
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url), **rest}:
            picture = without_nulls({"url": url, "detail": rest.get("detail")})
            return {"type": "image_url", "image_url": picture}
    raise unknown("part", part, "texts, and pictures by their image_url")


def _tool(tool: Json) -> Json:
    match tool:
        case {"type": "function", "name": str(name)}:
            return function_tool(name, tool, tool.get("parameters"))
    raise unknown("tool", tool, "functions that the client runs, and no hosted tools")


def _tool_choice(choice: object) -> str | Json | None:
    match choice:
        case None:
            return None
        case "auto" | "none" | "required":
            return str(choice)
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    raise unknown("tool_choice", choice, "auto, none, required, or one function")


def _response_format(text_format: object) -> Json | None:
    match text_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case {"type": "json_schema", "schema": dict(schema), **rest}:
            return {"type": "json_schema", "json_schema": {"schema": schema, **rest}}
    raise unknown("text.format", text_format, "text, json_object and json_schema")


class Responses(OpenAIWire):
    """POST /v1/responses."""

    name = "responses"
    path = "/v1/responses"

    def read(self, body: Json, model: str) -> tuple[Request, Writer]:
        echoed = _ECHOED | {name: body[name] for name in _ECHOED if body.get(name) is not None}
        return read_request(body), _ResponseWriter(model, echoed)


class _ResponseWriter(SegmentWriter):
    """Writes one response, with an output item for each segment."""

    def __init__(self, model: str, echoed: Json) -> None:
        super().__init__()
        self._token = uuid.uuid4().hex
        self.id = f"resp_{self._token}"
        self._sequence = count()
        self._head: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "error": None,
            "incomplete_details": None,
            **echoed,
        }

    def encoded(self, events: list[Json]) -> bytes:
        numbered = [event | {"sequence_number": next(self._sequence)} for event in events]
        return super().encoded(numbered)

    def started(self) -> list[Json]:
        response: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.in_progress", "response": response},
        ]

    def opened(self, segment: Segment) -> list[Json]:
        item = self._item(segment, "in_progress")
        if "content" in item:
            item["content"] = []
        events = [self._item_event("added", segment, item)]
        return events + self._part_events("added", segment)

    def grew(self, segment: Segment, piece: str) -> list[Json]:
        name, _ = _STREAMED_AS[segment.kind]
        return [{"type": f"{name}.delta", "delta": piece, **self._text_place(segment)}]

    def closed(self, segment: Segment) -> list[Json]:
        events = []
        if segment.kind in _STREAMED_AS:
            name, field = _STREAMED_AS[segment.kind]
            events = [{"type": f"{name}.done", field: segment.text, **self._text_place(segment)}]
        events += self._part_events("done", segment)
        return [*events, self._item_event("done", segment, self._item(segment, "completed"))]

    def ended(self, outcome: HttpOutcome) -> list[Json]:
        response = self.body(outcome)
        return [{"type": f"response.{response['status']}", "response": response}]

    def body(self, outcome: HttpOutcome) -> Json:
        response = self._head | {
            "status": "completed",
            "output": [self._item(segment, "completed") for segment in self.segments],
            "usage": _usage(outcome),
            "thinkclock": governor_facts(outcome),
        }
        reason = _INCOMPLETE.get(outcome.answered.finish)
        if reason is not None:
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response

    def failure(self, refusal: Refusal) -> bytes:
        facts = {"code": refusal.code, "message": str(refusal), "param": None}
        error = {"code": "server_error", "message": str(refusal)}
        failed: Json = self._head | {
            "status": "failed",
            "output": [],
            "usage": None,
            "error": error,
        }
        # The SDK raises on an event that holds an `error` object, and other clients read its type.
        events = [
            {"type": "error", **facts, **error_body(refusal)},
            {"type": "response.failed", "response": failed},
        ]
        return self.encoded(events)

    def _item_id(self, segment: Segment) -> str:
        prefixes = {Kind.THINKING: "rs", Kind.SIGNED: "rs", Kind.CALL: "fc"}
        return f"{prefixes.get(segment.kind, 'msg')}_{self._token}_{segment.index}"

    def _item(self, segment: Segment, status: Literal["in_progress", "completed"]) -> Json:
        """A segment as an output item: a function call, a message or reasoning."""
        item_id = self._item_id(segment)
        if segment.kind is Kind.CALL:
            call: ResponseFunctionToolCallParam = {
                "type": "function_call",
                "id": item_id,
                "status": status,
                "call_id": segment.call_id,
                "name": segment.name,
                "arguments": segment.text or ("{}" if status == "completed" else ""),
            }
            return dict(call)
        if segment.kind in (Kind.TEXT, Kind.REFUSAL):
            message: ResponseOutputMessageParam = {
                "type": "message",
                "id": item_id,
                "status": status,
                "role": "assistant",
                "content": [_answer_part(segment)],
            }
            return dict(message)
        reasoning: ResponseReasoningItemParam = {"type": "reasoning", "id": item_id, "summary": []}
        if segment.kind is Kind.THINKING:
            reasoning["content"] = [{"type": "reasoning_text", "text": segment.text}]
        if segment.signed:
            reasoning["encrypted_content"] = seal_envelope(segment.signed)
        return dict(reasoning)

    def _item_event(self, stage: str, segment: Segment, item: Json) -> Json:
        name = f"response.output_item.{stage}"
        return {"type": name, "output_index": segment.index, "item": item}

    def _part_events(self, stage: str, segment: Segment) -> list[Json]:
        """The `content_part` event at a segment's start or end; none if its item has no content."""
        return [
            {"type": f"response.content_part.{stage}", "part": part, **self._place(segment)}
            for part in self._item(segment, "completed").get("content", ())
        ]

    def _place(self, segment: Segment) -> Json:
        """The fields by which an event says which item and part it belongs to."""
        place = {"item_id": self._item_id(segment), "output_index": segment.index}
        if segment.kind is not Kind.CALL:
            place["content_index"] = 0
        return place

    def _text_place(self, segment: Segment) -> Json:
        """`_place` for a text's delta or done event. Output text also needs `logprobs`."""
        if segment.kind is Kind.TEXT:
            return self._place(segment) | {"logprobs": []}
        return self._place(segment)


def _answer_part(segment: Segment) -> "ResponseOutputTextParam | ResponseOutputRefusalParam":
    if segment.kind is Kind.REFUSAL:
        return {"type": "refusal", "refusal": segment.text}
    return {"type": "output_text", "text": segment.text, "annotations": []}


def _usage(outcome: HttpOutcome) -> Json:
    reply = outcome.answered
    cache = {"cached_tokens": outcome.answered.usage.cached_tokens or 0, "cache_write_tokens": 0}
    return {
        "input_tokens": prompt_tokens(outcome),
        "input_tokens_details": cache,
        "output_tokens": reply.output_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
        "total_tokens": prompt_tokens(outcome) + reply.output_tokens,
    }
