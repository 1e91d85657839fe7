"""The pieces of text that every view shares: tables, percentages, and users' text made safe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from thinkclock.planning.results import LEAST_VISIBLE_RATE

# The marks that follow a budget or its figure, after a space.
BEST = "*"
TIED = "~"
EXCLUDED = "x"
UNMARKED = " "
MISSING = "-"
"""Fills a cell whose figure is not known."""

_ROUNDS_TO_ZERO = 0.0005

_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f"
"""Control characters, which a terminal obeys and SVG mostly forbids. Not tab or newline."""
_DIRECTION_OVERRIDES = r"\u202a-\u202e\u2066-\u2069"
"""Unicode bidirectional controls, which reorder the text that follows."""
_NOT_CHARACTERS = r"\ud800-\udfff\ufffe\uffff"
"""Lone surrogates cannot be encoded, and the last two are not allowed in SVG."""
_UNPRINTABLE = re.compile(f"[{_CONTROLS}{_DIRECTION_OVERRIDES}{_NOT_CHARACTERS}]")


@dataclass(frozen=True)
class Grid:
    """A table whose cells are already text.

    Attributes:
        title: Its caption, or nothing.
        header: The name of each column.
        rows: The cells.
        labels: How many of the first columns hold words. The rest hold figures, aligned right.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1


def percent(rate: float | None) -> str:
    """A rate in percent to one decimal, with no "%". A tiny nonzero rate shows as "<0.1".

    >>> percent(0.5714), percent(0.0004), percent(1e-9), percent(None)
    ('57.1', '<0.1', '0.0', '-')
    """
    if rate is None:
        return MISSING
    if LEAST_VISIBLE_RATE <= rate < _ROUNDS_TO_ZERO:
        return "<0.1"
    return f"{rate * 100:.1f}"


def percent_range(low: float | None, high: float | None) -> str:
    """An interval of rates in percent, such as "42.2 to 70.9"."""
    if low is None:
        return MISSING
    return f"{percent(low)} to {percent(high)}"


def printable(text: str) -> str:
    r"""The text with each character that cannot be shown spelt out, as Python escapes it.

    >>> print(printable("\x1b[31mred"))
    \x1b[31mred
    """
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(value: Any) -> Any:
    """A copy of nested dicts and lists in which every text value is `printable`."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {key: printable_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [printable_json(item) for item in value]
    return value
