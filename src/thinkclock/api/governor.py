"""`Governor`: requests held to their deadlines, from Python."""

import asyncio
import json
import math
import os
import queue
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, aclosing, suppress
from numbers import Real
from pathlib import Path
from typing import Any, Self, TypeAlias

from anyio.from_thread import start_blocking_portal

from thinkclock.core.chat import Json, Request, check_request
from thinkclock.core.concurrency import is_event_loop_running
from thinkclock.core.errors import InputError, check_kind, quoted, suggestion
from thinkclock.core.probes import StopRule
from thinkclock.core.time import parse_duration
from thinkclock.formats.policies import PolicyLike, write_policy
from thinkclock.formats.serve_config import ServedModel
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.outcome import GovernedReply, Outcome, Slo, parse_calls_left
from thinkclock.govern.settings import open_governor, open_state, with_models_found
from thinkclock.models.protocol import Answer, Model, Thinking

_Batch: TypeAlias = list[Thinking | Answer]
"""Chunks on their way to a caller that streams. An empty one follows the last."""

_OPTIONS = {
    *("deadline", "scenario", "calls_left", "max_tokens", "reasoning_effort"),
    *("temperature", "tools", "tool_choice", "response_format"),
}
_SETTINGS = {
    *("policy", "control", "hedge", "fallback"),
    *("slots", "max_in_flight", "stop_rule", "on_time", "max_changed", "audit", "state"),
}
"""These hold for a whole governor, and are easily given to one request by mistake."""
_NEAR_MISS = 0.85
"""The similarity that marks a typo: it catches `max_token`, but not `min_tokens`."""
_WAIT_FOR_CHECK_S = 3.0
"""A new governor waits this long for its forcing check, which then continues in the background."""


