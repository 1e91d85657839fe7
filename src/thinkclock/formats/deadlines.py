"""Deadlines from flags, from files of observed ones, and from a table's column."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from thinkclock.core.deadlines import Deadline, Deadlines, Observed, parse_deadline
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.units import parse_duration
from thinkclock.formats.cells import Table
from thinkclock.formats.files import read_text
from thinkclock.formats.tables import JSON_SUFFIXES, SUFFIXES, Columns, from_delimited, read_table

_UNIT_OF = {"deadline": 1, "deadline_s": 1, "deadline_ms": 0.001, "seconds": 1}
_COLUMNS = Columns((), tuple(_UNIT_OF), remedy='name the column "deadline"')
_VALUE = re.compile(r'\s*"?[-\d.,]+(e[-+]?\d+)?\s*[a-z]{0,3}"?\s*', re.IGNORECASE)


def read_deadlines(flags: Iterable[str]) -> Deadlines:
    """Each flag is a deadline in any form, or SCENARIO=DEADLINE."""
    found: dict[str | None, Deadline] = {}
    for flag in flags:
        scenario, equals, text = ("", "", flag) if os.path.isfile(flag) else flag.rpartition("=")
        if (name := scenario.strip() if equals else None) in found:
            whom = "for all scenarios" if name is None else f"for scenario {quoted(name)}"
            raise InputError(f"--deadline is given twice {whom}; keep one, or write SCENARIO=5s.")
        is_file = os.path.isfile(text) or text.lower().endswith((*SUFFIXES, ".txt"))
        found[name] = read_observed(Path(text)) if is_file else parse_deadline(text)
    return Deadlines(found.get(None), {key: each for key, each in found.items() if key is not None})


def read_observed(path: Path) -> Observed:
    """A table with a column of deadlines, or bare values, one a line."""
    table = _bare_values(path) or read_table(path, _COLUMNS)
    column = next(name for name in _UNIT_OF if name in table.cells)
    table.required(column)
    return Observed(deadline_column(table, column, _UNIT_OF[column]).to_numpy())


def deadline_column(table: Table, column: str = "deadline", unit_s: float = 1) -> pl.Series:
    """Seconds, from cells that are bare numbers or durations such as 250ms."""
    if table.text(column).str.contains(r"\d\s*[a-zA-Z]+$").any():

        def parse(text: str, where: str) -> float:
            text = text.replace(",", ".") if table.decimal_comma else text
            bare = text[-1].isdigit()
            return (
                parse_duration(f"{text}s", where) * unit_s if bare else parse_duration(text, where)
            )

        return table.parsed(column, parse)
    seconds = table.numbers(column) * unit_s
    table.refuse(column, seconds == 0, "use a number of seconds above 0")
    return seconds


def _bare_values(path: Path) -> Table | None:
    if path.suffix.lower() in (".parquet", ".xlsx", *JSON_SUFFIXES):
        return None
    text = read_text(path)
    if not _VALUE.fullmatch(text.lstrip().partition("\n")[0]):
        return None
    return from_delimited(f"deadline\n{text}", _COLUMNS, str(path), first_row=0)
