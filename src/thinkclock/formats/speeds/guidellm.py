"""Serving speed from GuideLLM's report, in its older layout or its newer."""

from collections.abc import Sequence

from thinkclock.core.clocks import Speed, Spread
from thinkclock.formats.speeds.figures import Figures, stated_spread

_USUAL_UNFINISHED = 0.05
"""Any benchmark that ends on time cuts off a few requests. Above this share, they matter."""


def speeds(benchmarks: Sequence[Figures]) -> list[Speed]:
    """The speed of each benchmark in which any request succeeded."""
    found = []
    for benchmark in benchmarks:
        totals = benchmark.get("request_totals")
        if not totals:  # The newer layout.
            totals = benchmark["metrics"]["request_totals"]
        if not totals["successful"]:
            continue
        first_token = _stated(benchmark, "time_to_first_token_ms")
        # Its "time per output token" includes the wait for the first; this metric does not.
        per_token = _stated(benchmark, "inter_token_latency_ms")
        failed = totals["errored"] / (totals["errored"] + totals["successful"])
        load = _load(benchmark)
        concurrency = benchmark["metrics"].get("request_concurrency")
        streams = float(concurrency["successful"]["mean"]) if concurrency else None
        found.append(Speed(load, first_token, per_token, failed, _caveat(load, totals), streams))
    return found


def _caveat(load: str, totals: Figures) -> str:
    """A sentence on the requests that were still running at the end, if they were many."""
    unfinished = totals.get("incomplete", 0)
    share = unfinished / (unfinished + totals["errored"] + totals["successful"])
    if share <= _USUAL_UNFINISHED:
        return ""
    return (
        f"At {load}, GuideLLM stopped with {share:.0%} of its requests unfinished. Its times omit "
        "them, and so may be too short."
    )


def _stated(benchmark: Figures, metric: str) -> Spread:
    """The spread of a metric over the requests that succeeded."""
    figures = benchmark["metrics"][metric]["successful"]
    return stated_spread(figures["mean"], figures["median"], figures["percentiles"]["p99"])


def _load(benchmark: Figures) -> str:
    """A benchmark's load in words: its rate, its streams, or else the name of its strategy."""
    settings = benchmark.get("args")
    if not settings:  # The newer layout.
        settings = benchmark["config"]
    strategy = settings["strategy"]
    if strategy.get("rate"):
        return f"{strategy['rate']:.3g}/s"
    if strategy.get("streams"):
        return f"{strategy['streams']} at once"
    return str(strategy["type_"])
