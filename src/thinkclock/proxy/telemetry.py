"""What the proxy keeps of each request: a line in the log, and its counts in the metrics.

The log is written by a background thread, so that it never blocks a request. Every label of a
metric comes from the code, the config or a policy, and never from a request.
"""

import atexit
import logging
import math
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.prices import Prices, cache_write_premium
from thinkclock.core.records import (
    LONGEST_ID,
    Arm,
    LoggedFeedback,
    LoggedRequest,
    LoggedSpeed,
    Rehearsed,
    Tuning,
)
from thinkclock.formats.files import OWNER_ONLY
from thinkclock.govern.enforcement import Stale
from thinkclock.govern.latency import LONGEST_SCENARIO, LatencySample
from thinkclock.govern.outcome import Status
from thinkclock.govern.promise import Cause
from thinkclock.models.keys import redactor
from thinkclock.models.protocol import ModelError
from thinkclock.proxy.backends import Backend, without_quotes
from thinkclock.proxy.wires.base import HttpOutcome

_CALLERS_TEXT = ("id", "reply_id", "scenario", "upstream_error", "request", "reply")
"""The log fields that can hold a caller's text, and so have keys redacted."""

_MOST_WAITING_BYTES = 64 * 1024**2
_GATHER_S = 0.05
"""Lines are batched for this long, so that the writer seldom competes with the event loop."""
_LONGEST_CLOSE_S = 3.0


_TOKEN_BUCKETS = [0, *(2**power for power in range(4, 17))]
"""No thinking, and then 16 to 65,536 tokens."""
_SECONDS_BUCKETS = [0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300]
_UNKNOWN_SCENARIO = "(unknown)"
"""The label of every scenario that the policy has no steps for."""
_TUNING_GAUGES: dict[str, tuple[str, Callable[[list[Any]], float]]] = {
    "learning": ("1 until a threshold is shown to keep the promise.", max),
    "threshold": ("The confidence above which thinking stops.", min),
    "audits": ("Counted since it began to learn.", sum),
    "changed": ("The share of the audits that stopping would have changed.", max),
    "changed_bound": ("An upper bound on that, with 95% confidence.", max),
    "tokens_saved": ("An estimate, net of probes and audits.", sum),
    "unprobed": ("How many scenarios make no probes, since those do not pay.", len),
}
"""For each field of `Tuning`, its help, and how the values of several scenarios are combined."""

_log = logging.getLogger("thinkclock")


class LogWriter:
    """Writes a line for each request, with every known API key redacted.

    Args:
        path: The file.
        keys: Keys that must not reach it, beside those in the environment.
        with_bodies: Whether the lines hold prompts and replies.

    Attributes:
        file: Where the lines go.
    """

    def __init__(self, path: Path, keys: Iterable[str | None], *, with_bodies: bool) -> None:
        self.file = LogFile(path)
        self._with_bodies = with_bodies
        self._redact = redactor(keys)

    def add(self, outcome: HttpOutcome) -> None:
        """Queue the log line of a finished request."""
        line = _line_of(outcome, with_bodies=self._with_bodies)
        for name in _CALLERS_TEXT:
            setattr(line, name, self._without_keys(getattr(line, name)))
        # Only now, since the start of a key would not be found.
        line.scenario = line.scenario and line.scenario[:LONGEST_SCENARIO]
        self.file.add(msgspec.json.encode(line))

    def add_feedback(self, line: LoggedFeedback) -> None:
        """Queue a line of feedback."""
        line.id = self._redact(line.id)
        line.answer = line.answer and self._redact(line.answer)
        self.file.add(msgspec.json.encode(line))

    def _without_keys(self, value: object) -> object:
        """JSON with every known API key redacted, in its names and its values."""
        if isinstance(value, dict):
            return {self._without_keys(name): self._without_keys(value[name]) for name in value}
        if isinstance(value, list):
            return [self._without_keys(each) for each in value]
        return self._redact(value) if isinstance(value, str) else value


