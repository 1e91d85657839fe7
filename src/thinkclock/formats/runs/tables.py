"""A run as tables of trials and of probes, with every figure as it was recorded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

from thinkclock.core.budgets import EFFORTS, Ending
from thinkclock.core.chat import Form, Json
from thinkclock.core.episodes import UNPARSED
from thinkclock.core.errors import InputError, counted
from thinkclock.core.notices import Notice
from thinkclock.core.probes import bare_answer
from thinkclock.core.records import (
    AttemptKey,
    EpisodeRecord,
    ProbeRecord,
    TraceRecord,
    TrialRecord,
    Verdict,
)
from thinkclock.core.time import ALIKE, fit_wall
from thinkclock.core.trials import Batching, StoredEpisode
from thinkclock.formats.cells import Table
from thinkclock.formats.runs.folder import PICTURES, Run, is_cut_from
from thinkclock.formats.runs.verdicts import Verdicts
from thinkclock.formats.tables import Columns, from_records

_LEAST_EFFORT_RATIO = 1.1
"""If mean thinking varies by less than this factor across effort labels, they have no effect."""

_CHEAP_REREADING = 1.0
"""Report prefix cache misses if probes prefill more than this multiple of the thinking again.

With a working cache each probe recomputes only about the last block. A hybrid model's cache saves
its state later, and in far larger blocks.
"""


def run_table(run: Run, columns: Columns) -> Table:
    """A row for each trial or episode, with notes on how they were made."""
    if not run.trials and not run.episodes:
        raise InputError(f"{run.path} has no trials yet; run the command that made it again.")
    table = _episode_table(run, columns) if run.is_played else _trial_table(run, columns)
    table.settings = policy_settings(run)
    return table


def policy_settings(run: Run) -> dict[str, str | bool]:
    """The settings by which a run enforced its budgets, so that a policy can use the same."""
    check = run.check
    if check is None:
        return {}
    settings: dict[str, str | bool] = {
        "control": check.control,
        "answer_prefix": run.config.answer_prefix,
    }
    for name in ("prefill", "upstream_model", "fingerprint"):
        if (value := getattr(check, name)) is not None:
            settings[name] = value
    if check.brief_prefix is not None:
        settings["brief_prefix"] = check.brief_prefix
        settings["has_switch"] = check.has_switch
    return settings


def check_warnings(run: Run) -> list[Notice]:
    """The warnings from the latest check of the server."""
    if run.check is None:
        return []
    worded = [Notice("stored_warning", text=text) for text in run.check.warnings]
    coded = [Notice(stored.code, **stored.figures) for stored in run.check.notices]
    return worded + coded


def _trial_table(run: Run, columns: Columns) -> Table:
    """A run's graded trials as a table, with the notes and warnings on how they were measured."""
    model = run.config.model
    verdicts = Verdicts(run)
    # A trial that awaits its verdict is neither right nor wrong, and has not failed.
    trials = [entry.facts for key, entry in run.trials.items() if key not in verdicts.awaited]
    if not trials:
        raise InputError(f"{run.path} has no graded trials yet; run: thinkclock grade {run.path}")
    rows = (_trial_row(trial, model) for trial in trials)
    table = from_records(enumerate(rows, start=1), columns, str(run.path))

    replied = [trial for trial in trials if not trial.error]
    table.notes = [*verdicts.notes(), *_method_notes(replied)]
    table.warnings = [
        *_cap_warnings(replied),
        *_no_thinking_warnings(run),
        *_label_warnings(replied),
        *_host_warnings(replied),
        *_cpu_warnings(replied),
        *verdicts.warnings(),
    ]
    table.measured_at = max(trial.started_at or 0.0 for trial in trials)
    table.by_agreement = verdicts.self_agreement is not None
    suspicion = verdicts.suspicion()
    if suspicion is not None:
        table.is_suspect = True
        table.warnings.append(suspicion.warning)
    table.batching = [
        Batching(trial.concurrency, _waiting_s(trial), trial.short_of_cpu) for trial in trials
    ]
    if run.rounds is not None:
        table.dropped = [(model, budget) for budget in run.rounds.dropped]
    return table


def _trial_row(trial: TrialRecord, model: str) -> Json:
    verdict = trial.verdict or Verdict(correct=None)
    return {
        "model": model,
        "scenario": trial.scenario,
        "task": trial.task,
        "budget": trial.budget,
        "ending": trial.ending,
        "attempt": trial.attempt,
        "correct": verdict.correct,
        "answered": verdict.answered,
        "error": trial.error or verdict.grader_error,
        "thinking_tokens": trial.thinking_tokens,
        "output_tokens": trial.output_tokens,
        "seconds": trial.seconds,
        "first_token_seconds": trial.first_token_seconds,
        "deadline": trial.deadline,
        "first_answer_seconds": trial.first_answer_seconds,
        "prompt_tokens": trial.prompt_tokens,
        "cached_tokens": trial.cached_tokens,
    }


