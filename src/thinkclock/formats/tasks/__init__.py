"""Reading a user's tasks: from a file, from rows in memory, or from `Task` objects.

A file may be a table, a public set, a fine-tuning file, a log of requests or a batch. Rows in
memory go through the same checks as its rows do.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import polars as pl

from thinkclock.core.chat import Json, Request, without_nulls
from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.tasks import CHOICE_LETTERS, Task, TaskKey, is_list_of_texts
from thinkclock.formats.cells import ROW, Table
from thinkclock.formats.deadlines import deadline_column
from thinkclock.formats.files import form_of, json_records, read_text
from thinkclock.formats.runs.packing import (
    DAMAGE,
    decode_task_line,
    encode_line,
    task_of,
    task_record,
)
from thinkclock.formats.tables import JSON_SUFFIXES, Columns, from_records, read_table
from thinkclock.formats.tables.columns import column_key
from thinkclock.formats.tables.records import without_null_fields
from thinkclock.formats.tasks.choices import with_choices
from thinkclock.formats.tasks.objects import storable_row
from thinkclock.formats.tasks.rows import (
    RowError,
    TaskRow,
    check_answer_fields,
    checked_messages,
    task_rows,
)

_IN_MEMORY = "`tasks`"
"""What messages call rows that came from no file."""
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
_RUBRIC = ("rubric", "criteria")


@dataclass(frozen=True)
class TaskFile:
    """What a file of tasks, or a list of them, holds.

    Attributes:
        tasks: Its tasks, in order.
        has_conversations: Whether they were given as messages, and not as prompts.
        notes: How it was read, in sentences for the user.
        warnings: What may have been misread, or was left out.
    """

    tasks: list[Task]
    has_conversations: bool
    notes: list[str]
    warnings: list[Notice]


def read_tasks(path: Path, renames: Mapping[str, str] | None = None) -> TaskFile:
    """Read and check every row. `renames` maps any of our column names to the file's own."""
    return _read(partial(_file_table, path), renames)


def tasks_of_rows(
    rows: Sequence[Any], renames: Mapping[str, str] | None, *, is_columnar: bool
) -> TaskFile:
    """Check rows that are in memory, as those of a file are checked.

    Args:
        rows: A dict for each task.
        renames: For any of our column names, the rows' own.
        is_columnar: Whether they come from columnar storage, which pads structs with nulls.
    """
    return _read(partial(_rows_table, rows, is_columnar), renames)


def checked_tasks(tasks: Sequence[Task]) -> TaskFile:
    """Check `Task` objects that a user built, and give them as a run will store them."""
    checked: dict[TaskKey, Task] = {}
    for number, given in enumerate(tasks, start=1):
        task = _checked_task(given, f"{_IN_MEMORY}, item {number}")
        if task.key in checked:
            raise InputError(f"{task.where} repeats the id {quoted(task.id)}; give each its own.")
        checked[task.key] = task
    warnings = []
    if any(_has_sampling_settings(task.request) for task in tasks):
        warnings.append(Notice("request_settings_unused"))
    return TaskFile(list(checked.values()), has_conversations=False, notes=[], warnings=warnings)


def _checked_task(given: object, place: str) -> Task:
    """Validate one user-built `Task`, and return it as a run would store and reload it."""
    if not isinstance(given, Task):
        raise InputError(f"{place} is a {type(given).__name__} among Tasks; use one kind for all.")
    if not isinstance(given.request, Request):
        raise InputError(f'{place}: its request is no Request; use Request.of_prompt("...").')
    try:
        # Reading its stored form back checks the type of every field.
        line = encode_line(task_record(replace(given, row=storable_row(given.row))))
        task = task_of(decode_task_line(line))
    except (*DAMAGE, AttributeError) as error:
        raise InputError(f"{place} has a field of the wrong type ({error}); see Task.") from None
    try:
        checked_messages(list(task.request.messages))
        check_answer_fields(task.request)
    except RowError as error:
        raise InputError(f"{place}: {error}.") from None
    if task.deadline_s is not None and not task.deadline_s > 0:
        raise InputError(f"{place}: deadline_s is {task.deadline_s}; use seconds above 0.")
    return replace(task, place=given.place or place)