class Governor:
    """Gives each request the thinking that its deadline leaves room for, and holds it to that.

    Keep one for as long as you have requests, from any thread or event loop: it learns the
    server's speed from them, and how much time to keep back for its promise. Making one
    takes a few short calls, which check how the server lets an answer be forced. It waits up to
    3 s for them, or in a coroutine `async with` does; they then go on in the background.

    Args:
        model: `PROVIDER:NAME`, as for `measure`; or an object that follows `Model`. Its stream
            runs on the governor's own event loop, in another thread. By default, the model that
            the server at `base_url` has.
        policy: The file that `plan` saved, the same as a dict, a `Policy`, or the result of `plan`.
            With none, each request thinks until its deadline, and is then made to answer.
        base_url: The server's address, if not the provider's usual one.
        control: How a number of tokens is enforced: `cut`, `budget`, `effort` or `handover`. By
            default, as in the policy's trials. With no policy, a hosted model gets `handover`.
        budget_field: Where a Chat Completions server takes a number of thinking tokens.
        precision: For `local`, the type of the weights: `float16`, `float32` or `int8`.
        hedge: Whether to race a cheaper call against one that cannot be cut and may be late.
        fallback: Another name for `hedge`.
        slots: How many calls the server runs at once, if it queues the others. Requests then
            wait here, and share the slots' time.
        max_in_flight: How many requests may run at once. As many more may wait, and the next is
            refused. By default there is no limit.
        stop_rule: A function of a request's probes that says when to stop thinking, in place of
            the policy's threshold. The policy's budgets and the deadline still hold.
        on_time: The share of requests that is promised to be on time, such as 0.99. By default
            the policy's, or else 0.95.
        max_changed: Stop thinking when the model is sure, with no gold answers. It promises, with
            95% confidence, that at most this share of answers, such as 0.05, differ from those that
            thinking on would have given. Until audits have shown that, nothing stops early.
        audit: The share of requests that still think on, as audits, once that is learnt. By
            default 0.05.
        state: A file that keeps what the audits have shown, across restarts.

    Raises:
        InputError: A setting or the policy is bad, or the model cannot take its budgets.

    Example:
        with thinkclock.Governor("vllm:qwen3") as governor:
            print(governor.ask("What is 17 * 23?", "2.5s").answer)
    """

    def __init__(
        self,
        model: str | Model | None = None,
        policy: PolicyLike | None = None,
        *,
        base_url: str | None = None,
        control: str | None = None,
        budget_field: str | None = None,
        precision: str | None = None,
        hedge: bool = False,
        fallback: bool = False,
        slots: int | None = None,
        max_in_flight: int | None = None,
        stop_rule: StopRule | None = None,
        on_time: float | None = None,
        max_changed: float | None = None,
        audit: float | None = None,
        state: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = ServedModel(
            model=model,
            policy=policy,
            base_url=base_url,
            control=control,
            budget_field=budget_field,
            precision=precision,
            hedge=hedge or fallback,
            slots=slots,
            max_in_flight=max_in_flight,
            stop_rule=stop_rule,
            on_time=on_time,
            max_changed=max_changed,
            audit=audit,
        )
        [settings] = with_models_found(settings, only_one=True)
        self._governor = open_governor(settings, open_state(state, [settings]))
        self._running: set[Future[GovernedReply]] = set()

        # The model's connections belong to one event loop, so all callers share one of its own.
        resources = ExitStack()
        self._portal = resources.enter_context(start_blocking_portal())
        resources.callback(self._portal.call, self._governor.aclose)
        # A governor that is never closed must not keep its program from ending.
        self._release = weakref.finalize(self, resources.close)
        self._check = self._portal.start_task_soon(self._governor.checked, _WAIT_FOR_CHECK_S)
        if not is_event_loop_running():  # a running loop must not block; it waits in `async with`
            self._check.result()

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
            InputError: The deadline is not a duration, the request is not JSON, an option is
                misspelt, or the governor is closed.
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

    def stream(
        self, messages: str | Sequence[Json], deadline: str | float | None, **options: Any
    ) -> Generator[Thinking | Answer | GovernedReply, None, None]:
        """Yield the thinking and the answer as they come, and then the whole reply.

        The request is sent, and its deadline starts, when the first item is asked for. Closing
        the generator closes the upstream call. It raises what `ask` raises.

        Args:
            messages: As for `ask`.
            deadline: As for `ask`.
            **options: As for `ask`.

        Example:
            for event in governor.stream("What is 17 * 23?", "2.5s"):
                if isinstance(event, thinkclock.Answer):
                    print(event.text, end="")
        """
        batches: queue.SimpleQueue[_Batch] = queue.SimpleQueue()
        future = self._submit(messages, deadline, options, batches.put)
        try:
            while batch := batches.get():
                yield from batch
            yield future.result()
        finally:
            future.cancel()

    async def stream_async(
        self, messages: str | Sequence[Json], deadline: str | float | None, **options: Any
    ) -> AsyncGenerator[Thinking | Answer | GovernedReply, None]:
        """`stream`, for `async for`. Closing or cancelling it closes the upstream call.

        Args:
            messages: As for `ask`.
            deadline: As for `ask`.
            **options: As for `ask`.
        """
        batches: asyncio.Queue[_Batch] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def hand_over(batch: _Batch) -> None:
            with suppress(RuntimeError):  # the reader has left, and its event loop has closed
                event_loop.call_soon_threadsafe(batches.put_nowait, batch)

        future = self._submit(messages, deadline, options, hand_over)
        try:
            while batch := await batches.get():
                for chunk in batch:
                    yield chunk
            yield future.result()
        finally:
            future.cancel()

    def save_policy(self, path: str | os.PathLike[str]) -> None:
        """Save what has been learnt as a policy: the thresholds in force, and the server's speed.

        Under that policy, requests stop at those thresholds with no audits. So nothing then checks
        that the promise still holds.

        Args:
            path: The file to write.
        """
        learn = self._governor.learnt_policy
        write_policy(Path(path), self._portal.call(learn) if self._release.alive else learn())

    def close(self) -> None:
        """Wait for the requests that are running, and release the connections."""
        wait(self._running.copy())
        self._release()

    async def aclose(self) -> None:
        """`close`, for a coroutine."""
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await asyncio.wrap_future(self._check)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _submit(
        self,
        messages: str | Sequence[Json],
        deadline: str | float | None,
        options: dict[str, Any],
        hand_over: Callable[[_Batch], None] | None = None,
    ) -> Future[GovernedReply]:
        """Start a request on the governor's own event loop. `hand_over` gets its chunks."""
        arrived_s = time.monotonic()  # the clock of an asyncio loop
        if not self._release.alive:
            raise InputError("This governor is closed; make another.")
        _check_option_names(options)
        slo = _take_slo(deadline, options, arrived_s)
        outcome = Outcome(slo=slo, request=_request(messages, options))
        if hand_over is None:
            future = self._portal.start_task_soon(self._governor.answer, outcome)
        else:
            future = self._portal.start_task_soon(_streamed, self._governor, outcome, hand_over)
            future.add_done_callback(lambda _: hand_over([]))
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future


async def _streamed(
    governor: AsyncGovernor, outcome: Outcome, hand_over: Callable[[_Batch], None]
) -> GovernedReply:
    """Answer a request, passing each batch of its chunks to `hand_over`."""
    async with aclosing(governor.stream(outcome)) as batches:
        async for batch in batches:
            hand_over(batch)
    return outcome.answered


def _check_option_names(options: dict[str, Any]) -> None:
    """Refuse a near miss of one of our own options. Any other name may be the server's."""
    if options.pop("stream", False):
        raise InputError("stream=True is no option; call Governor.stream or stream_async.")
    if "budget" in options:
        raise InputError("budget is no option: the policy picks it, and reasoning_effort caps it.")
    for name in sorted(options.keys() - _OPTIONS):
        if name in _SETTINGS:
            raise InputError(f"{name} is no option of one request; give it to Governor(...).")
        meant = suggestion(name.lower(), _OPTIONS, cutoff=_NEAR_MISS)
        if meant:
            raise InputError(f"{quoted(name)} is no option, and the server would ignore it.{meant}")


def _take_slo(deadline: str | float | None, options: dict[str, Any], arrived_s: float) -> Slo:
    """A request's SLO, from its deadline and the options that this removes from `options`."""
    written = f"{deadline}s" if isinstance(deadline, Real) else str(deadline)
    scenario = options.pop("scenario", None)
    if not isinstance(scenario, str | None):
        raise InputError(f"scenario is {scenario!r}; give its name as a text.")
    return Slo(
        arrived_s=arrived_s,
        deadline_s=math.inf if deadline is None else parse_duration(written, "deadline"),
        scenario=scenario,
        calls_left=parse_calls_left(options.pop("calls_left", 1), "calls_left"),
    )


def _request(messages: str | Sequence[Json], fields: dict[str, Any]) -> Request:
    """A caller's request, checked here so that its faults are not blamed on the server."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping):
        raise InputError("`messages` is one message; put it in a list.")
    caps = [fields.pop(name, None) for name in ("max_tokens", "max_completion_tokens")]
    for cap in caps:
        check_kind("`max_tokens`", cap, Real, "a whole number")
    fields["max_tokens"] = min((cap for cap in caps if cap is not None), default=None)
    try:
        request = Request.of_fields(list(messages), fields)
        json.dumps([request.messages, fields])
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The request must be a text or a list of messages, with fields that are JSON: {error}."
        ) from None
    check_request(request)
    return request