def _waiting_s(trial: TrialRecord) -> float:
    """The time that a trial spent waiting for the first token of each of its calls."""
    waiting_s = trial.first_token_seconds or 0.0
    prefix = trial.from_trace
    if trial.forced and prefix and prefix.characters and trial.first_answer_seconds:
        waiting_s += trial.first_answer_seconds - prefix.seconds
    return waiting_s


def _method_notes(trials: Sequence[TrialRecord]) -> Iterator[str]:
    """Notes on any times that were composed from a shared trace, and any estimated counts."""
    if any(trial.composed for trial in trials):
        yield "Seconds are composed: a shared trace up to each cut, plus that cut's forced answer."
    self_ended = [trial for trial in trials if trial.composed and not trial.forced]
    if len({trial.from_trace is None for trial in self_ended}) > 1:
        yield (
            "Where the model ended its thinking, the trials from run format 1 have a forced "
            "answer, and later ones the model's own."
        )
    estimated = sum(trial.thinking_estimated for trial in trials)
    if estimated:
        yield f"Thinking tokens are estimated from chunks in {counted(estimated, 'trial')}."


def _cap_warnings(trials: Sequence[TrialRecord]) -> Iterator[Notice]:
    """A warning if any answer was cut off by the limit on output tokens."""
    capped = sum(trial.finish == "length" for trial in trials)
    if capped:
        yield Notice("answers_capped", answers=capped)


def _no_thinking_warnings(run: Run) -> Iterator[Notice]:
    """A warning if most traces are empty. The check tries one task, and may have been lucky."""
    traces = [entries[-1].facts for entries in run.traces.values()]
    empty = sum(trace.complete and trace.tokens == 0 for trace in traces)
    if 2 * empty > len(traces):
        yield Notice("mostly_no_thinking", empty=empty, attempts=len(traces))


def _label_warnings(trials: Sequence[TrialRecord]) -> Iterator[Notice]:
    """A warning if all effort labels think equally long: vLLM accepts any, Qwen3 ignores all."""
    tokens_by_label = defaultdict(list)
    for trial in trials:
        if trial.budget in EFFORTS and trial.thinking_tokens:
            tokens_by_label[trial.budget].append(trial.thinking_tokens)
    means = [fmean(tokens) for tokens in tokens_by_label.values()]
    if len(means) > 1 and max(means) < _LEAST_EFFORT_RATIO * min(means):
        yield Notice("efforts_alike", labels=tokens_by_label, tokens=fmean(means))


def _cpu_warnings(trials: Sequence[TrialRecord]) -> Iterator[Notice]:
    if count := sum(trial.short_of_cpu for trial in trials):
        yield Notice("measured_short_of_cpu", trials=count)


def _host_warnings(records: Sequence[TrialRecord] | Sequence[EpisodeRecord]) -> Iterator[Notice]:
    """A warning if the times come from machines that differ in their hardware or their speed."""
    calls_by_host = defaultdict(list)
    for each in records:
        first_token_s = each.first_token_seconds if isinstance(each, TrialRecord) else None
        host = f"{each.host} ({each.hardware})"
        calls_by_host[host].append((each.output_tokens, first_token_s, each.seconds))
    speeds = [fit_wall(calls) for calls in calls_by_host.values()]
    latencies_s = [speed.latency_s for speed in speeds if speed is not None]

    unlike_hardware = len({each.hardware for each in records}) > 1
    unlike_speed = bool(latencies_s) and max(latencies_s) > ALIKE * min(latencies_s)
    if unlike_hardware or unlike_speed:
        yield Notice("unlike_hosts", hosts=calls_by_host)


def _episode_table(run: Run, columns: Columns) -> Table:
    model = run.config.model
    if run.config.agent != "reactive":
        model += f" ({run.config.agent})"  # so that two agents on one model can be compared
    episodes = [entry.facts for entry in run.episodes.values()]
    rows = (_episode_row(episode, model) for episode in episodes)
    table = from_records(enumerate(rows, start=1), columns, str(run.path))

    finished = [episode for episode in episodes if not episode.error]
    table.warnings = [*_host_warnings(finished), *_episode_warnings(finished)]
    table.episodes = [
        StoredEpisode(entry.facts, model, partial(run.load, entry), run.path / PICTURES)
        for entry in run.episodes.values()
    ]
    at_once = max((each.concurrency for each in finished if each.played_clock == "wall"), default=1)
    if at_once > 1:
        table.notes = [
            f"Wall episodes were played {at_once} at once, and may have slowed each other."
        ]
    return table


