"""`Governor` and `serve`: requests held to their deadlines, from Python and over HTTP."""

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from thinkclock.core.errors import InputError, check_range
from thinkclock.core.extras import needs_extra
from thinkclock.core.tasks import Message
from thinkclock.core.units import parse_duration
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.turn import GovernedReply
from thinkclock.models.controls import control_of
from thinkclock.models.protocol import Request
from thinkclock.models.providers import ModelSpec

_log = logging.getLogger("thinkclock")


class Governor:
    """Holds each request to its deadline. It reports a miss rate, and promises no guarantee.

    Keep one for as long as you have requests, from any thread or event loop: it learns the
    server's speed from them. The arguments are the flags of `thinkclock serve`.
    """

    def __init__(
        self,
        model: str,
        policy: str | os.PathLike[str],
        *,
        base_url: str | None = None,
        control: str | None = None,
        budget_field: str | None = None,
        precision: str | None = None,
        fallback: bool = False,
    ) -> None:
        spec = ModelSpec(model, base_url, budget_field, precision)
        self._governor = _open(spec, policy, control, fallback)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def miss_rate(self) -> float | None:
        """The share of accepted requests with no whole answer in time; None before the first."""
        return self._governor.miss_rate

    def ask(
        self, messages: str | Sequence[Message], deadline: str | float, **options: Any
    ) -> GovernedReply:
        """Answer within `deadline`, such as `"2.5s"`; a number is seconds.

        The options are `scenario`, `max_tokens`, `temperature` and `seed`. Any other goes to the
        server as a field of the request. Raises DeadlineError or ModelError.
        """
        future = self._submit(messages, deadline, options)
        try:
            return future.result()
        finally:
            future.cancel()

    async def ask_async(
        self, messages: str | Sequence[Message], deadline: str | float, **options: Any
    ) -> GovernedReply:
        """`ask`, for a coroutine. Cancelling it closes the upstream call."""
        return await asyncio.wrap_future(self._submit(messages, deadline, options))

    def close(self) -> None:
        """Wait for running requests, and release the connections."""

        async def drain() -> None:
            await asyncio.gather(
                *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
            )
            await self._governor.model.aclose()
            await self._loop.shutdown_asyncgens()

        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(drain(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(
        self, messages: str | Sequence[Message], deadline: str | float, options: dict[str, Any]
    ) -> Future[GovernedReply]:
        arrived_s, scenario = time.monotonic(), options.pop("scenario", None)
        if self._loop.is_closed():
            raise InputError("This governor is closed; make another.")
        deadline_s = parse_duration(
            deadline if isinstance(deadline, str) else f"{deadline}s", "deadline"
        )
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        own = {name: options.pop(name, None) for name in ("max_tokens", "temperature", "seed")}

        async def reply() -> GovernedReply:
            request = Request(turns, **own, extra=options)
            order = self._governor.accept(request, deadline_s, scenario, arrived_s)
            return await self._governor.carry_out(order)

        return asyncio.run_coroutine_threadsafe(reply(), self._loop)


def serve(
    model: str,
    policy: str | os.PathLike[str],
    *,
    base_url: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8400,
    deadline: str | None = None,
    api_key: str | None = None,
    control: str | None = None,
    budget_field: str | None = None,
    precision: str | None = None,
    fallback: bool = False,
    max_in_flight: int = 256,
    max_body_mib: float = 4,
) -> None:
    """Run the proxy until it is interrupted. The arguments are the flags of `thinkclock serve`."""
    with needs_extra("serve"):
        import uvicorn

        from thinkclock.proxy.app import create_app, listen
        from thinkclock.proxy.completions import Settings
    check_range("--port", port, 0, 65_535)
    check_range("--max-in-flight", max_in_flight, 1, 1000)
    check_range("--max-body-mib", max_body_mib, 0.001, 1024)
    deadline_s = parse_duration(deadline, "--deadline") if deadline else math.inf
    api_key = api_key or os.environ.get("THINKCLOCK_API_KEY")
    spec = ModelSpec(model, base_url, budget_field, precision)
    with listen(host, port, api_key) as listener:
        governor = _open(spec, policy, control, fallback)
        app = create_app(
            governor, Settings(deadline_s, api_key, max_in_flight, int(max_body_mib * 1024**2))
        )
        address = f"[{host}]" if ":" in host else host
        _log.info("Serving %s at http://%s:%d/v1", model, address, listener.getsockname()[1])
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run(
                [listener]
            )


def _open(
    spec: ModelSpec, path: str | os.PathLike[str], control: str | None, fallback: bool
) -> AsyncGovernor:
    policy, asked = read_policy(Path(path)), control_of(control)
    if policy.model and not policy.model.endswith(spec.name):
        _log.warning("The policy was fitted to %r, not %r.", policy.model, spec.model)
    return AsyncGovernor(spec.open(), policy, asked, fallback)
