"""A grader of the user's own: how it is called, and how a run notices that it has changed."""

import datetime
import hashlib
import inspect
import json
import re
import sys
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import anyio.to_thread
import numpy as np

from thinkclock.core.errors import InputError
from thinkclock.core.tasks import FinalAnswer, Grade, Task

GraderFunction: TypeAlias = Callable[..., Any]
"""A plain or async `function(answer, expected)`, which may also take `task` and `tool_calls`."""

_DECOY = "I do not know."
"""A wrong answer, graded beside a real one to test whether the grader is thread-safe."""
_FINGERPRINT_DIGITS = 12
_DEEPEST = 60
"""How many references a fingerprint follows in a row, well within Python's recursion limit."""
_KNOWN_BY_REPR = (str, bytes, Number, Enum, range, PurePath, datetime.date, datetime.timedelta)
_MAPPINGS = (dict, MappingProxyType, ChainMap, UserDict)
"""Not every Mapping: `os.environ` is one, and differs from process to process."""
_FRAME_LIBRARIES = ("pandas", "polars")


class OwnGrader:
    """Calls `function(answer, expected)`, which may be async, and checks what it returns.

    A function that has further parameters named `task` or `tool_calls` is given those too.

    A plain function runs on threads, so that several answers are graded at once and no call is
    blocked. But one that sets a signal or writes a fixed scratch file goes wrong there, often
    without an error. So it is first tried both ways, and kept on this thread if they differ.

    Attributes:
        name: What a run calls it: `module:function`, or for an object, its name in angle brackets.
        fingerprint: A digest of the function, taken before it has graded anything.
    """

    def __init__(self, function: GraderFunction, name: str | None = None) -> None:
        if isinstance(function, type) or not callable(function):
            kind = "a class" if isinstance(function, type) else f"a {type(function).__name__}"
            raise InputError(
                f"`grader` is {kind}; give a grader's name, or a function of the answer and the "
                "expected answer."
            )
        parameters = _parameter_names(function)
        # Only for an object: as `module:function`, a release has given such a parameter the gold.
        if name is None and parameters[1:2] == ["task"]:
            raise InputError(
                "`grader`: its second parameter gets the expected answer. To see the task, write "
                "function(answer, expected, task)."
            )
        self.name = name or _name_of(function)
        self.fingerprint = fingerprint_of(function)
        self._function = function
        self._further_parameters = parameters[2:]
        self._works_on_threads: bool | None = None
        if inspect.iscoroutinefunction(function):
            self._works_on_threads = False

    def fingerprint_for(self, task: Task) -> str:
        """A digest of all that its verdicts on a task rest on, apart from the reply.

        A run refuses a task whose request or gold has changed, so only the row has to be added.
        """
        if "task" not in self._further_parameters:
            return self.fingerprint
        return _digest(self.fingerprint + json.dumps(task.row, sort_keys=True))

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


def was_an_object(name: str) -> bool:
    """Whether a grader was given as an object, so that its name is not enough to load it."""
    return name.startswith("<")


def _name_of(function: GraderFunction) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    name = str(getattr(function, "__name__", type(function).__name__))
    return f"<{name.strip('<>')}>"


def _parameter_names(function: GraderFunction) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []  # some functions that are written in C do not say


def _same_on_threads(calls: list[Callable[[], Any]]) -> bool:
    """Whether calls give the same results on concurrent threads as they do one after another."""
    in_turn = [_outcome(call) for call in calls]
    with ThreadPoolExecutor(2 * len(calls)) as threads:
        side_by_side = list(threads.map(_outcome, calls + calls))
    return side_by_side == in_turn + in_turn


def _outcome(call: Callable[[], Any]) -> str:
    """What a call returns, or the kind of error that it raises."""
    try:
        result = call()
    except (Exception, SystemExit) as error:
        return type(error).__name__
    if inspect.iscoroutine(result):  # from an async __call__, or a lambda around an async function
        result.close()
        return "a coroutine"
    return repr(result)


def fingerprint_of(function: GraderFunction) -> str:
    """A digest of a callable's code and of all that it refers to, the same in every process.

    It covers bytecode, constants, defaults and closures, the arguments of a partial, and the
    attributes of an instance. It follows globals into the user's other functions, classes and
    modules. It does not cover the insides of libraries, files that the function reads, or modules
    that it imports as it runs. Comments and line numbers do not change it.

    >>> def within(tolerance):
    ...     return lambda answer, expected: abs(float(answer) - float(expected)) < tolerance
    >>> len({fingerprint_of(within(tolerance)) for tolerance in (0.1, 0.1, 0.2)})
    2
    """
    return _digest(_Describer(_package_of(function)).describe(function))


