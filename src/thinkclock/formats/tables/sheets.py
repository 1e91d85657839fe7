"""A table from a spreadsheet, saved as CSV or xlsx, with perhaps a title above its header."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Literal, TextIO, TypeAlias

import fastexcel
import numpy as np
import polars as pl

from thinkclock.core.errors import InputError, listed
from thinkclock.core.trials import BLOCK_ROWS
from thinkclock.formats.cells import ROW, Table
from thinkclock.formats.files import check_packing, open_zip
from thinkclock.formats.tables.columns import Columns

HEADER_SEARCH_ROWS = 50
_BLOCK_CHARACTERS = 4_000_000
"""Text becomes a frame about this much at a time, since Python's strings take far more memory."""

Cells: TypeAlias = Sequence[str | None]
Row: TypeAlias = tuple[int, Cells]
"""A row's number in its file, and its cells."""

SEPARATORS = ",;\t|"
_HEADER_SEARCH_CHARACTERS = 1_000_000

_FILLED_CELL = re.compile(
    rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,9})(\d{1,12})["'][^<>]*(?<!/)>"""
)
_MOST_GAPS = 5_000_000

_SHOWN_DIGITS = 15
"""The significant digits that a spreadsheet shows. The rest is the noise of binary arithmetic."""
_SMALLEST_PLAIN = 1e-9
"""A number nearer to 0 than this is written with an exponent."""
_LARGEST_EXACT = 2**53
"""Up to here, a float holds every whole number."""

_FORMULA_START = r"^([=+\-@\t\r])"
"""The characters that make a spreadsheet run a cell, as OWASP's "CSV Injection" lists them."""


def _table(header: Cells, blocks: Iterable[pl.DataFrame], columns: Columns, name: str) -> Table:
    """The wanted columns of the blocks under a header. `name` is the file's, for messages."""
    warnings = columns.check(header, name)
    positions = columns.match(header)
    if columns.keep_others or columns.keep_rows:
        blocks = list(blocks)
    wanted = {ours: pl.col(str(position)) for ours, position in positions.items()}
    cells = (block.select(ROW, **wanted) for block in blocks)
    table = Table.tidied(name, cells, warnings, pack=columns.pack)
    table.header = [(cell or "").strip() for cell in header]
    if columns.keep_rows:
        rows = pl.concat(blocks).iter_rows()
        table.rows = {number: _named(table.header, row) for *row, number in rows}
    if columns.keep_others and len(positions) < _width(header):
        table.other_cells = _filled_cells(pl.concat(blocks).drop(map(str, positions.values())))
    return table


def _width(header: Cells) -> int:
    """How many columns a header has. Empty cells at the end are only a spreadsheet's padding."""
    return max(position for position, cell in enumerate(header) if cell) + 1


def _named(names: Sequence[str], cells: Cells) -> dict[str, str | None]:
    """A row's cells by the names of their columns. An empty cell is None."""
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


def header_likeness(cells: Cells, columns: Columns) -> tuple[int, int]:
    """How much a row looks like the header: the names that it matches, then its filled cells."""
    filled = [cell for cell in cells if cell]
    return len(columns.match(cells)), len(filled)


def _split_at_header(rows: Iterator[Row], columns: Columns, name: str) -> tuple[Cells, list[Row]]:
    """Take the top rows: the first that looks most like the header, and those under it."""
    top = list(islice(rows, HEADER_SEARCH_ROWS))
    if not any(any(cells) for _, cells in top):
        raise InputError(f"{name} has no rows; it needs a header and at least one row.")
    likeness = [header_likeness(cells, columns) for _, cells in top]
    index = likeness.index(max(likeness))
    _, header = top[index]
    return header, top[index + 1 :]


def _aligned(rows: Iterable[Row], width: int, name: str) -> Iterator[Row]:
    """The rows that line up with a header of this width. Any other row has to be blank."""
    for number, cells in rows:
        if len(cells) == width or (len(cells) > width and _is_blank(cells[width:])):
            yield number, cells
        elif not _is_blank(cells):
            raise InputError(
                f"{name}, row {number}: found {len(cells)} cells under a header of {width}; mend "
                "or remove the row, and put quotes around text that holds the separator."
            )


def _is_blank(cells: Cells) -> bool:
    return not any(cell.strip() for cell in cells if cell)


def _block(rows: Iterable[Row], width: int, name: str) -> pl.DataFrame:
    """Some rows as a frame: a column named after each position, and then the rows' numbers."""
    aligned = list(_aligned(rows, width, name))
    series = [
        pl.Series(str(position), [cells[position] for _, cells in aligned], pl.String)
        for position in range(width)
    ]
    return pl.DataFrame([*series, pl.Series(ROW, [number for number, _ in aligned], pl.Int64)])


