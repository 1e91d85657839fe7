"""Inspect's logs, `.eval` and `.json`, as trials. Epochs are attempts.

A sample's totals include its scorers, tools and other models, so latency and tokens are taken from
the events of the model's own calls instead.
"""

import heapq
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from thinkclock.core.chat import without_nulls
from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.reply import whole_output
from thinkclock.formats.files import json_values, laid_out_as, open_zip
from thinkclock.formats.harnesses.results import Results, Spending, added_up, part

Event: TypeAlias = Mapping[str, Any]

_SCORING = ("scorers", "scorer")
_NOT_SOLVING = (*_SCORING, "init", "sentinel")
"""The types of span, or in older logs of step, in which nothing works on the answer."""
_SOLVING_ORIGINS = (None, "agent", "helper", "tool", "compaction", "sampling")
"""The origins of calls that work on the answer. Older logs state none.

The rest are graders, simulated users, approvers and monitors.
"""

_NO_ANSWER = "N"
_LETTERS = {"C": 1.0, "P": 0.5, "I": 0.0, _NO_ANSWER: 0.0}
"""Inspect's letters for correct, partial, incorrect and no answer."""

_CANCELLED = "model call cancelled"
"""The error of a call that was still running when it was stopped. Older logs leave it pending."""
_REJECTIONS = ("model_length", "content_filter")
"""The reasons to stop that Inspect also gives to a request which the server turned down."""

_BUDGET_SETTINGS = ("reasoning_tokens", "thinking_token_budget", "reasoning_effort", "effort")


@dataclass
class Solving:
    """What happened while a sample was being solved.

    Attributes:
        events: Its events, in the order in which they began.
        working_s: The sample's working time when its scoring began, if the log has it.
    """

    events: list[Event] = field(default_factory=list)
    working_s: float | None = None

    def of_kind(self, kind: str) -> list[Event]:
        """The events of one kind, such as "model" or "tool"."""
        return [event for event in self.events if event["event"] == kind]

    def calls(self) -> list[Event]:
        """The calls of any model that worked on the answer."""
        return [call for call in self.of_kind("model") if call.get("origin") in _SOLVING_ORIGINS]

    def calls_of(self, model: str) -> list[Event]:
        """The calls of the model under test, failed ones included.

        The same model may also play a role, such as a critic. But a task may as well put all its
        work under a role, or give it to another model, so the closest fit with any calls is taken.
        """
        calls = self.calls()
        of_model = [call for call in calls if call["model"] == model]
        without_role = [call for call in of_model if not call.get("role")]
        for fitting in (without_role, of_model):
            if fitting:
                return fitting
        return calls


def solving_in(events: Iterable[Event]) -> Solving:
    """The part of a sample's events that is neither its setting up nor its scoring."""
    solving = Solving()
    other_spans: set[str] = set()
    in_other_step = False
    for event in _flattened(events):
        kind = event["event"]
        if kind == "span_begin":
            if event.get("type") in _NOT_SOLVING or event.get("parent_id") in other_spans:
                other_spans.add(event["id"])
        elif kind == "step":
            if event.get("type") in _NOT_SOLVING:
                in_other_step = event["action"] == "begin"
        elif not in_other_step and event.get("span_id") not in other_spans:
            solving.events.append(event)

        if event.get("type") in _SCORING and solving.working_s is None:
            solving.working_s = event.get("working_start")
    return solving


def _flattened(events: Iterable[Event]) -> Iterator[Event]:
    """Every event, depth first. Logs without spans nest a tool's or subtask's events in it."""
    for event in events:
        yield event
        if event.get("events"):
            yield from _flattened(event["events"])


class Score(NamedTuple):
    """One score of a sample.

    Attributes:
        value: A number, NaN if the scorer gave none, or whatever else the scorer wrote.
        answered: False if the scorer found no answer to judge.
    """

    value: Any = None
    answered: bool = True


def scores_of(sample: Mapping[str, Any]) -> dict[str, Score]:
    """A sample's scores by scorer, or by "scorer,metric" where a scorer gives several."""
    scores = {}
    by_scorer = part(sample, "scores")
    for scorer in by_scorer:
        score = part(by_scorer, scorer)
        values = {scorer: score.get("value")}
        if isinstance(score.get("value"), dict):
            values = {f"{scorer},{metric}": value for metric, value in score["value"].items()}
        for name, value in values.items():
            answered = value != _NO_ANSWER and score.get("reason") != "no_response"
            scores[name] = Score(_as_number(value), answered)
    return scores