class _Describer:
    """Turns a value into a text that holds no memory address and no order that varies by process.

    Args:
        package: The grader's own package. It counts as the user's code even if it is installed.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        # By id. Each value is kept beside its digest, so that its id is not used again.
        self._seen: dict[int, tuple[object, str]] = {}
        self._depth = 0

    def describe(self, value: object) -> str:
        """A simple value's repr, or a digest of any other's parts."""
        if value is None or isinstance(value, _KNOWN_BY_REPR):
            return repr(value)
        if self._depth == _DEEPEST:
            return "too deep"
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"
            self._depth += 1
            parts = [self.describe(part) for part in self._parts_of(value)]
            self._depth -= 1
            if isinstance(value, set | frozenset):
                parts.sort()
            self._seen[id(value)] = value, _digest(f"{type(value).__name__}{parts}")
        return self._seen[id(value)][1]

    def _parts_of(self, value: Any) -> list[object]:
        """The values that decide how this one behaves."""
        if isinstance(value, list | tuple | deque | set | frozenset):
            return list(value)
        if isinstance(value, _MAPPINGS):
            return list(value.items())
        if _is_frame_or_series(value):
            return [value.to_dict() if hasattr(value, "to_dict") else value.to_list()]
        if isinstance(value, np.ndarray):
            return [value.tolist()]
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if inspect.isbuiltin(value):
            return [value.__qualname__, value.__self__]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, SimpleNamespace) or self._is_users(type(value).__module__):
            return [type(value), object.__getstate__(value)]  # its __dict__ and its slots
        # A library's object, such as a client, has state that differs in every process. But it
        # may wrap a function of the user's, as functools.cache and staticmethod do.
        return [type(value), value.__wrapped__ if _is_wrapper(value) else None]

    def _function_parts(self, function: FunctionType) -> list[object]:
        """A function's code, defaults, closure and globals; for a library's, name and closure."""
        closure = list(_closure_values(function))
        # A decorator copies __module__ onto its wrapper, but not the globals.
        if not self._is_users(function.__globals__.get("__name__", "")):
            return [function.__module__, function.__qualname__, closure]
        code = function.__code__
        names = list(dict.fromkeys(_names_in(code)))
        used = self._named_values(function.__globals__, names, visited=set())
        return [code, function.__defaults__, function.__kwdefaults__, closure, used]

    def _named_values(
        self, namespace: dict[str, Any], names: list[str], visited: set[str]
    ) -> list[object]:
        """The values of these names in a namespace, and in the user's modules among those.

        For `helpers.check(...)`, the code holds only the names "helpers" and "check".
        """
        values = [namespace[name] for name in names if name in namespace]
        modules = [value for value in values if isinstance(value, ModuleType)]
        for module in modules:
            if module.__name__ not in visited and self._is_users(module.__name__):
                visited.add(module.__name__)
                values += self._named_values(vars(module), names, visited)
        return values

    def _class_parts(self, cls: type) -> list[object]:
        """A class's members and bases; for a library's class, only its name."""
        if not self._is_users(cls.__module__):
            return [cls.__module__, cls.__qualname__]
        # The other dunders are Python's own records, such as the line on which the class starts.
        members = {
            name: member
            for name, member in vars(cls).items()
            if not name.startswith("__") or isinstance(member, FunctionType)
        }
        return [members, cls.__bases__]

    def _is_users(self, module_name: str) -> bool:
        """Whether a module is the user's own code, and not a library."""
        package = module_name.partition(".")[0]
        if package == "thinkclock" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(module_name), "__file__", None) or ""
        is_installed = "site-packages" in file or "dist-packages" in file
        return package == self._package or not is_installed


def _package_of(function: GraderFunction) -> str:
    if isinstance(function, partial):
        return _package_of(function.func)
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _is_frame_or_series(value: object) -> bool:
    """Whether a value is a pandas or Polars frame or series, without importing either."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    return library in _FRAME_LIBRARIES and kind.__name__ in ("DataFrame", "Series")


def _is_wrapper(value: object) -> bool:
    """Whether it has `__wrapped__`. Asking a proxy or a mock in the usual way would create one."""
    return inspect.getattr_static(value, "__wrapped__", None) is not None


def _names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that some code names, also in its inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _closure_values(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None  # the variable has not been assigned yet


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_FINGERPRINT_DIGITS]
