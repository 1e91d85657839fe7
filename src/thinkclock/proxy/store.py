"""The responses that a later request may continue, or quote an item of, by their ids.

They are kept in memory as JSON text, which is compact and has a known size. A request's ids are
put back as items before it is read, so that no model or wire needs to know of them.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from cachetools import TTLCache
from starlette.types import Message, Send

from thinkclock.core.chat import Json
from thinkclock.formats.serve_config import MIB, ProxySettings
from thinkclock.models.chat_stream import EventReader
from thinkclock.proxy.intake import parsed_body
from thinkclock.proxy.wires.base import Refusal, take, unsupported

MOST_BYTES = 256 * MIB
"""Beyond this, what was used least recently is forgotten."""
MOST_AGE_S = 24 * 3600
_BYTES_AN_ENTRY = 512
"""About what Python and the cache add to an entry's text."""
_LONGEST_SHOWN_ID = 200
_ENDINGS = ("response.completed", "response.incomplete")
_REMEDY = (
    "This proxy keeps a response in the memory of one process, for at most a day, and not at all "
    'under "store": false. Send the whole conversation as "input" instead, with "store": false.'
)


class _Entry(NamedTuple):
    """A response, or one item of its output.

    Attributes:
        items: The JSON of its items, with commas between. A response's begin with its input.
        is_relayed: Whether it was passed on untouched, so that the upstream knows its id too.
        response: The JSON of the response; empty for an item.
    """

    items: bytes
    is_relayed: bool
    response: bytes = b""


class Conversation(NamedTuple):
    """A request, with the items that its ids stand for.

    Attributes:
        body: Its body, whose `input` is whole.
        has_own_ids: Whether any of those ids is known only to the proxy.
    """

    body: Json
    has_own_ids: bool = False


