"""OpenAI's Responses API: its requests read into ours, and our replies written as its own."""

import json
import time
import uuid
from itertools import count
from typing import TYPE_CHECKING, Literal

from thinkclock.core.budgets import EFFORT_FIELD
from thinkclock.core.chat import Json, Request, without_nulls
from thinkclock.proxy.wires.base import (
    AssistantMessage,
    HttpOutcome,
    Refusal,
    Writer,
    cache_write_tokens,
    cached_tokens,
    content_of,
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
from thinkclock.proxy.wires.chat import OpenAIWire, error_body
from thinkclock.proxy.wires.responses_tools import (
    INPUT,
    function_name,
    functions_of,
    tool_choice,
    tools_by_function,
)
from thinkclock.proxy.wires.segments import (
    Kind,
    Segment,
    SegmentWriter,
    open_envelope,
    seal_envelope,
)

if TYPE_CHECKING:  # importing the SDK takes a second
    from openai.types.responses import (
        ResponseOutputMessageParam,
        ResponseOutputRefusalParam,
        ResponseOutputTextParam,
        ResponseReasoningItemParam,
    )

_NOT_OFFERED = {
    "conversation": 'send "previous_response_id", or the whole conversation as "input"',
    "prompt": 'send its text as "instructions"',
    **dict.fromkeys(
        ("background", "context_management", "moderation", "top_logprobs"), "leave it out"
    ),
}
"""The fields that are refused, each with its remedy."""
_DROPPED = (
    *("user", "safety_identifier", "service_tier", "stream_options", "client_metadata"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "max_tool_calls"),
)
"""Fields for OpenAI's own service, which do not change what a model writes. A reply names them."""
_KEPT_HERE = ("store", "metadata", "include", "truncation")
"""Fields that the proxy itself answers for, as far as it can."""
_ENCRYPTED = "reasoning.encrypted_content"
_READ_OF_TOOLS = ("type", "name", "description", "parameters", "strict", "tools")
_READ_OF_PARTS = ("type", "text", "refusal", "image_url", "detail")

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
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
    for name, remedy in _NOT_OFFERED.items():
        if body.pop(name, None):
            raise unsupported(f'"{name}"', remedy)
    for name in (*_DROPPED, *_KEPT_HERE):
        body.pop(name, None)
    instructions = take(body, "instructions", str)
    messages = _messages(take(body, "input", str, list))
    max_tokens = take_max_tokens(body, "max_output_tokens")
    text = take(body, "text", dict) or {}
    reasoning = take(body, "reasoning", dict) or {}
    tools = functions_of(tools_by_function(take(body, "tools", list) or ()).values())
    choice = tool_choice(take(body, "tool_choice", str, dict))
    is_serial = take(body, "parallel_tool_calls", bool) is False
    translated = {
        "tools": tools or None,
        "tool_choice": choice if tools else None,
        "parallel_tool_calls": False if tools and is_serial else None,
        "response_format": _response_format(text.get("format")),
        "verbosity": text.get("verbosity"),
        EFFORT_FIELD: reasoning.get("effort"),
    }
    request = request_of(messages, without_nulls(body) | without_nulls(translated), max_tokens)
    return request.with_system(instructions) if instructions else request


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
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(call_id),
            "output": output,
        }:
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
            **rest,
        }:
            turn.add_call(call_id, function_name(name, rest.get("namespace")), arguments)
        case {
            "type": "custom_tool_call",
            "call_id": str(call_id),
            "name": str(name),
            "input": str(given),
            **rest,
        }:
            arguments = json.dumps({INPUT: given}, ensure_ascii=False)
            turn.add_call(call_id, function_name(name, rest.get("namespace")), arguments)
        case {"type": "reasoning", **rest}:
            # Some clients keep only the summary.
            thought = _parts(rest.get("content") or rest.get("summary") or [])
            turn.thinking += [part.get("text", "") for part in thought]
            turn.signed += open_envelope(rest.get("encrypted_content")) or []
        case _:
            raise unknown("item", item, "messages, reasoning, and tool calls and their outputs")


def _parts(content: object) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        raise invalid("An item's content must be a text, or a list of parts.")
    return [_part(part) for part in content]


def _part(part: object) -> Json:
    match part:
        case {
            "type": "input_text" | "output_text" | "reasoning_text" | "summary_text",
            "text": str(text),
        }:
            return text_part(text)
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url), **rest}:
            picture = without_nulls({"url": url, "detail": rest.get("detail")})
            return {"type": "image_url", "image_url": picture}
    raise unknown("part", part, "texts, and pictures by their image_url")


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
        always_seals = _ENCRYPTED in inside([body], "include")
        request = read_request(body)
        return request, _ResponseWriter(model, echoed, always_seals=always_seals)

    def left_out(self, body: Json, model: str) -> set[str]:
        tools = inside([body], "tools")
        parts = inside(inside([body], "input"), "content", "output")
        names = {
            *(name for name in _DROPPED if body.get(name)),
            *unread([body.get("reasoning")], ("effort", "summary"), "reasoning"),
            *unread([body.get("text")], ("format", "verbosity"), "text"),
            *unread(tools + inside(tools, "tools"), _READ_OF_TOOLS, "tools"),
            *unread(parts, _READ_OF_PARTS, "content"),
        }
        if body.get("include") not in (None, [], [_ENCRYPTED]):
            names.add("include")
        if body.get("truncation") not in (None, "disabled"):
            names.add("truncation")
        return names


