"""The one handler behind every API: from a request's arrival to its last byte."""

import asyncio
import hmac
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from thinkclock.core.chat import MAX_DEPTH, Json, Request, parse_strictly
from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.time import format_duration, parse_duration
from thinkclock.govern.latency import Lesson
from thinkclock.govern.outcome import Terms, parse_calls_left
from thinkclock.models.protocol import Answer, ModelError, Thinking
from thinkclock.proxy.account import Account
from thinkclock.proxy.backends import Backend, backend_for
from thinkclock.proxy.exchange import Exchange
from thinkclock.proxy.recorder import Recorder
from thinkclock.proxy.settings import ProxySettings
from thinkclock.proxy.wires.base import Refusal, Wire, Writer, invalid, refusal_for, take
from thinkclock.thinking.loop import Listener

_HEADERS = {"deadline": "X-Deadline", "scenario": "X-Scenario", "calls_left": "X-Calls-Left"}
"""Each key of a body's `thinkclock` object, and the header that says the same."""


class Handler:
    """One API's route, as a bare ASGI app: it has to notice a client that leaves before any reply.

    Args:
        wire: How that API's requests are read, and its replies written.
        backends: The models.
        settings: The proxy's settings.
        recorder: Is told of each request when it has ended.
    """

    def __init__(
        self, wire: Wire, backends: Sequence[Backend], settings: ProxySettings, recorder: Recorder
    ) -> None:
        self._wire = wire
        self._backends = backends
        self._settings = settings
        self._recorder = recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        exchange = Exchange.begin(self._wire.name, http.headers, _now_s())
        try:
            with suppress(ClientDisconnect):
                await self._serve(http, exchange, send)
        except Exception as error:  # even a fault of ours gets a reply and a line in the log
            refusal = refusal_for(error)
            exchange.refusal = refusal
            headers = _headers(exchange) | refusal.headers
            response = JSONResponse(self._wire.error(refusal), refusal.status, headers)
            await response(scope, receive, send)
        finally:
            if exchange.ended_s is None:
                exchange.ended_s = _now_s()
            self._recorder.record(exchange)

    async def _serve(self, http: HttpRequest, exchange: Exchange, send: Send) -> None:
        check_key(http.headers, self._settings.api_key)
        body = await read_body(http, self._settings)
        backend = backend_for(take(body, "model", str), self._backends)
        exchange.backend = backend
        terms = take_terms(body, http.headers, backend.deadline_s, exchange.arrived_s)
        exchange.terms = terms
        if terms.scenario is not None:
            exchange.scenario_known = terms.scenario in backend.governor.policy.scenarios
        is_streamed = take(body, "stream", bool)
        request, writer = self._wire.read(body, backend.name)
        exchange.request = replace(request, headers=exchange.forwarded)

        call = _Call(exchange, backend, exchange.request, terms, writer)
        replying = call.stream(send) if is_streamed else call.send_whole(http, send)
        await _unless_client_leaves(replying, http.receive)


class _Call:
    """Has the governor answer a request that has been read, and sends the reply."""

    def __init__(
        self, exchange: Exchange, backend: Backend, request: Request, terms: Terms, writer: Writer
    ) -> None:
        self._exchange = exchange
        self._governor = backend.governor
        self._request = request
        self._terms = terms
        self._writer = writer

    async def send_whole(self, http: HttpRequest, send: Send) -> None:
        account = await self._answer(listener=None)
        headers = _headers(self._exchange) | account.headers()
        response = JSONResponse(self._writer.whole(account), headers=headers)
        await response(http.scope, http.receive, send)

    async def stream(self, send: Send) -> None:
        """Send a reply in chunks. They are queued, so a slow client holds no slot of the model."""
        chunks: asyncio.Queue[bytes] = asyncio.Queue()

        def enqueue(event: Thinking | Answer) -> None:
            chunks.put_nowait(self._writer.chunk(event))

        answering = asyncio.create_task(self._answer(enqueue))
        answering.add_done_callback(lambda _: chunks.put_nowait(b""))  # wakes the sender
        try:
            # The status waits for the first token, so that an early failure can still set it.
            unsent = await _all_waiting(chunks)
            if self._exchange.first_token_s is None:
                answering.result()
            await send(self._stream_start())
            while not answering.done():
                await send({"type": "http.response.body", "body": unsent, "more_body": True})
                unsent = await _all_waiting(chunks)
            unsent += _take_waiting(chunks) + self._stream_end(answering)
            await send({"type": "http.response.body", "body": unsent})
        finally:
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)

    async def _answer(self, listener: Listener | None) -> Account:
        """Queue the request and answer it, noting each step in its exchange."""
        exchange = self._exchange

        def on_chunk(chunk: Thinking | Answer) -> None:
            if exchange.first_token_s is None:
                exchange.first_token_s = _now_s()
            if exchange.first_answer_s is None and isinstance(chunk, Answer):
                exchange.first_answer_s = _now_s()
            if listener is not None:
                listener(chunk)

        def on_lesson(lesson: Lesson) -> None:
            exchange.lesson = lesson

        try:
            async with self._governor.admit(self._request, self._terms) as admission:
                exchange.admission = admission
                exchange.admitted_s = _now_s()
                exchange.reply = await self._governor.answer(admission, on_chunk, on_lesson)
        except ModelError as error:
            exchange.upstream_error = error
            raise
        finally:
            exchange.ended_s = _now_s()
        return Account(self._request, exchange.reply, exchange.scenario_known)

    def _stream_start(self) -> dict[str, Any]:
        """The ASGI message with a stream's status and headers."""
        assert self._exchange.admission is not None
        headers = _headers(self._exchange) | {
            "content-type": "text/event-stream",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # or nginx holds the chunks back
            "x-thinkclock-budget": str(self._exchange.admission.budget.value),
        }
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        return {"type": "http.response.start", "status": 200, "headers": raw}

    def _stream_end(self, answered: asyncio.Task[Account]) -> bytes:
        """A stream's last events. Its status has been sent, so a failure is an event too."""
        try:
            return self._writer.last_chunks(answered.result())
        except Exception as error:
            self._exchange.refusal = refusal_for(error)
            return self._writer.failure(self._exchange.refusal)


