"""A table of text cells, and checked values from its columns."""

import io
import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import polars as pl

from thinkclock.core.errors import InputError, quoted
from thinkclock.core.notices import Note, Notice
from thinkclock.core.trials import Batching, StoredEpisode

ROW = "#"
"""The column that holds each row's number in its file."""
SOURCE = "source"
"""While tables are joined, the column that holds the name of each row's table."""
CELL = pl.first()
"""In an expression for `Table.each`, the cell."""

MAX_ROWS = 20_000_000
_FEWEST_PACKED_BLOCKS = 3
"""A smaller table is quicker to read as it is."""

_OTHER_CELLS = pl.Schema({ROW: pl.Int64, "cell": pl.String})

_PADDING = " \t\r\n\0\u00a0\u3000\u200b\ufeff"
"""Spaces, and the unseen characters that exports and pasting leave around a value."""

_TRUE = ("true", "1", "1.0", "1,0", "yes", "pass")
_FALSE = ("false", "0", "0.0", "0,0", "no", "fail")

_GROUPED = r"^[1-9]\d{0,2}[.,]\d{3}$"
"""A number such as 1.250 or 1,250, whose separator is decimal or thousands by locale."""
_CLEARLY_GROUPED = r"^\d{1,3}([\s']\d{3}|[.,]\d{3}[.,]\d)"
"""The start of a number such as 1 250, 1'250, 1,250.5 or 1.250.000."""
_CLEAR_DECIMAL_COMMA = r"^(\d+,\d{1,2}|0,\d+)$"


