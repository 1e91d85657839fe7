"""Graders, and the names by which users ask for them. A grader never sees the thinking."""

import os
import re
from pathlib import Path

from thinkclock.core.errors import InputError, listed, load_object, quoted, suggestion
from thinkclock.core.tasks import AGREE, JUDGE_PREFIX, Grader, Task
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
from thinkclock.tasks.graders.data import grade_tool_calls
from thinkclock.tasks.graders.maths import grade_maths
from thinkclock.tasks.graders.maths_process import require_math_verify
from thinkclock.tasks.graders.numbers import grade_number
from thinkclock.tasks.graders.own import OwnGrader, was_an_object
from thinkclock.tasks.graders.texts import grade_choice, grade_text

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
    if was_an_object(name):
        raise InputError(
            f"{where}: {name} was a Python object, which a run cannot store; give it again as "
            "`grader`, or name another."
        )
    if is_own_grader(name):
        return OwnGrader(load_object(name, where), name)
    known = [*BUILT_IN, AGREE]
    raise InputError(
        f"{where}: {quoted(name)} is not a grader; use {listed(known)}, regex:PATTERN, "
        f"judge:PROVIDER:NAME or module:function.{suggestion(name, known)}"
    )


def load_grader_of_a_file(name: str, where: str) -> Grader:
    """Load a grader that a task file names. Only a module in the current folder is allowed.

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
    is_importable = ":" in name and not name.startswith((_PATTERN_PREFIX, JUDGE_PREFIX))
    return is_importable or was_an_object(name)


def _compiled(pattern: str, where: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"{where}: {quoted(pattern)} is not a pattern ({error}).") from None
