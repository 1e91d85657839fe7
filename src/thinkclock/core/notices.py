"""Notices: what a result has to tell its reader, as data. `report.catalogue` words them."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias


class Notice:
    """A warning or a note, not yet worded.

    One that belongs to no result is given as the message to the logger "thinkclock", whose filter
    words it.

    Args:
        code: Its kind, which is a key of `report.catalogue`.
        figures: The values that its sentence needs: numbers, text, paths, None, or iterables of
            those. They are kept in the form that JSON gives them.

    >>> Notice("all_errors", budgets=(64, 128)).record()
    {'code': 'all_errors', 'figures': {'budgets': [64, 128]}}
    """

    def __init__(self, code: str, /, **figures: object) -> None:
        self.code = code
        self.figures: dict[str, Any] = {name: _as_json(value) for name, value in figures.items()}

    def record(self) -> dict[str, Any]:
        """The notice as JSON."""
        return {"code": self.code, "figures": dict(self.figures)}

    def with_figures(self, **more: object) -> "Notice":
        """A copy with more figures, such as the `clocks` that it holds under."""
        return Notice(self.code, **(self.figures | more))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Notice) and self.record() == other.record()

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"Notice({self.code!r}, **{self.figures})"


Note: TypeAlias = Notice | str
"""A remark on how figures were measured. Unlike a warning, it may be a plain string."""


_spelling: ContextVar[Callable[[str], str]] = ContextVar("spelling", default=str)


@contextmanager
def settings_spelt_by(spell: Callable[[str], str]) -> Iterator[None]:
    """Pass every sentence that is made in the block through `spell`.

    The command line turns settings into flags this way, in its text, JSON and reports alike.
    """
    token = _spelling.set(spell)
    try:
        yield
    finally:
        _spelling.reset(token)


def spelt(text: str) -> str:
    """Rewrite the settings named in `text` for the caller: as flags in the CLI, else unchanged."""
    return _spelling.get()(text)


def _as_json(value: object) -> object:
    """A value in JSON's types: a path becomes a string, and any other iterable a list."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_as_json(item) for item in value]
    return value
