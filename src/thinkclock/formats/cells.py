"""A table of text cells, and checked values from its columns."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import polars as pl

from thinkclock.core.errors import InputError, quoted

ROW = "#"
"""The column that holds each row's number in its file."""

_TRUE = ("true", "1", "1.0", "1,0", "yes", "pass")
_FALSE = ("false", "0", "0.0", "0,0", "no", "fail")


@dataclass
class Table:
    """`cells` has ROW and the wanted columns that were found, trimmed, with null for empty."""

    name: str
    cells: pl.DataFrame
    decimal_comma: bool = False
    suite: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    dropped: list[tuple[str, int | str]] = field(default_factory=list)
    episodes: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def text(self, column: str) -> pl.Series:
        """An absent column reads as an empty one."""
        if column not in self.cells:
            return pl.repeat(None, self.cells.height, dtype=pl.String, eager=True)
        return self.cells[column]

    def place(self, index: int) -> str:
        return f"{self.name}, row {self.cells[ROW][index]}"

    def refuse(self, column: str, bad: pl.Series, remedy: str) -> None:
        """Raise at the first bad row, if there is one."""
        if bad.any():
            self._fail(column, bad.arg_true()[0], remedy)

    def required(self, column: str, remedy: str = "fill it in or remove the row") -> pl.Series:
        self.refuse(column, self.text(column).is_null(), remedy)
        return self.text(column)

    def flags(self, column: str) -> pl.Series:
        words = self.text(column).str.to_lowercase()
        remedy = "use true/false, 1/0, yes/no or pass/fail"
        self.refuse(column, ~words.is_in(_TRUE + _FALSE), remedy)
        return words.is_in(_TRUE)

    def numbers(self, column: str, *, whole: bool = False) -> pl.Series:
        """Finite numbers that are not negative."""
        text = self.text(column)
        comma = text.str.contains(",", literal=True)
        if whole:
            grouped = text.str.contains(r"^[1-9]\d{0,2}[.,]\d{3}$")
            self.refuse(column, grouped, "write a whole number with no thousands separator")
        elif comma.any():
            if text.str.contains(".", literal=True).any():
                self.refuse(column, comma, "the column has both commas and points; use one")
            if (
                not self.decimal_comma
                and text.filter(comma).str.contains(r"^[1-9]\d*,\d{3}$").all()
            ):
                self.refuse(column, comma, "the comma may mark decimals or thousands; use a point")
        values = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        good = values.is_finite() & (values >= 0) & (values % 1 == 0 if whole else True)
        remedy = f"use a {'whole ' * whole}number of 0 or more, or leave it empty if it is unknown"
        self.refuse(column, text.is_not_null() & ~good.fill_null(False), remedy)
        return values

    def parsed(self, column: str, parse: Callable[[str, str], object]) -> pl.Series:
        """Each cell through `parse(text, where)`, which sees each distinct text once."""
        text = self.text(column)
        values = {
            text[index]: parse(text[index], f"{self.place(index)}, column {quoted(column)}")
            for index in (text.is_first_distinct() & text.is_not_null()).arg_true()
        }
        return text.replace_strict(values) if values else text

    def labels(self, column: str) -> pl.Series:
        """Names of groups. Spellings that differ in case, width or a final stop are one name."""
        text = self.text(column).str.normalize("NFC").alias("label")
        usual: dict[str, str] = {}
        merged = {}
        counts = text.drop_nulls().value_counts().sort("count", "label", descending=True)
        for label in counts["label"]:
            key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
            if usual.setdefault(key, label) != label:
                merged[label] = usual[key]
                self.warnings.append(
                    f"{self.name}: the {column} {quoted(label)} is read as {quoted(usual[key])}."
                )
        return text.replace(merged) if merged else text

    def _fail(self, column: str, index: int, remedy: str) -> NoReturn:
        value = self.text(column)[index]
        found = "empty" if value is None else quoted(value)
        raise InputError(f"{self.place(index)}: {quoted(column)} is {found}; {remedy}.")
