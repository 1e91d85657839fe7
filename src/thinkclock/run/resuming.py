"""Whether a command may add to the run that is already in its folder."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from thinkclock.core.errors import InputError, quoted
from thinkclock.core.records import RunConfig, TaskRecord
from thinkclock.core.reply import Identity
from thinkclock.core.tasks import Task
from thinkclock.formats.runs.folder import CONFIG, LOG, Run, began_as_version1, is_run, read_run
from thinkclock.formats.runs.packing import task_record
from thinkclock.models.protocol import Control, Prefill

_MAY_CHANGE = (
    *("base_url", "task_source", "world"),  # a server or a file may move, and worlds may be added
    *("grader", "judge_base_url", "rubric", "ticket_grader_fingerprint"),  # compared elsewhere
)
_ARGUMENT_NAMES = {"ticket_grader": "grader"}
"""What the user calls a stored setting, where that differs."""


def earlier_run(path: Path, config: RunConfig, tasks: Sequence[Task]) -> Run | None:
    """The run that these settings would add to; None if the folder holds no results.

    Raises InputError if new trials could not be compared with those that are there.
    """
    if not is_run(path):
        _refuse_orphaned_log(path)
        return None
    run = read_run(path)
    if not run.has_results:
        return None
    _refuse_other_settings(run, config)
    _refuse_other_tasks(run, tasks)
    return run


def needs_new_task_file(run: Run, tasks: Sequence[Task]) -> bool:
    """Whether a task has been added, or has a row that differs from the stored one."""
    stored_rows = {task.key: task.row for task in run.tasks()}
    return any(stored_rows.get(task.key) != task.row for task in tasks)


def tasks_of_version1_run(path: Path) -> list[Task]:
    """The tasks of the run in a folder, if it was begun in format version 1 and has results."""
    if not began_as_version1(path):
        return []
    run = read_run(path)
    return run.tasks() if run.has_results else []


def count_unchanged(stored: Sequence[Task], tasks: Sequence[Task]) -> int:
    """How many of a run's stored tasks are among these, as they were."""
    given = {task.key: _as_compared(task) for task in tasks}
    return sum(given.get(task.key) == _as_compared(task) for task in stored)


def kept_control(earlier: Run | None, asked: Control | None) -> Control | None:
    """The control to require. A run that has enforced a token budget keeps its control."""
    if earlier is None or earlier.check is None:
        return asked
    used = Control(earlier.check.control)
    if used is Control.EFFORT:
        return asked  # it has enforced no number yet
    if asked is not None and asked is not used:
        raise InputError(f'{earlier.path} was made with `control="{used}"`; choose another `out`.')
    return used


def kept_prefill(earlier: Run | None) -> Prefill | None:
    """The prefill that a run has used to force answers, if any. Older runs all used CONTENT."""
    if earlier is None or earlier.check is None or earlier.check.control != Control.CUT:
        return None
    return Prefill(earlier.check.prefill or Prefill.CONTENT)


def kept_identity(earlier: Run | None) -> Identity:
    """What the server called its model when a run's results were made, if that is known."""
    if earlier is None or earlier.check is None or not earlier.has_results:
        return Identity()
    return Identity(earlier.check.upstream_model, earlier.check.fingerprint)


def kept_brief_prefix(earlier: Run | None) -> str | None:
    """How a run's brief answers start, if it has had endings."""
    if earlier is None or earlier.check is None:
        return None
    return earlier.check.brief_prefix


def _refuse_orphaned_log(path: Path) -> None:
    """Refuse a folder that has a log but no config, since its trials' settings are unknown."""
    log = path / LOG
    if log.is_file() and log.stat().st_size > 0:
        raise InputError(
            f"{path} holds a log but no {CONFIG}, so its settings are unknown. The log is left as "
            f"it is; restore {CONFIG}, or choose another `out`."
        )


def _refuse_other_settings(run: Run, config: RunConfig) -> None:
    if run.is_played != (config.world is not None):
        raise InputError(f"{run.path} was made by another command; choose another `out`.")
    stored = _compared_settings(run.config)
    for name, value in _compared_settings(config).items():
        if stored[name] != value:
            setting = _ARGUMENT_NAMES.get(name, name)
            raise InputError(
                f"{run.path} was made with a different {setting} ({quoted(stored[name])}, not "
                f"{quoted(value)}); give the same `{setting}`, or choose another `out`."
            )


def _compared_settings(config: RunConfig) -> dict[str, object]:
    """The settings that may not change, as JSON gives them back: a tuple becomes a list."""
    settings = msgspec.json.decode(msgspec.json.encode(config))
    # It is stored among a world's options, but the user gives it as an argument of its own.
    settings["observe"] = (settings["options"] or {}).pop("observe", None)
    return {name: value for name, value in settings.items() if name not in _MAY_CHANGE}


def _refuse_other_tasks(run: Run, tasks: Sequence[Task]) -> None:
    """Tasks may be added to a measurement. None may change or go."""
    given = {task.key: task for task in tasks}
    stored = run.tasks()
    for task in stored:
        if task.key not in given:
            raise _other_task_set(run, f"its task {quoted(task.id)} is missing")
        if _as_compared(given[task.key]) != _as_compared(task):
            raise _other_task_set(run, f"its task {quoted(task.id)} has changed")
    if run.is_played and len(given) > len(stored):
        raise _other_task_set(run, "more tasks would change the tickets of every episode")


def _as_compared(task: Task) -> TaskRecord:
    """The part of a task that may not change.

    Its row is for graders only, and run format 1 did not store `answer_is_list`.
    """
    return msgspec.structs.replace(task_record(task), answer_is_list=False, row=None)


def _other_task_set(run: Run, cause: str) -> InputError:
    return InputError(
        f"{run.path} was made with a different task set: {cause}; choose another `out`. To add "
        "tasks to a file that has no ids, put them at its end. If the file has a column such as "
        "system that the run was made without, leave that out with `columns` system=."
    )
