"""Checked probes from tables of text. Several tables may be about the same traces."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from thinkclock.core.errors import InputError, quoted
from thinkclock.core.trials import PROBE_COLUMNS, TRACE, UNKNOWN_ANSWER, Probes
from thinkclock.formats.cells import Table, place_of
from thinkclock.formats.tables import Columns
from thinkclock.formats.tables.columns import column_key

_REQUIRED = ("task", "thinking_tokens", "correct", "answer_tokens")
_TELLING = {"confidence", "finished", "answer_tokens"}
"""Columns that distinguish a table of probes from a table of trials."""
_MOST_TOKENS = 100_000_000
_IS_PROBE = "is_probe"
_PLACE = (*TRACE, "thinking_tokens", "finished", _IS_PROBE)
"""The key of a row. A probe and a cut at the same token count are different calls."""


def probe_columns(renames: Mapping[str, str]) -> Columns:
    """The columns of a table of probes. `renames` maps any of our names to the table's own."""
    optional = tuple(name for name in PROBE_COLUMNS if name not in _REQUIRED)
    own_renames = {ours: theirs for ours, theirs in renames.items() if ours in PROBE_COLUMNS}
    remedy = "supply one row for each probe, or map your name with `columns` {}=THEIRS"
    return Columns(_REQUIRED, optional, own_renames, remedy)


def holds_probes(table: Table, renames: Mapping[str, str]) -> bool:
    """Whether a table that was read as trials has the header of probes instead."""
    names = {*map(column_key, table.header), *renames}
    is_trials = "budget" in table or "seconds" in names or "output_tokens" in names
    return "thinking_tokens" in names and len(names & _TELLING) >= 2 and not is_trials


def to_probes(tables: Sequence[Table]) -> list[Probes]:
    """The rows of some tables, checked and merged, for each model. Unnamed rows suit any."""
    frames = [_typed(table) for table in tables]
    named = (name for frame in frames for name in frame["model"].drop_nulls().unique().sort())
    models: list[str | None] = list(dict.fromkeys(named))
    found = []
    for model in models or [None]:
        is_its_own = pl.col("model").is_null() | pl.col("model").eq_missing(model)
        own = [frame.filter(is_its_own) for frame in frames]
        sources = [table for table, rows in zip(tables, own, strict=True) if not rows.is_empty()]
        found.append(_merged(pl.concat(own), model, sources))
    return found


def _merged(frame: pl.DataFrame, model: str | None, tables: Sequence[Table]) -> Probes:
    """One model's probes from several tables: checked for conflicts, deduplicated and sorted."""
    frame = _with_scenarios_shared(frame)
    frame = frame.with_columns(pl.col("confidence").is_not_null().alias(_IS_PROBE))
    _refuse_two_outcomes(frame)
    _refuse_thinking_past_the_end(frame)
    frame = frame.unique(_PLACE, keep="first", maintain_order=True).sort(_PLACE)
    settings: dict[str, Any] = {}
    for table in tables:
        settings |= table.settings
    return Probes(
        frame=frame.select(PROBE_COLUMNS.names()),
        model=model,
        settings=settings,
        notes=tuple(dict.fromkeys(note for table in tables for note in table.notes)),
        warnings=tuple(warning for table in tables for warning in table.warnings),
    )


def _typed(table: Table) -> pl.DataFrame:
    """A table's cells as checked values, in all of PROBE_COLUMNS, with the place of each row."""
    for column in _REQUIRED:
        table.required(column)
    for column in ("scenario", "attempt"):
        table.required_if_used(column)
    answers = table.text("answer")
    values = {
        "model": table.labels("model"),
        "scenario": table.labels("scenario"),
        "task": table.text("task").str.normalize("NFC"),
        "attempt": table.attempts().fill_null("0"),
        "thinking_tokens": _tokens(table, "thinking_tokens"),
        # An empty cell says that a probe had no answer, but a missing column says nothing.
        "answer": answers if "answer" in table.cells else answers.fill_null(UNKNOWN_ANSWER),
        "correct": table.flags("correct"),
        "confidence": _confidences(table),
        "finished": table.flags("finished").fill_null(False),
        "answer_tokens": _tokens(table, "answer_tokens"),
        "prompt_tokens": _tokens(table, "prompt_tokens"),
    }
    return table.with_places(pl.DataFrame(values).cast(PROBE_COLUMNS))


def _tokens(table: Table, column: str) -> pl.Series:
    """A column of token counts, checked to be whole numbers of at most _MOST_TOKENS."""
    counts = table.numbers(column, whole=True)
    table.refuse(column, counts > _MOST_TOKENS, f"use a count of at most {_MOST_TOKENS:,}")
    return counts


def _confidences(table: Table) -> pl.Series:
    remedy = "use a probability from 0 to 1, not a percentage or a logarithm, or leave it empty"
    text = table.text("confidence")
    values = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    table.refuse(
        "confidence", text.is_not_null() & ~values.is_between(0, 1).fill_null(False), remedy
    )
    return values


def _with_scenarios_shared(frame: pl.DataFrame) -> pl.DataFrame:
    """Fill in each missing scenario from another table's rows for the same task."""
    return frame.with_columns(pl.col("scenario").fill_null(pl.col("scenario").min().over("task")))


def _refuse_two_outcomes(frame: pl.DataFrame) -> None:
    """A row may be repeated, as where two files overlap, but only with the same outcome."""
    repeated = frame.filter(pl.struct(_PLACE).is_duplicated())
    for column in ("correct", "confidence"):
        first = pl.col(column).first().over(_PLACE)
        differing = repeated.filter(pl.col(column) != first)
        if not differing.is_empty():
            row = differing.row(0, named=True)
            other = _rows_like(repeated, row, _PLACE).row(0, named=True)
            found = f"{quoted(column)} is {row[column]} here and {other[column]} there"
            raise _contradiction(row, other, f"after {row['thinking_tokens']} tokens, {found}")


def _refuse_thinking_past_the_end(frame: pl.DataFrame) -> None:
    """Refuse a row with more thinking tokens than its trace had when it finished."""
    tokens = pl.col("thinking_tokens")
    end = pl.when("finished").then(tokens).min().over(TRACE)
    late = frame.filter(tokens > end)
    if not late.is_empty():
        row = late.row(0, named=True)
        ends = _rows_like(frame, row, TRACE).filter("finished").sort("thinking_tokens")
        other = ends.row(0, named=True)
        end_tokens = other["thinking_tokens"]
        found = f"it has {row['thinking_tokens']} tokens here, but ended after {end_tokens}"
        raise _contradiction(row, other, found)


def _rows_like(frame: pl.DataFrame, row: Mapping[str, Any], names: Sequence[str]) -> pl.DataFrame:
    """The rows that equal `row` in the named columns, with null equal to null."""
    return frame.filter(pl.col(name).eq_missing(row[name]) for name in names)


def _contradiction(row: Mapping[str, Any], other: Mapping[str, Any], found: str) -> InputError:
    """The error for two rows that disagree about the same trace."""
    return InputError(
        f"{place_of(row)} contradicts {place_of(other)}, on task {quoted(row['task'])}, attempt "
        f"{row['attempt']}: {found}. Give only files about the same traces, and number the "
        "attempts apart."
    )