def score_names(header: Mapping[str, Any], samples: Iterable[Mapping[str, Score]]) -> list[str]:
    """The names of a log's scores, in the task's order, which any one sample may not show."""
    names = dict.fromkeys(name for scores in samples for name in scores)
    # A scorer with several metrics leaves a sample unscored under its bare name.
    with_metrics = {name.partition(",")[0] for name in names if "," in name}
    declared = []
    if header["eval"].get("scorers"):
        # A scorer from a package is declared as "package/name".
        declared = [scorer["name"].rpartition("/")[2] for scorer in header["eval"]["scorers"]]

    def position(name: str) -> int:
        scorer = name.partition(",")[0]
        return declared.index(scorer) if scorer in declared else len(declared)

    return sorted((name for name in names if name not in with_metrics), key=position)


def _as_number(value: Any) -> Any:
    """The number for one of Inspect's letters, or for a number in text. The rest stay the same."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    return _LETTERS.get(value, value)


class OwnUsage(NamedTuple):
    """The latency and usage of the model under test in one sample.

    Attributes:
        seconds: Its time, if that is known.
        spending: Its tokens and cost.
        warning: Why these may not be the model's own, if they may not.
    """

    seconds: float | None
    spending: Spending
    warning: Notice | None = None


class _Call(NamedTuple):
    """One call of the model.

    Attributes:
        asked_s: When it was asked for, before any wait for a connection.
        ended_s: When it ended, if the log says.
        seconds: How long the request took that was answered, without waits and failed tries.
        spending: Its tokens and cost.
    """

    asked_s: float
    ended_s: float | None
    seconds: float | None
    spending: Spending


def own_usage(sample: Mapping[str, Any], solving: Solving, model: str) -> OwnUsage:
    """The model's own figures in a sample, or the nearest that the log allows."""
    events = solving.calls_of(model)
    if events:
        calls = list(_calls(events, solving.of_kind("sample_limit")))
        return OwnUsage(_seconds(calls), added_up([call.spending for call in calls]))
    if not sample.get("events"):
        return _from_totals(sample, model)
    if sample.get("error") or not solving.working_s:
        return OwnUsage(None, Spending())
    return OwnUsage(solving.working_s, Spending(), Notice("whole_solver_timed"))


def _from_totals(sample: Mapping[str, Any], model: str) -> OwnUsage:
    """The figures of a sample whose events have been removed."""
    usage = part(part(sample, "model_usage"), model)
    spending = _spending(usage)
    reply = part(sample, "output")
    # If the reply accounts for all of the model's tokens, it was the only call.
    if usage and _spending(part(reply, "usage")) == spending:
        if reply.get("time") is not None:
            return OwnUsage(reply["time"], spending)
        if not sample.get("total_time"):  # The oldest logs time nothing.
            return OwnUsage(None, spending)

    seconds = sample.get("working_time")
    if seconds is None:  # Older logs have only the total.
        seconds = sample.get("total_time")
    if seconds is None and not usage:
        return OwnUsage(None, spending)
    return OwnUsage(seconds, spending, Notice("whole_sample_timed"))


def _calls(events: Sequence[Event], limits: Sequence[Event]) -> Iterator[_Call]:
    """The calls in which the model worked: those that it answered, or that a limit cut off."""
    limits_s = [_instant_s(limit["timestamp"]) for limit in limits]
    for event in events:
        asked_s = _instant_s(event["timestamp"])
        # Older logs also leave a failed try pending, but another call follows that.
        is_unfinished = event.get("pending") and event is events[-1]
        if is_unfinished or _CANCELLED in str(event.get("error")):
            cut_s = next((limit_s for limit_s in limits_s if limit_s >= asked_s), None)
            if cut_s is not None:
                yield _Call(asked_s, cut_s, cut_s - asked_s, Spending())
        elif not _failed(event):
            yield _answered(event, asked_s)


def _answered(event: Event, asked_s: float) -> _Call:
    """A call that has a reply. One from Inspect's cache keeps the figures that it first had."""
    reply = part(event, "output")
    seconds = reply.get("time")
    if seconds is None and event.get("cache") != "read":
        seconds = event.get("working_time")
    ended_s = None
    if event.get("completed"):
        ended_s = _instant_s(event["completed"])
    return _Call(asked_s, ended_s, seconds, _spending(part(reply, "usage")))


def _failed(event: Event) -> bool:
    """Whether a call ended in an error, or was turned down, before the model did any work."""
    if event.get("error") or event.get("pending"):
        return True
    reply = part(event, "output")
    if reply.get("usage"):
        return False
    return any(choice.get("stop_reason") in _REJECTIONS for choice in reply.get("choices", ()))