def _filled_cells(frame: pl.DataFrame) -> pl.DataFrame:
    """Each filled cell of a frame, in a column "cell", beside the number of its row."""
    cells = frame.unpivot(index=ROW, value_name="cell")
    return cells.select(ROW, pl.col("cell").str.strip_chars()).filter(pl.col("cell") != "")


def from_delimited(file: TextIO, columns: Columns, name: str, first_row: int = 1) -> Table:
    """The wanted columns of delimited text, split by the separator that best shows its header.

    Args:
        file: The text, with every line end a newline.
        columns: The columns to look for.
        name: The file, for messages.
        first_row: The number that messages give to the first row of the text.
    """
    top = file.read(_HEADER_SEARCH_CHARACTERS)
    file.seek(0)
    separator = max(SEPARATORS, key=lambda each: _best_header_likeness(top, each, columns))
    header, top_rows = _split_at_header(_rows(file, separator, name, first_row), columns, name)
    width = _width(header)

    def blocks() -> Iterator[pl.DataFrame]:
        yield _block(top_rows, width, name)
        number = first_row + HEADER_SEARCH_ROWS
        while lines := file.readlines(_BLOCK_CHARACTERS):
            block = _plain_block(lines, separator, width, number)
            if block is None:
                # As many rows as lines: if a quoted cell spans lines, they reach further on.
                rows = _rows(chain(lines, file), separator, name, number)
                block = _block(islice(rows, len(lines)), width, name)
            yield block
            number += len(lines)

    table = _table(header, blocks(), columns, name)
    table.decimal_comma = separator == ";"
    return table


def _plain_block(lines: list[str], separator: str, width: int, number: int) -> pl.DataFrame | None:
    """As `_block`, but far quicker. None unless each line is a whole row, with no quotes."""
    text = pl.Series(lines).str.strip_suffix("\n")
    is_plain = ~text.str.contains('"', literal=True)
    is_plain &= text.str.count_matches(separator, literal=True) == width - 1
    is_plain &= text.str.len_bytes() < csv.field_size_limit()
    if not is_plain.all():
        return None
    fields = text.str.split_exact(separator, width - 1).struct
    cells = fields.rename_fields([str(position) for position in range(width)]).struct.unnest()
    numbers = pl.int_range(number, number + len(lines)).alias(ROW)
    return cells.select(pl.all().str.strip_chars_start(" "), numbers)


def _best_header_likeness(top: str, separator: str, columns: Columns) -> tuple[int, int]:
    """How much the likeliest of the top rows looks like the header, when split this way."""
    best = (0, 0)
    # The wrong separator can make a cell too long to read, which is no fault of the file's.
    with suppress(csv.Error):
        for cells in islice(_split(io.StringIO(top), separator), HEADER_SEARCH_ROWS):
            best = max(best, header_likeness(cells, columns))
    return best


def _rows(text: Iterable[str], separator: str, name: str, first_row: int) -> Iterator[Row]:
    """The numbered rows of some lines. One with a quote that is not closed is refused."""
    # With one more line, a quote that is left open in the last row also runs past its line.
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        for line in chain(text, ["\n"]):
            row_lines.append(line)
            yield line

    number = first_row
    try:
        for cells in _split(lines(), separator):
            if len(row_lines) > 1 and not _quotes_close("".join(row_lines), separator):
                raise InputError(
                    f"{name}, row {number}: a quote is opened and not closed; close it at the end "
                    'of its cell, and write any quote inside the cell as "".'
                )
            yield number, cells
            number += 1
            row_lines.clear()
    except csv.Error as error:
        raise InputError(
            f"{name}, row {number}: {error}; look there for a quote that is not closed."
        ) from None


def _quotes_close(row_text: str, separator: str) -> bool:
    """Whether each quoted cell of a row ends with a quote, as RFC 4180 asks.

    A quote that is left open takes in the rows below, up to the next quote or the end of the file.
    Strict parsing finds both. It is kept for rows that span lines, since within one line it would
    also refuse stray quotes that lose no row.
    """
    padded_quote = rf'"[^\S\n]+(?=[{re.escape(separator)}\n])'
    unpadded = re.sub(padded_quote, '"', row_text + "\n")
    try:
        list(_split(io.StringIO(unpadded), separator, strict=True))
    except csv.Error:
        return False
    return True


