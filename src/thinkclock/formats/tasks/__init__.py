"""A user's file of tasks: a table, a public set, a fine-tuning file, a request log or a batch.

That reader knew five columns, and took every cell as plain text. Today's makes other tasks of the
same file if it has a system text, tools, a schema, choices, a grader or messages in it. So a run
that was begun by the old reader is continued with this one.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import polars as pl

from thinkclock.core.chat import Request
from thinkclock.core.errors import listed, quoted
from thinkclock.core.tasks import CHOICE_LETTERS, Task, is_list_of_texts
from thinkclock.formats.cells import Table
from thinkclock.formats.deadlines import deadline_column
from thinkclock.formats.files import json_records, read_text
from thinkclock.formats.tables import JSON_SUFFIXES, Columns, from_records, read_table
from thinkclock.formats.tables.columns import column_key
from thinkclock.formats.tasks.choices import with_choices
from thinkclock.formats.tasks.rows import TaskRow, task_rows

_LOOKS_LIKE_CHOICES = r'^\[|^\{\s*"(\w|text|label)"'
"""A list, or an object whose keys are labels."""
_REQUEST_WRAPPERS = ("body", "request")
"""The fields under which OpenAI's batch format, and many logs, keep the request."""

_JSON_COLUMNS = ("messages", "tools", "tool_choice", "response_format", "choices")
_OPTIONAL = ("answer", "system", *_JSON_COLUMNS, "id", "scenario", "deadline", "grader")
_ALIASES = {
    "prompt": ("question", "problem"),
    "answer": ("target", "answerkey", "completion", "solution"),
    "choices": ("options",),
    "system": ("system_prompt",),
}
"""What public sets and fine-tuning files call our columns, best first."""

_PARTS_OF_A_PROMPT = (
    *("prompt", "question", "problem", "messages", "conversation", "conversations", "history"),
    *("context", "contexts", "passage", "article", "document", "documents", "table", "hint"),
    *("instruction", "instructions", "input", "system_message", "options", "functions"),
    *("image", "images", "image_url", "picture", "schema", "a", "option_a", "choice_a"),
)
_GOLD = (
    *("expected", "expected_output", "gold", "ground_truth", "reference", "label", "ideal"),
    *("output", "response", "answers", "correct_answer", "final_answer", "tool_calls"),
)
_SETTINGS = (
    *("temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens", "stop", "seed"),
    *("reasoning_effort", "parallel_tool_calls", "logit_bias", "chat_template_kwargs"),
    *("frequency_penalty", "presence_penalty"),
)
_REMEDIES = {
    ("rubric", "criteria"): "a judge takes one --rubric for all tasks",
    _PARTS_OF_A_PROMPT: "if the model needs that, put it in the prompt, or map it with --column",
    _GOLD: "if that is the gold answer, add --column answer=NAME",
    _SETTINGS: "every task is sampled alike, by --temperature, --seed and --answer-tokens",
}
"""The columns that look as if they matter, and what to do if one does."""


@dataclass(frozen=True)
class TaskFile:
    """What a file of tasks holds.

    Attributes:
        tasks: Its tasks, in order.
        has_conversations: Whether they were given as messages, and not as prompts.
        notes: How it was read, in sentences for the user.
        warnings: What may have been misread, or was left out.
    """

    tasks: list[Task]
    has_conversations: bool
    notes: list[str]
    warnings: list[str]


def read_tasks(path: Path, renames: Mapping[str, str] | None = None) -> TaskFile:
    """Read and check every row. `renames` maps any of our column names to the file's own."""
    columns = task_columns(renames or {})
    table = _table(path, columns)
    if _has_other_options(table, columns):
        columns = task_columns({**(renames or {}), "choices": ""})
        table = _table(path, columns)
    letters = _lettered_columns(table)
    if letters:
        columns = replace(columns, optional=columns.optional + letters)
        table = _with_choices_from(_table(path, columns), letters)
    table.cells = table.cells.with_columns(answer=table.answers("answer"))
    rows = list(task_rows(table))
    tasks = _tasks(table, rows)

    notes = column_notes(table, columns)
    ending_in_gold = sum(row.gold_message is not None for row in rows)
    if ending_in_gold:
        notes.append(_gold_message_note(rows, ending_in_gold))
    if any(task.answer_is_list for task in tasks):
        notes.append("A list as gold means any one of its items.")
    choices = with_choices(tasks, rows)
    return TaskFile(
        tasks=choices.tasks,
        has_conversations=any(row.is_conversation for row in rows),
        notes=[*notes, *choices.notes],
        warnings=[*table.warnings, *choices.warnings, *unused_column_warnings(table, columns)],
    )


def _table(path: Path, columns: Columns) -> Table:
    if path.suffix.lower() in JSON_SUFFIXES:
        records = json_records(read_text(path), path)
        return from_records(_unwrapped(records), columns, str(path))
    return read_table(path, columns)


