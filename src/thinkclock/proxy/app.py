"""The proxy's app: its routes, and a request's way through them from arrival to last byte."""

import asyncio
import hmac
import math
import re
import uuid
from collections.abc import AsyncIterator, Container, Coroutine, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from thinkclock.core import defaults
from thinkclock.core.chat import MAX_DEPTH, Json, parse_strictly
from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.time import format_duration, parse_duration
from thinkclock.formats.policies import policy_text
from thinkclock.formats.serve_config import MIB, ProxySettings
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.outcome import Slo, Status, parse_calls_left
from thinkclock.proxy.backends import STATUSES, Backend, backend_for
from thinkclock.proxy.telemetry import LogWriter, Metrics
from thinkclock.proxy.wires import WIRES, wire_of
from thinkclock.proxy.wires.base import (
    HttpOutcome,
    Refusal,
    Wire,
    Writer,
    invalid,
    refusal_for,
    take,
)
from thinkclock.proxy.wires.responses import nothing_is_stored

_FORWARDED = {
    "x-request-id": re.compile(r"[!-~][ -~]{0,199}"),
    "traceparent": re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}[!-~]{0,100}"),
    "tracestate": re.compile(r"[!-~][ -~]{0,511}"),
}
"""The headers that go on to the upstream server, if they have these forms."""
_HEADERS = {"deadline": "X-Deadline", "scenario": "X-Scenario", "calls_left": "X-Calls-Left"}
"""Each key of a body's `thinkclock` object, and the header that says the same."""
_TIMEOUT_HEADERS = {
    "x-stainless-read-timeout": 1.0,
    "x-stainless-timeout": 1.0,
    "x-envoy-expected-rq-timeout-ms": 0.001,
}
"""Where the SDKs of OpenAI and Anthropic, and Envoy, say how long they wait; and the unit."""
_SDK_DEFAULT_TIMEOUT_S = 600
"""Those SDKs declare this when their user has set nothing, so it is no deadline."""
_BYTES_A_VALUE = 32
"""A body may hold one JSON value for so many bytes of its limit. Each value takes a microsecond,
in which no other request is served, and real conversations have far fewer."""
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class ProxyApp:
    """The proxy as an ASGI app. `proxy_app` makes one.

    It starts its background work with its lifespan; or, since a mounted app is given none, with
    its first request.

    Attributes:
        backends: Its models.
    """

    def __init__(self, backends: Sequence[Backend], settings: ProxySettings) -> None:
        self.backends = backends
        self._api_key = settings.api_key
        self._handler = Handler(backends, settings)
        self._watching: list[asyncio.Task[None]] | None = None
        self._is_closed = False
        self._is_draining = False
        routes = [
            *(Route(wire.path, self._handler, methods=["POST"]) for wire in WIRES),
            Route("/v1/responses/{rest:path}", self._stored, methods=["GET", "POST", "DELETE"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/policy", self._policy),
            Route("/metrics", self._metrics),
            Route("/health", self._health),
            Route("/ready", self._ready),
        ]
        self._app = Starlette(
            routes=routes,
            exception_handlers={Refusal: _error_response, HTTPException: _error_response},
            lifespan=self.lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._start()
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """Start the check of forcing at once, and at the end close the models and the log."""
        self._start()
        try:
            yield
        finally:
            await self._close()

    def drain(self) -> None:
        """Have /ready fail from now on, so that a load balancer sends no more requests."""
        self._is_draining = True

    def _start(self) -> None:
        """Start each backend's forcing check and policy watcher, on the first call only."""
        if self._is_closed:
            raise InputError("This proxy's lifespan has ended; make another with proxy_app.")
        if self._watching is not None:
            return
        self._watching = []
        for backend in self.backends:
            if not backend.starts_on_demand:
                backend.governor.start()
            if backend.watch is not None:
                watching = backend.watch.run(backend.name, backend.governor)
                self._watching.append(asyncio.create_task(watching))

    async def _close(self) -> None:
        self._is_closed = True
        watching = self._watching or []
        for task in watching:
            task.cancel()
        await asyncio.gather(*watching, return_exceptions=True)
        if self._handler.log is not None:
            self._handler.log.file.close()
        for backend in self.backends:
            await backend.governor.aclose()

    async def _models(self, http: Request) -> Response:
        check_key(http.headers, self._api_key)
        wire = wire_of(http.url.path, http.headers)
        return JSONResponse(wire.model_list([backend.name for backend in self.backends]))

    async def _model(self, http: Request) -> Response:
        check_key(http.headers, self._api_key)
        backend = backend_for(http.path_params["name"], self.backends)
        [model] = wire_of(http.url.path, http.headers).model_list([backend.name])["data"]
        return JSONResponse(model)

    async def _stored(self, http: Request) -> Response:
        """Refuse a request for a stored response, since the proxy stores none."""
        check_key(http.headers, self._api_key)
        raise nothing_is_stored("a request about an earlier response")

    async def _policy(self, http: Request) -> Response:
        """A model's policy with all that has been learnt, as a file that `policy` takes."""
        check_key(http.headers, self._api_key)
        backend = backend_for(http.query_params.get("model"), self.backends)
        policy = backend.governor.learnt_policy()
        # As in /health, a name that a caller chose is shown only to those with the key.
        known = {
            None,
            *policy.scenarios,
            *(each.scenario for each in backend.governor.policy.thresholds),
        }
        if not self._api_key and any(each.scenario not in known for each in policy.thresholds):
            message = "This policy names scenarios, so it needs a key; set THINKCLOCK_API_KEY."
            raise Refusal(403, "key_needed", message)
        return Response(policy_text(policy), media_type="application/json")

    async def _metrics(self, http: Request) -> Response:
        check_key(http.headers, self._api_key)
        return Response(self._handler.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def _health(self, http: Request) -> Response:
        records = {}
        for backend in self.backends:
            # Callers may put private text in a scenario, and this route needs no key.
            named: Container[str] | None = backend.governor.policy.scenarios
            if self._api_key:
                named = None if _has_key(http.headers, self._api_key) else ()
            records[backend.name] = backend.record(named)
        return JSONResponse(_health(self.backends, records, self._handler.log))

    async def _ready(self, _: Request) -> Response:
        return JSONResponse({"ready": not self._is_draining}, 503 if self._is_draining else 200)


def _health(backends: Sequence[Backend], models: dict[str, Json], log: LogWriter | None) -> Json:
    """The whole proxy's state, which is that of its worst model; and then each model's."""
    governors = [backend.governor for backend in backends]
    misses = sum(each.misses for each in governors)
    ran = misses + sum(each.outcomes[Status.ON_TIME] for each in governors)
    causes = [each.promise.broken_by for each in governors]
    whole: Json = {
        "status": max((backend.status for backend in backends), key=STATUSES.index),
        "miss_rate": misses / ran if ran else None,
        "promise_broken_by": next(filter(None, causes), None),
        "drifted": any(each.drifted for each in governors),
        "log_lines_lost": None if log is None else log.file.lost_lines,
    }
    for count in ("refused", "running", "waiting", "upstream_failures"):
        whole[count] = sum(model[count] for model in models.values())
    if len(backends) == 1:
        only = models[backends[0].name]
        whole |= {"estimates": only["estimates"], "tuning": only["tuning"]}
    return whole | {"models": models}


async def _error_response(http: Request, error: Exception) -> Response:
    """Render a Refusal, or Starlette's error for an unknown route, in the client's API format."""
    if not isinstance(error, Refusal):
        error = Refusal(getattr(error, "status_code", 500), "unknown_route", str(error))
    wire = wire_of(http.url.path, http.headers)
    return JSONResponse(wire.error(error), error.status, error.headers)


class Handler:
    """Answers the requests of all three APIs.

    Args:
        backends: The models.
        settings: The proxy's settings.

    Attributes:
        log: The request log, if one is kept.
        metrics: What Prometheus scrapes.
    """

    def __init__(self, backends: Sequence[Backend], settings: ProxySettings) -> None:
        self._backends = backends
        self._settings = settings
        self.log = None
        if settings.log is not None:
            keys = [settings.api_key, *(backend.key for backend in backends)]
            self.log = LogWriter(settings.log, keys, with_bodies=settings.log_bodies)
        self.metrics = Metrics(backends, None if self.log is None else self.log.file)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle a request as raw ASGI, in order to notice a client that leaves before a reply."""
        http = Request(scope, receive)
        wire = next(wire for wire in WIRES if scope["path"].endswith(wire.path))
        forwarded = {
            name: http.headers[name]
            for name, form in _FORWARDED.items()
            if form.fullmatch(http.headers.get(name, ""))
        }
        outcome = HttpOutcome(
            slo=Slo(arrived_s=_now_s()),
            api=wire.name,
            id=forwarded.get("x-request-id") or uuid.uuid4().hex,
            traceparent=forwarded.get("traceparent"),
        )
        try:
            with suppress(ClientDisconnect):
                await self._serve(http, wire, outcome, forwarded, send)
        except Exception as error:  # even a fault of ours gets a reply and a line in the log
            outcome.refusal = refusal_for(error)
            headers = _headers(outcome) | outcome.refusal.headers
            response = JSONResponse(wire.error(outcome.refusal), outcome.refusal.status, headers)
            await response(scope, receive, send)
        finally:
            self._record(outcome)

    async def _serve(
        self,
        http: Request,
        wire: Wire,
        outcome: HttpOutcome,
        forwarded: dict[str, str],
        send: Send,
    ) -> None:
        """Authenticate and parse a request, then send its reply, whole or streamed."""
        check_key(http.headers, self._settings.api_key)
        body = await _read_body(http, self._settings)
        backend = backend_for(take(body, "model", str), self._backends)
        outcome.model = backend.name
        outcome.slo = _take_slo(body, http.headers, backend.deadline_s, outcome.slo.arrived_s)
        if outcome.slo.scenario is not None:
            outcome.scenario_known = outcome.slo.scenario in backend.governor.policy.scenarios
        is_streamed = take(body, "stream", bool)
        if not is_streamed:
            outcome.slo = _or_declared_timeout(outcome.slo, http.headers)
        request, writer = wire.read(body, backend.name)
        outcome.request = replace(request, headers=forwarded)

        if is_streamed:
            replying = _send_stream(backend.governor, outcome, writer, send)
        else:
            replying = _send_whole(backend.governor, outcome, writer, http, send)
        await _unless_client_leaves(replying, http.receive)

    def _record(self, outcome: HttpOutcome) -> None:
        """Add a finished request to the metrics, the upstream's health and the log."""
        if outcome.ended_s is None:
            outcome.ended_s = _now_s()
        self.metrics.count(outcome)
        if outcome.model is not None:
            backend_for(outcome.model, self._backends).health.note(outcome)
        if self.log is not None:
            self.log.add(outcome)


async def _send_whole(
    governor: AsyncGovernor, outcome: HttpOutcome, writer: Writer, http: Request, send: Send
) -> None:
    reply = await governor.answer(outcome)
    # For a client that cannot reach unknown fields of a body.
    headers = _headers(outcome) | {
        "x-thinkclock-budget": str(reply.budget),
        "x-thinkclock-forced": str(reply.forced).lower(),
        "x-thinkclock-stopped-by": reply.stopped_by,
    }
    if reply.time_left_s is not None:
        headers["x-thinkclock-time-left"] = f"{reply.time_left_s:.3f}s"
    await JSONResponse(writer.whole(outcome), headers=headers)(http.scope, http.receive, send)


async def _send_stream(
    governor: AsyncGovernor, outcome: HttpOutcome, writer: Writer, send: Send
) -> None:
    async with aclosing(governor.stream(outcome)) as batches:
        # The status waits for the first token, so that an early failure can still set it.
        batch = await anext(batches, None)
        await send(_stream_start(outcome))
        try:
            while batch:
                body = b"".join(map(writer.chunk, batch))
                await send({"type": "http.response.body", "body": body, "more_body": True})
                batch = await anext(batches, None)
            last_events = writer.last_chunks(outcome)
        except Exception as error:  # the status has been sent, so a failure is an event too
            outcome.refusal = refusal_for(error)
            last_events = writer.failure(outcome.refusal)
    await send({"type": "http.response.body", "body": last_events})


def _stream_start(outcome: HttpOutcome) -> dict[str, Any]:
    """The ASGI message with a stream's status and headers."""
    assert outcome.budget is not None
    headers = _headers(outcome) | {
        "content-type": "text/event-stream",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",  # or nginx holds the chunks back
        "x-thinkclock-budget": str(outcome.budget.value),
    }
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    return {"type": "http.response.start", "status": 200, "headers": raw}


def _headers(outcome: HttpOutcome) -> dict[str, str]:
    """The headers of every reply. OpenAI's and Anthropic's SDKs each read their own id header."""
    headers = {"x-request-id": outcome.id, "request-id": outcome.id}
    if outcome.scenario_known is not None:
        headers["x-thinkclock-scenario-known"] = str(outcome.scenario_known).lower()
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


def _now_s() -> float:
    return asyncio.get_running_loop().time()


def check_key(headers: Mapping[str, str], api_key: str | None) -> None:
    """Refuse a caller without the API key. If no key is set, refuse only browser requests."""
    if not api_key:
        # Loopback is open to any page in the user's browser, which could spend the upstream's key.
        if "origin" in headers:
            raise Refusal(403, "origin_refused", "A web page needs a key; set THINKCLOCK_API_KEY.")
        return
    if not _has_key(headers, api_key):
        message = "Send the proxy's key as a bearer token, or x-api-key."
        raise Refusal(401, "invalid_api_key", message)


def _has_key(headers: Mapping[str, str], api_key: str) -> bool:
    forms = {"authorization": f"Bearer {api_key}", "x-api-key": api_key}
    return any(
        hmac.compare_digest(headers.get(name, "").encode("latin-1"), expected.encode())
        for name, expected in forms.items()
    )


async def _read_body(http: Request, settings: ProxySettings) -> Json:
    """A request's body, as a JSON object that can be sent on upstream."""
    try:
        content = await _receive(http, settings)
    except TimeoutError:
        silence = format_duration(settings.client_timeout_s)
        raise Refusal(408, "request_timeout", f"The body stopped coming for {silence}.") from None
    most_values = max(settings.max_body_bytes, defaults.MAX_BODY_MIB * MIB) // _BYTES_A_VALUE
    if _has_more_values(content, most_values):
        raise Refusal(413, "body_too_large", f"The body has over {most_values:,} JSON values.")
    try:
        body = parse_strictly(content)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise invalid(f"The body must be a JSON object in UTF-8, at most {MAX_DEPTH} levels deep.")
    return body


def _has_more_values(content: bytes, most: int) -> bool:
    """Whether a JSON text has too many values, which is far quicker to count than to parse."""
    if len(content) <= most:
        return False
    structure = _JSON_STRING.sub(b"", content, count=2 * most)  # a key and a text for each
    return sum(map(structure.count, (b",", b"[", b"{"))) > most


def _take_slo(
    body: Json, headers: Mapping[str, str], default_deadline_s: float, arrived_s: float
) -> Slo:
    """Read a request's SLO from its body or else its headers, and remove it from the body."""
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
    return Slo(
        arrived_s=arrived_s, deadline_s=deadline_s, scenario=scenario or None, calls_left=calls_left
    )


def _or_declared_timeout(slo: Slo, headers: Mapping[str, str]) -> Slo:
    """An SLO; if it has no deadline, with the shortest timeout that its client has declared.

    This is for whole replies. In a stream, an SDK's timeout starts anew with each chunk.
    """
    timeouts_s = []
    for name, unit_s in _TIMEOUT_HEADERS.items():
        with suppress(ValueError):  # these headers are others', who may write anything
            timeouts_s.append(float(headers.get(name, "")) * unit_s)
    chosen_s = [each for each in timeouts_s if 0 < each < _SDK_DEFAULT_TIMEOUT_S]
    if slo.deadline_s < math.inf or not chosen_s:
        return slo
    return replace(slo, deadline_s=min(chosen_s), calls_left=1, is_timeout=True)


async def _receive(http: Request, settings: ProxySettings) -> bytes:
    """Read the body, with a size limit and an idle timeout between its chunks."""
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
    """A header's value decoded as UTF-8, which clients send. Starlette decodes it as Latin-1."""
    text = headers.get(name)
    if text is None:
        return None
    return text.encode("latin-1").decode(errors="replace")
