"""A table of text that the terminal and the page can both lay out."""

from collections.abc import Sequence
from dataclasses import dataclass

BEST, TIED = "*", "~"


@dataclass(frozen=True)
class Grid:
    """The first `labels` columns are words, and the rest are figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
