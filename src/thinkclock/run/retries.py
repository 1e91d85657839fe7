"""Bounded retries, whose time is kept apart from the model's."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from thinkclock.core.errors import InputError
from thinkclock.models.protocol import ModelError

T = TypeVar("T")

RETRIES = 3
FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 60.0


@dataclass
class Retries:
    """`waited_s` covers the failed calls and the pauses after them."""

    retries: int = 0
    waited_s: float = 0.0

    async def call(
        self, work: Callable[[], Awaitable[T]], allowed: Callable[[], bool] = lambda: True
    ) -> T:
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
                if self.retries == RETRIES or not error.passing or not allowed():
                    raise
                wait_s = FIRST_WAIT_S * 2**self.retries
                asked_s = wait_s if error.retry_after_s is None else error.retry_after_s
            await asyncio.sleep(min(asked_s, LONGEST_WAIT_S))
            self.retries += 1
            self.waited_s += time.perf_counter() - start
