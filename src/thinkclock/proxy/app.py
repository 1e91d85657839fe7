"""The proxy's routes, who may call them, and its socket."""

import hmac
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from thinkclock.core.errors import InputError
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.proxy.completions import Completions, Settings
from thinkclock.proxy.metrics import Metrics
from thinkclock.proxy.wire import Refusal


def create_app(governor: AsyncGovernor, settings: Settings) -> Starlette:
    metrics = Metrics(governor)

    async def models(_: Request) -> Response:
        model = {"id": governor.model.name, "object": "model", "created": 0, "owned_by": "upstream"}
        return JSONResponse({"object": "list", "data": [model]})

    async def health(_: Request) -> Response:
        return JSONResponse(
            {"status": "ok", "miss_rate": governor.miss_rate, "drifted": governor.drifted}
        )

    async def scrape(_: Request) -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await governor.model.aclose()

    guard = [Middleware(_Guard, settings.api_key)]
    completions = Completions(governor, settings, metrics)
    routes = [
        Route("/v1/chat/completions", completions, methods=["POST"], middleware=guard),
        Route("/v1/models", models, middleware=guard),
        Route("/metrics", scrape, middleware=guard),
        Route("/health", health),
    ]
    handlers = {Refusal: _error, HTTPException: _error}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (api_key or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"--host {host} is not loopback, so it needs a key; set THINKCLOCK_API_KEY."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._expected = app, api_key and f"Bearer {api_key}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("authorization", "").encode("latin-1")
        if self._expected and not hmac.compare_digest(given, self._expected):
            raise Refusal(401, "invalid_api_key", "Send the proxy's key as a bearer token.")
        # Loopback is open to any page in the user's browser, which could spend the upstream's key.
        if not self._expected and "origin" in headers:
            raise Refusal(403, "origin_refused", "A web page needs a key; set THINKCLOCK_API_KEY.")
        await self._app(scope, receive, send)


async def _error(_: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        error = Refusal(getattr(error, "status_code", 500), "unknown_route", str(error))
    return JSONResponse(error.body, error.status, error.headers)
