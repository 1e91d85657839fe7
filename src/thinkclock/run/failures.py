"""When calls fail: bounded retries, and stopping a run whose server no longer answers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeVar

from thinkclock.core.errors import InputError
from thinkclock.core.records import AttemptKey, EpisodeRecord, TrialRecord
from thinkclock.models.protocol import Call, Event, Events, Model, ModelError

Result = TypeVar("Result")

RETRIES = 3
FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 60.0

DOES_NOT_FIT = "does not fit in the context window"
"""Marks a trial's error as a context overflow, which no retry can fix."""

_LEAST_ATTEMPTS = 4
"""A run stops after this many failed attempts in a row, if they span `_LEAST_TASKS` tasks."""
_LEAST_TASKS = 2
"""One task may crash a server every time, and that is no reason to stop the others."""


@dataclass
class Retries:
    """Tries one piece of work until it succeeds, and keeps count.

    Attributes:
        count: How many times it was tried again.
        waited_s: The time of the failed tries, and of the pauses after them.
    """

    count: int = 0
    waited_s: float = 0.0

    async def run(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """The work's result. An error that is not retryable, or the last one, is raised."""
        now = asyncio.get_running_loop().time
        while True:
            started_s = now()
            try:
                return await work()
            except ModelError as error:
                pause_s = self._pause_s(error)
            await asyncio.sleep(pause_s)
            self.count += 1
            self.waited_s += now() - started_s

    def _pause_s(self, error: ModelError) -> float:
        """How long to wait before the next try. Raises if there is to be none."""
        if error.denied:
            # Every other call would fail too, so the whole run stops.
            raise InputError(
                f"The server refused the key (HTTP {error.status}: {error}); set the "
                "provider's key variable, and run the same command to go on."
            ) from None
        if not error.retryable or self.count == RETRIES:
            raise error
        if error.retry_after_s is not None:
            return min(error.retry_after_s, LONGEST_WAIT_S)
        return FIRST_WAIT_S * 2.0**self.count


class Retrying(Model):
    """A model whose calls are retried, but only before any of their output has arrived."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.name = model.name
        self.capabilities = model.capabilities

    async def stream(self, call: Call) -> Events:
        async def begin() -> tuple[Events, Event]:
            events = self._model.stream(call)
            return events, await anext(events)

        events, first = await Retries().run(begin)
        async with aclosing(events):
            yield first
            async for event in events:
                yield event

    async def render(self, call: Call) -> str | None:
        return await Retries().run(lambda: self._model.render(call))

    async def stop_thinking(self, handle: str) -> bool:
        return await self._model.stop_thinking(handle)


class ServerDownError(InputError):
    """The run has stopped, because the server fails every call."""


class FailureStreak:
    """The attempts that the server has failed since it last gave a reply."""

    def __init__(self) -> None:
        self._attempts: set[AttemptKey] = set()

    def see(self, record: TrialRecord | EpisodeRecord) -> None:
        """Count a record that has been stored. It raises when the run should stop."""
        if record.error is None:
            self._attempts.clear()
        if not record.server_failed:
            return
        self._attempts.add(record.attempt_key)
        tasks = {(attempt.scenario, attempt.task) for attempt in self._attempts}
        if len(self._attempts) >= _LEAST_ATTEMPTS and len(tasks) >= _LEAST_TASKS:
            raise ServerDownError(
                f"Stopped early: the server failed {len(self._attempts)} attempts in a row "
                f"({record.error}). What was measured is stored. When the server is back, run the "
                "same command with `retry_errors=True` to go on; if it limits your rate, lower "
                "`concurrency` too."
            )


def error_text(error: ModelError) -> str:
    """A failed call, as a trial records it."""
    if error.status is None:
        return str(error)
    # The SDKs of OpenAI and Anthropic open their messages with the status too.
    message = str(error).removeprefix(f"Error code: {error.status} - ")
    return f"HTTP {error.status}: {message}"
