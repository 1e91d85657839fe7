"""A request as an OpenTelemetry span under the GenAI conventions, with its calls inside.

Spans are made once a request has ended, from its timestamps, so they cost a token nothing. They
hold no prompt or answer.
"""

import os
import time

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from thinkclock.core.chat import without_nulls
from thinkclock.core.time import loop_time_s
from thinkclock.proxy.backends import Backend
from thinkclock.proxy.wires.base import HttpOutcome

_NANOSECONDS = 10**9


class Tracer:
    """Records spans: with the program's own provider, or else one that exports them by OTLP."""

    def __init__(self) -> None:
        provider = trace.get_tracer_provider()
        self.flush = lambda: True
        if isinstance(provider, trace.ProxyTracerProvider):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "thinkclock")}
            provider = TracerProvider(resource=Resource.create(service))
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
            self.flush = provider.force_flush
        self._tracer = provider.get_tracer("thinkclock")

    def record(self, outcome: HttpOutcome, backend: Backend) -> None:
        """Record a request that has ended."""
        assert outcome.ended_s is not None
        clock_offset_s = time.time() - loop_time_s()

        def nanoseconds(moment_s: float) -> int:
            return round((moment_s + clock_offset_s) * _NANOSECONDS)

        parent = TraceContextTextMapPropagator().extract({"traceparent": outcome.traceparent or ""})
        span = self._tracer.start_span(
            f"chat {backend.name}",
            parent if outcome.traceparent else None,
            trace.SpanKind.CLIENT,
            _attributes(outcome, backend),
            start_time=nanoseconds(outcome.slo.arrived_s),
        )
        inside = trace.set_span_in_context(span)
        for name, from_s, until_s, tokens in _stages(outcome):
            attributes = {"thinkclock.output_tokens": tokens}
            stage = self._tracer.start_span(
                name, inside, attributes=attributes, start_time=nanoseconds(from_s)
            )
            stage.end(nanoseconds(min(until_s, outcome.ended_s)))
        if outcome.refusal is not None:
            span.set_status(trace.StatusCode.ERROR)
        span.end(nanoseconds(outcome.ended_s))


def _attributes(outcome: HttpOutcome, backend: Backend) -> dict[str, AttributeValue]:
    spent = outcome.spent
    reply = outcome.reply
    attributes: dict[str, AttributeValue | None] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": backend.spec.provider if backend.spec else None,
        "gen_ai.request.model": backend.name,
        "gen_ai.response.model": outcome.calls.identity.model,
        "gen_ai.response.id": outcome.reply_id,
        "gen_ai.response.finish_reasons": None if reply is None else [reply.finish],
        "gen_ai.usage.input_tokens": spent.prompt_tokens,
        "gen_ai.usage.output_tokens": spent.output_tokens,
        "error.type": outcome.refusal.code if outcome.refusal else None,
        "thinkclock.arm": outcome.arm,
        "thinkclock.outcome": outcome.label,
        "thinkclock.stopped_by": reply.stopped_by if reply else None,
        "thinkclock.time_left_s": reply.time_left_s if reply else None,
    }
    return without_nulls(attributes)


def _stages(outcome: HttpOutcome) -> list[tuple[str, float, float, int]]:
    """The name, start, end and tokens of the thinking, of each probe and of the answer."""
    started_s, calls = outcome.admitted_s, outcome.calls
    if started_s is None or not calls.transcripts:
        return []
    stages = []
    thought_until_s = started_s
    if calls.thinking.chunks:
        thought_until_s += calls.thinking.chunks[-1].at_s
        stages.append(("thinking", started_s, thought_until_s, calls.thinking.tokens))
    for probe in calls.probes:
        from_s = started_s + probe.transcript.started_s
        until_s = from_s + probe.transcript.latest_s
        stages.append(("probe", from_s, until_s, probe.transcript.output_tokens))
    last = calls.transcripts[-1]
    if last.answering and outcome.ended_s is not None:
        stages.append(("answer", thought_until_s, outcome.ended_s, last.answer_tokens))
    return stages
