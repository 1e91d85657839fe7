"""Bounded retries, whose time is kept apart from the model's."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeVar

from thinkclock.core.errors import InputError
from thinkclock.models.protocol import Event, Events, Model, ModelError, Request

T = TypeVar("T")

RETRIES = 3
FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 60.0


@dataclass
class Retries:
    """`waited_s` covers the failed calls and the pauses after them."""

    retries: int = 0
    waited_s: float = 0.0

    async def call(self, work: Callable[[], Awaitable[T]]) -> T:
        while True:
            start = time.perf_counter()
            try:
                return await work()
            except ModelError as error:
                if error.denied:
                    raise InputError(
                        f"The server refused the key (HTTP {error.status}: {error}); set the "
                        "provider's key variable, and run the same command to go on."
                    ) from None
                if self.retries == RETRIES or not error.passing:
                    raise
                wait_s = FIRST_WAIT_S * 2**self.retries
                asked_s = wait_s if error.retry_after_s is None else error.retry_after_s
            await asyncio.sleep(min(asked_s, LONGEST_WAIT_S))
            self.retries += 1
            self.waited_s += time.perf_counter() - start


class Retrying(Model):
    """Retries a call only before any of its output has arrived."""

    def __init__(self, model: Model) -> None:
        self._model, self.name = model, model.name
        self.controls, self.least_budget = model.controls, model.least_budget

    async def stream(self, request: Request) -> Events:
        async def begin() -> tuple[Events, Event]:
            events = self._model.stream(request)
            return events, await anext(events)

        events, first = await Retries().call(begin)
        async with aclosing(events):
            yield first
            async for event in events:
                yield event

    async def stop_thinking(self, handle: str) -> bool:
        return await self._model.stop_thinking(handle)