def _line_of(outcome: HttpOutcome, *, with_bodies: bool) -> LoggedRequest:
    slo = outcome.slo
    identity = outcome.calls.identity
    line = LoggedRequest(
        id=outcome.id,
        reply_id=outcome.reply_id and outcome.reply_id[:LONGEST_ID],
        time=outcome.time.isoformat(timespec="milliseconds"),
        trace_id=outcome.traceparent and outcome.traceparent.split("-")[1],
        api=outcome.api,
        model=outcome.model,
        upstream_model=identity.model,
        fingerprint=identity.fingerprint,
        policy=outcome.policy,
        arm=outcome.arm.value,
        share=outcome.share,
        session=outcome.session,
        scenario=slo.scenario,
        form=outcome.request.form.value if outcome.request.messages else None,
        deadline_s=slo.deadline_s if slo.deadline_s < math.inf else None,
        calls_left=slo.calls_left,
        ceiling=None if outcome.ceiling is None else outcome.ceiling.value,
        budget=None if outcome.budget is None else outcome.budget.value,
        ending=None if outcome.budget is None else outcome.budget.ending_name,
        queued_s=outcome.since_arrival(outcome.admitted_s),
        first_token_s=outcome.since_arrival(outcome.first_token_s),
        first_answer_s=outcome.since_arrival(outcome.first_answer_s),
        seconds=outcome.since_arrival(outcome.ended_s) or 0.0,
        speed=_speed_of(outcome.sample),
        tuning=outcome.tuning,
        rehearsed=outcome.rehearsed,
        shadow=outcome.shadow,
        outcome=outcome.label,
        missed_by=outcome.missed_by,
        promise_broken_by=outcome.promise_broken_by,
    )
    reply = outcome.reply
    spent = outcome.spent
    line.prompt_tokens = spent.prompt_tokens
    line.cached_tokens = spent.cached_tokens
    line.cache_write_tokens = spent.cache_write_tokens
    line.long_cache_write_tokens = spent.long_cache_write_tokens
    line.thinking_tokens = spent.thinking_tokens
    line.output_tokens = spent.output_tokens
    line.usage_estimated = None if spent.output_tokens is None else True
    if reply is not None:
        line.status = 200
        line.budget = reply.budget
        line.stopped_by = reply.stopped_by
        line.usage_estimated = reply.usage_estimated
    if outcome.refusal is not None:
        line.status = outcome.refusal.status
        line.error = outcome.refusal.code
    if isinstance(outcome.error, ModelError):
        line.upstream_error = str(outcome.error) if with_bodies else without_quotes(outcome.error)

    request = outcome.request
    if with_bodies and request.messages:
        # Other fields are left out: a client may have put a key in one.
        line.request = {"messages": request.messages, **request.answer_fields}
    if with_bodies and reply is not None:
        line.reply = {"content": reply.answer, "reasoning_content": reply.thinking}
        if reply.tool_calls:
            line.reply["tool_calls"] = reply.fields["tool_calls"]
    return line


def _speed_of(sample: LatencySample | None) -> LoggedSpeed | None:
    if sample is None or sample.first_token_s is None or sample.token_s is None:
        return None
    return LoggedSpeed(
        first_token_s=round(sample.first_token_s, 6),
        token_s=round(sample.token_s, 6),
        streams=round(sample.streams, 2),
    )


def _ends_amid_line(path: Path) -> bool:
    """Whether a file's last line was torn, as by a kill, and so would spoil the next."""
    if not path.is_file() or not path.stat().st_size or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"


