"""Find the wanted columns in a table as people save it: CSV, JSON, Parquet, xlsx or a frame.

Each form of file has a module here, and all give the same `Table` of text cells.
"""

from pathlib import Path

from thinkclock.formats.cells import Table
from thinkclock.formats.files import form_of, json_records, open_text, read_text
from thinkclock.formats.tables.columns import Columns
from thinkclock.formats.tables.records import from_frame, from_records, read_parquet
from thinkclock.formats.tables.sheets import from_delimited, read_workbook

__all__ = [
    "JSON_SUFFIXES",
    "SUFFIXES",
    "Columns",
    "from_delimited",
    "from_frame",
    "from_records",
    "is_delimited",
    "read_table",
]

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *JSON_SUFFIXES)


def read_table(path: Path, columns: Columns) -> Table:
    """The wanted columns of a file, read in the form that its suffix names."""
    if is_delimited(path):
        with open_text(path) as file:
            return from_delimited(file, columns, str(path))
    suffix = form_of(path)
    if suffix == ".parquet":
        return read_parquet(path, columns)
    if suffix == ".xlsx":
        return read_workbook(path, columns)
    return from_records(json_records(read_text(path), path), columns, str(path))


def is_delimited(path: Path) -> bool:
    """Whether a file is read as delimited text, as is any whose suffix names no other form."""
    return form_of(path) not in (".parquet", ".xlsx", *JSON_SUFFIXES)
