"""The proxy's routes, and what runs beside them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from thinkclock.core.chat import Json
from thinkclock.govern.governor import Outcome
from thinkclock.proxy.backends import STATUSES, Backend, backend_for
from thinkclock.proxy.handler import Handler, check_key
from thinkclock.proxy.recorder import Recorder
from thinkclock.proxy.settings import ProxySettings
from thinkclock.proxy.wires import WIRES, wire_of
from thinkclock.proxy.wires.base import Refusal
from thinkclock.proxy.wires.responses import nothing_is_stored


def create_app(backends: Sequence[Backend], settings: ProxySettings) -> Starlette:
    """The proxy as an ASGI app. It closes the models and the log when it shuts down."""
    recorder = Recorder(backends, settings)

    async def models(http: Request) -> Response:
        check_key(http.headers, settings.api_key)
        wire = wire_of(http.url.path, http.headers)
        return JSONResponse(wire.model_list([backend.name for backend in backends]))

    async def one_model(http: Request) -> Response:
        check_key(http.headers, settings.api_key)
        backend = backend_for(http.path_params["name"], backends)
        [model] = wire_of(http.url.path, http.headers).model_list([backend.name])["data"]
        return JSONResponse(model)

    async def stored_response(http: Request) -> Response:
        check_key(http.headers, settings.api_key)
        raise nothing_is_stored("a request about an earlier response")

    async def scrape(http: Request) -> Response:
        check_key(http.headers, settings.api_key)
        return Response(recorder.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def health(_: Request) -> Response:
        return JSONResponse(_health(backends, recorder))

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        for backend in backends:
            backend.governor.start()
        watching = [
            asyncio.create_task(backend.watch.run(backend.name, backend.governor))
            for backend in backends
            if backend.watch is not None
        ]
        yield
        for task in watching:
            task.cancel()
        await asyncio.gather(*watching, return_exceptions=True)
        recorder.close()
        for backend in backends:
            await backend.governor.aclose()

    routes = [
        Route(wire.path, Handler(wire, backends, settings, recorder), methods=["POST"])
        for wire in WIRES
    ]
    routes += [
        Route("/v1/responses/{rest:path}", stored_response, methods=["GET", "POST", "DELETE"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/metrics", scrape),
        Route("/health", health),
    ]
    handlers = {Refusal: _error_response, HTTPException: _error_response}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def _health(backends: Sequence[Backend], recorder: Recorder) -> Json:
    """The whole proxy's state, which is that of its worst model; and then each model's."""
    governors = [backend.governor for backend in backends]
    misses = sum(each.misses for each in governors)
    ran = misses + sum(each.outcomes[Outcome.ON_TIME] for each in governors)
    models = {backend.name: backend.record() for backend in backends}
    whole: Json = {
        "status": max((backend.status for backend in backends), key=STATUSES.index),
        "miss_rate": misses / ran if ran else None,
        "drifted": any(each.drifted for each in governors),
        "log_lines_lost": None if recorder.log is None else recorder.log.lost_lines,
    }
    for count in ("refused", "running", "waiting", "upstream_failures"):
        whole[count] = sum(model[count] for model in models.values())
    if len(backends) == 1:
        whole["estimates"] = models[backends[0].name]["estimates"]
    return whole | {"models": models}


async def _error_response(http: Request, error: Exception) -> Response:
    """A Refusal, or Starlette's own error for an unknown route, as the client's API has it."""
    if not isinstance(error, Refusal):
        error = Refusal(getattr(error, "status_code", 500), "unknown_route", str(error))
    wire = wire_of(http.url.path, http.headers)
    return JSONResponse(wire.error(error), error.status, error.headers)
