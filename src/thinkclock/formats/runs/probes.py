"""A run's probes as a table, with the brief trials that were cut from the same traces."""

from collections.abc import Iterator

from thinkclock.core.endings import Ending
from thinkclock.core.errors import counted
from thinkclock.core.records import AttemptKey, ProbeRecord, TraceRecord, TrialRecord
from thinkclock.core.requests import Json
from thinkclock.formats.cells import Table
from thinkclock.formats.runs.folder import Run, is_cut_from
from thinkclock.formats.runs.table import policy_settings
from thinkclock.formats.tables import Columns, from_records

_CHEAP_REREADING = 1.0
"""With a prefix cache, probes read the last block or so of the thinking again, and so less than
all of it together. A hybrid model's cache keeps its state late, and in far larger blocks."""


def probe_table(run: Run, columns: Columns) -> Table | None:
    """A row for each probe that has a verdict; None if there is none."""
    probed = {entry.facts.attempt_key for entry in run.probes.values()}
    whole = {attempt for attempt in probed if not run.lacks_probes(attempt)}
    rows = list(_rows(run, {attempt: run.traces[attempt][-1].facts for attempt in whole}))
    if not any(row["confidence"] is not None for row in rows):
        return None
    table = from_records(enumerate(rows, start=1), columns, str(run.path))
    table.settings = policy_settings(run)
    unprobed = sum(run.lacks_probes(attempt) for attempt in run.traces)
    if unprobed:
        table.warnings.append(
            f"{counted(unprobed, 'trace')} of {run.path} lack probes, and have no say in the stop "
            "rule; measure with --probes to add them."
        )
    return table


def probe_notes(run: Run) -> Iterator[str]:
    """Sentences on any probes that a run has: what they added to its tokens, and what failed."""
    probes = [entry.facts for entry in run.probes.values() if entry.facts.error is None]
    thinking_tokens = sum(traces[-1].facts.tokens for traces in run.traces.values())
    if probes and thinking_tokens:
        share = sum(_answer_tokens(probe) for probe in probes) / thinking_tokens
        yield f"{counted(len(probes), 'probe')} wrote {share:.1%} as many tokens as the thinking."
    reread_tokens = sum(_thinking_read_again(probe) for probe in probes)
    if thinking_tokens and reread_tokens > _CHEAP_REREADING * thinking_tokens:
        yield (
            f"The prefix cache missed: probes read {reread_tokens / thinking_tokens:.1f} times as "
            "many tokens again as the thinking has. They are far from free on this server, and a "
            "plan counts only what they write."
        )
    errors = [entry.facts.error for entry in run.probes.values() if entry.facts.error is not None]
    if errors:
        yield (
            f"{counted(len(errors), 'probe')} failed ({errors[0]}); the same command tries again."
        )


def _rows(run: Run, traces: dict[AttemptKey, TraceRecord]) -> Iterator[Json]:
    for entry in (*run.probes.values(), *run.trials.values()):
        reply = entry.facts
        trace = traces.get(reply.attempt_key)
        verdict = reply.verdict
        if trace is None or verdict is None or verdict.correct is None:
            continue
        if not is_cut_from(reply, trace):
            continue
        tokens = reply.thinking_tokens or 0
        is_probe = isinstance(reply, ProbeRecord)
        if not is_probe and (reply.ending != Ending.BRIEF or tokens >= trace.tokens):
            continue
        yield {
            "model": run.config.model,
            "scenario": reply.scenario,
            "task": reply.task,
            "attempt": reply.attempt,
            "thinking_tokens": tokens,
            "answer": (verdict.extracted or "?") if verdict.answered else None,
            "correct": verdict.correct,
            "confidence": reply.confidence if isinstance(reply, ProbeRecord) else None,
            "finished": trace.complete and tokens == trace.tokens,
            "answer_tokens": _answer_tokens(reply),
            "prompt_tokens": _request_tokens(reply) if is_probe else None,
        }


def _answer_tokens(reply: TrialRecord) -> int:
    return max(1, (reply.output_tokens or 0) - (reply.thinking_tokens or 0))


def _thinking_read_again(probe: TrialRecord) -> int:
    """The part of a probe's thinking that was not in the cache; 0 if the server did not say."""
    if probe.prompt_tokens is None or probe.cached_tokens is None:
        return 0
    return min(probe.prompt_tokens - probe.cached_tokens, probe.thinking_tokens or 0)


def _request_tokens(probe: TrialRecord) -> int | None:
    """What a probe read, apart from the thinking."""
    if probe.prompt_tokens is None:
        return None
    return max(0, probe.prompt_tokens - (probe.thinking_tokens or 0))
