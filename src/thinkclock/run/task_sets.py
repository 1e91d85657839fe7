"""From what a user gives as `tasks` to the tasks: a file, or a built-in family."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from thinkclock.core.errors import InputError, check_range, counted, quoted
from thinkclock.core.tasks import AGREE, Task
from thinkclock.formats.request_log import request_log_at
from thinkclock.formats.tasks import TaskFile, read_tasks, read_version1_tasks
from thinkclock.formats.tasks.logged import sample_of
from thinkclock.run.resuming import count_unchanged, tasks_of_version1_run
from thinkclock.tasks import gym
from thinkclock.tasks.chains import ANSWER_PREFIX, chains

FAMILY_COUNT = 20
"""How many tasks a family gives, unless the user says."""
LOG_COUNT = 100
"""The same, for a request log, which may hold millions."""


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
    warnings: Sequence[str] = ()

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
    source: str,
    count: int | None,
    seed: int,
    renames: Mapping[str, str] | None = None,
    out: Path | None = None,
) -> TaskSet:
    """A file's first `count` tasks, or that many of a family or a request log, by the seed.

    `renames` maps any of our column names to a file's own. `out` is the folder of the run that
    they are for: a file is read as it was for any results that are already there.
    """
    check_range("`count`", count, 1, 1_000_000)
    log = request_log_at(source)
    if log is not None:
        if renames:
            raise InputError(f"`columns` has no use for the request log {source}; leave it out.")
        sample = sample_of(log, count or LOG_COUNT, seed)
        return TaskSet(sample.tasks, AGREE, notes=sample.notes, warnings=sample.warnings)
    family = _family(source, count or FAMILY_COUNT, seed)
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
    file = _read_to_match(stored, Path(source), renames)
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
        notes=[f"{extent} from {source}.", *file.notes],
        warnings=file.warnings,
    )


def _read_to_match(
    stored: Sequence[Task], path: Path, renames: Mapping[str, str] | None
) -> TaskFile:
    """A file by today's reader, unless version 1's reproduces more of a run's stored tasks.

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
