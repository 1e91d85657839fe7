"""An answer as it streams: its tool calls, as deltas or as text, and its stop sequences.

vLLM, SGLang, llama.cpp and Ollama look for stop sequences in the thinking too, where a line break
would end the reply before it had begun. So a call that may think is sent without them, and its
answer is ended here.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from copy import deepcopy
from dataclasses import replace
from typing import Any

from thinkclock.core.chat import ANSWERING_CALL, Json, Original, RawStream, Request, ToolCall
from thinkclock.core.reply import End
from thinkclock.models.protocol import Answer, Event, Events
from thinkclock.models.tags import CALL_TAGS, partial_tag_length

_SENT_IN_PIECES = ("tool_calls", "function_call", "refusal", "audio")
"""The fields that OpenAI's API streams, so that their pieces have to be joined."""


def tool_call_delta(index: int, call: ToolCall) -> Json:
    """The delta that opens a reply's call of this index. A client needs an id to answer it."""
    function = {"name": call.name, "arguments": call.arguments}
    opening = {"index": index, "id": call.id or f"call_{index}", "type": "function"}
    return {"tool_calls": [opening | {"function": function}]}


def arguments_delta(index: int, text: str) -> Json:
    """The delta that adds to that call's arguments."""
    return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}


class RawRecorder:
    """Keeps a call's events as they came, for a caller that speaks the server's own API.

    A hosted tool's call begins the answer, as any tool's does: it may have effects, so it must
    not be hung up on and made again.

    Args:
        original: The caller's request. With None, nothing is kept.
    """

    def __init__(self, original: Original | None) -> None:
        self._stream = None
        if original is not None:
            self._number = len(original.streams)
            self._stream = RawStream()
            original.streams.append(self._stream)

    def record(self, received: Json, events: list[Event], *, opens_answer: bool) -> list[Event]:
        """Keep one of the server's events, and return the chunks to yield for it.

        Args:
            received: The server's event.
            events: What it was read as.
            opens_answer: Whether it opens a block or an item that is not thinking.
        """
        stream = self._stream
        if stream is None:
            return events
        stream.events.append(received)
        if stream.answer_starts_at is not None:
            # The caller is sent what has been kept whenever there is a chunk.
            return events or [Answer("", 0)]
        if opens_answer or any(isinstance(each, Answer) for each in events):
            stream.answer_starts_at = len(stream.events) - 1
            return [Answer("", 0, {ANSWERING_CALL: self._number}), *events]
        return events


def whole_fields(deltas: Iterable[Mapping[str, Any]]) -> Json:
    """The fields that some deltas add up to. The deltas are left as they were.

    >>> pieces = [{"index": 0, "function": {"arguments": text}} for text in "{}"]
    >>> whole_fields({"tool_calls": [piece]} for piece in pieces)
    {'tool_calls': [{'index': 0, 'function': {'arguments': '{}'}}]}
    """
    whole: dict[Any, Any] = {}
    for delta in deltas:
        for name, value in deepcopy(dict(delta)).items():
            if name in _SENT_IN_PIECES:
                whole[name] = _joined(whole.get(name), value)
            elif name == "logprobs":
                for part, tokens in value.items():
                    listed = whole.setdefault(name, {}).setdefault(part, [])
                    listed.extend(tokens or ())
            elif isinstance(value, list):
                whole.setdefault(name, []).extend(value)
            else:
                whole[name] = value
    return whole


def _joined(earlier: Any, piece: Any) -> Any:
    """A field with its next piece: texts grow, and the items of a list are matched by `index`."""
    if isinstance(earlier, str) and isinstance(piece, str):
        return earlier + piece
    if isinstance(earlier, dict) and isinstance(piece, dict):
        for name, value in piece.items():
            is_label = name in ("index", "type")  # these are repeated, and not continued
            earlier[name] = value if is_label else _joined(earlier.get(name), value)
        return earlier
    if isinstance(piece, list) and all(isinstance(item, dict) for item in piece):
        by_index = {item.get("index"): item for item in earlier or ()}
        for item in piece:
            by_index[item.get("index")] = _joined(by_index.get(item.get("index")), item)
        return list(by_index.values())
    return earlier if piece is None else piece


def with_tool_calls(events: Events, request: Request) -> Events:
    """A reply's events, with any calls in its text as `tool_calls`, if the request offers tools."""
    if request.tools and request.tool_choice != "none":
        return _with_calls_read(events)
    return events


async def _with_calls_read(events: Events) -> Events:
    """The events, with `<tool_call>` blocks in the answer's text turned into tool call deltas."""
    reader = CallReader()
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Answer):
                for answer in reader.read(event):
                    yield answer
            elif isinstance(event, End):
                for answer in reader.flush():
                    yield answer
                has_called = reader.calls > 0 and event.finish == "stop"
                yield replace(event, finish="tool_calls") if has_called else event
            else:
                yield event


class CallReader:
    """Parses tool calls out of an answer's text, even if a tag is split between chunks.

    Attributes:
        calls: How many it has found.
    """

    def __init__(self) -> None:
        self.calls = 0
        self._held = ""

    def read(self, chunk: Answer) -> list[Answer]:
        """The events for a chunk. There is always one, so that its tokens and time are counted."""
        self._held += chunk.text
        events = [replace(chunk, text=self._take_text(), fields=None)]
        while self._held.startswith(CALL_TAGS.open) and CALL_TAGS.close in self._held:
            block, closing_tag, self._held = self._held.partition(CALL_TAGS.close)
            events.append(self._call_or_text(block + closing_tag))
            events.append(Answer(self._take_text(), 0))
        return events

    def flush(self) -> list[Answer]:
        """What is still held at the end. A model may stop without closing its last call."""
        block = self._held
        self._held = ""
        return [self._call_or_text(block)] if block else []

    def _take_text(self) -> str:
        """Remove and return the buffered text, up to a tool call's opening tag or a partial one."""
        end = self._held.find(CALL_TAGS.open)
        if end < 0:
            end = len(self._held) - partial_tag_length(self._held, CALL_TAGS.open)
        text = self._held[:end]
        self._held = self._held[end:]
        return text

    def _call_or_text(self, block: str) -> Answer:
        """The call in a block. One that is malformed stays text, as it does on a server."""
        try:
            written = json.loads(block.removeprefix(CALL_TAGS.open).removesuffix(CALL_TAGS.close))
            name = str(written["name"])
            arguments = json.dumps(written.get("arguments", {}), ensure_ascii=False)
        except (ValueError, RecursionError, LookupError, TypeError):
            return Answer(block, 0)
        index = self.calls
        self.calls += 1
        return Answer("", 0, tool_call_delta(index, ToolCall(name, arguments)))


async def until_stop_sequence(events: Events, sequences: list[str]) -> Events:
    """A call's events, up to the first of the sequences in its answer. There it hangs up."""
    held = ""  # the end of the answer so far, while it could be the start of a sequence
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, Answer):
                if held and isinstance(event, End):
                    yield Answer(held, 0)
                yield event
                continue

            text = held + event.text
            starts = [text.find(each) for each in sequences if each in text]
            if starts:
                yield replace(event, text=text[: min(starts)])
                yield replace(event.so_far or End(), finish="stop")
                return
            sure_length = len(text) - max(partial_tag_length(text, each) for each in sequences)
            held = text[sure_length:]
            yield replace(event, text=text[:sure_length])
