"""`Governor`: requests held to their deadlines, from Python."""

import asyncio
import json
import math
import os
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Self

from anyio.from_thread import start_blocking_portal

from thinkclock.core.chat import Json, Request
from thinkclock.core.errors import InputError
from thinkclock.core.time import parse_duration
from thinkclock.govern.governor import open_governor
from thinkclock.govern.outcome import GovernedReply, parse_calls_left
from thinkclock.models.protocol import parse_control
from thinkclock.models.providers import ModelSpec

_WAIT_FOR_CHECK_S = 3.0
"""Making a governor waits this long for its check of forcing, which then goes on behind it."""


class Governor:
    """Gives each request the thinking that its deadline leaves room for, and holds it to that.

    Keep one for as long as you have requests, from any thread or event loop: it learns the
    server's speed from them. It reports a miss rate, and promises no guarantee. Making one
    takes a few short calls, which check how the server lets an answer be forced.

    Args:
        model: `PROVIDER:NAME`, as for `measure`.
        policy: The file that `plan` saved.
        base_url: The server's address, if not the provider's usual one.
        control: How a number of tokens is enforced: `cut`, `budget` or `effort`. By default,
            as in the policy's trials.
        budget_field: Where a Chat Completions server takes a number of thinking tokens.
        precision: For `local`, the type of the weights: `float16`, `float32` or `int8`.
        fallback: Whether to start a cheaper call when one that is not cut looks like being late.
        slots: How many calls the server runs at once, if it queues the others. Requests then
            wait here, and share the slots' time.
        max_in_flight: How many requests may run at once. As many more may wait, and the next is
            refused. By default there is no limit.

    Raises:
        InputError: A setting or the policy is bad, or the model cannot take its budgets.

    Example:
        with thinkclock.Governor("vllm:qwen3", "policy.json") as governor:
            print(governor.ask("What is 17 * 23?", "2.5s").answer)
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
        slots: int | None = None,
        max_in_flight: int | None = None,
    ) -> None:
        spec = ModelSpec(model, base_url, budget_field, precision)
        self._governor = open_governor(
            spec,
            Path(policy),
            parse_control(control),
            fallback,
            slots=slots,
            max_in_flight=max_in_flight,
        )
        self._running: set[Future[GovernedReply]] = set()

        # The model's connections belong to one event loop, so all callers share one of its own.
        resources = ExitStack()
        self._portal = resources.enter_context(start_blocking_portal())
        resources.callback(self._portal.call, self._governor.aclose)
        # A governor that is never closed must not keep its program from ending.
        self._release = weakref.finalize(self, resources.close)
        self._portal.call(self._governor.checked, _WAIT_FOR_CHECK_S)

    @property
    def miss_rate(self) -> float | None:
        """The share of accepted requests with no whole answer in time; None before the first."""
        return self._governor.miss_rate

    def ask(
        self, messages: str | Sequence[Json], deadline: str | float | None, **options: Any
    ) -> GovernedReply:
        """Get a reply within a deadline.

        Args:
            messages: A user's one message, or a conversation as Chat Completions writes it.
            deadline: A duration such as "2.5s", or a number of seconds. With None, time never
                runs out.
            **options: `scenario` picks that scenario's steps of the policy. `calls_left` says that
                the deadline covers so many calls, this one included. `max_tokens` caps thinking
                and answer together, and `reasoning_effort` the thinking. Any other, such as
                `tools`, `temperature` or `seed`, is a field of the request.

        Returns:
            The answer and any tool calls, with an account of the thinking and the time.

        Raises:
            DeadlineError: No answer came in time, or none could have, or the queue is full.
            ModelError: The server failed, or gave an empty answer.
            InputError: The deadline is not a duration, the request is not JSON, or the governor
                is closed.
        """
        future = self._submit(messages, deadline, options)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this closes the upstream call

    async def ask_async(
        self, messages: str | Sequence[Json], deadline: str | float | None, **options: Any
    ) -> GovernedReply:
        """`ask`, for a coroutine. Cancelling it closes the upstream call.

        Args:
            messages: As for `ask`.
            deadline: As for `ask`.
            **options: As for `ask`.
        """
        return await asyncio.wrap_future(self._submit(messages, deadline, options))

    def close(self) -> None:
        """Wait for the requests that are running, and release the connections."""
        wait(self._running.copy())
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(
        self,
        messages: str | Sequence[Json],
        deadline: str | float | None,
        options: dict[str, Any],
    ) -> Future[GovernedReply]:
        """Start a request on the governor's own event loop."""
        arrived_s = time.monotonic()  # the clock of an asyncio loop
        if not self._release.alive:
            raise InputError("This governor is closed; make another.")
        written = f"{deadline}s" if isinstance(deadline, Real) else str(deadline)
        deadline_s = math.inf if deadline is None else parse_duration(written, "deadline")
        scenario = options.pop("scenario", None)
        calls_left = parse_calls_left(options.pop("calls_left", 1), "calls_left")
        request = _request(messages, options)
        ask = partial(self._governor.ask, calls_left=calls_left)
        future = self._portal.start_task_soon(ask, request, deadline_s, scenario, arrived_s)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future


def _request(messages: str | Sequence[Json], fields: dict[str, Any]) -> Request:
    """A caller's request, checked here so that its faults are not blamed on the server."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    try:
        messages = list(messages)
        json.dumps([messages, fields])
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The request must be a text or a list of messages, with fields that are JSON: {error}."
        ) from None
    return Request.of_fields(messages, fields)