def _seconds(calls: Sequence[_Call]) -> float | None:
    """The critical-path latency of some calls; None if there are none, or one is untimed.

    Sequential calls add up, and parallel calls count once, even if they then had to queue
    for one connection. A call with no recorded end is taken to have run alone.
    """
    if not calls:
        return None
    alone_s = 0.0
    longest_s = 0.0
    longest_ended_s = 0.0
    running: list[tuple[float, float]] = []  # When each call ends, and its chain's time by then.
    for call in sorted(calls, key=lambda call: call.asked_s):
        if call.seconds is None:
            return None
        if call.ended_s is None:
            alone_s += call.seconds
            continue
        while running and running[0][0] <= call.asked_s:
            _, ended_chain_s = heapq.heappop(running)
            longest_ended_s = max(longest_ended_s, ended_chain_s)
        chain_s = longest_ended_s + call.seconds
        heapq.heappush(running, (call.ended_s, chain_s))
        longest_s = max(longest_s, chain_s)
    return longest_s + alone_s


def _instant_s(timestamp: str) -> float:
    """An ISO 8601 timestamp as seconds since 1970."""
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except (TypeError, ValueError):
        raise ValueError(f"an event's time is {timestamp}, which is no date") from None


def _spending(usage: Mapping[str, Any]) -> Spending:
    """One of Inspect's records of usage, in our terms."""
    prompt_tokens = _prompt_tokens(usage)
    if not prompt_tokens and not usage.get("output_tokens"):
        return Spending()  # Inspect writes 0 for the counts that a server did not give.
    thinking_tokens = usage.get("reasoning_tokens")
    output_tokens = whole_output(
        prompt_tokens, usage.get("output_tokens"), thinking_tokens, usage.get("total_tokens")
    )
    return Spending(
        prompt_tokens=prompt_tokens if prompt_tokens else None,
        cached_tokens=usage.get("input_tokens_cache_read"),
        thinking_tokens=thinking_tokens,
        output_tokens=output_tokens,
        cost=usage.get("total_cost"),
        is_recounted=output_tokens != usage.get("output_tokens"),
    )


def _prompt_tokens(usage: Mapping[str, Any]) -> int:
    """The prompt tokens, cached ones included.

    Inspect's input tokens leave out those read from a cache or written to it. For some providers
    older versions left them in, which shows in the total.
    """
    counts: dict[str, int] = without_nulls(usage)
    stated = counts.get("input_tokens", 0)
    cache = counts.get("input_tokens_cache_read", 0)
    cache += counts.get("input_tokens_cache_write", 0)
    rest_of_total = counts.get("total_tokens", 0) - stated - counts.get("output_tokens", 0)
    if rest_of_total != cache and rest_of_total in (0, counts.get("reasoning_tokens")):
        return stated
    return stated + cache


if sys.version_info < (3, 14):
    import zipfile_zstd  # noqa: F401 (teaches zipfile the compression that Inspect uses)


class _Sample(NamedTuple):
    """All that is kept of a sample. Its transcript is let go as soon as it has been read.

    Attributes:
        scores: Its scores, by name.
        error: Why it has no result, if it has none.
        facts: The other columns of its trial.
    """

    scores: dict[str, Score]
    error: str | None
    facts: dict[str, Any]


def read_eval(path: Path, score: str | None) -> Results:
    """The trials of an `.eval` log, which is an archive with a JSON file for each sample."""
    with laid_out_as("an Inspect log", path), open_zip(path) as archive:
        names = dict.fromkeys(archive.namelist())  # A sample that was run again is listed twice.
        # A log that was cut short has no header yet, only what it started with.
        header_name = "header.json" if "header.json" in names else "_journal/start.json"
        header = _read_entry(archive, header_name, path)
        samples = (
            _read_entry(archive, name, path)
            for name in names
            if name.startswith("samples/") and name.endswith(".json")
        )
        return _read_log(header, samples, path, score)


def read_json_log(log: Mapping[str, Any], path: Path, score: str | None) -> Results:
    """The trials of a `.json` log, which is its header with the samples inside."""
    samples = log.get("samples")
    if samples is None:
        samples = []
    return _read_log(log, samples, path, score)


