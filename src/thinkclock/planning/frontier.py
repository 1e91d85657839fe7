"""The frontier: the options that no other beats on success, cost and time at once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from thinkclock.planning.estimators import ROUNDING_ERROR
from thinkclock.planning.results import Row


def with_dominated_marked(rows: Sequence[Row]) -> tuple[Row, ...]:
    """The rows, each saying whether another beats it on pass^k, mean cost and p95 time."""
    marks = dominated(
        [row.pass_k for row in rows],
        [row.mean_cost for row in rows],
        [row.p95_seconds for row in rows],
    )
    return tuple(replace(row, dominated=bool(mark)) for row, mark in zip(rows, marks, strict=True))


def dominated(success: Sequence[float], *burdens: Sequence[float | None]) -> NDArray[np.bool_]:
    """For each option, whether another is as good on every count, and better on one.

    A burden that no option has is left out. Where only some lack it, those are compared with
    none, since what is unknown may be better or worse.

    Args:
        success: Each option's score, of which more is better.
        burdens: For each count of which less is better, such as cost, each option's figure.

    >>> dominated([0.5, 0.4, 0.3], [2.0, 3.0, 1.0]).tolist()
    [False, True, False]
    """
    counts = np.array([np.negative(success), *burdens], dtype=np.float64)
    counts = counts[~np.isnan(counts).all(axis=1)]
    is_beaten = np.zeros(len(success), dtype=bool)
    for option in range(len(success)):
        own = counts[:, [option]]
        rounding = np.abs(own) * ROUNDING_ERROR
        as_good = (counts <= own + rounding).all(axis=0)
        better = (counts < own - rounding).any(axis=0)
        is_beaten[option] = (as_good & better).any()
    return is_beaten
