"""Running coroutines: several at a time, from code that is not async, and in virtual time."""

import asyncio
import inspect
import selectors
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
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


class _JumpingSelector(selectors.DefaultSelector):
    """Moves its clock on by each wait, in place of waiting."""

    now_s = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        assert timeout is not None, "nothing is left that could wake the loop"
        self.now_s += timeout
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps over every wait.

    Attributes:
        clock: Its `now_s` is the time.
    """

    def __init__(self) -> None:
        self.clock = _JumpingSelector()
        super().__init__(self.clock)

    def time(self) -> float:
        return self.clock.now_s

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        """Do the work at once, since the clock would jump while a thread did."""

        async def at_once() -> Any:
            return func(*args)

        return at_once()


def in_virtual_time(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine to its end on a VirtualLoop, even in a notebook."""
    if is_event_loop_running():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: in_virtual_time(work)).result()
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(work)


def is_event_loop_running() -> bool:
    """Whether this thread is running an event loop, which a blocking call would hold up."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