class LogFile:
    """Appends lines from a thread of its own. Those that cannot be written are counted and lost.

    The file is opened anew for each write, so it may be moved, emptied or deleted at any time.

    Raises:
        InputError: The file cannot be opened at the start.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            if not path.is_fifo():  # opening one waits for its reader
                self._append(b"\n" if _ends_amid_line(path) else b"")
        except OSError as error:
            raise InputError(
                f"`log`: cannot write {path}: {error.strerror}; choose another place."
            ) from None
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._is_failing = False
        # Each count is changed by one thread alone, so none needs a lock.
        self._bytes_given = 0
        self._bytes_handled = 0
        self._lines_refused = 0
        self._lines_failed = 0
        self._thread = threading.Thread(target=self._run, name="request log", daemon=True)
        self._thread.start()
        # An app that mounts the proxy may never close it.
        atexit.register(self.close)

    @property
    def lost_lines(self) -> int:
        """How many lines were dropped, because a write failed or the queue was full."""
        return self._lines_refused + self._lines_failed

    def add(self, line: bytes) -> None:
        """Queue a line without blocking, or drop it if the queue is full."""
        if self._bytes_given - self._bytes_handled > _MOST_WAITING_BYTES:
            self._lines_refused += 1
            return
        self._bytes_given += len(line)
        self._lines.put(line)

    def close(self) -> None:
        """Write what is waiting, unless the disk has stalled."""
        atexit.unregister(self.close)
        self._closing.set()
        self._thread.join(_LONGEST_CLOSE_S)

    def _run(self) -> None:
        """The writer thread: write the queued lines in batches, until the file is closed."""
        is_last_round = False
        while not is_last_round:
            is_last_round = self._closing.wait(_GATHER_S)
            lines = [self._lines.get() for _ in range(self._lines.qsize())]
            if lines:
                self._write(lines)
                self._bytes_handled += sum(map(len, lines))

    def _write(self, lines: list[bytes]) -> None:
        """Append a batch. A failure is counted, and logged only when failures begin and end."""
        # A write that failed may have left half a line, which must not spoil the next.
        opening = b"\n" if self._is_failing else b""
        try:
            self._append(opening + b"\n".join(lines) + b"\n")
        except OSError as error:
            self._lines_failed += len(lines)
            if not self._is_failing:
                _log.error(Notice("log_failing", file=self._path, error=error.strerror))
            self._is_failing = True
            return
        if self._is_failing:
            _log.warning(Notice("log_recovered", lost_lines=self.lost_lines))
        self._is_failing = False

    def _append(self, content: bytes) -> None:
        def private(path: str, flags: int) -> int:
            return os.open(path, flags, OWNER_ONLY)

        with open(self._path, "ab", opener=private) as file:
            file.write(content)


class Metrics(Collector):
    """One proxy's metrics, in a registry of their own. Those with no `model` cover all models."""

    def __init__(self, backends: Sequence[Backend], log: LogFile | None, prices: Prices) -> None:
        self._backends = backends
        self._prices = prices.of_models([backend.name for backend in backends])
        self._log = log
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ours: dict[str, Any] = {"namespace": "thinkclock", "registry": self._registry}
        self._requests = Counter("requests", "By outcome.", ["outcome"], **ours)
        for status in Status:
            self._requests.labels(status.value)  # so that each is there from the start, as 0
        self._stops = Counter("stops", "Answers by why thinking ended.", ["reason"], **ours)
        self._forced = Counter("forced_answers", "Answers that were forced.", **ours)
        self._steps = Counter("policy_steps", "Answers by the policy's step.", ["budget"], **ours)
        self._budgets = Histogram("budget_tokens", "Budgets given.", buckets=_TOKEN_BUCKETS, **ours)

        labels = ["model", "scenario"]
        self._outcomes = Counter("outcomes", "Requests by outcome.", [*labels, "outcome"], **ours)
        self._unknown = Counter(
            "unknown_scenarios", "Requests whose scenario has no steps.", ["model"], **ours
        )
        self._seconds = Histogram(
            "request_seconds", "Time to an answer's end.", labels, buckets=_SECONDS_BUCKETS, **ours
        )
        self._first_answer = Histogram(
            "first_answer_seconds", "Time to its start.", labels, buckets=_SECONDS_BUCKETS, **ours
        )
        self._thinking = Histogram(
            "thinking_tokens", "Thinking spent.", labels, buckets=_TOKEN_BUCKETS, **ours
        )

        by_arm = ["model", "arm"]
        self._arms = Counter("arm_requests", "By arm and outcome.", [*by_arm, "outcome"], **ours)
        self._tokens = Counter("tokens", "Of all calls.", [*by_arm, "kind"], **ours)
        self._dollars = Counter("dollars", "What those tokens cost.", by_arm, **ours)
        self._rescues = Counter("rescues", "On time after a cut, or forecast so.", by_arm, **ours)
        self._feedback = Counter("feedback", "By what it says.", ["verdict"], **ours)

    def count_feedback(self, line: LoggedFeedback) -> None:
        """Count feedback. Its arm is known only to `report`, which joins it to its request."""
        verdicts = {
            True: "correct",
            False: "wrong",
            None: "answer" if line.score is None else "score",
        }
        self._feedback.labels(verdicts[line.correct]).inc()

    def _count_by_arm(self, model: str, outcome: HttpOutcome) -> None:
        labels = (model, outcome.arm.value)
        self._arms.labels(*labels, Status.MISSED if outcome.has_timed_out else outcome.label).inc()

        reply = outcome.reply
        is_rescued = reply is not None and reply.stopped_by == "deadline" and not reply.late
        would_be = outcome.shadow is not None and outcome.shadow.would_rescue
        self._rescues.labels(*labels).inc(is_rescued or would_be)

        spent, rehearsed = outcome.spent, outcome.rehearsed or Rehearsed()
        prompt = (spent.prompt_tokens or 0) + rehearsed.prompt_tokens
        cached = (spent.cached_tokens or 0) + rehearsed.cached_tokens
        output = (spent.output_tokens or 0) + rehearsed.output_tokens
        for kind, tokens in (("prompt", prompt), ("cached", cached), ("output", output)):
            self._tokens.labels(*labels, kind).inc(max(0, tokens))
        if price := self._prices[model]:
            writes = (spent.cache_write_tokens or 0, spent.long_cache_write_tokens or 0)
            dollars = price.dollars(prompt + cache_write_premium(*writes), cached, output)
            self._dollars.labels(*labels).inc(max(0.0, dollars))

    def count(self, outcome: HttpOutcome) -> None:
        """Count a request that has ended."""
        model = outcome.model or ""
        scenario = ""
        if outcome.scenario_known:
            scenario = outcome.slo.scenario or ""
        elif outcome.slo.scenario is not None:
            scenario = _UNKNOWN_SCENARIO
            self._unknown.labels(model).inc()
        self._outcomes.labels(model, scenario, outcome.label).inc()
        self._requests.labels(outcome.label).inc()

        if outcome.model is not None:
            self._count_by_arm(outcome.model, outcome)

        reply = outcome.reply
        has_given_up = outcome.refusal is None and outcome.has_timed_out
        if reply is not None or outcome.status is Status.MISSED or has_given_up:
            # A miss counts as long as it waited, or the slowest would be left out of every p99.
            seconds = outcome.since_arrival(outcome.ended_s) or 0.0
            first_answer_s = outcome.since_arrival(outcome.first_answer_s)
            self._seconds.labels(model, scenario).observe(seconds)
            if first_answer_s is not None or reply is None:
                self._first_answer.labels(model, scenario).observe(first_answer_s or seconds)
        if reply is None:
            return
        if outcome.arm is Arm.GOVERNED and outcome.step is not None:
            if reply.forced:
                self._forced.inc()
            self._stops.labels(reply.stopped_by).inc()
            self._steps.labels(str(outcome.step.budget)).inc()
            if isinstance(reply.budget, int):
                self._budgets.observe(reply.budget)
        self._thinking.labels(model, scenario).observe(reply.thinking_tokens)

    def collect(self) -> Iterator[Metric]:
        """The figures that the governors and the log keep themselves, read at each scrape."""
        governors = [backend.governor for backend in self._backends]
        present = sum(each.queue.running + each.queue.waiting for each in governors)
        yield GaugeMetricFamily("thinkclock_in_flight", "Running or queued.", present)
        misses = sum(each.misses for each in governors)
        yield CounterMetricFamily("thinkclock_deadline_misses", "Late or unanswered.", misses)
        slowdown = max(each.latency.slowdown for each in governors)
        yield GaugeMetricFamily("thinkclock_slowdown", "Live time over the policy's.", slowdown)
        lag_s = max(each.lag.lag_s for each in governors)
        yield GaugeMetricFamily("thinkclock_lag_seconds", "How late the event loop runs.", lag_s)
        yield from self._promises()
        yield from self._tuning()
        if self._log is not None:
            lost = self._log.lost_lines
            yield CounterMetricFamily("thinkclock_log_lines_lost", "Not written.", lost)

    def _promises(self) -> Iterator[Metric]:
        promised = GaugeMetricFamily("thinkclock_promised_on_time", "A share.", labels=["model"])
        broken = GaugeMetricFamily(
            "thinkclock_promise_broken", "1 while it is, by cause.", labels=["model", "cause"]
        )
        stale = GaugeMetricFamily(
            "thinkclock_policy_stale", "1 while it is, by cause.", labels=["model", "cause"]
        )
        for backend in self._backends:
            for reason in Stale:
                is_so = backend.governor.staleness.cause is reason
                stale.add_metric([backend.name, reason.value], is_so)
            promise = backend.governor.promise
            promised.add_metric([backend.name], promise.on_time)
            for cause in Cause:
                broken.add_metric([backend.name, cause.value], promise.broken_by is cause)
        yield promised
        yield broken
        yield stale

    def _tuning(self) -> Iterator[Metric]:
        """Gauges, since learning anew sets them back. Segments that share labels are combined."""
        shared: defaultdict[tuple[str, str, str], list[Tuning]] = defaultdict(list)
        for backend in self._backends:
            tuning = backend.governor.tuning
            for (scenario, form), status in tuning.statuses().items() if tuning else ():
                is_known = scenario is None or scenario in backend.governor.policy.scenarios
                label = (scenario or "") if is_known else _UNKNOWN_SCENARIO
                shared[backend.name, label, form.value].append(status)
        for field, (meaning, combine) in _TUNING_GAUGES.items() if shared else ():
            name = f"thinkclock_tuning_{field}"
            gauge = GaugeMetricFamily(name, meaning, labels=["model", "scenario", "form"])
            for labels, statuses in shared.items():
                values = [getattr(each, field) for each in statuses]
                if known := [value for value in values if value is not None]:
                    gauge.add_metric(labels, combine(known))
            yield gauge

    def text(self) -> bytes:
        """All the metrics, as Prometheus scrapes them."""
        return generate_latest(self._registry)
