"""Passing a request through untouched, for the control and under shadow.

The upstream gets the caller's bytes, and the caller gets the upstream's. A copy of the reply is
read on the side, for the log. Each API's events are first put as Chat Completions chunks, so that
one reader serves all three.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus

from aiohttp import ClientResponse
from starlette.requests import Request
from starlette.types import Send

from thinkclock.core.chat import Json
from thinkclock.core.reply import End
from thinkclock.core.time import loop_time_s
from thinkclock.govern.shadow import untouched_reply
from thinkclock.models.chat_stream import ChunkReader, EventReader, HasServer
from thinkclock.models.protocol import Call, ModelError, ended_early
from thinkclock.models.usage import updated_counts, usage_of_message, usage_of_response
from thinkclock.proxy.wires.base import HttpOutcome, Wire, json_bytes, refusal_for
from thinkclock.proxy.wires.native import without_envelopes
from thinkclock.thinking.calls import Transcript

_OF_THE_CONNECTION = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("content-length", "content-encoding", "accept-encoding", "proxy-authorization"),
}
_NOT_SENT_ON = _OF_THE_CONNECTION | {
    *("host", "content-type", "cookie", "authorization", "x-api-key", "api-key"),
    *("openai-organization", "openai-project"),
}
"""A caller's credentials are for the proxy, which sends the upstream its own."""
_NOT_SENT_BACK = _OF_THE_CONNECTION | {"date", "server", "set-cookie"}
_ENVELOPE = b'"thinkclock:'
_NO_SUCH_ROUTE = (404, 405, 501)
_MOST_READ_BYTES = 16 * 1024**2
"""A longer whole reply is passed on, but not read."""
_COUNTS = (
    *("prompt_tokens", "cached_tokens", "cache_write_tokens", "long_cache_write_tokens"),
    *("thinking_tokens", "output_tokens"),
)
_UNREADABLE = (ValueError, TypeError, AttributeError, LookupError, RecursionError)
"""What a reply that is not as its API defines may raise. It is passed on all the same."""


class Relay:
    """Passes requests to one model's server.

    Args:
        model: The model, which knows its server.
    """

    def __init__(self, model: HasServer) -> None:
        self._model = model
        self._known_apis = set(model.apis[:1])

    async def pass_on(
        self,
        http: Request,
        content: bytes,
        wire: Wire,
        outcome: HttpOutcome,
        headers: Mapping[str, str],
        send: Send,
    ) -> bool:
        """Send a request on, and its reply back. False if the server does not speak its API.

        Args:
            http: The request.
            content: Its body.
            wire: Its API.
            outcome: Gets what the reply shows.
            headers: The proxy's own, to add to the reply.
            send: Sends to the caller.
        """
        if wire.name not in self._model.apis:
            return False
        if _ENVELOPE in content and getattr(self._model, "native_api", None) == wire.name:
            # An earlier turn was governed, and the provider would refuse our signature on it.
            content = json_bytes(without_envelopes(wire, json.loads(content)))
        client = self._model.client
        url = client.url_of(wire.path.removeprefix("/v1"))
        if http.url.query:
            url += ("&" if "?" in url else "?") + http.url.query
        theirs = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in http.headers.raw
            if name.decode() not in _NOT_SENT_ON
        ]
        outcome.admitted_s = loop_time_s()
        try:
            with client.as_model_errors():
                async with await client.send(url, content, theirs) as response:
                    if response.status in _NO_SUCH_ROUTE and wire.name not in self._known_apis:
                        return False
                    if response.status < HTTPStatus.MULTIPLE_CHOICES:
                        self._known_apis.add(wire.name)
                        await self._pass_reply(response, ReplyWatcher(wire, outcome), headers, send)
                    else:
                        await self._pass_error(response, outcome, headers, send)
        except ModelError as error:
            outcome.error = error
            raise
        return True

    async def _pass_error(
        self, response: ClientResponse, outcome: HttpOutcome, headers: Mapping[str, str], send: Send
    ) -> None:
        """Pass on an error, unless it is about the proxy's own key, which it may quote."""
        refused = await self._model.client.refusal(response)
        if refused.error.denied:
            raise refused
        outcome.error = refused.error
        outcome.refusal = refusal_for(refused.error)
        outcome.refusal.status = response.status
        await send(_start_of(response, headers))
        body = self._model.client.without_key(refused.text.encode())
        await send({"type": "http.response.body", "body": body})

    async def _pass_reply(
        self,
        response: ClientResponse,
        watcher: "ReplyWatcher",
        headers: Mapping[str, str],
        send: Send,
    ) -> None:
        is_stream = response.content_type == "text/event-stream"
        await send(_start_of(response, headers))
        watcher.outcome.has_begun_reply = True
        async for received in response.content.iter_any():
            body = self._model.client.without_key(received)  # an error amid a stream may quote it
            await send({"type": "http.response.body", "body": body, "more_body": True})
            watcher.feed(received, is_stream=is_stream)
        watcher.end()
        await send({"type": "http.response.body", "body": b""})


def _start_of(response: ClientResponse, ours: Mapping[str, str]) -> Json:
    """The ASGI message with an upstream reply's status and headers, and our own."""
    left_out = _NOT_SENT_BACK | ours.keys()
    headers = [(name.lower(), value) for name, value in response.raw_headers]
    headers = [(name, value) for name, value in headers if name.decode() not in left_out]
    headers += [(name.encode(), value.encode()) for name, value in ours.items()]
    return {"type": "http.response.start", "status": response.status, "headers": headers}


