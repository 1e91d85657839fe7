"""The error for input that the user can mend, and helpers that raise and word it."""

import difflib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from numbers import Real
from types import UnionType
from typing import Any

_ALIKE = 0.6
"""difflib's default similarity cutoff for a close match."""


class InputError(ValueError):
    """Bad input. The message says what was found, where, and what to do.

    A message names a setting in backticks, as the public functions spell it: `first_token`, or
    with a value, `deadline="5s"`. The command line prints these as its flags.
    """


def quoted(text: object, limit: int = 60) -> str:
    """A user's value, in quotes and short enough for a message."""
    shown = str(text)
    if len(shown) > limit:
        return f'"{shown[:limit]}..."'
    return f'"{shown}"'


def listed(items: Iterable[object], limit: int = 12) -> str:
    """The first few items, with a count of the rest.

    >>> listed("abcd", limit=2)
    'a, b and 2 more'
    """
    names = [str(item) for item in items]
    shown = ", ".join(names[:limit])
    if len(names) > limit:
        return f"{shown} and {len(names) - limit} more"
    return shown


def closest(word: str, known: Iterable[str], cutoff: float = _ALIKE) -> str | None:
    """The known word most similar to `word`; None if its similarity (0 to 1) is below `cutoff`."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return close[0] if close else None


def suggestion(word: str, known: Iterable[str], cutoff: float = _ALIKE) -> str:
    """A sentence that offers the closest known word, or nothing if none is close."""
    close = closest(word, known, cutoff)
    return "" if close is None else f" Did you mean {quoted(close)}?"


def counted(count: int, noun: str) -> str:
    """A count with its noun.

    >>> counted(1, "task"), counted(1200, "task")
    ('1 task', '1,200 tasks')
    """
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def check_range(where: str, value: float | None, low: float, high: float) -> None:
    """Refuse a number outside [low, high]. NaN is refused; None means unset, and passes."""
    if value is None:
        return
    is_number = isinstance(value, Real)
    if not is_number or not low <= value <= high:
        found = value if is_number else quoted(value)
        raise InputError(f"{where} is {found}; use a number from {low:,} to {high:,}.")


def check_kind(where: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Refuse a value that is not of type `kind`, which `wanted` describes. None passes."""
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{where} is of the type {type(value).__name__}; give {wanted}.")


def check_on_time(on_time: float | None) -> None:
    """Refuse an on-time promise that is no share, with a hint for a percentage. None passes."""
    check_kind("`on_time`", on_time, Real, "a number")
    if on_time is not None and not 0 < on_time <= 1:
        is_percent = 1 < on_time <= 100
        meant = on_time / 100 if is_percent else 0.95
        raise InputError(
            f"`on_time` is {on_time:g}, but it is a share, above 0 and up to 1; for "
            f"{meant * 100:g}% of replies, use `on_time={meant:g}`."
        )


def check_switch(where: str, value: object) -> None:
    """Refuse what is neither true nor false. A word such as "no" would count as true."""
    if not isinstance(value, bool):
        raise InputError(f"{where} is {quoted(value)}; use true or false.")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into the command that installs this extra."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f'This needs the extra "{extra}" ({error}); install thinkclock[{extra}], which in a '
            f'clone is: pip install ".[{extra}]"'
        ) from None


def load_object(reference: str, where: str) -> Any:
    """Import a user's own function or class.

    Args:
        reference: `module:name`, for a module that is installed or in the current folder.
        where: The setting that gave the reference, for an error.
    """
    module, _, name = reference.partition(":")
    # An installed command, unlike `python`, does not look for modules in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(import_module(module.removesuffix(".py")), name)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise InputError(
            f"{where}: cannot load {quoted(reference)} ({error}); write module:name, for a module "
            "that is installed or in the current folder."
        ) from None