def _split(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def read_workbook(path: Path, columns: Columns) -> Table:
    """The wanted columns of a workbook, with each number as the text that keeps its value."""
    with open_zip(path) as archive:
        check_packing(path, sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.namelist():
            _refuse_stray_cells(archive.read(entry), path)
        try:
            book = fastexcel.read_excel(path)
            sheets = {name: _load(book, name, "string") for name in book.sheet_names}
            name = _sheet_with_table(sheets, columns, path)
            sheet = _with_exact_numbers(sheets[name], book, name)
        except fastexcel.FastExcelError as error:
            cause = str(error).splitlines()[0]
            raise InputError(
                f"{path} is not a readable workbook ({cause}); save it as CSV."
            ) from None
    rows = enumerate(sheet.iter_rows(), start=1)
    header, top_rows = _split_at_header(rows, columns, str(path))
    batches = chain([top_rows], (islice(rows, BLOCK_ROWS) for _ in sheet.iter_slices(BLOCK_ROWS)))
    blocks = (_block(batch, _width(header), str(path)) for batch in batches)
    return _table(header, blocks, columns, str(path))


def _refuse_stray_cells(sheet: bytes, path: Path) -> None:
    """Refuse a sheet that is nearly all gaps. fastexcel makes room for them, and would abort."""
    cells = last_row = 0
    last_column = b"A"
    for cell in _FILLED_CELL.finditer(sheet):
        cells += 1
        last_column = max(last_column, cell[1], key=lambda letters: (len(letters), letters))
        last_row = max(last_row, int(cell[2]))
    columns = sum((letter - ord("@")) * 26**at for at, letter in enumerate(last_column[::-1]))
    if columns * last_row > max(_MOST_GAPS, 10 * cells):
        raise InputError(
            f"{path} has cells as far out as column {last_column.decode()} and row {last_row:,}, "
            "far from the rest; clear the stray ones, or save the table as CSV."
        )


def _load(
    book: fastexcel.ExcelReader, name: str, kind: Literal["string", "float", "boolean"]
) -> pl.DataFrame:
    """Every cell of a sheet as one kind of value. A cell that cannot be converted is null."""
    return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind).to_polars()


def _sheet_with_table(sheets: Mapping[str, pl.DataFrame], columns: Columns, path: Path) -> str:
    """The name of the sheet with the wanted header; else the first, for the error to describe."""
    fitting = [name for name, sheet in sheets.items() if _has_header(sheet, columns)]
    if len(fitting) > 1:
        raise InputError(f"{path}: the sheets {listed(fitting)} each hold such a table; keep one.")
    if fitting:
        return fitting[0]
    return next(iter(sheets))


def _has_header(sheet: pl.DataFrame, columns: Columns) -> bool:
    """Whether one of a sheet's top rows names all the required columns."""
    for cells in sheet.head(HEADER_SEARCH_ROWS).rows():
        found = columns.match(cells)
        if found and not columns.lacking(found):
            return True
    return False


def _with_exact_numbers(
    texts: pl.DataFrame, book: fastexcel.ExcelReader, name: str
) -> pl.DataFrame:
    """A sheet's text, with its fractions and its huge numbers written afresh.

    fastexcel writes a number with nine decimals, which turns 1e-10 into 0, and 1e23 into
    99999999999999991611392.
    """
    numbers = _load(book, name, "float")
    # Text such as "007" converts to a float too, and has to stay as typed. It converts to no
    # boolean, whereas a number does.
    booleans = _load(book, name, "boolean")
    exact = []
    for text, number, boolean in zip(texts, numbers, booleans, strict=True):
        at_risk = (number % 1 != 0) | (number.abs() > _LARGEST_EXACT)
        indices = (at_risk & boolean.is_not_null()).arg_true()
        rewritten = [_number_text(value) for value in number.gather(indices)]
        exact.append(text.scatter(indices, pl.Series(rewritten, dtype=pl.String)))
    return pl.DataFrame(exact)


def _number_text(number: float) -> str:
    """A cell's number as its user would write it.

    >>> [_number_text(number) for number in (0.1 + 0.2, 1e-10, 1e23)]
    ['0.3', '1e-10', '100000000000000000000000']
    """
    if abs(number) < _SMALLEST_PLAIN:
        return f"{number:.{_SHOWN_DIGITS}g}"
    if abs(number) > _LARGEST_EXACT:
        return np.format_float_positional(number, trim="-")
    return np.format_float_positional(number, _SHOWN_DIGITS, fractional=False, trim="-")


def csv_text(frame: pl.DataFrame) -> str:
    """A frame as CSV. Text that a spreadsheet would run as a formula gets a leading quote."""
    harmless = pl.col(pl.String).str.replace(_FORMULA_START, "'$1")
    return frame.with_columns(harmless).write_csv()
