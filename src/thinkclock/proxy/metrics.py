"""Prometheus metrics. Every label comes from the code or the policy, never from a request."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from thinkclock.govern.governor import OUTCOMES, AsyncGovernor
from thinkclock.govern.turn import GovernedReply, Order


class Metrics(Collector):
    def __init__(self, governor: AsyncGovernor) -> None:
        self._governor, self._registry = governor, CollectorRegistry()
        self._registry.register(self)
        own: dict[str, Any] = {"namespace": "thinkclock", "registry": self._registry}
        self.in_flight = Gauge("in_flight", "Requests that are running or queued.", **own)
        self._forced = Counter("forced_answers", "Answers that were forced.", **own)
        self._steps = Counter("policy_steps", "Answers by the policy's step.", ["budget"], **own)
        buckets = [0, *(2**power for power in range(4, 17))]
        self._tokens = Histogram("budget_tokens", "Budgets given.", buckets=buckets, **own)

    def answered(self, order: Order, reply: GovernedReply) -> None:
        self._forced.inc(reply.forced)
        self._steps.labels(order.step.budget).inc()
        if isinstance(reply.budget, int):
            self._tokens.observe(reply.budget)

    def collect(self) -> Iterator[Metric]:
        outcomes, slowdown = self._governor.outcomes, self._governor.pace.slowdown
        requests = CounterMetricFamily("thinkclock_requests", "By outcome.", labels=["outcome"])
        for outcome in OUTCOMES:
            requests.add_metric([outcome], outcomes[outcome])
        yield requests
        misses = outcomes["late"] + outcomes["missed"]
        yield CounterMetricFamily("thinkclock_deadline_misses", "Late or unanswered.", misses)
        yield GaugeMetricFamily("thinkclock_slowdown", "Live time over the policy's.", slowdown)

    def text(self) -> bytes:
        return generate_latest(self._registry)