def _headers(exchange: Exchange) -> dict[str, str]:
    """Those of every reply. OpenAI's SDK reads the first name for the id, Anthropic's the other."""
    headers = {"x-request-id": exchange.id, "request-id": exchange.id}
    if exchange.scenario_known is not None:
        headers["x-thinkclock-scenario-known"] = str(exchange.scenario_known).lower()
    return headers


async def _unless_client_leaves(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run the work, but cancel it, and so the upstream call, if the client hangs up."""
    working = asyncio.create_task(work)
    # Once the body is read, the only thing left to receive is that the client has gone.
    client_gone = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, client_gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        client_gone.cancel()
        working.cancel()
        await asyncio.wait([working])
    if not working.cancelled():
        working.result()  # raises what the work raised


async def _all_waiting(chunks: asyncio.Queue[bytes]) -> bytes:
    """The next chunk and any behind it, so that a backlog goes out in one write."""
    first = await chunks.get()
    return first + _take_waiting(chunks)


def _take_waiting(chunks: asyncio.Queue[bytes]) -> bytes:
    return b"".join(chunks.get_nowait() for _ in range(chunks.qsize()))


def _now_s() -> float:
    return asyncio.get_running_loop().time()


def check_key(headers: Mapping[str, str], api_key: str | None) -> None:
    """Let in only callers with the key; with no key, all but web pages."""
    if not api_key:
        # Loopback is open to any page in the user's browser, which could spend the upstream's key.
        if "origin" in headers:
            raise Refusal(403, "origin_refused", "A web page needs a key; set THINKCLOCK_API_KEY.")
        return
    for name, expected in (("authorization", f"Bearer {api_key}"), ("x-api-key", api_key)):
        if hmac.compare_digest(headers.get(name, "").encode("latin-1"), expected.encode()):
            return
    raise Refusal(401, "invalid_api_key", "Send the proxy's key as a bearer token, or x-api-key.")


async def read_body(http: HttpRequest, settings: ProxySettings) -> Json:
    """A request's body, as a JSON object that can be sent on upstream."""
    try:
        content = await _receive(http, settings)
    except TimeoutError:
        silence = format_duration(settings.client_timeout_s)
        raise Refusal(408, "request_timeout", f"The body stopped coming for {silence}.") from None
    try:
        body = parse_strictly(content)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise invalid(f"The body must be a JSON object in UTF-8, at most {MAX_DEPTH} levels deep.")
    return body


def take_terms(
    body: Json, headers: Mapping[str, str], default_deadline_s: float, arrived_s: float
) -> Terms:
    """A request's deadline, from its body or else its headers. The body loses that part."""
    # A client that wraps it for LiteLLM's sake may also call the proxy directly.
    wrapper = body.get("extra_body")
    if isinstance(wrapper, dict) and "thinkclock" in wrapper:
        body.setdefault("thinkclock", wrapper.pop("thinkclock"))
        if not wrapper:
            del body["extra_body"]
    ours = take(body, "thinkclock", dict) or {}
    for name in ours.keys() - _HEADERS.keys():
        raise invalid(
            f'"thinkclock" has no key {quoted(name)}; use {listed(_HEADERS)}.'
            + suggestion(name, _HEADERS)
        )

    def given(name: str) -> tuple[object, str]:
        """A value, or None; and where it was given, for an error."""
        if ours.get(name) is not None:
            return ours[name], f"thinkclock.{name}"
        return _header(headers, _HEADERS[name]), _HEADERS[name]

    scenario, where = given("scenario")
    if not isinstance(scenario, str | None):
        raise invalid(f"{where} must be a text.")
    deadline_s = default_deadline_s
    calls_left = 1
    try:
        written, where = given("deadline")
        if written is not None:
            deadline_s = parse_duration(str(written), where)
        written, where = given("calls_left")
        if written is not None:
            calls_left = parse_calls_left(written, where)
    except InputError as error:
        raise Refusal(400, "invalid_deadline", str(error)) from None
    return Terms(
        arrived_s=arrived_s, deadline_s=deadline_s, scenario=scenario or None, calls_left=calls_left
    )


async def _receive(http: HttpRequest, settings: ProxySettings) -> bytes:
    """The body's bytes, refused as soon as they are known to be too many."""
    limit = settings.max_body_bytes
    too_large = Refusal(413, "body_too_large", f"The body is past the limit of {limit} bytes.")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async with asyncio.timeout(settings.client_timeout_s) as patience:
        async for chunk in http.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
            patience.reschedule(asyncio.get_running_loop().time() + settings.client_timeout_s)
    return bytes(body)


def _header(headers: Mapping[str, str], name: str) -> str | None:
    """Starlette reads headers as Latin-1, but clients write UTF-8."""
    text = headers.get(name)
    if text is None:
        return None
    return text.encode("latin-1").decode(errors="replace")