def _has_sampling_settings(request: Request) -> bool:
    """Whether a request sets fields that a run ignores, such as temperature or headers."""
    settings = (request.max_tokens, request.temperature, request.seed)
    return bool(request.extra or request.headers) or any(each is not None for each in settings)


def _read(table_of: Callable[[Columns], Table], renames: Mapping[str, str] | None) -> TaskFile:
    """The tasks of a table. It may be read again, once its header has shown what to look for."""
    columns = _task_columns(renames or {})
    table = table_of(columns)
    if _has_other_options(table, columns):
        columns = _task_columns({**(renames or {}), "choices": ""})
        table = table_of(columns)
    letters = _lettered_columns(table)
    if letters:
        columns = replace(columns, optional=columns.optional + letters)
        table = _with_choices_from(table_of(columns), letters)
    table.cells = table.cells.with_columns(answer=table.answers("answer"))
    rows = list(task_rows(table))
    tasks = _tasks(table, rows)

    notes = _column_notes(table, columns)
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
        warnings=[*table.warnings, *choices.warnings, *_unused_column_warnings(table, columns)],
    )


def _file_table(path: Path, columns: Columns) -> Table:
    """Read a task file of any format as a table, keeping each whole row for graders."""
    if form_of(path) in JSON_SUFFIXES:
        records = json_records(read_text(path), path)
        table = from_records(_unwrapped(records), columns, str(path))
    else:
        table = read_table(path, columns)
    _add_whole_rows(table, path)
    return table


def _add_whole_rows(table: Table, path: Path) -> None:
    """Give the table of a JSON or Parquet file its whole rows. That of a sheet has them already."""
    if form_of(path) in JSON_SUFFIXES:
        table.rows = dict(json_records(read_text(path), path))
    elif form_of(path) == ".parquet":
        scan = pl.scan_parquet(path, glob=False)
        # Bytes cannot be stored, and a column of images may not even fit in memory.
        kinds = scan.collect_schema()
        storable = [name for name, kind in kinds.items() if "Binary" not in str(kind)]
        table.rows = dict(enumerate(scan.select(storable).collect().to_dicts(), start=1))


def _rows_table(rows: Sequence[Any], is_columnar: bool, columns: Columns) -> Table:
    """Build a table from rows in memory, keeping each whole row for graders."""
    records = []
    for number, row in enumerate(rows, start=1):
        record = _record(row, columns, f"{_IN_MEMORY}, row {number}")
        if is_columnar:
            record = {name: without_null_fields(cell) for name, cell in record.items()}
        records.append((number, record))
    table = from_records(_unwrapped(records), columns, _IN_MEMORY)
    table.rows = dict(enumerate(rows, start=1))
    return table


def _record(row: object, columns: Columns, place: str) -> Json:
    """A row in memory as a JSON record. A cell that JSON cannot hold is empty, if it is unused."""
    if not isinstance(row, Mapping):
        raise InputError(
            f"{place} is a {type(row).__name__}; write each row as a dict, such as "
            '{"prompt": "...", "answer": "..."}.'
        )
    header = [str(name) for name in row]
    cells = storable_row(row)
    for position in columns.match(header).values():
        if header[position] not in cells:
            raise InputError(
                f"{place}: {quoted(header[position])} holds an object that JSON cannot; use texts, "
                "numbers, lists and dicts."
            )
    return dict.fromkeys(header) | cells


