"""Deadlines from the `deadline` setting, from files of observed ones, and from a table's column."""

import io
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from thinkclock.core.deadlines import Deadline, Deadlines, Observed, parse_deadline
from thinkclock.core.errors import InputError, counted, quoted
from thinkclock.core.notices import Note
from thinkclock.core.policy import UNNAMED_SCENARIO
from thinkclock.core.time import parse_duration
from thinkclock.formats.cells import CELL, ROW, Table
from thinkclock.formats.files import read_text
from thinkclock.formats.request_log import RequestLog, request_log_at
from thinkclock.formats.tables import SUFFIXES, Columns, from_delimited, is_delimited, read_table

_UNIT_S = {"deadline": 1, "deadline_s": 1, "deadline_ms": 0.001, "seconds": 1}
"""The columns that may hold observed deadlines, best first, each with its unit in seconds."""
_COLUMNS = Columns(
    required=(), optional=tuple(_UNIT_S), remedy='name the column "deadline"', keep_others=True
)
_BARE_VALUE = re.compile(r'\s*"?[-\d.,]+(e[-+]?\d+)?\s*[a-z]{0,3}"?\s*', re.IGNORECASE)
"""A line that is a number, perhaps with a unit or in quotes, and so is no header."""

_TOTAL = r"^((?i:(grand |sub-?)?totals?):?|\w+ Total)$"
"""Labels that mark a summary row anywhere in a table, such as "Total" or "chat Total"."""
_STATISTIC = (
    r"(?i)^(sum|summe|gesamt|somme|suma|totale|totaal|итого|合計|合计|total \S+|\w+ total"
    r"|average|avg|mean|median|min|minimum|max|maximum|count):?$"
)
"""Labels that may also name a kind of request, and so mark a summary only in the last rows."""

_SHOWN_ROUNDING = 0.005
"""The relative tolerance between a total and the sum, since spreadsheets save rounded cells."""
_FEWEST_SUMMED = 3
_TOO_MANY_FOR_CHANCE = 5
"""A few round numbers may add up by chance, as in 2, 3, 5, 10. This many do not."""


def read_deadlines(settings: Iterable[str]) -> Deadlines:
    """The deadlines that a user stated, each as a deadline in any form or as SCENARIO=DEADLINE."""
    stated: dict[str | None, Deadline] = {}
    logged: dict[str, Observed] = {}
    notes: list[Note] = []
    for setting in settings:
        scenario, text = _split_scenario(setting)
        if scenario in stated:
            whom = "for all scenarios" if scenario is None else f"for scenario {quoted(scenario)}"
            raise InputError(f"`deadline` is given twice {whom}; keep one, or write SCENARIO=5s.")
        log = request_log_at(text)
        if log is None:
            stated[scenario] = _read_deadline(text)
            continue
        overall, of_scenarios = _logged_deadlines(log, notes)
        stated[scenario] = overall if scenario is None else of_scenarios.get(scenario, overall)
        if scenario is None:
            logged = of_scenarios
    by_scenario = {name: deadline for name, deadline in stated.items() if name is not None}
    return Deadlines(stated.get(None), by_scenario, logged=logged, notes=tuple(notes))


def read_observed(path: Path) -> Observed:
    """The deadlines in a file: a table with a column of them, or bare values, one a line."""
    table = _observed_table(path)
    column = next(name for name in _UNIT_S if name in table.cells)
    table.required(column)
    seconds = deadline_column(table, column, _UNIT_S[column])
    return Observed(without_totals(table, seconds).to_numpy())


def deadline_column(table: Table, column: str = "deadline", unit_s: float = 1) -> pl.Series:
    """A column of deadlines, in seconds. An empty cell stays null.

    Args:
        table: The table.
        column: The column, whose cells are bare numbers or durations such as 250ms.
        unit_s: The unit of a bare number, in seconds.
    """
    if column not in table:
        return table.numbers(column)
    has_units = table.each(column, CELL.str.contains(r"\d\s*[a-zA-Z]+$")).any()
    if has_units:
        return _durations(table, column, unit_s)
    seconds = table.numbers(column) * unit_s
    table.refuse(column, seconds == 0, "use a number of seconds above 0")
    return seconds


