"""A table from named fields: JSON records, a Polars or pandas frame, or a Parquet file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars as pl

from thinkclock.core.errors import InputError, quoted
from thinkclock.core.trials import BLOCK_ROWS
from thinkclock.formats.cells import ROW, Table, check_row_count
from thinkclock.formats.files import check_file
from thinkclock.formats.tables.columns import Columns, column_key


def from_records(records: Iterable[tuple[int, Any]], columns: Columns, name: str) -> Table:
    """The wanted fields of some records. A field that a record lacks is an empty cell.

    Args:
        records: Each record's number, for messages, and the record.
        columns: The fields to look for.
        name: The file, for messages.
    """
    # Records mostly share their keys, so each distinct set of keys is matched only once.
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    cells: dict[str, list[str | None]] = {ours: [] for ours in columns.names}
    numbers = []
    list_cells = set()
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{name}, row {number}: not a JSON object; write one object a line.")
        keys = tuple(record)
        if keys not in layouts:
            layouts[keys] = {ours: keys[at] for ours, at in columns.match(keys).items()}
        their_key = layouts[keys]
        numbers.append(number)
        for ours, column in cells.items():
            column.append(_cell_text(record.get(their_key.get(ours))))
        for ours in columns.may_hold_json:
            if isinstance(record.get(their_key.get(ours)), list):
                list_cells.add((number, ours))

    header = _header(layouts)
    warnings = []
    if numbers:  # With no records, the error to give is that there are no rows.
        warnings = columns.check(header, name)
    found = {ours: cells[ours] for ours in columns.match(header)}
    try:
        frame = pl.DataFrame(found, dict.fromkeys(found, pl.String))
    except (UnicodeError, TypeError):  # JSON can hold half of a surrogate pair; UTF-8 cannot.
        raise InputError(f"{name} holds a broken Unicode escape; save it as UTF-8.") from None
    table = Table.tidied(name, [frame.with_columns(pl.Series(ROW, numbers))], warnings)
    table.header = header
    table.list_cells = list_cells
    return table


def _header(layouts: Iterable[tuple[str, ...]]) -> list[str]:
    """Every key that any record has, in one spelling each."""
    spellings = {}
    for keys in layouts:
        for key in keys:
            spellings[column_key(key)] = key
    return list(spellings.values())


def _cell_text(value: object) -> str | None:
    """A JSON value as the text of a cell."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        return json.dumps(value)
    return str(value)


def from_frame(frame: Any, columns: Columns, name: str = "the data frame") -> Table:
    """The wanted columns of a Polars or pandas data frame. `name` is for messages."""
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, type) or not hasattr(frame, "columns"):
        raise InputError(f"Expected a path or a data frame, not {type(frame).__name__}.")

    header = list(frame.columns)
    warnings = columns.check(header, name)
    cells = {}
    list_cells: set[tuple[int, str]] = set()
    for ours, position in columns.match(header).items():
        if not isinstance(frame, pl.DataFrame):
            cells[ours] = _pandas_text(frame.iloc[:, position])
            continue
        column = frame.to_series(position)
        if column.dtype.is_nested() and ours in columns.may_hold_json:
            cells[ours] = _json_text(column, f"{name}: {quoted(ours)}")
            if not isinstance(column.dtype, pl.Struct):
                list_cells.update((at + 1, ours) for at in column.is_not_null().arg_true())
        else:
            cells[ours] = _plain_column(column, f"{name}: {quoted(ours)}")
    blocks = pl.DataFrame(cells).with_row_index(ROW, offset=1).iter_slices(BLOCK_ROWS)
    table = Table.tidied(name, blocks, warnings, pack=columns.pack)
    table.header = [str(each) for each in header]
    table.list_cells = list_cells
    return table


def read_parquet(path: Path, columns: Columns) -> Table:
    """The wanted columns of a Parquet file. The others, often transcripts, are never loaded."""
    check_file(path)
    try:
        scan = pl.scan_parquet(path, glob=False)
        header = scan.collect_schema().names()
        warnings = columns.check(header, str(path))
        check_row_count(str(path), scan.select(pl.len()).collect().item())
        wanted = {header[position] for position in columns.match(header).values()}
        frame = scan.select(wanted).collect()
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{path} is not a readable Parquet file ({error}); save it again."
        ) from None
    table = from_frame(frame, columns, str(path))
    # Only the whole header shows the columns that were ignored.
    table.header = header
    table.warnings = warnings
    return table


def _plain_column(column: pl.Series, where: str) -> pl.Series:
    """A Polars column that can be cast to text. Nested and temporal types are refused."""
    if column.dtype.is_nested() or column.dtype.is_temporal():
        raise InputError(f"{where} is {column.dtype}; use text or numbers.")
    return column


def _json_text(column: pl.Series, where: str) -> pl.Series:
    """A column of lists or structs, as the JSON of each."""
    try:
        texts = [
            None if v is None else json.dumps(without_null_fields(v)) for v in column.to_list()
        ]
    except TypeError:
        raise InputError(f"{where} is {column.dtype}; use only what JSON can hold.") from None
    return pl.Series(texts, dtype=pl.String)


def without_null_fields(value: Any) -> Any:
    """A value without its null fields, which Polars adds to give all structs the same keys."""
    if isinstance(value, dict):
        return {name: without_null_fields(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_null_fields(item) for item in value]
    return value


def _pandas_text(column: Any) -> pl.Series:
    """A pandas column as text. There, NaN is how an empty cell is written."""
    pairs = zip(column.tolist(), column.isna(), strict=True)
    return pl.Series([None if empty else str(value) for value, empty in pairs], dtype=pl.String)
