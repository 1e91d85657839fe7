"""From what a user gives as `tasks` to the tasks: a file, a built-in family, or objects."""

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

from thinkclock.core.errors import InputError, check_range, counted, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.tasks import AGREE, Task
from thinkclock.formats.request_log import request_log_at
from thinkclock.formats.tasks import (
    TaskFile,
    checked_tasks,
    read_tasks,
    read_version1_tasks,
    tasks_of_rows,
)
from thinkclock.formats.tasks.logged import sample_of
from thinkclock.formats.tasks.objects import is_columnar, rows_of
from thinkclock.run.resuming import count_unchanged, tasks_of_version1_run
from thinkclock.tasks import gym
from thinkclock.tasks.chains import ANSWER_PREFIX, chains

TaskSource: TypeAlias = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | Iterable[Any]
"""A file or a family's name; or a data frame, or any iterable of dicts or of Tasks."""

_MOST_TASKS = 1_000_000
_FAMILY_COUNT = 20
"""How many tasks a family gives, unless the user says."""
_LOG_COUNT = 100
"""How many tasks are sampled from a request log by default. It may hold millions."""


@dataclass(frozen=True)
class TaskSet:
    """Tasks, with the settings that suit them.

    Attributes:
        tasks: The tasks.
        grader: The grader to use, unless the user names one.
        answer_prefix: How a forced answer starts, unless the user says.
        notes: Where they came from and how they were read, in sentences for the user.
        warnings: What may have been misread, or was left out.
    """

    tasks: Sequence[Task]
    grader: str = "auto"
    answer_prefix: str = ""
    notes: Sequence[str] = ()
    warnings: Sequence[Notice] = ()

    def with_system(self, text: str | None) -> "TaskSet":
        """The same tasks, with any system text put before the messages of each."""
        if text is None:
            return self
        return replace(
            self,
            tasks=[replace(task, request=task.request.with_system(text)) for task in self.tasks],
            notes=[*self.notes, f"Each starts with the system text {quoted(text, 40)}."],
        )


def load_tasks(
    source: TaskSource,
    count: int | None,
    seed: int,
    renames: Mapping[str, str] | None = None,
    out: Path | None = None,
) -> TaskSet:
    """The first `count` tasks of a source; or of a family or a request log, a seeded sample.

    `renames` maps any of our column names to a file's own. `out` is the folder of the run that
    they are for: a file is read as it was for any results that are already there.
    """
    check_range("`count`", count, 1, _MOST_TASKS)
    if not isinstance(source, str | os.PathLike):
        return _objects(source, count, renames)
    source = str(os.fspath(source))
    log = request_log_at(source)
    if log is not None:
        if renames:
            raise InputError(f"`columns` has no use for the request log {source}; leave it out.")
        sample = sample_of(log, count or _LOG_COUNT, seed)
        tasks = TaskSet(sample.tasks, notes=sample.notes, warnings=sample.warnings)
        return tasks if sample.tasks[0].has_gold else replace(tasks, grader=AGREE)
    family = _family(source, count or _FAMILY_COUNT, seed)
    if family is None:
        return _file(source, count, renames, out)
    if renames:
        raise InputError(f"`columns` is for a file, and {source} is a family; leave it out.")
    note = f"{counted(len(family.tasks), 'task')} from the family {source}."
    return replace(family, notes=[note])


def _family(source: str, count: int, seed: int) -> TaskSet | None:
    """The tasks of the family of this name; None if there is no such family."""
    if source in ("chains", "chains-plain"):
        tasks = chains(count, seed, recheck=source == "chains")
        return TaskSet(tasks, answer_prefix=ANSWER_PREFIX)
    library, _, name = source.partition(":")
    if library == gym.NAME:
        return TaskSet(gym.generate(name, count, seed), grader=gym.NAME)
    return None


def _file(
    source: str, count: int | None, renames: Mapping[str, str] | None, out: Path | None
) -> TaskSet:
    if not os.path.exists(source):
        raise InputError(
            f"`tasks`: {quoted(source, 200)} is not a file or a family; the families are "
            f"chains, chains-plain and {gym.NAME}:NAME."
        )
    stored = [] if out is None else tasks_of_version1_run(out)
    return _task_set(_read_to_match(stored, Path(source), renames), count, f"from {source}")


def _objects(source: object, count: int | None, renames: Mapping[str, str] | None) -> TaskSet:
    """The tasks of an in-memory source: a data frame, or an iterable of dicts or Tasks."""
    rows = rows_of(source)
    # A stream may never end, so no more of it is read than is needed.
    most = None if isinstance(rows, Sized) else count or _MOST_TASKS + 1
    items = list(islice(rows, most))
    if not items:
        raise InputError("`tasks` is empty; give at least one.")
    if len(items) > _MOST_TASKS:
        raise InputError(f"`tasks` has over {_MOST_TASKS:,} rows; give fewer, or add `count`.")
    if not isinstance(items[0], Task):
        read = tasks_of_rows(items, renames, is_columnar=is_columnar(source))
    elif renames:
        raise InputError("`columns` is for rows, and these are Tasks; leave it out.")
    else:
        read = checked_tasks(items)
    return _task_set(read, count, "in memory")


def _task_set(file: TaskFile, count: int | None, origin: str) -> TaskSet:
    """The first `count` of the tasks that were read, with the grader that suits them."""
    tasks = file.tasks[:count]
    extent = counted(len(file.tasks), "task")
    if len(tasks) < len(file.tasks):
        extent = f"The first {len(tasks):,} of {extent}"

    # Logged requests are expected to have no gold. A table of prompts that has none more likely
    # holds it under a name that we do not know, so there the user has to ask for agreement.
    is_log = file.has_conversations and not any(task.has_gold for task in file.tasks)
    return TaskSet(
        tasks,
        grader=AGREE if is_log else "auto",
        notes=[f"{extent} {origin}.", *file.notes],
        warnings=file.warnings,
    )


def _read_to_match(
    stored: Sequence[Task], path: Path, renames: Mapping[str, str] | None
) -> TaskFile:
    """Read a task file, with format 1's reader if that matches more of a run's stored tasks.

    The closer reading is taken even if it is not exact, so that the refusal which follows names a
    task that really changed.
    """
    if not stored:
        return read_tasks(path, renames)
    try:
        old = read_version1_tasks(path, renames)
    except InputError:
        return read_tasks(path, renames)  # the file, or `renames`, needs today's reader
    unchanged_in_old = count_unchanged(stored, old.tasks)
    try:
        new = read_tasks(path, renames)
    except InputError:
        # A column that was ignored may hold anything, such as "tools" in plain words.
        if unchanged_in_old:
            return old
        raise
    return old if unchanged_in_old > count_unchanged(stored, new.tasks) else new