def _unwrapped(records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Flatten each record that has its request under "body" or "request"."""
    for number, record in records:
        for wrapper in _REQUEST_WRAPPERS:
            request = record.get(wrapper) if isinstance(record, dict) else None
            if isinstance(request, dict) and "messages" in request:
                record = request | without_nulls(record)
                del record[wrapper]
                if "custom_id" in record:
                    record["id"] = record.pop("custom_id")
        yield number, record


def _has_other_options(table: Table, columns: Columns) -> bool:
    """Whether a column matched "choices" by its alias `options`, but holds something else."""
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
    """Each row's task, with its id, scenario, deadline and whole source row."""
    labelled = zip(rows, _task_labels(table), _whole_rows(table), strict=True)
    return [
        replace(row.task(id), scenario=scenario, deadline_s=deadline_s, row=whole_row)
        for row, (id, scenario, deadline_s), whole_row in labelled
    ]


def _whole_rows(table: Table) -> list[Json]:
    """The whole row of each task. A row that was skipped as empty has none."""
    return [storable_row(table.rows[number]) for number in table.cells[ROW]]


def _task_labels(table: Table) -> list[tuple[str, str | None, float | None]]:
    """Each row's id, scenario and deadline, which are checked a column at a time."""
    for column in ("id", "scenario"):
        table.required_if_used(column)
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
    """A note that `count` conversations end in an assistant message, which is not sent."""
    which = "each" if count == len(rows) else f"{count:,} of them"
    if any(row.gold_message is not None and row.cell("answer") for row in rows):
        return f'The assistant\'s message that ends {which} is not sent; "answer" is the gold.'
    return f"The assistant's message that ends {which} is the gold reply, and is not sent."


def _task_columns(renames: Mapping[str, str]) -> Columns:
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
        keep_rows=True,
        aliases=_ALIASES,
        stand_ins={"prompt": "messages"},
        may_hold_json=("prompt", "answer", "system", *_JSON_COLUMNS),
    )
    columns.check_renames("task")
    return columns


def _column_notes(table: Table, columns: Columns) -> list[str]:
    """Sentences that say which of a file's columns were read, and as what, and which were not."""
    read = []
    for ours, theirs in _used(table, columns).items():
        read.append(theirs if column_key(theirs) == ours else f"{theirs} (as {ours})")
    notes = [f"Columns read: {', '.join(read)}."]
    unused = _unused(table, columns)
    if unused:
        notes.append(f"Not used: {listed(unused)}.")
    return notes


def _unused_column_warnings(table: Table, columns: Columns) -> list[Notice]:
    """A warning for each kind of column that is not used, though it looks as if it should be."""
    unused = _unused(table, columns)
    warning_by_keys = {
        _RUBRIC: Notice("rubric_column_unused"),
        _PARTS_OF_A_PROMPT: Notice("prompt_column_unused"),
        _GOLD: Notice("gold_column_unused"),
        _SETTINGS: Notice("settings_column_unused"),
    }
    warnings = []
    for keys, warning in warning_by_keys.items():
        names = [name for name in unused if column_key(name) in keys]
        if names:
            warnings.append(warning.with_figures(file=table.name, columns=names))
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
    """Read a file as run format 1 did, to resume a run that was begun in that format.

    That reader knew five columns, and took every cell as plain text. Today's makes other tasks of
    the same file if it has a system text, tools, a schema, choices, a grader or messages in it.
    """
    mapped = {ours: theirs for ours, theirs in (renames or {}).items() if theirs}
    columns = Columns(("prompt", "answer"), ("id", "scenario", "deadline"), mapped, keep_rows=True)
    columns.check_renames("task")
    table = read_table(path, columns)
    _add_whole_rows(table, path)

    answers = table.text("answer")
    if table.decimal_comma:
        answers = answers.str.replace(r"^(-?\d+),(\d+)$", "$1.$2")
    table.required("prompt")
    rows = zip(table.text("prompt"), answers, _task_labels(table), strict=True)
    whole_rows = _whole_rows(table)
    tasks = [
        Task(
            id,
            Request.of_prompt(prompt),
            answer,
            scenario=scenario,
            deadline_s=deadline_s,
            answer_is_list=is_list_of_texts(answer),
            place=table.place(index),
            row=whole_rows[index],
        )
        for index, (prompt, answer, (id, scenario, deadline_s)) in enumerate(rows)
    ]
    warnings = [*table.warnings, _how_it_was_read(table, columns)]
    return TaskFile(tasks, has_conversations=False, notes=[], warnings=warnings)


def _how_it_was_read(table: Table, columns: Columns) -> Notice:
    """A warning that the file was read as in run format 1, naming the columns left out."""
    read = columns.match(table.header).values()
    left_out = [name for at, name in enumerate(table.header) if name and at not in read]
    return Notice("read_as_version1", file=table.name, left_out=left_out)
