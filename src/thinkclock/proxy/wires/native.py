"""A governed request whose model is called in the caller's own API, so that nothing is translated.

The upstream gets the caller's body, with the governor's thinking and cap. The caller gets the
upstream's events. If two calls make one reply, the first one's open thinking is closed here, and
the second one's blocks or items are numbered on from it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import count

from thinkclock.core.chat import ANSWERING_CALL, Json, Original, RawStream, Request, parse_strictly
from thinkclock.models import signed_thinking
from thinkclock.models.protocol import Answer, Thinking
from thinkclock.models.usage import updated_counts
from thinkclock.proxy.wires.base import (
    HttpOutcome,
    Refusal,
    Wire,
    Writer,
    governor_facts,
    invalid,
    prompt_tokens,
    server_sent,
    unsupported,
)
from thinkclock.proxy.wires.segments import open_envelope, seal_envelope

_HEADERS = ("anthropic-beta", "anthropic-user-profile-id", "openai-beta")
_LIMITS = {
    "messages": {"max_tokens": (), "thinking": (), "output_config": ("effort",)},
    "responses": {"max_output_tokens": (), "reasoning": ("effort",)},
}
"""The fields that the governor reads; and of an object, the only keys that it does, if not all."""
_NOT_GOVERNABLE = ("background", "conversation")
"""With these, a call that is hung up on would go on, or stay in the conversation."""
_UNSIGNED = seal_envelope([])
"""In place of the signature of thinking that was abandoned. It is taken out when it comes back."""


def read_native(
    wire: Wire, body: Json, headers: Mapping[str, str], model: str
) -> tuple[Request, Writer]:
    """As `Wire.read`, but the upstream is the judge of all that the governor does not need."""
    is_responses = wire.name == "responses"
    for name in _NOT_GOVERNABLE if is_responses else ():
        if body.get(name):
            raise unsupported(f'"{name}"', 'leave it out, and send the conversation as "input"')
    try:
        request, translator = wire.read(dict(body), model)
    except Refusal:
        request, translator = _outline(wire, body, model)

    original = Original(wire.name, without_envelopes(wire, body), _headers_to_pass(headers))
    request = replace(request, original=original)
    if is_responses:
        return request, _ResponseWriter(wire, original, translator.id, model, body)
    return request, _MessageWriter(wire, original, translator.id, model)


def _history_field(wire: Wire) -> str:
    return "input" if wire.name == "responses" else "messages"


def _outline(wire: Wire, body: Json, model: str) -> tuple[Request, Writer]:
    """A request that cannot be translated, as its limits and its texts."""
    name = _history_field(wire)
    history = body.get(name)
    if isinstance(history, str) and name == "input":
        history = [{"role": "user", "content": history}]
    if not history or not isinstance(history, list) or not all(type(x) is dict for x in history):
        raise invalid(f'"{name}" must be a list of one or more objects.')

    limits: Json = {name: [{"role": "user", "content": "-"}]}
    for field, keys in _LIMITS[wire.name].items():
        limits[field] = value = body.get(field)
        if keys and isinstance(value, dict):
            limits[field] = {key: value.get(key) for key in keys}
    request, writer = wire.read(limits, model)

    system = _text_in(body.get("system") or body.get("instructions"))
    messages = [{"role": "system", "content": system}] if system else []
    for each in history:
        messages.append({"role": str(each.get("role", "assistant")), "content": _text_in(each)})
    tools = body.get("tools")
    return replace(request, messages=messages, tools=tools if type(tools) is list else None), writer


def _text_in(value: object) -> str:
    """The text of a message, a block or an item, of any type."""
    if isinstance(value, dict):
        return _text_in(value.get("text") or value.get("content") or value.get("output"))
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_text_in, value)))
    return value if isinstance(value, str) else ""


def _headers_to_pass(headers: Mapping[str, str]) -> dict[str, str]:
    passed = {}
    for name in _HEADERS:
        # A client may send one header several times.
        joined = ",".join(value for other, value in headers.items() if other == name)
        if not joined.isascii():
            raise invalid(f"The header {name} must be in ASCII.")
        if joined:
            passed[name] = joined
    return passed


def without_envelopes(wire: Wire, body: Json) -> Json:
    """A body whose history has, for each of our envelopes, the provider's own thinking in it.

    One from another provider, or from a call that was abandoned, has none.
    """
    name = _history_field(wire)
    history = body.get(name)
    if not isinstance(history, list):
        return body
    if wire.name == "responses":
        return body | {name: [item for each in history for item in _unsealed_item(each)]}
    return body | {name: [message for each in history for message in _unsealed_message(each)]}


def _unsealed_item(item: object) -> list[object]:
    match item:
        case {"type": "reasoning", "encrypted_content": sealed}:
            if (details := open_envelope(sealed)) is not None:
                return [*signed_thinking.openai_items(details)]
    return [item]


def _unsealed_message(message: object) -> list[object]:
    match message:
        case {"role": "assistant", "content": list(written), **rest}:
            content = [block for each in written for block in _unsealed_block(each)]
            return [{"role": "assistant", "content": content, **rest}] if content else []
    return [message]


def _unsealed_block(block: object) -> list[object]:
    match block:
        case {"type": "thinking", "signature": text} | {"type": "redacted_thinking", "data": text}:
            if (details := open_envelope(text)) is not None:
                return [*signed_thinking.anthropic_blocks(details)]
    return [block]


class _NativeWriter(Writer, ABC):
    """Passes the upstream's events back. A subclass follows what they add up to.

    Args:
        wire: The API.
        original: The request, whose streams it reads.
        reply_id: An id for the reply.
        model: What the reply calls its model.
    """

    def __init__(self, wire: Wire, original: Original, reply_id: str, model: str) -> None:
        self.id = reply_id
        self._wire = wire
        self._streams = original.streams
        self._model = model
        self._stream: RawStream | None = None
        self._answering: RawStream | None = None
        self._taken = 0
        self._unsent: list[Json] = []
        self._head: Json = {}
        """The message or the response, apart from its parts."""
        self._parts: list[Json] = []
        """Its blocks or its items."""
        self._index_of: dict[int, int] = {}
        """Where each part of the present call is among those."""
        self._open: set[int] = set()

    @abstractmethod
    def _take(self, event: Json) -> list[Json]:
        """Follow one of the upstream's events, and return what the caller is sent for it now."""

    @abstractmethod
    def _close(self, index: int) -> list[Json]:
        """The events that end a part which its call has left open."""

    @abstractmethod
    def _whole(self, outcome: HttpOutcome) -> Json:
        """The reply, once all its parts are closed."""

    @abstractmethod
    def _ended(self, body: Json) -> list[Json]:
        """The events that end the stream of this reply."""

    def whole(self, outcome: HttpOutcome) -> Json:
        return self.body(outcome)

    def body(self, outcome: HttpOutcome) -> Json:
        """The whole reply. It has the thinking of an abandoned call only if that was streamed."""
        self._follow(self._streams[outcome.answered.fields.get(ANSWERING_CALL, -1)])
        self._close_all()
        return self._whole(outcome) | {"thinkclock": governor_facts(outcome)}

    def chunk(self, event: Thinking | Answer) -> bytes:
        if isinstance(event, Answer) and event.fields and ANSWERING_CALL in event.fields:
            self._answering = self._streams[event.fields[ANSWERING_CALL]]
        if self._answering is not None:
            self._follow(self._answering)
        else:
            # The call may have gone on to answer just as it was hung up on.
            self._follow(self._streams[0], self._streams[0].answer_starts_at)
        return self._flush()

    def last_chunks(self, outcome: HttpOutcome) -> bytes:
        body = self.body(outcome)
        self._unsent += self._ended(body)
        return self._flush()

    def _follow(self, stream: RawStream, stop: int | None = None) -> None:
        """Take a call's new events, up to an index."""
        if stream is not self._stream:
            self._close_all()
            self._stream = stream
            self._taken = 0
            self._index_of.clear()
        for event in stream.events[self._taken : stop]:
            self._unsent += self._take(event)
            self._taken += 1

    def _add_part(self, their_index: int, part: Json) -> None:
        self._index_of[their_index] = len(self._parts)
        self._open.add(len(self._parts))
        self._parts.append(deepcopy(part))

    def _close_all(self) -> None:
        for index in sorted(self._open):
            self._unsent += self._close(index)
        self._open.clear()

    def _flush(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(map(server_sent, events))


class _MessageWriter(_NativeWriter):
    """Writes one message. It keeps the upstream's id, which a later request may quote."""

    def __init__(self, wire: Wire, original: Original, reply_id: str, model: str) -> None:
        super().__init__(wire, original, reply_id, model)
        self._counts: Json = {}
        self._last_delta: Json = {"delta": {"stop_reason": "max_tokens", "stop_sequence": None}}
        """The `message_delta`. Until it has come, the reply is one that was cut off."""
        self._inputs: dict[int, str] = {}
        """The JSON so far of each tool's input."""

    def failure(self, refusal: Refusal) -> bytes:
        return server_sent(self._wire.error(refusal))

    def _take(self, event: Json) -> list[Json]:
        match event["type"]:
            case "message_start":
                self._counts = updated_counts({}, event["message"].get("usage"))
                if self._head:
                    return []
                self._head = event["message"] | {"model": self._model}
                return [event | {"message": self._head}]
            case "message_delta":
                self._counts = updated_counts(self._counts, event.get("usage"))
                self._last_delta = event
                return []
            case "message_stop":
                return []
            case "content_block_start":
                self._add_part(event["index"], event["content_block"])
            case "content_block_delta":
                self._grow(self._index_of[event["index"]], event["delta"])
            case "content_block_stop":
                self._open.discard(self._index_of[event["index"]])
        return [event | {"index": self._index_of[event["index"]]} if "index" in event else event]

    def _grow(self, index: int, delta: Json) -> None:
        block = self._parts[index]
        match delta["type"]:
            case "input_json_delta":
                self._inputs[index] = self._inputs.get(index, "") + delta["partial_json"]
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            case "text_delta" | "thinking_delta":
                name = delta["type"].removesuffix("_delta")
                block[name] = (block.get(name) or "") + delta[name]
            case _:  # a signature, or any other field that comes whole
                block.update({name: value for name, value in delta.items() if name != "type"})

    def _close(self, index: int) -> list[Json]:
        stop = {"type": "content_block_stop", "index": index}
        block = self._parts[index]
        if block["type"] != "thinking" or block.get("signature"):
            return [stop]
        block["signature"] = _UNSIGNED
        delta = {"type": "signature_delta", "signature": _UNSIGNED}
        return [{"type": "content_block_delta", "index": index, "delta": delta}, stop]

    def _whole(self, outcome: HttpOutcome) -> Json:
        for index, text in self._inputs.items():
            with suppress(ValueError):  # it was cut off, as the stop reason says
                self._parts[index]["input"] = parse_strictly(text)
        outcome.reply_id = self._head.get("id", self.id)
        usage = _with_output_of_all_calls(self._counts, outcome, "thinking_tokens")
        if not any(usage.get(name) for name in usage if name.endswith("input_tokens")):
            usage["input_tokens"] = prompt_tokens(outcome)
        ending = {name: value for name, value in self._last_delta.items() if name != "type"}
        ending |= ending.pop("delta")
        return self._head | ending | {"content": self._parts, "usage": usage}

    def _ended(self, body: Json) -> list[Json]:
        facts = {"type": "message_delta", "usage": body["usage"], "thinkclock": body["thinkclock"]}
        return [self._last_delta | facts, {"type": "message_stop"}]


class _ResponseWriter(_NativeWriter):
    """Writes one response. It has the proxy's id, since it is the proxy that stores it."""

    def __init__(self, wire: Wire, original: Original, reply_id: str, model: str, body: Json):
        super().__init__(wire, original, reply_id, model)
        self._ours = {"id": reply_id, "model": model, "store": body.get("store") is not False}
        self._sequence = count()
        self._announced: set[str] = set()
        self._open_texts: dict[int, Json] = {}
        """The latest delta of each item whose text is not done."""

    def failure(self, refusal: Refusal) -> bytes:
        error = {"code": "server_error", "message": str(refusal)}
        failed: Json = self._head | {"status": "failed", "output": [], "error": error}
        facts = {"code": refusal.code, "message": str(refusal), "param": None}
        self._unsent += [
            {"type": "error", **facts, **self._wire.error(refusal)},
            {"type": "response.failed", "response": failed},
        ]
        return self._flush()

    def _flush(self) -> bytes:
        self._unsent = [each | {"sequence_number": next(self._sequence)} for each in self._unsent]
        return super()._flush()

    def _take(self, event: Json) -> list[Json]:
        kind = event["type"]
        if "response" in event:
            self._head = event["response"] | self._ours
            if kind in ("response.completed", "response.incomplete", *self._announced):
                return []
            self._announced.add(kind)
            return [event | {"response": self._head}]
        if kind == "response.output_item.added":
            self._add_part(event["output_index"], event["item"])
        index = self._index_of.get(event.get("output_index", -1))
        if index is None:
            return [event]

        event = event | {"output_index": index}
        if kind == "response.output_item.done":
            self._parts[index] = event["item"]
            self._open.discard(index)
        elif "part" in event and kind.endswith(".added"):
            item = self._parts[index]
            item[_list_of(event)] = [*(item.get(_list_of(event)) or ()), dict(event["part"])]
        elif kind.endswith("text.delta") and (part := self._last_part(event)):
            part["text"] = part.get("text", "") + event["delta"]
            self._open_texts[index] = event
        elif kind.endswith("text.done"):
            self._open_texts.pop(index, None)
        return [event]

    def _last_part(self, event: Json) -> Json | None:
        """The part that an event adds text to."""
        parts = self._parts[event["output_index"]].get(_list_of(event))
        return parts[-1] if parts else None

    def _close(self, index: int) -> list[Json]:
        events = []
        if (delta := self._open_texts.pop(index, None)) and (part := self._last_part(delta)):
            place = {
                name: value for name, value in delta.items() if name.endswith(("_id", "index"))
            }
            text_done = {"type": delta["type"].replace(".delta", ".done"), "text": part["text"]}
            owner = "reasoning_summary" if _list_of(delta) == "summary" else "content"
            part_done = {"type": f"response.{owner}_part.done", "part": part}
            events = [place | text_done, place | part_done]
        item = self._parts[index]
        item["status"] = "incomplete"
        if item["type"] == "reasoning":
            item["encrypted_content"] = _UNSIGNED
        return [*events, {"type": "response.output_item.done", "output_index": index, "item": item}]

    def _whole(self, outcome: HttpOutcome) -> Json:
        response = dict(self._head)
        if response.get("status") not in ("completed", "incomplete"):  # it was cut off here
            reason = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": reason}
        uncached = {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
        usage = uncached | (response.get("usage") or {}) | {"input_tokens": prompt_tokens(outcome)}
        usage = _with_output_of_all_calls(usage, outcome, "reasoning_tokens")
        usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
        return response | {
            "output": self._parts,
            "usage": usage,
            "max_output_tokens": outcome.request.max_tokens,
            "previous_response_id": outcome.previous_response_id,
        }

    def _ended(self, body: Json) -> list[Json]:
        return [{"type": f"response.{body['status']}", "response": body}]


def _list_of(event: Json) -> str:
    """The field of an item that has the part which an event is about."""
    return "summary" if "summary_index" in event else "content"


def _with_output_of_all_calls(usage: Json, outcome: HttpOutcome, thinking_field: str) -> Json:
    """The answering call's `usage`, with the output of any call that was abandoned added."""
    reply = outcome.answered
    details = (usage.get("output_tokens_details") or {}) | {thinking_field: reply.thinking_tokens}
    return usage | {"output_tokens": reply.output_tokens, "output_tokens_details": details}
