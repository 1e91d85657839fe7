"""Sentences and tables for a terminal of 80 columns. Users' text is never markup."""

import io
import re
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from thinkclock.report.grid import BEST, Grid

WIDTH = 80
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def plain(text: str, style: str = "") -> Text:
    """Text with its control characters spelt out, so that it cannot drive the terminal."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), style)


def layout(parts: Iterable[str | Grid]) -> Iterator[RenderableType]:
    """Paragraphs and tables with a line between them. A leading sentence is bold."""
    for index, part in enumerate(filter(None, parts)):
        if index:
            yield ""
        if isinstance(part, str):
            yield plain(part, "" if index else "bold")
            continue
        if part.title:
            yield plain(part.title, "bold")
        for at, piece in enumerate(_fitted(part)):
            yield from ("", _table(piece)) if at else (_table(piece),)


def render(parts: Iterable[str | Grid], *, colour: bool = False) -> str:
    console = Console(file=io.StringIO(), width=WIDTH, force_terminal=colour, force_jupyter=False)
    with console.capture() as capture:
        for renderable in layout(parts):
            console.print(renderable)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _fitted(grid: Grid) -> Iterator[Grid]:
    """Figures never wrap: columns that do not fit go on in another table."""
    widths = [max(map(len, column)) + 2 for column in zip(grid.header, *grid.rows, strict=True)]
    labels = list(range(grid.labels))
    room = WIDTH + 2 - min(sum(widths[: grid.labels]), 14 * grid.labels)
    groups: list[list[int]] = [[]]
    for at in range(grid.labels, len(widths)):
        if groups[-1] and sum(widths[each] for each in groups[-1]) + widths[at] > room:
            groups.append([])
        groups[-1].append(at)
    for group in groups:
        header, *rows = ([row[at] for at in labels + group] for row in (grid.header, *grid.rows))
        yield Grid("", header, rows, grid.labels)


def _table(grid: Grid) -> Table:
    table = Table(box=_RULE, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for at, name in enumerate(grid.header):
        figure = at >= grid.labels
        table.add_column(
            plain(name), justify="right" if figure else "left", no_wrap=figure, overflow="fold"
        )
    for row in grid.rows:
        # A no-break space keeps an unmarked figure in line with the marked ones.
        cells = [re.sub(r"  $", " \u00a0", cell) for cell in row]
        table.add_row(*(plain(cell, "bold" if cell.endswith(BEST) else "") for cell in cells))
    return table
