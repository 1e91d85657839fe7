"""Sentences and tables for a terminal of 80 columns. Users' text is never markup."""

import io
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rich import box, progress
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from thinkclock.report.text import BEST, UNMARKED, Grid, printable

WIDTH = 80
_COLUMN_GAP = 2
_WRAPPED_LABEL_WIDTH = 14
"""Words can wrap, so a column of them is never counted as wider than this."""
_BLANK_LINE = ""
# Rich's picture of a table's borders: dashes under the header, and nothing else.
_HEADER_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def plain(text: str, style: str = "") -> Text:
    """Text that Rich does not parse as markup, with its control characters escaped."""
    return Text(printable(text), style)


def render(parts: Iterable[str | Grid], *, colour: bool = False) -> str:
    """Paragraphs and tables as the text to print. Empty parts are skipped."""
    console = Console(file=io.StringIO(), width=WIDTH, force_terminal=colour, force_jupyter=False)
    with console.capture() as capture:
        for renderable in _layout(parts):
            console.print(renderable)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _layout(parts: Iterable[str | Grid]) -> Iterator[RenderableType]:
    """The parts with a blank line between them. A leading sentence is the answer, so it is bold."""
    for index, part in enumerate(filter(None, parts)):
        if index > 0:
            yield _BLANK_LINE
        if isinstance(part, Grid):
            yield from _layout_grid(part)
        elif index == 0:
            yield plain(part, "bold")
        else:
            yield plain(part)


def _layout_grid(grid: Grid) -> Iterator[RenderableType]:
    """A grid under its title. Figures never wrap: those that do not fit go on in another table."""
    if grid.title:
        yield plain(grid.title, "bold")
    if len(_figure_columns_by_table(grid)) > 1:
        narrower = _with_header_wrapped(grid)
        if len(_figure_columns_by_table(narrower)) == 1:
            grid = narrower
    for index, figure_columns in enumerate(_figure_columns_by_table(grid)):
        if index > 0:
            yield _BLANK_LINE
        yield _table(grid, [*range(grid.labels), *figure_columns])


def _with_header_wrapped(grid: Grid) -> Grid:
    """A copy of the grid with each header word-wrapped to the width of its column's cells."""
    header = []
    for name, *cells in zip(grid.header, *grid.rows, strict=True):
        width = max([1, *map(len, cells)])
        header.append("\n".join(textwrap.wrap(name, width, break_long_words=False)))
    return replace(grid, header=header)


def _figure_columns_by_table(grid: Grid) -> list[list[int]]:
    """Split the columns of figures into groups that each fit on a line, beside the labels."""
    columns = zip(grid.header, *grid.rows, strict=True)
    widths = [max(map(len, "\n".join(cells).split("\n"))) + _COLUMN_GAP for cells in columns]
    labels_width = min(sum(widths[: grid.labels]), _WRAPPED_LABEL_WIDTH * grid.labels)
    # The last column needs no gap after it.
    room = WIDTH + _COLUMN_GAP - labels_width
    groups: list[list[int]] = [[]]
    used = 0
    for column in range(grid.labels, len(widths)):
        if groups[-1] and used + widths[column] > room:
            groups.append([])
            used = 0
        groups[-1].append(column)
        used += widths[column]
    return groups


def _table(grid: Grid, columns: list[int]) -> Table:
    """Some of a grid's columns, with words to the left and figures to the right."""
    table = Table(box=_HEADER_RULE, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        name = plain(grid.header[column])
        if column < grid.labels:
            table.add_column(name, justify="left", overflow="fold")
        else:
            table.add_column(name, justify="right", overflow="fold", no_wrap=True)
    for row in grid.rows:
        table.add_row(*(_cell(row[column]) for column in columns))
    return table


def _cell(text: str) -> Text:
    """A cell's text, in bold if it is marked as the best."""
    if text.endswith(BEST):
        return plain(text, "bold")
    if text.endswith(f" {UNMARKED}"):
        # Rich strips plain spaces, which would put this figure out of line with the marked ones.
        return plain(text.removesuffix(UNMARKED) + "\N{NO-BREAK SPACE}")
    return plain(text)


@contextmanager
def progress_bar(total: int, noun: str, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call once for each finished item."""
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        noun,
        progress.TimeElapsedColumn(),
        "spent,",
        progress.TimeRemainingColumn(),
        "left",
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not (shown and total),
    )
    with bar:
        task = bar.add_task(noun, total=total)
        yield lambda: bar.advance(task)