def _unwrapped(records: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """The records, with the fields of any request that is wrapped in one beside its own."""
    for number, record in records:
        for wrapper in _REQUEST_WRAPPERS:
            request = record.get(wrapper) if isinstance(record, dict) else None
            if isinstance(request, dict) and "messages" in request:
                record = request | {k: value for k, value in record.items() if value is not None}
                del record[wrapper]
                if "custom_id" in record:
                    record["id"] = record.pop("custom_id")
        yield number, record


def _has_other_options(table: Table, columns: Columns) -> bool:
    """Whether a column was taken for the choices only by its name, as a log's `options` may be."""
    position = columns.match(table.header).get("choices")
    if position is None or "choices" in columns.renames:
        return False
    is_alias = column_key(table.header[position]) != "choices"
    return is_alias and not table.text("choices").str.contains(_LOOKS_LIKE_CHOICES).any()


def _lettered_columns(table: Table) -> tuple[str, ...]:
    """The columns A, B, C and so on, if they hold the options, as in MMLU's own CSV files."""
    keys = {column_key(name) for name in table.header}
    letters = tuple(takewhile(keys.__contains__, CHOICE_LETTERS.lower()))
    golds_are_letters = table.text("answer").str.to_lowercase().is_in(letters).fill_null(False)
    if len(letters) < 2 or "choices" in table.cells or not golds_are_letters.all():
        return ()
    return letters


def _with_choices_from(table: Table, letters: tuple[str, ...]) -> Table:
    """A table with the filled cells of those columns as its choices, each under its letter."""
    rows = table.cells.select(letters).iter_rows(named=True)
    choices = [json.dumps({key: text for key, text in row.items() if text}) for row in rows]
    table.cells = table.cells.with_columns(choices=pl.Series(choices))
    return table


def _tasks(table: Table, rows: list[TaskRow]) -> list[Task]:
    return [
        replace(row.task(id), scenario=scenario, deadline_s=deadline_s)
        for row, (id, scenario, deadline_s) in zip(rows, task_labels(table), strict=True)
    ]


def task_labels(table: Table) -> list[tuple[str, str | None, float | None]]:
    """Each row's id, scenario and deadline, which are checked a column at a time."""
    for column in ("id", "scenario"):
        if table.text(column).is_not_null().any():
            table.required(column, "fill it in, as other rows have one")
    numbers = pl.Series(range(1, table.cells.height + 1)).cast(pl.String)
    labels = pl.DataFrame(
        {
            "id": table.text("id").fill_null(numbers),
            "scenario": table.labels("scenario"),
            "deadline_s": deadline_column(table),
        }
    )
    repeated = ~labels.select("scenario", "id").to_struct().is_first_distinct()
    table.refuse("id", repeated, "an earlier row has it too, so give each task its own")
    return labels.rows()


def _gold_message_note(rows: list[TaskRow], count: int) -> str:
    which = "each" if count == len(rows) else f"{count:,} of them"
    if any(row.gold_message is not None and row.cell("answer") for row in rows):
        return f'The assistant\'s message that ends {which} is not sent; "answer" is the gold.'
    return f"The assistant's message that ends {which} is the gold reply, and is not sent."


def task_columns(renames: Mapping[str, str]) -> Columns:
    """The columns to look for, given the user's own names. An empty name leaves one out."""
    left_out = {ours for ours, theirs in renames.items() if not theirs and ours in _OPTIONAL}
    renames = {ours: theirs for ours, theirs in renames.items() if ours not in left_out}
    if "prompt" in renames and "messages" not in renames:
        left_out.add("messages")  # it would win over the column that the user has just named
    optional = tuple(name for name in _OPTIONAL if name not in left_out)
    columns = Columns(
        required=("prompt",),
        optional=optional,
        renames=renames,
        remedy="rename the one that holds it, or map your name with `columns` {}=THEIRS",
        aliases=_ALIASES,
        stand_ins={"prompt": "messages"},
        may_hold_json=("prompt", "answer", "system", *_JSON_COLUMNS),
    )
    columns.check_renames("task")
    return columns


def column_notes(table: Table, columns: Columns) -> list[str]:
    """Sentences that say which of a file's columns were read, and as what, and which were not."""
    read = []
    for ours, theirs in _used(table, columns).items():
        read.append(theirs if column_key(theirs) == ours else f"{theirs} (as {ours})")
    notes = [f"Columns read: {', '.join(read)}."]
    unused = _unused(table, columns)
    if unused:
        notes.append(f"Not used: {listed(unused)}.")
    return notes


def unused_column_warnings(table: Table, columns: Columns) -> list[str]:
    """A warning for each kind of column that is not used, though it looks as if it should be."""
    unused = _unused(table, columns)
    warnings = []
    for keys, remedy in _REMEDIES.items():
        names = [quoted(name) for name in unused if column_key(name) in keys]
        if names:
            verb = "is" if len(names) == 1 else "are"
            warnings.append(f"{table.name}: {listed(names)} {verb} not used; {remedy}.")
    return warnings


def _used(table: Table, columns: Columns) -> dict[str, str]:
    """The file's name of each column that is read, by ours."""
    used = {ours: table.header[at] for ours, at in columns.match(table.header).items()}
    if table.text("messages").is_not_null().all():
        used.pop("prompt", None)
    return used


def _unused(table: Table, columns: Columns) -> list[str]:
    used = _used(table, columns).values()
    return [name for name in table.header if name and name not in used]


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