@dataclass
class Table:
    """The cells of a user's table as text, whatever form of file they came from.

    Its methods give a column as checked values, or raise InputError at the first bad row.

    Attributes:
        name: The file, as messages call it.
        cells: ROW, and the wanted columns that were found. An empty cell is null.
        packed: Wanted columns that are kept out of `cells`, each as compressed blocks of rows,
            since text takes several times the memory of its values. `cells` overrides them.
        header: The file's own names of all its columns.
        list_cells: The row's number and the column of each cell that is the JSON of a list that
            the file had, where that was asked for.
        decimal_comma: Whether the file is split by semicolons, as spreadsheets save it in the
            countries that write 2,5 for 2.5.
        other_cells: Each filled "cell" of the unwanted columns, with its ROW, if asked for.
        rows: Each whole row by its number, under the file's own column names, if asked for.
        suite: The evaluation that the table holds, if another tool's log names one.
        settings: For a run, how it held its trials to their budgets.
        measured_at: For a run of trials, when the latest began, in seconds since 1970.
        dropped: For a run, the pairs of model and budget that it gave up on early.
        episodes: For a run of episodes, each of them.
        batching: For a run of trials, how each row was batched.
        by_agreement: For a run, whether any of it was graded by agreement.
        is_suspect: For a run, whether its grading looks broken.
        notes: How the figures were taken, in sentences for the user.
        warnings: What may be wrong with them.
    """

    name: str
    cells: pl.DataFrame
    packed: dict[str, list[bytes]] = field(default_factory=dict)
    header: list[str] = field(default_factory=list)
    list_cells: set[tuple[int, str]] = field(default_factory=set)
    decimal_comma: bool = False
    other_cells: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_OTHER_CELLS))
    rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    suite: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    measured_at: float = 0.0
    dropped: list[tuple[str, int | str]] = field(default_factory=list)
    episodes: list[StoredEpisode] = field(default_factory=list)
    batching: list[Batching] = field(default_factory=list)
    by_agreement: bool = False
    is_suspect: bool = False
    notes: list[Note] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    @classmethod
    def tidied(
        cls,
        name: str,
        blocks: Iterable[pl.DataFrame],
        warnings: list[Notice],
        *,
        pack: bool = False,
    ) -> "Table":
        """A table of these blocks of rows as text, less their padding and the empty rows."""
        blocks = iter(blocks)
        first = list(islice(blocks, _FEWEST_PACKED_BLOCKS))
        pack &= len(first) == _FEWEST_PACKED_BLOCKS
        values = pl.exclude(ROW)
        tidy = values.cast(pl.String).str.strip_chars(_PADDING).replace("", None)
        rows = 0
        frames = []
        packed: dict[str, list[bytes]] = {}
        for block in chain(first, blocks):
            if block.is_empty():
                continue
            rows += block.height
            cells = block.select(tidy, pl.col(ROW).cast(pl.UInt32))
            cells = cells.filter(pl.any_horizontal(values.is_not_null()))
            if pack:
                for column in cells.drop(ROW):
                    packed.setdefault(column.name, []).append(_compressed(column))
            frames.append(cells.select(ROW) if pack else cells)
        check_row_count(name, rows)
        if all(frame.is_empty() for frame in frames):
            raise InputError(f"{name} has no rows of data; it needs at least one.")
        return cls(name, pl.concat(frames, rechunk=True), packed, warnings=warnings)

    def __contains__(self, column: str) -> bool:
        return column in self.cells or column in self.packed

    def text(self, column: str) -> pl.Series:
        """A column's cells as they are. An absent column reads as an empty one."""
        return self.each(column, CELL)

    def each(self, column: str, value: pl.Expr) -> pl.Series:
        """A value for every cell of a column, without holding all of its text at once.

        The value has to follow from its own CELL alone. What depends on other rows is decided on
        the result, which is whole, so that no verdict depends on where a block ends.
        """
        if column in self.cells:
            return self.cells.select(column).select(value).to_series()
        if column in self.packed:
            blocks = (pl.read_parquet(block).select(value) for block in self.packed[column])
            return pl.concat(blocks, rechunk=True).to_series()
        # As long as nothing is worked out from it, a column of nulls takes no memory.
        empty = pl.Series(column, [None], pl.String).to_frame()
        return empty.select(value).to_series().new_from_index(0, self.cells.height)

    def place(self, index: int) -> str:
        """The file and the row of the cells at this index, for a message."""
        return f"{self.name}, row {self.cells[ROW][index]}"

    def refuse(self, column: str, bad: pl.Series, remedy: str) -> None:
        """Raise at the first row where `bad` is true, showing its cell of this column."""
        if not bad.any():
            return
        index = bad.arg_true()[0]
        value = self.text(column)[index]
        found = "empty" if value is None else quoted(value)
        raise InputError(f"{self.place(index)}: {quoted(column)} is {found}; {remedy}.")

    def required(self, column: str, remedy: str = "fill it in or remove the row") -> None:
        """Refuse any empty cell of a column."""
        self.refuse(column, self.each(column, CELL.is_null()), remedy)

    def required_if_used(self, column: str) -> None:
        """Refuse an empty cell of a column in which others are filled."""
        is_empty = self.each(column, CELL.is_null())
        if not is_empty.all():
            self.refuse(column, is_empty, "fill it in, as other rows have one")

    def flags(self, column: str) -> pl.Series:
        """A column of booleans, in any of their usual spellings. An empty cell stays null."""
        word = CELL.str.to_lowercase()
        remedy = "use true/false, 1/0, yes/no or pass/fail"
        self.refuse(column, self.each(column, ~word.is_in(_TRUE + _FALSE)), remedy)
        return self.each(column, word.is_in(_TRUE))

    def numbers(self, column: str, *, whole: bool = False, signed: bool = False) -> pl.Series:
        """A column of finite numbers of 0 or more, with decimal points or decimal commas.

        An empty cell stays null. With `whole`, a fraction is refused. With `signed`, a number may
        be below 0.
        """
        remedy = "write the number with no thousands separator"
        self.refuse(column, self.each(column, CELL.str.contains(_CLEARLY_GROUPED)), remedy)
        if whole:
            remedy = "write a whole number with no thousands separator"
            self.refuse(column, self.each(column, CELL.str.contains(_GROUPED)), remedy)
        else:
            self._refuse_unclear_commas(column)
            self.refuse_unclear_points(column)

        number = CELL.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        # NaN marks a cell that is filled, but with no number.
        values = self.each(column, pl.when(CELL.is_not_null()).then(number.fill_null(math.nan)))
        if values.count() == 0:
            return values
        valid = values.is_finite() & ((values >= 0) | signed)
        if whole:
            valid &= self.each(column, number % 1 == 0)
        wanted = "a whole number" if whole else "a number"
        if not signed:
            wanted += " of 0 or more"
        remedy = f"use {wanted}, or leave it empty if it is unknown"
        self.refuse(column, ~valid, remedy)
        return values

    def attempts(self) -> pl.Series:
        """The column of attempts. 1.0 is 1, from a program that holds its numbers as floats."""
        return self.each("attempt", CELL.str.replace(r"^(\d+)[.,]0+$", "$1").cast(pl.Categorical))

    def with_places(self, values: pl.DataFrame) -> pl.DataFrame:
        """Add the ROW and SOURCE columns to values parsed from this table, for error messages."""
        return values.with_columns(self.cells[ROW], pl.lit(self.name, pl.Categorical).alias(SOURCE))

    def answers(self, column: str) -> pl.Series:
        """A column of any text, in which a number's decimal comma becomes a point."""
        text = self.text(column)
        if not self.decimal_comma:
            return text
        self.refuse_unclear_points(column)
        return text.str.replace(r"^(-?\d+),(\d+)$", "$1.$2")

    def parsed(
        self,
        column: str,
        parse: Callable[[str, str], object],
        kind: type[pl.DataType] = pl.Categorical,
    ) -> pl.Series:
        """Each cell through `parse(text, where)`, which sees each distinct text once."""
        text = self.each(column, CELL.cast(pl.Categorical))
        if text.count() == 0:
            return text
        first_uses = (text.is_first_distinct() & text.is_not_null()).arg_true()
        values = {}
        for index in first_uses:
            where = f"{self.place(index)}, column {quoted(column)}"
            values[text[index]] = parse(text[index], where)
        return self.each(column, CELL.replace_strict(values, return_dtype=kind))

    def labels(self, column: str) -> pl.Series:
        """A column that names groups.

        Spellings that differ in letter case, in width or by a final stop are one name. The most
        common stands for the others, with a warning.
        """
        written = CELL.str.normalize("NFC")
        text = self.each(column, written.cast(pl.Categorical)).alias("label")
        commonest_first = text.drop_nulls().value_counts().sort("count", "label", descending=True)
        usual_by_key: dict[str, str] = {}
        respelt = {}
        for label in commonest_first["label"]:
            key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
            usual = usual_by_key.setdefault(key, label)
            if label != usual:
                respelt[label] = usual
                self.warnings.append(
                    Notice("label_respelt", file=self.name, column=column, label=label, usual=usual)
                )
        if not respelt:
            return text
        return self.each(column, written.replace(respelt).cast(pl.Categorical))

    def refuse_unclear_points(self, column: str, number: pl.Expr = CELL) -> None:
        """Refuse 1.250 where it may mean 1250: in a file that may write decimals with commas.

        Args:
            column: The column.
            number: Its cell, without any unit.
        """
        digits = number.str.strip_prefix("-")
        unclear = self.each(column, digits.str.contains(r"^[1-9]\d{0,2}(\.\d{3})+$"))
        if not unclear.any():
            return
        # One number such as 2.5 or 0.125 shows that the column's points mark decimals.
        if (self.each(column, digits.str.contains(r"^\d*\.\d")) & ~unclear).any():
            return
        if self.decimal_comma or self._shows_decimal_comma():
            remedy = (
                "the point may mark decimals or thousands; write decimals with a comma, and "
                "thousands with no separator"
            )
            self.refuse(column, unclear, remedy)

    def _shows_decimal_comma(self) -> bool:
        """Whether any cell, of any wanted column, is a number such as 2,5."""
        columns = [*self.cells.drop(ROW).columns, *self.packed]
        return any(
            self.each(name, CELL.str.contains(_CLEAR_DECIMAL_COMMA)).any() for name in columns
        )

    def _refuse_unclear_commas(self, column: str) -> None:
        """Refuse the commas of a column of numbers, unless they can only mark decimals."""
        has_comma = self.each(column, CELL.str.contains(",", literal=True))
        if not has_comma.any():
            return
        if self.each(column, CELL.str.contains(".", literal=True)).any():
            self.refuse(column, has_comma, "the column has both commas and points; use one")
        like_thousands = self.each(column, CELL.str.contains(r"^[1-9]\d*,\d{3}$"))
        if like_thousands.filter(has_comma).all() and not self.decimal_comma:
            self.refuse(column, has_comma, "the comma may mark decimals or thousands; use a point")


def _compressed(column: pl.Series) -> bytes:
    content = io.BytesIO()
    column.to_frame().write_parquet(content, compression_level=1, statistics=False)
    return content.getvalue()


def place_of(row: Mapping[str, Any]) -> str:
    """A row's "FILE, row N" for a message, from the columns that `Table.with_places` adds."""
    return f"{row[SOURCE]}, row {row[ROW]}"


def check_row_count(name: str, rows: int) -> None:
    """Refuse a table with more rows than the planner can hold."""
    if rows > MAX_ROWS:
        raise InputError(f"{name} has {rows:,} rows, past the limit of {MAX_ROWS:,}; sample it.")
