"""The error for input that the user can mend, and helpers that word it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message says what was found, where, and what to do."""


def quoted(text: object, limit: int = 60) -> str:
    """A user's value, in quotes and short enough for a message."""
    shown = str(text)
    return f'"{shown[:limit]}..."' if len(shown) > limit else f'"{shown}"'


def listed(items: Iterable[object], limit: int = 12) -> str:
    """The first few items, with a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the closest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {quoted(close[0])}?" if close else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_range(flag: str, value: float | None, low: float, high: float) -> None:
    """Refuse a number outside its stated limits. NaN is outside every range."""
    if value is not None and not low <= value <= high:
        raise InputError(f"{flag} is {value}; use a number from {low:,} to {high:,}.")