class ResponseStore:
    """Remembers the replies of the Responses API, within limits of size and age.

    Args:
        settings: The proxy's. A conversation is held to the limits of a body.
        now_s: The clock.
    """

    def __init__(
        self, settings: ProxySettings, now_s: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings = settings
        self._entries: TTLCache[tuple[str, str], _Entry] = TTLCache(
            MOST_BYTES, MOST_AGE_S, now_s, _size_of
        )

    def expand(self, body: Json) -> Conversation:
        """Put items in the place of a request's ids. Raises Refusal if one is not known."""
        body = dict(body)
        previous_id = take(body, "previous_response_id", str)
        items = _items_of(body)
        if not previous_id and not any(map(_is_reference, items)):
            return Conversation(body)

        entries = [self._previous(previous_id)] if previous_id else []
        texts = [entry.items for entry in entries]
        if entries:
            items = _without_repeats(items, msgspec.json.decode(entries[0].response)["output"])
        for item in items:
            if _is_reference(item):
                entries.append(self._item(item["id"]))
                texts.append(entries[-1].items)
            else:
                texts.append(msgspec.json.encode(item))

        # Before they are joined, since a small request can refer to a large item many times.
        limit = self._settings.max_body_bytes
        if sum(map(len, texts)) > limit:
            message = f"With its earlier items, the input is past the limit of {limit} bytes."
            raise Refusal(413, "body_too_large", message)
        whole = parsed_body(b'{"input":[%s]}' % b",".join(filter(None, texts)), self._settings)
        return Conversation(body | whole, not all(entry.is_relayed for entry in entries))

    def keeping(self, body: Json, send: Send, *, is_relayed: bool) -> Send:
        """A `send` that keeps the response to an expanded body, unless that says not to.

        It reads what the client is sent, whoever wrote it, and does so first: a client may
        continue a response as soon as it has seen its end.
        """
        if body.get("store") is False:
            return send
        reader = _ResponseReader()

        async def keep_and_send(message: Message) -> None:
            # A relayed reply may be anything, and is passed on all the same.
            with suppress(ValueError, TypeError, AttributeError, LookupError, RecursionError):
                if response := reader.feed(message):
                    self._keep(_items_of(body), response, is_relayed=is_relayed)
            await send(message)

        return keep_and_send

    def retrieve(self, response_id: str) -> bytes:
        """The JSON of a response, as its client got it."""
        return self._response(response_id).response

    def delete(self, response_id: str) -> None:
        """Forget a response and its items. One that has continued it keeps its own copy."""
        entry = self._response(response_id)
        del self._entries["response", response_id]
        for item in msgspec.json.decode(entry.response)["output"]:
            self._entries.pop(("item", item.get("id")), None)
        if entry.is_relayed:
            raise unsupported("the deletion of a relayed response", "delete it upstream too")

    def _keep(self, given: list[Json], response: Json, *, is_relayed: bool) -> None:
        output = response["output"]
        for item in output:
            if "id" in item:
                self._entries["item", item["id"]] = _Entry(msgspec.json.encode(item), is_relayed)
        items = b",".join(map(msgspec.json.encode, [*given, *output]))
        entry = _Entry(items, is_relayed, msgspec.json.encode(response))
        self._entries["response", response["id"]] = entry

    def _response(self, response_id: str) -> _Entry:
        entry = self._entries.get(("response", response_id))
        if entry is None:
            raise Refusal(404, "response_not_found", _not_found("Response", response_id))
        return entry

    def _previous(self, response_id: str) -> _Entry:
        entry = self._entries.get(("response", response_id))
        if entry is None:
            message = _not_found("Previous response", response_id)
            raise Refusal(400, "previous_response_not_found", message, param="previous_response_id")
        return entry

    def _item(self, item_id: str) -> _Entry:
        entry = self._entries.get(("item", item_id))
        if entry is None:
            raise Refusal(404, "item_not_found", _not_found("Item", item_id), param="input")
        return entry


class _ResponseReader:
    """Finds the finished response among the ASGI messages of a reply, whole or streamed."""

    def __init__(self) -> None:
        self._events: EventReader | None = None
        self._whole = bytearray()

    def feed(self, message: Message) -> Json | None:
        """The response, if this message ends it."""
        if message["type"] == "http.response.start":
            if b"text/event-stream" in dict(message["headers"]).get(b"content-type", b""):
                self._events = EventReader()
            return None
        if self._events is not None:
            events = self._events.feed(message["body"])
            return next((each["response"] for each in events if each["type"] in _ENDINGS), None)
        if len(self._whole) <= MOST_BYTES:
            self._whole += message["body"]
        if message.get("more_body"):
            return None
        response: Json = msgspec.json.decode(self._whole)
        return response if response.get("status") in ("completed", "incomplete") else None


def _items_of(body: Json) -> list[Json]:
    """A body's `input` as a list. A text is short for a user's message."""
    given = take(dict(body), "input", str, list) or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _without_repeats(items: list[Json], output: list[Json]) -> list[Json]:
    """New items, less those that repeat the output which they follow, as LiveKit's do.

    A model would read its own words twice, and providers refuse two calls with one id.
    """
    written = set(map(_gist, output)) - {None}
    fresh = []
    for item in items:
        if isinstance(item, dict) and item.get("role") == "user":
            written.clear()  # what follows is of a later turn
        if _gist(item) not in written:
            fresh.append(item)
    return fresh


def _gist(item: object) -> tuple[str, str] | None:
    """What an assistant's call or message is known by, in whichever form it is sent back."""
    match item:
        case {"type": "function_call", "call_id": str(call_id)}:
            return "call", call_id
        case {"role": "assistant", "content": str(text) | [{"text": str(text)}]}:
            return "text", text.strip()
    return None


def _is_reference(item: object) -> bool:
    match item:
        case {"id": str(), **rest}:  # the API lets a reference leave its type out
            return rest.get("type") == "item_reference" or not any(rest.values())
    return False


def _not_found(what: str, missing_id: str) -> str:
    """OpenAI's own words, which clients look for, and then the remedy."""
    return f"{what} with id '{missing_id[:_LONGEST_SHOWN_ID]}' not found. {_REMEDY}"


def _size_of(entry: _Entry) -> int:
    return len(entry.items) + len(entry.response) + _BYTES_AN_ENTRY
