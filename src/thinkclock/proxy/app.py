"""The proxy's app: its routes, and a request's way through them from arrival to last byte."""

import asyncio
import logging
import os
import re
import sys
import uuid
from collections.abc import AsyncIterator, Container, Coroutine, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from thinkclock.core.chat import Json
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.records import Arm
from thinkclock.core.time import loop_time_s
from thinkclock.formats.policies import policy_text
from thinkclock.formats.serve_config import ProxySettings
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.outcome import Slo, Status
from thinkclock.models.chat_stream import HasServer
from thinkclock.models.protocol import ModelError
from thinkclock.proxy import feedback
from thinkclock.proxy.backends import (
    DEGRADED,
    OK,
    STATUSES,
    Backend,
    ConfigWatch,
    backend_for,
    session_of,
)
from thinkclock.proxy.intake import (
    check_key,
    has_key,
    or_declared_timeout,
    parsed_body,
    receive_body,
    take_slo,
)
from thinkclock.proxy.store import Conversation, ResponseStore
from thinkclock.proxy.telemetry import LogWriter, Metrics
from thinkclock.proxy.wires import WIRES, wire_of
from thinkclock.proxy.wires.base import (
    HttpOutcome,
    Refusal,
    Wire,
    Writer,
    estimated_prompt_tokens,
    json_bytes,
    refusal_for,
    take,
    unsupported,
)
from thinkclock.proxy.wires.messages import Messages
from thinkclock.proxy.wires.native import without_envelopes
from thinkclock.proxy.wires.responses import Responses

if TYPE_CHECKING:
    from thinkclock.proxy.tracing import Tracer

Result = TypeVar("Result")

_FORWARDED = {
    "x-request-id": re.compile(r"[!-~][ -~]{0,199}"),
    "traceparent": re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}[!-~]{0,100}"),
    "tracestate": re.compile(r"[!-~][ -~]{0,511}"),
}
"""The headers that go on to the upstream server, if they have these forms."""
_ANTHROPIC_HEADERS = ("anthropic-version", "anthropic-beta")
_COUNTING_S = 5.0
"""How long a server gets to count a prompt's tokens, before they are estimated."""

_log = logging.getLogger("thinkclock")