class ReplyWatcher:
    """Reads a copy of a reply into its request's outcome: its id, its tokens and its times."""

    def __init__(self, wire: Wire, outcome: HttpOutcome) -> None:
        self.outcome = outcome
        self._as_chunks = _AS_CHUNKS[wire.name]
        self._events = EventReader()
        self._whole = bytearray()
        self._reader = ChunkReader("", stoppable=False, needs_finish_reason=False)
        self._usage: Json = {}
        self._transcript = Transcript(Call(outcome.request))
        outcome.calls.transcripts.append(self._transcript)

    def feed(self, received: bytes, *, is_stream: bool) -> None:
        """Take in the reply's next bytes."""
        if not is_stream:
            if len(self._whole) <= _MOST_READ_BYTES:
                self._whole += received
            return
        with suppress(*_UNREADABLE):
            for event in self._events.feed(received):
                self._read(event)
        if self._transcript.first_token_s is not None:
            self.outcome.first_token_s = self.outcome.first_token_s or loop_time_s()
        if self._transcript.answering:
            self.outcome.first_answer_s = self.outcome.first_answer_s or loop_time_s()
        if self._is_finished:
            self._settle()  # a client may hang up as soon as it has read this

    def end(self) -> None:
        """Say that the body has ended. A reply that is not whole by now is the server's failure."""
        is_too_long = len(self._whole) > _MOST_READ_BYTES
        if self._whole and not is_too_long:
            with suppress(*_UNREADABLE):
                self._read(json.loads(self._whole))
        if self._is_finished or is_too_long:
            self._settle()
        elif self.outcome.error is None:
            self.outcome.error = ended_early()

    @property
    def _is_finished(self) -> bool:
        return self._events.is_done or self._reader.has_finished

    def _settle(self) -> None:
        """Give the outcome its reply. More may yet follow, such as the usage."""
        outcome = self.outcome
        outcome.ended_s = loop_time_s()
        end = End()
        with suppress(*_UNREADABLE):
            counted = self._reader.so_far()
            counts = [getattr(counted, name) for name in _COUNTS]
            if all(each is None or type(each) is int for each in counts):
                end = counted
        self._transcript.add(end, self._elapsed_s)
        if outcome.error is None:
            outcome.reply = untouched_reply(outcome)

    def _read(self, event: Json) -> None:
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            self.outcome.error = ModelError("The server gave an error amid its reply.")
        for chunk in self._as_chunks(event):
            if self.outcome.reply_id is None and isinstance(chunk.get("id"), str):
                self.outcome.reply_id = chunk["id"]
            if "counts" in chunk:
                self._usage = updated_counts(self._usage, chunk["counts"])
            if self._usage and any(choice["finish_reason"] for choice in chunk["choices"]):
                chunk["usage"] = usage_of_message(self._usage)
            for each in self._reader.read(chunk):
                self._transcript.add(each, self._elapsed_s)

    @property
    def _elapsed_s(self) -> float:
        assert self.outcome.admitted_s is not None
        return loop_time_s() - self.outcome.admitted_s


def _chunk(field: str, text: str) -> Json:
    """A chunk of `reasoning` or of `content`. A tool's arguments count as the latter."""
    return {"choices": [{"delta": {field: text}, "finish_reason": None}]}


def _from_chat(event: Json) -> Iterator[Json]:
    choices = event.get("choices") or []
    if choices and "message" in choices[0]:  # a whole reply
        event = event | {"choices": [choices[0] | {"delta": choices[0]["message"]}]}
    yield event


def _from_responses(event: Json) -> Iterator[Json]:
    kind = event.get("type", "")
    if kind.endswith(".delta") and isinstance(event.get("delta"), str):
        yield _chunk("reasoning" if "reasoning" in kind else "content", event["delta"])
    response = event.get("response") or {}
    if event.get("object") == "response":  # a whole reply
        response = event
        for item in event.get("output") or ():
            parts = item.get("content") or item.get("summary") or ()
            text = "".join(part.get("text", "") for part in parts) or item.get("arguments", "")
            yield _chunk("reasoning" if item.get("type") == "reasoning" else "content", text)
    chunk = {"id": response.get("id"), "model": response.get("model")}
    if usage := response.get("usage"):
        finish = "length" if response.get("status") == "incomplete" else "stop"
        chunk["choices"] = [{"finish_reason": finish}]
        chunk["usage"] = usage_of_response(usage)
    yield chunk


def _from_messages(event: Json) -> Iterator[Json]:
    message = event.get("message") or event
    delta = event.get("delta") or {}
    for block in [*(message.get("content") or ()), delta]:
        if block.get("thinking"):
            yield _chunk("reasoning", block["thinking"])
        elif text := block.get("text") or block.get("partial_json"):
            yield _chunk("content", text)
        elif "input" in block:
            yield _chunk("content", json.dumps(block["input"]))
    stop_reason = message.get("stop_reason") or delta.get("stop_reason")
    finish = stop_reason and ("length" if stop_reason == "max_tokens" else "stop")
    yield {
        "id": message.get("id"),
        "model": message.get("model"),
        "counts": message.get("usage"),
        "choices": [{"finish_reason": finish}],
    }


_AS_CHUNKS: dict[str, Callable[[Json], Iterator[Json]]] = {
    "chat": _from_chat,
    "responses": _from_responses,
    "messages": _from_messages,
}
