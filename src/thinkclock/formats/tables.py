"""Find the wanted columns in a table as people save it: CSV, JSONL, Parquet, xlsx or a frame."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import fastexcel
import polars as pl

from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.formats.cells import ROW, Table
from thinkclock.formats.files import MAX_ROWS, check_file, json_values, open_zip, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *JSON_SUFFIXES)
SEPARATORS = ",;\t|"
HEADER_SEARCH_ROWS = 50
_BATCH_ROWS = 50_000

Line: TypeAlias = tuple[int, Sequence[str | None]]


def column_key(name: object) -> str:
    """
    >>> column_key(" Output Tokens ")
    'output_tokens'
    """
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Columns:
    """The columns that a kind of table has. With none required, any one will do.

    `renames` maps our names to a file's own.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    remedy: str = "rename the one that holds it"

    def match(self, header: Sequence[object]) -> dict[str, int]:
        keys = [column_key(name) for name in header]
        wanted = {name: self._key(name) for name in self.required + self.optional}
        return {name: keys.index(key) for name, key in wanted.items() if key in keys}

    def check(self, header: Sequence[object], source: str) -> list[str]:
        """Refuse a header that lacks or repeats a column. Returns warnings of near misses."""
        found, keys = self.match(header), [column_key(name) for name in header]
        names = [str(name).strip() for name in header if name]
        spare = [name for name in names if column_key(name) not in map(self._key, found)]
        for name in (*self.renames, *(self.required or (() if found else self.optional))):
            if name not in found:
                theirs = self.renames.get(name, name)
                raise InputError(
                    f"{source} has no column {quoted(theirs)}, only {listed(map(quoted, names))}; "
                    f"{self.remedy.format(name)}.{suggestion(theirs, spare)}"
                )
        for name in found:
            if keys.count(self._key(name)) > 1:
                raise InputError(f"{source} has two columns named {quoted(name)}; remove one.")
        absent = [name for name in self.optional if name not in found]
        return [
            f"{source}: the column {quoted(name)} is ignored.{hint}"
            for name in spare
            if (hint := suggestion(column_key(name), absent, cutoff=0.75))
        ]

    def _key(self, name: str) -> str:
        return column_key(self.renames.get(name, name))


def read_table(path: Path, columns: Columns) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path, columns)
    if suffix == ".xlsx":
        return _workbook(path, columns)
    text = read_text(path)
    if suffix in JSON_SUFFIXES:
        return from_records(json_records(text, path), columns, str(path))
    return from_delimited(text, columns, str(path))


def json_records(text: str, name: object) -> Iterator[tuple[int, Any]]:
    """The numbered records of JSON Lines, or of a JSON list."""
    for line, value in json_values(text, name):
        yield from enumerate(value, start=1) if isinstance(value, list) else [(line, value)]


def from_records(records: Iterable[tuple[int, Any]], columns: Columns, name: str) -> Table:
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    cells: dict[str, list[str | None]] = {key: [] for key in columns.required + columns.optional}
    numbers = []
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{name}, row {number}: not a JSON object; write one object a line.")
        if (keys := tuple(record)) not in layouts:
            layouts[keys] = {ours: keys[at] for ours, at in columns.match(keys).items()}
        numbers.append(number)
        for ours, column in cells.items():
            value = record.get(layouts[keys].get(ours))
            column.append(value if value is None or isinstance(value, str) else _json_text(value))
    header = {column_key(key): key for keys in layouts for key in keys}
    warnings = columns.check(list(header.values()), name) if numbers else []
    found = {ours: cells[ours] for ours in columns.match(list(header))}
    try:
        frame = pl.DataFrame(found, dict.fromkeys(found, pl.String))
    except (UnicodeError, TypeError):
        raise InputError(f"{name} holds a broken Unicode escape; save it as UTF-8.") from None
    return _finish(name, frame.with_columns(pl.Series(ROW, numbers)), warnings)


def from_frame(frame: Any, columns: Columns, name: str = "the data frame") -> Table:
    """A Polars or pandas data frame. In pandas, NaN is how an empty cell is written."""
    if not hasattr(frame, "columns"):
        raise InputError(f"Expected a path or a data frame, not {type(frame).__name__}.")
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    warnings = columns.check(list(frame.columns), name)
    cells = {}
    for ours, at in columns.match(list(frame.columns)).items():
        if isinstance(frame, pl.DataFrame):
            if (series := frame.to_series(at)).dtype.is_nested() or series.dtype.is_temporal():
                raise InputError(f"{name}: {quoted(ours)} is {series.dtype}; use text or numbers.")
            cells[ours] = series.cast(pl.String)
        else:
            column = frame.iloc[:, at]
            pairs = zip(column.tolist(), column.isna(), strict=True)
            cells[ours] = pl.Series([None if gap else str(v) for v, gap in pairs], dtype=pl.String)
    return _finish(name, pl.DataFrame(cells).with_row_index(ROW, offset=1), warnings)


