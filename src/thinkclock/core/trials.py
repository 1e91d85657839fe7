"""The table of trials. It holds facts only: lateness comes from a clock and a deadline."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

COLUMNS = pl.Schema(
    {
        "model": pl.String,
        "scenario": pl.String,
        "task": pl.String,
        "budget": pl.String,
        "attempt": pl.String,
        "correct": pl.Boolean,
        "answered": pl.Boolean,
        "error": pl.String,
        "thinking_tokens": pl.Float64,
        "output_tokens": pl.Float64,
        "seconds": pl.Float64,
        "first_token_seconds": pl.Float64,
        "deadline": pl.Float64,
        "played_clock": pl.String,
    }
)

IDENTITY = ("model", "scenario", "task", "budget", "attempt", "played_clock")


@dataclass(frozen=True)
class Trials:
    """Checked trials, and what their reader has to say of them.

    `frame` has every column of COLUMNS. Whatever is unknown is null. `settings` says how a run
    held its trials to their budgets, `dropped` which models and budgets it gave up on early, and
    `episodes` holds a few of its episodes in full.
    """

    frame: pl.DataFrame
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    dropped: frozenset[tuple[str, int | str]] = frozenset()
    episodes: tuple[dict[str, Any], ...] = ()

    def has(self, column: str) -> bool:
        return self.frame[column].null_count() < self.frame.height