class _ResponseWriter(SegmentWriter):
    """Writes one response, with an output item for each segment.

    Thinking is both an item's content and its summary, since many clients show only the latter.

    Args:
        model: The model's name.
        echoed: The fields of the request that the response repeats.
        always_seals: Whether unsigned thinking has an `encrypted_content` too. A client that asks
            for that sends back no thinking without it.
    """

    def __init__(self, model: str, echoed: Json, *, always_seals: bool) -> None:
        super().__init__()
        self._tools = tools_by_function(echoed["tools"])
        self._always_seals = always_seals
        self._token = uuid.uuid4().hex
        self.id = f"resp_{self._token}"
        self._sequence = count()
        self._head: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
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
        item |= {name: [] for name in ("content", "summary") if name in item}
        events = [self._item_event("added", segment, item)]
        return events + self._part_events("added", segment)

    def grew(self, segment: Segment, piece: str) -> list[Json]:
        if self._is_custom_call(segment):
            return []  # its input is known only once the JSON around it is whole
        return self._text_events("delta", segment, piece)

    def closed(self, segment: Segment) -> list[Json]:
        item = self._item(segment, "completed")
        events = []
        if self._is_custom_call(segment):
            name, place = "response.custom_tool_call_input", self._place(segment)
            events = [
                {"type": f"{name}.delta", "delta": item["input"], **place},
                {"type": f"{name}.done", "input": item["input"], **place},
            ]
        elif segment.kind in _STREAMED_AS:
            events = self._text_events("done", segment, segment.text)
        events += self._part_events("done", segment)
        return [*events, self._item_event("done", segment, item)]

    def ended(self, outcome: HttpOutcome) -> list[Json]:
        response = self.body(outcome)
        return [{"type": f"response.{response['status']}", "response": response}]

    def body(self, outcome: HttpOutcome) -> Json:
        response = self._head | {
            "status": "completed",
            "output": [self._item(segment, "completed") for segment in self.segments],
            "previous_response_id": outcome.previous_response_id,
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
        if self._is_custom_call(segment):
            return f"ctc_{self._token}_{segment.index}"
        prefixes = {Kind.THINKING: "rs", Kind.SIGNED: "rs", Kind.CALL: "fc"}
        return f"{prefixes.get(segment.kind, 'msg')}_{self._token}_{segment.index}"

    def _item(self, segment: Segment, status: Literal["in_progress", "completed"]) -> Json:
        """A segment as an output item: a tool call, a message or reasoning."""
        item_id = self._item_id(segment)
        if segment.kind is Kind.CALL:
            return self._call_item(segment, status)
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
            reasoning["summary"] = [{"type": "summary_text", "text": segment.text}]
        if segment.signed or self._always_seals:
            reasoning["encrypted_content"] = seal_envelope(segment.signed)
        return dict(reasoning)

    def _call_item(self, segment: Segment, status: Literal["in_progress", "completed"]) -> Json:
        """A call, under the name and of the type that the client gave its tool."""
        tool = self._tools.get(segment.name)
        call = {
            "type": "function_call",
            "id": self._item_id(segment),
            "status": status,
            "call_id": segment.call_id,
            "name": segment.name if tool is None else tool.written["name"],
        }
        if tool is not None and tool.namespace:
            call["namespace"] = tool.namespace["name"]
        if not self._is_custom_call(segment):
            return call | {"arguments": segment.text}
        # A model may write the input bare, without the object around it.
        given = (segment.arguments or {}).get(INPUT)
        text = given if isinstance(given, str) else segment.text
        return call | {"type": "custom_tool_call", "input": text}

    def _is_custom_call(self, segment: Segment) -> bool:
        tool = self._tools.get(segment.name) if segment.kind is Kind.CALL else None
        return tool is not None and tool.is_custom

    def _item_event(self, stage: str, segment: Segment, item: Json) -> Json:
        name = f"response.output_item.{stage}"
        return {"type": name, "output_index": segment.index, "item": item}

    def _part_events(self, stage: str, segment: Segment) -> list[Json]:
        """The events for the parts of an item's content and summary, at its start or its end."""
        item = self._item(segment, "completed")
        return [
            {"type": f"response.{name}.{stage}", "part": part, **self._place(segment, field)}
            for field, name in (("content", "content_part"), ("summary", "reasoning_summary_part"))
            for part in item.get(field, ())
        ]

    def _text_events(
        self, stage: Literal["delta", "done"], segment: Segment, text: str
    ) -> list[Json]:
        """The events for a piece of a segment's text, or for all of it."""
        name, field = _STREAMED_AS[segment.kind]
        said = {"delta" if stage == "delta" else field: text}
        events: list[Json] = [{"type": f"{name}.{stage}", **said, **self._place(segment)}]
        if segment.kind is Kind.TEXT:
            events[0]["logprobs"] = []
        elif segment.kind is Kind.THINKING:
            place = self._place(segment, "summary")
            events.append({"type": f"response.reasoning_summary_text.{stage}", **said, **place})
        return events

    def _place(self, segment: Segment, field: str = "content") -> Json:
        """The fields by which an event says which item it belongs to, and which part of `field`."""
        place = {"item_id": self._item_id(segment), "output_index": segment.index}
        if segment.kind is not Kind.CALL:
            place[f"{field}_index"] = 0
        return place


def _answer_part(segment: Segment) -> "ResponseOutputTextParam | ResponseOutputRefusalParam":
    if segment.kind is Kind.REFUSAL:
        return {"type": "refusal", "refusal": segment.text}
    return {"type": "output_text", "text": segment.text, "annotations": []}


def _usage(outcome: HttpOutcome) -> Json:
    reply = outcome.answered
    cache = {
        "cached_tokens": cached_tokens(outcome) or 0,
        "cache_write_tokens": cache_write_tokens(outcome) or 0,
    }
    return {
        "input_tokens": prompt_tokens(outcome),
        "input_tokens_details": cache,
        "output_tokens": reply.output_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
        "total_tokens": prompt_tokens(outcome) + reply.output_tokens,
    }
