"""`measure` as a type checker sees it: it returns a run, and from a dry run, a cost.

With a union as its result, every caller would have to narrow it before reading the run. Plain
overloads would repeat all its settings, so here a ParamSpec carries them over.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

from thinkclock.api import measure as plain
from thinkclock.api.results.run import CostResult, RunResult
from thinkclock.models.protocol import Model

Arguments = ParamSpec("Arguments")
Run = TypeVar("Run", covariant=True)
Cost = TypeVar("Cost", covariant=True)
Result = TypeVar("Result")
Awaited: TypeAlias = Coroutine[Any, Any, Result]


class Measure(Protocol[Arguments, Run, Cost]):
    """Run every task under every budget. `help(thinkclock.measure)` describes each setting."""

    @overload
    def __call__(self, model: str | Model, *, dry_run: Literal[True], **settings: Any) -> Cost: ...

    @overload
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Run: ...


def _overloaded(function: Callable[Arguments, object]) -> Measure[Arguments, RunResult, CostResult]:
    """Cast `measure` to its overloaded type. This does nothing at run time."""
    return cast("Measure[Arguments, Any, Any]", function)


def _overloaded_async(
    function: Callable[Arguments, object],
) -> Measure[Arguments, Awaited[RunResult], Awaited[CostResult]]:
    return cast("Measure[Arguments, Any, Any]", function)


measure = _overloaded(plain.measure)
measure_async = _overloaded_async(plain.measure_async)
