"""What a real vLLM sent: a relay that records it, and a server that sends it again.

A recording is a list of exchanges. Each has the `route` and the `body` that we sent; the `status`
and the `reply` that came, which for a stream is its events up to where we hung up; and for a call
to the model, the tokens that the server's metrics `counted` from then until our next call.
"""

import json
from contextlib import contextmanager
from pathlib import Path

import anyio
import httpx
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from tests.scripted import eventually, serving
from tests.vllm.server import is_idle, metrics

FOLDER = Path(__file__).parents[1] / "data" / "vllm"
_COUNTERS = {
    "prompt": "prompt_tokens_total",
    "cached": "prefix_cache_hits_total",
    "output": "generation_tokens_total",
}


def load(setup, case):
    lines = (FOLDER / str(setup) / f"{case}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def save(setup, case, exchanges):
    path = FOLDER / str(setup) / f"{case}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in exchanges))


@contextmanager
def recording(url):
    """Gives the address of a relay to a real server, and the list that its exchanges go into."""
    exchanges = []
    readings = []

    async def relay(request):
        exchange = {"route": request.url.path, "body": await request.json()}
        if exchange["body"].get("stream"):
            readings.append((exchange, await anyio.to_thread.run_sync(metrics, url)))
        exchanges.append(exchange)
        client = httpx.AsyncClient(base_url=url, timeout=None)
        sent = client.build_request("POST", exchange["route"], json=exchange["body"])
        response = await client.send(sent, stream=True)
        exchange["status"] = response.status_code
        if "event-stream" in response.headers["content-type"]:
            exchange["reply"] = []
            return _stream(_relayed(client, response, exchange["reply"]))
        exchange["reply"] = json.loads(await response.aread())
        await client.aclose()
        return JSONResponse(exchange["reply"], exchange["status"])

    with serving(_app(relay)) as address:
        yield address, exchanges
    eventually(lambda: is_idle(url), 300)
    later_readings = [figures for _, figures in readings[1:]] + [metrics(url)]
    for (exchange, before), after in zip(readings, later_readings, strict=False):
        exchange["counted"] = {ours: after[name] - before[name] for ours, name in _COUNTERS.items()}


async def _relayed(client, response, events):
    try:
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                events.append(json.loads(line.removeprefix("data: ")))
            yield f"{line}\n"
    finally:
        with anyio.CancelScope(shield=True):
            await client.aclose()


def replaying(exchanges):
    """Serves a recording, and gives its address. A request that is not in it is refused."""

    async def replay(request):
        asked = request.url.path, await request.json()
        for exchange in exchanges:
            if (exchange["route"], exchange["body"]) == asked:
                return _response_of(exchange)
        message = f"vLLM was never sent this; if it is right, run make record-vllm: {asked}"
        return JSONResponse({"error": {"message": message}}, 418)

    return serving(_app(replay))


def _response_of(exchange):
    if not isinstance(exchange["reply"], list):
        return JSONResponse(exchange["reply"], exchange["status"])
    return _stream([f"data: {json.dumps(event)}\n\n" for event in exchange["reply"]])


def _stream(lines):
    return StreamingResponse(lines, media_type="text/event-stream")


def _app(handle):
    return Starlette(routes=[Route("/{path:path}", handle, methods=["POST"])])