def _read_log(
    header: Mapping[str, Any], full_samples: Iterable[Any], path: Path, asked: str | None
) -> Results:
    """The trials of a log in either form.

    Args:
        header: The log's account of the evaluation: its task, model, plan and status.
        full_samples: Its samples, one for each epoch of each task.
        path: The file.
        asked: The scorer or metric that the user asked for, if any.
    """
    results = Results(path, suite=header["eval"]["task"])
    model = header["eval"]["model"]
    budget = _budget(header)
    samples = [_read_sample(sample, model, budget, results) for sample in full_samples]
    if not samples:
        raise InputError(f"{path} has no samples; run Inspect again without --no-log-samples.")
    if header.get("status") != "success":
        results.warnings.append(Notice("evaluation_unfinished", file=path))
    stated = part(header, "results").get("total_samples") or 0
    if len(samples) < stated:
        results.warnings.append(Notice("samples_missing", file=path, found=len(samples), of=stated))

    names = score_names(header, (sample.scores for sample in samples))
    chosen = results.choose_score(names, asked)
    for sample in samples:
        score = Score() if chosen is None else sample.scores.get(chosen, Score())
        results.add(score.value, sample.error, answered=score.answered, **sample.facts)
    return results


def _read_entry(archive: zipfile.ZipFile, name: str, path: Path) -> Any:
    """The JSON document in one file of the archive."""
    for _, document in json_values(archive.read(name).decode(), f"{path}: {name}"):
        return document
    raise ValueError(f"{name} is empty")


def _read_sample(sample: Mapping[str, Any], model: str, budget: Any, results: Results) -> _Sample:
    """What is kept of a sample. What the user should know of its figures goes to `results`."""
    solving = solving_in(sample["events"] if sample.get("events") else ())
    usage = own_usage(sample, solving, model)
    if usage.warning:
        results.warn_of_trial(usage.warning)
    elif usage.seconds is not None:
        results.note(
            "Seconds are those of the model's own calls in Inspect, without scoring, tools, "
            "waits or failed tries."
        )
    for warning in (*_sample_warnings(sample), *_call_warnings(solving, model, budget)):
        results.warn_of_trial(warning)

    error = part(sample, "error").get("message")
    if not error and sample.get("invalidation"):
        error = "marked as invalid in Inspect"
    facts = {
        "task": sample["id"],
        "attempt": sample["epoch"],
        "model": model,
        "budget": budget,
        "seconds": usage.seconds,
        **asdict(usage.spending),
    }
    return _Sample(scores_of(sample), error, facts)


def _sample_warnings(sample: Mapping[str, Any]) -> Iterator[Notice]:
    """The ways in which Inspect, and not the model, shaped a sample's result."""
    if sample.get("limit"):
        yield Notice("stopped_by_limit", limit=str(sample["limit"]["type"]))
    if sample.get("error_retries"):
        yield Notice("sample_retried")
    if sample.get("model_fallbacks"):
        yield Notice("model_fallback")


def _call_warnings(solving: Solving, model: str, budget: Any) -> Iterator[Notice]:
    """The ways in which a sample's calls may not show the model at work under the log's budget."""
    calls = solving.calls_of(model)
    if not calls:
        return
    called = dict.fromkeys(call["model"] for call in calls)
    if model not in called:
        yield Notice("model_never_called", model=model, called=called)
    if len(calls) < len(solving.calls()):
        yield Notice("other_model_helped")
    if any(call.get("cache") == "read" for call in calls):
        yield Notice("cached_replies")

    settings = [part(call, "config") for call in calls]
    if any(each.get("batch") for each in settings):
        yield Notice("batch_api")
    if budget is not None and any(_budget_in(each) not in (None, budget) for each in settings):
        yield Notice("budget_overridden", budget=str(budget))

    scored_midway = any(score.get("intermediate") for score in solving.of_kind("score"))
    if scored_midway and not any(call.get("origin") for call in calls):
        yield Notice("scored_midway")


def _budget(header: Mapping[str, Any]) -> Any:
    """The thinking budget that the evaluation set, or None.

    The task's settings override the model's, and a generate step's override both.
    """
    plan = part(header, "plan")
    steps = [step for step in plan.get("steps", ()) if step["solver"] == "generate"]
    strongest_first = [
        *(part(step, "params") for step in steps),
        part(plan, "config"),
        part(header["eval"], "model_generate_config"),
    ]
    for settings in strongest_first:
        budget = _budget_in(settings)
        if budget is not None:
            return budget
    return None


def _budget_in(settings: Mapping[str, Any]) -> Any:
    """The thinking budget in one set of settings for generating, or None."""
    given = {**settings, **part(settings, "extra_body")}
    for name in _BUDGET_SETTINGS:
        if given.get(name) is not None:
            return given[name]
    return None