def from_delimited(text: str, columns: Columns, name: str, first_row: int = 1) -> Table:
    def lines(separator: str, whole: bool) -> Iterator[Line]:
        source = io.StringIO(text if whole else text[:1_000_000])
        reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
        number = first_row
        try:
            for number, cells in enumerate(reader, start=first_row):
                yield number, cells
        except csv.Error as error:
            raise InputError(f"{name}, row {number + 1}: {error}; check its quotes.") from None

    def fit(separator: str) -> tuple[int, int]:
        return max(
            (_fit(cells, columns) for _, cells in _top(lines(separator, False))), default=(0, 0)
        )

    separator = max(SEPARATORS, key=fit)
    table = _from_lines(lines(separator, True), columns, name)
    table.decimal_comma = separator == ";"
    return table


def _top(lines: Iterator[Line]) -> list[Line]:
    return list(islice(lines, HEADER_SEARCH_ROWS))


def _fit(cells: Sequence[str | None], columns: Columns) -> tuple[int, int]:
    """How much a row looks like the header: the names that it matches, then its width."""
    return len(columns.match(cells)), sum(map(bool, cells))


def _from_lines(lines: Iterator[Line], columns: Columns, name: str) -> Table:
    top = _top(lines)
    if not any(any(cells) for _, cells in top):
        raise InputError(f"{name} has no rows; it needs a header and at least one row.")
    start = max(range(len(top)), key=lambda at: _fit(top[at][1], columns))
    header = top[start][1]
    warnings, found = columns.check(header, name), columns.match(header)
    width = max(at for at, cell in enumerate(header) if cell) + 1
    body, parts = _even(chain(top[start + 1 :], lines), width, name), []
    while batch := list(islice(body, _BATCH_ROWS)):
        part = {ours: [cells[at] for _, cells in batch] for ours, at in found.items()}
        frame = pl.DataFrame(part, dict.fromkeys(part, pl.String))
        parts.append(frame.with_columns(pl.Series(ROW, [number for number, _ in batch])))
    return _finish(name, pl.concat(parts) if parts else pl.DataFrame(), warnings)


def _even(lines: Iterator[Line], width: int, name: str) -> Iterator[Line]:
    """The rows that line up with the header. Any other row has to be blank."""
    for number, cells in lines:
        if len(cells) == width or (len(cells) > width and _blank(cells[width:])):
            yield number, cells
        elif not _blank(cells):
            raise InputError(
                f"{name}, row {number}: found {len(cells)} cells under a header of {width}; mend "
                "or remove the row, and put quotes around text that holds the separator."
            )


def _blank(cells: Sequence[str | None]) -> bool:
    return not any(cell and cell.strip() for cell in cells)


def _parquet(path: Path, columns: Columns) -> Table:
    check_file(path)
    try:
        scan = pl.scan_parquet(path, glob=False)
        header = scan.collect_schema().names()
        warnings = columns.check(header, str(path))
        _check_rows(str(path), scan.select(pl.len()).collect().item())
        frame = scan.select({header[at] for at in columns.match(header).values()}).collect()
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{path} is not a readable Parquet file ({error}); save it again."
        ) from None
    table = from_frame(frame, columns, str(path))
    table.warnings = warnings
    return table


def _workbook(path: Path, columns: Columns) -> Table:
    with open_zip(path):
        try:
            book = fastexcel.read_excel(path)
            sheets = {
                name: book.load_sheet(
                    name, header_row=None, skip_rows=0, dtypes="string"
                ).to_polars()
                for name in book.sheet_names
            }
        except fastexcel.FastExcelError as error:
            cause = str(error).splitlines()[0]
            raise InputError(
                f"{path} is not a readable workbook ({cause}); save it as CSV."
            ) from None
    fitting = [
        name
        for name, sheet in sheets.items()
        if any(
            set(columns.required) <= set(columns.match(cells)) != set()
            for cells in sheet.head(HEADER_SEARCH_ROWS).rows()
        )
    ]
    if len(fitting) > 1:
        raise InputError(f"{path}: the sheets {listed(fitting)} each hold such a table; keep one.")
    sheet = sheets[fitting[0] if fitting else book.sheet_names[0]]
    return _from_lines(enumerate(sheet.iter_rows(), start=1), columns, str(path))


def _json_text(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


def _check_rows(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{name} has {rows:,} rows, past the limit of {MAX_ROWS:,}; sample it.")


def _finish(name: str, frame: pl.DataFrame, warnings: list[str]) -> Table:
    _check_rows(name, frame.height)
    if frame.width > 1:
        trimmed = pl.exclude(ROW).str.strip_chars(" \t\r\n\0\u00a0\u3000\u200b\ufeff")
        frame = frame.with_columns(trimmed.replace("", None))
        frame = frame.filter(pl.any_horizontal(pl.exclude(ROW).is_not_null()))
    if frame.is_empty():
        raise InputError(f"{name} has no rows of data; it needs at least one.")
    return Table(name, frame, warnings=warnings)
