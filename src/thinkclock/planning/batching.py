"""Estimate single-stream latency from trials that were measured concurrently.

Batching may slow every token, so the recorded times overstate the latency of a lone request. But a
trial can also be slow for its own reasons, such as a long prompt. So a time is corrected only on
evidence that batching slowed the same tasks, and only its decode time is corrected.
"""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from thinkclock.core.notices import Notice
from thinkclock.core.time import ALIKE
from thinkclock.core.trials import Trials

_SAME_WORK = ["run", "scenario", "task", "budget", "ending"]
_BATCH = ["run", "concurrency"]
_WRITING_S = (pl.col("seconds") - pl.col("waiting_s")).clip(lower_bound=0)
_TOKEN_S = _WRITING_S.sum() / pl.col("output_tokens").sum()


def single_stream(trials: Trials, *, as_recorded: bool = False) -> Trials:
    """The trials with their batches' slowdown taken out, and a note of what was done.

    Args:
        trials: Trials from any sources. Only runs know their concurrency; the rest stay as is.
        as_recorded: Whether to change no time, and only say how the trials ran.
    """
    if trials.batching is None:
        return trials
    frame = trials.frame.hstack(trials.batching)
    replied = frame.filter(pl.col("run").is_not_null(), pl.col("error").is_null())
    evidence = _evidence(replied)
    if as_recorded:
        evidence = evidence.clear()

    notes = list(trials.notes)
    warnings = [*trials.warnings, *_wait_warnings(evidence)]
    for (run,), rows in replied.group_by("run", maintain_order=True):
        notes += _notes(rows, evidence.filter(pl.col("run") == run))
    times = _corrected_times(frame, evidence.filter(pl.col("slowdown") > ALIKE))
    return replace(
        trials,
        frame=trials.frame.with_columns(times),
        load=_load(frame, evidence),
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(warnings),
    )


def _evidence(replied: pl.DataFrame) -> pl.DataFrame:
    """For each run and concurrency, compare batched trials with the same work run alone.

    The columns are `slowdown` (decode time, batched over alone), `alone_token_s` (time per token
    alone), `longer_wait_s` (the extra time to first token) and `alone_s` (latency alone). Trials
    are paired by task and budget, and a batch with no such pair has no row.
    """
    timed = replied.filter(pl.col("output_tokens") > 0, pl.col("seconds").is_not_null())
    alone = (
        timed.filter(pl.col("concurrency") == 1)
        .group_by(_SAME_WORK)
        .agg(
            token_s=_TOKEN_S,
            alone_wait_s=pl.col("waiting_s").mean(),
            alone_s=pl.col("seconds").mean(),
        )
    )
    paired = timed.filter(pl.col("concurrency") > 1).join(alone, _SAME_WORK, nulls_equal=True)
    if_alone_s = (pl.col("token_s") * pl.col("output_tokens")).sum()
    evidence = paired.group_by(_BATCH).agg(
        slowdown=_WRITING_S.sum() / if_alone_s,
        alone_token_s=if_alone_s / pl.col("output_tokens").sum(),
        longer_wait_s=(pl.col("waiting_s") - pl.col("alone_wait_s")).mean(),
        alone_s=pl.col("alone_s").mean(),
        short_of_cpu=pl.col("short_of_cpu").any(),
    )
    # One-token replies spend no time writing, and so show no speed.
    return evidence.filter(pl.col("alone_token_s") > 0).sort(_BATCH)


def _corrected_times(frame: pl.DataFrame, slowed: pl.DataFrame) -> pl.DataFrame:
    """Every trial's times, with the batch's slowdown taken out of its decode time."""
    # A batch thins out as it ends, and its last trials were slowed less than the rest. So none is
    # made faster than a single stream, or slower than it was.
    alone_s = pl.col("alone_token_s") * pl.col("output_tokens")
    writing_s = pl.max_horizontal(
        _WRITING_S / pl.col("slowdown"), pl.min_horizontal(_WRITING_S, alone_s)
    )
    is_slowed = pl.col("slowdown").is_not_null() & (pl.col("output_tokens") > 0)
    seconds = pl.when(is_slowed).then(pl.col("waiting_s") + writing_s).otherwise("seconds")
    # Scale the thinking time by the same factor as the whole decode time.
    thinking_s = (pl.col("first_answer_seconds") - pl.col("waiting_s")).clip(lower_bound=0)
    saved_s = (thinking_s * (1 - writing_s / _WRITING_S)).fill_nan(0)
    first_answer_seconds = pl.col("first_answer_seconds") - pl.when(is_slowed).then(
        saved_s
    ).otherwise(0)
    joined = frame.join(slowed, _BATCH, how="left", maintain_order="left")
    return joined.select(seconds=seconds, first_answer_seconds=first_answer_seconds)


def _load(frame: pl.DataFrame, evidence: pl.DataFrame) -> str | None:
    """The load that the times hold at, in words. None if some trial is not from a run."""
    if frame["run"].has_nulls():
        return None
    # A batch that was compared with a single stream has been corrected, or had no need of it.
    uncorrected = frame.filter(pl.col("error").is_null()).join(evidence, _BATCH, how="anti")
    return f"{max(uncorrected['concurrency'], default=1)} at once"


def _wait_warnings(evidence: pl.DataFrame) -> Iterator[Notice]:
    """Warn of each batch that raised the time to first token, which is not corrected for."""
    matters = pl.col("alone_s") + pl.col("longer_wait_s") > ALIKE * pl.col("alone_s")
    matters &= ~pl.col("short_of_cpu")  # that cause has a warning of its own
    for concurrency, longer_s in evidence.filter(matters)["concurrency", "longer_wait_s"].rows():
        yield Notice("batch_delays_first_token", concurrency=concurrency, longer_s=longer_s)


def _notes(rows: pl.DataFrame, evidence: pl.DataFrame) -> Iterator[Notice]:
    """For each concurrency that a run used, a note on whether its times were corrected."""
    levels = sorted(set(rows["concurrency"]) - {1})
    if not levels:
        yield Notice("single_stream")
    measured = {row["concurrency"]: row for row in evidence.iter_rows(named=True)}
    for level in levels:
        batch = measured.get(level)
        if batch is None:
            yield Notice("batch_not_compared", concurrency=level)
        elif batch["slowdown"] <= ALIKE:
            yield Notice("batch_as_fast", concurrency=level)
        elif batch["short_of_cpu"]:
            yield Notice("cpu_corrected", concurrency=level, token_s=batch["alone_token_s"])
        else:
            yield Notice(
                "batch_corrected",
                concurrency=level,
                slowdown=batch["slowdown"],
                token_s=batch["alone_token_s"],
            )
