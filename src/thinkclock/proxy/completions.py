"""POST /v1/chat/completions: from a request's arrival to its last byte."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from thinkclock.core.errors import InputError
from thinkclock.core.units import parse_duration
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.turn import DeadlineError, GovernedReply, Order
from thinkclock.models.protocol import ModelError
from thinkclock.proxy.metrics import Metrics
from thinkclock.proxy.wire import Asked, Refusal, Writer, read_request, sse


@dataclass(frozen=True)
class Settings:
    """As many requests may wait as may run. With no deadline at all, time never runs out."""

    deadline_s: float = math.inf
    api_key: str | None = None
    max_in_flight: int = 256
    max_body_bytes: int = 4 * 1024**2


class Completions:
    def __init__(self, governor: AsyncGovernor, settings: Settings, metrics: Metrics) -> None:
        self._governor, self._settings, self._metrics = governor, settings, metrics
        self._slots, self._present = asyncio.Semaphore(settings.max_in_flight), 0
        metrics.in_flight.set_function(lambda: self._present)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived_s, http = asyncio.get_running_loop().time(), Request(scope, receive)
        deadline_s = self._deadline_s(http)
        try:
            asked = read_request(await self._body(http))
        except ClientDisconnect:
            return
        work = asyncio.create_task(self._answer(asked, http, deadline_s, arrived_s, send))
        # Once the body is read, the only thing left to receive is that the client has gone.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    def _deadline_s(self, http: Request) -> float:
        if (text := http.headers.get("x-deadline")) is None:
            return self._settings.deadline_s
        try:
            return parse_duration(text, "X-Deadline")
        except InputError as error:
            raise Refusal(400, "invalid_deadline", str(error)) from None

    async def _body(self, http: Request) -> bytes:
        limit, body = self._settings.max_body_bytes, bytearray()
        too_large = Refusal(413, "body_too_large", f"The body is past the limit of {limit} bytes.")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in http.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def _answer(
        self, asked: Asked, http: Request, deadline_s: float, arrived_s: float, send: Send
    ) -> None:
        writer, scenario = Writer(self._governor.model.name), http.headers.get("x-scenario")
        scenario = scenario and scenario.encode("latin-1").decode(errors="replace")
        try:
            async with self._slot(arrived_s + deadline_s):
                order = self._governor.accept(asked.request, deadline_s, scenario, arrived_s)
                if asked.stream:
                    await self._stream(order, writer, asked.include_usage, send)
                    return
                reply = await self._governor.carry_out(order, writer.gather)
        except (DeadlineError, ModelError) as error:
            raise _refusal(error) from None
        self._metrics.answered(order, reply)
        await JSONResponse(writer.whole(reply), headers=_headers(reply))(
            http.scope, http.receive, send
        )

    @asynccontextmanager
    async def _slot(self, due_s: float) -> AsyncIterator[None]:
        if self._present >= 2 * self._settings.max_in_flight:
            raise Refusal(429, "too_many_requests", "The proxy's queue is full.")
        self._present += 1
        try:
            try:
                async with asyncio.timeout_at(due_s if due_s < math.inf else None):
                    await self._slots.acquire()
            except TimeoutError:
                self._governor.outcomes["missed"] += 1
                raise DeadlineError("The deadline passed in the proxy's queue.") from None
            try:
                yield
            finally:
                self._slots.release()
        finally:
            self._present -= 1

    async def _stream(self, order: Order, writer: Writer, include_usage: bool, send: Send) -> None:
        """The status waits for the first token, so that an early failure can still set it."""
        chunks: asyncio.Queue[bytes] = asyncio.Queue()
        work = asyncio.create_task(
            self._governor.carry_out(order, lambda event: chunks.put_nowait(writer.chunk(event)))
        )
        work.add_done_callback(lambda _: chunks.put_nowait(b""))
        try:
            if not (chunk := await chunks.get()):
                work.result()
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-thinkclock-budget", str(order.budget).encode()),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while True:
                chunk += b"".join(chunks.get_nowait() for _ in range(chunks.qsize()))
                if work.done():
                    break
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                chunk = await chunks.get()
            try:
                self._metrics.answered(order, work.result())
                chunk += writer.last_chunks(work.result(), include_usage)
            except (DeadlineError, ModelError) as error:
                chunk += sse(_refusal(error).body)
            await send({"type": "http.response.body", "body": chunk})
        finally:
            work.cancel()
            await asyncio.wait([work])


def _headers(reply: GovernedReply) -> dict[str, str]:
    headers = {
        "x-thinkclock-budget": str(reply.budget),
        "x-thinkclock-forced": str(reply.forced).lower(),
    }
    if reply.time_left_s is not None:
        headers["x-thinkclock-time-left"] = f"{reply.time_left_s:.3f}s"
    return headers


def _refusal(error: DeadlineError | ModelError) -> Refusal:
    if isinstance(error, DeadlineError):
        status, code = (422, "deadline_too_short") if error.refused else (504, "deadline_exceeded")
        return Refusal(status, code, str(error))
    if error.denied:
        return Refusal(502, "upstream_error", "The upstream server refused the proxy's key.")
    status = error.status if error.status and 400 <= error.status < 500 else 502
    return Refusal(status, "upstream_error", str(error), retry=error.passing)