def _episode_row(episode: EpisodeRecord, model: str) -> Json:
    return {
        "model": model,
        "scenario": episode.scenario,
        "task": episode.task,
        "budget": episode.budget,
        "attempt": episode.attempt,
        "played_clock": episode.played_clock,
        "correct": episode.correct,
        "answered": episode.answered,
        "error": episode.error,
        "thinking_tokens": episode.thinking_tokens,
        "output_tokens": episode.output_tokens,
        "seconds": episode.seconds,
        "episode_score": episode.score,
        "loss_cause": episode.cause,
    }


def _episode_warnings(episodes: Sequence[EpisodeRecord]) -> Iterator[Notice]:
    """Signs that the run says more about how it was set up than about the model."""
    none_parsed = not any(each.parsed_replies for each in episodes)
    if none_parsed and any(each.cause == UNPARSED for each in episodes):
        yield Notice("no_action_parsed")
    with_verdict = {each.world for each in episodes if each.outcome != "timeout"}
    without = dict.fromkeys(each.world for each in episodes if each.world not in with_verdict)
    if without:
        yield Notice("no_verdict", worlds=without)


def probe_table(run: Run, columns: Columns) -> Table | None:
    """A row for each probe that has a verdict; None if there is none."""
    probed = {entry.facts.attempt_key for entry in run.probes.values()}
    whole = {attempt for attempt in probed if not run.lacks_probes(attempt)}
    rows = list(_probe_rows(run, {attempt: run.traces[attempt][-1].facts for attempt in whole}))
    if not any(row["confidence"] is not None for row in rows):
        return None
    table = from_records(enumerate(rows, start=1), columns, str(run.path))
    forms = frozenset(_forms_of_probes(run).values())
    table.settings = {**policy_settings(run), "probed_forms": forms}
    unprobed = sum(run.lacks_probes(attempt) for attempt in run.traces)
    if unprobed:
        table.warnings.append(Notice("unprobed_traces", traces=unprobed, run=run.path))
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


def _forms_of_probes(run: Run) -> dict[AttemptKey, Form]:
    """The form of the answers of each attempt that has probes."""
    probes = (entry.facts for entry in run.probes.values())
    return {each.attempt_key: Form(each.form) for each in probes if isinstance(each, ProbeRecord)}


def _is_probe_row(reply: TrialRecord, trace: TraceRecord, form: Form) -> bool:
    """Whether a probe or a trial shows what stopping at its place in a trace would give."""
    is_at_end = (reply.thinking_tokens or 0) >= trace.tokens
    if form is not Form.PROSE:
        # Such a probe gives up on a long answer, so only a trial shows what not stopping gives.
        return not (isinstance(reply, ProbeRecord) and is_at_end)
    return isinstance(reply, ProbeRecord) or (reply.ending == Ending.BRIEF and not is_at_end)


def _probe_rows(run: Run, traces: dict[AttemptKey, TraceRecord]) -> Iterator[Json]:
    """The probes of some traces, and the trials that were cut from them with a like answer."""
    brief_prefix = (run.check and run.check.brief_prefix) or ""
    forms = _forms_of_probes(run)
    for entry in (*run.probes.values(), *run.trials.values()):
        reply = entry.facts
        trace = traces.get(reply.attempt_key)
        verdict = reply.verdict
        if trace is None or verdict is None or verdict.correct is None:
            continue
        form = forms[reply.attempt_key]
        if not is_cut_from(reply, trace) or not _is_probe_row(reply, trace, form):
            continue
        tokens = min(reply.thinking_tokens or 0, trace.tokens)
        is_probe = isinstance(reply, ProbeRecord)
        written = run.load(entry)
        prefix = brief_prefix if form is Form.PROSE else ""
        calls = [call.as_call() for call in written.tool_calls]
        yield {
            "model": run.config.model,
            "scenario": reply.scenario,
            "task": reply.task,
            "attempt": reply.attempt,
            "thinking_tokens": tokens,
            "answer": bare_answer(written.answer, prefix, calls) or None,
            "correct": verdict.correct,
            "confidence": reply.confidence if isinstance(reply, ProbeRecord) else None,
            "finished": trace.complete and tokens == trace.tokens,
            "answer_tokens": _answer_tokens(reply),
            "prompt_tokens": _request_tokens(reply) if is_probe else None,
        }


def _answer_tokens(reply: TrialRecord) -> int:
    """A reply's output tokens minus its thinking tokens, and at least 1."""
    return max(1, (reply.output_tokens or 0) - (reply.thinking_tokens or 0))


def _thinking_read_again(probe: TrialRecord) -> int:
    """The part of a probe's thinking that was not in the cache; 0 if the server did not say."""
    if probe.prompt_tokens is None or probe.cached_tokens is None:
        return 0
    return min(probe.prompt_tokens - probe.cached_tokens, probe.thinking_tokens or 0)


def _request_tokens(probe: TrialRecord) -> int | None:
    """A probe's prompt tokens, without the thinking that it was handed."""
    if probe.prompt_tokens is None:
        return None
    return max(0, probe.prompt_tokens - (probe.thinking_tokens or 0))
