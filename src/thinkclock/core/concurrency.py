"""Running coroutines: several at a time, and from code that is not async."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from anyio.from_thread import start_blocking_portal

from thinkclock.core.errors import suggestion

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


async def for_each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[None]], concurrency: int
) -> None:
    """Do the work on every item in order, `concurrency` at a time. The first error ends it all."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def run_to_end(work: Coroutine[Any, Any, Result]) -> Result:
    """Block until a coroutine has ended, even in a notebook, whose own event loop is running."""
    if not is_event_loop_running():
        # On this thread, Ctrl-C cancels the work cleanly and a user's code may set signals.
        return asyncio.run(work)
    with start_blocking_portal() as portal:
        result: Result = portal.call(lambda: work)
        return result


def blocking(
    function: Callable[Arguments, Coroutine[Any, Any, Result]],
) -> Callable[Arguments, Result]:
    """The blocking form of a function called NAME_async, with its signature and docstring."""

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        known = inspect.signature(function).parameters
        for name in kwargs.keys() - known:
            raise TypeError(f"{run.__name__}() has no argument {name!r}.{suggestion(name, known)}")
        return run_to_end(function(*args, **kwargs))

    run.__name__ = run.__qualname__ = function.__name__.removesuffix("_async")
    return run


def is_event_loop_running() -> bool:
    """Whether this thread is running an event loop, which a blocking call would hold up."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
