"""Durations from text and back, and which moment of a reply a deadline is for."""

import math
import re
from enum import StrEnum

from thinkclock.core.errors import InputError, quoted, suggestion

SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}

TOLERANCE_S = 1e-9
"""Times this close are equal, so that 35 tokens at 20 ms meet a deadline of 0.7 s."""

_DURATION = re.compile(r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(?P<unit>[a-z]*)")
_LONGEST_DURATION_TEXT = 40
"""With this many characters and a two-digit exponent, a duration cannot overflow a float."""


def parse_duration(text: str, where: str, *, allow_zero: bool = False) -> float:
    """The seconds in a duration that carries its unit. Only 0 needs no unit.

    Args:
        text: A number and a unit, in any letter case.
        where: The setting or the cell that the text came from, for an error.
        allow_zero: Whether a duration of 0 is accepted.

    >>> parse_duration("20ms", "`latency`")
    0.02
    """
    match = _DURATION.fullmatch(text.strip().lower())
    too_long = len(text) > _LONGEST_DURATION_TEXT
    if not match or too_long or match["unit"] not in {"", *SECONDS_PER_UNIT}:
        raise InputError(f"{where}: {quoted(text)} is not a duration; write 20ms, 2.5s or 1m.")

    digits = match["number"]
    number = float(digits)
    if number == 0:
        if allow_zero:
            return 0.0
        raise InputError(f"{where}: {quoted(text)} is no time at all; use a duration above 0.")
    if not match["unit"]:
        raise InputError(f"{where}: {quoted(text)} has no unit; write {digits}ms or {digits}s.")

    seconds = number * SECONDS_PER_UNIT[match["unit"]]
    # Fifteen digits drop the error of the product, so that 700ms is exactly 0.7.
    return float(f"{seconds:.15g}")


def parse_positive(text: str, where: str, meaning: str) -> float:
    """A finite number above 0.

    Args:
        text: The number as it was written.
        where: The setting that the text came from, for an error.
        meaning: What the number stands for, such as "the rate", for an error.
    """
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{where}: {meaning} is {quoted(text)}; use a number above 0.")
    return number


def format_duration(seconds: float) -> str:
    """A duration as a person reads it, to four significant digits.

    >>> format_duration(0.02), format_duration(2.5), format_duration(86400)
    ('20 ms', '2.5 s', '86400 s')
    """
    if 0 < seconds < 1:
        return f"{seconds * 1000:.4g} ms"
    if seconds < 1000:
        return f"{seconds:.4g} s"
    # Whole seconds, since four digits would soon need an exponent.
    return f"{seconds:.0f} s"


class DeadlineFor(StrEnum):
    """The moment of a reply that has to come before the deadline."""

    LAST_TOKEN = "last-token"
    """The whole answer is there. A program that acts on it needs that."""
    FIRST_ANSWER = "first-answer"
    """The answer has begun. In voice or a streamed chat, the wait ends then."""

    @classmethod
    def parse(cls, written: str, where: str) -> "DeadlineFor":
        """Read it as a user or a file writes it. `where` names the place, for an error."""
        word = str(written).strip().lower().replace("_", "-")
        try:
            return cls(word)
        except ValueError:
            raise InputError(
                f"{where}: {quoted(written)} is not known; use {cls.LAST_TOKEN} or "
                f"{cls.FIRST_ANSWER}." + suggestion(word, cls)
            ) from None
