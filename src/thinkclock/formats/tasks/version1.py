"""A file of tasks, read as it was for runs of format version 1.

That reader knew five columns, and took every cell as plain text. Today's makes other tasks of the
same file if it has a system text, tools, a schema, choices, a grader or messages in it. So a run
that was begun by the old reader is continued with this one.
"""

from collections.abc import Mapping
from pathlib import Path

from thinkclock.core.errors import listed, quoted
from thinkclock.core.requests import Request
from thinkclock.core.tasks import Task, is_list_of_texts
from thinkclock.formats.cells import Table
from thinkclock.formats.tables import Columns, read_table
from thinkclock.formats.tasks import TaskFile, task_labels


def read_version1_tasks(path: Path, renames: Mapping[str, str] | None = None) -> TaskFile:
    """Read only the prompts, answers and labels. `renames` may map no other column."""
    mapped = {ours: theirs for ours, theirs in (renames or {}).items() if theirs}
    columns = Columns(("prompt", "answer"), ("id", "scenario", "deadline"), mapped)
    columns.check_renames("task")
    table = read_table(path, columns)

    answers = table.text("answer")
    if table.decimal_comma:
        answers = answers.str.replace(r"^(-?\d+),(\d+)$", "$1.$2")
    rows = zip(table.required("prompt"), answers, task_labels(table), strict=True)
    tasks = [
        Task(
            id,
            Request.of_prompt(prompt),
            answer,
            scenario=scenario,
            deadline_s=deadline_s,
            answer_is_list=is_list_of_texts(answer),
            place=table.place(index),
        )
        for index, (prompt, answer, (id, scenario, deadline_s)) in enumerate(rows)
    ]
    warnings = [*table.warnings, _how_it_was_read(table, columns)]
    return TaskFile(tasks, has_conversations=False, notes=[], warnings=warnings)


def _how_it_was_read(table: Table, columns: Columns) -> str:
    read = columns.match(table.header).values()
    left_out = [quoted(name) for at, name in enumerate(table.header) if name and at not in read]
    without = f", and without {listed(left_out, len(left_out))}" if left_out else ""
    return (
        f"{table.name} is read as it was when an earlier release began this run: as plain "
        f"text{without}. To use all that it holds, start a run in a new folder."
    )
