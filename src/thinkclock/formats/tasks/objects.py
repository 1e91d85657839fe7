"""Python objects as rows of tasks: data frames, data sets, and any values in their cells."""

import datetime
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import polars as pl

from thinkclock.core.chat import Json
from thinkclock.core.errors import InputError

_TEXT_LIKE = (Decimal, Fraction, UUID, datetime.date, datetime.time, datetime.timedelta)


def rows_of(given: object) -> Iterable[Any]:
    """The rows of a Polars, pandas or Arrow table, or the items of any other iterable."""
    if isinstance(given, pl.LazyFrame):
        given = given.collect()
    if isinstance(given, pl.DataFrame):
        return given.to_dicts()
    rows: Iterable[Any]
    if hasattr(given, "to_pylist"):
        rows = given.to_pylist()
    elif hasattr(given, "iloc") and hasattr(given, "columns"):
        rows = _pandas_rows(given)
    elif isinstance(given, Mapping):
        raise InputError(
            f"`tasks` is a {type(given).__name__}, which gives only its keys; give a list of rows, "
            'a data frame, or one split of a data set, such as data["test"].'
        )
    elif isinstance(given, Iterable) and not isinstance(given, bytes):
        rows = given
    else:
        raise InputError(
            f"`tasks` is of the type {type(given).__name__}; give a file, a family, a data frame, "
            "or a list of dicts or of Tasks."
        )
    return rows


def _pandas_rows(frame: Any) -> list[Json]:
    """pandas writes an empty cell as NaN, NA or NaT. Here each is None."""
    rows: list[Json] = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return rows


def is_columnar(given: object) -> bool:
    """Whether `given` stores rows by column, and so pads structs with null fields."""
    return isinstance(given, pl.DataFrame | pl.LazyFrame) or hasattr(given, "column_names")


def storable_row(row: Mapping[Any, Any]) -> Json:
    """A row as a run stores it, so that a grader sees the same row then and later.

    A cell that JSON cannot hold, such as an image, is left out.

    >>> storable_row({"tests": (1, 2), "score": float("nan"), "image": b"..."})
    {'tests': [1, 2], 'score': None}
    """
    stored = {}
    for name, value in row.items():
        with suppress(TypeError, RecursionError):
            stored[str(name)] = _json_value(value)
    return stored


def _json_value(value: Any) -> Any:
    """A value in JSON's own types. Raises TypeError if it has no such form."""
    if isinstance(value, _TEXT_LIKE):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(name): _json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_json_value(item) for item in value), key=repr)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
