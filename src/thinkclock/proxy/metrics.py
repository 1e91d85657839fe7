"""Prometheus metrics. Every label comes from the code, the config or a policy, never a request."""

from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from thinkclock.govern.outcome import Status
from thinkclock.govern.promise import Cause
from thinkclock.proxy.backends import Backend
from thinkclock.proxy.log import LogFile
from thinkclock.proxy.wires.base import HttpOutcome

_TOKEN_BUCKETS = [0, *(2**power for power in range(4, 17))]
"""No thinking, and then 16 to 65,536 tokens."""
_SECONDS_BUCKETS = [0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300]
_UNKNOWN_SCENARIO = "(unknown)"
"""The label of every scenario that the policy has no steps for."""


class Metrics(Collector):
    """One proxy's metrics, in a registry of their own. Those with no `model` cover all models."""

    def __init__(self, backends: Sequence[Backend], log: LogFile | None) -> None:
        self._backends = backends
        self._log = log
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ours: dict[str, Any] = {"namespace": "thinkclock", "registry": self._registry}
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

        reply = outcome.reply
        if reply is None or outcome.step is None:
            return
        if reply.forced:
            self._forced.inc()
        self._stops.labels(reply.stopped_by).inc()
        self._steps.labels(str(outcome.step.budget)).inc()
        if isinstance(reply.budget, int):
            self._budgets.observe(reply.budget)
        self._seconds.labels(model, scenario).observe(reply.seconds)
        self._thinking.labels(model, scenario).observe(reply.thinking_tokens)
        first_answer_s = outcome.since_arrival(outcome.first_answer_s)
        if first_answer_s is not None:
            self._first_answer.labels(model, scenario).observe(first_answer_s)

    def collect(self) -> Iterator[Metric]:
        """The figures that the governors and the log keep themselves, read at each scrape."""
        governors = [backend.governor for backend in self._backends]
        requests = CounterMetricFamily("thinkclock_requests", "By outcome.", labels=["outcome"])
        for status in Status:
            requests.add_metric([status.value], sum(each.outcomes[status] for each in governors))
        yield requests
        present = sum(each.queue.running + each.queue.waiting for each in governors)
        yield GaugeMetricFamily("thinkclock_in_flight", "Running or queued.", present)
        misses = sum(each.misses for each in governors)
        yield CounterMetricFamily("thinkclock_deadline_misses", "Late or unanswered.", misses)
        slowdown = max(each.latency.slowdown for each in governors)
        yield GaugeMetricFamily("thinkclock_slowdown", "Live time over the policy's.", slowdown)
        lag_s = max(each.lag.lag_s for each in governors)
        yield GaugeMetricFamily("thinkclock_lag_seconds", "How late the event loop runs.", lag_s)
        yield from self._promises()
        if self._log is not None:
            lost = self._log.lost_lines
            yield CounterMetricFamily("thinkclock_log_lines_lost", "Not written.", lost)

    def _promises(self) -> Iterator[Metric]:
        promised = GaugeMetricFamily("thinkclock_promised_on_time", "A share.", labels=["model"])
        broken = GaugeMetricFamily(
            "thinkclock_promise_broken", "1 while it is, by cause.", labels=["model", "cause"]
        )
        for backend in self._backends:
            promise = backend.governor.promise
            promised.add_metric([backend.name], promise.on_time)
            for cause in Cause:
                broken.add_metric([backend.name, cause.value], promise.broken_by is cause)
        yield promised
        yield broken

    def text(self) -> bytes:
        """All the metrics, as Prometheus scrapes them."""
        return generate_latest(self._registry)
