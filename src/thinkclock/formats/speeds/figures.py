"""What the readers of all benchmarks share: spreads of times, and the naming of loads."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from thinkclock.core.clocks import Spread
from thinkclock.core.errors import quoted
from thinkclock.core.time import SECONDS_PER_UNIT

Figures: TypeAlias = Mapping[str, Any]
"""What a tool reports of one run at one load: its settings and its results."""


def spread_of(seconds: Sequence[float]) -> Spread:
    """The spread of the times of single requests."""
    median_s, p99_s = np.quantile(seconds, [0.5, 0.99])
    return Spread(float(np.mean(seconds)), float(median_s), float(p99_s))


def stated_spread(mean_ms: object, median_ms: object, p99_ms: object) -> Spread:
    """The spread that a tool states in milliseconds. The 99th percentile may be None."""
    p99_s = None if p99_ms is None else _seconds(p99_ms, "99th percentile")
    return Spread(_seconds(mean_ms, "mean"), _seconds(median_ms, "median"), p99_s)


def varying_settings(run: Figures, runs: Sequence[Figures], names: Sequence[str]) -> list[str]:
    """In words, those of a run's named settings that tell it from the others.

    >>> runs = [{"n_threads": 4, "model": "a"}, {"n_threads": 8, "model": "a"}]
    >>> varying_settings(runs[0], runs, ["n_threads", "model"])
    ['threads 4']
    """
    words = []
    for name in names:
        value = run.get(name)
        if value is None or all(other.get(name) == value for other in runs):
            continue
        if isinstance(value, int):  # A count or a switch means nothing without its name.
            words.append(f"{name.removeprefix('n_')} {value}")
        else:
            words.append(str(value))
    return words


def _seconds(milliseconds: object, statistic: str) -> float:
    if not isinstance(milliseconds, int | float) or not 0 <= milliseconds < math.inf:
        raise ValueError(f"a {statistic} time is {quoted(milliseconds)}, not a number of 0 or more")
    return milliseconds * SECONDS_PER_UNIT["ms"]
