"""Graders, and the names by which users ask for them. A grader never sees the thinking."""

import inspect
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import anyio.to_thread

from thinkclock.core.errors import InputError, listed, load_object, quoted, suggestion
from thinkclock.core.tasks import AGREE, JUDGE_PREFIX, FinalAnswer, Grade, Grader, Task
from thinkclock.tasks import gym
from thinkclock.tasks.graders.built_in import (
    AgainstGold,
    ByPattern,
    grade_as_written,
    grade_auto,
    grade_by_gold_pattern,
    grade_whole_json,
    kind_of,
)
from thinkclock.tasks.graders.choices import grade_choice
from thinkclock.tasks.graders.data import grade_tool_calls
from thinkclock.tasks.graders.maths import grade_maths
from thinkclock.tasks.graders.maths_process import require_math_verify
from thinkclock.tasks.graders.stated_number import grade_number
from thinkclock.tasks.graders.texts import grade_text

BUILT_IN: dict[str, Grader] = {
    "auto": grade_auto,
    "number": AgainstGold(grade_number),
    "math": AgainstGold(grade_maths),
    "choice": AgainstGold(grade_choice),
    "text": AgainstGold(grade_text),
    "exact": grade_as_written,
    "json": grade_whole_json,
    "tool-call": grade_tool_calls,
    "regex": grade_by_gold_pattern,
    gym.NAME: gym.grade,
}
_PATTERN_PREFIX = "regex:"

_DECOY = "I do not know."


def load_grader(name: str, where: str = "`grader`") -> Grader:
    """A built-in grader, `regex:PATTERN`, or `module:function`. `where` is for an error.

    A judge and `agree` need a model and a run, and so are made by the grading of a measurement.
    """
    if name == "math":
        require_math_verify()
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name == AGREE or name.startswith(JUDGE_PREFIX):
        raise InputError(f"{where}: {quoted(name)} grades only what measure has stored.")
    if name.startswith(_PATTERN_PREFIX):
        return ByPattern(_compiled(name.removeprefix(_PATTERN_PREFIX), where))
    if is_own_grader(name):
        return _own_grader(load_object(name, where))
    known = [*BUILT_IN, AGREE]
    raise InputError(
        f"{where}: {quoted(name)} is not a grader; use {listed(known)}, regex:PATTERN, "
        f"judge:PROVIDER:NAME or module:function.{suggestion(name, known)}"
    )


def load_grader_of_a_file(name: str, where: str) -> Grader:
    """The same for a name in a task file, which may name only a module in the current folder.

    A file is data, and may come from anyone. It must not be able to call `os:system`.
    """
    if is_own_grader(name):
        package = name.partition(":")[0].partition(".")[0]
        is_local = os.path.isfile(f"{package}.py") or Path(package, "__init__.py").is_file()
        if not (package.isidentifier() and is_local):
            raise InputError(
                f"{where}: {quoted(name)} is not in a module of the current folder, which is all "
                "that a file may name. If you trust it, give it as `grader` too."
            )
    return load_grader(name, where)


def require_math_verify_for(name: str, task: Task) -> None:
    """Raise the command that installs math-verify, if the default would pick it for a task."""
    if name == "auto" and kind_of(task) == "math":
        require_math_verify()


def is_own_grader(name: str) -> bool:
    """Whether a name is that of a user's function."""
    return ":" in name and not name.startswith((_PATTERN_PREFIX, JUDGE_PREFIX))


@cache
def _own_grader(function: Callable[..., bool]) -> Grader:
    """One for each function, so that it is tried on threads only once."""
    return OwnGrader(function)


def _compiled(pattern: str, where: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"{where}: {quoted(pattern)} is not a pattern ({error}).") from None


class OwnGrader:
    """Calls `function(answer, expected)`, which may be async, and checks what it returns.

    A function that has further parameters named `task` or `tool_calls` is given those too.

    A plain function runs on threads, so that several answers are graded at once and no call is
    blocked. But one that sets a signal or writes a fixed scratch file goes wrong there, often
    without an error. So it is first tried both ways, and kept on this thread if they differ.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._further_parameters = _parameter_names(function)[2:]
        self._works_on_threads: bool | None = None
        if inspect.iscoroutinefunction(function):
            self._works_on_threads = False

    async def __call__(self, answer: FinalAnswer, task: Task) -> Grade:
        offered = {"task": task, "tool_calls": answer.tool_calls}
        wanted = {name: offered[name] for name in self._further_parameters if name in offered}
        call = partial(self._function, answer.text, task.answer, **wanted)
        if self._works_on_threads is None:
            decoy = partial(self._function, _DECOY, task.answer, **wanted)
            self._works_on_threads = _same_on_threads([call, decoy])
        try:
            result = await self._result_of(call)
        except SystemExit:
            # Code under test may exit, and that must not end the run as if all were well.
            raise RuntimeError("it called sys.exit") from None
        except TypeError as error:
            if "required positional argument" not in str(error):
                raise
            raise TypeError(f"{error}; name any further parameter task or tool_calls") from None
        if result not in (True, False):
            raise TypeError(f"it returned {result!r:.60}, not the boolean True or False")
        return Grade(bool(result))

    async def _result_of(self, call: Callable[[], Any]) -> Any:
        if self._works_on_threads:
            # Abandoned on Ctrl-C, so that a function that hangs cannot hold the command.
            result = await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
        else:
            result = call()
        return await result if inspect.isawaitable(result) else result


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []  # some functions that are written in C do not say


def _same_on_threads(calls: list[Callable[[], Any]]) -> bool:
    """Whether calls give the same results when they run side by side as they do here in turn."""
    in_turn = [_outcome(call) for call in calls]
    with ThreadPoolExecutor(2 * len(calls)) as threads:
        side_by_side = list(threads.map(_outcome, calls + calls))
    return side_by_side == in_turn + in_turn


def _outcome(call: Callable[[], Any]) -> str:
    """What a call returns, or the kind of error that it raises."""
    try:
        return repr(call())
    except (Exception, SystemExit) as error:
        return type(error).__name__
