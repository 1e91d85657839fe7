"""Durations and numbers, from text and back."""

import math
import re

from thinkclock.core.errors import InputError, quoted

SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}

TOLERANCE_S = 1e-9
"""Times this close are equal, so that 35 tokens at 20 ms meet a deadline of 0.7 s."""

_DURATION = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([a-z]*)")


def parse_duration(text: str, where: str, *, allow_zero: bool = False) -> float:
    """Seconds in a duration that carries its unit.

    >>> parse_duration("20ms", "--latency")
    0.02
    """
    match = _DURATION.fullmatch(text.strip().lower())
    if not match or match[2] not in {"", *SECONDS_PER_UNIT} or len(text) > 40:
        raise InputError(f"{where}: {quoted(text)} is not a duration; write 20ms, 2.5s or 1m.")
    number, unit = float(match[1]), match[2]
    if number == 0 and not allow_zero:
        raise InputError(f"{where}: {quoted(text)} is no time at all; use a duration above 0.")
    if number and not unit:
        raise InputError(f"{where}: {quoted(text)} has no unit; write {match[1]}ms or {match[1]}s.")
    return float(f"{number * SECONDS_PER_UNIT.get(unit, 1):.15g}")


def parse_positive(text: str, where: str, meaning: str) -> float:
    """A finite number above 0."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{where}: {meaning} is {quoted(text)}; use a number above 0.")
    return number


def format_duration(seconds: float) -> str:
    """A duration as a person reads it, to four significant digits.

    >>> format_duration(0.02), format_duration(2.5)
    ('20 ms', '2.5 s')
    """
    if 0 < seconds < 1:
        return f"{seconds * 1000:.4g} ms"
    return f"{seconds:.4g} s" if seconds < 1000 else f"{seconds:.0f} s"
