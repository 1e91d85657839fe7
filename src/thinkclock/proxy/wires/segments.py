"""A reply as a row of segments, which Responses calls items and Messages calls blocks."""

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from thinkclock.core.chat import Json, parse_strictly
from thinkclock.models import signed_thinking
from thinkclock.models.protocol import Answer, Thinking
from thinkclock.proxy.wires.base import HttpOutcome, Writer, invalid, server_sent
from thinkclock.proxy.wires.chat import NO_ARGUMENTS, CallSequencer, json_object

_MARK = "thinkclock:"


class Kind(Enum):
    """What a segment holds."""

    THINKING = auto()
    SIGNED = auto()
    """Signed thinking that does not directly follow its own text."""
    TEXT = auto()
    REFUSAL = auto()
    CALL = auto()


@dataclass
class Segment:
    """A stretch of a reply.

    Attributes:
        kind: What it holds.
        index: Its place in the reply.
        pieces: Its text so far; for a call, its arguments.
        signed: The signed thinking that belongs to it.
        call_id: A call's id.
        name: A call's function.
    """

    kind: Kind
    index: int
    pieces: list[str] = field(default_factory=list)
    signed: list[Json] = field(default_factory=list)
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """A call's arguments as data; None if they are no JSON object, or are not one yet."""
        return json_object(self.text or NO_ARGUMENTS)


class SegmentWriter(Writer, ABC):
    """Splits chunks into segments, one open at a time. A subclass says how each is written.

    A whole reply is made from the same segments as a stream, so the two cannot differ.
    """

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._calls: dict[int, Segment] = {}
        self._sequencer = CallSequencer()
        self._has_started = False

    @abstractmethod
    def started(self) -> list[Json]:
        """The events that begin a stream."""

    @abstractmethod
    def opened(self, segment: Segment) -> list[Json]:
        """The events that begin a segment."""

    @abstractmethod
    def grew(self, segment: Segment, piece: str) -> list[Json]:
        """The events that add a piece to a segment."""

    @abstractmethod
    def closed(self, segment: Segment) -> list[Json]:
        """The events that end a segment."""

    @abstractmethod
    def ended(self, outcome: HttpOutcome) -> list[Json]:
        """The events that end the stream."""

    @abstractmethod
    def body(self, outcome: HttpOutcome) -> Json:
        """The whole reply, once all its segments are there."""

    def whole(self, outcome: HttpOutcome) -> Json:
        reply = outcome.answered
        for event in (Thinking(reply.thinking), Answer(reply.answer, fields=reply.fields)):
            self._take(event)
        self._end_calls(outcome)
        return self.body(outcome)

    def chunk(self, event: Thinking | Answer) -> bytes:
        return self.encoded(self._start() + self._take(event))

    def last_chunks(self, outcome: HttpOutcome) -> bytes:
        events = self._start() + self._end_calls(outcome) + self._close()
        return self.encoded(events + self.ended(outcome))

    def encoded(self, events: list[Json]) -> bytes:
        """Events as they are sent."""
        return b"".join(map(server_sent, events))

    def _start(self) -> list[Json]:
        """The events that begin the stream, on the first call only."""
        if self._has_started:
            return []
        self._has_started = True
        return self.started()

    def _take(self, event: Thinking | Answer) -> list[Json]:
        """Add a chunk to the segments, and return the events that this causes."""
        if isinstance(event, Thinking):
            return list(self._add_text(Kind.THINKING, event.text))
        fields = event.fields or {}
        events = [
            *self._add_signed(fields.get(signed_thinking.FIELD) or []),
            *self._add_text(Kind.TEXT, event.text),
            *self._add_text(Kind.REFUSAL, fields.get("refusal") or ""),
        ]
        for delta in self._sequencer.take(fields.get("tool_calls") or ()):
            events += self._add_to_call(delta)
        return events

    def _end_calls(self, outcome: HttpOutcome) -> list[Json]:
        """The events for what is left of the tool calls."""
        deltas = self._sequencer.rest(outcome.answered.finish)
        return [event for delta in deltas for event in self._add_to_call(delta)]

    def _add_text(self, kind: Kind, text: str) -> Iterator[Json]:
        if not text:
            return
        if not self._is_open(kind):
            yield from self._open(Segment(kind, len(self.segments)))
        yield from self._grow(self.segments[-1], text)

    def _add_signed(self, details: list[Json]) -> Iterator[Json]:
        """Attach signed thinking to the open thinking segment, or else open a segment for it."""
        if details and self._is_open(Kind.THINKING):
            self.segments[-1].signed += details
        elif details:
            yield from self._open(Segment(Kind.SIGNED, len(self.segments), signed=list(details)))

    def _add_to_call(self, delta: Json) -> Iterator[Json]:
        function = delta.get("function") or {}
        if delta["index"] not in self._calls:
            name = function.get("name") or ""
            call = Segment(Kind.CALL, len(self.segments), call_id=delta["id"], name=name)
            self._calls[delta["index"]] = call
            yield from self._open(call)
        if function.get("arguments"):
            yield from self._grow(self._calls[delta["index"]], function["arguments"])

    def _is_open(self, kind: Kind) -> bool:
        return bool(self.segments) and self.segments[-1].kind is kind

    def _open(self, segment: Segment) -> list[Json]:
        events = self._close()
        self.segments.append(segment)
        return events + self.opened(segment)

    def _grow(self, segment: Segment, piece: str) -> list[Json]:
        segment.pieces.append(piece)
        return self.grew(segment, piece)

    def _close(self) -> list[Json]:
        return self.closed(self.segments[-1]) if self.segments else []


def seal_envelope(details: Sequence[Json]) -> str:
    """Pack signed thinking into a string that a client echoes. It is encoded, not encrypted."""
    return _MARK + base64.b64encode(json.dumps(details).encode()).decode()


def open_envelope(text: object) -> list[Json] | None:
    """Unpack a string from `seal_envelope`; None if it is not one of ours."""
    if not isinstance(text, str) or not text.startswith(_MARK):
        return None
    try:
        details = parse_strictly(base64.b64decode(text.removeprefix(_MARK)))
    except ValueError:
        details = None
    if not isinstance(details, list) or not all(isinstance(each, dict) for each in details):
        raise invalid("Signed thinking has been changed; send it back as it came.")
    return details
