"""A table of budget and accuracy, as the points of a curve."""

from pathlib import Path

import polars as pl

from thinkclock.core.errors import InputError
from thinkclock.formats.tables import Columns, read_table

_COLUMNS = Columns(("budget",), ("accuracy", "accuracy_pct"))


def read_points(path: Path) -> tuple[tuple[int, float], ...]:
    table = read_table(path, _COLUMNS)
    column = next((name for name in _COLUMNS.optional if name in table.cells), None)
    if column is None:
        raise InputError(f'{path} has no column "accuracy" (0 to 1) or "accuracy_pct"; add one.')
    table.required("budget")
    table.required(column)
    accuracy = table.numbers(column) / (100 if column == "accuracy_pct" else 1)
    table.refuse(column, accuracy > 1, 'use 0 to 1, or 0 to 100 in a column "accuracy_pct"')
    budgets = table.numbers("budget", whole=True).cast(pl.Int64)
    return tuple(sorted(zip(budgets, accuracy, strict=True)))
