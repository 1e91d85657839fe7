"""Checked trials from tables of text."""

from collections.abc import Mapping, Sequence

import polars as pl

from thinkclock.core.budgets import overshoots, parse_budget
from thinkclock.core.clocks import parse_clock
from thinkclock.core.errors import InputError, counted, listed, quoted, suggestion
from thinkclock.core.trials import COLUMNS, IDENTITY, Trials
from thinkclock.formats.cells import ROW, Table
from thinkclock.formats.deadlines import deadline_column
from thinkclock.formats.tables import Columns

_REQUIRED = ("task", "correct")
_NO_ERROR = ("false", "0", "0.0", "no", "none", "null", "nan")


def trial_columns(renames: Mapping[str, str]) -> Columns:
    for ours in renames:
        if ours not in COLUMNS:
            raise InputError(
                f"--column: {quoted(ours)} is not a trials column; write OURS=THEIRS, where OURS "
                f"is one of {listed(COLUMNS, 20)}.{suggestion(ours, COLUMNS)}"
            )
    optional = tuple(name for name in COLUMNS if name not in _REQUIRED)
    remedy = "supply one row for each trial, or map your name with --column {}=THEIRS"
    return Columns(_REQUIRED, optional, renames, remedy)


def to_trials(tables: Sequence[Table]) -> Trials:
    """One sweep from one or more tables."""
    frame = pl.concat(
        _typed(table).with_columns(table.cells[ROW].cast(pl.Int64), source=pl.lit(index))
        for index, table in enumerate(tables)
    )

    def place(row: Mapping[str, object]) -> str:
        return f"{tables[int(str(row['source']))].name}, row {row[ROW]}"

    numbered = frame.filter(pl.col("attempt").is_not_null())
    repeats = numbered.filter(~pl.struct(IDENTITY).is_first_distinct())
    if repeats.height:
        again = repeats.row(0, named=True)
        same = numbered.filter(pl.col(name).eq_missing(again[name]) for name in IDENTITY)
        what = ", ".join(f"{name} {quoted(again[name])}" for name in IDENTITY if again[name])
        raise InputError(
            f"{place(again)} is a duplicate of {place(same.row(0, named=True))}: {what}; remove "
            "one, number the attempts, or label each file as FILE=BUDGET."
        )
    if 0 < frame["budget"].null_count() < frame.height:
        row = frame.filter(pl.col("budget").is_null()).row(0, named=True)
        raise InputError(
            f'{place(row)}: "budget" is empty, though other trials have one; fill it in, or label '
            "the file as FILE=BUDGET."
        )
    warnings = [warning for table in tables for warning in table.warnings]
    notes = dict.fromkeys(note for table in tables for note in table.notes)
    return Trials(
        frame.select(COLUMNS.names()),
        tuple(notes),
        (*warnings, *_doubts(frame)),
        tables[0].settings if len(tables) == 1 else {},
        frozenset(pair for table in tables for pair in table.dropped),
        tuple(episode for table in tables for episode in table.episodes),
    )


def _typed(table: Table) -> pl.DataFrame:
    error = table.text("error")
    error = error.set(error.str.to_lowercase().is_in(_NO_ERROR).fill_null(False), None)
    correct = table.flags("correct")
    remedy = 'use true or false, or say in "error" why the trial has no result'
    table.refuse("correct", correct.is_null() & error.is_null(), remedy)
    for column in ("scenario", "model", "attempt"):
        if table.text(column).is_not_null().any():
            table.required(column, "fill it in, as other rows have one")
    columns = {
        "model": table.labels("model"),
        "scenario": table.labels("scenario"),
        "task": table.required("task").str.normalize("NFC"),
        "budget": table.parsed("budget", lambda text, where: str(parse_budget(text, where))),
        "attempt": table.text("attempt").str.replace(r"^(\d+)[.,]0+$", "$1"),
        "correct": correct,
        "answered": table.flags("answered"),
        "error": error,
        "thinking_tokens": table.numbers("thinking_tokens", whole=True),
        "output_tokens": table.numbers("output_tokens", whole=True),
        "seconds": table.numbers("seconds"),
        "first_token_seconds": table.numbers("first_token_seconds"),
        "deadline": deadline_column(table),
        "played_clock": table.parsed("played_clock", lambda text, _: parse_clock(text).name),
    }
    return pl.DataFrame(columns).cast(COLUMNS)


def _doubts(frame: pl.DataFrame) -> list[str]:
    """Counts that are kept as recorded, but that a reader should know about."""
    cap = pl.col("budget").cast(pl.Float64, strict=False)
    one_call = pl.col("played_clock").is_null()  # an episode's tokens are those of many
    over = frame.filter(one_call, overshoots(pl.col("thinking_tokens"), cap)).height
    empty = frame.filter(
        pl.col("output_tokens") == 0, pl.col("seconds") > 10, pl.col("error").is_null()
    ).height
    doubts = {
        f"Overshoot: {counted(over, 'trial')} thought for longer than the budget. "
        "Plans use what was spent.": over,
        f"{counted(empty, 'trial')} took over 10 s and recorded 0 tokens, which is likely a "
        "missing count. It is used as recorded.": empty,
    }
    return [doubt for doubt, count in doubts.items() if count]
