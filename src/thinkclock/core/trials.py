"""The tables of trials and of probes. They hold facts only: lateness is derived later."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from thinkclock.core.errors import InputError, quoted
from thinkclock.core.notices import Note, Notice
from thinkclock.core.records import EpisodeRecord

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
        "ending": pl.String,
        "first_answer_seconds": pl.Float64,
        "prompt_tokens": pl.Float64,
        "cached_tokens": pl.Float64,
        "cost": pl.Float64,
        "episode_score": pl.Float64,
        "loss_cause": pl.String,
    }
)
"""The facts of a trial. docs/reference/inputs.md says what each means."""

CODED_COLUMNS = pl.Schema(
    {name: pl.Categorical() if kind == pl.String else kind for name, kind in COLUMNS.items()}
)
"""COLUMNS as they are held. A category takes a quarter of the memory of a text."""

BLOCK_ROWS = 100_000
"""Work that needs much memory for each row is done on this many rows at a time."""

IDENTITY = ("model", "scenario", "task", "budget", "ending", "attempt", "played_clock")
"""The columns that tell one trial from another."""

TOO_LONG_FOR_NO_TOKENS_S = 10
MISSING_COUNT = (pl.col("output_tokens") == 0) & (pl.col("seconds") > TOO_LONG_FOR_NO_TOKENS_S)
"""Whether a trial's 0 tokens likely stand for a count that was never made."""

PROBE_COLUMNS = pl.Schema(
    {
        "model": pl.String,
        "scenario": pl.String,
        "task": pl.String,
        "attempt": pl.String,
        "thinking_tokens": pl.Int64,
        "answer": pl.String,
        "correct": pl.Boolean,
        "confidence": pl.Float64,
        "finished": pl.Boolean,
        "answer_tokens": pl.Int64,
        "prompt_tokens": pl.Int64,
    }
)
"""The facts of a row. docs/reference/inputs.md says what each means."""

UNKNOWN_ANSWER = "?"
"""Stands for every answer in a table of probes that has no such column."""

TASK = ("scenario", "task")
TRACE = (*TASK, "attempt")
"""The columns that tell one task, and one trace, from another."""


class Batching(NamedTuple):
    """How a trial was batched, which is used to correct its latency for the batch's slowdown.

    Attributes:
        concurrency: How many attempts ran at once.
        waiting_s: The part of its time that it spent waiting for the first token of a call.
        short_of_cpu: Whether the measuring process, and not the server, may have slowed it.
    """

    concurrency: int
    waiting_s: float
    short_of_cpu: bool = False


class StoredEpisode(NamedTuple):
    """An episode in a run, whose turns are read only if they are wanted.

    Attributes:
        facts: The episode without its turns.
        player: Its model, with its agent unless that is the usual one.
        load: Reads it whole.
        pictures: The folder of the pictures that its turns name.
    """

    facts: EpisodeRecord
    player: str
    load: Callable[[], EpisodeRecord]
    pictures: Path


@dataclass(frozen=True)
class Trials:
    """Validated trials, ready to plan from, with the notes and warnings from reading them.

    Attributes:
        frame: A row for each trial, read with all of CODED_COLUMNS. What is unknown is null.
        notes: How the figures were taken.
        warnings: What may be wrong with them.
        settings_by_run: For each run among the sources, by its name, how it held its trials to
            their budgets: the fields of a Policy from `control` on.
        dropped: The pairs of model and budget that a run gave up on early.
        replaced: The models of earlier runs, which their server has since replaced by another.
        episodes: The episodes of any runs among the sources, for a report to show.
        batching: If any source is a run, a row beside each of `frame`: the name of its `run`,
            and the fields of Batching. They are null for a trial from another source.
        by_agreement: Whether any trial is `correct` for agreeing with another, and not with gold.
        suspect_runs: The names of the runs whose grading looks broken.
        load: The server load that the latencies apply to, such as "8 at once", if runs tell it.
    """

    frame: pl.DataFrame
    notes: tuple[Note, ...] = ()
    warnings: tuple[Notice, ...] = ()
    settings_by_run: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    dropped: frozenset[tuple[str, int | str]] = frozenset()
    replaced: frozenset[str] = frozenset()
    episodes: tuple[StoredEpisode, ...] = ()
    batching: pl.DataFrame | None = None
    by_agreement: bool = False
    suspect_runs: tuple[str, ...] = ()
    load: str | None = None

    @cached_property
    def median_s(self) -> float | None:
        """The median time of a trial; None if none was recorded."""
        median_s: float | None = self.frame.select(pl.col("seconds").median()).item()
        return median_s

    @cached_property
    def first_token_s(self) -> float:
        """The median time to first token, to the millisecond; 0 if none was recorded."""
        median_s = self.frame.select(pl.col("first_token_seconds").median()).item()
        return 0.0 if median_s is None else round(float(median_s), 3)

    def has(self, column: str) -> bool:
        """Whether any trial has a value in this column."""
        return self.frame[column].null_count() < self.frame.height

    @property
    def settings(self) -> dict[str, Any]:
        """The runs' common settings, so that a policy is served the way they were measured.

        Raises:
            InputError: The runs disagree. They can still be compared, but no one policy fits them.
        """
        shared: dict[str, Any] = {}
        stated_by: dict[str, str] = {}
        for run, settings in self.settings_by_run.items():
            for name, value in settings.items():
                # Servers may differ in their prefill: the governor finds its own server's anyway.
                # A run of another build is warned of when it is served.
                may_differ = name in ("prefill", "upstream_model", "fingerprint")
                if name in shared and shared[name] != value and not may_differ:
                    raise InputError(
                        f"The runs disagree on {quoted(name)}: {stated_by[name]} has "
                        f"{quoted(shared[name])}, and {run} has {quoted(value)}. A policy holds "
                        "only one; save it from runs that were measured alike."
                    )
                shared[name] = value
                stated_by[name] = run
        return shared


@dataclass(frozen=True)
class Probes:
    """Validated probes of one model, with the notes and warnings from reading them.

    Attributes:
        frame: Every column of PROBE_COLUMNS, in the order of the traces and then of their tokens.
        model: The model, if the rows name it.
        settings: If a run made them, how it forced its answers: the fields of a Policy from
            `control` on.
        notes: How the figures were taken.
        warnings: What may be wrong with them.
    """

    frame: pl.DataFrame
    model: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    warnings: tuple[Notice, ...] = ()

    @property
    def task_count(self) -> int:
        """How many tasks the rows are of."""
        return self.frame.select(TASK).n_unique()

    @property
    def comparable(self) -> pl.DataFrame:
        """The rows of the probed tasks, so that rules and caps are compared on the same tasks."""
        probed = self.frame.filter(pl.col("confidence").is_not_null().any().over(TASK))
        return self.frame if probed.is_empty() else probed

    @property
    def can_be_scored(self) -> bool:
        """Whether a rule can be fitted on one task and scored on another."""
        return self.comparable.select(TASK).n_unique() > 1