def _logged_deadlines(log: RequestLog, notes: list[Note]) -> tuple[Observed, dict[str, Observed]]:
    """The per-call deadlines in a request log: overall, and by scenario. Appends to `notes`.

    A request's deadline is divided equally among the calls that it had left.
    """
    groups = log.grouped(lambda request: request.scenario or UNNAMED_SCENARIO)
    shares_s = {
        scenario: [each.deadline_s / each.calls_left for each in requests if each.deadline_s]
        for scenario, requests in groups.items()
    }
    every_s = [seconds for each in shares_s.values() for seconds in each]
    if not every_s:
        raise InputError(
            f'`deadline`: no request in {log.name} had a deadline; state one, as `deadline="5s"`.'
        )
    without = len(log.requests) - len(every_s)
    if without:
        notes.append(f"{log.name}: left out {counted(without, 'request')} with no deadline.")
    if len(groups) > 1:
        notes.append(f"Each scenario has its own deadlines from {log.name}.")
    notes += [*log.warnings, *log.models_note]
    return Observed(every_s), {name: Observed(each) for name, each in shares_s.items() if each}


def _durations(table: Table, column: str, unit_s: float) -> pl.Series:
    """The seconds in a column where at least one cell carries its unit."""
    table.refuse_unclear_points(column, CELL.str.replace(r"\s*[a-zA-Z]+$", ""))

    def seconds_in(text: str, where: str) -> float:
        if table.decimal_comma:
            text = text.replace(",", ".")
        if text[-1].isdigit():
            return parse_duration(f"{text}s", where) * unit_s
        return parse_duration(text, where)

    return table.parsed(column, seconds_in, pl.Float64)


def _split_scenario(setting: str) -> tuple[str | None, str]:
    """The scenario that a setting names, if any, and its deadline. A file's name may hold "="."""
    if "=" not in setting or os.path.isfile(setting):
        return None, setting
    scenario, _, text = setting.rpartition("=")
    return scenario.strip(), text


def _read_deadline(text: str) -> Deadline:
    """A deadline in any form. Text that only looks like a file's name gets a file's error."""
    if os.path.isfile(text) or text.lower().endswith((*SUFFIXES, ".txt")):
        return read_observed(Path(text))
    return parse_deadline(text)


def _observed_table(path: Path) -> Table:
    """The table in a file of deadlines. Bare values are given the header that they lack."""
    if not is_delimited(path):
        return read_table(path, _COLUMNS)
    text = read_text(path)
    first_line = text.lstrip().partition("\n")[0]
    if _BARE_VALUE.fullmatch(first_line):
        return from_delimited(io.StringIO(f"deadline\n{text}"), _COLUMNS, str(path), first_row=0)
    return from_delimited(io.StringIO(text), _COLUMNS, str(path))


def without_totals(table: Table, values: pl.Series) -> pl.Series:
    """A column's values, less any row that is labelled as their total and equals it.

    Raises:
        InputError: A row may be a summary or a value: it has only the label, or only the sum.
    """
    labels = _summary_labels(table)
    if not labels:
        _refuse_unlabelled_total(table, values)
        return values

    is_labelled = table.cells[ROW].is_in(list(labels))
    kept = values.filter(~is_labelled)
    total = float(kept.sum())
    for index in is_labelled.arg_true():
        if not math.isclose(values[index], total, rel_tol=_SHOWN_ROUNDING):
            label = labels[table.cells[ROW][index]]
            raise InputError(
                f"{table.place(index)} is labelled {quoted(label)}, so it may be a summary of "
                "other rows; remove it, or rename it if it is not."
            )
    return kept


def _summary_labels(table: Table) -> dict[int, str]:
    """The cell that labels a row as a summary, by the number of each row that has one."""
    cell = pl.col("cell")
    labels: dict[int, str] = dict(table.other_cells.filter(cell.str.contains(_TOTAL)).iter_rows())

    # A word such as "max" that several rows have is a kind of request.
    statistics = table.other_cells.filter(cell.str.contains(_STATISTIC)).filter(cell.is_unique())
    statistic_by_row = dict(statistics.iter_rows())
    for number in table.cells[ROW].reverse():
        if number in statistic_by_row:
            labels[number] = statistic_by_row[number]
        elif number not in labels:
            break
    return labels


def _refuse_unlabelled_total(table: Table, values: pl.Series) -> None:
    """Refuse a last value that is the sum of those above it, unless chance can explain that."""
    above = values.head(-1)
    last = values[-1]
    if len(above) < _FEWEST_SUMMED or not math.isclose(last, float(above.sum())):
        return

    is_round = math.isclose(last, float(f"{last:.2g}"))
    previous_row, last_row = table.cells[ROW].tail(2)
    named_rows = table.other_cells[ROW]
    lacks_name = previous_row in named_rows and last_row not in named_rows
    if len(above) < _TOO_MANY_FOR_CHANCE and is_round and not lacks_name:
        return
    raise InputError(
        f"{table.place(len(above))} equals the sum of the rows above it, so it may be their total; "
        "remove it, or move it up if it is not."
    )