class ProxyApp:
    """The proxy as an ASGI app. `proxy_app` makes one.

    It starts its background work with its lifespan; or, since a mounted app is given none, with
    its first request.

    Attributes:
        backends: Its models.
    """

    def __init__(
        self,
        backends: Sequence[Backend],
        settings: ProxySettings,
        config: ConfigWatch | None = None,
    ) -> None:
        self.backends = backends
        self._config = config
        self._api_key = settings.api_key
        self._handler = Handler(backends, settings)
        self._watching: list[asyncio.Task[None]] | None = None
        self._is_closed = False
        self._is_draining = False
        routes = [
            *(Route(wire.path, self._handler, methods=["POST"]) for wire in WIRES),
            Route("/v1/responses/{rest:path}", self._stored, methods=["GET", "POST", "DELETE"]),
            Route("/v1/messages/count_tokens", self._handler.count_tokens, methods=["POST"]),
            Route("/v1/feedback", self._handler.take_feedback, methods=["POST"]),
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
                self._watching.append(asyncio.create_task(backend.watch.run(backend.reload_policy)))
        if self._config is not None:
            watching = self._config.file.run(partial(self._config.reload, self.backends))
            self._watching.append(asyncio.create_task(watching))

    async def _close(self) -> None:
        self._is_closed = True
        watching = self._watching or []
        for task in watching:
            task.cancel()
        await asyncio.gather(*watching, return_exceptions=True)
        if self._handler.log is not None:
            self._handler.log.file.close()
        if self._handler.tracer is not None:
            await asyncio.to_thread(self._handler.tracer.flush)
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
        """GET or DELETE a stored response. The API's other routes under that path are refused."""
        check_key(http.headers, self._api_key)
        response_id = http.path_params["rest"]
        if http.method == "POST" or "/" in response_id or http.query_params.get("stream") == "true":
            what = f"{http.method} {quoted(f'/v1/responses/{response_id}')}"
            raise unsupported(what, "a stored response can be continued, read whole or deleted")
        if http.method == "DELETE":
            self._handler.store.delete(response_id)
            return JSONResponse({"id": response_id, "object": "response", "deleted": True})
        return Response(self._handler.store.retrieve(response_id), media_type="application/json")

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
                named = None if has_key(http.headers, self._api_key) else ()
            records[backend.name] = backend.record(named)
        health = _health(self.backends, records, self._handler.log)
        health["config"] = None if self._config is None else self._config.file.record()
        if self._config is not None and self._config.file.is_broken and health["status"] == OK:
            health["status"] = DEGRADED
        return JSONResponse(health)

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
        "stale": next(filter(None, (each.staleness.cause for each in governors)), None),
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
        store: The responses that later requests may refer to.
        tracer: What records spans, if anything does.
    """

    def __init__(self, backends: Sequence[Backend], settings: ProxySettings) -> None:
        self._backends = backends
        self._settings = settings
        self.log = None
        if settings.log is not None:
            keys = [settings.api_key, *(each.spec.key for each in backends if each.spec)]
            self.log = LogWriter(settings.log, keys, with_bodies=settings.log_bodies)
        self.metrics = Metrics(
            backends, None if self.log is None else self.log.file, settings.prices
        )
        self.store = ResponseStore(settings)
        self.tracer = _tracer()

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
            slo=Slo(arrived_s=loop_time_s()),
            api=wire.name,
            id=forwarded.get("x-request-id") or uuid.uuid4().hex,
            traceparent=forwarded.get("traceparent"),
        )
        try:
            with suppress(ClientDisconnect):
                await self._serve(http, wire, outcome, forwarded, send)
        except Exception as error:  # even a fault of ours gets a reply and a line in the log
            outcome.refusal = refusal_for(error)
            if outcome.has_begun_reply:
                return  # the caller's connection breaks off, as the upstream's did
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
        content = await receive_body(http, self._settings.max_body_bytes, self._settings)
        body = parsed_body(content, self._settings)
        backend = backend_for(take(dict(body), "model", str), self._backends)
        self._take_terms(body, http.headers, backend, outcome)
        if outcome.arm is not Arm.GOVERNED:
            is_relayed = await self._relay(http, content, body, wire, backend, outcome, send)
            if is_relayed:
                return

        if isinstance(wire, Responses):
            outcome.previous_response_id = body.get("previous_response_id")
            body = self.store.expand(body).body
            send = self.store.keeping(body, send, is_relayed=False)
        request, writer = backend.read(wire, body, http.headers)
        is_for_claude = backend.native_api == "messages"
        if is_for_claude and request.original is None and "anthropic-beta" in http.headers:
            forwarded = forwarded | {"anthropic-beta": http.headers["anthropic-beta"]}
        outcome.request = replace(request, headers=forwarded)
        if request.original is None:
            headers = {"anthropic-beta"} & set(http.headers) - set(forwarded)
            outcome.left_out = sorted(wire.left_out(body, backend.name) | headers)
        outcome.reply_id = writer.id
        governor = backend.governor if outcome.arm is Arm.GOVERNED else backend.passive_governor
        if body.get("stream"):
            replying = _send_stream(governor, outcome, writer, send)
        else:
            replying = _send_whole(governor, outcome, writer, http, send)
        await _unless_client_leaves(replying, http.receive)

    async def _relay(
        self,
        http: Request,
        content: bytes,
        body: Json,
        wire: Wire,
        backend: Backend,
        outcome: HttpOutcome,
        send: Send,
    ) -> bool:
        """Pass an ungoverned request on. False if its server does not speak its API."""
        if backend.relay is None:
            return False
        conversation = Conversation(body)
        if isinstance(wire, Responses):
            with suppress(Refusal):  # an id that is not known here may be the server's own
                conversation = self.store.expand(body)
                send = self.store.keeping(conversation.body, send, is_relayed=True)

        # Only our own object and ids are taken out, and the model given the server's name for it.
        model = {"model": backend.governor.model.name}
        if conversation.has_own_ids:
            content = json_bytes(conversation.body | model)
        elif b'"thinkclock"' in content or body.get("model") != model["model"]:
            content = json_bytes(body | model)
        try:
            relaying = backend.relay.pass_on(http, content, wire, outcome, _headers(outcome), send)
            speaks_api = await _unless_client_leaves(relaying, http.receive)
            return speaks_api is not False  # with None, the caller has left
        finally:
            with suppress(Refusal):  # for the log; the server is the judge of this request
                outcome.request, _ = backend.read(wire, conversation.body, http.headers)

    def _take_terms(
        self, body: Json, headers: Mapping[str, str], backend: Backend, outcome: HttpOutcome
    ) -> None:
        """Settle a request's model, arm and deadline, and take our own object out of its body."""
        governor = backend.governor
        outcome.model = backend.name
        outcome.policy = governor.policy_hash
        outcome.session = session_of(body, headers)
        outcome.arm = backend.rollout.arm_of(outcome.session)
        outcome.share = 0.0 if backend.rollout.shadow else backend.rollout.share
        outcome.slo = take_slo(body, headers, backend.deadline_s, outcome.slo.arrived_s)
        if outcome.slo.scenario is not None:
            outcome.scenario_known = outcome.slo.scenario in governor.policy.scenarios
        if not take(dict(body), "stream", bool):
            outcome.slo = or_declared_timeout(outcome.slo, headers)
        outcome.slo = governor.under_policy(outcome.slo)

    async def count_tokens(self, http: Request) -> Response:
        """POST /v1/messages/count_tokens: the server's own count, or else an estimate."""
        check_key(http.headers, self._settings.api_key)
        content = await receive_body(http, self._settings.max_body_bytes, self._settings)
        body = parsed_body(content, self._settings)
        backend = backend_for(take(dict(body), "model", str), self._backends)
        body.pop("thinkclock", None)
        tokens = await _counted_by_server(backend, body, http.headers)
        facts = {"usage_estimated": tokens is None}
        if tokens is None:
            request, _ = backend.read(Messages(), body, http.headers)
            tokens = estimated_prompt_tokens(request)
        return JSONResponse({"input_tokens": tokens, "thinkclock": facts})

    async def take_feedback(self, http: Request) -> Response:
        """POST /v1/feedback."""
        check_key(http.headers, self._settings.api_key)
        content = await receive_body(http, feedback.MOST_BYTES, self._settings)
        line = feedback.feedback_in(parsed_body(content, self._settings))
        if self.log is None:
            raise Refusal(409, "no_log", "Feedback goes into the log; start the proxy with one.")
        self.log.add_feedback(line)
        self.metrics.count_feedback(line)
        return JSONResponse({"id": line.id, "recorded": True})

    def _record(self, outcome: HttpOutcome) -> None:
        """Add a finished request to the upstream's health, the metrics, the log and any trace."""
        if outcome.ended_s is None:
            outcome.ended_s = loop_time_s()
        if outcome.model is not None:
            backend = backend_for(outcome.model, self._backends)
            backend.note(outcome)
            if self.tracer is not None:
                self.tracer.record(outcome, backend)
        self.metrics.count(outcome)
        if self.log is not None:
            self.log.add(outcome)


async def _counted_by_server(
    backend: Backend, body: Json, headers: Mapping[str, str]
) -> int | None:
    """The tokens of a Messages request, if its model's server counts them."""
    model = backend.governor.model
    if not isinstance(model, HasServer) or Messages.name not in model.apis:
        return None
    url = f"{model.client.base_url}/messages/count_tokens"
    body = without_envelopes(Messages(), body) | {"model": model.name}
    passed_on = {name: headers[name] for name in _ANTHROPIC_HEADERS if name in headers}
    with suppress(ModelError, ValueError), model.client.as_model_errors():
        async with (
            asyncio.timeout(_COUNTING_S),
            await model.client.open(url, body, passed_on) as response,
        ):
            match await response.json():
                case {"input_tokens": int(tokens)}:
                    return tokens
    return None


def _tracer() -> "Tracer | None":
    """What records spans, if the environment names a collector or the program has set one up."""
    names = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    api = sys.modules.get("opentelemetry.trace")
    is_set_up = api is not None and not isinstance(
        api.get_tracer_provider(), api.ProxyTracerProvider
    )
    if not is_set_up and not any(os.environ.get(name) for name in names):
        return None
    try:
        from thinkclock.proxy.tracing import Tracer

        return Tracer()
    except ImportError:
        # A cluster may set those variables for every program, so this must not stop the proxy.
        _log.warning(Notice("no_opentelemetry"))
        return None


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
    if outcome.model is not None:
        headers["x-thinkclock-arm"] = outcome.arm.value
    if outcome.scenario_known is not None:
        headers["x-thinkclock-scenario-known"] = str(outcome.scenario_known).lower()
    return headers


async def _unless_client_leaves(
    work: Coroutine[Any, Any, Result], receive: Receive
) -> Result | None:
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
    return None if working.cancelled() else working.result()
